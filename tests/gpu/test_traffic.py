"""What crosses between host and GPU in a step, what NCCL sends, and where the ops are."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests import test_segments
from tests.gpu import placement, stand_in, support
from tests.support import oracle, workers
from tfdist import compression, optimizers
from tfdist.errors import MismatchError

ROWS, FEATURES = 48, 1024

#: All that the host may do with floats: it compares and cuts batches, and counts their rows.
ON_HOST = {
    *("_Send", "_Recv", "Const", "Identity", "Switch", "_SwitchN", "Merge", "Enter"),
    *("NextIteration", "_Arg", "Shape", "Size", "Reshape", "EnsureShape", "Bitcast", "Fingerprint"),
    *("Fill", "Pad", "PadV2", "StridedSlice", "Cast", "Greater"),
}


def adam():
    return keras.optimizers.Adam()


OPTIMIZERS = {
    "plain": adam,
    "Shard": lambda: optimizers.Shard(adam()),
    "LossScale(Accumulate)": lambda: optimizers.LossScale(optimizers.Accumulate(adam(), 2)),
    "Float16": lambda: optimizers.Compress(adam(), compression.Float16()),
    "TopK": lambda: optimizers.Compress(adam(), compression.TopK(0.1)),
    "DiLoCo": lambda: optimizers.DiLoCo(adam(), 2),
}


def network():
    hidden = [layers.Dense(32, "tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((FEATURES,)), *hidden, layers.Dense(1)])


class TrafficTest(workers.TestCase):
    def step(self, strategy, optimizer=adam, loop="model.fit", last_rows=ROWS):
        """The traffic of the fourth batch, and the ops of the training's graphs."""
        random, counts = np.random.default_rng(0), []
        rows = 3 * ROWS + last_rows
        table = [random.normal(size=(rows, width)).astype("float32") for width in (FEATURES, 1)]
        data = tf.data.Dataset.from_tensor_slices(tuple(table))
        data = data.batch(ROWS, drop_remainder=last_rows == ROWS)
        with strategy.scope():
            model = oracle.compiled(network, optimizer, "mse")
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: counts.append(stand_in.counts())
        )
        options = {"steps_per_call": 1} if loop == "tfdist.fit" else {}
        with placement.recording(6) as ops:  # not a lone eager op, which shows only on first use
            oracle.fit(loop, model, data, updates=5, callbacks=[note], **options)
        return counts[3] - counts[2], ops

    def assertStaysOnTheGpu(self, traffic, ops, own_rows):
        self.assertBetween(traffic.bytes_up - 4 * own_rows * (FEATURES + 1), -4 * ROWS, 500)
        self.assertLessEqual(traffic.downloads, 4)
        self.assertLessEqual(traffic.bytes_down, 8 * traffic.downloads)
        self.assertIn("MatMul", {each.op for each in ops if each.device == "GPU"})
        on_host = {each.op for each in ops if each.device == "CPU" and each.has_floats}
        self.assertEqual(on_host - ON_HOST, set())

    @support.in_turn(*OPTIMIZERS)
    def test_replicas(self, name):
        traffic, ops = self.step(self.strategy, OPTIMIZERS[name])
        self.assertStaysOnTheGpu(traffic, ops, ROWS // self.size)

    @support.in_turn("tfdist.fit", "model.fit")
    def test_a_short_batch(self, loop):
        traffic, ops = self.step(self.strategy, loop=loop, last_rows=30)
        self.assertStaysOnTheGpu(traffic, ops, 30 // self.size)

    @support.on_each((2, ROWS), (3, 30))
    def test_pipelines(self, rows):
        traffic, ops = self.step(tfdist.PipelineStrategy(self.size, 4), last_rows=rows)
        self.assertStaysOnTheGpu(traffic, ops, rows * (self.rank == 0))
        neighbours = (self.rank > 0) + (self.rank < self.size - 1)
        self.assertBetween(traffic.nccl_bytes - neighbours * rows * 32 * 4, 0, 500)

    @support.on(2)
    def test_by_default_the_passes_are_the_segments_that_xla_compiles_on_a_cpu(self):
        with self.strategy.scope():
            model = oracle.compiled(test_segments.normalised, oracle.sgd)
        with test_segments.products_by_segment() as products:
            oracle.fit("model.fit", model, oracle.batched(oracle.table(11), 6))
        self.assertEqual(products, test_segments.SEGMENTS)

    @support.on(2)
    def test_single_batches_and_the_checksum_after_them(self):
        x, y = np.ones((ROWS, FEATURES), "float32"), np.ones((ROWS, 1), "float32")
        with self.strategy.scope():
            model = oracle.compiled(network, adam, "mse")
        for call in (model.train_on_batch, model.test_on_batch):
            call(x, y)
            before = stand_in.counts()
            call(x, y)
            traffic = stand_in.counts() - before
            self.assertLess(traffic.bytes_up, 0.51 * x.nbytes)
            self.assertLessEqual(traffic.downloads, 4)
            self.assertLessEqual(traffic.bytes_down, 8 * traffic.downloads)
        kernel = model.weights[0]
        kernel.value[5, 7].assign(float(self.rank))
        with self.assertRaisesRegex(MismatchError, "kernel.* differs between ranks 0 and 1"):
            model.test_on_batch(x, y)

    @support.on(2, 3)
    def test_no_collective_sends_more_than_it_must(self):
        values = tf.ones([self.size, 5000])
        others = (self.size - 1) * 5000 * 4
        for call, tensor, least, calls in (
            (tfdist.collectives.reduce_scatter, values, others, 1),
            (tfdist.collectives.alltoall, values, others, 2 * (self.size - 1)),
            (tfdist.collectives.allreduce, tf.cast(values, tf.bfloat16), others, 2 * self.size - 1),
        ):
            before, counted = stand_in.counts(), self.strategy.bytes_sent
            call(tensor)
            traffic = stand_in.counts() - before
            self.assertBetween(traffic.nccl_bytes, least, least + 16 * self.size)
            self.assertEqual(traffic.nccl_calls, calls)
            self.assertEqual(self.strategy.bytes_sent - counted, least)
