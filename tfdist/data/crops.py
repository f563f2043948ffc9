"""ImageNet's transforms, from one picture of any size to a float32 square."""

import tensorflow as tf

from tfdist.data import draws


def at_random(pixels: tf.Tensor, boxes: tf.Tensor, key: tf.Tensor, side: int) -> tf.Tensor:
    """A random part that covers a tenth of one of the boxes, flipped half of the time."""
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(pixels),
        boxes[None],
        seed=key,
        min_object_covered=0.1,
        aspect_ratio_range=(0.75, 1.33),
        area_range=(0.05, 1.0),
        max_attempts=100,
        use_image_if_no_bounding_boxes=True,
    )
    part = tf.ensure_shape(tf.slice(pixels, corner, size), [None, None, pixels.shape[-1]])
    (flip,) = draws.uniform(key, draws.Purpose.CROP, 1)
    resized = tf.image.resize(part, [side, side])
    return tf.cond(flip < 0.5, lambda: tf.reverse(resized, [1]), lambda: resized)


def central(pixels: tf.Tensor, side: int) -> tf.Tensor:
    """The middle, once the short side has been resized to 256/224 of `side`."""
    size = tf.shape(pixels)[:2]
    size = size * (side * 256 // 224) // tf.reduce_min(size)
    top, left = tf.unstack((size - side) // 2)
    middle = tf.image.resize(pixels, size)[top : top + side, left : left + side]
    return tf.ensure_shape(middle, [side, side, pixels.shape[-1]])
