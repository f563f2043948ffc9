"""CIFAR's augmentation, for a whole micro-batch at once."""

import tensorflow as tf

from tfdist.data import draws

_PADDING = 4


def flip_and_shift(images: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Flips half of the images, pads 4 zeros on each side, and crops to the old size at random.

    Args:
        images: Of shape (batch, height, width, channels), of which the batch may be unknown.
        keys: int64, of shape (batch, 2). What happens to an image depends on its key alone.
    """
    _, height, width, channels = images.shape
    tall, wide = height + 2 * _PADDING, width + 2 * _PADDING
    flip, *corner = (draw[:, None] for draw in draws.uniform(keys, draws.Purpose.SHIFT, 3))
    top, left = (tf.cast(draw * (2 * _PADDING + 1), tf.int32) for draw in corner)
    rows = tf.range(tf.shape(images)[0])[:, None] * tall + top + tf.range(height)
    columns = left + tf.range(width)
    columns = tf.where(flip < 0.5, wide - 1 - columns, columns)

    # Padding is several times faster when the last axis is long.
    lines = tf.reshape(images, [-1, height, width * channels])
    padded = tf.pad(lines, [[0, 0], [_PADDING] * 2, [_PADDING * channels] * 2])
    pixels = (rows * wide)[:, :, None] + columns[:, None, :]
    return tf.ensure_shape(tf.gather(tf.reshape(padded, [-1, channels]), pixels), images.shape)
