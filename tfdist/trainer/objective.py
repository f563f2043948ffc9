"""The targets of a batch, and the loss and the metrics that read them.

Targets are a vector of labels. Where there is more to say they are a matrix, whose columns are
the label, a time stamp, and perhaps a share for each class.
"""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.flags import Config

_CLOCK_SECONDS = 1024  # stamps wrap around, so that float32 resolves a tenth of a millisecond


class Objective(keras.Loss):
    """The loss and the metrics of a network that gives logits, or else `probabilities`."""

    def __init__(self, config: Config, classes: int, probabilities: bool) -> None:
        super().__init__(name="loss", dtype="float32")
        self._options, self._classes = config.optimiser, classes
        self._probabilities = probabilities
        self._is_timed = config.training.latency

    def shares(self, labels: tf.Tensor) -> tf.Tensor:
        """Smoothing takes from the true class, and gives to each of the others alike."""
        spread = self._options.label_smoothing
        return tf.one_hot(labels, self._classes, 1 - spread, spread / max(1, self._classes - 1))

    def call(self, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        is_mixed = targets.shape.rank == 2 and targets.shape[1] > 2
        shares = targets[:, 2:] if is_mixed else self.shares(_labels(targets))
        if self._options.loss == "mse":
            return tf.reduce_mean(tf.square(outputs - shares), axis=-1)
        logits = tf.math.log(tf.maximum(outputs, 1e-30)) if self._probabilities else outputs
        return tf.nn.softmax_cross_entropy_with_logits(shares, logits)

    def metrics(self) -> list[keras.Metric]:
        def top(k: int) -> Any:
            return lambda targets, outputs: _is_among_first(k, _labels(targets), outputs)

        measures = {"top1": top(1), "top5": top(5)} | ({"latency": _age} if self._is_timed else {})
        return [
            keras.metrics.MeanMetricWrapper(measure, name=name, dtype="float32")
            for name, measure in measures.items()
        ]


def with_shares(labels: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    column = tf.cast(labels, tf.float32)[:, None]
    return tf.concat([column, tf.zeros_like(column), shares], axis=1)


def with_stamp(labels: tf.Tensor) -> tf.Tensor:
    column = tf.cast(labels, tf.float32)[:, None]
    return tf.concat([column, tf.zeros_like(column) + _clock(labels)], axis=1)


def _labels(targets: tf.Tensor) -> tf.Tensor:
    return tf.cast(targets if targets.shape.rank == 1 else targets[:, 0], tf.int32)


def _is_among_first(k: int, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Ties go to the lower class, as in `argmax`: equal outputs must not all count as right."""
    own = tf.gather(outputs, labels, batch_dims=1)[:, None]
    is_earlier = tf.range(outputs.shape[-1]) < labels[:, None]
    ahead = tf.reduce_sum(
        tf.cast(~tf.where(is_earlier, outputs < own, outputs <= own), tf.int32), 1
    )
    return tf.cast((ahead < k) & tf.math.is_finite(own[:, 0]), tf.float32)


def _age(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Milliseconds since each row was stamped. Training's rows have no stamp."""
    if targets.shape[1:] != [2]:
        return tf.zeros_like(outputs[:, 0])
    return 1000 * ((_clock(outputs) - targets[:, 1]) % _CLOCK_SECONDS)


def _clock(after: tf.Tensor) -> tf.Tensor:
    """The time at which `after` is on the host."""
    now = tf.numpy_function(lambda _: np.float32(time.time() % _CLOCK_SECONDS), [after], tf.float32)
    return tf.reshape(now, [])
