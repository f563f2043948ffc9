"""`recompute=True` without a pipeline: the same result, from fewer kept activations."""

import collections
import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers
from tensorflow.python.eager import context

import tfdist
from tests.support import oracle, twins, workers
from tests.support.oracle import batched, sgd
from tests.support.twins import table
from tests.support.workers import extra
from tfdist import internals
from tfdist.errors import UsageError
from tfdist.kernels import segments
from tfdist.optimizers import Accumulate, LossScale, Shard
from tfdist.parallel.units import Units


class Block(keras.Layer):
    """It draws seeded noise, and adds a loss of an activation that never leaves it."""

    def __init__(self, rate=0.0):
        super().__init__()
        self.supports_masking = True
        self.up, self.down = layers.Dense(6, "tanh"), layers.Dense(4)
        self.drop = layers.Dropout(rate)

    def call(self, x):
        hidden = self.drop(self.up(x))
        self.add_loss(0.1 * tf.reduce_mean(tf.square(tf.cast(hidden, tf.float32))))
        return x + self.down(hidden)


class Subclassed(keras.Model):
    """Its layers are called in another order than they were made, and one of them twice."""

    def __init__(self):
        super().__init__()
        self.last, self.tied = layers.Dense(3, "sigmoid"), layers.Dense(4, "tanh")
        self.norms = [layers.BatchNormalization(synchronized=True) for _ in range(2)]
        self.first = layers.Dense(4, "tanh", activity_regularizer=keras.regularizers.L2(0.1))

    def call(self, x):
        x = self.first(x)
        for norm in self.norms:
            x = self.tied(tf.sin(norm(x)))
        return self.last(x)


class Penalized(keras.Model):
    """A step of its own, with the gradient of a gradient, and one tape that is used twice."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape(persistent=True) as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                outputs = self(x, training=True)
            loss = self.compute_loss(x, y, outputs)
            penalty = tf.reduce_mean(tf.square(inner.gradient(outputs, x)))
        pairs = zip(*(tape.gradient(each, self.weights) for each in (loss, penalty)), strict=True)
        self.optimizer.apply([a + b for a, b in pairs], self.weights)
        return self.compute_metrics(x, y, outputs)


def stack(depth=8):
    return oracle.network(*(layers.Dense(8, "tanh") for _ in range(depth - 1)))


def blocks():
    return twins.network(Block(), Block())


def penalized():
    return twins.network(layers.Dense(4, "tanh"), layers.Dense(4, "tanh"), kind=Penalized)


def adapted():
    model = twins.network(*(layers.Dense(4, "tanh") for _ in range(3)))
    model.layers[2].trainable = False
    model.layers[3].enable_lora(2)
    return model


def noisy():
    """Every kind of state, and noise of Keras's and of TensorFlow's."""
    noise = layers.Lambda(lambda x: tf.nn.dropout(x, 0.5, seed=1), lambda shape: shape)

    return twins.network(noise, layers.BatchNormalization(), Block(0.5), Block(0.5))


def masked():
    """Sparse gradients, and a mask that reaches the loss."""
    rest = [layers.Dense(width, "tanh") for width in (4, 4, 4, 1)]
    return keras.Sequential([keras.Input((3,)), layers.Embedding(9, 4, mask_zero=True), *rest])


def recurrent():
    middle = layers.Dense(4, "tanh"), layers.GRU(4, return_sequences=True), layers.Dense(4, "tanh")
    return keras.Sequential([keras.Input((3,)), layers.Embedding(9, 4), *middle, layers.Dense(1)])


def dice(y, outputs):
    return 1 - 2 * tf.reduce_sum(y * outputs) / tf.reduce_sum(y + outputs)


def recomputing(**options):
    return tfdist.DataParallelStrategy(recompute=True, timeout=120, **options)


class TestCase(twins.TestCase):
    @contextlib.contextmanager
    def copying(self):
        """Gives a list that has the graph of each op that was recomputed, afterwards."""
        graphs = []
        with mock.patch.object(internals, "copy_op", wraps=internals.copy_op) as copy:
            yield graphs
        ops = {op for call in copy.call_args_list for op in call.args[0].graph.get_operations()}
        graphs += [op.graph for op in ops if "recompute" in op.name and op.type != "NoOp"]


class SameResultTest(TestCase):
    def assertRecomputes(self, build, window=1, strategy=None, **options):
        with self.copying() as graphs:
            self.assertAsOnOneDevice(build, window, strategy=strategy or recomputing(), **options)
        self.assertNotEmpty(graphs)

    @workers.on_each((3, 2), *extra((1, 1), (2, 1)))
    @workers.extra_test
    def test_blocks_with_added_losses(self, window):
        self.assertRecomputes(blocks, window)

    @workers.on(2, *extra(1, 3))
    @workers.extra_test
    def test_a_subclassed_model_with_collectives_and_a_loss_of_the_whole_batch(self):
        self.assertRecomputes(Subclassed, loss=dice)

    @workers.on(2, *extra(1, 3))
    def test_a_step_of_its_own(self):
        self.assertRecomputes(penalized)

    @workers.extra_test
    @workers.on(1, 2, 3)
    def test_frozen_layers_and_lora(self):
        self.assertRecomputes(adapted)

    @workers.extra_test
    @workers.on(1, 2)
    def test_embeddings_masks_and_loops(self):
        ids = np.random.default_rng(0).integers(0, 9, (29, 3))
        for build in (masked, recurrent):
            self.assertRecomputes(build, data=(ids, ids[..., None] / 9))

    @workers.extra_test
    @workers.on(2, transports=("tensorflow",))
    def test_buckets_that_leave_during_the_backward_pass(self):
        self.assertRecomputes(Subclassed, strategy=recomputing(bucket_bytes=32))

    @workers.extra_test
    @workers.on(1, 2)
    def test_a_fixed_number_of_rows_that_the_model_asks_for(self):
        def build():
            fold = layers.Lambda(lambda x: tf.reshape(tf.sin(x), [x.shape[0], 4]), (4,))
            return twins.network(fold, Block(), Block())

        def batch(data, size):
            return batched(data, size).rebatch(size, drop_remainder=True)

        self.assertRecomputes(build, batch=batch)

    @workers.on_each(
        (2, "tfdist.fit", "mixed_float16", lambda: LossScale(Shard(Accumulate(sgd(), 2)), 128.0)),
        *extra((1, "model.fit", "float32", sgd), (3, "model.fit", "mixed_bfloat16", sgd)),
    )
    @workers.extra_test
    def test_noise_and_state_are_those_without_it(self, loop, policy, optimizer):
        def trained(strategy):
            with strategy.scope(), oracle.policy(policy):
                model = oracle.compiled(noisy, optimizer, "mse")
            history = oracle.fit(loop, model, batched(table(), 8), updates=2, epochs=2)
            return history, [np.asarray(v.numpy(), "float64") for v in model.variables]

        with self.copying() as graphs:
            self.assertSame(trained(recomputing()), trained(self.strategy))
        self.assertNotEmpty(graphs)


class StructureTest(TestCase):
    def compiled(self, **options):
        with recomputing().scope():
            return oracle.compiled(stack, sgd, **options)

    def test_the_optimized_graph_recomputes_one_unit_at_a_time(self):
        """Three units of three layers. The last layer of each, and the last unit, are kept."""
        model, seen = self.compiled(), []
        with context.collect_graphs() as graphs:
            model.train_on_batch(*oracle.table(7))
        step = [g for g in graphs if any(n.op == "TanhGrad" for n in g.node)][-1]
        nodes = {node.name: node for node in step.node}

        def behind(name):
            """The ops that must have run before this one."""
            found, waiting = set(), [name]
            while waiting:
                names = {x.lstrip("^").partition(":")[0] for x in nodes[waiting.pop()].input}
                waiting += names - found
                found |= names
            return collections.Counter(nodes[each].op for each in found)

        for name, node in nodes.items():
            if "recompute" in name and "MatMul" in node.op:
                before = behind(name)
                seen.append((before["TanhGrad"], before["BiasAddGrad"]))
        self.assertCountEqual(seen, [(3, 4), (3, 4), (6, 7), (6, 7)])
        again = {name for name in nodes if "recompute" in name}
        readers = [n for n in nodes.values() if n.op == "TanhGrad" and n.input[0] in again]
        self.assertLen(readers, 4)

    def test_under_xla_each_unit_is_a_segment_that_waits_for_the_one_before(self):
        model, ref = self.compiled(jit_compile=True), oracle.reference(stack)
        with mock.patch.object(segments, "_call_segment", wraps=segments._call_segment) as call:
            model.train_on_batch(*oracle.table(7))
        ref.train_on_batch(*oracle.table(7))
        self.assertSameState(model, ref)
        products = [
            [op.name for op in c.args[0] if op.type == "MatMul"] for c in call.call_args_list
        ]
        self.assertEqual([sum("recompute" in name for name in own) for own in products], [0, 2, 2])

    def test_evaluation_and_prediction_recompute_nothing(self):
        model, (x, y) = self.compiled(), oracle.table(7)
        with self.copying() as graphs:
            model.evaluate(x, y, verbose=0)
            model.predict(x, verbose=0)
        self.assertEmpty(graphs)

    def test_an_eager_step_is_refused(self):
        with self.assertRaisesRegex(UsageError, "Remove `run_eagerly=True`"):
            self.compiled(run_eagerly=True).train_on_batch(*oracle.table(7))

    @parameterized.parameters(
        ("d" * 9, [0, 3, 6]),
        ("dddBBd", [0, 2, 3, 4, 5]),
        ("dBdd", [0, 2]),
    )
    def test_units_are_repeated_blocks_or_runs(self, kinds, starts):
        members = [Block() if kind == "B" else layers.Identity() for kind in kinds]
        self.assertEqual(Units(keras.Sequential(members)).starts(members), starts)

    def test_a_deep_tower_is_no_block(self):
        towers = [keras.Sequential([layers.Identity() for _ in range(40)]) for _ in range(2)]
        self.assertFalse(Units(keras.Sequential(towers)).is_block(towers[0]))
