"""`Shard` gives the plain optimizer's weights and saved state, from a share of that state."""

import itertools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist
from tests.guarantees.test_resuming import TwoOptimizers
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.test_wrappers import OPTIMIZERS, gradients, weights
from tfdist.errors import UsageError
from tfdist.optimizers import LARS, Accumulate, LocalSGD, LossScale, Shard, ownership

_k = keras.optimizers
INNER = OPTIMIZERS | {
    "LARS": lambda: LARS(0.5, trust=0.1, global_clipnorm=1.0),
    **{name: getattr(_k, name) for name in ("Adadelta", "Adagrad", "Adamax", "Lion")},
    "Ftrl": lambda: _k.Ftrl(1.0),
    **{
        name: getattr(_k, name)
        for name in ("Nadam", "Adafactor", "Muon", "ScheduleFreeAdamW")
        if hasattr(_k, name)
    },
}


class Anchored(keras.Optimizer):
    """Keeps each variable's first value, and one number for it."""

    def __init__(self):
        super().__init__(0.1)

    def build(self, variables):
        super().build(variables)
        self.anchors = self.add_optimizer_variables(variables, "anchor")
        self.sums = [self.add_variable(()) for _ in variables]
        for anchor, variable in zip(self.anchors, variables, strict=True):
            anchor.assign(variable)

    def update_step(self, gradient, variable, rate):
        index = self._get_variable_index(variable)
        self.sums[index].assign_add(tf.reduce_sum(gradient))
        variable.assign(self.anchors[index] - rate * gradient)


def saved(optimizer):
    """The plain optimizer's state, as it is stored."""
    optimizer.save_own_variables(store := {})
    return [value for key, value in store.items() if key.isdigit() or key.startswith("inner.")]


class OwnershipTest(workers.TestCase):
    def test_every_element_has_one_owner_and_the_shares_are_even(self):
        random = np.random.default_rng(0)
        for _ in range(500):
            count, size = random.integers(1, 9, 2)
            sizes = (random.integers(0, 20, count) * random.choice([1, 30_001], count)).tolist()
            divisible = (random.random(count) < random.choice([0, 0.5, 1])).tolist()
            runs = ownership.partition(sizes, divisible, size)
            for own, length, may_split in zip(runs, sizes, divisible, strict=True):
                edges = [0, *itertools.chain(*((r.start, r.stop) for r in own if r)), length]
                self.assertEqual(edges[::2], edges[1::2])
                self.assertTrue(may_split or sum(map(bool, own)) <= 1)
            largest = max([0, *itertools.compress(sizes, np.logical_not(divisible))])
            heaviest = max(sum(map(len, column)) for column in zip(*runs, strict=True))
            self.assertLess(heaviest, sum(sizes) / size + largest + 17)


class ShardTest(oracle.TestCase):
    @workers.in_turn(*workers.extra(*INNER) or ("Adam", "Lamb", "LARS", "Adafactor", "Muon"))
    @workers.extra_test
    def test_own_loop(self, name):
        """Sparse and missing gradients, a constraint, an overflow, a restart, tiny messages."""
        strategy = tfdist.DataParallelStrategy(bucket_bytes=8)

        def built(variables, wrap):
            (inner := INNER[name]()).exclude_from_weight_decay([variables[2]], ["bias"])
            (optimizer := wrap(inner)).build(variables)
            return optimizer

        def sharded(inner):
            return LossScale(Shard(inner), 1, dynamic=False)

        def more():  # a wide table, which is cut twice on three workers, a scalar and a float64
            shapes = ((40, 3), "float32"), ((), "float32"), ((2,), "float64")
            return [keras.Variable(np.ones(s, t), dtype=t, name="more") for s, t in shapes]

        def part(update, rank):
            random = np.random.default_rng([update, rank])
            last = [tf.constant(random.normal(size=v.shape), v.dtype) for v in theirs[4:]]
            return [*gradients(update, rank), *last]

        has_float64 = name in ("Adam", "RMSprop")  # Keras's others mix dtypes up
        with strategy.scope():
            ours = [*weights(), *more()[: 2 + has_float64]]
            optimizer = built(ours, sharded)
        theirs = [*weights(), *more()[: 2 + has_float64]]
        plain = built(theirs, lambda inner: inner)
        for update in range(4):
            mine = part(update, self.rank)
            if update == 1:
                mine[1] *= np.inf if self.rank == self.size - 1 else 1
            else:
                parts = zip(*(part(update, rank) for rank in range(self.size)), strict=True)
                dense = [[tf.convert_to_tensor(g) for g in gs if g is not None] for gs in parts]
                plain.apply([sum(gs) if gs else None for gs in dense], theirs)
            strategy.run(optimizer.apply, args=(mine, ours))
            if update == 2:
                optimizer.save_own_variables(store := {})
                with strategy.scope():
                    (optimizer := built(ours, sharded)).load_own_variables(store)
        self.assertSame(saved(optimizer), saved(plain))
        optimizer.finalize_variable_values(ours)
        plain.finalize_variable_values(theirs)
        self.assertSame([v.numpy() for v in ours], [v.numpy() for v in theirs])

    @workers.on_each((2, "tfdist.fit", "Adam"), (3, "model.fit", "Lamb"))
    @workers.extra_test
    def test_fit(self, loop, name):
        def build():
            return network(keras.layers.BatchNormalization(synchronized=True))

        rows = table(20)
        model = self.distributed(build, lambda: Shard(LossScale(INNER[name]())))
        ref = reference(build, INNER[name])
        expected = fit("model.fit", ref, batched(rows, 6))
        self.assertSame(fit(loop, model, batched(rows, 6), updates=4), expected)
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertSame(saved(model.optimizer), saved(ref.optimizer))

    @workers.on(2, transports=("mpi", *workers.extra("tensorflow")))
    @workers.extra_test
    def test_a_large_model_has_half_of_the_state_and_the_bytes_of_an_allreduce(self):
        def build():
            return network(keras.layers.Dense(600, "tanh"), keras.layers.Dense(600, "tanh"))

        def adam():
            return _k.Adam(epsilon=1e-3)

        model = self.distributed(build, lambda: Accumulate(Shard(adam()), 2))
        ref, rows = reference(build, adam), table(16)
        fit("model.fit", ref, batched(rows, 8))
        before = self.strategy.bytes_sent
        fit("model.fit", model, batched(rows, 4))
        sent, count = self.strategy.bytes_sent - before, model.count_params()
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertNear(sent, 2 * 4 * count, 400)
        state = sum(np.prod(v.shape) for v in model.optimizer.inner_optimizer.variables)
        self.assertNear(state, count, 40)

    @workers.on(3)
    @workers.extra_test
    def test_a_saved_model_goes_on_under_any_layout(self):
        first, second, path = table(6), table(6, 1), self.folder / "model.keras"
        model, ref = self.distributed(network, lambda: Shard(sgd())), reference()
        for each in (model, ref):
            each.train_on_batch(*first)
        model.save(path)
        ref.save_weights(unsharded := self.folder / f"{self.rank}.weights.h5")
        self.everyones("saved")
        with self.strategy.scope():
            again = keras.models.load_model(path)
        model.train_on_batch(*second)
        model.load_weights(unsharded)
        ref.train_on_batch(*second)
        with mock.patch.object(tfdist.runtime.cluster, "detect", tfdist.runtime.cluster.Cluster):
            for each in (model, again, alone := keras.models.load_model(path)):
                each.train_on_batch(*second)
                self.assertSame(each.get_weights(), ref.get_weights())
        with self.assertRaisesRegex(UsageError, "built for 1 replicas"), self.strategy.scope():
            alone.compile(alone.optimizer, "mse")

    @workers.on(2)
    def test_state_that_starts_from_the_weights_or_is_a_scalar_for_each(self):
        def built(variables, wrap):
            (optimizer := wrap(Anchored())).build(variables)
            return optimizer

        with self.strategy.scope():
            ours = weights()[:3]
            for variable in ours if self.rank else ():  # as if only the chief had loaded weights
                variable.assign(variable + 1)
            optimizer = built(ours, Shard)
        plain = built(theirs := weights()[:3], lambda inner: inner)
        self.strategy.run(optimizer.apply, args=([tf.ones(v.shape) for v in ours], ours))
        plain.apply([tf.fill(v.shape, 2.0) for v in theirs], theirs)
        self.assertSame([v.numpy() for v in ours], [v.numpy() for v in theirs])
        self.assertSame(saved(optimizer), saved(plain))

    @workers.on(2)
    def test_a_checkpoint_callback_saves_every_optimizer(self):
        with self.strategy.scope():
            (model := TwoOptimizers()).other = Shard(_k.Adam())
            model.compile(Shard(sgd()), "sparse_categorical_crossentropy", run_eagerly=True)
        saver = keras.callbacks.ModelCheckpoint(
            path := self.folder / "a.weights.h5", save_weights_only=True
        )
        with self.timeout(20):
            model.fit(*table(4), verbose=0, callbacks=[saver])
        self.assertTrue(self.everyones(path.exists())[0])

    @workers.on(2)
    def test_what_cannot_work_is_refused(self):
        model = self.distributed(network, lambda: Shard(_k.Adam(use_ema=True)))
        with self.assertRaisesRegex(UsageError, "SwapEMAWeights needs all"):
            model.fit(*table(4), callbacks=[keras.callbacks.SwapEMAWeights()])
        with self.assertRaisesRegex(UsageError, "legacy HDF5"):
            model.save(self.folder / "model.h5")

    @parameterized.parameters(
        (lambda: Shard(LocalSGD(sgd(), 2)), "each replica has slots of its own"),
        (lambda: Shard(Shard(sgd())), "has Shard already"),
        (lambda: Shard(sgd(gradient_accumulation_steps=2)), "Use Accumulate"),
        (lambda: Shard(_built(sgd())), "whole state already"),
    )
    def test_what_makes_no_sense_is_refused(self, make, message):
        self.assertRaisesRegex(UsageError, message, make)


def _built(optimizer):
    optimizer.build(weights())
    return optimizer
