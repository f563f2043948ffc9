"""Update rules, their number formats, the loss and the metrics, against NumPy."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.trainer.support import TestCase, parse, shows
from tfdist.optimizers import LARS
from tfdist.trainer import objective, update
from tfdist.trainer.plan import Plan
from tfdist.trainer.update import halves

GRADIENTS = np.array([[0.5, 1], [-1, 2], [0.25, 0]], "float32")
LARS_LINE = "--lars-eeta 0.3 --lars-epsilon 0.2 --lars-weight-decay 0.05 --lars-skip-list ia"


def optimizer(line, rate=1.0, large_images=False):
    config = parse(f"--loss-scaling 1 {line}")
    return update.build(config, Plan.of(config, 1000), rate, large_images, seed=0)


def updated(line, start, gradients, dtype="float16", name="kernel", **options):
    variable, rule = keras.Variable(start, dtype=dtype, name=name), optimizer(line, **options)
    for gradient in gradients:
        rule.apply([tf.broadcast_to(tf.cast(gradient, tf.float32), variable.shape)], [variable])
    return variable.numpy().astype("float64")


def by_numpy(name, is_skipped=False):
    w, m, v, s = np.array([1.0, -2.0]), 0, 0, 1
    for t, gradient in enumerate(GRADIENTS, start=1):
        rate, g = 0.5**t, gradient + (0 if name == "adamw" else 0.1 * w)
        if name.startswith("adam"):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            step = rate * (
                m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t)) + (name == "adamw") * 0.1 * w
            )
        elif name == "RMSprop":
            s = 0.75 * s + 0.25 * g**2
            step = v = 0.8 * v + rate * g / np.sqrt(s + 0.01)
        elif name == "LARS":
            q = 0.3 * np.linalg.norm(w) / (np.linalg.norm(g) + 0.05 * np.linalg.norm(w) + 0.2)
            step = v = 0.8 * v + rate * (g if is_skipped else q * (g + 0.05 * w))
        else:
            m = (name == "momentum") * 0.8 * m + g
            step = rate * m
        w = w - step
    return w


class RulesTest(TestCase):
    @shows("optimiser", "momentum", "weight_decay", "rmsprop_decay", "rmsprop_base_decay_exp")
    @shows("rmsprop_epsilon", "lars_eeta", "lars_epsilon", "lars_weight_decay", "lars_skip_list")
    @parameterized.parameters(
        ("SGD", ""),
        ("momentum", ""),
        ("adam", ""),
        ("adamw", ""),
        ("RMSprop", "--rmsprop-decay 0.75 --rmsprop-epsilon 0.01"),
        ("RMSprop", "--rmsprop-base-decay-exp -7 --rmsprop-epsilon 0.01"),
        ("LARS", LARS_LINE),
        ("LARS", LARS_LINE, "bias"),
    )
    def test_each_rule_in_each_format(self, rule, more, name="gamma"):
        line = f"--optimiser {rule} --momentum 0.8 --weight-decay 0.1 {more}"
        rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
        expected, start = by_numpy(rule, name == "bias"), [1.0, -2.0]
        got = updated(line, start, GRADIENTS, "float32", name, rate=rate)
        self.assertAllClose(got, expected, atol=1e-4)
        line += " --precision 16.16"
        got = updated(f"{line} --offload-fp32-weight-copy", start, GRADIENTS, name=name, rate=rate)
        self.assertAllEqual(got, expected.astype("float16"))
        got = updated(line, start, GRADIENTS, name=name, rate=rate)
        self.assertAllClose(got, expected, atol=3 * 2**-9)  # a step of float16 for each update

    @parameterized.parameters(
        ("gamma", 1), ("beta_proxy", 1), ("spread_proxy", 0.5), ("bias", 0.5), ("kernel", 0.5)
    )
    def test_what_is_decayed_on_large_images(self, name, expected):
        got = updated("--weight-decay 0.5", 1.0, [0], "float32", name, large_images=True)
        self.assertEqual(got, expected)

    @shows("no_stochastic_rounding", "offload_fp32_weight_copy")
    def test_small_updates_of_half_weights(self):
        line, start, gradients = "--precision 16.16", np.ones(4000), [2.0**-14] * 16
        self.assertAllEqual(updated(f"{line} --no-stochastic-rounding", start, gradients), start)
        exact = updated(f"{line} --offload-fp32-weight-copy", start, gradients)
        self.assertAllEqual(exact, start - 2.0**-10)
        rounded = updated(line, start, gradients)
        self.assertNear(1 - rounded.mean(), 2.0**-10, 0.05 * 2.0**-10)
        self.assertAllEqual(rounded, updated(line, start, gradients))

    def test_a_gradient_below_the_range_of_float16_still_counts(self):
        self.assertEqual(updated("--precision 16.16", 0.0, [2.0**-30], rate=2.0**30), -1)

    @parameterized.parameters(1.0003, -1.0003, 2047.9, 3e-8, -1e-8, 0.0, 0.5)
    def test_random_rounding_is_unbiased_and_takes_a_neighbour(self, value):
        rounded = halves.rounded_at_random(tf.fill([20_000], value), [1, 2]).numpy().astype(float)
        spacing = float(np.spacing(np.float16(abs(value))))
        self.assertLess(np.abs(rounded - value).max(), spacing)
        self.assertNear(rounded.mean(), value, 0.02 * spacing)

    @shows("saturate_on_overflow")
    def test_saturation(self):
        start, gradients = [0.0, 60000.0], [[np.inf, -30000.0]]
        self.assertAllEqual(updated("--precision 16.16", start, gradients), start)
        line = "--precision 16.16 --saturate-on-overflow"
        self.assertAllEqual(updated(line, start, gradients), [-65504, 65504])

    @shows("disable_variable_offloading", "min_remote_tensor_size")
    @parameterized.parameters(
        ("", "0"), ("--min-remote-tensor-size 129", "1"), ("--disable-variable-offloading", "1")
    )
    def test_a_pipeline_keeps_large_state_on_the_host(self, line, device):
        rule = optimizer(f"--pipeline --optimiser momentum {line}")
        with (
            tf.device("CPU:1"),
            mock.patch.object(type(tf.distribute.get_strategy().extended), "colocate_vars_with"),
        ):
            variable = keras.Variable(np.zeros(32, "float32"))
            rule.build([variable])
        for _ in range(2):
            rule.apply([tf.ones(32)], [variable])
        self.assertEndsWith(rule.variables[-1].value.device, f"CPU:{device}")
        self.assertAllClose(variable, np.full(32, -2.9))


class LibraryLarsTest(TestCase):
    def test_one_step_and_a_round_trip(self):
        rule = LARS.from_config(LARS(3.0, l2=0.1).get_config())
        kernel, bias = (keras.Variable([3.0, 4.0], name=name) for name in ("kernel", "bias"))
        zeros = keras.Variable([0.0, 0.0], name="empty")
        rule.apply([tf.constant([0.8, -0.6])] * 3, [kernel, bias, zeros])
        self.assertAllClose([kernel, bias, zeros], [[2.989, 4.002], [0.6, 5.8], [-2.4, 1.8]])
        rule.apply([tf.zeros(2)], [bias])
        self.assertAllClose(bias, [0.6 - 0.9 * 2.4, 5.8 + 0.9 * 1.8])

    @parameterized.parameters(1e-3, 1e3)
    def test_the_length_of_a_step_ignores_the_scale_of_the_gradient(self, scale):
        variable = keras.Variable([[3.0], [4.0]])
        rows = tf.IndexedSlices(tf.fill([2, 1], scale), tf.constant([0, 0]), tf.constant([2, 1]))
        LARS(2.0, momentum=0, trust=0.1, l2=0).apply([rows], [variable])
        self.assertAllClose(variable, [[2], [4]])


class ObjectiveTest(TestCase):
    @shows("loss", "label_smoothing")
    def test_losses(self):
        logits, labels = (
            np.random.default_rng(0).normal(size=(4, 3)).astype("float32"),
            np.array([0, 2, 1, 1]),
        )
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        shares = np.where(np.eye(3)[labels], 0.8, 0.1)

        def loss(line, outputs, targets=labels, probabilities=False):
            task = objective.Objective(parse(line), 3, probabilities)
            return task.call(tf.convert_to_tensor(targets), tf.constant(outputs))

        self.assertAllClose(loss("", logits), -np.log(p[range(4), labels]))
        self.assertAllClose(loss("", p, probabilities=True), -np.log(p[range(4), labels]))
        smoothed = -(shares * np.log(p)).sum(1)
        self.assertAllClose(loss("--label-smoothing 0.2", logits), smoothed)
        self.assertAllClose(loss("", logits, objective.with_shares(labels, shares)), smoothed)
        self.assertAllClose(loss("--loss mse", logits), ((logits - np.eye(3)[labels]) ** 2).mean(1))

    def test_ties_and_nan_are_not_right_answers(self):
        (accuracy,) = objective.Objective(parse(""), 10, False).metrics()
        outputs = tf.concat([tf.zeros([10, 10]), tf.fill([10, 10], np.nan)], 0)
        self.assertAllClose(accuracy(tf.range(20) % 10, outputs), {"top1": 0.05, "top5": 0.25})
        accuracy.reset_state()
        one_nan = np.eye(10) + np.where(np.roll(np.eye(10), 1, 1), np.nan, 0)
        self.assertAllClose(accuracy(tf.range(10), one_nan), {"top1": 0, "top5": 0})
