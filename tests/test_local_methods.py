"""EASGD, local SGD, DiLoCo, DANE and ADMM against their formulas."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras.optimizers import SGD, Adam

from tests.support import descent, oracle, workers
from tests.support.descent import WEIGHT, Descent
from tfdist.errors import UsageError
from tfdist.optimizers import ADMM, DANE, EASGD, Accumulate, DiLoCo, LocalSGD, LossScale

#: Worker i's loss is CURVATURES[i] * (x - MINIMA[i])**2 / 2. The first two have their best at 0.9.
CURVATURES, MINIMA = np.array([1.0, 9.0, 4.0]), np.array([0.0, 1.0, -2.0])


class Newton(keras.Optimizer):
    """Solves a quadratic problem in one step."""

    def __init__(self, hessian):
        super().__init__(learning_rate=1.0)
        self.inverse = np.linalg.inv(np.atleast_2d(hessian))

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, tf.linalg.matvec(self.inverse, gradient))


def ridge():
    """Four workers' Hessians and right-hand sides, and the best weights for all."""
    random = np.random.default_rng(0)
    a, y = random.normal(size=(4, 200, 10)), random.normal(size=(4, 200))
    h, r = a.mT @ a / 200 + 0.1 * np.eye(10), np.einsum("pnd,pn->pd", a, y) / 200
    return h, r, np.linalg.solve(h.mean(0), r.mean(0))


class TestCase(descent.TestCase):
    def start(self, make, x=(0.5,), **options):
        return Descent(self.strategy, make, x, **options)

    def skewed(self, x):
        return CURVATURES[self.rank] * (x - MINIMA[self.rank])

    def all_skewed(self, x):
        return CURVATURES[: self.size] * (x - MINIMA[: self.size])


class EASGDTest(TestCase):
    @workers.on_each(
        (3, "sync", 0.2, 0.0),
        (3, "round_robin", 0.2, 0.0),
        (2, "sync", 0.2, 0.9),
        (2, "round_robin", 0.2, 0.9),
        (2, "sync", 0.0, 0.0),
    )
    def test_against_numpy(self, mode, alpha, momentum):
        run = self.start(lambda: EASGD(SGD(0.1), alpha, 2, momentum=momentum, mode=mode))
        x, v, centre = np.full(self.size, 0.5), np.zeros(self.size), 0.5
        for step in range(7):
            pulls, seen = np.zeros(self.size), centre
            for i in range(self.size if step % 2 == 0 else 0):
                pulls[i] = alpha * (x[i] - (seen if mode == "sync" else centre))
                centre += pulls[i]
            v = momentum * v - 0.1 * self.all_skewed(x + momentum * v)
            x = x + v - pulls
            sent = self.counted(lambda: run.descend(self.skewed))
            self.assertEqual(sent, 0 if step % 2 else 2 * (self.size - 1) * 8)
            self.assertNear64(run.own, [(x + momentum * v)[self.rank]])
        self.assertNear64(run.consensus, [centre])

    @workers.in_turn("sync", "round_robin", "async", "async")
    def test_the_spring_conserves_the_sum(self, mode):
        run = self.start(lambda: EASGD(SGD(1.0), 0.3, mode=mode), [0.0], dtype="float32")

        def work():
            for push in (self.rank + 1, 0, 0, 0):
                run.give([-push])
            run.optimizer.use_consensus()

        sent = self.counted(work)
        (centre,) = run.consensus
        self.assertSameOnAllWorkers(centre)
        self.assertGreater(centre, 0.3)
        self.assertSame(self.stacked(run.own).sum() + centre, sum(range(self.size + 1)))
        self.assertEqual(sent, 4 * 2 * (self.size - 1) * 4)
        self.assertEqual(run.consensus, centre)

    @workers.on(2)
    def test_async_waits_for_nobody(self):
        run = self.start(lambda: EASGD(SGD(0.1), 0.3, mode="async"), dtype="float32")
        run.descend(self.skewed)
        for turn in range(2):  # one makes its updates while the other stands still
            run.descend(self.skewed, 5 * (self.rank == turn))
            self.everyones("the end of a turn")
        self.assertSameOnAllWorkers(run.consensus, int(run.optimizer.iterations))

    @workers.on_each(
        (4, "sync", 0.1, 0.39, 0.399),  # the limit is 0.39583
        (2, "round_robin", 1.0, 0.62, 0.72),  # and here 2 / 3
    )
    @workers.extra_test
    def test_the_limit_of_stability(self, mode, rate, stable, unstable):
        for alpha in (stable, unstable):
            run = self.start(lambda a=alpha: EASGD(SGD(rate), a, mode=mode), traced=True)
            early, late = (self.stacked(run.descend(lambda x: x, n).own) for n in (100, 40))
            self.assertEqual(np.abs(late).max() < np.abs(early).max(), alpha == stable)

    @workers.on(2)
    def test_the_fixed_point(self):
        run = self.start(lambda: EASGD(SGD(0.1), 0.1), traced=True)
        self.assertNear64(run.descend(self.skewed, 200).consensus, [9 / 14])

    @workers.on(3)
    def test_a_rate_that_cannot_be_stable_is_refused(self):
        with self.strategy.scope(), self.assertRaisesRegex(UsageError, r"below 2 / \(3 \+ 1\)"):
            EASGD("sgd", 0.5)
        made_outside = EASGD("sgd", 0.5)
        with self.assertRaisesRegex(UsageError, "cannot be stable"):
            self.distributed(optimizer=lambda: made_outside)


class AveragingTest(TestCase):
    @workers.on(3)
    def test_a_period_of_one_is_gradient_averaging_but_not_with_adam(self):
        for inner in (lambda: SGD(0.1), oracle.sgd, lambda: Adam(0.1)):
            plain = self.start(inner).descend(self.skewed, 4).own
            local = self.start(lambda i=inner: LocalSGD(i(), 1)).descend(self.skewed, 4).own
            self.assertEqual(np.allclose(local, plain, 1e-6), not isinstance(inner(), Adam))

    @workers.on(2)
    def test_the_fixed_point_and_the_bytes(self):
        run = self.start(lambda: LocalSGD(SGD(0.1), 5), traced=True)
        self.assertEqual(self.counted(lambda: run.descend(self.skewed, 75)), 15 * 2 * (8 + WEIGHT))
        self.assertAllClose(run.consensus, [0.709464], atol=1e-6)

    @workers.on(2)
    def test_post_local(self):
        run, x = self.start(lambda: LocalSGD(SGD(0.1), 3, warmup_steps=2)), np.full(2, 0.5)
        for step in range(1, 9):
            x = x - 0.1 * self.all_skewed(x)
            x = np.full(2, x.mean()) if step in (1, 2, 5, 8) else x
            self.assertNear64(run.descend(self.skewed).own, [x[self.rank]])
            self.assertNear64(run.consensus, [x.mean()])

    @workers.in_turn((0.7, 0.9), (1.0, 0.0))
    def test_diloco(self, rate, momentum):
        run, common, b = self.start(lambda: DiLoCo(SGD(0.1), 3, rate, momentum)), 0.5, 0
        for turn in range(3):
            x = np.full(self.size, common)
            for _ in range(3):
                x = x - 0.1 * self.all_skewed(x)
            change = common - x.mean()
            b = momentum * b + change
            common -= rate * (change + momentum * b)
            sent = self.counted(lambda: run.descend(self.skewed, 3))
            self.assertEqual(sent, 2 * (self.size - 1) * (8 + WEIGHT))
            self.assertNear64(run.own, [common])
            if not (momentum and turn):
                self.assertNear64(run.own, [0.5 - 1.33 * change if momentum else x.mean()])


class DANETest(TestCase):
    @workers.on(4)
    def test_ridge(self):
        """A round's second step must find nothing left to do."""
        (h, r, best), damping = ridge(), 1e-4 * np.eye(10)
        run = self.start(lambda: DANE(Newton(h[self.rank] + damping), 2, 1e-4), np.zeros(10))
        factor = np.eye(10) - np.linalg.inv(h + damping).mean(0) @ h.mean(0)
        for _ in range(8):
            error = run.own - best
            sent = self.counted(lambda: run.descend(lambda x: h[self.rank] @ x - r[self.rank], 2))
            self.assertAllClose(run.own - best, factor @ error, rtol=1e-8, atol=1e-14)
            self.assertEqual(sent, 2 * 2 * 3 * (80 + WEIGHT))
        self.assertAllClose(run.consensus, best, rtol=0, atol=1e-8)

    @workers.on(2)
    def test_one_round_is_exact_with_equal_curvature(self):
        h, r, _ = ridge()
        run = self.start(lambda: DANE(Newton(h[0]), 2, 0), np.zeros(10))
        run.descend(lambda x: h[0] @ x - r[self.rank], 2)
        self.assertAllClose(run.consensus, np.linalg.solve(h[0], r[:2].mean(0)), atol=1e-12)

    @workers.on_each((2, 0, -16 / 9), (2, 4, 4 / 13))
    def test_the_skewed_pair(self, mu, factor):
        run = self.start(lambda: DANE(Newton(CURVATURES[self.rank] + mu), 2, mu))
        self.assertNear64(run.descend(self.skewed, 4).own - 0.9, [-0.4 * factor**2])

    @workers.on(3)
    def test_one_inner_step_is_gradient_descent(self):
        ours = self.start(lambda: DANE(SGD(0.1), 1, 0.3, step_size=0.5)).descend(self.skewed, 3)
        self.assertNear64(ours.own, self.start(lambda: SGD(0.05)).descend(self.skewed, 3).own)

    @workers.on(2)
    def test_all_skip_an_overflow_in_the_common_gradient(self):
        run = self.start(lambda: LossScale(DANE(SGD(0.1), 2, 0), 1, False))
        self.assertEqual(run.give([np.inf if self.rank else 1]), 0.5)
        self.assertNear64(run.descend(self.skewed).own, [0.5 - 0.1 * self.all_skewed(0.5).mean()])


class ADMMTest(TestCase):
    @workers.on(4)
    def test_ridge(self):
        h, r, best = ridge()
        h, r = h[self.rank], r[self.rank]
        run = self.start(lambda: ADMM(Newton(h + np.eye(10)), 1, 1.0), np.zeros(10), traced=True)
        for _ in range(40):
            sent = self.counted(lambda: run.descend(lambda x: h @ x - r))
            self.assertEqual(sent, 2 * 3 * (80 + WEIGHT))
            prices = run.optimizer.prices[0].numpy()
            self.assertAllClose(self.stacked(prices).sum(0), np.zeros(10), atol=1e-12)
        self.assertAllClose(run.consensus, best, rtol=0, atol=1e-8)
        self.assertAllClose(prices, r - h @ best, rtol=0, atol=1e-8)

    @workers.on(3)
    def test_the_distance_halves(self):
        run = self.start(lambda: ADMM(Newton(2.0), 2, 1.0), [0.0])
        for k in range(1, 5):
            run.descend(lambda x: x - MINIMA[self.rank], 2)
            self.assertNear64(run.consensus, [(1 - 2**-k) * MINIMA.mean()])

    @workers.on(2)
    def test_another_rho_rescales_the_duals(self):
        def made(rho):
            return self.start(lambda: ADMM(Newton(CURVATURES[self.rank] + rho), 1, rho))

        first, second = made(2.0).descend(self.skewed, 3), made(5.0)
        first.optimizer.save_own_variables(store := {})
        second.variables[0].assign(z := first.consensus)
        with self.strategy.scope():
            second.optimizer.load_own_variables(store)
        u = self.stacked(first.optimizer.prices[0].numpy())[:, 0] / 5
        x = (CURVATURES[:2] * MINIMA[:2] + 5 * (z - u)) / (CURVATURES[:2] + 5)
        self.assertNear64(second.descend(self.skewed).consensus, [np.mean(x + u)])


def normalised():
    layers = keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dense(3, "softmax")
    return keras.Sequential([keras.Input((5,)), *layers])


class FitTest(TestCase):
    @workers.on_each((2, "tfdist.fit"), *workers.extra((3, "model.fit")))
    def test_workers_count_by_their_rows(self, loop):
        """With a period of 1 and plain SGD, even unequal and empty parts give the usual result."""
        data, ref = oracle.table(15), oracle.reference(optimizer=lambda: SGD(0.1))
        model = self.distributed(optimizer=lambda: LocalSGD(SGD(0.1), 1))
        expected = oracle.fit("model.fit", ref, oracle.batched(data, 7), epochs=2)
        history = oracle.fit(loop, model, oracle.batched(data, 7), updates=3, epochs=2)
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertSame(history, expected)

    @workers.on_each(
        (2, lambda: LossScale(Accumulate(EASGD(SGD(0.1), 0.3, 2), 2))),
        *workers.extra(
            (2, lambda: LocalSGD(SGD(0.1), 4)),
            (2, lambda: DiLoCo(SGD(0.1), 4)),
            (2, lambda: DANE(SGD(0.1), 4, 0.1)),
            (2, lambda: ADMM(SGD(0.1), 4, 0.1)),
        ),
    )
    @workers.extra_test
    def test_evaluation_and_files_have_the_consensus(self, optimizer):
        """Evaluating and saving after each epoch changes nothing, and a loaded model goes on."""
        data, held_out = oracle.table(48), oracle.table(8, seed=1)
        batches, path = oracle.batched(data, 8), self.folder / "model.keras"
        model = self.distributed(normalised, optimizer)
        history = oracle.fit("model.fit", model, batches, validation_data=held_out)
        self.assertSameOnAllWorkers(history, model.get_weights())
        last_window = data[0][-8 * getattr(model.optimizer, "steps", 1) :]
        self.assertSame(model.layers[0].moving_mean, last_window.mean(0))
        model.save(path)
        alone = keras.models.load_model(path, compile=False)
        loss = keras.losses.SparseCategoricalCrossentropy()(held_out[1], alone(held_out[0]))
        self.assertSame(history["val_loss"], [loss])

        with self.strategy.scope():
            loaded = keras.models.load_model(path)
        loaded.run_eagerly = True
        for each in (model, loaded):
            oracle.fit("model.fit", each, batches)
        self.assertSame(loaded.get_weights(), model.get_weights())

    @workers.on(2)
    def test_a_lone_reader_is_told(self):
        run = self.start(lambda: LocalSGD(SGD(0.1), 5)).descend(self.skewed)
        if self.rank == 0:
            with self.timeout(0.2), self.assertRaisesRegex(UsageError, "is collective"):
                run.optimizer.use_consensus()
        self.everyones("the failure")

    @workers.on(2)
    def test_a_gradient_at_the_consensus_is_refused(self):
        run = self.start(lambda: LocalSGD(SGD(0.1), 5)).descend(self.skewed)
        run.optimizer.use_consensus()
        with self.assertRaisesRegex(UsageError, r"call `optimizer.use_local\(\)`"):
            self.strategy.run(run.optimizer.apply, ([tf.ones(1, tf.float64)],))

    @parameterized.parameters(
        (lambda: EASGD("sgd", 1.0, mode="round_robin"), "cannot be stable"),
        (lambda: EASGD("sgd", -0.1), "`alpha` must be a number"),
        (lambda: EASGD("sgd", 0.1, mode="eager"), "`mode` must be one of"),
        (lambda: EASGD(oracle.sgd(), 0.1, momentum=0.9), "SGD has its own"),
        (lambda: LocalSGD("sgd", 0), "`period` must be a whole number"),
        (lambda: LocalSGD(Adam(use_ema=True), 2), "Remove `use_ema`"),
        (lambda: DiLoCo("sgd", outer_momentum=1), "`outer_momentum` must be"),
        (lambda: DANE("sgd", 2, -1), "`mu` must be"),
        (lambda: ADMM("sgd", 2, 0), "`rho` must be"),
    )
    def test_refused(self, build, message):
        with self.assertRaisesRegex(UsageError, message):
            build()
