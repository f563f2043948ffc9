"""The trainer's update rules. Their weight decay is part of the gradient, except in AdamW."""

from typing import Any

import keras
import tensorflow as tf

from tfdist.flags import Config
from tfdist.optimizers import Accumulate, LossScale
from tfdist.trainer.schedules import LearningRate


def build(config: Config, rate: LearningRate) -> keras.Optimizer:
    options = config.optimiser
    if options.optimiser == "adamw":
        optimizer = keras.optimizers.AdamW(rate, weight_decay=options.weight_decay)
    elif options.optimiser == "adam":
        optimizer = Adam(rate, options.weight_decay)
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
            self._velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        step = _with_decay(gradient, variable, self.l2)
        if self.momentum:
            velocity = self._velocities[self._get_variable_index(variable)]
            step += self.momentum * velocity
            self.assign(velocity, step)
        self.assign_sub(variable, tf.cast(learning_rate, step.dtype) * step)


class Adam(keras.optimizers.Adam):
    def __init__(self, learning_rate: Any, l2: float) -> None:
        super().__init__(learning_rate)
        self.l2 = l2

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        super().update_step(_with_decay(gradient, variable, self.l2), variable, learning_rate)


def _with_decay(gradient: tf.Tensor, variable: Any, l2: float) -> tf.Tensor:
    return gradient + l2 * variable if l2 else gradient
