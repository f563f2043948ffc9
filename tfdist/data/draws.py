"""Random numbers for a whole micro-batch at once, each row's from its own key.

TensorFlow's stateless ops take one seed a call, and may give other numbers under XLA. These are
SplitMix64's, in integer arithmetic that is the same on any device.
"""

import enum

import numpy as np
import tensorflow as tf

_STRIDES = (0xD1342543DE82EF95, 0xDA942042E4DD58B5, 0x9E3779B97F4A7C15)  # key, key, column
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_BITS = 23  # few enough for float32 to hold the middle of each step


class Purpose(enum.Enum):
    """Numbers for different purposes are independent."""

    CROP = 0
    SHIFT = 1
    MIXUP = 2
    CUTMIX = 3


def uniform(keys: tf.Tensor, purpose: Purpose, count: int) -> list[tf.Tensor]:
    """`count` float32 numbers between 0 and 1, both excluded, for each int64 key of two parts."""
    first, second = tf.unstack(tf.bitcast(keys, tf.uint64)[..., None], 2, axis=-2)
    columns = [1 + purpose.value + len(Purpose) * column for column in range(count)]
    state = first * _word(_STRIDES[0]) + second * _word(_STRIDES[1])
    state += _word([column * _STRIDES[2] % 2**64 for column in columns])
    for shift, factor in _ROUNDS:
        shifted = tf.bitwise.right_shift(state, _word(shift))
        state = tf.bitwise.bitwise_xor(state, shifted) * _word(factor)
    steps = tf.cast(tf.bitwise.right_shift(state, _word(64 - _BITS)), tf.float32)
    return tf.unstack((steps + 0.5) / 2**_BITS, count, axis=-1)


def _word(value: int | list[int]) -> tf.Tensor:
    # While tracing, TensorFlow would take a list of such numbers through float64.
    return tf.constant(np.array(value, np.uint64))
