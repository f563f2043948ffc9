"""Makes the logs of a step those that one device would have given."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.collectives import moves
from tfdist.collectives.state import reduce_states
from tfdist.overrides import override
from tfdist.step.weighing import Term, Weighing
from tfdist.transport import Transport


class Meter:
    """The metrics of a model's training steps, or of its evaluation steps.

    Each worker keeps the states of its own rows, and `read` reduces them. That is exact for
    whatever adds up row by row. A `Mean` that is given one scalar a batch, as the loss is, needs
    more: the parts are weighted by their `Term`, and `close` brings their sum to the weight that
    the whole batch would have had.

    Args:
        among: The replicas.
        cohort: Those of them that share a batch with this one, if not all do.
    """

    def __init__(
        self, model: keras.Model, among: Transport, cohort: Transport | None = None
    ) -> None:
        self._model = model
        self._among = among
        self._cohort = cohort or among
        self._metrics = list({id(m): m for m in _leaves(model.metrics)}.values())
        self.variables = list({id(v): v for m in self._metrics for v in m.variables}.values())
        self._sources: dict[str, Callable[[], tf.Tensor]] = {}
        self._plain: dict[str, tf.Variable] = {}
        self._open = {  # the sums of the open batch, for each metric that is a mean
            id(metric): graph.scratch([0, 0], metric.dtype)
            for metric in self._metrics
            if isinstance(metric, keras.metrics.Mean)
        }
        self._to_close: dict[int, tuple[Any, str, bool]] = {}

    def observe(self, weighing: Weighing, step: Callable[[], Any], continues: Any = False) -> None:
        """Runs the model's step, and notes where each value in its logs came from.

        `continues` says that this part is not the worker's first of its batch.
        """
        results: dict[int, tuple[tf.Tensor, Callable[[], tf.Tensor]]] = {}
        stock = keras.metrics.Mean.update_state

        def mean(metric: Any, values: Any, sample_weight: Any = None) -> None:
            if not self._add_scalar(weighing, metric, values, sample_weight):
                stock(metric, values, sample_weight)

        with contextlib.ExitStack() as stack:
            stack.enter_context(override(keras.metrics.Mean, "update_state", mean))
            for metric in self._metrics:
                update = weighing.paused(metric.update_state)
                result = functools.partial(_result, results, metric.result)
                stack.enter_context(override(metric, "update_state", update))
                stack.enter_context(override(metric, "result", result))
            logs = step()
        for name, value in _flat(logs or {}):
            if id(value) in results:
                self._sources[name] = results[id(value)][1]
            else:
                self._keep_plain(name, value, weighing.term_of(name), continues)

    def _add_scalar(self, weighing: Weighing, metric: Any, values: Any, sample_weight: Any) -> bool:
        """Takes the update of a `Mean`, if it is one value for the whole part."""
        _, *of_outputs = trackers = internals.loss_trackers(self._model)
        by_rows = sample_weight is not None or metric in of_outputs
        is_scalar = tf.convert_to_tensor(values).shape.rank == 0
        if not is_scalar or id(metric) not in self._open or (by_rows and metric not in trackers):
            return False
        term = weighing.latest if metric in of_outputs else weighing.term_of(metric.name)
        total, count = sums = _sums(tf.cast(values, metric.dtype), term)
        metric.total.value.assign_add(total)
        metric.count.value.assign_add(count)
        if term.kind != "rows" or not by_rows:
            self._open[id(metric)].assign_add(sums)
            self._to_close[id(metric)] = metric, term.kind, by_rows
        return True

    def _keep_plain(self, name: str, value: Any, term: Term, continues: Any) -> None:
        """A value that is no metric's result is logged as its mean over the latest batch."""
        if name not in self._plain:
            self._plain[name] = graph.scratch([0.0, 0.0])
        sums = _sums(tf.reduce_mean(tf.cast(value, tf.float32)), term)
        self._plain[name].assign(tf.where(continues, self._plain[name], 0.0) + sums)
        self._sources[name] = functools.partial(self._read_plain, self._plain[name])

    def _read_plain(self, variable: tf.Variable) -> tf.Tensor:
        return tf.math.divide_no_nan(*tf.unstack(self._among.allreduce(variable.read_value())))

    @property
    def scratch(self) -> list[tf.Variable]:
        """What `observe` may change, beside the metrics' own variables."""
        return [*self._open.values(), *self._plain.values()]

    @property
    def needs_closing(self) -> bool:
        return bool(self._to_close)

    def close(self, before: Mapping[int, Any], rows: Any) -> None:
        """Ends a batch of `rows` rows in all. `before` has the states at its start, by `id`."""
        for key, (metric, kind, by_rows) in self._to_close.items():
            sums = self._open[key].read_value()
            with self._cohort.uncounted():
                held = moves.reduce(self._cohort, sums[1]) if kind == "count" else rows
            held = tf.cast(1 if kind == "sum" else held, sums.dtype)
            sums *= tf.math.divide_no_nan(tf.cast(rows if by_rows else 1, sums.dtype), held)
            for index, variable in enumerate((metric.total, metric.count)):
                variable.assign(before[id(variable)] + sums[index])
        self.discard(self._to_close)

    def discard(self, keys: Iterable[int] | None = None) -> None:
        """Forgets the batch that is open."""
        for key in self._open if keys is None else keys:
            self._open[key].assign(tf.zeros_like(self._open[key]))

    def read(self, keep: bool = False) -> dict[str, tf.Tensor]:
        """The logs over all workers. With `keep`, every worker's metrics hold them afterwards."""
        with self._among.uncounted():
            states = reduce_states(self._among, self._metrics)
            with keras.StatelessScope(states):
                logs = {name: tf.convert_to_tensor(read()) for name, read in self._sources.items()}
        for variable, value in states if keep else ():
            variable.assign(value)
        return logs

    def read_cohort(self) -> dict[str, tf.Tensor]:
        """The logs over the cohort, for which it waits for nobody else."""
        with override(self, "_among", self._cohort):
            return self.read()


def _sums(value: tf.Tensor, term: Term) -> list[tf.Tensor]:
    """What a part adds to the numerator and the denominator of a mean."""
    factor, weight = (tf.cast(number, value.dtype) for number in (term.factor, term.weight))
    return [tf.math.multiply_no_nan(value, factor), weight]


def _result(results: dict[int, Any], stock: Callable[[], Any]) -> Any:
    result = stock()
    for index, leaf in enumerate(tf.nest.flatten(result)):
        results[id(leaf)] = leaf, functools.partial(lambda i: tf.nest.flatten(stock())[i], index)
    return result


def _leaves(metrics: list[keras.Metric]) -> Iterator[keras.Metric]:
    for metric in metrics:
        yield from (
            internals.submetrics(metric) if internals.is_compile_metrics(metric) else [metric]
        )


def _flat(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        yield from _flat(value) if isinstance(value, Mapping) else [(name, value)]
