"""The callback that saves a run, and resumes it."""

import os
from collections.abc import Sequence

import keras

from tfdist import files
from tfdist.checkpoint import callbacks, folder, identity, reading, state
from tfdist.checkpoint.contents import Captured, Notes
from tfdist.checkpoint.saving import Checkpointer, Saving
from tfdist.comm.meeting import require_same
from tfdist.errors import UsageError, require_count
from tfdist.keras_compat.binding import binding_in_training
from tfdist.keras_compat.loop_state import Position
from tfdist.notices import Notices
from tfdist.runtime.elastic import spares
from tfdist.runtime.launch import events
from tfdist.runtime.launch.output import say
from tfdist.types import Logs

_SHARDS_IN_ELASTIC_JOB = (
    "Each worker reads a shard of its own, so when the job changes size it trains on other "
    "batches. For the result of an undisturbed run, give `fit` global batches."
)


class Checkpoint(Checkpointer):
    """Saves the whole training state, and resumes from the latest one if `directory` has any.

        model.fit(batches, epochs=90, callbacks=[Checkpoint("run", every=1000, keep=3)])

    With seeded input, a run that was resumed ends with the bits of one that never stopped. The
    layout may change in between, but the optimizer and the global batch may not. On SIGTERM or
    Ctrl-C all workers save at one update, and exit. Give every worker this callback, and each call
    of `fit` a directory of its own. The chief's directory counts. Workers that see it write and
    read their own shards there, and the others go through the chief.

    The state of Keras's callbacks is saved too, wherever they are in the list. So is that of any
    callback with these two methods:

        def state_dict(self):
            return {"best": self.best}  # numbers, strings, None, arrays, lists and dicts

        def load_state_dict(self, state):
            self.best = state["best"]

    The chief's state is saved, and every worker loads it after all `on_train_begin`, perhaps more
    than once. If `load_state_dict` sets `self.model.stop_training`, the job trains no more.

    Args:
        directory: Where the checkpoints are.
        every: The updates between two checkpoints. By default there is one after each epoch. There
            is always one at the end.
        keep: How many of the latest ones stay. By default all do.
        replay: Whether a resume reads all earlier epochs of the input again, without training, to
            get back to the same place. Turn it off if that takes too long for what it is worth.
            `model.fit` goes straight to its place in arrays, and in a `PyDataset` whose
            `__getitem__` draws and changes nothing.
    """

    LEAVES_WEIGHTS_ALONE = True  # a save waits for them by itself

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: int | None = None,
        *,
        keep: int | None = None,
        replay: bool = True,
    ) -> None:
        super().__init__()
        self._directory, self._replay = files.mounted_folder(directory), bool(replay)
        self._every = None if every is None else require_count("every", every)
        self._keep = None if keep is None else require_count("keep", keep)
        self._resumed: state.Restorer | None = None
        self._saved: Position | None = None

    def is_due(self, before: Position, now: Position, is_last: bool) -> bool:
        if is_last:
            return now != self._saved
        if self._every:
            return now.updates // self._every > before.updates // self._every
        return now.epoch > before.epoch

    def note_save(self, now: Position) -> None:
        self._saved = now

    def capture(self, now: Position, is_due: bool, is_last: bool) -> Captured:
        notes = Notes(
            job=self._job.notes(),
            position=now._asdict(),
            is_in_epoch=now.batches > 0 or not is_last,
        )
        with_metrics = now.batches > 0 and not is_last
        return state.capture(self.model, now.updates, notes, self._callbacks, with_metrics)

    # A resume has three steps. Other callbacks reset themselves and open their files when training
    # begins, so every refusal comes before that, and their state is restored after it. They then
    # see the interrupted epoch begin a second time, which the third step undoes.

    def before_train_begin(self, others: Sequence[keras.callbacks.Callback]) -> None:
        super().before_train_begin(others)
        strategy, loop = self._binding.strategy, self._loop_state
        options = [f"every={self._every}", f"replay={self._replay}"]
        require_same(strategy.transport, "the Checkpoint callback", options)
        place = self._directory if strategy.is_chief else None
        if place:
            loop.enter_context(files.holding(place, events.recall("attempt")))
        self._job = identity.Job(self.model, size := loop.input_size())
        self._callbacks = callbacks.by_name(others, loop)
        self._resumed, self._saved = None, None
        if latest := reading.latest(strategy.transport, place and folder.newest(place)):
            self._resumed = self._check(latest)
            self._restore_model(self._resumed)
            if place:
                say(f"Resuming from {latest.path}.")
        if spares.own_folder() and not size.is_global:
            Notices().warn(_SHARDS_IN_ELASTIC_JOB)
        saving = Saving(self.model, place, self._keep, "The same command will resume it.")
        self._saving = loop.enter_context(saving)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        binding_in_training(self.model, "Checkpoint")  # a stock `fit` has called no other hook

    def after_train_begin(self) -> None:
        if resumed := self._resumed:
            notes = resumed.checkpoint.notes
            callbacks.restore(self._callbacks, resumed.checkpoint)
            is_over = self._binding.strategy.transport.largest(int(self.model.stop_training)) > 0
            self._loop_state.resume(Position(**notes["position"]), self._replay and not is_over)
            if is_over:
                self._loop_state.skip_training()
            if is_over or not notes["is_in_epoch"]:
                self._restore_model(resumed)
                self._resumed = None
        super().after_train_begin()
        if not spares.own_folder():  # an elastic job may have resumed from a snapshot alone
            self._saved = self._loop_state.position

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if resumed := self._resumed:
            self._resumed = None
            self._restore_model(resumed)
            resumed.restore_metrics()
            callbacks.restore(self._callbacks, resumed.checkpoint)
        super().on_train_batch_begin(batch, logs)

    def _check(self, reader: reading.SharedReader) -> state.Restorer:
        checkpoint, name = reader.checkpoint, reader.path
        if "position" not in checkpoint.notes:
            raise UsageError(
                f"{name} is one of the trainer's, or from `tfdist.checkpoint.save`. "
                "Give Checkpoint another directory."
            )
        self._job.compare(checkpoint.notes.get("job", {}), name)
        self._loop_state.require_reachable(Position(**checkpoint.notes["position"]), name)
        restorer = state.Restorer(self.model, reader)
        callbacks.warn_of_new(self._callbacks, checkpoint, name)
        return restorer

    def _restore_model(self, resumed: state.Restorer) -> None:
        with self._job.keeping_new_rates():
            resumed.restore()
