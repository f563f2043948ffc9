"""Learning-rate schedules, evaluated in the graph at every update."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfdist.flags.schedule import Schedule
from tfdist.trainer.plan import Plan, exact


class LearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """The rate after `step` applied updates. The decay runs from 0, under the warm-up."""

    def __init__(self, options: Schedule, plan: Plan) -> None:
        self._options = options
        self._plan = plan

    def __call__(self, step: Any) -> tf.Tensor:
        step, plan = tf.cast(step, tf.float64), self._plan
        rate = plan.peak_learning_rate * self._decay(step)
        if plan.warmup_iterations:
            rate *= tf.minimum(step / plan.warmup_iterations, 1)
        return tf.cast(rate, tf.float32)

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        options, total = self._options, self._plan.total_iterations
        if options.lr_schedule == "cosine":
            return (1 + tf.cos(step * (math.pi / total))) / 2
        if options.lr_schedule == "stepped":
            drops = [
                math.floor(exact(fraction) * total) for fraction in options.learning_rate_schedule
            ]
            passed = tf.reduce_sum(tf.cast(step > tf.constant(drops, tf.float64), tf.float64))
            return tf.constant(options.learning_rate_decay, tf.float64) ** passed
        return tf.ones_like(step)
