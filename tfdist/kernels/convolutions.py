"""Convolutions as matrix products (Chellapilla et al., 2006), where those are faster on a CPU.

oneDNN's convolutions reorder the kernel at each call, and need long rows of pixels. For pointwise
kernels, and for images of a few pixels, they take up to four times as long as a product.
"""

import itertools
from typing import NamedTuple

import tensorflow as tf

_FEWEST_CHANNELS = 64
#: Larger kernels are unfolded on images of at most so many pixels, with so many channels or more.
_MOST_PIXELS, _FEWEST_UNFOLDED_CHANNELS = 64, 256


class _Geometry(NamedTuple):
    """`margins` has the padding before and after the height, and then the width."""

    image: list[int]
    kernel: list[int]
    strides: list[int]
    margins: list[list[int]]

    @classmethod
    def of(cls, op: tf.Operation, x: tf.TensorShape, w: tf.TensorShape) -> "_Geometry | None":
        """None if oneDNN should keep this convolution."""
        padding, strides = op.get_attr("padding"), op.get_attr("strides")[1:3]
        is_plain = op.get_attr("data_format") == b"NHWC" and set(op.get_attr("dilations")) == {1}
        is_known = x.rank == 4 and x[1:].is_fully_defined() and w.is_fully_defined()
        if not (is_plain and is_known and padding != b"EXPLICIT" and x[3] == w[2]):
            return None
        image, kernel = x[1:].as_list(), w.as_list()
        if kernel[:2] == [1, 1]:
            is_faster = min(kernel[2:]) >= _FEWEST_CHANNELS
        else:
            is_small = image[0] * image[1] <= _MOST_PIXELS and max(kernel[:2]) <= 3
            is_wide = min(kernel[2:]) >= _FEWEST_UNFOLDED_CHANNELS
            is_faster = is_small and is_wide and strides == [1, 1]
        margins = [[(n - 1) // 2, n // 2] if padding == b"SAME" else [0, 0] for n in kernel[:2]]
        return cls(image, kernel, strides, margins) if is_faster else None

    @property
    def output(self) -> list[int]:
        """The height and the width of the result."""
        axes = zip(self.image, self.kernel, self.strides, self.margins, strict=False)
        return [(size + sum(margin) - taps) // stride + 1 for size, taps, stride, margin in axes]

    @property
    def taps(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.kernel[0]), range(self.kernel[1])))

    def unfold(self, x: tf.Tensor) -> tf.Tensor:
        """A matrix with a row for each pixel of the result, which holds the pixels that it sees."""
        (height, width), (down, across) = self.output, self.strides
        if len(self.taps) > 1:
            x = tf.pad(x, [[0, 0], *self.margins, [0, 0]])
            x = tf.concat([x[:, i : i + height, j : j + width] for i, j in self.taps], 3)
        elif self.strides != [1, 1]:  # a strided slice copies one element at a time
            x = tf.gather(x, tf.range(height) * down, axis=1)
            x = tf.gather(x, tf.range(width) * across, axis=2)
        return as_matrix(x)

    def fold(self, rows: tf.Tensor) -> tf.Tensor:
        """The adjoint of `unfold`: it adds each pixel's values up."""
        (height, width), (down, across), depth = self.output, self.strides, self.image[2]
        if self.strides != [1, 1]:
            rows = tf.pad(rows, [[0, 0], [0, (across - 1) * depth]])
            lines = tf.reshape(rows, [-1, width * across * depth])
            lines = tf.pad(lines, [[0, 0], [0, (down - 1) * lines.shape[1]]])
            x = tf.reshape(lines, [-1, height * down, width * across, depth])
        else:
            x = tf.reshape(rows, [-1, height, width, len(self.taps) * depth])
        if len(self.taps) > 1:
            last = self.taps[-1]
            parts = tf.split(tf.cast(x, tf.float32), len(self.taps), 3)
            shifts = [[[0, 0], [i, last[0] - i], [j, last[1] - j], [0, 0]] for i, j in self.taps]
            x = tf.cast(tf.add_n(list(map(tf.pad, parts, shifts))), x.dtype)
        if x.shape[1:] == self.image:
            return x
        (top, _), (left, _) = self.margins
        return x[:, top : top + self.image[0], left : left + self.image[1]]


def forward(op: tf.Operation) -> list[tf.Tensor] | None:
    x, w = op.inputs
    if not (geometry := _Geometry.of(op, x.shape, w.shape)):
        return None
    return [tf.reshape(geometry.unfold(x) @ as_matrix(w), [-1, *geometry.output, w.shape[3]])]


def input_gradient(op: tf.Operation) -> list[tf.Tensor] | None:
    _, w, dy = op.inputs
    if not (geometry := _Geometry.of(op, op.outputs[0].shape, w.shape)):
        return None
    return [geometry.fold(tf.matmul(as_matrix(dy), as_matrix(w), transpose_b=True))]


def kernel_gradient(op: tf.Operation) -> list[tf.Tensor] | None:
    x, _, dy = op.inputs
    if not (geometry := _Geometry.of(op, x.shape, op.outputs[0].shape)):
        return None
    product = tf.matmul(geometry.unfold(x), as_matrix(dy), transpose_a=True)
    return [tf.reshape(product, geometry.kernel)]


def as_matrix(x: tf.Tensor) -> tf.Tensor:
    """A row for each vector along the last axis."""
    return tf.reshape(x, [-1, tf.shape(x)[-1] if x.shape[-1] is None else x.shape[-1]])
