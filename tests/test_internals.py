"""One test for each private name of Keras and TensorFlow, to show which one an upgrade broke."""

import inspect
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras.src.trainers import epoch_iterator

from tests.support import oracle, workers
from tests.support.oracle import batched, network, sgd, table
from tfdist import internals
from tfdist.errors import UsageError
from tfdist.internals import tracing


class InternalsTest(workers.TestCase):
    @parameterized.parameters(
        (keras.Model, internals.FINAL_LOGS, "self logs"),
        (keras.Model, internals.ADDED_LOSS, "self loss"),
        (keras.Model, internals.BUILD_FROM_INPUT, "self iterator data_batch"),
        (keras.callbacks.ModelCheckpoint, internals.SAVE_MODEL, "self epoch batch logs"),
        (keras.callbacks.BackupAndRestore, internals.SAVE_MODEL, "self"),
        (*internals.REDUCE_LOSS, "values sample_weight mask reduction dtype"),
        (keras.Variable, internals.INITIALIZE, "self initializer"),
        (epoch_iterator.EpochIterator, internals.BLOCKS, "self"),
        (internals.Trainer, "__init__", "self"),
        (internals.BaseOptimizer, "apply", "self grads trainable_variables"),
        (internals.TFDatasetAdapter, "get_tf_dataset", "self"),
    )
    def test_signature(self, owner, name, parameters):
        self.assertEqual(
            list(inspect.signature(getattr(owner, name)).parameters), parameters.split()
        )

    def test_base_classes(self):
        self.assertIs(keras.Model.compile, internals.BaseTrainer.compile)
        self.assertTrue(issubclass(keras.Model, internals.Trainer))
        self.assertIs(keras.optimizers.Adam.apply, internals.BaseOptimizer.apply)
        self.assertTrue(issubclass(tf.SparseTensor, internals.CompositeTensor))

    def test_every_loss_goes_through_reduce_loss(self):
        with mock.patch.object(*internals.REDUCE_LOSS, return_value=7):
            self.assertEqual(keras.losses.Huber()([1.0], [2.0]), 7)

    def test_seed_state_and_own_state(self):
        model = network(keras.layers.Dropout(0.5), keras.layers.BatchNormalization())
        names = [v.name for layer in internals.layers(model) for v in internals.own_state(layer)]
        self.assertCountEqual(names, ["moving_mean", "moving_variance", internals.SEED_STATE])

    def test_initial_epoch(self):
        model = oracle.reference()
        setattr(model, internals.INITIAL_EPOCH, 2)
        self.assertEqual(model.fit(*table(2), epochs=3, verbose=0).epoch, [2])

    def test_stand_ins(self):
        weight, stand_in = network().weights[0], keras.Variable(np.ones(2, "float32"))
        internals.name_after(stand_in, weight)
        self.assertEqual((stand_in.name, stand_in.path), (weight.name, weight.path))
        (optimizer := sgd(weight_decay=1.0)).exclude_from_weight_decay([weight])
        internals.share_decay(optimizer, [(stand_in, weight)])
        optimizer.apply([tf.zeros(2)], [stand_in])
        self.assertAllEqual(stand_in.numpy(), [1, 1])
        internals.replace_value(stand_in, tf.zeros([0]))
        self.assertEmpty(stand_in.numpy())

    def test_global_seed_state_and_added_losses(self):
        keras.random.normal([1])
        before = internals.global_seed_state().numpy()
        keras.random.normal([1])
        self.assertNotAllEqual(internals.global_seed_state().numpy(), before)
        for kind in ("kernel", "activity"):
            (model := network(keras.layers.Dense(2, **{f"{kind}_regularizer": "l2"})))(table(2)[0])
            self.assertEqual(internals.has_added_losses(model), kind == "activity")

    def test_a_value_without_a_copy_outlasts_any_change(self):
        v = keras.Variable(np.ones(64, "float32"))
        changes = (
            lambda: v.value.assign_add(tf.ones(64)),
            tf.function(lambda: v.value.assign_add(tf.ones(64)), jit_compile=True),
            lambda: tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=1.0, delta=v.value),
            lambda: v.value.scatter_add(tf.IndexedSlices([1.0], [0])),
        )
        for change in changes:
            shared, again = (internals.as_array(v.value.read_value()) for _ in range(2))
            self.assertTrue(np.shares_memory(shared, again))
            before = shared.copy()
            change()
            self.assertAllEqual(shared, before)
            self.assertNotAllEqual(v.numpy(), before)

    def test_order_of_ops(self):
        with tf.Graph().as_default():
            first, second = tf.random.normal([]).op, tf.constant(1).op
            internals.run_after(second, first)
            self.assertEqual(second.control_inputs, [first])
            self.assertTrue(internals.is_stateful(tf.timestamp().op))
            self.assertFalse(internals.is_stateful(second))

    def test_profiled_events(self):
        before = time.time_ns()
        with tf.profiler.experimental.Profile(str(self.folder)):  # noqa: SIM117
            with tf.profiler.experimental.Trace("ours"):
                time.sleep(0.001)
        events = internals.profiled_events(next(self.folder.rglob("*.xplane.pb")).read_bytes())
        ((start, end),) = [(start, end) for name, _, start, end in events if name == "ours"]
        self.assertTrue(before < start < end - 10**6 < time.time_ns())

    def test_set_strategy(self):
        internals.set_strategy(model := network(), "ours")
        self.assertEqual(model.distribute_strategy, "ours")

    def test_build_and_the_metrics_that_it_makes(self):
        model = oracle.compiled(network, sgd, metrics=["accuracy"])
        internals.build(model, batched(table(2), 2).element_spec)
        self.assertTrue(internals.compiled_loss(model).built)
        loss, given = model.metrics
        self.assertEqual(internals.loss_trackers(model), [loss])
        self.assertEqual([internals.is_compile_metrics(m) for m in model.metrics], [False, True])
        self.assertEqual([metric.name for metric in internals.submetrics(given)], ["accuracy"])
        self.assertEmpty(internals.submetrics(loss))

    def test_datasets(self):
        data = internals.with_class_weight(internals.as_dataset(np.ones(2), np.arange(2)), {1: 5})
        self.assertAllEqual(next(iter(data))[2], [1, 5])

    def test_input_spec(self):
        model, data = oracle.reference(), batched(table(2), 2)
        with mock.patch.object(model, internals.BUILD_FROM_INPUT) as build:
            model.evaluate(data, verbose=0)
        self.assertEqual(
            internals.input_spec(build.call_args.kwargs["iterator"]), data.element_spec
        )

    def test_restart(self):
        next(iterator := iter(data := tf.data.Dataset.range(3)))
        internals.restart(iterator, data)
        self.assertEqual(next(iterator), 0)

    def test_an_optimizers_variables_and_rate(self):
        optimizer, variables = sgd(use_ema=True), network().weights
        internals.register_variables(optimizer, variables)
        self.assertLen(optimizer.variables, 2)
        self.assertIs(internals.known_variables(optimizer)[2], variables[2])
        self.assertEqual(internals.variable_index(optimizer, variables[3]), 3)
        self.assertIs(internals.rate_source(optimizer), optimizer.learning_rate)

    def test_move_optimizer_and_without_all_reduce(self):
        strategy = oracle.mirrored()
        with strategy.scope():
            weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        self.assertIs(optimizer._distribution_strategy, strategy)
        with internals.without_all_reduce(optimizer):
            strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
        self.assertEqual(float(weight.numpy()), -1)

    def test_with_autograph(self):
        def sign(x):
            if x > 0:
                return 1
            return -1

        self.assertEqual(
            tf.function(internals.with_autograph(sign), autograph=False)(tf.ones([])), 1
        )

    def test_unseen_variable(self):
        with tf.variable_creator_scope(lambda *args, **kwargs: self.fail("seen")):
            self.assertEqual(internals.unseen_variable(3, tf.int64).numpy(), 3)

    def test_graph_of(self):
        graph = internals.graph_of(model := network())
        self.assertIs(internals.graph_of(graph), graph)
        self.assertIsNone(internals.graph_of(model.layers[0]))

    def test_clear_losses(self):
        model = network(keras.layers.ActivityRegularization(l2=1.0))
        model(tf.ones([1, 5]))
        self.assertLen(model.losses, 1)
        internals.clear_losses(model)
        self.assertEmpty(model.losses)

    def test_training_loss(self):
        model, ones = oracle.compiled(network, sgd, "mse"), tf.ones([1, 3])
        self.assertEqual(internals.training_loss(model, None, ones, 3 * ones, None), 4)

    def test_ops_since_and_copy_op(self):
        with internals.FuncGraph("source").as_default() as source:
            tf.function(lambda x: 2 * x)(tf.compat.v1.placeholder(tf.float32, [1]))
        (call,) = internals.ops_since(source, 1)
        self.assertEmpty(internals.ops_since(source, 2))
        self.assertEqual(
            tf.function(lambda x: internals.copy_op(call, [x]).outputs[0])(tf.ones([1])), 2
        )

    def test_a_copy_keeps_the_marks_of_an_op(self):
        with tf.Graph().as_default():
            op = tf.identity(1.0).op
            tracing.mark(op, "some", [1, 2])
            copy = internals.copy_op(op, op.inputs)
        self.assertEqual([tracing.marked(copy, name) for name in ("some", "other")], [[1, 2], None])

    def test_a_pending_variable_waits_for_its_first_use(self):
        variable, initializer = keras.Variable([0.0]), mock.Mock(return_value=tf.ones([1]))
        internals.defer(variable, initializer)
        with keras.SymbolicScope():
            tf.function(lambda: variable + 1).get_concrete_function()
        keras.optimizers.SGD().build([variable])
        initializer.assert_not_called()
        self.assertEqual(variable.numpy(), [1])
        self.assertIs(type(variable.value), type(tf.Variable(0)))

    def test_an_absent_variable(self):
        variable, optimizer = keras.Variable([1.0]), sgd(use_ema=True)
        optimizer.build([variable])
        for each in (variable, optimizer.variables[2]):
            internals.Absent.empty(each.value, "the moon")
        variable.assign([2.0])
        with self.assertRaisesRegex(UsageError, "on the moon"):
            variable.numpy()
        with internals.reading_from(variable.value, lambda: tf.constant([3.0])):
            self.assertEqual(variable.numpy(), [3])
        with internals.tracing_only():
            tf.function(lambda: variable + 1).get_concrete_function()
        with internals.without_absent_averages(optimizer):
            optimizer._update_model_variables_moving_average([variable])

    def test_plain_call(self):
        def call(x):
            return internals.plain_call(lambda x: [x + 1, x > 0], [x], [x.dtype, tf.bool], "mine")

        for each in (call, tf.function(call)):
            self.assertAllEqual(each(tf.range(2)), [[1, 2], [False, True]])

    def test_next_inline(self):
        source = iter(tf.data.Dataset.range(2).map(lambda n: {"n": n}))
        read = tf.function(lambda: internals.next_inline(source))
        self.assertEqual([read(), read()], [{"n": 0}, {"n": 1}])

    def test_may_call_python(self):
        def deep(n):
            return tf.cond(n > 0, lambda: tf.numpy_function(abs, [n], n.dtype), lambda: n)

        plain = tf.data.Dataset.range(2)
        calling = plain.map(deep)
        self.assertFalse(internals.may_call_python(plain.map(tf.abs)))
        for dataset in (
            tf.data.Dataset.zip(plain, calling),
            plain.flat_map(lambda _: plain.map(deep)),
            plain.flat_map(lambda _: calling),
            tf.data.Dataset.from_tensor_slices([plain, calling]).interleave(lambda each: each, 2),
        ):
            self.assertTrue(internals.may_call_python(dataset))

    def test_out_of_line(self):
        graph = (
            tf.function(internals.out_of_line(tf.negative)).get_concrete_function(tf.ones([])).graph
        )
        (function,) = graph.as_graph_def().library.function
        self.assertTrue(function.attr["_noinline"].b)

    @workers.on(3, transports=("tensorflow",))
    def test_the_cluster_and_its_store(self):
        self.assertTrue(internals.has_started())
        self.assertIn(f"/task:{self.rank}/", self.strategy.device)
        internals.put_value(f"to {(self.rank + 1) % 3}", str(self.rank))
        self.assertEqual(internals.take_value(f"to {self.rank}", 30_000), str((self.rank - 1) % 3))
