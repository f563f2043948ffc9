"""Rules G2, G3 and G11, and what G9 and G10 say of collectives and optimizers."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import optimizers

import tfdist
from tests.support import oracle, twins, workers
from tests.support.twins import network, on_layouts, table
from tfdist import collectives
from tfdist.optimizers import Accumulate, Shard

ONE_MICRO_BATCH = "sees that of one micro-batch"


def gradients_of(model, data, sources=None):
    with tf.GradientTape() as tape:
        tape.watch(data[0])
        loss = model.compute_loss(*data[:2], model(data[0], training=True))
    model.metrics[0].update_state(loss, sample_weight=tf.shape(data[0])[0])
    return tape.gradient(loss, model.trainable_variables if sources is None else sources)


def with_step(step):
    class Custom(keras.Model):
        def train_step(self, data):
            return {**(step(self, data) or {}), "loss": self.metrics[0].result()}

    return functools.partial(network, kind=Custom)


def clips(model, data):
    clipped, norm = tf.clip_by_global_norm(gradients_of(model, data), 0.05)
    model.optimizer.apply(clipped, model.trainable_variables)
    return {"norm": norm}


def perturbs(model, data):
    """Sharpness-aware minimisation."""
    gradients, weights = gradients_of(model, data), model.trainable_variables
    steps = [0.1 * each / tf.linalg.global_norm(gradients) for each in gradients]
    for weight, step in zip(weights, steps, strict=True):
        weight.assign_add(step)
    gradients = gradients_of(model, data)
    for weight, step in zip(weights, steps, strict=True):
        weight.assign_sub(step)
    model.optimizer.apply(gradients, weights)


def assigns(model, data):
    for weight, gradient in zip(model.trainable_variables, gradients_of(model, data), strict=True):
        weight.assign_sub(0.3 * gradient)


def attacks(model, data):
    """The gradient by the inputs has the whole batch's size in it."""
    x = data[0] + 10 * gradients_of(model, data, data[0])
    model.optimizer.apply(gradients_of(model, (x, data[1])), model.trainable_variables)


def penalises_slopes(model, data):
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(data[0])
            outputs = model(data[0])
        slopes = tf.norm(inner.gradient(outputs, data[0]), axis=1)
        loss = model.compute_loss(*data, outputs) + tf.reduce_mean((slopes - 1) ** 2)
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


def updates_in_a_branch(model, data):
    def update():
        model.optimizer.apply(gradients_of(model, data), model.trainable_variables)

    tf.cond(tf.reduce_sum(model.trainable_variables[0]) < 99, update, lambda: None)


class Normalising(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([0.1 * each / tf.norm(each) for each in grads], trainable_variables)


class Experts(keras.Model):
    """Runs only the experts that have rows, so that the others get no gradient."""

    def __init__(self):
        super().__init__()
        self.experts = [keras.layers.Dense(3) for _ in range(2)]
        for expert in self.experts:
            expert.build((None, 5))
        self.built = True

    def call(self, x):
        outputs = tf.zeros_like(x[:, :3])
        for expert, chosen in zip(self.experts, (x[:, :1] > 0, x[:, :1] <= 0), strict=True):
            if not tf.executing_eagerly() or tf.reduce_any(chosen):
                outputs += tf.where(chosen, expert(x), 0.0)
        return outputs


def several(**options):
    first = optimizers.Adam(0.02, epsilon=1e-3, global_clipnorm=0.02, **options)
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(oracle.sgd(**options), {".*first.*": first})
    )


needs_multi_optimizer = workers.parameterized.absltest.skipUnless(
    hasattr(optimizers, "MultiOptimizer"), "This Keras has no MultiOptimizer."
)


class GradientsTest(twins.TestCase):
    @workers.on_each(
        (3, 1, perturbs),
        (2, 2, clips),
        *workers.extra((2, 1, clips), (2, 1, assigns)),
        *workers.extra(
            (3, 1, clips), (3, 2, perturbs), (3, 1, assigns), (2, 1, updates_in_a_branch)
        ),
    )
    @workers.extra_test
    def test_g2_a_step_sees_the_whole_gradient(self, window, step):
        told = ONE_MICRO_BATCH if window > 1 else None
        self.assertAsOnOneDevice(with_step(step), window, told=told)

    @workers.extra_test
    @workers.on(2)
    def test_g4_a_logged_loss_in_a_branch_is_told_unless_it_is_a_mean(self):
        self.assertAsOnOneDevice(with_step(updates_in_a_branch), loss="dice", told="`cond`")

    @on_layouts(attacks, penalises_slopes, quick=1)
    def test_g2_gradients_by_the_rows(self, window, step):
        self.assertAsOnOneDevice(with_step(step), window, data=table(24 if window > 1 else 25))

    @workers.on(2)
    def test_g2_a_loss_after_an_update_that_accumulation_delays_is_told(self):
        def twice(model, data):
            for _ in range(2):
                model.optimizer.apply(gradients_of(model, data), model.trainable_variables)

        self.assertAsOnOneDevice(with_step(twice), 2, told="has just updated", epochs=1)

    @workers.on(2)
    def test_g2_a_gradient_by_random_points_is_the_workers_own(self):
        def slopes(model, data):
            points = tf.random.uniform([8], seed=self.rank)
            with tf.GradientTape() as tape:
                tape.watch(points)
                heights = tf.sin(points)
            return {"gap": tf.norm(tape.gradient(heights, points) - tf.cos(points))}

        history, *_ = self.trained(with_step(slopes), 1, epochs=1, loss=None)
        self.assertSame(history["gap"], [0])

    @on_layouts(quick=1)
    def test_g2_an_optimizer_that_overrides_apply(self, window):
        self.assertAsOnOneDevice(network, window, optimizer=lambda: Normalising(0.1))

    @workers.replicated_only("weights travel too")
    @workers.on(2)
    @workers.extra_test
    def test_g2_gradients_travel_once(self):
        sent = []
        for build in (network, with_step(clips)):
            model = self.distributed(build, oracle.sgd, "mse")
            model.train_on_batch(*table(4))
            before = self.strategy.bytes_sent
            model.train_on_batch(*table(4))
            sent.append(self.strategy.bytes_sent - before)
        self.assertEqual(sent[0], 4 * model.count_params() + 8)
        self.assertBetween(sent[1], sent[0], sent[0] + 8)

    @workers.on(2, *workers.extra(3))
    def test_g3_gradients_meet_by_their_variable(self):
        with self.strategy.scope():
            weights, optimizer = [keras.Variable(0.0) for _ in range(2)], optimizers.SGD(1.0)
        mine = [[1.0, None], [None, 10.0], [None, None]][self.rank]
        self.strategy.run(lambda: optimizer.apply(mine, weights))
        self.assertEqual([float(weight) for weight in weights], [-1, -10])

    @workers.replicated_only("eager reads in different orders are refused (H5)")
    @on_layouts()
    def test_g3_experts_that_the_rows_choose(self, window):
        x, y = table(24)
        x[:, 0] = np.tile([-1, -1, -1, 1, 1, 1], 4) if window > 1 else np.repeat([-1, 1] * 2, 6)
        self.assertAsOnOneDevice(Experts, window, data=(x, y), run_eagerly=True)

    @workers.on(3, *workers.extra(2))
    @workers.extra_test
    def test_g9_a_mean_over_the_workers_counts_their_rows(self):
        class Centres(twins.Through):
            def call(self, x):
                mean = tf.reduce_mean(x, 0)
                is_ours = tf.distribute.has_strategy()
                return x - 0.5 * (collectives.allreduce(mean, "mean") if is_ours else mean)

        self.assertAsOnOneDevice(lambda: network(Centres()), data=table(25))
        self.assertAsOnOneDevice(
            lambda: network(Centres()), 2, told="sees one micro-batch", epochs=1
        )

    @needs_multi_optimizer
    @workers.on_each(
        (2, "accumulation"),
        *workers.extra((3, "Shard"), (2, "pipeline"), (3, "accumulation"), (2, "Shard")),
    )
    def test_g10_multi_optimizer(self, where):
        options = {
            "accumulation": {"optimizer": lambda: several(gradient_accumulation_steps=2)},
            "Shard": {"optimizer": lambda: Shard(several())},
            "pipeline": {
                "optimizer": several,
                "strategy": where == "pipeline" and tfdist.PipelineStrategy(2, 3),
            },
        }[where]
        halves = (
            {"batch": lambda data, size: oracle.batched(data, 6)} if where == "accumulation" else {}
        )
        ours = self.trained(network, 1, **options, **halves)
        self.assertSame(ours, self.trained(network, None, optimizer=several))

    @on_layouts(quick=1)
    def test_g10_numpy_under_run_eagerly(self, window):
        class Gated(keras.Model):
            def __init__(self):
                super().__init__()
                self.out = keras.layers.Dense(3, "sigmoid")

            def call(self, x):
                return self.out(x * (x.numpy() > -1))

        def loss(y, p):
            return tf.reduce_mean((1 + y.numpy()) * (y - p) ** 2, 1)

        def metrics():
            def hits(y, p):
                return (y.numpy() == p.numpy().round()).astype("float32")

            return [hits, keras.metrics.F1Score("macro", 0.5, name="f1")]

        self.assertAsOnOneDevice(Gated, window, loss=loss, metrics=metrics, run_eagerly=True)

    @workers.on(2, *workers.extra(3))
    def test_g11_frozen_means_frozen(self):
        model = self.distributed(network, lambda: Accumulate(oracle.sgd(), 2), "mse")
        data, layer = oracle.batched(table(), 6), model.get_layer("first")
        oracle.fit("model.fit", model, data)
        layer.trainable = False
        model.compile(model.optimizer, "mse")
        frozen, others = layer.get_weights(), model.get_layer("last").get_weights()
        oracle.fit("model.fit", model, data)
        self.assertIdentical(layer.get_weights(), frozen)
        self.assertNotAllClose(model.get_layer("last").get_weights(), others)
