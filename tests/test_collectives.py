"""One conformance suite for both transports. The oracle is NumPy on all workers' values."""

import contextlib
import functools
import os
import time

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import workers
from tests.support.workers import extra
from tfdist import collectives
from tfdist.errors import UsageError, WorkerError

on_three = workers.on(3, transports=("mpi", "tensorflow"))
everywhere = workers.on(1, 3, transports=("mpi", "tensorflow"))

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "product": np.prod}
DTYPES = (tf.float32, tf.float64, tf.float16, tf.bfloat16, tf.int32, tf.int64, tf.uint8)


def value_of(rank, shape=(6, 2)):
    return np.random.default_rng(rank).integers(1, 5, shape)


@functools.cache
def traced(function, *open_specs):
    return tf.function(function, open_specs)


def eager_and_traced(function, *args):
    open_specs = [tf.TensorSpec([None] * arg.shape.rank, arg.dtype) for arg in args]
    return function(*args), traced(function, *open_specs)(*args)


class CollectivesTest(workers.TestCase):
    def all_values(self, shape=(6, 2)):
        return np.stack([value_of(rank, shape) for rank in range(self.size)])

    def assertHolds(self, tensor, expected, dtype):
        self.assertEqual(tensor.dtype, dtype)
        # Graphs divide by multiplying with the reciprocal, which can change float32's last bit.
        self.assertAllClose(tf.cast(tensor, tf.float64), expected, rtol=2**-23, atol=0)

    @workers.on(3, transports=("tensorflow", *extra("mpi")))
    def test_no_call_leaves_a_thread_behind(self):
        def threads_after(calls):
            for _ in range(calls):
                eager_and_traced(collectives.allreduce, tf.ones(3))
                group.irecv(1, before := (self.rank - 1) % self.size)
                group.isend([tf.ones(3)], (self.rank + 1) % self.size)
                group.recv([tf.TensorSpec([3])], before)
            return len(os.listdir("/proc/self/task"))

        group = self.strategy.transport
        warm = threads_after(10)
        self.assertLess(threads_after(100) - warm, 50)

    # The test of the gradients takes every reduction through both transports.
    @parameterized.parameters(["sum", *extra("min", "mean", "max", "product")])
    @workers.on(3, transports=("tensorflow",))
    def test_reductions_on_tensorflow(self, op):
        self.check_reduction(op)

    @parameterized.parameters(["mean", *extra("max", "product", "sum", "min")])
    @workers.on(3)
    def test_reductions_on_mpi(self, op):
        self.check_reduction(op)

    @parameterized.parameters(["mean", *extra("sum", "min", "max", "product")])
    @workers.on(1)
    def test_reductions_alone(self, op):
        self.check_reduction(op)

    def check_reduction(self, op):
        def both(*tensors):
            return collectives.allreduce(tensors, op), collectives.reduce_scatter(tensors, op)

        for shape in ((6, 2), (0, 2)):
            mine = [tf.cast(value_of(self.rank, shape), dtype) for dtype in DTYPES]
            expected = REDUCTIONS[op](self.all_values(shape), axis=0)

            for wholes, slices in eager_and_traced(both, *mine):
                for dtype, whole, piece in zip(DTYPES, wholes, slices, strict=True):
                    dtype = tf.float64 if op == "mean" and dtype.is_integer else dtype
                    rounded = tf.cast(tf.cast(expected, dtype), tf.float64).numpy()
                    self.assertHolds(whole, rounded, dtype)
                    self.assertHolds(piece, np.split(rounded, self.size)[self.rank], dtype)

    @everywhere
    @workers.extra_test
    def test_moves(self):
        def moves(*tensors):
            return (
                collectives.allgather(tensors),
                collectives.broadcast(tensors, root),
                collectives.alltoall(tensors),
            )

        dtypes, root = (*DTYPES, tf.bool), self.size - 1
        for shape in ((6, 2), (0, 2)):
            values = self.all_values(shape) % 2

            expected = (
                np.concatenate(values),
                values[root],
                np.concatenate([np.split(value, self.size)[self.rank] for value in values]),
            )
            mine = [tf.cast(values[self.rank], dtype) for dtype in dtypes]
            for results in eager_and_traced(moves, *mine):
                for tensors, wanted in zip(results, expected, strict=True):
                    for dtype, tensor in zip(dtypes, tensors, strict=True):
                        self.assertHolds(tensor, wanted, dtype)

    @workers.extra_test
    @workers.on(11, transports=("tensorflow",))
    def test_rank_10_comes_after_rank_2(self):
        """TensorFlow orders them by name."""
        ranks = np.arange(self.size)
        self.assertAllEqual(collectives.allgather(self.rank), ranks)
        self.assertAllEqual(collectives.alltoall(100 * self.rank + ranks), 100 * ranks + self.rank)

    @everywhere
    def test_nests_scalars_and_strings(self):
        total = collectives.allreduce({"a": self.rank, "b": [None, 0.5]})
        self.assertEqual(total, {"a": sum(range(self.size)), "b": [None, self.size / 2]})
        self.assertAllEqual(collectives.allgather(self.rank), range(self.size))
        words = [[f"é{rank}".encode() * rank, b""] * rank for rank in range(self.size)]
        mine = tf.constant(words[self.rank], tf.string)
        for joined in eager_and_traced(collectives.allgather, mine):
            self.assertAllEqual(joined, [word for theirs in words for word in theirs])
        self.assertEqual(
            collectives.broadcast("x" * (self.rank + 1), self.size - 1), "x" * self.size
        )

    @everywhere
    @workers.extra_test
    def test_allgather_of_ragged_rows(self):
        values = [value_of(rank, (2 * rank, 3)) for rank in range(self.size)]
        mine = tf.constant(values[self.rank])
        for joined in eager_and_traced(collectives.allgather, mine):
            self.assertAllEqual(joined, np.concatenate(values))
        self.assertAllEqual(collectives.allgather(tf.transpose(mine), -1), np.concatenate(values).T)

    @on_three
    def test_halves_are_added_in_float32(self):
        self.assertEqual(collectives.allreduce(tf.constant(60000, tf.float16), "mean"), 60000)
        mine = tf.constant([2048, 1, 1][self.rank], tf.float16)  # in float16, 2048 + 1 is 2048
        self.assertEqual(collectives.allreduce(mine), 2050)

    @everywhere
    def test_sparse_rows_equal_the_dense_reduction(self):
        def slices_of(rank):
            ids = np.random.default_rng(rank).integers(0, 4, 3 * rank)
            return tf.IndexedSlices(
                tf.cast(value_of(rank, (len(ids), 2)), tf.float32),
                tf.constant(ids),
                tf.constant([9, 2]),
            )

        dense = [tf.convert_to_tensor(slices_of(rank)) for rank in range(self.size)]
        for op in ("sum", "mean"):
            total = collectives.allreduce(slices_of(self.rank), op)
            self.assertIsInstance(total, tf.IndexedSlices)
            self.assertLen(set(total.indices.numpy()), len(total.indices))
            self.assertAllClose(tf.convert_to_tensor(total), REDUCTIONS[op](dense, axis=0))
        with self.assertRaisesRegex(UsageError, "no max"):
            collectives.allreduce(slices_of(self.rank), "max")

    @everywhere
    def test_inside_cond_and_while_loop(self):
        state = tf.Variable(0)

        @tf.function
        def run(turns):
            for turn in tf.range(turns):
                if turn % 2 == 0:
                    state.assign_add(
                        tf.reduce_sum(collectives.allreduce(tf.ones([turn], tf.int32)))
                    )
                # Nothing but the transport orders this one against the branch above.
                state.assign_add(collectives.broadcast(100 * (self.rank + 1)))

        run(tf.constant(5))
        self.assertEqual(int(state), (0 + 2 + 4) * self.size + 500)

    @on_three
    @workers.extra_test
    def test_gradients_are_those_of_the_sum_of_all_losses(self):
        size = self.size
        cases = {
            "allgather": (collectives.allgather, lambda xs, r: tf.concat(tf.unstack(xs), 0)),
            "broadcast": (lambda x: collectives.broadcast(x, 1), lambda xs, r: xs[1]),
            "alltoall": (
                collectives.alltoall,
                lambda xs, r: tf.reshape(tf.split(xs, size, axis=1)[r], [6, 2]),
            ),
        }
        local = (tf.reduce_sum, tf.reduce_mean, tf.reduce_min, tf.reduce_max, tf.reduce_prod)
        for op, reduce in zip(REDUCTIONS, local, strict=True):
            cases[f"allreduce {op}"] = (
                lambda x, op=op: collectives.allreduce(x, op),
                lambda xs, r, reduce=reduce: reduce(xs, 0),
            )
            cases[f"reduce_scatter {op}"] = (
                lambda x, op=op: collectives.reduce_scatter(x, op),
                lambda xs, r, reduce=reduce: tf.split(reduce(xs, 0), size)[r],
            )

        def loss(output, rank):
            return tf.reduce_sum(tf.sin(output * (rank + 1)))

        def gradients(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                losses = {name: loss(ours(x), self.rank) for name, (ours, _) in cases.items()}
            return {name: tape.gradient(value, x) for name, value in losses.items()}

        xs = tf.cast(self.all_values() - 1, tf.float64)  # with ties and zeros
        for got in eager_and_traced(gradients, xs[self.rank]):
            for name, (_, oracle) in cases.items():
                with tf.GradientTape() as tape:
                    tape.watch(xs)
                    total = sum(loss(oracle(xs, rank), rank) for rank in range(size))
                self.assertAllClose(got[name], tape.gradient(total, xs)[self.rank], msg=name)

    @on_three
    def test_groups(self):
        group = [2, 0] if self.rank != 1 else [1]
        for run in (lambda f: f(), lambda f: tf.function(f)()):
            mine = tf.constant([10 * self.rank, 10 * self.rank + 1])
            total, joined, first, swapped = run(
                lambda mine=mine: (
                    collectives.allreduce(mine, "mean", group=group),
                    collectives.allgather(mine, group=group),
                    collectives.broadcast(mine, 0, group=group),
                    collectives.alltoall(mine, group=group),
                )
            )
            self.assertAllEqual(total, [10, 11])
            self.assertAllEqual(joined, [[20, 21, 0, 1], [10, 11], [20, 21, 0, 1]][self.rank])
            self.assertAllEqual(first, [[20, 21], [10, 11], [20, 21]][self.rank])
            self.assertAllEqual(swapped, [[21, 1], [10, 11], [20, 0]][self.rank])
        for wrong in ([self.rank, self.rank], [self.rank, 3], [(self.rank + 1) % 3]):
            with self.assertRaisesRegex(UsageError, "distinct ranks from 0 to 2"):
                collectives.barrier(group=wrong)

    @on_three
    def test_barrier_waits_for_the_last_worker(self):
        if self.rank == 2:
            time.sleep(0.2)
            (self.folder / "late").touch()
        collectives.barrier()
        self.assertTrue((self.folder / "late").exists())

    @on_three
    @workers.extra_test
    def test_send_does_not_wait_for_receive(self):
        transport, right, left = self.strategy.transport, (self.rank + 1) % 3, (self.rank - 1) % 3

        def ring():  # everyone sends first, and receives in the other order
            for tag in (0, 1):
                transport.isend([tf.fill([100_000], 10.0 * self.rank + tag)], right, tag)
            for tag in (1, 0):
                transport.irecv(1, left, tag)
            spec = [tf.TensorSpec([None], tf.float32)]
            return [tf.reduce_mean(transport.recv(spec, left, tag)) for tag in (1, 0)]

        for means in eager_and_traced(ring):
            self.assertAllClose(means, [10 * left + 1, 10 * left])

    @on_three
    def test_control_channel_lives_while_others_wait_in_a_collective(self):
        control = self.strategy.transport.control
        if self.rank == 1:
            control.post(0, "greeting", "hello")
        if self.rank == 0:  # rank 1 is in the barrier by now, or soon
            messages = (control.poll(1, "greeting") or time.sleep(0.01) for _ in range(3000))
            self.assertEqual(next(filter(None, messages)), "hello")
            message = "Rank 1 did not come to lunch within 0.3 s"
            with self.timeout(0.3), self.assertRaisesRegex(WorkerError, message):
                self.strategy.transport.all_gather_object("lunch")
        collectives.barrier()

    @on_three
    def test_bytes_follow_the_formulas(self):
        @contextlib.contextmanager
        def expect(total):
            before = self.strategy.bytes_sent
            yield
            self.assertEqual(sum(self.everyones(self.strategy.bytes_sent - before)), total)

        model = tf.zeros([300])
        with expect(2 * 2 * 1200):
            tf.function(collectives.allreduce)([model[:100], model[100:]])
        with expect(2 * 2 * 600):
            collectives.allreduce(tf.cast(model, tf.float16))
        with expect(2 * 1200):
            collectives.broadcast(model)
        with expect(2 * 1200):
            collectives.reduce_scatter(model)
        with expect(3 * 2 * 1200):
            collectives.allgather(model)

    @on_three
    def test_variables_metrics_and_logs(self):
        variables = [tf.Variable([float(self.rank)]), keras.Variable(self.rank)]
        generator = keras.random.SeedGenerator(7)
        collectives.broadcast_variables([*variables, generator.state], root=2)
        self.assertAllEqual([variables[0][0], variables[1].numpy()], [2, 2])
        self.assertLen(set(self.everyones(int(generator.state[0]))), 3)

        metric = keras.metrics.Mean()
        metric.update_state(tf.constant([[1.0], [0.0, 0.0, 0.0], []][self.rank]))
        local = float(metric.result())
        for result in eager_and_traced(lambda: collectives.allreduce_metric(metric)):
            self.assertEqual(result, 0.25)
        self.assertEqual(metric.result(), local)

        logs = {"loss": [1.0, 3.0, np.nan][self.rank]}
        self.assertEqual(collectives.allreduce_logs(logs, [1, 3, 0][self.rank]), {"loss": 2.5})

    @workers.on(3)
    def test_misuse_is_refused_on_every_worker(self):
        for call, message in (
            (lambda: collectives.allreduce(1.0, "median"), "must be one of sum"),
            (lambda: collectives.allreduce("text"), "cannot be reduced"),
            (lambda: collectives.broadcast(1.0, root=3), "from 0 to 2"),
            (lambda: collectives.alltoall(tf.zeros([4])), "multiple of the 3 workers"),
            (lambda: collectives.allgather(tf.zeros([1, self.rank])), "first dimension only"),
        ):
            with self.assertRaisesRegex(UsageError, message):
                call()
