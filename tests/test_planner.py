"""`tfdist.plan`. Its memory and time are compared with measurements in `benchmarks/plan.py`."""

from unittest import mock

import keras
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.workers import extra
from tests.test_tensor import FROM_LOGITS
from tfdist.errors import UsageError

GIB = 2**30


def stack(width=64, count=4):
    ids = keras.Input((8,), dtype="int32")
    x = layers.Embedding(512, width)(ids)
    for _ in range(count):
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    model = keras.Model(ids, layers.Dense(512)(layers.LayerNormalization()(x)))
    model.compile("adam", **FROM_LOGITS)
    return model


def batch(rows=8):
    ids = tf.reshape(tf.range(rows * 8) % 512, (rows, 8))
    return ids, ids


class PlanTest(oracle.TestCase):
    def test_it_allocates_no_weight_and_lists_what_fits(self):
        with mock.patch.object(keras.initializers.GlorotUniform, "__call__") as initializer:
            layouts = tfdist.plan(lambda: stack(16384), batch(), workers=8, memory=24 * GIB)
        initializer.assert_not_called()
        state = 16 * (4 * 8 * 16384**2)
        for each in layouts:
            sizes = [each.arguments.get(axis, 1) for axis in ("fsdp", "stages", "tensor")]
            self.assertBetween(each.memory, state / (sizes[0] * sizes[1] * sizes[2]), 24 * GIB)
        self.assertEqual(
            [each.seconds for each in layouts], sorted(each.seconds for each in layouts)
        )
        self.assertEqual(layouts[0].arguments, {"tensor": 8})  # so few rows do not repay a gather
        self.assertRegex(
            str(layouts), r"Layout +Memory +Sent +Seconds\nMeshStrategy\(tensor=8\) +1\d.\d GiB"
        )

    def test_if_nothing_fits_it_says_what_would(self):
        layouts = tfdist.plan(lambda: stack(16384), batch(), workers=2, memory=24 * GIB)
        self.assertEmpty(layouts)
        self.assertRegex(str(layouts), r"needs the least, 6\d.\d GiB. On 8 workers, MeshStrategy")
        with self.assertRaisesRegex(IndexError, "No layout for 2 workers fits in 24.0 GiB"):
            layouts[0]

    def test_slow_links_keep_the_tensor_axis_within_a_host(self):
        options = {"workers": 8, "workers_per_host": 2, "network_bandwidth": 1e7, "flops": 1e14}
        layouts = tfdist.plan(lambda: stack(1024, 8), batch(256), **options)
        self.assertLessEqual(layouts[0].arguments.get("tensor", 1), 2)
        self.assertIn("stages", layouts[0].arguments)

    @workers.on(2, *extra(4))
    @workers.extra_test
    def test_the_bytes_are_those_that_a_step_sends(self):
        for each in tfdist.plan(stack, batch(), workers=self.size, min_shard_size=1000):
            if each.arguments.get("micro_batches", 0) > 4:
                continue
            with (strategy := tfdist.MeshStrategy(**each.arguments)).scope():
                model = stack()
            model.train_on_batch(*batch())
            before = strategy.bytes_sent
            model.train_on_batch(*batch())
            sent = max(self.everyones(strategy.bytes_sent - before))
            self.assertAllClose(each.bytes_sent, sent, rtol=0.05, msg=str(each.arguments))

    def test_a_model_may_be_built_by_calling_it(self):
        def build():
            model = keras.Sequential([layers.Embedding(512, 256), layers.Dense(512)])
            model(batch()[0])
            model.compile(tfdist.optimizers.Accumulate("adam", 2), **FROM_LOGITS)
            return model

        self.assertIn({"tensor": 2}, [x.arguments for x in tfdist.plan(build, batch(), workers=2)])

    def test_bad_arguments(self):
        for build, given, options, message in (
            (stack, batch(), {"workers": 0}, "`workers` must be"),
            (stack, batch(), {"workers": 2, "memory": 80}, r"in bytes. .*80 \* 2\*\*30"),
            (stack, batch(), {"workers": 2, "flops": 0}, "`flops` must be"),
            (stack, 32, {"workers": 2}, "`batch` is one global batch"),
            (stack, (tf.ones((8, 3, 3)),) * 2, {"workers": 2}, "cannot be traced"),
            (oracle.network, batch(), {"workers": 2}, "a compiled Keras model"),
        ):
            with self.assertRaisesRegex(UsageError, message):
                tfdist.plan(build, given, **options)
