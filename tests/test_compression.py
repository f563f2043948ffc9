"""The compressors against their formulas, and what they really send."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import descent, oracle, workers
from tests.support.descent import WEIGHT, Descent, Echo
from tfdist.compression import BFloat16, BiSparse, Compressor, Float16, PowerSGD, TopK
from tfdist.errors import UsageError
from tfdist.optimizers import Compress, LossScale


class Sign(Compressor):
    def __init__(self, gain=1.0):
        self.gain = gain

    def encode(self, tensor):
        return [tensor > 0, self.gain * tf.reduce_mean(tf.abs(tensor))]

    def decode(self, parts, shape):
        return tf.where(parts[0], parts[1], -parts[1])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def residual(link):
    return link.optimizer.local_variables[0].numpy()


class TestCase(descent.TestCase):
    def link(self, compressor, *shapes, dtype="float32"):
        """Its `give` returns the gradient that the optimizer receives."""
        starts = map(np.zeros, shapes)
        return Descent(self.strategy, lambda: Compress(Echo(), compressor), *starts, dtype=dtype)


class HalvesTest(TestCase):
    @workers.on(1)
    def test_the_error_of_a_cast(self):
        values = np.geomspace(2**-14, 65504, 999).astype("float32")
        for compressor, bound in ((Float16(), 2**-11), (BFloat16(), 2**-8)):
            error = np.abs(self.link(compressor, 999).give(values) / values - 1).max()
            self.assertBetween(error, bound / 2, bound)
        edges = [65519, 65520, -65520, 2**-25, 2**-24]
        self.assertAllEqual(
            self.link(Float16(), 5).give(edges), [65504, np.inf, -np.inf, 0, 2**-24]
        )

    @workers.on(2, 3)
    def test_sums_are_float32_and_the_bytes_half(self):
        """In float16, 2048 + 1 is 2048, and two times 60000 is inf."""
        link, size = self.link(Float16(), 600), self.size
        mine = np.resize([1 if self.rank else 2048, 60000], 600)
        sent = self.counted(lambda: link.give(mine))
        self.assertAllClose(link.own[:2], [{2: 1024.5, 3: 683.5}[size], 60000], rtol=0, atol=0)
        self.assertEqual(sent, 2 * (size - 1) * 1200 + size * (size - 1) * WEIGHT)

    @workers.on(2)
    def test_the_batch_size_is_divided_out_before_the_cast(self):
        def build():
            layer = keras.layers.Dense(1, use_bias=False)
            return keras.Sequential([keras.Input((1,)), layer])

        def optimizer():
            return LossScale(Compress(Echo(), Float16()))

        model = self.distributed(build, optimizer, "mae", run_eagerly=True)
        (start,) = model.get_weights()
        self.assertNotEqual(start.astype("float16"), start)
        model.train_on_batch(np.full((64, 1), 3000.0), np.full((64, 1), -1e6))
        self.assertEqual(model.get_weights()[0], 3000)


class TopKTest(TestCase):
    @workers.on(1)
    def test_a_constant_gradient(self):
        link = self.link(TopK(0.25), 4)
        sent = [link.give([4, -3, 2, 1]) for _ in range(4)]
        self.assertAllEqual(sent, [[4, 0, 0, 0], [0, -6, 0, 0], [8, 0, 0, 0], [0, 0, 8, 0]])
        self.assertAllEqual(residual(link), [4, -6, 0, 4])

    @workers.on(1)
    def test_the_choice_is_exact_and_ties_go_to_the_lower_index(self):
        self.assertAllEqual(
            np.flatnonzero(self.link(TopK(0.29), 100).give(np.ones(100))), range(29)
        )
        link, rising = self.link(TopK(0.01), 5000), np.arange(5000.0)
        self.assertAllEqual(np.flatnonzero(link.give(rising)), range(4950, 5000))
        self.assertLessEqual(np.sum(residual(link) ** 2), 0.99 * np.sum(rising**2))

    @workers.on_each((2, 0.2, 0.0), (3, 0.2, 0.9), (2, 1.0, 0.0))
    def test_against_numpy(self, ratio, momentum):
        link, size, k = self.link(TopK(ratio, momentum=momentum), 20), self.size, int(20 * ratio)
        gradients, (u, v), applied = normal(5, size, 20), np.zeros((2, size, 20)), 0
        for step in gradients:
            u = momentum * u + step
            v = v + u
            chosen = np.abs(v) >= np.sort(np.abs(v))[:, -k, None]
            sent = self.counted(lambda step=step: link.give(step[self.rank]))
            self.assertSame(link.own, (v * chosen).mean(0))
            self.assertEqual(sent, (8 * k + WEIGHT) * size * (size - 1))
            u, v, applied = u * ~chosen, v * ~chosen, applied + link.own
        if not momentum:
            kept = self.stacked(residual(link)).mean(0)
            self.assertSame(applied + kept, gradients.mean(1).sum(0))

    @workers.on(2)
    def test_the_warm_up_of_dgc(self):
        link = self.link(TopK(0.001, momentum=0.9, warmup_steps=2), 4000)
        sent = [self.counted(lambda: link.give(normal(4000))) for _ in range(11)]
        counts = [(total // 2 - WEIGHT) // 8 for total in sent]
        self.assertEqual(counts, [1000, 1000, 250, 250, 62, 62, 15, 15, 4, 4, 4])


class PowerSGDTest(TestCase):
    @workers.on(2, 3)
    def test_a_mean_of_low_rank_is_exact(self):
        link = self.link(PowerSGD(2, dense_steps=0), (30, 20), dtype="float64")
        mean, noise = normal(30, 2) @ normal(2, 20), normal(self.size, 30, 20)
        self.assertAllEqual(link.give(np.zeros((30, 20))), np.zeros((30, 20)))
        self.assertAllClose(link.give(mean + (noise - noise.mean(0))[self.rank]), mean, atol=1e-5)

    @workers.on(3)
    def test_as_one_worker_with_the_mean_and_nothing_is_lost(self):
        compressor = PowerSGD(2, dense_steps=1)
        link = self.link(compressor, (2, 3, 5, 20), 20, (4, 4))
        q, e = compressor.first_memory(tf.TensorShape((2, 3, 5, 20)))["basis"], 0
        gradients, applied = normal(4, 3, 30, 20), 0
        for index, step in enumerate(gradients):
            given = step[self.rank].reshape(2, 3, 5, 20), np.ones(20), np.eye(4)
            sent = self.counted(lambda given=given: link.give(*given))
            expected = x = step.mean(0) + e
            if index:
                p = np.linalg.qr(x @ q)[0]
                q = x.T @ p
                expected = p @ q.T
            e, applied = x - expected, applied + link.own
            self.assertSame(link.own.reshape(30, 20), expected)
            payload = 4 * 2 * (30 + 20) + 2 * WEIGHT if index else 4 * 600 + WEIGHT
            self.assertEqual(sent, 2 * 2 * (payload + 4 * (20 + 16)))
        kept = self.stacked(residual(link)).mean(0)
        self.assertSame((applied + kept).reshape(30, 20), gradients.mean(1).sum(0))

    @workers.on(1)
    def test_it_tends_to_the_best_approximation(self):
        link = self.link(PowerSGD(2, dense_steps=0), (20, 12), dtype="float64")
        left, _, right = np.linalg.svd(normal(20, 12), full_matrices=False)
        singular = 0.5 ** np.arange(12)
        matrix = left * singular @ right
        for _ in range(12):
            link.optimizer.local_variables[0].assign(np.zeros((20, 12)))
            error = np.sum((link.give(matrix) - matrix) ** 2)
        self.assertAllClose(error, np.sum(singular[2:] ** 2), rtol=1e-8, atol=0)


class OwnCompressorTest(TestCase):
    @workers.on(3)
    def test_its_parts_travel_and_its_error_is_fed_back(self):
        link, v = self.link(Sign(), 10), 0
        for step in normal(3, 3, 10):
            v = v + step
            messages = np.sign(v) * np.abs(v).mean(1, keepdims=True)
            sent = self.counted(lambda step=step: link.give(step[self.rank]))
            self.assertSame(link.own, messages.mean(0))
            self.assertEqual(sent, 3 * 2 * (10 + 4 + WEIGHT))
            v = v - messages

    @workers.on(2)
    def test_in_fit_and_through_a_file(self):
        """The last batch leaves one worker without rows."""
        data = oracle.batched(oracle.table(17), 8)
        model = self.distributed(optimizer=lambda: Compress(oracle.sgd(), Sign(0.5)))
        oracle.fit("model.fit", model, data)
        model.save(path := self.folder / "model.keras")
        with self.strategy.scope():
            loaded = keras.models.load_model(path, {"Sign": Sign})
        self.assertEqual(loaded.optimizer.compressor.gain, 0.5)
        self.assertIdentical(*(m.optimizer.variables for m in (loaded, model)))
        self.assertGreater(np.abs(loaded.optimizer.local_variables[0]).max(), 0)
        self.assertSameOnAllWorkers(model.get_weights())


class MisuseTest(TestCase):
    @parameterized.parameters(
        (lambda: TopK(0), "`ratio` must be a finite number above 0"),
        (lambda: BiSparse(1.5), r"lies in \(0, 1\]"),
        (lambda: TopK(momentum=1), r"`momentum` must be a number in \[0, 1\)"),
        (lambda: PowerSGD(0), "`rank` must be a whole number"),
        (lambda: Compress("sgd", Float16), "must be a compressor"),
        (lambda: Compress("sgd", None), "needs a compressor"),
        (lambda: Compress("adam", TopK(momentum=0.9)), "Adam has its own"),
    )
    def test_refused(self, build, message):
        with self.assertRaisesRegex(UsageError, message):
            build()
