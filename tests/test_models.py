"""The trainer's networks, and a user's own."""

import functools
import math
import os
import sys
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests.support import workers
from tfdist import models
from tfdist.errors import UsageError
from tfdist.models import Norm
from tfdist.models.proxy import ProxyActivation
from tfdist.models.resnet import BASIC, BOTTLENECK, Widen

MNIST, CIFAR = ((28, 28, 1), 10), ((32, 32, 3), 10)
IMAGENET, FUSED = ((224, 224, 3), 1000), ((224, 224, 4), 1000)
LARGE = {"variant": "imagenet", "norm": Norm("group")}
IMAGES = np.random.default_rng(0).normal(size=(2, 7, 9, 2)).astype("float32")
ODD = IMAGES.shape[1:], 3

#: One block in each stage but the sixth, whose second is residual.
TINY = {"width_coefficient": 0.1, "depth_coefficient": 0.3}
TINY_NETWORKS = {
    "mlp": models.mlp,
    "bn_mlp": models.bn_mlp,
    "lenet": models.lenet,
    "resnet": functools.partial(models.resnet, size=8),
    "resnext": functools.partial(
        models.resnext, size=11, norm=Norm("group", 2, stable=True), convolution_groups=2
    ),
    "efficientnet": functools.partial(models.efficientnet, proxy_norm=True, **TINY),
    "squeezenet": functools.partial(models.squeezenet, variant="imagenet"),
}


@functools.cache
def outline(build, *arguments, **options):
    """A model whose weights have shapes and no values."""
    with keras.StatelessScope(initialize_variables=False):
        model = build(*arguments, **options)
    keras.backend.clear_session(free_memory=False)  # or the next such scope would give them values
    return model


def tiny_efficientnet(**options):
    return outline(models.efficientnet, *ODD, **{**TINY, **options})


def count(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def of_kind(model, kind):
    return [layer for layer in model.layers if isinstance(layer, kind)]


def width(model, name):
    return model.get_layer(name).output.shape[-1]


class NetworksTest(workers.TestCase):
    @parameterized.parameters(
        (81_700, models.mlp, MNIST, {}),
        (536_586, models.bn_mlp, MNIST, {}),
        (178_762, models.lenet, MNIST, {}),
        (75_290, models.resnet, (*CIFAR, 8), {}),
        (269_722, models.resnet, (*CIFAR, 20), {}),
        (464_154, models.resnet, (*CIFAR, 32), {}),
        (853_018, models.resnet, (*CIFAR, 56), {}),  # the usual one, of basic blocks
        (11_693_736, models.resnet, (*IMAGENET, 18), LARGE),
        (21_801_896, models.resnet, (*IMAGENET, 34), LARGE),
        (25_557_032, models.resnet, (*IMAGENET, 50), LARGE),
        (1_293_786, models.resnext, (*CIFAR, 29), {}),
        (9_415_016, models.resnext, (*FUSED, 14), LARGE),
        (9_411_880, models.resnext, (*IMAGENET, 14), LARGE),
        (44_177_704, models.resnext, (*IMAGENET, 101), LARGE),
        (1_077_932, models.efficientnet, (*CIFAR, "cifar"), {}),
        (5_288_836, models.efficientnet, (*FUSED, "B0"), {}),
        (5_288_548, models.efficientnet, (*IMAGENET, "B0"), {}),
        (7_794_472, models.efficientnet, (*FUSED, "B1"), {}),
        (7_794_184, models.efficientnet, (*IMAGENET, "B1"), {}),
        (19_341_616, models.efficientnet, (*IMAGENET, "B4"), {}),
        (19_328_168, models.efficientnet, (*IMAGENET, "B4"), {"group_dim": 16, "expand_ratio": 4}),
        (1_244_448, models.squeezenet, IMAGENET, {"variant": "imagenet"}),
    )
    def test_weights(self, expected, build, arguments, options):
        self.assertEqual(count(outline(build, *arguments, **options)), expected)

    @parameterized.parameters(
        *((name, "float16") for name in TINY_NETWORKS),
        ("resnet", "float32"),
        ("resnext", "mixed_bfloat16"),
        ("resnext", "mixed_float16"),
    )
    @workers.extra_test
    def test_gradients_at_each_precision(self, name, policy):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(policy)
        keras.utils.set_random_seed(0)
        model = TINY_NETWORKS[name](*ODD)
        with tf.GradientTape() as tape:
            logits = model(IMAGES, training=True)
        gradients = tape.gradient(logits, model.trainable_weights)
        self.assertEqual((logits.shape, logits.dtype), ((2, 3), tf.float32))
        self.assertTrue(all(np.isfinite(gradient).all() for gradient in gradients))
        self.assertTrue(np.any(gradients[0]))
        stored = "float16" if policy == "float16" else "float32"
        self.assertEqual({weight.dtype for weight in model.trainable_weights}, {stored})
        self.assertContainsSubset({w.dtype for w in model.non_trainable_weights}, {"float32"})
        self.assertEqual(model.layers[2].compute_dtype, policy.removeprefix("mixed_"))

    @parameterized.parameters(
        ["bn_mlp", *workers.extra("resnet", "resnext", "efficientnet", "squeezenet")]
    )
    def test_networks_load_in_safe_mode(self, name):
        model = TINY_NETWORKS[name](*ODD)
        model.save(self.folder / "model.keras")
        loaded = keras.models.load_model(self.folder / "model.keras")
        self.assertAllEqual(loaded(IMAGES), model(IMAGES))
        self.assertEqual(models.units(loaded), models.units(model))

    def test_the_choice_of_norm_reaches_the_layers_and_their_configs(self):
        for norm, expected in (
            (Norm(decay=0.5, span=2, stable=True), {"momentum": 0.5, "span": 2, "stable": True}),
            (Norm("group", 8, stable=True), {"groups": 8, "stable": True}),
        ):
            for layer in (
                outline(models.bn_mlp, *ODD, norm=norm).get_layer("norm2"),
                outline(models.resnet, *ODD, 8, norm=norm).get_layer("b3_0_2_norm"),
                tiny_efficientnet(norm=norm).get_layer("Top_norm"),
            ):
                copy = type(layer).from_config(layer.get_config())
                self.assertEqual({name: getattr(copy, name) for name in expected}, expected)

    @parameterized.parameters(
        ("resnet", {}, "b1_0", "b1_0_2"),
        *workers.extra(("efficientnet", {"proxy_norm": False, "se": False}, "block2a", "block3a")),
    )
    def test_a_seed_repeats_the_weights_and_kernels_differ(self, name, options, one, other):
        def kernels(seed):
            keras.utils.set_random_seed(seed)
            model = TINY_NETWORKS[name](*ODD, **options)
            return np.stack([model.get_layer(one).kernel, model.get_layer(other).kernel])

        first = kernels(1)
        self.assertAllEqual(kernels(1), first)
        self.assertNotAllClose(kernels(2), first)
        self.assertNotAllClose(*first)

    def test_the_variance_of_kernels(self):
        resnet = outline(models.resnet, *IMAGENET, 50, **LARGE)
        efficientnet = outline(models.efficientnet, *IMAGENET, "B0")
        for layer, variance in (
            (resnet.get_layer("b1_0_3"), 1 / 64),
            (efficientnet.get_layer("block5a"), 2 / 480),
            (efficientnet.get_layer("block6a_b"), 2 / 25),
            (efficientnet.get_layer("block6a_b_squeeze"), 2 / 28),
        ):
            kernel = layer.kernel_initializer(layer.kernel.shape)
            self.assertAllClose(np.var(kernel) / variance, 1, atol=0.06)

    @parameterized.parameters(
        (models.resnet, {"size": 50}, "8, 11, 14, 20, 29, 32, 38, 44, 47, 56, 65, 110, not 50"),
        (models.resnet, {"variant": "imagenet"}, "10, 14, 18, 26, 34, 50, 101, 152, not 20"),
        (models.resnet, {"variant": "mnist"}, "cifar, imagenet"),
        (models.resnet, {"norm": Norm("group")}, "16 channels of `b0_norm` into 32 groups"),
        (models.resnext, {"size": 20}, "11, 29, 38, 47, 56, 65, not 20"),
        (models.resnext, {"size": 14, "variant": "imagenet", "widenet": True}, "widenet"),
        (models.resnext, {"size": 11, "convolution_groups": 0}, "convolution_groups"),
        (models.squeezenet, {"variant": "mnist"}, "cifar, imagenet"),
        (models.efficientnet, {"size": "B8"}, "cifar, B0, B1.*B7, not 'B8'"),
        (models.efficientnet, {"group_dim": 5}, "32 channels of `block1a_b`.*group_dim"),
        (models.efficientnet, {"dropout_rate": 1}, "dropout_rate"),
        (models.efficientnet, {"block_survival_prob": 2}, "block_survival_prob"),
        (models.efficientnet, {"depth_coefficient": 0}, "depth_coefficient"),
    )
    def test_bad_arguments(self, build, options, message):
        with self.assertRaisesRegex(UsageError, message):
            build(*ODD, **options)

    def test_the_bypass_goes_around_every_other_fire_module(self):
        for use_bypass, expected in ((False, []), (True, [3, 5, 7, 9])):
            model = outline(models.squeezenet, *CIFAR, use_bypass=use_bypass)
            names = [layer.name for layer in of_kind(model, layers.Add)]
            self.assertEqual(names, [f"fire{number}_bypass" for number in expected])
            self.assertEqual(model.get_layer("fc1").kernel.shape, (512, 10))


class ResNetTest(workers.TestCase):
    def test_a_size_is_the_depth(self):
        for table, per_block in ((BASIC, 2), (BOTTLENECK, 3)):
            for size, blocks in (*table["cifar"].items(), *table["imagenet"].items()):
                self.assertEqual(per_block * sum(blocks) + 2, size)

    def test_a_bottleneck_strides_in_its_middle(self):
        model = outline(models.resnet, *IMAGENET, 50, **LARGE)
        names = ("b0", "b1_0", "b2_0", "b2_0_2", "b4_2_relu")
        self.assertEqual([model.get_layer(n).output.shape[1] for n in names], [112, 56, 56, 28, 7])

    @parameterized.parameters(Norm(), Norm("group", 16))
    def test_a_later_bottleneck_block_starts_as_the_identity(self, norm):
        model = models.resnet(*ODD, 29, norm=norm)
        gammas = [float(model.get_layer(f"b2_{i}_3_norm").gamma[0]) for i in range(3)]
        self.assertEqual(gammas, [1, 0, 0])

    def test_the_shortcut_subsamples_and_appends_zeros(self):
        expected = np.pad(IMAGES[:, ::2, ::2], [(0, 0)] * 3 + [(0, 1)])
        self.assertAllEqual(Widen(3, 2)(IMAGES), expected)

    @parameterized.parameters(
        ({}, (3, 3, 8, 256), [16, 64, 256]),
        ({"group_dim": 2}, (3, 3, 4, 128), [16, 64, 256]),
        ({"convolution_groups": 8}, (3, 3, 8, 64), [16, 64, 256]),
        ({"widenet": True}, (3, 3, 8, 256), [64, 256, 1024]),
    )
    def test_resnext_widths(self, options, kernel, widths):
        model = outline(models.resnext, *ODD, 11, **options)
        self.assertEqual(model.get_layer("b2_0_2").kernel.shape, kernel)
        self.assertEqual([width(model, n) for n in ("b0", "b1_0_relu", "b3_0_relu")], widths)


class EfficientNetTest(workers.TestCase):
    @parameterized.parameters(
        ({"dropout_rate": 0.5}, lambda m: m.get_layer("Top_dropout").rate, 0.2, 0.5),
        ({"dropout_rate": 0}, lambda m: len(of_kind(m, layers.Dropout)), 2, 1),
        ({"block_survival_prob": 1}, lambda m: len(of_kind(m, layers.Dropout)), 2, 1),
        ({"se": False}, lambda m: len(of_kind(m, layers.Multiply)), 8, 0),
        ({"depth_divisor": 12}, lambda m: width(m, "block7a_c"), 32, 36),
        ({"top_width": 640}, lambda m: width(m, "Top"), 128, 64),
        ({"top_width": 0}, lambda m: m.get_layer("Top_fc1").kernel.shape[0], 128, 32),
        ({"norm_epsilon": 0.5}, lambda m: m.get_layer("Top_norm").epsilon, 1e-3, 0.5),
        ({"norm": Norm("group", 1000)}, lambda m: m.get_layer("block0_norm").groups, 4, 8),
    )
    def test_options(self, options, read, usual, changed):
        self.assertEqual(read(tiny_efficientnet()), usual)
        self.assertEqual(read(tiny_efficientnet(**options)), changed)

    @parameterized.product(use_relu=[False, True], proxy_norm=[False, True])
    def test_activations(self, use_relu, proxy_norm):
        model = tiny_efficientnet(use_relu=use_relu, proxy_norm=proxy_norm)
        found = {layer.get_config().get("activation", "linear") for layer in model.layers}
        self.assertEqual(found, {"linear", "sigmoid", "relu" if use_relu else "silu"})

    def test_the_cifar_size_strides_twice_less(self):
        for data, size, side in ((CIFAR, "cifar", 4), (IMAGENET, "B0", 7)):
            top = outline(models.efficientnet, *data, size).get_layer("Top")
            self.assertEqual(top.output.shape[1:3], (side, side))

    def test_stochastic_depth(self):
        model = outline(models.efficientnet, *IMAGENET, "B0")
        rates = [layer.rate for layer in of_kind(model, layers.Dropout)[:-1]]
        self.assertAllClose(rates, 0.2 * np.array([2, 4, 6, 7, 9, 10, 12, 13, 14]) / 16)

        keras.utils.set_random_seed(0)
        model = models.efficientnet(*ODD, block_survival_prob=0.6, se=False, **TINY)
        drop, branch = model.get_layer("block6b_drop"), np.ones((2000, 2, 2, 3), "float32")
        first, second = (drop(branch, training=True).numpy() for _ in range(2))
        kept, chance = first[:, :1, :1, :1] > 0, 1 - 0.4 * 6 / 8
        self.assertAllClose(first, branch * kept / chance)
        self.assertNear(kept.mean(), chance, 0.03)
        self.assertNotAllClose(first, second)
        self.assertAllEqual(drop(branch), branch)
        self.assertIsInstance(drop.seed_generator, keras.random.SeedGenerator)
        self.assertIs(model.get_layer("block6b_sum").input[0], drop.output)

    def test_proxy_activations_take_over_gamma_and_beta(self):
        model = tiny_efficientnet(use_relu=False, proxy_norm=True)
        names = ("block2a_norm", "block2a_b_norm", "block2a_c_norm", "block2a_activation")
        self.assertEqual(
            [[weight.name for weight in model.get_layer(name).weights] for name in names],
            [[], [], ["gamma"], ["gamma_proxy", "beta_proxy", "spread_proxy", "shift_proxy"]],
        )
        scaled, unscaled_mean = model.get_layer("block2a_b_activation").output
        self.assertIs(model.get_layer("block2a_b_squeeze").input, unscaled_mean)
        self.assertIs(model.get_layer("block2a_b_gate").input[0], scaled)

    @parameterized.parameters(True, False)
    def test_proxy_activations_rescale_everywhere_but_at_the_top(self, se):
        model = tiny_efficientnet(proxy_norm=True, se=se, proxy_epsilon=0.5, proxy_recompute=se)
        proxies = of_kind(model, ProxyActivation)
        self.assertEqual([layer.rescale for layer in proxies], [True] * 16 + [False])
        self.assertEqual({(layer.epsilon, layer.recompute) for layer in proxies}, {(0.5, se)})


class UnitsTest(workers.TestCase):
    def assertUnitsCut(self, model):
        """Each unit starts at its layer, reads one tensor from outside, and names its weights."""
        starts, made, borrowed = [u.replace("/", "_") for u in models.units(model)], set(), {}
        for layer in model.layers[1:]:
            if layer.name in starts:
                unit, made = layer.name, set()
            sources = {id(tensor) for tensor in tf.nest.flatten(layer.input)}
            borrowed.setdefault(unit, set()).update(sources - made)
            made |= {id(tensor) for tensor in tf.nest.flatten(layer.output)}
            for weight in layer.weights:
                self.assertIn(unit, weight.path)
        self.assertEqual([(u, len(x)) for u, x in borrowed.items()], [(u, 1) for u in starts])

    def test_resnet(self):
        model = outline(models.resnet, *CIFAR, 8)
        expected = "b0 b1/0 b1/0/relu b2/0 b2/0/relu b3/0 b3/0/relu reduce_mean fc1"
        self.assertEqual(" ".join(models.units(model)), expected)
        self.assertUnitsCut(model)

    @parameterized.parameters(
        ({}, "block2a block2a/b"),
        ({"top_width": 0}, "block2a block2a/b"),
        ({"use_relu": False, "proxy_norm": True}, "block2a block2a/b"),
        ({"expand_ratio": 1}, "block2a/b"),
    )
    def test_efficientnet(self, options, second):
        model = tiny_efficientnet(**options)
        found = " ".join(models.units(model))
        self.assertStartsWith(found, f"block0 block1a {second} block2a/c ")
        self.assertRegex(found, "block6a/c block6b (block7a )?block7a/b block7a/c Top$")
        self.assertUnitsCut(model)

    def test_the_splits_of_the_named_configurations(self):
        resnet = outline(models.resnet, *IMAGENET, 50, **LARGE)
        blocks = ("b1/0", "b1/2", "b2/0", "b2/2", "b2/3", "b3/0", "b3/3", "b3/5")
        self.assertContainsSubset([f"{block}/relu" for block in blocks], models.units(resnet))
        self.assertUnitsCut(resnet)
        for options in ({}, {"group_dim": 16, "expand_ratio": 4}):
            b4 = outline(models.efficientnet, *IMAGENET, "B4", **options)
            splits = ["block1a/b", "block2b", "block2c", "block4b", "block4c", "block6a", "block6c"]
            self.assertContainsSubset(splits, models.units(b4))
            self.assertNotIn("block1a", models.units(b4))
            self.assertUnitsCut(b4)

    def test_other_models_have_their_layers(self):
        mlp = outline(models.mlp, *MNIST)
        self.assertEqual(models.units(mlp), ["flatten", "dense1", "dense2", "fc1"])
        namesake = keras.Sequential(
            [layers.ReLU(name="b1_0"), layers.ReLU(name="x")], name="resnet"
        )
        self.assertEqual(models.units(namesake), ["b1_0", "x"])


def functional(*steps, shape=ODD[0]):
    image = keras.Input(shape)
    return keras.Model(image, functools.reduce(lambda x, step: step(x), steps, image))


def linear(*last, shape=ODD[0], classes=3):
    return functional(layers.Flatten(), layers.Dense(classes), *last, shape=shape)


def two_inputs():
    inputs = [keras.Input(ODD[0]), keras.Input(ODD[0])]
    return keras.Model(inputs, layers.Add()(inputs))


class Unregistered(keras.Layer):
    def call(self, inputs):
        return inputs


MODULE = """
import keras

def sequential(shape, classes):
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(classes)])

class Subclassed(keras.Model):
    def __init__(self, shape, classes):
        super().__init__()
        self.body = sequential(shape, classes)

    def call(self, images):
        return self.body(images)

def layer(shape, classes):
    return keras.layers.Dense(classes)

def fails(shape, classes):
    return 1 / 0

def no_arguments():
    pass

def volumes(shape, classes):
    return keras.Sequential([keras.layers.Conv3D(classes, 1)])
"""


class UserModelTest(workers.TestCase):
    def setUp(self):
        super().setUp()
        (self.folder / "own").mkdir()
        (self.folder / "own" / "nets.py").write_text(MODULE)
        (self.folder / "own" / "broken.py").write_text("def f(:")
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)
        self.enter_context(mock.patch.object(sys, "path", [path for path in sys.path if path]))
        for name in ("own", "own.nets"):
            self.addCleanup(sys.modules.pop, name, None)

    def assertRefused(self, spec, message):
        with self.assertRaisesRegex(UsageError, message) as caught:
            models.load_user_model(spec, *ODD)
        self.assertIn(spec, str(caught.exception))
        self.assertNotIn("\n", str(caught.exception))

    def test_a_file(self):
        model = linear()
        model.compile("adam", "mse")
        model.save("my model.keras")
        loaded = models.load_user_model("my model.keras", *ODD)
        self.assertAllEqual(loaded(IMAGES), model(IMAGES))
        self.assertFalse(loaded.compiled)

    def test_a_grey_input_may_lack_its_channel_axis(self):
        linear(shape=(7, 9)).save("model.keras")
        self.assertEqual(count(models.load_user_model("model.keras", (7, 9, 1), 3)), 64 * 3)

    def test_a_runs_file_gives_its_network(self):
        network, normalise = linear(shape=(7, 9, 4)), models.Normalise("scale", 16, fused=True)
        functional(normalise, network).save("model.keras")
        images = normalise.apply(IMAGES)
        self.assertAllEqual(keras.models.load_model("model.keras")(IMAGES), network(images))
        loaded = models.load_user_model("model.keras", (7, 9, 4), 3)
        self.assertAllEqual(loaded(images), network(images))

    @parameterized.parameters("sequential", "Subclassed")
    def test_a_function_in_the_current_directory(self, name):
        self.assertEqual(count(models.load_user_model(f"own.nets:{name}", *ODD)), 127 * 3)

    @parameterized.parameters(
        ("absent.keras", "no model file"),
        ("model.h5", "neither a .keras file nor"),
        ("own.absent:f", "No module named 'own.absent'"),
        ("own.broken:f", "SyntaxError.*broken.py"),
        ("own.nets:layer", "gives a Dense"),
        ("own.nets:fails", r"nets.py:19 .*ZeroDivisionError"),
        ("own.nets:no_arguments", r"no_arguments\(\(7, 9, 2\), 3\).*takes 0 positional"),
        ("own.nets:volumes", r"fails on images of shape \(7, 9, 2\).*ndim"),
    )
    def test_bad_names(self, spec, message):
        self.assertRefused(spec, message)

    def test_a_missing_function(self):
        with self.assertRaisesRegex(UsageError, "nets.py has no function `absent`"):
            models.load_user_model("own.nets:absent", *ODD)

    @parameterized.parameters(
        (lambda: linear(layers.Lambda(lambda x: x)), "Lambda.*package.module:function"),
        (lambda: linear(Unregistered()), "needs `Unregistered`"),
        (lambda: linear(shape=(7, 9, 3)), r"\(7, 9, 3\), but the data's are \(7, 9, 2\)"),
        (lambda: linear(classes=4), r"\(4,\).* 3 classes"),
        (lambda: linear(lambda x: [x, layers.ReLU()(x)]), "2 outputs"),
        (two_inputs, "2 inputs"),
    )
    def test_unfit_files(self, build, message):
        build().save("model.keras")
        self.assertRefused("model.keras", message)

    def test_damaged_files(self):
        path = self.folder / "model.keras"
        linear().save(path)
        path.write_bytes(path.read_bytes()[:-100])
        self.assertRefused(path.name, "cut short")
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("notes.txt", "")
        self.assertRefused(path.name, "does not load.*config.json")

    def test_takes_raw_pixels(self):
        for steps, expected in (
            ([layers.Rescaling(0.5), layers.Dense(2)], True),
            ([layers.RandomFlip(), functional(layers.Normalization()), layers.Dense(2)], True),
            ([layers.Dense(2), layers.Rescaling(0.5)], False),
            ([layers.Flatten()], False),
        ):
            self.assertEqual(models.takes_raw_pixels(functional(*steps)), expected)

    def test_gives_probabilities(self):
        for last, expected in (
            ([layers.Softmax()], True),
            ([keras.ops.softmax], True),
            ([layers.Dense(3, tf.nn.softmax)], True),
            ([layers.Activation("softmax"), layers.Activation("linear", dtype="float32")], True),
            ([keras.Sequential([layers.Dense(3, "softmax")])], True),
            ([layers.Softmax(), layers.Dense(3)], False),
            ([layers.Activation("log_softmax")], False),
            ([], False),
        ):
            self.assertEqual(models.gives_probabilities(linear(*last)), expected)
