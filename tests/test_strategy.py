"""The strategy itself: custom loops, misuse, and the stock failures that it mends."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra
from tfdist import collectives, graph, internals
from tfdist.errors import UsageError, WorkerError
from tfdist.optimizers import Accumulate, LossScale

LOSS = "sparse_categorical_crossentropy"


class CustomLoopTest(oracle.TestCase):
    @workers.on_each(
        (2, "python"), (2, "iterator"), (3, "in_graph"), *extra((3, "python"), (3, "iterator"))
    )
    @workers.extra_test
    def test_the_loop_of_the_tf_distribute_guide(self, style):
        def build():
            return network(keras.layers.BatchNormalization(synchronized=True))

        strategy, data = self.strategy, batched(table(16), 8)
        ref = reference(build, lambda: sgd(global_clipnorm=0.1))
        expected = fit("model.fit", ref, data, epochs=2)["loss"]
        with strategy.scope():
            keras.utils.set_random_seed(1)
            model, optimizer = build(), sgd(global_clipnorm=0.1)
        parts, traces = strategy.experimental_distribute_dataset(data), []

        def step(x, y):
            traces.append(1)
            with tf.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
                loss = tf.nn.compute_average_loss(losses, global_batch_size=8)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        @tf.function
        def one(part):
            return strategy.reduce("SUM", strategy.run(step, args=part), axis=None)

        @tf.function
        def two(iterator):
            return sum(one(iterator.get_next()) for _ in range(2))

        @tf.function
        def epoch():
            total = 0.0
            for part in parts:
                total += one(part)
            return total

        styles = {"python": lambda: sum(map(one, parts)), "iterator": lambda: two(iter(parts))}
        losses = [styles.get(style, epoch)() / 2]
        traced = len(traces)
        losses.append(styles.get(style, epoch)() / 2)
        self.assertLen(traces, traced)
        self.assertSame(losses, expected)
        self.assertSame(model.get_weights(), ref.get_weights())

    @workers.on(3, transports=("mpi", "tensorflow"))
    def test_reduce_gather_and_the_replica_context(self):
        strategy = self.strategy
        self.assertIsInstance(strategy, tf.distribute.Strategy)
        (mine,) = strategy.experimental_distribute_dataset(tf.data.Dataset.range(4).batch(4))
        self.assertAllEqual(mine, [[0, 1], [2], [3]][self.rank])
        self.assertEqual(strategy.reduce(tf.distribute.ReduceOp.SUM, mine, axis=0), 6)
        self.assertEqual(strategy.reduce("MEAN", mine, axis=0), 1.5)
        self.assertAllEqual(strategy.gather(mine, axis=0), range(4))

        def inside():
            context = tf.distribute.get_replica_context()
            rank = tf.cast(context.replica_id_in_sync_group, tf.float32)
            return (
                context.all_reduce("MEAN", rank),
                context.all_gather([[rank]], 0),
                context.num_replicas_in_sync,
            )

        self.assertAllClose(strategy.run(inside), (1, [[[0, 1, 2]]], 3))
        self.assertEqual(strategy.experimental_local_results(mine), (mine,))

    @parameterized.parameters(False, True)
    def test_the_tuner_of_tf_data_is_off_unless_asked_for(self, asked):
        options = tf.data.Options()
        if asked:
            options.autotune.enabled = True
        data = tf.data.Dataset.range(4).batch(2).with_options(options)
        parts = tfdist.DataParallelStrategy().experimental_distribute_dataset(data)
        self.assertIs(parts.source.options().autotune.enabled, asked)

    @workers.on(2)
    def test_keras_own_loss_scale_skips_everywhere(self):
        with self.strategy.scope():
            weight = keras.Variable(0.0)
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 4.0)
        for gradient in ([4.0, np.inf][self.rank], 2.0):
            self.strategy.run(optimizer.apply, args=([tf.constant(gradient)], [weight]))
        self.assertEqual(float(weight), -2)

    @workers.on(3)
    @workers.extra_test
    def test_a_loss_that_gathers_its_rows(self):
        def contrastive(gather):
            def loss(labels, outputs):
                return keras.ops.mean(outputs @ tf.transpose(gather(outputs)), axis=-1) * labels

            return loss

        data = batched(table(14), 7)
        model = self.distributed(network, sgd, contrastive(collectives.allgather))
        self.assertTrainsLike(
            "model.fit", model, data, reference(network, sgd, contrastive(tf.identity)), data
        )


class StockFailuresTest(oracle.TestCase):
    """What crashes or goes wrong in stock Keras. The seventh, repeated ids, is rule A7."""

    def check(self, optimizer, data, whole, ref_optimizer=sgd, build=network, **options):
        model = self.distributed(build, optimizer, **options)
        ref = reference(build, ref_optimizer)
        self.assertSame(fit("model.fit", model, data), fit("model.fit", ref, whole))
        self.assertSameState(model, ref)

    @workers.on(3, transports=("tensorflow", *extra("mpi")))
    def test_fit_on_several_workers(self):
        self.check(sgd, *[batched(table(17), 8)] * 2)

    @workers.on(3, transports=("tensorflow",))
    @workers.extra_test
    def test_tfdist_fit_on_the_other_transport(self):
        data, model = table(17), self.distributed(network, lambda: LossScale(Accumulate(sgd(), 2)))
        self.assertTrainsLike(
            "tfdist.fit",
            model,
            batched(data, 4),
            reference(),
            batched(data, 8),
            validation_data=batched(data, 5),
        )

    @workers.on(2)
    def test_gradient_accumulation_steps(self):
        self.check(
            lambda: sgd(gradient_accumulation_steps=2), batched(table(16), 4), batched(table(16), 8)
        )

    @workers.on(2)
    def test_steps_per_execution(self):
        self.check(sgd, *[batched(table(20), 4)] * 2, steps_per_execution=2)

    @parameterized.parameters([True, *extra(False)])
    @workers.on(2)
    def test_overflow_on_the_second_replica(self, batch_norm):
        x, y = table(12)
        x[3] = np.inf
        self.check(
            lambda: keras.optimizers.LossScaleOptimizer(sgd()),
            batched((x, y), 4),
            batched((x[4:], y[4:]), 4),
            build=lambda: network(
                *[keras.layers.BatchNormalization(synchronized=True)] * batch_norm
            ),
        )

    @workers.on(2)
    def test_global_clipnorm(self):
        def clipped():
            return sgd(global_clipnorm=0.1)

        self.check(clipped, *[batched(table(16), 4)] * 2, clipped)


class AdoptionTest(oracle.TestCase):
    @workers.on(2)
    def test_no_class_stays_patched(self):
        owners = (
            *keras.Sequential.__mro__[:-1],
            *keras.optimizers.LossScaleOptimizer.__mro__[:-1],
            internals.REDUCE_LOSS[0],
        )

        def functions():
            found = [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
            return found, tf.nn.compute_average_loss

        before = functions()
        model = self.distributed()
        fit("model.fit", model, batched(table(4), 4))
        with self.assertRaises(ZeroDivisionError), self.strategy.scope(), self.strategy.scope():
            self.assertNotEqual(functions(), before)
            raise ZeroDivisionError
        self.assertEqual(functions(), before)
        self.assertIs(type(model), keras.Sequential)

    @workers.on(2)
    def test_a_model_built_outside_the_scope_is_adopted_by_compile(self):
        keras.utils.set_random_seed(1 + self.rank)
        model, optimizer, data = network(), Accumulate(sgd(), 1), batched(table(8), 4)
        with self.strategy.scope():
            model.compile(optimizer, LOSS)
        self.assertTrainsLike("model.fit", model, data, reference(), data)

    @workers.on(2)
    def test_a_model_that_never_saw_the_scope(self):
        model = oracle.compiled(network, lambda: LossScale(sgd()))
        with self.assertRaisesRegex(UsageError, "inside `with tfdist.DataParallelStrategy"):
            tfdist.fit(model, batched(table(8), 4), steps=1)
        with self.assertWarnsRegex(UserWarning, "training alone"):
            model.train_on_batch(*table(4))

    @workers.on(1, 2)
    @workers.extra_test
    def test_jit_compile(self):
        model = self.distributed(network, lambda: LossScale(Accumulate(sgd(), 2)), jit_compile=True)
        self.assertTrue(model.jit_compile)
        self.assertTrainsLike(
            "model.fit", model, batched(table(12), 4), reference(), batched(table(12), 8)
        )

    @parameterized.parameters("model.fit", "tfdist.fit")
    @workers.on(2)
    def test_run_eagerly(self, loop):
        model = self.distributed(network, lambda: LossScale(Accumulate(sgd(), 2)), run_eagerly=True)
        data = table(9)
        self.assertTrainsLike(
            loop,
            model,
            batched(data, 4),
            reference(),
            batched(data, 8),
            validation_data=batched(data, 4),
        )

    @workers.on(2)
    @workers.extra_test
    def test_an_update_that_xla_compiles_in_small_buckets(self):
        def build():
            return network(keras.layers.Dense(7000))

        with tfdist.DataParallelStrategy(bucket_bytes=100).scope():
            model = oracle.compiled(build, lambda: LossScale(sgd(clipnorm=1.0)))
        data = batched(table(12), 6)
        self.assertTrainsLike(
            "tfdist.fit", model, data, reference(build, lambda: sgd(clipnorm=1.0)), data
        )

    def test_tfdist_fit_without_any_strategy(self):
        data, model, ref = batched(table(10), 4), oracle.compiled(network, sgd), reference()
        history = fit("tfdist.fit", model, data, updates=3, validation_data=table(5))
        self.assertSame(history, fit("model.fit", ref, data, validation_data=table(5)))
        self.assertSameState(model, ref)


class MisuseTest(oracle.TestCase):
    @workers.on(2)
    def test_bad_arguments_are_refused_on_every_worker(self):
        model, data = self.distributed(), batched(table(8), 4)
        for message, call in {
            "`steps` must be": lambda: tfdist.fit(model, data, steps=0),
            "`eval_every` must be": lambda: tfdist.fit(model, data, steps=1, eval_every=-1),
            "same on all workers": lambda: tfdist.fit(model, data, steps=1 + self.rank),
            "must give batches": lambda: tfdist.fit(model, table(8), steps=1),
            "never ends": lambda: tfdist.fit(model, data, steps=1, validation_data=data.repeat()),
            "gave no batch": lambda: tfdist.fit(model, data.take(0), steps=1),
            "Call its `compile`": lambda: tfdist.fit(network(), data, steps=1),
            "Call `.batch": lambda: model.fit(data.unbatch(), shuffle=False),
            "same global batches": lambda: model.fit(data.take(1 + self.rank), shuffle=False),
            "`transport` must be": lambda: tfdist.DataParallelStrategy("gloo"),
            "`timeout` must be": lambda: tfdist.DataParallelStrategy(timeout=0),
            "Create the strategy first": lambda: tfdist.DataParallelStrategy("tensorflow"),
        }.items():
            with self.assertRaisesRegex(UsageError, message):
                call()

    @workers.on(2)
    def test_workers_that_differ_are_told_the_first_difference(self):
        with self.assertRaisesRegex(WorkerError, r"shape \(8, 4\), but rank 1 has .* \(8, 5\)"):
            self.distributed(lambda: network(keras.layers.Dense(4 + self.rank)))
        model = self.distributed(network, lambda: Accumulate(sgd(), 2 + self.rank))
        with self.assertRaisesRegex(WorkerError, r"steps=2\), but rank 1 has Accumulate\(steps=3"):
            model.fit(*table(8), verbose=0)

    @workers.on(2)
    def test_a_wait_ends_at_the_timeout(self):
        barrier = tf.function(collectives.barrier).get_concrete_function()
        if self.rank == 0:
            with (
                self.timeout(0.2),
                self.assertRaisesRegex(WorkerError, "^No answer to an all-reduce .* 0.2 s"),
                graph.plain_errors(),
            ):
                barrier()
        self.everyones("timed out")
        if self.rank == 1:  # completes the abandoned call, so that the workers can be used again
            barrier()
