"""The callback that says where an update's time goes."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import keras
import tensorflow as tf

from tfdist import files, internals
from tfdist.callbacks import timeline
from tfdist.errors import UsageError, require_count
from tfdist.files import user_path
from tfdist.keras_compat import agreement
from tfdist.keras_compat.binding import binding_in_training
from tfdist.types import Logs

_EVERY_OP = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3, python_tracer_level=0)


class Profile(keras.callbacks.Callback):
    """Times the ops of a few updates, on every worker. It changes no result.

        model.fit(batches, callbacks=[Profile("trace.json")])

    The chief prints each worker's milliseconds an update: in reading input, in computing, in the
    exchange, in waiting for a slower worker, and in Python between calls. Give every worker this
    callback.

    Args:
        path: Where the chief writes a trace of all workers, which Perfetto and Chrome open.
        updates: It records whole calls of the graph, until they hold this many updates.
        skip: The updates that come first, and are not recorded. The first call never is.

    Attributes:
        times: Afterwards, the milliseconds by name, for each rank.
    """

    LEAVES_WEIGHTS_ALONE = True

    def __init__(
        self, path: str | os.PathLike[str] | None = None, updates: int = 20, *, skip: int = 10
    ) -> None:
        super().__init__()
        self._path = None if path is None else user_path(path)
        self._updates, self._skip = require_count("updates", updates), require_count("skip", skip)
        self.times: list[dict[str, float]] = []

    def report(self, text: str) -> None:
        """Called on the chief."""
        print(text, file=sys.stderr, flush=True)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        binding = binding_in_training(self.model, "Profile")
        assert binding.loop_state is not None
        self._loop_state, self._group = binding.loop_state, binding.strategy.transport
        options = [f"updates={self._updates}", f"skip={self._skip}"]
        agreement.require_same(self._group, "the Profile callback", options)
        self._loop_state.callback(self._stop)
        self.times = []
        self._calls: list[tuple[int, int]] = []
        self._first: int | None = None
        self._start: int | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        now = self._loop_state.position.updates
        self._first = now if self._first is None else self._first
        if self._start is None and now >= self._first + self._skip:
            self._start, self._folder = now, tempfile.TemporaryDirectory()
            try:
                tf.profiler.experimental.start(self._folder.name, _EVERY_OP)
            except tf.errors.AlreadyExistsError:
                self._folder = None
                raise UsageError(
                    "TensorFlow's profiler is in use already. Keep Profile or the other, such as "
                    "TensorBoard's `profile_batch`."
                ) from None
            self._group.all_gather_object("the start of the profile")
        elif self._folder and self._start is not None and now >= self._start + self._updates:
            self._finish()
        self._began = time.time_ns()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._folder:
            self._calls.append((self._began, time.time_ns()))

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._folder and self._calls:
            self._finish()
        if not self.times and self._group.rank == 0:
            self.report(f"There is no profile: no call began after the first {self._skip} updates.")

    def _stop(self) -> list[timeline.Event]:
        folder, self._folder = self._folder, None
        if folder is None:
            return []
        with folder:
            tf.profiler.experimental.stop()
            recorded = next(Path(folder.name).rglob("*.xplane.pb")).read_bytes()
        return [timeline.Event(*event) for event in internals.profiled_events(recorded)]

    def _finish(self) -> None:
        ended, events = time.time_ns(), self._stop()
        updates = max(1, self._loop_state.position.updates - (self._start or 0))
        calls = self._calls if self.model.run_eagerly else timeline.graphs_in(self._calls, events)
        mine = timeline.of_worker(events, calls, ended)
        everyone = timeline.with_waits(self._group.all_gather_object("the profile", mine))
        self.times = [timeline.milliseconds(spans, updates) for spans in everyone]
        is_wanted = self._group.all_gather_object("the trace", bool(self._path))[0]
        traces = self._on_chief(events) if is_wanted else []
        if self._group.rank:
            return
        lines = [f"Milliseconds an update, over {updates:,} updates:", timeline.table(self.times)]
        if self._path:
            with files.writing(self._path), files.replacing(self._path) as draft:
                draft.write_text(json.dumps(timeline.trace(everyone, traces)))
            lines.append(f"Trace: {self._path}")
        self.report("\n".join(lines))

    def _on_chief(self, events: list[timeline.Event]) -> list[list[timeline.Event]]:
        """Gathers all workers' events on the chief. They are too many for an all-gather."""
        group, tag = self._group, self._group.new_tag()
        if group.rank:
            with group.uncounted():
                group.isend([tf.io.decode_raw(json.dumps(events), tf.uint8)], 0, tag)
        others = range(1, 0 if group.rank else group.size)
        theirs = [json.loads(group.recv_array(tf.uint8, peer, tag).tobytes()) for peer in others]
        group.all_gather_object("the end of the trace")
        return [events, *([timeline.Event(*event) for event in each] for each in theirs)]
