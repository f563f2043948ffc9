"""Models, losses and inputs that users bring, beyond the examples of the guarantees."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tfdist import graph
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate
from tfdist.optimizers.wrapper import Wrapper, increment


class WithoutCall(keras.Model):
    """Shaped like the GAN and the VAE of keras.io: a step, and an optimizer of its own."""

    def __init__(self, optimizer):
        super().__init__()
        self.body, self.own = network(), optimizer
        self.tracker = keras.metrics.Mean("own_loss")
        self.per_row = keras.losses.SparseCategoricalCrossentropy(reduction="none")

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.per_row(y, self.body(x)))
        self.own.apply(tape.gradient(loss, self.body.weights), self.body.weights)
        self.tracker.update_state(loss)
        return {"own_loss": self.tracker.result()}


class Peculiar(keras.Model):
    """Has a layer that only training uses, and a constant that is infinite."""

    def __init__(self):
        super().__init__()
        self.out, self.extra = layers.Dense(3), layers.Dense(3, kernel_initializer="ones")
        self.floor = self.add_weight((3,), keras.initializers.Constant(-np.inf), trainable=False)

    def call(self, x, training=False):
        logits = self.out(x) + (self.extra(x) if training else 0)
        return keras.ops.softmax(keras.ops.maximum(logits, self.floor))


class NormalisedInTraining(keras.Model):
    """Only training builds its moving statistics."""

    def __init__(self):
        super().__init__()
        self.out = layers.Dense(3, "softmax")
        self.norm = layers.BatchNormalization(momentum=0.5, synchronized=True)

    def call(self, x, training=False):
        return self.out(self.norm(x, training=True) if training else x)


class UnusualModelsTest(oracle.TestCase):
    @workers.on(2)
    @workers.extra_test
    def test_a_model_without_call_and_with_its_own_optimizer(self):
        model = self.distributed(lambda: WithoutCall(Accumulate(sgd(), 2)), sgd, None)
        ref, data = reference(lambda: WithoutCall(sgd()), sgd, None), table(11)
        history = fit("model.fit", model, batched(data, 4))
        self.assertSame(history, fit("model.fit", ref, batched(data, 8)))
        self.assertSame(model.get_weights(), ref.get_weights())

    @workers.on(2)
    @workers.extra_test
    def test_a_layer_for_training_only_and_an_infinite_constant(self):
        data, results = batched(table(9), 4), []
        for make in (self.distributed, reference):
            model = make(Peculiar)
            results.append((fit("model.fit", model, data), model.get_weights()))
        self.assertSame(*results)

    @oracle.through("tfdist.fit")
    @workers.extra_test
    def test_evaluation_before_training_has_built_everything(self, loop):
        data, results = batched(table(8), 4), []
        for is_scored_first in (False, True):
            model = self.distributed(NormalisedInTraining, lambda: Accumulate(sgd(), 2))
            if is_scored_first:
                model.evaluate(data, verbose=0)
            history = fit(loop, model, data, updates=1, validation_data=data)
            results.append((history, model.get_weights()))
        self.assertSame(*results)

    @workers.on(2)
    @workers.extra_test
    def test_a_layer_whose_call_is_a_tf_function_with_a_python_branch(self):
        class Branching(layers.Layer):
            @tf.function
            def call(self, x):
                if tf.reduce_sum(tf.ones([2])) > 1:
                    x = 2 * x
                return x

        data = batched(table(9), 8)
        model, ref = (make(lambda: network(Branching())) for make in (self.distributed, reference))
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)

    @workers.on(2)
    @workers.extra_test
    def test_any_wrapper_that_skips_an_update_leaves_no_trace_in_the_logs(self):
        class SkipSecond(Wrapper):
            def __init__(self, inner):
                super().__init__(inner)
                self.skipped_steps = self.add_counter("skipped_steps")

            def stage_guard(self, gradients, proceed):
                is_second = self.iterations.value + self.skipped_steps.value == 1
                graph.when(
                    is_second, lambda: increment(self.skipped_steps), lambda: proceed(gradients)
                )

        (x, y), kept = table(12), np.r_[0:4, 8:12]
        model, ref = self.distributed(network, lambda: SkipSecond(sgd())), reference()
        whole = batched((x[kept], y[kept]), 4)
        self.assertTrainsLike("model.fit", model, batched((x, y), 4), ref, whole, epochs=1)

    @workers.on(2)
    @workers.extra_test
    def test_functions_that_return_scalars(self):
        def loss(labels, outputs):
            return keras.losses.SparseCategoricalCrossentropy(ignore_class=0)(labels, outputs)

        def confidence(labels, outputs):
            return keras.ops.mean(keras.ops.max(outputs, axis=-1))

        data = batched(table(17), 8)
        model, ref = (
            make(network, sgd, loss, metrics=[confidence]) for make in (self.distributed, reference)
        )
        self.assertTrainsLike("model.fit", model, data, ref, data, validation_data=data)

    @workers.on(2)
    @workers.extra_test
    def test_a_loss_that_sums_by_itself(self):
        def loss(_, outputs):
            return tf.reduce_sum(outputs**2)

        model, ref = (make(network, sgd, loss) for make in (self.distributed, reference))
        self.assertSame(*(each.train_on_batch(*table(5)) for each in (model, ref)))
        self.assertSameState(model, ref)

    @workers.on(2)
    @workers.extra_test
    def test_tensors_with_different_first_dimensions_are_refused(self):
        x, y = table(8)
        with self.assertRaisesRegex(UsageError, "differ in their first dimension"):
            self.distributed(network, sgd, lambda _, outputs: outputs).train_on_batch(x, y[:7])

    @workers.on(2)
    @workers.extra_test
    def test_variables_that_the_scope_could_not_make_equal(self):
        stray, optimizer = keras.Variable(float(self.rank)), keras.optimizers.SGD(1.0)
        tf.function(self.strategy.run)(lambda: optimizer.apply([tf.ones([])], [stray]))
        self.assertEqual(float(stray), -2)
        with self.assertRaisesRegex(UsageError, "Create it beforehand"):
            tf.function(self.strategy.run, autograph=False)(
                lambda: tf.Variable(tf.random.normal([]))
            )

    @parameterized.parameters(None, 2)
    def test_state_saved_by_keras_own_loss_scale_and_accumulation(self, steps):
        def stock():
            adam = keras.optimizers.Adam(gradient_accumulation_steps=steps)
            return keras.optimizers.LossScaleOptimizer(adam, 64.0, dynamic_growth_steps=3)

        saved = reference(network, stock)
        fit("model.fit", saved, batched(table(8), 2))
        saved.save(self.folder / "model.keras")
        with tfdist.DataParallelStrategy().scope():
            optimizer = keras.models.load_model(self.folder / "model.keras").optimizer
        self.assertEqual(
            (float(optimizer.scale), int(optimizer.iterations)), (128, 4 // (steps or 1))
        )
        slots = [[v.numpy() for v in each.variables[-8:]] for each in (optimizer, saved.optimizer)]
        self.assertIdentical(*slots)

    def test_tf_train_checkpoint(self):
        with tfdist.DataParallelStrategy().scope():
            saved, model = (
                oracle.compiled(network, lambda: Accumulate(sgd(), 2)) for _ in range(2)
            )
        fit("model.fit", saved, batched(table(8), 2))
        path = tf.train.Checkpoint(model=saved).write(str(self.folder / "checkpoint"))
        model.optimizer.build(model.trainable_variables)
        tf.train.Checkpoint(model=model).read(path).expect_partial()
        self.assertSameState(model, saved)

    def test_tfdist_fit_tells_a_pydataset_of_each_pass(self):
        class Pages(keras.utils.PyDataset):
            passes = 0

            def __len__(self):
                return 2

            def __getitem__(self, index):
                return table(2)

            def on_epoch_end(self):
                self.passes += 1

        tfdist.fit(oracle.compiled(network, sgd), pages := Pages(), steps=7)
        self.assertEqual(pages.passes, 3)
