"""The gradients of a stage's weights, summed in place over the micro-batches of one step."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist import graph
from tfdist.optimizers.gradients import sum_dtype, times, touched_rows


class Sums:
    """They take memory only from `open` until `take`."""

    def __init__(self) -> None:
        self._totals: dict[int, tf.Variable] = {}
        self._dense: set[int] = set()

    def open(self, weights: Sequence[Any]) -> None:
        for weight in weights:
            dtype = sum_dtype(weight.dtype)
            if id(weight) not in self._totals:
                self._totals[id(weight)] = graph.scratch([], dtype, tf.TensorShape(None))
            self._totals[id(weight)].assign(tf.zeros(weight.shape, dtype), read_value=False)

    def add(self, weight: Any, gradient: Any, factor: Any) -> None:
        total = self._totals[id(weight)]
        if isinstance(gradient, tf.IndexedSlices):
            total.scatter_add(times(gradient, factor))
            return
        self._dense.add(id(weight))
        tf.raw_ops.ResourceApplyGradientDescent(  # multiplies and adds in one pass
            var=total.handle, alpha=-tf.cast(factor, total.dtype), delta=times(gradient, 1.0)
        )

    def take(self, weight: Any, may_be_sparse: bool) -> Any:
        total = self._totals[id(weight)]
        value = tf.ensure_shape(total.read_value(), weight.shape)
        total.assign(tf.zeros([0], total.dtype), read_value=False)
        return touched_rows(value) if may_be_sparse and id(weight) not in self._dense else value
