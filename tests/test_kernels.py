"""The faster kernels give what Keras's own ops give, and they are the ones that run."""

import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import tfdist
from tests.gpu import placement
from tests.support import oracle, workers
from tests.support.oracle import batched, reference, sgd, table
from tfdist.kernels import convolutions, rewrites
from tfdist.kernels import layers as fused
from tfdist.optimizers import Shard, compiled

WORDS = 11


@contextlib.contextmanager
def at_any_size():
    with (
        mock.patch.multiple(convolutions, _FEWEST_CHANNELS=1, _FEWEST_UNFOLDED_CHANNELS=1),
        mock.patch.multiple(rewrites, _MANY_CLASSES=1, _LARGE=1),
        mock.patch.object(fused, "_COMPILE_FROM", 1),
        mock.patch.multiple(compiled, _COMPILE_FROM_WEIGHTS=1, _SHARE_FROM_VARIABLES=1),
    ):
        yield


def rewritten(function, *arguments):
    """The results with the rules, on an open number of rows, and the types of the ops that ran."""

    def run(*given):
        results = [tf.identity(x) for x in function(*given)]
        rewrites.apply(tf.compat.v1.get_default_graph().get_operations())
        return results

    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arguments]
    with at_any_size(), placement.recording(10) as ops:
        results = tf.function(run, specs, autograph=False)(*arguments)
    return results, " ".join(each.op for each in ops)


def decoder():
    ids = keras.Input((4,), dtype="int32")
    words = getattr(layers, "ReversibleEmbedding", layers.Embedding)(WORDS, 6)
    x = words(ids)
    x += layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    x += layers.Dense(6)(layers.Dense(8, "gelu")(layers.LayerNormalization()(x)))
    x = layers.Activation(lambda x: keras.ops.gelu(x, approximate=True))(x)
    return keras.Model(ids, words(x, reverse=True))


def images(**options):
    return keras.Sequential(
        [
            keras.Input((5, 4, 2)),
            *(layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization(**options)),
            *(layers.Activation("gelu"), layers.Conv2D(4, 1, 2), layers.Flatten()),
            layers.Dense(3, "softmax"),
        ]
    )


class Penalised(keras.Model):
    """Its loss has the norm of a gradient, as a WGAN's critic's does."""

    def __init__(self):
        super().__init__()
        self.body = images()

    def call(self, x, training=False):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.body(x, training=training)
            first = y[:, 0]
        self.add_loss(tf.reduce_mean(tf.square(tape.gradient(first, x))) * 10)
        return y


class RulesTest(oracle.TestCase):
    def test_a_convolution_as_a_product_has_the_same_results_and_gradients(self):
        random = np.random.default_rng(0)
        for case in range(16):
            is_pointwise = case % 2
            size = [1, 1] if is_pointwise else random.integers([1, 2], 4).tolist()
            strides = random.integers(1, 4, 2).tolist() if is_pointwise else [1, 1]
            padding = random.choice(["SAME", "VALID"])
            x = tf.constant(random.normal(size=(2, *random.integers(3, 8, 2), 3)), tf.float32)
            w = tf.constant(random.normal(size=(*size, 3, 2)), tf.float32)

            def passes(x, w=w, strides=strides, padding=padding):
                with tf.GradientTape() as tape:
                    tape.watch([x, w])
                    y = tf.sin(tf.nn.conv2d(x, w, strides, padding))
                return y, *tape.gradient(y, [x, w])

            results, ran = rewritten(passes, x)
            self.assertNotIn("Conv2D", ran)
            self.assertAllClose(results, list(passes(x)), atol=2e-5, msg=(size, strides, padding))

    @parameterized.parameters(
        {"strides": 2}, {"dilations": 2}, {"padding": [[0, 0], [1, 0], [0, 1], [0, 0]]}
    )
    def test_other_convolutions_stay(self, **options):
        def convolve(x):
            kernel = tf.ones([2, 2, 3, 2])
            y = tf.nn.conv2d(x, kernel, **{"strides": 1, "padding": "SAME", **options})
            return [y, tf.sin(y), tf.cos(y), tf.tanh(y)]  # a graph too large for an eager op

        x = tf.random.stateless_normal([2, 4, 4, 3], [0, 0])
        results, ran = rewritten(convolve, x)
        self.assertIn("Conv2D", ran)
        self.assertSame(results, convolve(x))

    def test_the_cross_entropy_counts_a_long_tail_of_unlikely_words(self):
        logits = np.random.default_rng(0).normal(-17, 2, [8, 50_257]).astype("float32")
        logits[:, 300], labels = 0, tf.fill([8], 300)
        total = np.exp(logits.astype("float64")).sum(1)

        def passes(logits, labels):
            return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)

        (losses, gradient), ran = rewritten(passes, tf.constant(logits), labels)
        self.assertNotIn("CrossEntropy", ran)
        # The stock kernel is off by up to 2e-6, and a sum from left to right by 1e-5.
        self.assertAllClose(losses, np.log(total), rtol=0, atol=3e-6)
        self.assertAllClose(gradient[:, 300], 1 / total - 1, rtol=0, atol=3e-6)

    def test_the_cross_entropy_holds_for_extreme_logits(self):
        logits = tf.constant([[1e3, -1e3, 0], [1e3, -1e3, 0], [-np.inf, 1, 2], [3, 3, 3.0]])

        def passes(logits, labels):
            with tf.GradientTape() as tape:
                tape.watch(logits)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            return losses, tape.gradient(losses, logits)

        labels = tf.constant([0, 1, 1, 2], tf.int64)
        results, ran = rewritten(passes, logits, labels)
        self.assertNotIn("CrossEntropy", ran)
        self.assertSame(results, list(passes(logits, labels)))
        for bad in (np.nan, np.inf):  # a loss scale must see an overflow
            (_, gradient), _ = rewritten(passes, tf.constant([[bad, 0, 1]]), labels[:1])
            self.assertFalse(np.isfinite(gradient).all())
        for label in (-1, 3):
            with self.assertRaises(tf.errors.InvalidArgumentError):
                rewritten(passes, logits[:1], tf.constant([label], tf.int64))


class ModelsTest(oracle.TestCase):
    @workers.on_each(
        (2, {}), (2, {"fsdp": 2, "recompute": True}), *workers.extra((2, {"stages": 2}))
    )
    @workers.extra_test
    def test_a_decoder_with_a_tied_vocabulary(self, layout):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        data = batched(tuple(np.random.default_rng(0).integers(WORDS, size=(2, 11, 4))), 6)
        ref = reference(decoder, sgd, loss)
        with tfdist.MeshStrategy(min_shard_size=0, **layout).scope():
            model = oracle.compiled(decoder, sgd, loss)
        with at_any_size(), placement.recording(10) as ops:
            history = oracle.fit("model.fit", model, data, epochs=2)
        self.assertSame(history, oracle.fit("model.fit", ref, data, epochs=2))
        self.assertSame(model.get_weights(), ref.get_weights())
        ran = " ".join(each.op for each in ops)
        for slow in ("CrossEntropy", "Erfc", "Tanh") + ("UnsortedSegmentSum",) * (not layout):
            self.assertNotIn(slow, ran)

    @parameterized.parameters(
        (images,),
        *workers.extra(
            (lambda: images(scale=False, center=False, epsilon=1e-7),),
            (lambda: images(trainable=False, moving_mean_initializer="ones"),),
            (Penalised,),
        ),
    )
    @workers.on(1)
    def test_batch_norm_and_gelu(self, build):
        x = np.random.default_rng(0).normal(size=(7, 5, 4, 2)).astype("float32")
        data = batched((x, table(7)[1]), 4)
        model, ref = self.distributed(build), reference(build)
        with self.strategy.scope():
            model(x)
        ref(x)
        model.set_weights(ref.get_weights())
        with at_any_size(), placement.recording(10) as ops:
            self.assertTrainsLike("model.fit", model, data, ref, data)
            self.assertSame(model.predict(x, verbose=0), ref(x))
        ran = " ".join(each.op for each in ops)
        self.assertIn("FusedBatchNorm", ran)
        # A second derivative's images have no known size, so its convolution stays.
        self.assertEqual("Conv2D" in ran, build is Penalised)

    @workers.on(1)
    def test_a_batch_norm_with_moments_of_its_own_keeps_them(self):
        class Uncentred(layers.BatchNormalization):
            def _moments(self, inputs, mask):
                return tf.zeros(2), tf.reduce_mean(tf.square(inputs), [0, 1, 2])

        def build():
            head = layers.Flatten(), layers.Dense(3, "softmax")
            return keras.Sequential([keras.Input((2, 2, 2)), Uncentred(), *head])

        data = batched((np.arange(32, dtype="float32").reshape(4, 2, 2, 2) / 16, table(4)[1]), 4)
        self.assertTrainsLike("model.fit", self.distributed(build), data, reference(build), data)

    @workers.on(1)
    def test_bfloat16_stays_within_its_rounding(self):
        x = np.random.default_rng(0).normal(size=(8, 5, 4, 2)).astype("float32")
        with oracle.policy("mixed_bfloat16"):
            model, ref = self.distributed(images), reference(images)
        start = ref.get_weights()
        with at_any_size():
            for each in (model, ref):
                each.train_on_batch(x, table(8)[1])
        for ours, theirs, first in zip(model.get_weights(), ref.get_weights(), start, strict=True):
            self.assertAllClose(
                ours, theirs, rtol=0, atol=1e-3 + 0.03 * np.abs(theirs - first).max()
            )


def adamw(**options):
    optimizer = keras.optimizers.AdamW(0.01, 0.5, **options)
    optimizer.exclude_from_weight_decay(var_names=["spared"])
    return optimizer


class Spared(keras.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape[1:], "ones", name="spared")

    def call(self, x):
        return x + self.shift


def repeated():
    return oracle.network(*(layers.Dense(8, "tanh") for _ in range(3)), Spared())


UPDATES = {
    "decay and a global norm": lambda: adamw(global_clipnorm=0.1),
    "a schedule and an average": lambda: keras.optimizers.SGD(
        keras.optimizers.schedules.CosineDecay(0.1, 5), 0.9, weight_decay=0.1, use_ema=True
    ),
    "a scale": lambda: sgd(loss_scale_factor=8.0, global_clipnorm=0.1),
    **{name: getattr(keras.optimizers, name) for name in ("Nadam", "RMSprop", "Adagrad", "Lion")},
}


class SharedUpdateTest(oracle.TestCase):
    @workers.on_each(
        *((1, name, None) for name in list(UPDATES)[:4]),
        *((2, "decay and a global norm", layout) for layout in ("Shard", "fsdp")),
        *workers.extra(
            *((3, name, layout) for name in UPDATES for layout in (None, "Shard", "fsdp"))
        ),
    )
    @workers.extra_test
    def test_variables_of_one_shape_share_a_function(self, name, layout):
        data, ref = batched(table(9), 5), reference(repeated, UPDATES[name])
        wrap = Shard if layout == "Shard" else lambda optimizer: optimizer
        with tfdist.MeshStrategy(fsdp=-1 if layout == "fsdp" else 1, min_shard_size=0).scope():
            model = oracle.compiled(repeated, lambda: wrap(UPDATES[name]()))
        call_on = mock.Mock(wraps=tfdist.internals.call_on)
        with at_any_size(), mock.patch.object(tfdist.internals, "call_on", call_on):
            history = oracle.fit("model.fit", model, data, epochs=2)
        self.assertSame(history, oracle.fit("model.fit", ref, data, epochs=2))
        self.assertSame(model.get_weights(), ref.get_weights())
        functions = [call.args[0] for call in call_on.call_args_list]
        self.assertNotEmpty(functions)
        if not layout:
            self.assertSameState(model, ref)
            self.assertEqual(
                (len(functions), len(set(functions))), (11, 6 if "decay" in name else 5)
            )
