"""The trainer's update rules, on TensorFlow's kernels that update a variable in one pass.

`l2` times the weight is added to the gradient. Keras's own `weight_decay` is AdamW's kind.
"""

from typing import Any

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.flags import Config
from tfdist.optimizers import Accumulate, LossScale
from tfdist.trainer.schedules import LearningRate


def build(config: Config, rate: LearningRate) -> keras.Optimizer:
    options = config.optimiser
    if options.optimiser == "adamw":
        optimizer = Adam(rate, weight_decay=options.weight_decay)
    elif options.optimiser == "adam":
        optimizer = Adam(rate, l2=options.weight_decay)
    else:
        momentum = options.momentum if options.optimiser == "momentum" else 0.0
        optimizer = Momentum(rate, options.weight_decay, momentum)
    optimizer = Accumulate(optimizer, config.training.gradient_accumulation_count)
    if isinstance(options.loss_scaling, str):
        return LossScale(optimizer)
    return LossScale(optimizer, options.loss_scaling, dynamic=False)


class Momentum(keras.Optimizer):
    """`v = momentum * v + g`, then `w -= rate * v`. Keras's SGD has the rate inside `v`."""

    def __init__(self, learning_rate: Any, l2: float, momentum: float) -> None:
        super().__init__(learning_rate)
        self.l2 = l2
        self.momentum = momentum

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        if self.momentum:
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        gradient = _with_decay(gradient, variable, self.l2)
        if not self.momentum:
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=learning_rate, delta=gradient
            )
            return
        velocity = self.velocities[internals.variable_index(self, variable)]
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=velocity.handle,
            lr=learning_rate,
            grad=gradient,
            momentum=self.momentum,
        )


class Adam(keras.Optimizer):
    """Keras's Adam at its default settings."""

    BETAS = (0.9, 0.999)
    EPSILON = 1e-7

    def __init__(
        self, learning_rate: Any, l2: float = 0.0, weight_decay: float | None = None
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.l2 = l2

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        step = tf.cast(self.iterations + 1, tf.float32)
        self._powers = tf.constant(self.BETAS) ** step  # once, not for each variable
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        index = internals.variable_index(self, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.means[index].handle,
            v=self.squares[index].handle,
            beta1_power=self._powers[0],
            beta2_power=self._powers[1],
            lr=learning_rate,
            beta1=self.BETAS[0],
            beta2=self.BETAS[1],
            epsilon=self.EPSILON,
            grad=_with_decay(gradient, variable, self.l2),
        )


def _with_decay(gradient: tf.Tensor, variable: Any, l2: float) -> tf.Tensor:
    return gradient + l2 * variable if l2 else gradient
