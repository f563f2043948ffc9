"""The ways that a sum takes for the sake of speed: shared memory, and buckets that leave early."""

import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tests.support import commands, links, oracle, workers
from tests.support.oracle import batched, network, reference, sgd, table
from tfdist import collectives
from tfdist.comm import host, overlap
from tfdist.comm.transports import backoff, shared_memory
from tfdist.errors import MismatchError
from tfdist.optimizers import LossScale, Shard


class SharedMemoryTest(oracle.TestCase):
    @workers.on(2, 3)
    def test_any_size_gives_the_bits_of_a_sum_in_rank_order(self):
        self.assertIsNotNone(self.strategy.transport._reducer)
        random, slot = np.random.default_rng(0), shared_memory._CHUNK_BYTES
        for dtype in ("float32", "float64", "int64"):
            piece = slot // np.dtype(dtype).itemsize
            for count in (0, 1, piece - 1, piece, piece + 1, *random.integers(2, 3 * piece, 3)):
                values = (1000 * random.normal(size=(self.size, count))).astype(dtype)
                with self.strategy.scope():
                    total = collectives.allreduce(values[self.rank])
                    least = collectives.allreduce(values[self.rank], "min")
                self.assertAllEqual(total, sum(values))
                self.assertAllEqual(least, values.min(0))
                terms = tf.constant(np.tile(values[self.rank], self.size))
                self.assertAllEqual(self.strategy.transport.reduce_scatter(terms), sum(values))

    @workers.on(2, 3)
    def test_unpacked_sums_outlast_the_calls_that_follow(self):
        random, transport = np.random.default_rng(0), self.strategy.transport
        kinds = [((), "float32"), ((0, 3), "float32"), ((5, 7), "float64"), ((40_000,), "float32")]
        calls = [
            [random.normal(size=(self.size, *shape)).astype(dtype) for shape, dtype in kinds]
            for _ in range(5)
        ]
        mine = [[tf.constant(values[self.rank]) for values in call] for call in calls]
        self.assertTrue(transport.can_sum_unpacked(mine[0]))
        self.assertFalse(transport.can_sum_unpacked(mine[0] * 7))

        def run(mine):
            return [overlap.allreduce(transport, call, 1 << 20) for call in mine]

        for each in (run, tf.function(run)):
            for total, values in zip(*map(tf.nest.flatten, (each(mine), calls)), strict=True):
                self.assertAllEqual(total, sum(values))

    @workers.on(2, *workers.extra(3))
    def test_large_tensors_are_weighted_and_summed_where_they_are(self):
        random, transport = np.random.default_rng(0), self.strategy.transport
        shapes = (300, 1000), (7,), (40_000,), (3, 50_000)
        values = [random.normal(size=(self.size, *shape)).astype("float32") for shape in shapes]
        factors = np.arange(self.size, dtype="float32")
        mine = [tf.constant(v[self.rank] if self.rank else v[0] * np.nan) for v in values]
        before = [tensor.numpy() for tensor in mine]

        def run(mine, factor):
            return overlap.allreduce(transport, [*mine, mine[0]], 1 << 20, factor, [factor])

        expected = [sum(f * term for f, term in zip(factors, v, strict=True)) for v in values]
        for each in (run, tf.function(run)):
            totals = each(mine, tf.constant(factors[self.rank]))
            self.assertIdentical(totals, [factors.sum(), *expected, expected[0]])
        self.assertIdentical(mine, before)

    @workers.on(2)
    def test_large_broadcasts(self):
        transport, values = self.strategy.transport, np.arange(1 << 20, dtype="float32")
        mine = tf.constant(values * self.rank)
        self.assertAllEqual(transport.broadcast(mine, 1), values)
        self.assertAllEqual(transport.broadcast(mine > 0, 1), values > 0)
        self.assertAllEqual(transport.subgroup([self.rank]).broadcast(mine), mine)
        spec = tf.TensorSpec(values.shape if self.rank else [None])  # as for the chief's batch
        self.assertAllEqual(tf.function(lambda x: transport.broadcast(x, 1), [spec])(mine), values)

    @workers.on(2)
    def test_sums_stay_right_after_a_mismatch_and_around_the_ring(self):
        transport = self.strategy.transport
        with self.assertRaises(MismatchError):
            transport.allreduce(tf.zeros([20_000 * (1 + self.rank)]))
        values = np.arange(shared_memory._RINGS_BYTES // 3, dtype="int32")
        total = transport.allreduce(tf.constant(values * (1 + self.rank)))
        self.assertTrue(np.array_equal(total, 3 * values))

    @workers.on(3)
    def test_an_unbalanced_allgather_needs_few_polls(self):
        """On a busy core each poll is a sleep. MPICH's all-gather would need one for 32 KiB."""
        group, sizes = self.strategy.transport, [10, 32 << 20, 0]
        parts = [np.full(size, rank + 1, np.uint8) for rank, size in enumerate(sizes)]
        mine = tf.constant(parts[self.rank])
        group.largest(0)
        with mock.patch.object(
            backoff.Backoff, "pause", side_effect=lambda _: time.sleep(0.005) or True
        ) as pause:
            joined = group.allgather(mine, tf.constant(sizes))
        self.assertTrue(np.array_equal(joined, np.concatenate(parts)))
        self.assertLess(pause.call_count, 700)

    @workers.on(2)
    def test_workers_may_know_different_shapes_in_advance(self):
        specs = [tf.TensorSpec([None if self.rank else 16]), tf.TensorSpec([32])]
        with self.strategy.scope():
            total = tf.function(lambda a, b: collectives.allreduce([a, b]), specs)
            self.assertAllClose(total(tf.ones(16), tf.zeros(32)), [[2] * 16, [0] * 32])

    @workers.extra_test
    def test_mpi_ends_cleanly_where_it_also_has_a_network(self):
        program = "import os, tfdist; os.write(1, b'%d ' % int(tfdist.collectives.allreduce(1)))"
        done = commands.python(
            *("-n", 2, sys.executable, "-c", program),
            executable=Path(sys.executable).with_name("mpiexec.gforker"),
            env={"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
        )
        self.assertEqual(done.stdout.split(), ["2", "2"])
        self.assertNotIn("MPI_Finalize", done.stderr)

    def test_python_remembers_the_threads_of_a_graph(self):
        def count(_):
            host._thread.calls = getattr(host._thread, "calls", 0) + 1
            return np.int64(host._thread.calls)

        call = tf.function(lambda: host.on_host(count, [tf.zeros([])], tf.int64))
        self.assertGreater(max(int(call()) for _ in range(200)), 1)


class ManyWorkersTest(oracle.TestCase):
    @workers.extra_test
    @workers.on(8)
    def test_eight_workers_give_the_weights_of_one_device(self):
        def build():
            return network(keras.layers.Dense(200, "tanh"), keras.layers.Dense(200, "tanh"))

        data = batched(table(45), 20)  # three workers have no row of the last batch
        model = self.distributed(build, lambda: LossScale(sgd()))
        self.assertTrainsLike("model.fit", model, data, reference(build), data)
        sharded, ref = self.distributed(build, lambda: Shard(sgd())), reference(build)
        for each in (sharded, ref):
            oracle.fit("model.fit", each, data)
        self.assertSame(sharded.get_weights(), ref.get_weights())


class OverlapTest(oracle.TestCase):
    def as_across_hosts(self):
        return links.as_across_hosts(self.strategy.transport)

    @workers.on(2, transports=("mpi", *workers.extra("tensorflow")))
    def test_the_weights_of_one_device(self):
        def build():  # a collective in the backward pass, and a gradient that has two sources
            dense = keras.layers.Dense(8, "tanh", kernel_regularizer="l2")
            norm = keras.layers.BatchNormalization(synchronized=True)
            return network(norm, dense, keras.layers.Dense(8, "tanh"))

        data = batched(table(15), 5)
        with self.as_across_hosts():
            model = self.distributed(build, lambda: LossScale(sgd()))
            self.assertTrainsLike("model.fit", model, data, reference(build), data)

    @workers.on(2)
    def test_a_bucket_leaves_before_the_backward_pass_goes_on(self):
        events, transport = [], self.strategy.transport

        @tf.custom_gradient
        def noted(x):
            def note(dy):
                events.append("backward")
                return dy

            return x, lambda dy: tf.numpy_function(note, [dy], dy.dtype, stateful=False)

        def begin(*args, stock=transport._begin, **kwargs):
            events.append("exchange")
            return stock(*args, **kwargs)

        @tf.function
        def step(weights):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                x = tf.ones([4, 4])
                for weight in weights:
                    x = tf.ensure_shape(noted(x @ weight), [4, 4])
            gradients = [tf.reshape(g, [16]) for g in tape.gradient(x, weights)]
            return overlap.allreduce(transport, gradients[::-1], 1)

        with self.as_across_hosts(), mock.patch.object(transport, "_begin", begin):
            step([tf.eye(4)] * 5)
        self.assertEqual(events, ["backward", "exchange"] * 5)

    @workers.on(2)
    def test_calls_that_differ_are_told_apart(self):
        with self.as_across_hosts(), self.assertRaisesRegex(MismatchError, "2 float32 .* 2 int32"):
            mine = tf.zeros([2], tf.int32 if self.rank else tf.float32)
            self.strategy.transport.iallreduce(mine).wait()
