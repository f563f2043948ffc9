"""Rule G1: any loss is the whole batch's."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from tensorflow.nn import compute_average_loss

import tfdist
from tests.support import twins, workers
from tests.support.twins import network, on_layouts, table
from tfdist import collectives

NOT_LINEAR = "is not made of sums over one count"


def with_loss(function):
    """A model whose step differentiates `function(targets, outputs, a weight)`, and logs it."""

    class Custom(keras.Model):
        def loss_of(self, data):
            return function(data[1], self(data[0]), self.layers[1].kernel)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.loss_of(data)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            self.metrics[0].update_state(tf.reduce_sum(loss))
            return {"loss": self.metrics[0].result(), "latest": tf.reduce_sum(loss)}

    return functools.partial(network, kind=Custom)


def rows(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


def rare(y):
    """A mask that some parts have no element of."""
    return y[:, :1] * y[:, 1:2]


def masked_mean(values, mask):
    return tf.math.divide_no_nan(tf.reduce_sum(values * mask), tf.reduce_sum(mask))


def error(y, p):
    return (y - p) ** 2


@tf.function(input_signature=[tf.TensorSpec([None, 3])] * 2 + [tf.TensorSpec([])])
def in_a_function(y, p, number):
    return masked_mean(error(y, p), rare(y)) / tf.sqrt(number)


def balanced(y, p, w):
    """Each mean is divided by its own value, through which no gradient flows."""
    means = tf.reduce_mean(error(y, p)), tf.reduce_mean(p)
    return means[0] / tf.stop_gradient(means[0]) + means[1] / (tf.stop_gradient(means[1]) + 0.1)


#: Exact over workers and over micro-batches.
LINEAR = {
    "a value for each row": lambda y, p, w: 0.1 * tf.reduce_mean(error(y, p), 1),
    "compute_average_loss": lambda y, p, w: compute_average_loss(error(y, p), global_batch_size=12),
    "one mask twice": lambda y, p, w: (
        masked_mean(error(y, p), rare(y)) + masked_mean(p, rare(y)) + 0.1 * tf.nn.l2_loss(w)
    ),
    "a guarded count": lambda y, p, w: (
        0.1 * tf.reduce_sum(error(y, p)) / tf.maximum(tf.reduce_sum(rare(y)), 3) + tf.nn.l2_loss(w)
    ),
    "a sum over a constant": lambda y, p, w: tf.reduce_sum(error(y, p)) / 12 + tf.nn.l2_loss(w),
    "a sum over the rows": lambda y, p, w: tf.reduce_sum(error(y, p)) / rows(y),
    "all rows over a few": lambda y, p, w: 0.1 * tf.reduce_sum(error(y, p)) / tf.reduce_sum(y),
    "a mean of chosen elements": lambda y, p, w: tf.reduce_mean(tf.boolean_mask(p, y > 0) ** 2),
    "a mean of means by column": lambda y, p, w: tf.reduce_mean(tf.reduce_mean(error(y, p), 0)),
    "a learned coefficient": lambda y, p, w: (
        tf.exp(w[0, 0]) * masked_mean(error(y, p), rare(y)) - 0.1 * w[0, 0]
    ),
    "a nested tf.function": lambda y, p, w: in_a_function(y, p, 2),
}

#: Exact over workers.
OTHERS = {
    "stopped gradients": balanced,
    "two masks": lambda y, p, w: masked_mean(p**2, rare(y)) + masked_mean((1 - p) ** 2, y),
    "the root of a mean": lambda y, p, w: tf.sqrt(tf.reduce_mean(error(y, p))),
    "a balance of columns": lambda y, p, w: tf.reduce_sum(
        tf.reduce_mean(p, 0) * tf.reduce_mean(y, 0)
    ),
    "a Gram matrix": lambda y, p, w: tf.reduce_sum(
        (tf.matmul(p, p, True) / rows(p) - tf.eye(3)) ** 2
    ),
    "the worst row": lambda y, p, w: tf.reduce_max(error(y, p)),
    "chosen beside all": lambda y, p, w: tf.reduce_mean(p[y > 0] ** 2) + tf.reduce_mean(1 - p),
    "a penalty over the rows": lambda y, p, w: tf.reduce_mean(p) + tf.nn.l2_loss(w) / rows(y),
    "a branch on a count": lambda y, p, w: (
        lambda total, count: tf.cond(count > 2, lambda: total / count, lambda: 0.1 * total)
    )(tf.reduce_sum(error(y, p)), tf.reduce_sum(rare(y))),
}

#: Each with what the user is told.
COUPLED = {
    "centred": (lambda y, p, w: tf.reduce_mean(error(y, p - tf.reduce_mean(p, 0))), "a statistic"),
    "pairs": (lambda y, p, w: tf.reduce_mean(tf.matmul(p, p, transpose_b=True)), "each other"),
    "flipped": (lambda y, p, w: tf.reduce_mean(error(y, p[::-1])), "each other"),
    "ranks": (lambda y, p, w: tf.reduce_mean(y * tf.cumsum(p)), "each other"),
    "hardest": (lambda y, p, w: tf.reduce_mean(tf.math.top_k(p[:, 0], 1).values), "other than"),
}


def drawn(seed):
    """A loss made of sums, means, masks and scalar functions."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def term():
        values = pick(error, lambda y, p: p, lambda y, p: tf.abs(y - p)[:, :1])
        mask = pick(rare, lambda y: y[:, 2:], lambda y: 1 - y[:, :1])
        reduce = pick(
            lambda v, m: tf.reduce_mean(v),
            lambda v, m: 0.1 * tf.reduce_sum(v * m),
            lambda v, m: tf.reduce_sum(v) / rows(v),
            lambda v, m: tf.reduce_sum(v * m) / (tf.reduce_sum(m) + 0.5),
            masked_mean,
        )
        scalar = pick(*[tf.identity] * 4, tf.square, tf.math.log1p, tf.tanh)
        return lambda y, p: scalar(reduce(values(y, p), mask(y)))

    terms, penalty = [term() for _ in range(random.integers(1, 4))], pick(0.0, 0.1)
    return lambda y, p, w: sum(each(y, p) for each in terms) + penalty * tf.nn.l2_loss(w)


class Adds(twins.Through):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        self.add_loss(self.function(x))
        return x


def taggers():
    ids = keras.Input((4,), dtype="int32")
    hidden = layers.Dense(4, "tanh")(layers.Embedding(7, 3, mask_zero=True)(ids))
    return keras.Model(ids, {name: layers.Dense(3, "softmax", name=name)(hidden) for name in "ab"})


def sentences():
    random = np.random.default_rng(0)
    ids = random.integers(1, 7, (29, 4), "int32") * (np.arange(4) < np.arange(29)[:, None] // 2 % 5)
    return ids, {"a": ids % 3, "b": ids // 3}


def fixed(data, size):
    return tf.data.Dataset.from_tensor_slices(data).batch(size, drop_remainder=True)


class LossesTest(twins.TestCase):
    @on_layouts(*LINEAR, quick=4)
    @workers.extra_test
    def test_g1_linear_losses(self, window, name):
        self.assertAsOnOneDevice(with_loss(LINEAR[name]), window, loss=None)

    @workers.on_each(
        (2, 1, "stopped gradients"),
        *workers.extra(*((3, window, name) for name in OTHERS for window in (1, 2))),
    )
    def test_g1_other_losses_are_exact_over_workers(self, window, name):
        told = NOT_LINEAR if window > 1 else None
        self.assertAsOnOneDevice(with_loss(OTHERS[name]), window, loss=None, told=told)

    @on_layouts(*COUPLED, quick=1)
    def test_g1_losses_that_couple_rows_are_told_with_their_line(self, window, name):
        function, cause = COUPLED[name]
        told = rf"test_losses.py, line \d+\).*{cause}"
        self.assertAsOnOneDevice(with_loss(function), window, loss=None, told=told, epochs=1)

    @workers.on(3, *workers.extra(2))
    def test_g1_gathered_rows_are_whole_already(self):
        def pairs(y, p, w):
            is_ours = tf.distribute.has_strategy()
            everyones = collectives.allgather(p) if is_ours else p
            own = tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(p, everyones, False, True), 1))
            return own + tf.reduce_sum(tf.math.reduce_variance(everyones, 0))

        self.assertAsOnOneDevice(with_loss(pairs), loss=None, data=table(25))

    @on_layouts(quick=1)
    def test_g1_keras_dice(self, window):
        told = NOT_LINEAR if window > 1 else None
        self.assertAsOnOneDevice(network, window, loss=keras.losses.Dice(), told=told)

    @on_layouts(quick=1)
    def test_g1_two_outputs_under_one_mask(self, window):
        loss = dict.fromkeys("ab", "sparse_categorical_crossentropy")
        self.assertAsOnOneDevice(taggers, window, loss=loss, data=sentences())

    @workers.extra_test
    @workers.on(2)
    def test_g1_two_outputs_under_two_masks(self):
        losses = [keras.losses.SparseCategoricalCrossentropy(ignore_class=n) for n in (1, 2)]
        self.assertAsOnOneDevice(
            taggers, loss=dict(zip("ab", losses, strict=True)), data=sentences()
        )

    @on_layouts(lambda x: 0.01 * ops.sum(x**2), lambda x: 0.01 * ops.sum(x**2, 1), quick=1)
    def test_g1_an_added_sum_beside_a_mean(self, window, function):
        self.assertAsOnOneDevice(lambda: network(Adds(function)), window, data=table(24))

    @workers.on(2)
    def test_g1_an_added_sum_in_a_short_window_is_told(self):
        build = functools.partial(network, Adds(lambda x: 0.01 * ops.sum(x**2)))
        self.assertAsOnOneDevice(build, 2, data=table(18), told="full window", epochs=1)

    @on_layouts(False, True)
    @workers.extra_test
    def test_g1_a_fixed_number_of_rows(self, window, is_needed):
        def loss(y, p, w):
            count = y.shape[0] if is_needed else rows(y)
            flat = tf.reshape(error(y, p), [y.shape[0] if is_needed else -1, 3])
            return tf.reduce_sum(flat) / count + tf.reduce_mean(keras.losses.Huber()(y, p))

        self.assertAsOnOneDevice(with_loss(loss), window, loss=None, batch=fixed)

    @workers.on(2, *workers.extra(3))
    def test_g1_a_slice_by_the_fixed_number_of_rows(self):
        def loss(y, p, w):
            both = tf.concat([p, y], 0)
            return tf.reduce_mean(error(both[: p.shape[0]], both[p.shape[0] :]))

        self.assertAsOnOneDevice(with_loss(loss), loss=None, batch=fixed, epochs=1)

    @workers.on(2, *workers.extra(3))
    def test_g1_masked_text_that_is_padded_batch_by_batch(self):
        def build():
            embedding = layers.Embedding(7, 3, mask_zero=True)
            return keras.Sequential(
                [keras.Input((None,), dtype="int32"), embedding, layers.Dense(7, "softmax")]
            )

        def padded(ids, size):
            def trim(batch):
                longest = tf.reduce_max(tf.math.count_nonzero(batch, 1))
                return (tf.ensure_shape(batch[:, :longest], [None, None]),) * 2

            return tf.data.Dataset.from_tensor_slices(ids).batch(size).map(trim)

        options = {"loss": "sparse_categorical_crossentropy", "batch": padded, "epochs": 1}
        self.assertAsOnOneDevice(build, 2, data=sentences()[0][:24], **options)

    @on_layouts(*range(12), quick=2)
    @workers.extra_test
    def test_g1_drawn_losses_are_exact_or_told(self, window, seed):
        build = with_loss(drawn(seed))
        with self.recording_warnings() as told:
            ours = self.trained(build, window, loss=None)
        if window == 1 or not self.everyones(bool(told))[0]:
            self.assertEqual(told, [])
            self.assertSame(ours, self.trained(build, None, loss=None))

    @workers.on(2)
    @workers.extra_test
    def test_g1_in_a_pipeline(self):
        pipeline = tfdist.PipelineStrategy(2, 3)
        loss = dict.fromkeys("ab", "sparse_categorical_crossentropy")
        self.assertAsOnOneDevice(taggers, 2, loss=loss, data=sentences(), strategy=pipeline)

    @workers.extra_test
    @workers.on(2)
    def test_g1_other_losses_in_a_pipeline(self):
        def build():
            return network(Adds(lambda x: 0.01 * ops.sum(x**2)), layers.Dense(4))

        pipeline = tfdist.PipelineStrategy(2, 3)
        self.assertAsOnOneDevice(build, strategy=pipeline)
        dice = {"loss": keras.losses.Dice(), "strategy": pipeline, "epochs": 1}
        self.assertAsOnOneDevice(network, told=NOT_LINEAR, **dice)

    @on_layouts(quick=1)
    def test_g1_stock_losses_stay_exact_eagerly(self, window):
        x, y = table()
        loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
        data = x, (2 * y[:, 0]).astype("int32")
        self.assertAsOnOneDevice(network, window, loss=loss, data=data, run_eagerly=True)
        told = "under `run_eagerly`, a loss function that returns a scalar"
        self.assertAsOnOneDevice(
            network, window, loss=keras.losses.Dice(), told=told, run_eagerly=True
        )
