"""Sums gradients in place: over the batches of a window, or the micro-batches of a pipeline."""

from collections.abc import Iterable

import tensorflow as tf

from tfdist.comm.scaling import times
from tfdist.types import Gradient, Scalar


class GradientSums:
    """One sum for each weight, by the weight's index.

    Attributes:
        totals: The variable that holds each sum. The owner creates them, in at least float32.
    """

    def __init__(self) -> None:
        self.totals: dict[int, tf.Variable] = {}

    def add(self, index: int, gradient: Gradient, factor: Scalar = 1.0) -> None:
        total = self.totals[index]
        if isinstance(gradient, tf.IndexedSlices):
            total.scatter_add(times(gradient, factor))
        elif isinstance(factor, float):
            total.assign_add(times(gradient, factor), read_value=False)
        else:
            tf.raw_ops.ResourceApplyGradientDescent(  # multiplies and adds in one pass
                var=total.handle, alpha=-tf.cast(factor, total.dtype), delta=times(gradient, 1.0)
            )

    def read(self, index: int) -> tf.Tensor:
        return self.totals[index].read_value()

    def clear(self, indices: Iterable[int]) -> None:
        for total in (self.totals[index] for index in indices):
            # Plain zeros would become a constant of the graph, as large as the weight.
            total.assign(times(total.read_value(), 0.0), read_value=False)
