"""`tfdist.fit`: training and evaluation in one graph, with Python only between blocks of steps."""

import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import packing
from tfdist.comm.meeting import meet
from tfdist.engine import Step, priority
from tfdist.engine.dataset import DistributedDataset
from tfdist.errors import UsageError, require_count
from tfdist.keras_compat import tasks
from tfdist.keras_compat.binding import ModelBinding, bind, binding_of
from tfdist.keras_compat.callbacks import Callback, Callbacks, for_worker
from tfdist.keras_compat.loop_state import InputSize, LoopState, Position
from tfdist.runtime import cluster
from tfdist.strategies import DataParallelStrategy
from tfdist.types import Nest

#: Batches, in any of the forms that `fit` takes.
Batches: TypeAlias = tf.data.Dataset | keras.utils.PyDataset | Iterator[Nest] | DistributedDataset

#: The logs of a call, as Python numbers, or as nested lists for a metric that is no scalar.
_Values: TypeAlias = dict[str, float | list[object]]

_NO_BATCH = UsageError("`data` gave no batch. If it is a generator, make it repeat.")


def fit(
    model: keras.Model,
    data: Batches,
    *,
    steps: int,
    validation_data: Batches | Nest = None,
    eval_every: int | None = None,
    steps_per_call: int = 100,
    callbacks: Callbacks = None,
    initial_step: int = 0,
) -> keras.callbacks.History:
    """Trains a compiled model for `steps` updates, and evaluates it on the way.

        history = tfdist.fit(model, batches, steps=10_000, validation_data=held_out, eval_every=500)

    Args:
        model: A Keras model, made or compiled in a strategy's scope if there are several workers.
            A KerasHub task applies its preprocessor to the data, as in its own `fit`.
        data: Global batches (a `tf.data.Dataset`, a `PyDataset` or a generator), or the result of
            `strategy.distribute_datasets_from_function`. Finite data starts again after its last
            window, which may be short.
        steps: The number of updates, skipped ones included.
        validation_data: Finite data of the same kinds, or a tuple of arrays.
        eval_every: The updates between evaluations. There is always one at the end.
        steps_per_call: The most updates between two returns to Python. It changes no result.
        callbacks: Keras callbacks. To them a call is a batch, and the stretch up to an evaluation
            is an epoch. With callbacks, a call also ends at each evaluation.
        initial_step: The updates that an earlier run has made. They count towards `steps` and
            `eval_every`; `data` should start where that run stopped.

    Returns:
        A `History` with one entry for each evaluation, whose training values cover the updates
        since the one before. Its lists `steps`, `validation_rows` and `validation_seconds` say
        when each evaluation took place, and what it covered and cost.
    """
    steps = require_count("steps", steps)
    period = steps if eval_every is None else require_count("eval_every", eval_every)
    steps_per_call = min(require_count("steps_per_call", steps_per_call), tf.int32.max)
    if require_count("initial_step", initial_step, 0) > steps:
        raise UsageError(f"`initial_step` is {initial_step}, which is past the {steps} `steps`.")
    if isinstance(data, (tuple, list, dict, np.ndarray)) or tf.is_tensor(data):
        raise UsageError(
            "`data` must give batches. For arrays, pass "
            "`tf.data.Dataset.from_tensor_slices((x, y)).batch(size)`."
        )
    binding = _binding(model)
    adapter = internals.get_data_adapter(data) if isinstance(data, Generator) else None
    train = _distributed(binding, adapter or data)
    validation = None if validation_data is None else _distributed(binding, validation_data)
    if validation and validation.cardinality == tf.data.INFINITE_CARDINALITY:
        raise UsageError("`validation_data` never ends. Remove its `.repeat()`, or add `.take(n)`.")
    binding.build(train.filled_spec, training=True)

    given = keras.tree.flatten(callbacks or [])
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in given):
        raise UsageError(
            "`tfdist.fit` has no use for BackupAndRestore. Give it `tfdist.callbacks.Checkpoint`."
        )
    lengths = [int(initial_step), steps, period, steps_per_call]
    mine = [lengths, bool(given), any(map(_prepares_evaluation, given))]
    everyone = meet(binding.strategy.transport, "`tfdist.fit`, which is collective", mine)
    if any(theirs[0] != lengths for theirs in everyone):
        raise UsageError(
            "`initial_step`, `steps`, `eval_every` and `steps_per_call` must be the same on all "
            f"workers, but are {[theirs[0] for theirs in everyone]}."
        )
    watched, prepared = (any(theirs[i] for theirs in everyone) for i in (1, 2))

    with for_worker(binding, "tfdist.fit", given) as own:
        hooks = keras.callbacks.CallbackList(
            own, add_history=True, model=model, verbose=0, epochs=-(-steps // period), steps=period
        )
        length = data.num_batches if isinstance(data, keras.utils.PyDataset) else train.cardinality
        window, replicas = binding.step.window, binding.strategy.replicas
        size = functools.partial(InputSize.of, train, adapter, length, window, replicas)
        run = _Run(model, _Graph(binding, train, validation), hooks, period, prepared, size)
        run.ends_epochs_at_consensus = watched and validation is not None
        with binding.following(run):
            return run.train(
                initial_step, lambda done: _plan(done, steps, period, steps_per_call, watched)
            )


class _Segment(NamedTuple):
    """Some updates, and perhaps the evaluation that ends an epoch."""

    updates: int
    evaluates: bool


def _plan(
    done: int, steps: int, period: int, per_call: int, watched: bool
) -> Iterator[list[_Segment]]:
    """The segments of each call. Callbacks must see the weights that an evaluation saw."""
    call = []
    while done < steps:
        end = min(steps, (done // period + 1) * period, (done // per_call + 1) * per_call)
        call.append(_Segment(end - done, end % period == 0 or end == steps))
        done = end
        if watched or end % per_call == 0 or end == steps:
            yield call
            call = []


class _Outcome(NamedTuple):
    training: _Values
    validation: _Values
    rows: int
    seconds: float


class _Graph:
    """The one traced function. Its argument is a list of segments."""

    def __init__(
        self,
        binding: ModelBinding,
        train: DistributedDataset,
        validation: DistributedDataset | None,
    ) -> None:
        self.validates = validation is not None
        self._model = binding.model
        self._step: Step = binding.step
        self._traced, self.window = binding.traced, self._step.window
        self._train, self._validation = train, validation
        self._train_parts = iter(train)
        binding.check_training_input(self._train_parts)
        self._validation_parts = iter(validation) if validation else None
        self._shapes: dict[bool, dict[str, tf.TensorShape]] = {False: {}, True: {}}
        self._call = binding.traced(self._run, [tf.TensorSpec([None, 2], tf.int32)])

    def prepare(self) -> None:
        """Traces and optimizes the graph, so that the first call takes no longer than others."""
        self([_Segment(0, False)])

    def skip(self, updates: int) -> None:
        """Reads the batches of so many updates, and trains on none."""
        parts, train = self._train_parts, self._train

        def turn(done: tf.Tensor, missed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            count = parts.consume_many(bool, self.window)
            graph.require((count > 0) | ~missed, _NO_BATCH)
            graph.when(count < self.window, lambda: internals.restart(parts.source, train.source))
            return done + tf.cast(count > 0, tf.int64), count == 0

        start = tf.constant(0, tf.int64), tf.constant(False)
        self._traced(lambda: graph.loop(lambda done, _: done < updates, turn, *start))()

    def __call__(self, segments: list[_Segment]) -> list[_Outcome]:
        numbers = iter(self._call(tf.constant(np.array(segments, np.int32))).numpy().tolist())

        def logs(testing: bool) -> _Values:
            return {
                name: np.fromiter(numbers, float, shape.num_elements()).reshape(shape).tolist()
                for name, shape in self._shapes[testing].items()
            }

        return [
            _Outcome(logs(False), logs(True), int(next(numbers)), next(numbers))
            if segment.evaluates and self.validates
            else _Outcome(logs(False), {}, 0, 0.0)
            for segment in segments
        ]

    def _run(self, segments: tf.Tensor) -> tf.Tensor:
        def run(index: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            with graph.on_cpu():
                updates, evaluates = segments[index, 0], segments[index, 1] > 0
            graph.loop(lambda n: n < updates, self._update, 0)
            priority.finish_update(self._model)
            training = self._packed(self._training_logs(evaluates), testing=False)
            validation = tf.cond(evaluates, self._end_epoch, lambda: tf.zeros([0], tf.float64))
            return index + 1, results.write(index, tf.concat([training, validation], 0))

        self._step.metrics.note_changes()
        count = tf.shape(segments)[0]
        results = tf.TensorArray(tf.float64, count, infer_shape=False, element_shape=[None])
        return graph.loop(lambda index, _: index < count, run, 0, results)[1].concat()

    def _training_logs(self, ends_epoch: tf.Tensor) -> dict[str, tf.Tensor]:
        if not self._step.is_asynchronous:
            return self._step.progress()
        return tf.cond(ends_epoch, self._step.training.read, self._step.progress)

    def _update(self, done: tf.Tensor) -> tuple[tf.Tensor]:
        step, endless = self._step, self._train.cardinality == tf.data.INFINITE_CARDINALITY

        def restart(misses: tf.Tensor) -> None:
            graph.require(misses == 0, _NO_BATCH)
            step.flush()
            internals.restart(self._train_parts.source, self._train.source)

        def turn(_: tf.Tensor, misses: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            present = self._train_parts.consume(step.train)
            between = tf.convert_to_tensor(step.is_between_updates)
            if not endless:
                graph.when(~present, lambda: restart(misses))
            # The update is made when a batch fills the window, or the data ends inside one.
            made, missed = (graph.flag(x) for x in (present == between, ~present))
            return made, misses + missed

        if endless and step.is_between_updates is True:
            self._train_parts.consume(step.train)
        else:
            graph.loop(lambda made, _: made == 0, turn, 0, 0)
        return (done + 1,)

    def _end_epoch(self) -> tf.Tensor:
        self._step.reset_metrics()
        parts, validation = self._validation_parts, self._validation
        if parts is None or validation is None:
            return tf.zeros([0], tf.float64)

        def turn(_: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            present, part = parts.peek()

            def test() -> tf.Tensor:
                self._step.test(batch := part())
                return rows + tf.cast(batch.total_rows, tf.float64)

            return graph.flag(present), tf.cond(present, test, lambda: rows)

        start = _clock()
        with tf.control_dependencies([start]):
            internals.restart(parts.source, validation.source)
        _, rows = graph.loop(lambda more, _: more > 0, turn, 1, tf.constant(0, tf.float64))
        error = UsageError("`validation_data` gave no batch. A generator can be read only once.")
        graph.require(rows > 0, error)
        logs = self._packed(self._step.testing.read(), testing=True)
        with tf.control_dependencies([logs]):
            seconds = _clock() - start
        self._step.reset_metrics()
        return tf.concat([logs, [rows, seconds]], 0)

    def _packed(self, logs: dict[str, tf.Tensor], testing: bool) -> tf.Tensor:
        logs = dict(sorted(logs.items()))
        self._shapes[testing] = {name: value.shape for name, value in logs.items()}
        values = [tf.cast(value, tf.float64) for value in logs.values()]
        return packing.pack([tf.zeros([0], tf.float64), *values])


def _clock() -> tf.Tensor:
    """Seconds. TensorFlow refuses its own `timestamp` once kernels must be deterministic."""
    now = tf.numpy_function(
        lambda: np.float64(time.perf_counter()), [], tf.float64, name="evaluation_clock"
    )
    return tf.reshape(now, [])


class _Run(LoopState):
    """The Python around the graph: callbacks and the history."""

    def __init__(
        self,
        model: keras.Model,
        run: _Graph,
        hooks: keras.callbacks.CallbackList,
        period: int,
        prepared: bool,
        input_size: Callable[[], InputSize],
    ) -> None:
        super().__init__()
        self._model, self._graph, self._hooks = model, run, hooks
        self._period, self._input_size = period, input_size
        self._prepared = prepared and run.validates
        self._history = model.history
        self._history.steps, self._history.validation_rows = [], []
        self._history.validation_seconds = []
        self._first = self._done = 0
        self._is_skipped = False
        self._logs: _Values = {}

    @property
    def position(self) -> Position:
        epoch, updates = divmod(self._done, self._period)
        return Position(self._done, epoch, updates * self._graph.window, self._graph.window)

    def resume(self, position: Position, replay: bool) -> None:
        if replay:
            self._graph.skip(position.updates - self._done)
        self._first = self._done = position.updates

    def input_size(self) -> InputSize:
        return self._input_size()

    def skip_training(self) -> None:
        self._model.stop_training = self._is_skipped = True

    def train(
        self, first: int, plan: Callable[[int], Iterator[list[_Segment]]]
    ) -> keras.callbacks.History:
        self._first = self._done = first
        self._model.stop_training = False
        self._hooks.on_train_begin()
        self._model.reset_metrics()
        self._graph.prepare()
        for segments in () if self._is_skipped else plan(self._done):
            self._call(segments)
            if self._model.stop_training:
                break
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        self._hooks.on_train_end(self._logs)
        return self._history

    def _call(self, segments: list[_Segment]) -> None:
        """Runs one call. Where it has several segments, no callback is watching."""
        self._begin_batch()
        # A callback that prepares for evaluation, by swapping weights, needs Python before it.
        inside = [_Segment(s.updates, s.evaluates and not self._prepared) for s in segments]
        for index, outcome in enumerate(self._graph(inside)):
            if index:
                self._begin_batch()
            self._done += inside[index].updates
            if inside[index].evaluates:
                self._record(outcome)
            self._hooks.on_train_batch_end((self._done - 1) % self._period, outcome.training)
            if inside[index].evaluates:
                self._end_epoch(outcome)
            elif segments[index].evaluates or self._model.stop_training:
                self._end_epoch(None)

    def _begin_batch(self) -> None:
        epoch, batch = divmod(self._done, self._period)
        if batch == 0 or self._done == self._first:
            self._hooks.on_epoch_begin(epoch)
        self._hooks.on_train_batch_begin(batch)

    def _record(self, outcome: _Outcome) -> None:
        self._history.steps.append(self._done)
        self._history.validation_rows.append(outcome.rows)
        self._history.validation_seconds.append(outcome.seconds)

    def _end_epoch(self, outcome: _Outcome | None) -> None:
        if self._graph.validates:
            self._hooks.on_test_begin()
        if outcome is None:
            (outcome,) = self._graph([_Segment(0, True)])
            self._record(outcome)
        if self._graph.validates:
            self._hooks.on_test_end(outcome.validation)
        self._logs = outcome.training | {f"val_{k}": v for k, v in outcome.validation.items()}
        self._hooks.on_epoch_end((self._done - 1) // self._period, self._logs)


def _binding(model: keras.Model) -> ModelBinding:
    if not isinstance(model, keras.Model) or not model.compiled or model.optimizer is None:
        raise UsageError("`model` must be a Keras model. Call its `compile`, with an optimizer.")
    if binding := binding_of(model):
        return binding
    if cluster.detect().size > 1 or model.distribute_strategy.num_replicas_in_sync > 1:
        raise UsageError(
            "This model belongs to no tfdist strategy. Build and compile it inside "
            "`with tfdist.DataParallelStrategy().scope():`."
        )
    return bind(model, DataParallelStrategy())


def _distributed(binding: ModelBinding, data: Batches | Nest) -> DistributedDataset:
    model, is_task = binding.model, tasks.is_task(binding.model)
    if isinstance(data, DistributedDataset):
        return data.with_source(tasks.preprocessed(model, data.source)) if is_task else data
    if is_task and isinstance(data, (tuple, list, dict, np.ndarray, tf.Tensor)):
        dataset = tasks.batched(data)
    else:
        dataset = internals.as_dataset(*keras.utils.unpack_x_y_sample_weight(data))
    dataset = tasks.preprocessed(model, dataset) if is_task else dataset
    return binding.strategy.experimental_distribute_dataset(dataset)


def _prepares_evaluation(callback: Callback) -> bool:
    stock = keras.callbacks.Callback.on_test_begin
    return getattr(callback.on_test_begin, "__func__", None) is not stock
