"""With `jit_compile=True` the passes run in XLA, on any layout, and give one device's result."""

import contextlib
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests.gpu import placement
from tests.support import links, oracle, workers
from tests.support.oracle import batched, network, reference, sgd, table
from tfdist.errors import DivergenceError
from tfdist.kernels import segments
from tfdist.optimizers import Accumulate, LossScale, Shard


def deep():
    return network(*(layers.Dense(8, "tanh") for _ in range(3)))


def normalised():
    """It has a collective in each pass."""
    dense = (layers.Dense(8, "tanh", use_bias=False) for _ in range(2))
    return network(next(dense), layers.BatchNormalization(synchronized=True), next(dense))


#: The products in each segment of a training step of `normalised`, on several workers.
SEGMENTS = [2, 4, 5]


@contextlib.contextmanager
def products_by_segment():
    found = []
    with mock.patch.object(segments, "_call_segment", wraps=segments._call_segment) as call:
        yield found
    counts = (sum(op.type == "MatMul" for op in each.args[0]) for each in call.call_args_list)
    found += filter(None, counts)


class Doubled(keras.Layer):
    """XLA has no kernel for its ops."""

    def call(self, x):
        two = tf.numpy_function(lambda: np.float32(2), [], tf.float32)
        return x * tf.strings.to_number(tf.as_string(tf.reshape(two, [])))


def unusual():
    ids = keras.Input((5,))
    x = layers.Embedding(4, 6)(keras.ops.cast(keras.ops.abs(ids), "int32"))
    x = Doubled()(layers.Dense(6, "tanh")(layers.GRU(4)(x)))
    return keras.Model(ids, layers.Dense(3, "softmax")(x))


class SegmentsTest(oracle.TestCase):
    @workers.on(2)
    def test_the_passes_run_in_xla_between_the_collectives(self):
        with warnings.catch_warnings(action="error"):
            model = self.distributed(normalised, jit_compile=True, metrics=["accuracy"])
        ref, (x, y) = reference(normalised, metrics=["accuracy"]), table(11)
        with placement.recording(10) as ops:
            with products_by_segment() as products:
                self.assertTrainsLike("model.fit", model, data := batched((x, y), 6), ref, data)
            self.assertSame(model.evaluate(data, verbose=0), ref.evaluate(data, verbose=0))
            self.assertSame(model.predict(x, verbose=0), ref(x))
        self.assertEqual(products, SEGMENTS)
        self.assertEmpty([each.op for each in ops if "MatMul" in each.op or "Tanh" in each.op])
        self.assertTrue(model.jit_compile and model.get_compile_config()["jit_compile"])

    @workers.on(1)
    def test_on_a_cpu_auto_means_off(self):
        self.assertFalse(self.distributed().jit_compile)

    @workers.on_each(
        (2, {"fsdp": 2, "recompute": True}),
        *workers.extra((3, {"fsdp": 3}), (4, {"fsdp": 2, "stages": 2, "micro_batches": 2})),
    )
    @workers.extra_test
    def test_other_layouts(self, layout):
        data, ref = batched(table(11), 6), reference(deep)
        with tfdist.MeshStrategy(min_shard_size=0, **layout).scope():
            model = oracle.compiled(deep, sgd, jit_compile=True)
        with products_by_segment() as products:
            history = oracle.fit("model.fit", model, data)
        self.assertSame(history, oracle.fit("model.fit", ref, data))
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertNotEmpty(products)

    @workers.on(2, transports=("mpi", *workers.extra("tensorflow")))
    @workers.extra_test
    def test_a_step_is_also_cut_where_buckets_leave_and_weights_arrive(self):
        ref = reference(deep)
        with links.as_across_hosts(self.strategy.transport), products_by_segment() as products:
            model = self.distributed(deep, lambda: Shard(Accumulate(sgd(), 2)), jit_compile=True)
            oracle.fit("model.fit", model, batched(table(16), 4))
        oracle.fit("model.fit", ref, batched(table(16), 8))
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertGreater(len(products), 4)

    @workers.on(2)
    @workers.extra_test
    def test_what_xla_lacks_stays_outside(self):
        data = batched(table(8), 4)
        model = self.distributed(unusual)
        vars(model)["_jit_compile"] = True  # Keras may refuse it for a recurrent layer
        with products_by_segment() as products:
            self.assertTrainsLike("model.fit", model, data, reference(unusual), data, epochs=1)
        self.assertNotEmpty(products)

    def test_shapes_that_depend_on_the_data_are_not_compiled(self):
        x = tf.Variable([[1.0, -2], [-3, 4], [5, 6]])

        def compute():
            kept = tf.boolean_mask(tf.tanh(tf.tanh(x)), x[:, 0] > 0)
            return tf.sin(tf.sin(kept)), tf.cos(
                tf.cos(tf.ones([tf.reduce_max(tf.cast(x, tf.int32)), 2]))
            )

        traced = tf.function(compute).get_concrete_function()
        with mock.patch.object(segments, "_call_segment", wraps=segments._call_segment) as call:
            self.assertSame(tf.function(lambda: segments.call(traced))(), list(compute()))
        types = {op.type for each in call.call_args_list for op in each.args[0]}
        self.assertEqual(types & {"Tanh", "Sin", "Cos"}, {"Tanh"})

    @workers.on(1)
    def test_checks_are_kept(self):
        model = self.distributed(network, lambda: LossScale(sgd(), max_skips=1), jit_compile=True)
        with self.assertRaises(DivergenceError):
            model.train_on_batch(np.full((2, 5), np.nan), np.zeros(2))
