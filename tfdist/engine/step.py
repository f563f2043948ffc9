"""Runs a model's own `train_step` and `test_step` on this worker's part of a batch."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.attributes import held_by
from tfdist.comm.host import on_host
from tfdist.engine import batches, priority, traced
from tfdist.engine.aggregator import MetricAggregator, PendingWork
from tfdist.engine.batches import Batch
from tfdist.engine.buffers import BufferSync
from tfdist.engine.dataflow import variables
from tfdist.engine.metrics import MetricStates
from tfdist.engine.split import Split
from tfdist.engine.state import SharedState
from tfdist.engine.strategy import Strategy
from tfdist.engine.traced import TracedMicroBatch, View
from tfdist.engine.watched import WatchedMicroBatch
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.kernels import passes, segments
from tfdist.micro_batch import MicroBatch
from tfdist.notices import Notices
from tfdist.optimizers import Accumulate
from tfdist.optimizers.local import LocalMethod
from tfdist.optimizers.wrapper import Wrapper, find, guard_of
from tfdist.types import ConcreteFunction, Condition, Count, Nest

_UNEVEN = (
    "The result differs from one device's: the loss has sums beside means over rows, which "
    "accumulation weighs rightly only in a full window of equal batches, and this one was not. "
    "Make every term a mean, or make each epoch a whole number of windows of full batches."
)
_UNEQUAL = (
    "The result differs from one device's: the tensors of a batch differ in their first dimension, "
    "and each mean is weighted by that of the first. Write means as a sum over a sum of ones, or "
    "pad the tensors to fixed lengths."
)


T = TypeVar("T")


class Step:
    """Trains and evaluates one compiled, built model. Methods are collective, and can be traced.

    Attributes:
        training: Aggregates the logs and state of training steps.
        testing: Aggregates those of evaluation steps.
        metrics: The metric states, which both share.
        is_asynchronous: Whether workers must not wait for each other between evaluations.
    """

    def __init__(self, model: keras.Model, strategy: Strategy) -> None:
        self._model = model
        self._strategy = strategy
        self._methods = local_methods(model)
        self.is_asynchronous = any(method.is_asynchronous for method in self._methods)
        with strategy.entered():
            for method in self._methods:
                method.join()
        replicas = strategy.replicas
        self._cohort = self._methods[0].cohort if self._methods else replicas
        self._buffers = BufferSync(model)
        for method in self._methods[:1]:
            method.track(self._buffers.shared)
        self.metrics = MetricStates(model, replicas)
        # Worker-local state that a window changes, and that a skipped update must roll back.
        self._local_state = [*self.metrics.variables, *map(stored, self._buffers.local)]
        self._snapshots = [graph.scratch(variable) for variable in self._local_state]
        training, testing = (
            SharedState(model, self._buffers, set(map(id, self._local_state))) for _ in range(2)
        )
        self.training = MetricAggregator(
            model, self.metrics, training, replicas, self._cohort, self._is_window_open
        )
        self.testing = MetricAggregator(model, self.metrics, testing, replicas, replicas)
        self._notices = Notices()
        self._optimizers: list[keras.Optimizer] = []
        self._windows: list[tuple[Accumulate, keras.Optimizer]] = []
        self._guards: list[Wrapper] = []
        self._needs_even_window = False
        self._first_rows = graph.scratch(0.0)
        self._note_optimizers([*optimizers_of(model), *held_by(model, keras.Optimizer)])

    @property
    def window(self) -> int:
        """The number of batches that are accumulated into one update."""
        return self._windows[0][0].steps if self._windows else 1

    @property
    def is_between_updates(self) -> Condition:
        return not self._windows or self._windows[0][0].micro_step == 0

    def train(self, batch: Batch) -> None:
        """Trains on one batch. The optimizer updates if that fills its accumulation window."""
        self._use_local()
        opens, skipped = self.is_between_updates, self._skipped_updates()
        if self._guards:
            graph.when(opens, self._take_snapshot)
        self._train_batch(batch)
        if self._needs_even_window and self._windows:
            self._first_rows.assign(tf.where(opens, batch.total_rows, self._first_rows))
            self._warn_if(self._first_rows != batch.total_rows, _UNEVEN)
        self._close(self.is_between_updates, self.training.pending, skipped)

    def flush(self, pending: PendingWork | None = None) -> None:
        """Applies a partial accumulation window at the end of the data.

        When this is traced in a separate graph from the step, pass `training.pending`.
        """
        if not self._windows:
            return
        was_open, skipped = ~self.is_between_updates, self._skipped_updates()
        if self._methods:
            graph.when(was_open, self._use_local)
        if self._needs_even_window:
            self._warn_if(was_open, _UNEVEN)
        with MicroBatch(0.0, self._buffers).active():
            for window, optimizer in self._windows:
                self._strategy.run(window.flush, args=(optimizer,))
        self._close(was_open, pending or self.training.pending, skipped)

    def test(self, batch: Batch) -> None:
        use_consensus(self._model)
        self._test_batch(batch)
        self.testing.close(self.testing.pending)

    def progress(self) -> dict[str, tf.Tensor]:
        """The running logs of an epoch. Asynchronous workers get only their cohort's."""
        return self.training.read_cohort() if self.is_asynchronous else self.training.read()

    def reset_metrics(self) -> None:
        type(self._model).reset_metrics(self._model)
        self.metrics.note_changes()
        self.training.discard()
        if self._guards:
            self._take_snapshot(len(self.metrics.variables))

    def _is_window_open(self) -> Condition:
        return bool(self._windows) and ~self.is_between_updates

    def _note_optimizers(self, optimizers: Sequence[keras.Optimizer]) -> None:
        """Registers accumulation and guards. Some optimizers are first seen inside a step."""
        for optimizer in optimizers:
            if any(optimizer is known for known in self._optimizers):
                continue
            self._optimizers.append(optimizer)
            window, guard = find(optimizer, Accumulate), guard_of(optimizer)
            if window and window.steps > 1:
                self._windows.append((window, optimizer))
            if guard:
                self._guards.append(guard)
                self.training.state.can_skip = True
            self.training.feedback.version += bool(window or guard)
            self._note_optimizers(getattr(optimizer, "optimizers", ()))

    def _use_local(self) -> None:
        for method in self._methods:
            if not method.built:
                raise UsageError(
                    f"{type(method).__name__} must know its variables before the first step. Call "
                    "its `build` with them, in the scope."
                )
            method.use_local()

    def _train_batch(self, batch: Batch) -> None:
        """Computes a batch's gradients and passes them to the optimizer."""
        self._run("train_step", self.training, batch)

    def _test_batch(self, batch: Batch) -> None:
        self._run("test_step", self.testing, batch)

    def _split(self, aggregator: MetricAggregator, rows: Count, batch_rows: tf.Tensor) -> Split:
        replicas, rows = self._strategy.replicas, tf.cast(rows, tf.float32)
        if aggregator is self.testing:
            return Split(replicas, replicas.size, rows, batch_rows)
        opens, continues = self.is_between_updates, self._is_window_open()
        return Split(
            self._cohort, replicas.size, rows, batch_rows, self.window, 1, opens, continues
        )

    def _run(self, name: str, aggregator: MetricAggregator, batch: Batch) -> None:
        step, data = getattr(self._model, name), batch.filled
        is_split = self._strategy.replicas.size * self.window > 1
        if is_split and tf.is_tensor(is_equal := batches.has_equal_rows(data)):
            self._warn_if(~is_equal, _UNEQUAL)
        deltas = self._buffers if aggregator is self.training else None
        if tf.executing_eagerly():
            run = functools.partial(
                self._strategy.run, getattr(step, "python_function", step), (data,)
            )
            split = self._split(aggregator, batch.rows, batch.total_rows)
            return self._note_findings(aggregator.run_eagerly(run, name, split, deltas))

        def in_replica(_: TracedMicroBatch, data: Nest) -> Mapping[str, object] | None:
            return self._strategy.run(in_line(step), args=(data,))

        def trace(
            view: View, twin: tf.Graph | None
        ) -> tuple[tuple[ConcreteFunction, PendingWork], TracedMicroBatch]:
            pendings: list[PendingWork] = []
            parts: list[TracedMicroBatch] = []

            def run() -> None:
                optimizer = self._model.optimizer if aggregator is self.training else None
                with (
                    self._tracing(),
                    passes.fusing(self._model),
                    priority.deferring(optimizer, aggregator.feedback, parts),
                ):
                    split = self._split(aggregator, batch.rows, batch.total_rows)
                    pending, part = aggregator.trace(in_replica, data, split, deltas, view, twin)
                    pendings.append(pending)
                    parts.append(part)

            concrete = tf.function(run, autograph=False).get_concrete_function()
            pending, part = pendings[-1], parts[-1]
            self._note_optimizers(part.optimizers)
            return (concrete, pending), part

        (function, pending), part = traced.trace_until_settled(trace, aggregator.feedback, data)
        aggregator.select(pending)
        function = self._lowered(function)
        with aggregator.guarding(self.metrics.variables, batch.rows):
            if self._model.jit_compile:
                segments.call(function, stays_out=variables.is_update)
            else:
                function()
        self._note_findings(part)

    def _tracing(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a step is traced, in a graph of its own."""
        return passes.rewriting(self._model)

    def _lowered(self, traced: ConcreteFunction) -> ConcreteFunction:
        """What runs in the place of that graph, after it has been analysed."""
        return traced

    def _note_findings(self, part: WatchedMicroBatch) -> None:
        self._note_optimizers(part.optimizers)
        self._needs_even_window |= part.needs_even_window and part.split.window > 1
        for notice in part.notices:
            self._notices.warn(notice)

    def _warn_if(self, condition: Condition, notice: str) -> None:
        """Warns at run time if `condition` holds."""
        notices = self._notices

        def warn() -> bool:
            notices.warn(notice)
            return True

        graph.when(condition, lambda: on_host(warn, [], tf.bool))

    def _skipped_updates(self) -> Count:
        return sum(tf.convert_to_tensor(guard.skipped_steps) for guard in self._guards)

    def _take_snapshot(self, count: int | None = None) -> None:
        """Saves the state to which a skipped update rolls back."""
        for snapshot, variable in list(zip(self._snapshots, self._local_state, strict=True))[
            :count
        ]:
            snapshot.assign(variable, read_value=False)

    def _close(self, is_due: Condition, pending: PendingWork | None, skipped: Count) -> None:
        """Ends a window. `skipped` is the count of skipped updates before it was applied."""

        def roll_back() -> None:
            for snapshot, variable in zip(self._snapshots, self._local_state, strict=True):
                variable.assign(snapshot, read_value=False)

        def close() -> None:
            is_applied = isinstance(skipped, int) or self._skipped_updates() == skipped
            graph.when(is_applied, lambda: self.training.close(pending), roll_back)

        if self._guards or (pending and (pending.state or pending.measurement.updates)):
            graph.when(is_due, close)


def in_line(step: Callable[[Nest], T]) -> Callable[[Nest], T]:
    """Unwraps a step that is a `tf.function`, so that its ops are traced into the current graph."""
    if hasattr(step, "python_function"):
        return internals.with_autograph(step.python_function)
    return step


def local_methods(model: keras.Model) -> list[LocalMethod]:
    return [method for each in optimizers_of(model) if (method := find(each, LocalMethod))]


def use_consensus(model: keras.Model) -> None:
    """Gives the model the weights that all workers share, as evaluation and saving need them.

    A local method switches from this worker's own. Outside a graph, an update is finished too.
    """
    if tf.executing_eagerly():
        priority.finish_update(model)
    for method in local_methods(model):
        method.use_consensus()


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The model's optimizer first. A custom step may have others, as a GAN's does."""
    found = (getattr(model, "optimizer", None), *vars(model).values())
    return list({id(each): each for each in found if isinstance(each, keras.Optimizer)}.values())
