"""Numbers that show whether two workers hold the same value."""

import tensorflow as tf
import xxhash

from tfdist import internals


def fingerprint(value: tf.Tensor) -> tf.Tensor:
    """A vector of one int64. It works in a graph."""
    return tf.bitcast(tf.fingerprint(tf.reshape(value, [1, -1])), tf.int64)


def checksum(value: tf.Tensor) -> int:
    """A positive int64 for an eager tensor. It runs no op, for a model's start takes thousands."""
    numbers = internals.as_array(fingerprint(value) if value.dtype == tf.string else value)
    return xxhash.xxh3_64_intdigest(numbers.reshape(-1).view("uint8").data) >> 1 | 1
