"""The position of a training loop, and how to resume there. Both kinds of `fit` have one."""

import abc
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup
from tfdist.engine.dataset import DistributedDataset
from tfdist.errors import UsageError
from tfdist.keras_compat.blocks import Block
from tfdist.overrides import override

if TYPE_CHECKING:
    from tfdist.keras_compat.binding import ModelBinding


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


class InputSize(NamedTuple):
    """What the training input shows of its size without being read. Each part may be unknown.

    Attributes:
        batch_size: The rows in a full update, over all workers.
        epoch_updates: The updates in an epoch of `model.fit`, or in a pass of `tfdist.fit`.
        first_rows: The rows in a generator's first update, if its batches are all like the first.
        is_global: Whether each worker reads whole batches, and not a shard of its own.
    """

    batch_size: int | None
    epoch_updates: int | None
    first_rows: int | None
    is_global: bool = True

    @classmethod
    def of(
        cls,
        dataset: DistributedDataset,
        adapter: internals.DataAdapter | None,
        batches: int | None,
        window: int,
        replicas: ProcessGroup,
    ) -> "InputSize":
        """Collective. `adapter` is Keras's reader of the input, and `batches` its length."""
        if adapter is None or isinstance(adapter, internals.TFDatasetAdapter):
            rows = internals.declared_rows(dataset.source)
        else:
            rows = adapter.batch_size
        first = internals.first_rows(adapter)
        mine = [int(number or 0) for number in (rows, first, batches)]
        everyone = replicas.all_gather_object("the size of the input", mine)
        counts = [theirs[0] for theirs in (everyone[:1] if dataset.is_global else everyone)]
        _, first, batches = everyone[0]
        return cls(
            sum(counts) * window if all(counts) else None,
            -(-batches // window) if batches > 0 else None,
            first * window or None,
            dataset.is_global,
        )


class LoopState(contextlib.ExitStack, abc.ABC):
    """One call of `fit`. Contexts that callbacks enter on it are closed however the call ends.

    Attributes:
        has_begun: Whether the workers have been made equal, so that a difference is now an error.
        ends_epochs_at_consensus: Whether the model holds a local method's averaged weights when
            callbacks see an epoch end.
        leaves_weights_alone: Whether no worker's callbacks use the weights between two batches.
        input_has_hooks: Whether the input runs code of the user's as an epoch ends.
    """

    has_begun = False
    leaves_weights_alone = input_has_hooks = False
    ends_epochs_at_consensus = True

    @property
    @abc.abstractmethod
    def position(self) -> Position: ...

    @abc.abstractmethod
    def input_size(self) -> InputSize:
        """Collective."""

    def require_reachable(self, position: Position, subject: str) -> None:
        """Refuses a position that this loop does not have. `subject` names its checkpoint."""

    @abc.abstractmethod
    def resume(self, position: Position, replay: bool) -> None:
        """Goes on from `position`. Call it before the first epoch, on all workers."""

    @abc.abstractmethod
    def skip_training(self) -> None:
        """Ends the call without an epoch. Call it before the first, on all workers."""


class KerasLoopState(LoopState):
    """The stock `fit`.

    Attributes:
        input: Its iterator over epochs, once it has one.
    """

    def __init__(self, binding: "ModelBinding", initial_epoch: int, x: object) -> None:
        super().__init__()
        stock = keras.utils.PyDataset.on_epoch_end
        self.input_has_hooks = getattr(type(x), "on_epoch_end", stock) is not stock
        self._binding = binding
        self.input: internals.TFEpochIterator = None
        self._earlier_updates, self._epoch, self._batches = 0, initial_epoch, 0

    @property
    def position(self) -> Position:
        window = self._binding.step.window
        updates = self._earlier_updates + -(-self._batches // window)
        return Position(updates, self._epoch, self._batches, window)

    def input_size(self) -> InputSize:
        return InputSize.of(
            internals.distributed_input(self.input),
            self.input.data_adapter,
            self.input.num_batches,
            self._binding.step.window,
            self._binding.strategy.replicas,
        )

    def require_reachable(self, position: Position, subject: str) -> None:
        window, length = self._binding.step.window, self.input.num_batches
        batches = position.batches * window // position.window
        if length and batches >= length + window:  # the last window may be short
            raise UsageError(
                f"{subject} was saved after batch {batches} of an epoch, and an epoch now has "
                f"{length}. Resume with the same data and batch size, or use a new directory."
            )

    def skip_training(self) -> None:
        model = self._binding.model
        model.stop_training = True
        self.enter_context(override(model, internals.INITIAL_EPOCH, sys.maxsize))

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
        model, window = self._binding.model, self._binding.step.window
        batches = position.batches * window // position.window
        discard = self._binding.traced(lambda parts, limit: parts.consume_many(bool, limit))
        adapter = self.input.data_adapter
        is_indexed = internals.is_indexed(adapter) and not self.input.steps_per_epoch
        for _ in range(self._epoch, position.epoch * replay):
            with (
                self.input.catch_stop_iteration(),
                internals.skipping(adapter, sys.maxsize * is_indexed),
            ):
                for first, _, block in self.input:
                    if first and is_indexed and internals.is_indexed(adapter):
                        continue  # the first batch has drawn the epoch's order
                    if not discard(block.parts, tf.constant(block.length)):
                        raise StopIteration  # as the training function does
        stock = getattr(self.input, internals.BLOCKS)

        def rest_of_epoch() -> Iterator[tuple[int, int, Block]]:
            setattr(self.input, internals.BLOCKS, stock)
            for first, last, (parts, length) in stock():
                if done := min(length, max(0, batches - first)):
                    with internals.skipping(adapter, batches * is_indexed):
                        discard(parts, tf.constant(done))
                if done < length:
                    yield first + done, last, Block(parts, length - done)

        setattr(self.input, internals.BLOCKS, rest_of_epoch)
        self.enter_context(override(model, internals.INITIAL_EPOCH, position.epoch))
        self._earlier_updates = position.updates - -(-batches // window)
        self._epoch, self._batches = position.epoch, batches
