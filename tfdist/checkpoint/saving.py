"""Checkpoints during training: written in the background, and once more when asked to stop."""

import abc
import contextlib
import functools
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, Self

import keras

from tfdist.checkpoint import signals, writing
from tfdist.checkpoint.contents import Captured
from tfdist.checkpoint.snapshots import Snapshots
from tfdist.keras_compat.binding import binding_in_training, binding_of
from tfdist.keras_compat.callbacks import Enclosing
from tfdist.keras_compat.loop_state import Position
from tfdist.runtime.elastic import spares
from tfdist.runtime.launch import events
from tfdist.runtime.launch.output import say
from tfdist.types import Logs

#: A worker sends these in place of a signal's number, which is between them.
_WANTS_SNAPSHOT, _HAS_FAILED = 1, 1000


class Saving:
    """Writes checkpoints in the background, and ends the job after one if a signal asks for that.

    All workers use one together, between updates, inside its `with` block. In an elastic job it
    also takes snapshots.

    Args:
        place: The folder in which this worker keeps whole checkpoints, if it does.
        keep: How many checkpoints stay there. None keeps all.
        resume: Tells the user how to resume. Without it, SIGTERM and Ctrl-C are not handled.
    """

    def __init__(
        self, model: keras.Model, place: Path | None, keep: int | None, resume: str | None
    ) -> None:
        self._model, self._strategy = model, model.distribute_strategy
        self._place, self._keep, self._resume = place, keep, resume
        self._stack = contextlib.ExitStack()
        self._writes: list[writing.Write] = []
        self._signals: list[int] = []
        is_elastic = resume and spares.own_folder()
        self._snapshots = Snapshots(self._strategy.transport, place) if is_elastic else None

    def __enter__(self) -> Self:
        if self._resume:
            self._signals = self._stack.enter_context(signals.noted())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            try:
                if kind is None:
                    self.wait()
            finally:  # after an error the other workers may never come
                for write in self._writes:
                    write.abandon()

    def step(self, is_due: bool, capture: Callable[[bool], Captured]) -> None:
        """Saves if that is due. If any worker was asked to stop, saves and raises `SystemExit`.

        Args:
            capture: It is told whether the state goes to the disk, and not only into a snapshot.
        """
        binding = binding_of(self._model)
        assert binding and binding.loop_state is not None
        position = binding.loop_state.position
        may_wait = is_due or position.batches == 0 or not binding.step.is_asynchronous
        has_failed = any(write.has_failed for write in self._writes)
        wanted = _WANTS_SNAPSHOT if self._snapshots and self._snapshots.is_due else 0
        mine = _HAS_FAILED if has_failed else max(self._signals, default=wanted)
        number = self._strategy.transport.largest(mine) if self._resume and may_wait else 0
        if is_due or number:
            with self._snapshots.timed() if self._snapshots else contextlib.nullcontext():
                is_kept = is_due or number > _WANTS_SNAPSHOT
                self.save(functools.partial(capture, is_kept), is_kept)
        if number > _WANTS_SNAPSHOT:
            self._stop(position.updates, number)

    def save(self, capture: Callable[[], Captured], is_kept: bool = True) -> None:
        """Starts a write. Without `is_kept`, only that of an elastic job's snapshot."""
        self.wait()  # so that memory holds one copy at most. It raises an earlier write's failure
        checkpoint = capture()
        binding = binding_of(self._model)
        assert binding
        binding.checksum.require_equal("a save", at_consensus=True)
        if is_kept:
            self._writes = writing.start(
                self._strategy.transport, checkpoint, self._place, self._keep
            )
        if self._snapshots:
            for write in self._writes:
                write.when_whole(functools.partial(events.emit, saved=checkpoint.iteration))
            self._writes += self._snapshots.start(checkpoint)

    def wait(self) -> None:
        """Returns when the latest checkpoint is on the disk, or raises the reason why it is not."""
        while self._writes:
            self._writes.pop().finish()

    def _stop(self, iteration: int, number: int) -> NoReturn:
        self.wait()
        if self._strategy.is_chief:
            name = signal.Signals(number).name
            saved = f"saved after {iteration:,} updates."
            say(saved if self._snapshots else f"stopped by {name}, and {saved} {self._resume}")
        self._strategy.transport.all_gather_object("the end of the last save")
        events.emit(stopped=128 + number)
        raise SystemExit(128 + number)


class Checkpointer(Enclosing, abc.ABC):
    """Drives the checkpoints of a call of `fit`. A subclass says when, and what is saved.

    It saves just before a batch, when the other callbacks have logged the batch before and are done
    with the ends of an epoch. The last checkpoint comes before they end training, since
    `EarlyStopping` then replaces the weights from which a longer run would go on.
    """

    #: A subclass sets it before training begins.
    _saving: Saving

    @abc.abstractmethod
    def is_due(self, before: Position, now: Position, is_last: bool) -> bool:
        """Whether to save `now`. `before` is where this was last asked, or where training began."""

    @abc.abstractmethod
    def capture(self, now: Position, is_due: bool, is_last: bool) -> Captured:
        """The state to save. If it is not due, the job was asked to stop or takes a snapshot."""

    @abc.abstractmethod
    def note_save(self, now: Position) -> None:
        """Is called before a checkpoint is captured, and not before a snapshot."""

    def before_train_begin(self, others: Sequence[keras.callbacks.Callback]) -> None:
        self._binding = binding_in_training(self.model, type(self).__name__)
        assert self._binding.loop_state is not None
        self._loop_state = self._binding.loop_state

    def after_train_begin(self) -> None:
        self._asked_at = self._loop_state.position

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._binding.step.is_between_updates:
            self._step(is_last=False)

    def before_train_end(self) -> None:
        self._step(is_last=True)
        self._saving.wait()

    def _step(self, is_last: bool) -> None:
        now = self._loop_state.position
        is_due, self._asked_at = self.is_due(self._asked_at, now, is_last), now

        def capture(is_kept: bool) -> Captured:
            if is_kept:
                self.note_save(now)
            return self.capture(now, is_due, is_last)

        self._saving.step(is_due, capture)
