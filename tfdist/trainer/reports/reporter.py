"""What a place for reports hears of a run."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from tfdist.trainer.reports.rows import CostRow, TrainingRow, ValidationRow


class Reporter:
    """A subclass overrides what it has a use for."""

    def log(self, text: str) -> None:
        """A line for the user."""

    def note(self, text: str) -> None:
        """A line that would only clutter a live display."""
        self.log(text)

    def started(self, iteration: int) -> None:
        """The graph is ready, and training goes on from `iteration`."""

    def advanced(self, iteration: int) -> None:
        """A call of the graph has ended."""

    def training(self, row: TrainingRow) -> None: ...

    def validation(self, row: ValidationRow) -> None: ...

    def costs(self, row: CostRow) -> None: ...

    def close(self, failed: bool) -> None: ...


class Reporters:
    """Passes each of `Reporter`'s calls to all of its members, and closes them after a `with`."""

    def __init__(self) -> None:
        self._members: list[Reporter] = []
        self._stack = contextlib.ExitStack()

    def add(self, reporter: Reporter) -> None:
        self._members.append(reporter)
        self._stack.push(lambda failure, *_: reporter.close(failure is not None))

    def __len__(self) -> int:
        return len(self._members)

    def __getattr__(self, name: str) -> Callable[[Any], None]:
        def call(report: Any) -> None:
            for member in self._members:
                getattr(member, name)(report)

        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)
