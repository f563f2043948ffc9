"""`HierarchicalStrategy` in its three modes, and the relay."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras.optimizers import SGD

import tfdist
from tests.support import commands, descent, oracle, workers
from tests.support.descent import WEIGHT, Descent, Echo
from tfdist.comm import relay
from tfdist.compression import MPQ, BiSparse, Float16, PowerSGD, TopK
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, LocalSGD, LossScale

LENET = [(5, 5, 1, 16), 16, (5, 5, 16, 32), 32, (512, 256), 256, (256, 128), 128, (128, 10), 10]
CURVATURES, MINIMA = np.array([1.0, 9.0, 4.0, 2.0]), np.array([0.0, 1.0, -2.0, 3.0])


def hierarchy(*args, **options):
    return tfdist.HierarchicalStrategy(*args, **options, timeout=120)


class TestCase(descent.TestCase):
    def gradient(self, x):
        return CURVATURES[self.rank] * (x - MINIMA[self.rank])

    def traffic(self, strategy, work):
        """The bytes inside the groups, and what each worker has sent to other groups."""
        before = strategy.bytes_sent_between_groups
        total = self.counted(work)
        between = self.everyones(strategy.bytes_sent_between_groups - before)
        return total - sum(between), between


class SyncTest(TestCase):
    @workers.on_each(*((4, size, relays) for size in (1, 2, 4) for relays in (False, True)))
    def test_any_grouping_is_gradient_averaging(self, group_size, relays):
        strategy, groups, x = hierarchy(group_size, relay=relays), 4 // group_size, 0.5
        run = Descent(strategy, lambda: SGD(0.1), [x])
        for _ in range(3):
            x -= 0.1 * np.mean(CURVATURES * (x - MINIMA))
            inside, between = self.traffic(strategy, lambda: run.descend(self.gradient))
            self.assertNear64(run.own, [x])
            self.assertEqual(inside, 2 * (4 - groups) * (8 + WEIGHT))
            shares = relays * (groups - 1) * groups * WEIGHT
            self.assertEqual(sum(between), 2 * (groups - 1) * (8 + WEIGHT) + shares)
            self.assertEqual(sum(between[::group_size]), sum(between))

    @workers.on_each((4, "tfdist.fit"), *workers.extra((4, "model.fit")))
    @workers.extra_test
    def test_fit_with_unequal_parts_and_sparse_gradients(self, loop):
        def build():
            layers = keras.layers.Embedding(9, 2), keras.layers.Flatten()
            ids = keras.Input((2,), dtype="int64")
            return keras.Sequential([ids, *layers, keras.layers.Dense(3, "softmax")])

        random = np.random.default_rng(0)
        data = oracle.batched((random.integers(0, 9, (15, 2)), random.integers(0, 3, 15)), 7)
        with hierarchy(2).scope():
            model = oracle.compiled(build, lambda: SGD(0.1))
        self.assertTrainsLike(loop, model, data, oracle.reference(build, lambda: SGD(0.1)), data)

    @workers.on_each(
        (4, None, 715_048, 715_048),
        (4, Float16(), 715_048, 357_524),
        (4, BiSparse(), 715_048, 17_584),
        (4, MPQ(), 715_048 - 2 * 842, 15_900),
    )
    def test_the_bytes_of_lenet(self, compressor, inside, between):
        strategy = hierarchy(2, between=compressor)
        run = Descent(strategy, Echo, *map(np.zeros, LENET), dtype="float32")
        sent = self.traffic(strategy, lambda: run.give(*map(np.ones, LENET)))
        self.assertEqual(sent, (4 * (inside + WEIGHT), [between + WEIGHT, 0] * 2))

    @workers.on_each((4, False), (4, True))
    def test_bi_sparse_selects_once_from_each_groups_mean(self, relays):
        compressor = BiSparse(0.1, momentum=0.9, min_size=10)
        strategy, (u, v) = hierarchy(2, between=compressor, relay=relays), np.zeros((2, 2, 20))
        run = Descent(strategy, Echo, np.zeros(20), np.zeros(9), dtype="float32")
        for step in np.random.default_rng(0).normal(size=(4, 4, 20)):
            u = 0.9 * u + step.reshape(2, 2, 20).mean(1)
            v = v + u
            chosen = np.abs(v) >= np.sort(np.abs(v))[:, -2, None]
            self.assertSame(run.give(step[self.rank], step[self.rank, :9]), (v * chosen).mean(0))
            self.assertSame(run.variables[1], step[:, :9].mean(0))
            u, v = u * ~chosen, v * ~chosen

    @workers.on(4)
    def test_each_tier_has_its_compressor(self):
        strategy = hierarchy(2, inside=Float16(), between=PowerSGD(1, dense_steps=0))
        run, matrix = Descent(strategy, Echo, np.zeros((8, 6)), dtype="float32"), np.ones((8, 6))
        sent = self.traffic(strategy, lambda: run.give(matrix * self.rank))
        self.assertSame(run.own, 1.5 * matrix)
        self.assertEqual(sent, (4 * (2 * 48 + WEIGHT), [4 * (8 + 6) + 2 * WEIGHT, 0] * 2))


class PeriodicTest(TestCase):
    @workers.on_each((4, 2, 2, 3), (4, 2, 2, 1), (4, 4, 2, 3))
    def test_against_numpy(self, group_size, period, global_period):
        """With one group, or a global period of 1, every average is over all: local SGD."""
        strategy = hierarchy(group_size, "periodic", period=period, global_period=global_period)
        run, x, steps = Descent(strategy, lambda: SGD(0.1), [0.5]), np.full(4, 0.5), 9
        for step in range(1, steps + 1):
            x = x - 0.1 * CURVATURES * (x - MINIMA)
            together = 1 if step % period else group_size if step % (period * global_period) else 4
            x = x.reshape(-1, together).mean(1).repeat(together)
        inside, between = self.traffic(strategy, lambda: run.descend(self.gradient, steps))
        self.assertNear64(run.own, [x[self.rank]])
        self.assertNear64(run.consensus, [x.mean()])
        groups, both_ways = 4 // group_size, 2 * (8 + WEIGHT)
        self.assertEqual(inside, steps // period * (4 - groups) * both_ways)
        self.assertEqual(sum(between), steps // (period * global_period) * (groups - 1) * both_ways)

    @workers.on(4)
    def test_groups_count_by_their_rows(self):
        data, ref = oracle.table(5), oracle.reference(optimizer=lambda: SGD(0.1))
        with hierarchy(2, "periodic", period=1, global_period=1).scope():
            model = oracle.compiled(oracle.network, lambda: SGD(0.1), run_eagerly=True)
        for each in (model, ref):
            each.train_on_batch(*data)
        self.assertSame(model.get_weights(), ref.get_weights())


class AsyncTest(TestCase):
    def start(self, strategy, rate, x=1.0, **options):
        return Descent(strategy, lambda: SGD(rate), [x], dtype="float32", **options)

    def in_turns(self, run, gradient, turns, group_size=1):
        """The groups update in the order of `turns`, while the others stand still."""
        run.own  # noqa: B018 (it starts the server)
        for turn in turns:
            if self.rank // group_size == turn:
                run.descend(gradient)
                if self.rank % group_size == 0:
                    self.delivered(run)
            self.everyones("the end of a turn")

    def delivered(self, run):
        """The server answers a member's requests in order, and ignores a change of zero."""
        server = run.optimizer._server
        news = server.request(tf.zeros([0], server._dtype))
        self.assertAllEqual(news, tf.zeros_like(news))

    @workers.on(2)
    def test_one_group_is_synchronous(self):
        ours = self.start(hierarchy(2, "async"), 0.1).descend(self.gradient, 4)
        self.assertSame(
            ours.consensus, self.start(self.strategy, 0.1).descend(self.gradient, 4).own
        )

    @workers.on_each((4, 0.0), (4, 0.04))
    def test_each_gradient_is_applied_as_it_comes(self, compensation):
        strategy, turns = hierarchy(2, "async", delay_compensation=compensation), (0, 1, 1, 1, 0, 1)
        run, x, pulled = self.start(strategy, 0.1), 1.0, [1.0, 1.0]
        for turn in turns:
            g = (CURVATURES * (pulled[turn] - MINIMA)).reshape(2, 2).mean(1)[turn]
            x = pulled[turn] = x - 0.1 * (g + compensation * g * g * (x - pulled[turn]))
        self.in_turns(run, self.gradient, turns, 2)
        self.assertSame(run.consensus, [x])

    @workers.on(2)
    def test_compensation_can_be_exact(self):
        run = self.start(hierarchy(1, "async", delay_compensation=1.0), 0.25)
        self.in_turns(run, lambda x: x, (0, 1))
        self.assertSame(run.consensus, [0.75**2])

    @workers.on_each(*((delay + 1, delay) for delay in range(3)), *workers.extra((4, 3)))
    @workers.extra_test
    def test_the_limit_of_a_constant_delay(self, delay):
        limit = 2 * np.sin(np.pi / (4 * delay + 2))
        for factor in (0.85, 1.15):
            run, sizes = self.start(hierarchy(1, "async"), factor * limit, traced=True), []
            for _ in range(10):
                self.in_turns(run, lambda x: x, list(range(self.size)) * 2)
                sizes.append(np.abs(self.stacked(run.own)).max())
            self.assertEqual(max(sizes[-3:]) < max(sizes[:3]), factor < 1)
            self.assertSameOnAllWorkers(run.consensus)

    @workers.on(4)
    def test_float16_loses_nothing_and_halves_the_bytes(self):
        strategy = hierarchy(2, "async", between=Float16())
        run = Descent(strategy, lambda: SGD(1.0), np.zeros(50), dtype="float32")

        def work():
            for _ in range(5):
                run.give(np.full(50, 0.1))
            self.assertAllClose(run.consensus, np.full(50, -1.0), atol=1e-4)

        self.assertEqual(self.traffic(strategy, work)[1], [5 * 100, 0] * 2)
        self.assertSameOnAllWorkers(run.consensus)

    @workers.on(2)
    @workers.extra_test
    def test_in_fit_a_group_goes_ahead_of_one_that_stands_still(self):
        strategy, gate = hierarchy(1, "async"), self.folder / "ahead"

        class Gate(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if strategy.rank == 1 and batch == 4:
                    gate.touch()
                if strategy.rank == 0:
                    commands.wait_until(gate.exists)

        with strategy.scope():
            model = oracle.compiled(oracle.network, lambda: LossScale(Accumulate(SGD(0.1), 2)))
        rows = tf.data.Dataset.from_tensor_slices(oracle.table(8)).repeat()
        data = strategy.distribute_datasets_from_function(lambda _: rows.batch(4, True))
        history = tfdist.fit(
            model, data, steps=12, eval_every=6, steps_per_call=1, callbacks=Gate()
        )
        self.assertLess(*history.history["loss"][::-1])
        self.assertSameOnAllWorkers(history.history, model.get_weights())


class RelayTest(TestCase):
    @parameterized.parameters(1, 2, 3, 7, 8, 20)
    def test_equal_links_double_the_holders(self, receivers):
        served_at = {0: 0}
        busy_until = {0: 0}
        for sender, receiver in relay.plan(np.ones((receivers + 1,) * 2), np.random.default_rng(0)):
            self.assertNotIn(receiver, served_at)
            busy_until[sender] += 1
            served_at[receiver] = busy_until[receiver] = busy_until[sender]
        self.assertLen(served_at, receivers + 1)
        self.assertEqual(max(served_at.values()), np.ceil(np.log2(receivers + 1)))

    def test_it_prefers_the_best_link_and_never_stops_exploring(self):
        speeds, random = np.ones((5, 5)), np.random.default_rng(0)
        speeds[0, 3] = 9
        firsts = [relay.plan(speeds, random)[0][1] for _ in range(1000)]
        self.assertBetween(firsts.count(3), 900, 950)
        self.assertEqual(set(firsts), {1, 2, 3, 4})

    @workers.on(4)
    def test_all_receive_once_and_the_links_are_measured(self):
        spreader = relay.Relay(self.strategy.transport)
        for turn in range(3):
            mine = tf.fill([100], tf.cast(turn + 9 * self.rank, tf.uint8))
            before = self.strategy.bytes_sent
            self.assertAllEqual(spreader.broadcast(mine), [turn] * 100)
            self.assertEqual(sum(self.everyones(self.strategy.bytes_sent - before)), 300)
        if self.rank == 0:
            self.assertTrue(np.all(spreader.speeds[0, 1:] > 0))


class MisuseTest(TestCase):
    @parameterized.parameters(
        ({"group_size": 2}, "does not divide the number of workers, 1"),
        ({"mode": "fsa"}, "`mode` must be one of"),
        ({"period": 5}, "`period` is for mode periodic"),
        ({"delay_compensation": 0.04}, "is for mode async"),
        ({"mode": "async", "relay": True}, "`relay` is for mode sync or periodic"),
        ({"mode": "async", "between": BiSparse()}, "Under async, `between` is Float16"),
        ({"inside": MPQ()}, "MPQ is for `between`"),
        ({"mode": "periodic", "between": TopK(momentum=0.9)}, "Set `momentum=0`"),
        ({"between": "fp16"}, "must be a compressor"),
    )
    def test_refused(self, options, message):
        with self.assertRaisesRegex(UsageError, message):
            hierarchy(**{"group_size": 1, **options})

    def test_an_optimizer_that_owns_the_exchange_is_refused(self):
        with hierarchy(1).scope(), self.assertRaisesRegex(UsageError, "both own the exchange"):
            oracle.compiled(oracle.network, lambda: LocalSGD("sgd", 2))
