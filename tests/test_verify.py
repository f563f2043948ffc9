"""`tfdist.verify` passes what is right, and names what is wrong."""

import itertools
import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, network, sgd, table
from tests.support.workers import extra, on_each
from tfdist import collectives, compression
from tfdist.errors import LayoutWarning, UsageError
from tfdist.optimizers import Accumulate, Compress, LocalSGD, LossScale, Shard
from tfdist.verification import Report

DATA = table(31)


def builder(make=network, optimizer=keras.optimizers.Adam, loss=None, **options):
    def build():
        model = make()
        model.compile(optimizer(), loss or "sparse_categorical_crossentropy", **options)
        return model

    return build


def with_layer(kind, *args, **options):
    return lambda: network(kind(*args, name="planted", **options), layers.Dense(4))


def is_split():
    """Lets a planted fault show under the strategy alone."""
    return tf.distribute.has_strategy()


class WrongGradient(layers.Dense):
    """Its kernel's gradient is a hundredth too large, which Adam's step does not show."""

    def call(self, x):
        error = self.kernel - tf.stop_gradient(self.kernel)
        return x @ (self.kernel + 0.01 * is_split() * error) + self.bias


class WrongStatistic(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight((), "zeros", trainable=False, name="mean")

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.99 * self.mean + 0.01 * tf.reduce_mean(x**2) * (1 + is_split() / 99))
        return x


def wrong_log(labels, outputs):
    return outputs[:, 0] * (1 + 0.01 * is_split())


PLANTED = {
    "gradient": (builder(with_layer(WrongGradient, 4)), "planted.kernel", "the gradient"),
    "log": (
        builder(with_layer(layers.Identity), metrics=[wrong_log]),
        "log 'wrong_log'",
        "this log",
    ),
    "statistic": (builder(with_layer(WrongStatistic)), "planted/mean", "forward pass changes"),
}


class Unbuilt(keras.Model):
    """Has sparse gradients with repeated rows, and a bias whose gradient is rounding noise."""

    def __init__(self):
        super().__init__()
        self.embed, self.score = layers.Embedding(4, 6), layers.Dense(1)
        self.out = layers.Dense(3, "softmax")

    def call(self, x):
        tokens = self.embed(tf.cast(tf.abs(x), tf.int32) % 4)
        return self.out(tf.reduce_sum(tokens * tf.nn.softmax(self.score(tokens), 1), 1))


class TwoOptimizers(keras.Model):
    """Its optimizers are built by the first step."""

    def __init__(self):
        super().__init__()
        self.inner, self.built = network(), True

    def compile(self, optimizer, loss):
        super().compile(None, loss)
        self.first, self.second = optimizer, sgd()

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self.inner(x))
        gradients = tape.gradient(loss, weights := self.trainable_weights)
        self.first.apply(gradients[:2], weights[:2])
        self.second.apply(gradients[2:], weights[2:])
        return {"loss": loss}


def contrastive(gather):
    return lambda labels, outputs: tf.reduce_logsumexp(outputs @ tf.transpose(gather(outputs)), -1)


def half(name):
    def make():
        with oracle.policy(name):
            return network(layers.Dense(16, "relu"))

    return make


def adam(**options):
    return keras.optimizers.Adam(0.01, **options)


HEALTHY = {
    "stock": builder(metrics=["accuracy"]),
    "sparse": builder(Unbuilt, lambda: Shard(Accumulate(adam(global_clipnorm=0.1), 2))),
    "synchronized": builder(with_layer(layers.BatchNormalization, synchronized=True)),
    "accumulating": builder(optimizer=lambda: adam(gradient_accumulation_steps=3, use_ema=True)),
    "two optimizers": builder(TwoOptimizers),
    "gathering": builder(loss=contrastive(collectives.allgather)),
    "float16": builder(half("mixed_float16"), lambda: LossScale(adam(), 2.0**20)),
    "bfloat16": builder(half("mixed_bfloat16")),
    "eager": builder(run_eagerly=True, steps_per_execution=4),
}

KNOWN = {
    "batch norm": (
        builder(with_layer(layers.BatchNormalization)),
        "Batch norm is not synchronized in layer 'planted'.*synchronized=True",
    ),
    "micro-batches": (
        builder(
            with_layer(layers.BatchNormalization, synchronized=True), lambda: Accumulate(sgd(), 2)
        ),
        "Batch norm in layer 'planted' normalises each micro-batch",
    ),
    "dropout": (builder(with_layer(layers.Dropout, 0.5)), "Dropout or other noise in layer 'plant"),
    "tf.random": (
        builder(with_layer(layers.Lambda, lambda x: tf.nn.dropout(x, 0.5), output_shape=(8,))),
        "draws noise from `tf.random`",
    ),
    "coupled rows": (builder(loss=contrastive(tf.identity)), "the LayoutWarning below"),
    "compression": (
        builder(optimizer=lambda: Compress(sgd(), compression.Float16())),
        "Compress is an inexact method",
    ),
    "local": (builder(optimizer=lambda: LocalSGD(adam(), 4)), "LocalSGD is an inexact method"),
    "diverging": (builder(loss=lambda y, out: tf.math.log(-out[:, 0])), "inf or NaN"),
}


def cases(names, *usual):
    """Each of `names` on two or three workers in turn. All but the `usual` ones are extra."""
    rows = list(zip(itertools.cycle((2, 3)), names))
    return on_each(
        *(row for row in rows if row[1] in usual), *extra(*(r for r in rows if r[1] not in usual))
    )


class VerifyTest(oracle.TestCase):
    def verify(self, build, data=None, strategy=None, **options):
        data = batched(DATA, 12) if data is None else data
        keras.utils.set_random_seed(2)
        report = tfdist.verify(build, data, strategy=strategy or self.strategy, **options)
        self.assertSameOnAllWorkers(str(report))
        return report

    def assertCaught(self, report, fault):
        _, name, cause = PLANTED[fault]
        self.assertFalse(report)
        self.assertRegex(str(report), f"update 1.\nFirst difference: .*{name}")
        self.assertRegex(str(report), f"Likely cause: .*{cause}")

    @cases(HEALTHY, "stock")
    @workers.extra_test
    def test_a_healthy_model_passes(self, name):
        report = self.verify(HEALTHY[name])
        self.assertTrue(report, report)
        self.assertStartsWith(str(report), "The strategy agrees with one device over 3 updates.")

    def test_a_blunt_comparison_says_so(self):
        self.assertIn("up to 70% of an update could go unseen", str(Report(3, rounding=0.7)))
        self.assertNotIn("unseen", str(Report(3, rounding=0.01)))

    @cases(KNOWN, "batch norm")
    @workers.extra_test
    def test_the_cause_is_named(self, name):
        build, cause = KNOWN[name]
        report = self.verify(build)
        self.assertFalse(report)
        self.assertRegex(report.causes[0], cause)
        if name == "coupled rows":
            self.assertRegex(str(report), "LayoutWarning: .* the rows of a batch with each other")

    @on_each((3, "gradient", 1), *extra((2, "log", 1), (2, "statistic", 2), (3, "statistic", 1)))
    @workers.extra_test
    def test_a_planted_fault_is_caught(self, fault, steps):
        def build():
            model = PLANTED[fault][0]()
            if steps > 1:
                model.compile(Accumulate(adam(), steps), model.loss)
            return model

        self.assertCaught(self.verify(build), fault)

    @on_each((2, "statistic"), *extra((2, "gradient"), (3, "log"), (2, None), (3, None)))
    @workers.extra_test
    def test_on_stages(self, fault):
        strategy = tfdist.PipelineStrategy(self.size, micro_batches=2)
        if fault:
            self.assertCaught(self.verify(PLANTED[fault][0], strategy=strategy), fault)
        else:
            build = builder(with_layer(layers.Dense, 4), lambda: Accumulate(adam(), 2))
            self.assertTrue(report := self.verify(build, strategy=strategy), report)

    @cases(["arrays", "shards", "pydataset", "generator", "distributed"], "shards")
    @workers.extra_test
    def test_the_kinds_of_data(self, kind):
        class Pages(keras.utils.PyDataset):
            num_batches = 2

            def __getitem__(self, index):
                return table(5, index)

        def shard(context):  # the last worker has none
            return batched(table(5 * (self.size - 1 - context.input_pipeline_id), self.rank), 3)

        data = {
            "arrays": lambda: (*table(40), np.linspace(0, 1, 40)),
            "shards": lambda: self.strategy.distribute_datasets_from_function(shard),
            "pydataset": Pages,
            "generator": lambda: (table(4, seed) for seed in itertools.count()),
            "distributed": lambda: self.strategy.experimental_distribute_dataset(batched(DATA, 9)),
        }[kind]
        build = builder(optimizer=lambda: Accumulate(adam(), 2))
        self.assertTrue(report := self.verify(build, data()), report)

    @workers.extra_test
    @workers.on(2)
    def test_a_layout_warning_is_part_of_the_report(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error", LayoutWarning)
            report = self.verify(builder(), batched(table(8, self.rank), 4), steps=1)
        self.assertTrue(report)
        self.assertRegex(str(report), "LayoutWarning: .* only the chief's rows count")

    @workers.on(2)
    @workers.extra_test
    def test_bad_arguments_are_refused_on_every_worker(self):
        build, data, shared = builder(), batched(DATA, 4), oracle.reference()
        for message, arguments in {
            "`steps` must be": {"steps": 0},
            "`strategy` must be": {"strategy": tf.distribute.get_strategy()},
            "must be a function": {"build": shared},
            "compiled with an optimizer": {"build": network},
            "must make a new model": {"build": lambda: shared},
            "must be a dataset": {"data": "a path"},
            "Call `.batch": {"data": data.unbatch()},
            "gave no batch": {"data": data.take(0)},
        }.items():
            with self.assertRaisesRegex(UsageError, message):
                tfdist.verify(
                    **{"build": build, "data": data, "strategy": self.strategy} | arguments
                )
        with self.strategy.scope(), self.assertRaisesRegex(UsageError, "outside"):
            tfdist.verify(build, data, strategy=self.strategy)

    @workers.extra_test
    @workers.on(2)
    def test_a_failure_on_one_device_reaches_every_worker(self):
        def loss(labels, outputs):
            if not is_split():
                raise ArithmeticError("planted")
            return outputs[:, 0]

        with self.assertRaisesRegex(UsageError, "fails on one device.*ArithmeticError"):
            self.verify(builder(loss=loss))
