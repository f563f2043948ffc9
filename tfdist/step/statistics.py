"""Moving statistics, which change once an update and are the same on every worker."""

from typing import Any

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.collectives import moves


class Statistics:
    """The cargo of a training step: what its forward pass did to non-trainable variables.

    Each change is undone at once and travels with the gradients. An applied update adds the mean
    change over its rows; a skipped one thus leaves no trace. A variable that was made with
    `aggregation="sum"` gets the sum of the changes.

    Attributes:
        local: The other variables that a step may change: random states and counters.
        applied_rows: The rows of the update that was applied since `clear`, or 0.
        is_loaded: Whether the step applies gradients at all.
    """

    def __init__(self, model: keras.Model) -> None:
        self._shared: list[Any] = []
        self.local: list[Any] = []
        for layer in internals.layers(model):
            for variable in internals.own_state(layer):
                if variable.name == internals.SEED_STATE:
                    self.local.append(variable)
                elif layer.trainable and not variable.trainable:
                    # A stateful RNN's state belongs to this worker's rows.
                    shared = "float" in variable.dtype and not getattr(layer, "stateful", False)
                    (self._shared if shared else self.local).append(variable)
        self.applied_rows = graph.scratch(0.0)
        self.is_loaded = False

    def begin(self, rows: Any) -> None:
        """Notes the values before the forward pass over `rows` rows."""
        self._rows = rows
        self._before = [tf.convert_to_tensor(variable) for variable in self._shared]

    def clear(self) -> None:
        self.applied_rows.assign(0.0)

    def load(self) -> tf.Tensor:
        self.is_loaded = True
        rows = tf.reshape(tf.cast(self._rows, tf.float32), [1])
        if not self._shared:
            return rows
        after = [tf.convert_to_tensor(variable) for variable in self._shared]
        new, old = _packed(after), _packed(self._before)
        change = tf.where(new == old, 0.0, new - old)  # a constant may hold inf
        for variable, before in zip(self._shared, self._before, strict=True):
            variable.assign(before)
        return tf.concat([rows, tf.math.multiply_no_nan(change, self._weights(rows))], 0)

    def unload(self, total: tf.Tensor) -> None:
        self.applied_rows.assign(total[0])
        if self._shared:
            mean = tf.math.divide_no_nan(total[1:], self._weights(total[:1]))
            for variable, change in zip(
                self._shared, moves.unpack(mean, self._shared), strict=True
            ):
                variable.value.assign_add(tf.cast(change, variable.dtype))

    def _weights(self, rows: tf.Tensor) -> tf.Tensor:
        sums = [variable.aggregation == "sum" for variable in self._shared]
        if not any(sums):
            return rows
        sizes = [variable.shape.num_elements() for variable in self._shared]
        return tf.where(tf.repeat(sums, sizes), tf.sign(rows), rows)


def _packed(tensors: list[tf.Tensor]) -> tf.Tensor:
    return moves.pack([tf.cast(tensor, tf.float32) for tensor in tensors])
