"""The trainer's networks."""

import math

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import workers
from tfdist import models
from tfdist.flags.model import RESNET_SIZES
from tfdist.models.norms import BatchNorm
from tfdist.models.resnet import BASIC, BOTTLENECK, Widen


class ModelsTest(workers.TestCase):
    @parameterized.parameters(
        (models.mlp, (28, 28, 1), (), 81_700),
        (models.bn_mlp, (28, 28, 1), (), 536_586),
        (models.lenet, (28, 28, 1), (), 178_762),
        (models.resnet, (32, 32, 3), (8,), 75_290),
        (models.resnet, (32, 32, 3), (20,), 269_722),
        (models.resnet, (32, 32, 3), (32,), 464_154),
    )
    def test_weights(self, build, shape, size, expected):
        weights = build(shape, 10, *size).trainable_weights
        self.assertEqual(sum(math.prod(weight.shape) for weight in weights), expected)

    @parameterized.parameters(
        (models.mlp, ()), (models.bn_mlp, ()), (models.lenet, ()), (models.resnet, (11,))
    )
    def test_models_adapt_to_the_data_and_load_in_safe_mode(self, build, size):
        model, images = build((7, 9, 2), 3, *size), np.random.default_rng(0).random((2, 7, 9, 2))
        model.save(self.folder / "model.keras")
        self.assertEqual(model(images).shape, (2, 3))
        self.assertAllEqual(
            keras.models.load_model(self.folder / "model.keras")(images), model(images)
        )

    def test_the_flag_offers_every_resnet(self):
        self.assertCountEqual(RESNET_SIZES, [*BASIC, *BOTTLENECK])

    def test_a_later_bottleneck_block_starts_as_the_identity(self):
        model = models.resnet((8, 8, 1), 10, 29)
        gammas = [float(model.get_layer(f"b2_{i}_3_norm").gamma[0]) for i in range(3)]
        self.assertEqual(gammas, [1, 0, 0])

    def test_the_shortcut_subsamples_and_appends_zeros(self):
        x = np.random.default_rng(0).normal(size=(1, 5, 4, 2)).astype("float32")
        self.assertAllEqual(Widen(3, 2)(x), np.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, 1)]))

    @parameterized.parameters(("float32", 1e-5), ("mixed_float16", 1e-2), ("mixed_bfloat16", 1e-1))
    def test_fused_batch_norm_is_keras_batch_norm(self, dtype, tolerance):
        x = tf.constant(np.random.default_rng(0).normal(1, 2, (3, 2, 2, 4)), tf.float32)
        results = []
        for kind in (BatchNorm, keras.layers.BatchNormalization):
            layer = kind(momentum=0.5, epsilon=1e-5, dtype=dtype)
            with tf.GradientTape() as tape:
                tape.watch(x)
                trained = tf.cast(layer(x, training=True), tf.float32)
                loss = tf.reduce_sum(tf.sin(trained))
            gradients = tape.gradient(loss, [x, *layer.trainable_weights])
            results.append([trained, tf.cast(layer(x), tf.float32), gradients, layer.get_weights()])
        self.assertAllClose(*results, atol=tolerance, rtol=tolerance)
