"""Ops on slices give what they give on whole tensors, and so do their gradients."""

import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tests.support import oracle, workers
from tests.support.workers import extra
from tfdist.parallel.tensor import agreement, partition
from tfdist.sharding import slicing

_IDS = np.int32([[0, 5, 2], [3, 3, 1]])


def along(axis):
    return lambda x: tf.reduce_sum(x * x, axis)


#: Each takes a tensor of shape (rows, 6, 4) that is sliced along its second axis. None may gather.
ON_SLICES = {
    "broadcasts": lambda x: tf.where(x > 0, x * tf.range(6.0)[:, None], tf.range(4.0) - x),
    "gelu and silu": lambda x: tf.nn.gelu(x) + tf.nn.silu(x),
    "reshape": lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 24])), [-1, 6, 2, 2]),
    "merged axes": lambda x: tf.reshape(
        tf.reshape(tf.reshape(x, [2, 6, 4]), [12, 4]) @ tf.ones((4, 3)) * tf.range(12.0)[:, None],
        [2, 6, 3],
    ),
    "transpose": lambda x: tf.transpose(x, [1, 2, 0]) ** 2,
    "axes": lambda x: (
        tf.squeeze(tf.expand_dims(x, 1) * 2, 1) + tf.unstack(tf.stack([x, -x], 1), axis=1)[1]
    ),
    "halves": lambda x: tf.concat(tf.split(x, 2, -1)[::-1], -1) * x,
    "strides": lambda x: x[:, :, ::2] * x[..., None, 1] + x[:, :, 1:3],
    "padding": lambda x: tf.pad(x, [[0, 0], [0, 0], [1, 2]]) ** 2,
    "repeat": lambda x: tf.repeat(x, 2, axis=1) * tf.range(12.0)[:, None],
    "norm": lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True)),
    "sum of another axis": along(2),
    "sum of the axis": along(1),
    "products": lambda x: tf.matmul(x, x, transpose_a=True) @ tf.ones((4, 3)),
    "einsum": lambda x: (
        tf.einsum("...c,cd->...d", x, tf.ones((4, 2))) + tf.einsum("abc,abc->ab", x, x)[..., None]
    ),
    "softmax of another axis": lambda x: tf.nn.softmax(x) ** 2,
    "softmax of the axis": lambda x: tf.nn.softmax(tf.transpose(x, [0, 2, 1])) ** 2,
    "log softmax": lambda x: tf.nn.log_softmax(x[:, :, 0]),
    "sparse loss": lambda x: keras.losses.sparse_categorical_crossentropy(
        _IDS[:, 0], x[:, :, 0], True
    ),
    "masked logits": lambda x: keras.losses.sparse_categorical_crossentropy(
        np.arange(2), x[:, :, 0] + [0, 0, *[-np.inf] * 4], True
    ),
    "dense loss": lambda x: keras.losses.categorical_crossentropy(
        tf.one_hot(_IDS[:, 1], 6), x[:, :, 0], True, label_smoothing=0.1
    ),
    "argmax with ties": lambda x: tf.cast(tf.argmax(tf.sign(x), 1), x.dtype) * along(1)(x),
    "shapes": lambda x: x * tf.cast(tf.shape(x)[1] + tf.size(x), x.dtype),
}
#: These need the whole tensor, though they keep its shape or some of its lengths.
ON_WHOLE = {
    "reverse": lambda x: x[:, ::-1] * tf.range(6.0)[:, None],
    "roll": lambda x: tf.concat([x[:, 1:], x[:, :1]], 1) * x,
    "mean": lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
    "maximum": lambda x: tf.reduce_max(x, 1),
    "reshape across": lambda x: tf.reshape(x, [-1, 8]) * tf.range(8.0),
    "merged and rolled": lambda x: tf.roll(tf.reshape(x, [12, 4]), 1, 0) * tf.range(12.0)[:, None],
    "tile": lambda x: tf.tile(x, [1, 2, 1]) * tf.range(12.0)[:, None],
    "both ways": lambda x: tf.matmul(x, x, transpose_b=True),
    "diagonal": lambda x: tf.einsum("abb->ab", tf.matmul(x, x, transpose_b=True)),
    "rows": lambda x: tf.gather(x, [5, 0, 1, 2, 3, 4], axis=1) * x,
    "cumulative": lambda x: tf.cumsum(x, 1),
    "branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x * x, lambda: -x),
}


@contextlib.contextmanager
def gathering():
    """Yields the slices that are all-gathered, as they are traced."""
    slices, stock = [], slicing.allgather

    def allgather(sliced, mine):
        slices.append(mine)
        return stock(sliced, mine)

    with mock.patch.object(slicing, "allgather", allgather):
        yield slices


def with_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.reduce_sum(tf.sin(y))
    return loss, tf.convert_to_tensor(tape.gradient(loss, x))


class PartitionTest(oracle.TestCase):
    def on_slices(self, function, x, rows, axis=1):
        group = self.strategy.transport
        sliced = slicing.Sliced.evenly(group, axis, x.shape[axis], x.shape[axis])

        def compute(mine):
            loss, gradient = with_gradient(function, slicing.join(sliced, mine))
            return loss, slicing.cut(sliced, gradient)

        spec = tf.TensorSpec([rows, *sliced.local_shape(x.shape)[1:]])
        traced = tf.function(
            lambda mine: partition.run(group, lambda: compute(mine)), [spec], autograph=False
        )
        loss, gradient = with_gradient(function, x)
        with mock.patch.object(agreement, "require_same_inputs"):  # slices differ
            return traced(slicing.take(sliced, x)), (loss, slicing.take(sliced, gradient))

    @workers.on_each((2, None), *extra((2, 2), (3, None), (4, None)))
    def test_each_kind_of_op(self, rows):
        x, gathers = tf.constant(np.random.default_rng(0).normal(size=(2, 6, 4)), tf.float32), {}
        for name, function in (ON_SLICES | ON_WHOLE).items():
            with gathering() as gathers[name]:
                self.assertAllClose(
                    *self.on_slices(function, x, rows), atol=2e-5, rtol=1e-5, msg=name
                )
        self.assertEqual({name for name in gathers if gathers[name]}, set(ON_WHOLE))

    @workers.on(2)
    def test_a_length_that_is_not_known_may_be_broadcast(self):
        x = tf.reshape(tf.range(48.0) / 48, (2, 6, 4))
        for length in (1, 6):
            factor = tf.Variable(tf.range(1.0, length + 1)[:, None], shape=[None, 1])
            self.assertAllClose(*self.on_slices(lambda x, f=factor: x * f, x, None), atol=1e-5)

    @workers.on(2)
    def test_a_bad_label_or_token_fails_on_every_worker(self):
        x = tf.ones((6, 6))
        for axis, function in (
            (1, lambda x: keras.losses.sparse_categorical_crossentropy(np.full(6, 6), x, True)),
            (0, lambda x: tf.gather(x, [6])),
        ):
            sliced = slicing.Sliced.evenly(self.strategy.transport, axis, 6, 6)

            def compute(sliced=sliced, function=function):
                return function(slicing.join(sliced, slicing.take(sliced, x)))

            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "6 is not in"):
                tf.function(
                    lambda f=compute: partition.run(self.strategy.transport, f), autograph=False
                )()
