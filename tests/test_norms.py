"""The networks' layers against NumPy: norms, proxy activations, convolutions and input scaling."""

import statistics
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist
from tests.support import workers
from tfdist.errors import UsageError
from tfdist.models import Norm, Normalise
from tfdist.models.convolution import convolution
from tfdist.models.norms import BatchNorm
from tfdist.models.proxy import ProxyActivation


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape).astype("float32")


def randomise(layer, x):
    """Builds the layer, and returns its new trainable weights."""
    layer.build(x.shape)
    for seed, weight in enumerate(layer.trainable_weights, start=1):
        weight.assign(normal(*weight.shape, seed=seed) / 3)
    return [weight.numpy() for weight in layer.trainable_weights]


def loss_of(outputs):
    return sum(tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) for y in tf.nest.flatten(outputs))


def run(layer, x):
    """The outputs in training, and the gradients of `loss_of` by `x` and the weights."""
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = layer(x, training=True)
        loss = loss_of(outputs)
    return outputs, tape.gradient(loss, [x, *layer.trainable_weights])


def expect(oracle, *arguments):
    """What `run` must give, with the gradients from central differences in float64."""
    arguments = [np.array(argument, np.float64) for argument in arguments]
    gradients = [np.zeros_like(argument) for argument in arguments]
    for argument, gradient in zip(arguments, gradients, strict=True):
        for index in np.ndindex(argument.shape):
            for step in (1e-6, -1e-6):
                argument[index] += step
                loss = sum(np.sin(y).sum() for y in tf.nest.flatten(oracle(*arguments)))
                gradient[index] += loss / (2 * step)
                argument[index] -= step
    return oracle(*arguments), gradients


def standardised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm(x, gamma=1, beta=0):
    return standardised(x, tuple(range(x.ndim - 1)), 1e-5) * gamma + beta


def group_norm(x, gamma=1, beta=0):
    grouped = x.reshape(len(x), -1, 2, x.shape[-1] // 2)
    return standardised(grouped, (1, 3), 1.53e-5).reshape(x.shape) * gamma + beta


class Case(workers.TestCase):
    def assertMatches(self, found, expected):
        self.assertAllClose(found, expected, atol=1e-4, rtol=1e-4)


class NormsTest(Case):
    @parameterized.product(
        (
            {"norm": Norm(), "oracle": batch_norm},
            {"norm": Norm(span=2), "oracle": batch_norm},
            {"norm": Norm("group", 2), "oracle": group_norm},
            {"norm": Norm("group", 2, stable=True), "oracle": group_norm},
        ),
        shape=[(3, 2, 3, 6), (5, 6)],
        options=[{}, {"center": False}, {"center": False, "scale": False}],
    )
    def test_outputs_and_gradients(self, norm, oracle, shape, options):
        layer, x = norm.layer("norm", **options), normal(*shape)
        weights = randomise(layer, x)
        self.assertLen(weights, 2 - len(options))
        self.assertMatches(run(layer, x), expect(oracle, x, *weights))

    @parameterized.product(dtype=["float32", "float16"], shape=[(3, 2, 2, 4), (5, 4)])
    def test_moving_statistics_decay_in_float32(self, dtype, shape):
        layer, x = Norm(decay=0.75).layer("norm", dtype=dtype), normal(*shape).astype("float16")
        layer(x, training=True)
        rows = x.reshape(-1, 4).astype("float64")
        self.assertEqual([w.dtype for w in layer.weights], [dtype, dtype, "float32", "float32"])
        self.assertAllClose(layer.get_weights()[2:], [rows.mean(0) / 4, 0.75 + rows.var(0) / 4])

    @parameterized.parameters(("float32", 1e-5), ("mixed_float16", 1e-2), ("mixed_bfloat16", 1e-1))
    def test_fused_batch_norm_is_keras_batch_norm(self, dtype, tolerance):
        x, results = normal(3, 2, 2, 4), []
        for kind in (BatchNorm, keras.layers.BatchNormalization):
            layer = kind(momentum=0.5, epsilon=1e-5, dtype=dtype)
            trained, gradients = run(layer, x)
            outputs = [tf.cast(y, tf.float32) for y in (trained, layer(x))]
            results.append([outputs, gradients, layer.get_weights()])
        self.assertAllClose(*results, atol=tolerance, rtol=tolerance)

    def test_group_statistics_do_not_overflow_in_float16(self):
        x = (300 * normal(2, 2, 2, 4)).astype("float16")
        outputs = Norm("group", 2).layer("norm", dtype="float16")(x)
        self.assertAllClose(outputs, group_norm(x.astype("float64")), atol=1e-3, rtol=1e-3)

    def assertOnlyStableSurvivesALargeMean(self, x, expected, **norm):
        one_pass, two_passes = (
            np.abs(Norm(stable=stable, **norm).layer("norm")(x, training=True) - expected).max()
            for stable in (False, True)
        )
        self.assertLess(two_passes, 0.01)
        self.assertGreater(one_pass, 0.1)

    def test_stable_group_norm(self):
        x = normal(2, 2, 2, 4) + 1e4
        expected = group_norm(x.astype("float64"))
        self.assertOnlyStableSurvivesALargeMean(x, expected, kind="group", groups=2)

    @workers.on(2)
    def test_pooled_batch_norm_is_batch_norm_of_the_joint_batch(self):
        x, mine = normal(5, 2, 2, 3), [slice(0, 1), slice(1, 5)][self.rank]
        for stable in (False, True):
            with self.strategy.scope():
                layer = Norm(decay=0.5, span=2, stable=stable).layer("norm")
                weights = randomise(layer, x)
                outputs, (by_x, *by_weights) = run(layer, x[mine])
            expected, (all_by_x, *all_by_weights) = expect(batch_norm, x, *weights)
            self.assertMatches([outputs, by_x], [expected[mine], all_by_x[mine]])
            self.assertMatches(tfdist.collectives.allreduce(by_weights), all_by_weights)
            moving = [x.mean((0, 1, 2)) / 2, 0.5 + x.var((0, 1, 2)) / 2]
            self.assertMatches(layer.get_weights()[2:], moving)
        x += 1e4
        expected = batch_norm(x.astype("float64"))[mine]
        with self.strategy.scope():
            self.assertOnlyStableSurvivesALargeMean(x[mine], expected, span=2)

    @workers.on(2)
    def test_pooled_batch_norm_trains_as_on_one_device(self):
        def build():
            keras.utils.set_random_seed(0)
            first = [keras.Input((2, 2, 3)), keras.layers.Conv2D(2, 1, use_bias=False)]
            model = keras.Sequential([*first, Norm(span=2).layer("norm")])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            return model

        x, y, alone = normal(4, 2, 2, 3), normal(4, 2, 2, 2, seed=1), build()
        alone.fit(x, y, batch_size=3, shuffle=False, verbose=0)
        with self.strategy.scope():
            model = build()
        model.fit(x, y, batch_size=3, shuffle=False, verbose=0)  # 2 + 1 rows, then 1 + 0
        self.assertMatches(model.get_weights(), alone.get_weights())

    @parameterized.parameters((1, [1, 3]), (3, [1, 3]), (5, [5, 7]), (7, [5, 7]))
    def test_a_pool_is_a_run_of_consecutive_replicas(self, rank, pool):
        strategy = mock.Mock(rank=rank, replica_ranks=(1, 3, 5, 7))
        allreduce = mock.Mock(side_effect=lambda values, group: values)
        layer, x = Norm(span=2).layer("norm"), normal(3, 2)
        layer(x)
        with (
            mock.patch.object(tf.distribute, "get_strategy", return_value=strategy),
            mock.patch.object(tfdist.collectives, "allreduce", allreduce),
        ):
            layer(x, training=True)
            layer(x, training=False)
        allreduce.assert_called_once_with(mock.ANY, group=pool)

    @parameterized.parameters(
        ({"kind": "layer"}, "batch, group, not 'layer'"),
        ({"groups": 0}, "groups"),
        ({"span": 0}, "span"),
        ({"decay": 1.5}, "decay"),
        ({"kind": "group", "groups": 4}, "6 channels of `norm` into 4 groups.*1, 2, 3"),
    )
    def test_bad_norms(self, options, message):
        with self.assertRaisesRegex(UsageError, message):
            Norm(**options).layer("norm")(keras.Input((2, 2, 6)))


class ProxyTest(Case):
    @parameterized.product(
        activation=["relu", "silu"],
        recompute=[False, True],
        options=[{}, {"rescale": False}, {"squeeze": True}],
    )
    def test_outputs_and_gradients(self, activation, recompute, options):
        z = np.array([[statistics.NormalDist().inv_cdf((2 * i + 1) / 400)] for i in range(200)])
        f = {"relu": lambda x: np.maximum(x, 0), "silu": lambda x: x / (1 + np.exp(-x))}[activation]

        def oracle(x, gamma, beta, spread, shift):
            proxy = f(gamma * ((1 + spread) * z + shift) + beta)
            centred = f(gamma * x + beta) - proxy.mean(0)
            y = centred if "rescale" in options else centred / np.sqrt(proxy.var(0) + 0.1)
            return (y, centred.mean((1, 2), keepdims=True)) if "squeeze" in options else y

        layer, x = ProxyActivation(activation, 0.1, recompute, **options), normal(2, 2, 2, 3)
        weights = randomise(layer, x)
        self.assertMatches(run(layer, x), expect(oracle, x, *weights))

    def test_recomputing_activates_again_in_the_backward_pass(self):
        def activations(recompute):
            layer, x = ProxyActivation("relu", recompute=recompute), normal(1, 1, 1, 2)
            layer.build(x.shape)
            graph = (
                tf.function(lambda: run(layer, x), autograph=False).get_concrete_function().graph
            )
            return sum(op.type == "Relu" for op in graph.get_operations())

        self.assertEqual(activations(True), 2 * activations(False))


class GroupedConvTest(Case):
    @parameterized.parameters((3, 1, 1), (3, 1, 2), (3, 2, 1), (10, 4, 2), (2, 33, 1))
    def test_it_is_one_convolution_for_each_group(self, groups, depth, stride):
        x = normal(2, 5, 4, groups * depth) / depth
        layer = convolution(groups * depth, 3, stride, groups=groups, name="conv")
        x, kernel = tf.constant(x), tf.constant(*randomise(layer, x))
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            pairs = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
            expected = tf.concat([tf.nn.conv2d(a, b, stride, "SAME") for a, b in pairs], 3)
            loss = loss_of(expected)
        found = tf.function(lambda: run(layer, x), autograph=False)()
        self.assertMatches(found, (expected, tape.gradient(loss, [x, kernel])))
        with mock.patch.object(tf.config, "get_visible_devices", return_value=["a GPU"]):
            self.assertMatches(layer(x), expected)


class NormaliseTest(Case):
    PIXELS = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)

    @parameterized.product(
        (
            {"kind": "scale", "oracle": lambda x: x / 255},
            {"kind": "standardise", "oracle": lambda x: standardised(x, (1, 2, 3), 0)},
            {"kind": "subtract_mean", "oracle": lambda x: x - (123.68, 116.78, 103.94)},
            {
                "kind": "channel_statistics",
                "oracle": lambda x: (x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
            },
        ),
        fused=[False, True],
    )
    def test_kinds(self, kind, oracle, fused):
        expected = np.pad(oracle(self.PIXELS.astype("float64")), [(0, 0)] * 3 + [(0, int(fused))])
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy("float16")
        layer = Normalise(kind, fused=fused)
        self.assertMatches(layer(self.PIXELS), expected)
        self.assertEqual(layer(keras.Input((4, 5, 3))).shape[1:], expected.shape[1:])
        if not fused:
            self.assertMatches(Normalise(kind, 1)(self.PIXELS / 255), expected)

    @parameterized.parameters(False, True)
    def test_apply_takes_single_images_in_a_dataset(self, fused):
        layer = Normalise("standardise", fused=fused)
        images = tf.data.Dataset.from_tensor_slices(self.PIXELS).map(layer.apply)
        self.assertMatches(next(iter(images.batch(2))), layer(self.PIXELS))

    def test_a_nearly_flat_image_is_not_blown_up(self):
        x = np.zeros((1, 32, 32, 3), np.uint8)
        x[0, 0, 0, 0] = 1
        self.assertMatches(Normalise("standardise")(x), (x - x.mean()) * np.sqrt(3072))

    def test_grey_images_get_the_average_statistics(self):
        x = self.PIXELS[..., :1]
        self.assertMatches(Normalise("subtract_mean")(x), x - 114.8)
        expected = np.pad((x / 255 - 0.449) / 0.226, [(0, 0)] * 3 + [(0, 3)])
        self.assertMatches(Normalise("channel_statistics", fused=True)(x), expected)

    def test_an_unknown_kind(self):
        with self.assertRaisesRegex(UsageError, "scale, standardise"):
            Normalise("whiten")
