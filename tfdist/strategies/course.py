"""Where a training loop is, and how it gets back there: what a checkpoint asks of either `fit`."""

import abc
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError
from tfdist.overrides import override


class Position(NamedTuple):
    """A point between two updates.

    Attributes:
        updates: All so far, skipped ones too.
        epoch: The present one.
        batches: Those of this epoch that are done.
        window: The batches in an update.
    """

    updates: int
    epoch: int
    batches: int
    window: int


class Course(contextlib.ExitStack, abc.ABC):
    """One call of `fit`. What callbacks push on it is closed however the call ends."""

    @property
    @abc.abstractmethod
    def position(self) -> Position: ...

    @abc.abstractmethod
    def resume(self, position: Position, replay: bool) -> None:
        """Goes on from `position`. Call it before the first epoch, on all workers."""


class KerasCourse(Course):
    """The stock `fit`.

    Attributes:
        input: Its iterator over epochs, once it has one.
    """

    def __init__(self, adoption: Any, initial_epoch: int) -> None:
        super().__init__()
        self._adoption = adoption
        self.input: Any = None
        self._earlier_updates, self._epoch, self._batches = 0, initial_epoch, 0

    @property
    def position(self) -> Position:
        window = self._adoption.step.window
        updates = self._earlier_updates + -(-self._batches // window)
        return Position(updates, self._epoch, self._batches, window)

    def advance(self, batches: int) -> None:
        self._batches += batches

    def end_epoch(self, is_stopped: bool) -> None:
        if is_stopped and self._batches != self.input.num_batches:
            return  # a resume trains the rest
        self._earlier_updates, self._epoch, self._batches = (
            self.position.updates,
            self._epoch + 1,
            0,
        )

    def resume(self, position: Position, replay: bool) -> None:
        model, window = self._adoption.model, self._adoption.step.window
        batches, block = position.batches * window // position.window, model.steps_per_execution
        if batches % block and self.input.steps_per_epoch:
            raise UsageError(
                f"The checkpoint was saved after batch {batches} of an epoch, which is no multiple "
                f"of `steps_per_execution={block}`. Resume with the value that the run had."
            )
        self._skip = self._adoption.traced(lambda parts, limit: parts.deal_many(bool, limit))
        for _ in range(self._epoch, position.epoch * replay):
            with self.input.catch_stop_iteration():
                for _, _, parts in self.input:
                    if not self._skip(parts, tf.constant(block)):
                        raise StopIteration  # as the training function does
        stock = getattr(self.input, internals.BLOCKS)

        def rest_of_epoch() -> Iterator[Any]:
            delattr(self.input, internals.BLOCKS)
            blocks = stock()
            for _, _, parts in itertools.islice(blocks, batches // block):
                self._skip(parts, tf.constant(block))
            for first in itertools.islice(blocks, 1):
                self._skip(first[2], tf.constant(batches % block))
                yield first
            yield from blocks

        setattr(self.input, internals.BLOCKS, rest_of_epoch)
        self.enter_context(override(model, internals.INITIAL_EPOCH, position.epoch))
        self._earlier_updates = position.updates - -(-batches // window)
        self._epoch, self._batches = position.epoch, batches
