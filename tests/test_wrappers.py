"""One suite for every wrapper and nesting, around each common optimizer. Add a row to join it."""

import itertools
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tfdist.compression import MPQ, Float16, PowerSGD, TopK
from tfdist.errors import UsageError
from tfdist.optimizers import ADMM, DANE, EASGD, Accumulate, Compress, DiLoCo, LocalSGD, LossScale
from tfdist.optimizers.hierarchy import FSA, HFA, MixedSync
from tfdist.optimizers.local import LocalMethod
from tfdist.optimizers.wrapper import find

#: Name -> how to wrap, the batches in an update, and whether an overflow is skipped.
WRAPPERS = {
    "LossScale": (LossScale, 1, True),
    "Accumulate": (lambda inner: Accumulate(inner, 3), 3, False),
    "LossScale_Accumulate": (lambda inner: LossScale(Accumulate(inner, 2)), 2, True),
    "Accumulate_LossScale": (lambda inner: Accumulate(LossScale(inner, 8, False), 2), 2, True),
}

#: The wrappers that own the exchange. Their update rules have tests of their own.
EXCHANGERS = {
    "MPQ": lambda inner: Compress(inner, MPQ(0.3, min_size=5)),
    "TopK": lambda inner: Compress(inner, TopK(0.3, momentum=0.5, warmup_steps=1)),
    "PowerSGD": lambda inner: Compress(inner, PowerSGD(1, dense_steps=1)),
    "LocalSGD": lambda inner: LocalSGD(inner, 3, warmup_steps=1),
    "DiLoCo": lambda inner: DiLoCo(inner, 3),
    "EASGD": lambda inner: EASGD(inner, 0.2, 3, momentum=0.5, mode="round_robin"),
    "DANE": lambda inner: DANE(inner, 3, 0.1),
    "ADMM": lambda inner: ADMM(inner, 3, 0.5),
    "FSA": lambda inner: FSA(inner, TopK(0.5), TopK(0.3)),
    "HFA": lambda inner: HFA(inner, TopK(0.5), TopK(0.3), 1, 3),
    "MixedSync": lambda inner: MixedSync(inner, TopK(0.5), None, 0.04),
}


def _adamw():
    rate = keras.optimizers.schedules.CosineDecay(0.1, 5)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.3, clipvalue=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


#: Between them they use every option that a Keras optimizer has.
OPTIMIZERS = {
    "SGD": lambda: sgd(global_clipnorm=1.0),
    "Adam": lambda: keras.optimizers.Adam(0.1, use_ema=True, ema_overwrite_frequency=2),
    "AdamW": _adamw,
    "RMSprop": lambda: keras.optimizers.RMSprop(0.1, momentum=0.5, clipnorm=1.0),
    "Lamb": lambda: keras.optimizers.Lamb(0.1, weight_decay=0.1),
}


def rows(pairs):
    return parameterized.named_parameters(
        (f"_{wrapper}_{inner}", *WRAPPERS[wrapper], OPTIMIZERS[inner]) for wrapper, inner in pairs
    )


every_row = rows(PAIRS := list(itertools.product(WRAPPERS, OPTIMIZERS)))
#: Where tracing makes a row costly: each wrapper once, unless the whole matrix is asked for.
some_rows = rows(workers.extra(*PAIRS) or zip(WRAPPERS, itertools.cycle(OPTIMIZERS)))
every_wrapper = parameterized.named_parameters((f"_{name}", *row) for name, row in WRAPPERS.items())
every_exchanger = parameterized.named_parameters((f"_{n}", wrap) for n, wrap in EXCHANGERS.items())

UPDATES = 4


def weights():
    """A constrained matrix, a bias, an embedding table, and a weight that gets no gradient."""
    shapes = {"kernel": (3, 2), "bias": (2,), "table": (6, 2), "unused": (1,)}
    variables = [
        keras.Variable(np.full(shape, 0.2, "float32"), name=n) for n, shape in shapes.items()
    ]
    variables[0].constraint = keras.constraints.NonNeg()
    return variables


def gradients(batch, replica, scale=1.0):
    random = np.random.default_rng([batch, replica])
    kernel, bias, rows = (
        scale * tf.constant(random.normal(size=s), tf.float32) for s in ((3, 2), 2, (4, 2))
    )
    return [
        kernel,
        bias,
        tf.IndexedSlices(rows, tf.constant(random.integers(0, 3, 4)), tf.constant([6, 2])),
        None,
    ]


def plain(inner, steps, replicas, skipped=None):
    """The oracle: a plain optimizer, given each window's dense mean gradient."""
    optimizer, variables = inner(), weights()
    optimizer.build(variables)
    for update in set(range(UPDATES)) - {skipped}:
        window = itertools.product(range(update * steps, (update + 1) * steps), range(replicas))
        parts = [[tf.convert_to_tensor(g) for g in gradients(*part)[:3]] for part in window]
        optimizer.apply([sum(g) / steps for g in zip(*parts, strict=True)], variables[:3])
    return [v.numpy() for v in (*variables, *optimizer.variables)]


class WrapperTest(oracle.TestCase):
    def check(self, strategy, wrap, steps, skips, inner, traced=False):
        """Sparse and missing gradients, an overflow on one replica, a restart in mid-window."""
        replicas = strategy.num_replicas_in_sync
        with strategy.scope():
            variables, optimizer = weights(), wrap(inner())
            optimizer.build(variables)

        def step(optimizer, given):
            scale = optimizer.scale_loss(tf.constant(1.0))
            kernel, bias, values, indices = given
            rows = tf.IndexedSlices(values * scale, indices, tf.constant([6, 2]))
            optimizer.apply_gradients(
                zip([kernel * scale, bias * scale, rows, None], variables, strict=True)
            )

        def run(optimizer, given):
            strategy.run(step, args=(optimizer, given))

        run = tf.function(run) if traced else run
        for batch in range(UPDATES * steps):

            def value(context, batch=batch):
                replica = context.replica_id_in_sync_group
                spoilt = skips and (batch, replica) == (steps, replicas - 1)
                kernel, bias, rows, _ = gradients(batch, replica)
                return kernel, bias * (np.inf if spoilt else 1), rows.values, rows.indices

            run(optimizer, strategy.experimental_distribute_values_from_function(value))
            if batch == 2 * steps:
                optimizer.save_own_variables(store := {})
                with strategy.scope():
                    optimizer = wrap(inner())
                    optimizer.build(variables)
                    optimizer.load_own_variables(store)
        got = [v.numpy() for v in (*variables, *optimizer.inner_optimizer.variables)]
        self.assertSame(got, plain(inner, steps, replicas, 1 if skips else None))

    @every_row
    @workers.extra_test
    def test_alone(self, *row):
        self.check(tf.distribute.get_strategy(), *row)

    @some_rows
    @workers.extra_test
    def test_under_mirrored_strategy(self, *row):
        self.check(oracle.mirrored(), *row, traced=True)

    @every_row
    @workers.on(2)
    @workers.extra_test
    def test_under_our_strategy(self, *row):
        self.check(self.strategy, *row)

    @every_row
    def test_config_round_trip(self, wrap, steps, skips, inner):
        config = keras.optimizers.serialize(wrap(inner()))
        self.assertEqual(keras.optimizers.serialize(keras.optimizers.deserialize(config)), config)

    @every_wrapper
    def test_options_reach_the_inner_optimizer(self, wrap, steps, skips):
        optimizer = wrap(inner := sgd(clipnorm=2.0))
        optimizer.learning_rate, optimizer.weight_decay = 0.5, 0.25
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        self.assertEqual((optimizer.clipnorm, optimizer.momentum), (2.0, 0.9))
        self.assertIs(optimizer.inner_optimizer, inner)
        variables = weights()[:2]
        for _ in range(steps):
            optimizer.apply([tf.zeros_like(v) for v in variables], variables)
        self.assertSame([float(v[0].numpy().max()) for v in variables], [0.2 * (1 - 0.125), 0.2])

    @parameterized.parameters(
        WRAPPERS[name] for name in workers.extra(*WRAPPERS) or ["LossScale_Accumulate"]
    )
    @workers.extra_test
    def test_model_fit_alone_and_mirrored(self, wrap, steps, skips):
        data, ref = table(24), reference(network, OPTIMIZERS["SGD"])
        fit("model.fit", ref, batched(data, 4 * steps))
        for strategy in (
            tf.distribute.get_strategy(),
            oracle.mirrored(),
        ):
            with strategy.scope():
                model = oracle.compiled(network, lambda: wrap(OPTIMIZERS["SGD"]()))
            fit("model.fit", model, batched(data, 4))
            self.assertSameState(model, ref)
            model.save(path := self.folder / "model.keras")
            self.assertSameState(keras.models.load_model(path), ref)

    @every_wrapper
    @workers.extra_test
    def test_compile_adds_no_second_loss_scale(self, wrap, steps, skips):
        with oracle.policy("mixed_float16"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer = wrap(sgd())
            model = oracle.compiled(network, lambda: optimizer)
            model.train_on_batch(*table(4))
        self.assertIs(model.optimizer, optimizer)
        self.assertEqual(any("adds no loss scale" in str(w.message) for w in caught), not skips)

    def test_bfloat16_sums_alone(self):
        weight, optimizer = (
            keras.Variable(0, dtype="bfloat16"),
            Accumulate(keras.optimizers.SGD(1.0), 512),
        )
        step = tf.function(lambda: optimizer.apply([tf.ones([], tf.bfloat16)], [weight]))
        for _ in range(512):
            step()
        self.assertEqual(float(weight.numpy()), -1)

    def test_endless_skipping_alone(self):
        x, _ = table(20)
        model = oracle.compiled(network, lambda: LossScale(sgd(), max_skips=5), "mse")
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "5 updates in a row"):
            model.fit(x, np.full((20, 3), np.nan), batch_size=2, verbose=0)

    @parameterized.parameters(
        (lambda: LossScale(Accumulate(LossScale(sgd()), 2)), "has LossScale already"),
        (lambda: Accumulate(Accumulate(sgd(), 2), 2), "has Accumulate already"),
        (lambda: Accumulate(keras.optimizers.LossScaleOptimizer(sgd()), 2), "Use tfdist"),
        (lambda: Accumulate(sgd(), 0), "`steps` must be a whole number of at least 1"),
        (lambda: Accumulate(sgd(), 2.5), "`steps` must be a whole number"),
        (lambda: Accumulate(sgd(), 2, clipnorm=1), "set on the optimizer that it wraps"),
        (lambda: Accumulate(keras.optimizers.SGD, 2), "wraps a Keras optimizer"),
        (lambda: LossScale(sgd(loss_scale_factor=8)), "scaled twice"),
        (lambda: LossScale(sgd(), 0.5), "min_scale <= initial_scale"),
        (lambda: LossScale(sgd(), max_scale=np.inf), "finite number"),
        (lambda: LossScale(sgd(), backoff_factor=2), "backoff_factor < 1"),
    )
    def test_misuse(self, build, message):
        with self.assertRaisesRegex(UsageError, message):
            build()


class ExchangerTest(oracle.TestCase):
    def train(self, wrap, windows, steps=1, spoilt=None, restart=None):
        """The weights after some windows of two batches, each given whole or as `steps`."""

        def created():
            with self.strategy.scope():
                variables = [*weights(), keras.Variable(np.zeros((6, 5), "float32"))]
                optimizer = wrap(keras.optimizers.Adagrad(0.1))
                optimizer.build(variables)
            return variables, optimizer

        variables, optimizer = created()
        for window, parts in itertools.product(windows, np.reshape([0, 1], (steps, -1))):
            if method := find(optimizer, LocalMethod):
                method.use_local()
            scale = optimizer.scale_loss(tf.constant(1.0))
            batches = 2 * window + parts
            kernel, bias, rows, _ = zip(*(gradients(b, self.rank) for b in batches), strict=True)
            matrix = [np.random.default_rng([b, self.rank]).normal(size=(6, 5)) for b in batches]
            matrix = [tf.constant(m, tf.float32) for m in matrix]
            if spoilt in batches and self.rank == self.size - 1:
                matrix[0] += np.pad([[np.inf]], [(5, 0), (4, 0)])
            scale /= len(batches)
            values = tf.concat([part.values for part in rows], 0)
            indices = tf.concat([part.indices for part in rows], 0)
            rows = tf.IndexedSlices(values * scale, indices, tf.constant([6, 2]))
            given = [sum(kernel) * scale, sum(bias) * scale, rows, None, sum(matrix) * scale]
            self.strategy.run(optimizer.apply, (given, variables))
            if restart in batches:
                optimizer.save_own_variables(store := {})
                saved, (variables, optimizer) = variables, created()
                for variable, value in zip(variables, saved, strict=True):
                    variable.assign(value)
                with self.strategy.scope():
                    optimizer.load_own_variables(store)
        optimizer.finalize_variable_values(variables)
        self.optimizer = optimizer
        return [variable.numpy() for variable in variables]

    @every_exchanger
    @workers.on(2, *workers.extra(3))
    @workers.extra_test
    def test_nesting_a_restart_and_an_overflow(self, wrap):
        def outside(inner):
            return LossScale(Accumulate(wrap(inner), 2))

        def inside(inner):
            return wrap(Accumulate(LossScale(inner, 8, False), 2))

        bare = self.train(wrap, range(UPDATES))
        self.assertSameOnAllWorkers(bare)
        self.assertNotAllClose(bare[-1], np.zeros((6, 5)), atol=1e-3)
        self.assertSame(self.train(outside, range(UPDATES), 2, restart=4), bare)

        spoilt = self.train(inside, range(UPDATES), 2, spoilt=5)
        alone = isinstance(self.optimizer, LocalMethod) and self.optimizer.cohort.size == 1
        skips = not alone or self.rank == self.size - 1
        self.assertEqual(int(self.optimizer.iterations), UPDATES - skips)
        self.assertTrue(all(np.isfinite(value).all() for value in spoilt))
        if not alone:
            self.assertSame(spoilt, self.train(wrap, (0, 1, 3)))

    @every_exchanger
    def test_config_round_trip(self, wrap):
        config = keras.optimizers.serialize(LossScale(wrap(keras.optimizers.SGD(clipnorm=2.0))))
        optimizer = keras.optimizers.deserialize(config)
        self.assertEqual(keras.optimizers.serialize(optimizer), config)
        self.assertEqual(optimizer.clipnorm, 2.0)

    @every_exchanger
    def test_a_second_owner_is_refused(self, wrap):
        with self.assertRaisesRegex(UsageError, "both would own the exchange"):
            wrap(LossScale(Compress("sgd", Float16())))

    @every_exchanger
    def test_a_stock_strategy_is_refused(self, wrap):
        with oracle.mirrored().scope():
            optimizer, variable = wrap(keras.optimizers.SGD()), keras.Variable([1.0])
            optimizer.build([variable])
        with self.assertRaisesRegex(UsageError, "needs one of tfdist's strategies"):
            oracle.mirrored().run(lambda: optimizer.apply([tf.ones(1)], [variable]))
