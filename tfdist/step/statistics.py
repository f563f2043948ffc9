"""Moving statistics, which change once an update and are the same on every worker."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.collectives import moves


class Statistics:
    """The cargo of a training step: what its forward pass did to non-trainable variables.

    Each change is undone at once and travels with the gradients. An applied update adds the mean
    change over its rows; a skipped one thus leaves no trace. A variable that was made with
    `aggregation="sum"` gets the sum of the changes.

    Attributes:
        shared: The variables whose changes travel.
        local: The other variables that a step may change: random states and counters.
        applied_rows: The rows of the update that was applied since `clear`, or 0.
        is_loaded: Whether the step applies gradients at all.
    """

    def __init__(self, model: keras.Model) -> None:
        self.shared: list[Any] = []
        self.local: list[Any] = []
        for layer in internals.layers(model):
            for variable in internals.own_state(layer):
                if variable.name == internals.SEED_STATE:
                    self.local.append(variable)
                elif layer.trainable and not variable.trainable:
                    # A stateful RNN's state belongs to this worker's rows.
                    shared = "float" in variable.dtype and not getattr(layer, "stateful", False)
                    (self.shared if shared else self.local).append(variable)
        self.applied_rows = graph.scratch(0.0)
        self.is_loaded = False

    @property
    def size(self) -> int:
        """The length of the cargo: the rows, then the changes."""
        return 1 + sum(variable.shape.num_elements() for variable in self.shared)

    def begin(self, rows: Any, only: list[Any] | None = None) -> None:
        """Notes the values before a forward pass over `rows` rows, which may change `only` some."""
        self._rows = rows
        self._watched = self.shared if only is None else only
        self._before = [tf.convert_to_tensor(variable) for variable in self._watched]

    def clear(self) -> None:
        self.applied_rows.assign(0.0)

    def load(self) -> tf.Tensor:
        self.is_loaded = True
        rows = tf.reshape(tf.cast(self._rows, tf.float32), [1])
        if not self._watched:
            return tf.pad(rows, [[0, self.size - 1]]) if self.shared else rows
        after = [tf.convert_to_tensor(variable) for variable in self._watched]
        new, old = _packed(after), _packed(self._before)
        change = self._among_zeros(tf.where(new == old, 0.0, new - old))  # a constant may hold inf
        for variable, before in zip(self._watched, self._before, strict=True):
            variable.assign(before)
        return tf.concat([rows, tf.math.multiply_no_nan(change, self._weights(rows))], 0)

    def _among_zeros(self, change: tf.Tensor) -> tf.Tensor:
        """The change of all shared variables, given that of the watched ones."""
        if len(self._watched) == len(self.shared):
            return change
        watched = set(map(id, self._watched))
        sizes = [variable.shape.num_elements() for variable in self.shared]
        places = np.flatnonzero(np.repeat([id(v) in watched for v in self.shared], sizes))
        return tf.scatter_nd(places[:, None], change, [self.size - 1])

    def unload(self, total: tf.Tensor) -> None:
        self.applied_rows.assign(total[0])
        if self.shared:
            mean = tf.math.divide_no_nan(total[1:], self._weights(total[:1]))
            for variable, change in zip(self.shared, moves.unpack(mean, self.shared), strict=True):
                variable.value.assign_add(tf.cast(change, variable.dtype))

    def _weights(self, rows: tf.Tensor) -> tf.Tensor:
        sums = [variable.aggregation == "sum" for variable in self.shared]
        if not any(sums):
            return rows
        sizes = [variable.shape.num_elements() for variable in self.shared]
        return tf.where(tf.repeat(sums, sizes), tf.sign(rows), rows)


def _packed(tensors: list[tf.Tensor]) -> tf.Tensor:
    return moves.pack([tf.cast(tensor, tf.float32) for tensor in tensors])
