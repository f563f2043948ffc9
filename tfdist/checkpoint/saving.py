"""Checkpoints during training: written in the background, and once more when asked to stop."""

import concurrent.futures
import contextlib
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

import keras
import tensorflow as tf

from tfdist.checkpoint import folder, signals
from tfdist.checkpoint.file import Checkpoint
from tfdist.errors import UsageError
from tfdist.launch import notes

_WRITE_SECONDS = 3600


class Saving:
    """All workers use one together, between updates, inside its `with` block.

    Args:
        place: The folder into which this worker writes, if it does.
        keep: How many checkpoints stay there. None keeps all.
        resume: What a user does to go on. If it is given, SIGTERM and Ctrl-C ask for a stop.
    """

    def __init__(
        self, model: keras.Model, place: Path | None, keep: int | None, resume: str | None
    ) -> None:
        self._strategy = model.distribute_strategy
        self._place, self._keep, self._resume = place, keep, resume
        self._stack = contextlib.ExitStack()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None
        self._signals: list[int] = []

    def __enter__(self) -> Self:
        if self._resume:
            self._signals = self._stack.enter_context(signals.noted())
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._stack, contextlib.suppress(*[UsageError] * (kind is not None)):
            self._thread.shutdown(wait=False)
            self.wait()

    def step(self, iteration: int, is_due: bool, capture: Callable[[], Checkpoint]) -> None:
        """Saves if that is due. If any worker was asked to stop, saves and raises `SystemExit`."""
        number = self._agree_on_signal() if self._resume else 0
        if is_due or number:
            self.save(capture)
        elif self._writing and self._writing.done():
            self.wait()
        if number:
            self._stop(iteration, number)

    def save(self, capture: Callable[[], Checkpoint]) -> None:
        self.wait()  # so that memory holds one copy at most
        checkpoint = capture()
        if self._place:
            self._writing = self._thread.submit(folder.save, checkpoint, self._place, self._keep)

    def wait(self) -> None:
        """Returns when the latest checkpoint is on the disk, or raises the reason why it is not."""
        writing, self._writing = self._writing, None
        if writing and not concurrent.futures.wait([writing], _WRITE_SECONDS).done:
            raise UsageError(f"Cannot write {self._place}: no answer in {_WRITE_SECONDS} s.")
        if writing:
            writing.result()

    def _agree_on_signal(self) -> int:
        among, mine = self._strategy.transport, max(self._signals, default=0)
        with among.uncounted():
            return int(among.allreduce(tf.constant([mine]), "max").numpy()[0])

    def _stop(self, iteration: int, number: int) -> NoReturn:
        self.wait()
        if self._strategy.is_chief:
            name = signal.Signals(number).name
            line = (
                f"tfdist: stopped by {name}, and saved after {iteration:,} updates. {self._resume}"
            )
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)
        self._strategy.transport.share("the end of the last save")
        notes.tell(stopped=128 + number)
        raise SystemExit(128 + number)
