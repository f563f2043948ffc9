"""Rules C1-C5, and the rule by which the scale moves."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table, through_both_loops
from tests.support.workers import extra
from tfdist.errors import DivergenceError
from tfdist.optimizers import Accumulate, LossScale


def spoilt(data, rows, value=np.inf):
    x, y = data
    x = x.copy()
    x[rows] *= value
    return x, y


def without(data, rows):
    return tuple(np.delete(column, rows, axis=0) for column in data)


def scale_outside():
    return LossScale(Accumulate(sgd(), 4), 1024)


def accumulation_outside():
    return Accumulate(LossScale(sgd(), 1024), 4)


class LossScalingTest(oracle.TestCase):
    @through_both_loops
    def test_c1_all_replicas_skip_or_none(self, loop):
        model = self.distributed(network, lambda: LossScale(keras.optimizers.Adam(), 1024))
        seen = []

        def note(batch, logs):
            seen.append((oracle.state(model), float(model.optimizer.scale)))

        # The second batch overflows on the last worker alone, the third on the first alone.
        data = batched(spoilt(table(24), [11, 12]), 6)
        options = {"steps_per_call": 1} if loop == "tfdist.fit" else {}
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        fit(loop, model, data, updates=4, callbacks=[watch], **options)
        states, scales = zip(*seen, strict=True)
        self.assertEqual(scales, (1024, 512, 256, 256))
        self.assertIdentical(states[1], states[0])
        self.assertIdentical(states[2], states[0])
        self.assertNotAllClose(states[3], states[0])
        self.assertEqual(int(model.optimizer.skipped_steps), 2)

    @oracle.through("model.fit")
    def test_c2_a_skipped_update_leaves_no_trace(self, loop):
        def run(data, updates):
            with oracle.policy("mixed_float16"):
                model = self.distributed(
                    lambda: network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)),
                    lambda: LossScale(Accumulate(sgd(), 2), 64, dynamic=False),
                    metrics=["accuracy"],
                )
            return fit(loop, model, batched(data, 9), updates=updates), oracle.state(model)

        history, state = run(spoilt(table(54), slice(27, 36), 1e5), 3)
        self.assertIdentical((history, state), run(without(table(54), range(18, 36)), 2))
        self.assertTrue(all(np.isfinite(value).all() for value in (*state, *history.values())))

    @through_both_loops
    def test_c3_schedules_count_applied_updates(self, loop):
        rate = keras.optimizers.schedules.PolynomialDecay(0.1, 10)
        model = self.distributed(network, lambda: LossScale(keras.optimizers.SGD(rate)))
        fit(loop, model, batched(spoilt(table(30), [0, 13, 29]), 3), updates=10)
        self.assertEqual(int(model.optimizer.iterations), 7)
        self.assertEqual(model.optimizer.learning_rate, rate(7))
        ref = reference(network, lambda: keras.optimizers.SGD(rate))
        fit("model.fit", ref, batched(without(table(30), [0, 1, 2, 12, 13, 14, 27, 28, 29]), 3))
        self.assertSameState(model, ref)

    @workers.on_each(
        (2, "tfdist.fit", accumulation_outside),
        *extra(
            (3, "model.fit", scale_outside),
            (2, "tfdist.fit", scale_outside),
            (2, "model.fit", scale_outside),
            (2, "model.fit", accumulation_outside),
            (3, "model.fit", accumulation_outside),
        ),
    )
    def test_c4_scaled_exactly_once(self, loop, optimizer):
        ref = reference()
        fit("model.fit", ref, batched(without(table(24), range(12)), 12))
        with oracle.policy("mixed_float16"):
            model = self.distributed(network, optimizer)
        fit(loop, model, batched(spoilt(table(24), 4), 3), updates=2)
        self.assertEqual((float(model.optimizer.scale), int(model.optimizer.iterations)), (512, 1))
        self.assertAllClose(oracle.state(model), oracle.state(ref), atol=2e-4)  # float16's error

    @parameterized.parameters(lambda: sgd(), lambda: Accumulate(sgd(), 1))
    @workers.on(2)
    def test_float16_gets_our_loss_scale_unless_it_is_declined(self, optimizer):
        with oracle.policy("mixed_float16"):
            self.assertIs(type(self.distributed(network, optimizer).optimizer), LossScale)
            declined = self.distributed(network, optimizer, auto_scale_loss=False)
        self.assertFalse(hasattr(declined.optimizer, "scale"))

    @through_both_loops
    def test_c5_endless_skipping_is_an_error(self, loop):
        x, _ = table(900)
        data = batched((x, np.full((900, 3), np.nan, "float32")), 3)
        model = self.distributed(network, lambda: LossScale(sgd(), min_scale=8), "mse")
        with self.assertRaisesRegex(
            DivergenceError, "^100 updates in a row.*labels.*`max_skips`.$"
        ):
            fit(loop, model, data, updates=300)
        self.assertEqual((float(model.optimizer.scale), int(model.optimizer.iterations)), (8, 0))

    @parameterized.parameters(
        (1024, 2, 0.5, "FFFXFXFFXFFFX", [1024] * 2 + [2048] * 3 + [1024] * 6 + [2048] * 2),
        *extra(
            (1000, 2, 0.8, "XXXX", [1000, 800, 800, 640]),
            (1024, 1, 0.5, "FFXFFF", [1024, 1024, 512, 512, 512, 1024]),
            (2, 1, 0.5, "XXX", [1, 1, 1]),
            (2048, 1, 0.5, "FFFFFF", [2048, 2048, 3000, 3000, 3000, 3000]),
        ),
    )
    @workers.on(2)
    def test_the_scale_after_each_step(self, initial, after, factor, steps, expected):
        options = {"backoff_after": after, "backoff_factor": factor, "max_scale": 3000}
        model = self.distributed(network, lambda: LossScale(sgd(), initial, True, 3, **options))
        overflows = [2 * i + i % 2 for i, step in enumerate(steps) if step == "X"]
        scales = []
        watch = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: scales.append(float(model.optimizer.scale))
        )
        data = batched(spoilt(table(2 * len(steps)), overflows), 2)
        tfdist.fit(model, data, steps=len(steps), steps_per_call=1, callbacks=[watch])
        self.assertEqual(scales, expected)

    def test_a_float16_loss_is_scaled_in_float32(self):
        self.assertEqual(LossScale(sgd(), 65536).scale_loss(tf.constant(2, tf.float16)), 131072)
