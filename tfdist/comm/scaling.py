"""The dtype in which gradients are added, and how they are weighted before that."""

import tensorflow as tf

from tfdist.types import Gradient, Scalar


def sum_dtype(dtype: tf.DType | str) -> tf.DType:
    """The dtype in which gradients of `dtype` are added."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def times(value: Gradient, factor: Scalar) -> Gradient:
    """`factor * value`, in at least float32. A factor of 0 also clears NaN."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(times(value.values, factor), value.indices, value.dense_shape)
    value = tf.cast(value, sum_dtype(value.dtype))
    if isinstance(factor, float) and factor == 1:
        return value
    return tf.math.multiply_no_nan(value, tf.cast(factor, value.dtype))
