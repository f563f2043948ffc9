"""Normalisation layers."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tfdist")
class BatchNorm(keras.layers.BatchNormalization):
    """Keras's batch norm, with the same weights and results, on TensorFlow's fused kernel.

    Keras builds the layer from a dozen element-wise ops, each a pass over the activations.
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        plain = self.scale and self.center and not (self.synchronized or self.renorm)
        on_images = len(inputs.shape) == 4 and self.axis in (-1, 3)
        if not (plain and on_images and mask is None and self.variable_dtype == "float32"):
            return super().call(inputs, training=training, mask=mask)
        learning = bool(training and self.trainable)
        moving = (None, None) if learning else (self.moving_mean, self.moving_variance)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma, self.beta, *moving, epsilon=self.epsilon, is_training=learning
        )
        if learning:
            # The kernel returns the unbiased variance, and Keras keeps the biased one.
            count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
            variance *= tf.maximum(count - 1, 1) / count
            for average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                average.assign(average * self.momentum + value * (1 - self.momentum))
        return outputs
