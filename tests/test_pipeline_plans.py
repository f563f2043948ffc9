"""Schedules and partitions, which need no worker."""

import random
from fractions import Fraction

import keras
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import tfdist
from tests.support import commands, workers
from tfdist.errors import UsageError
from tfdist.parallel import costs
from tfdist.parallel.pipeline.schedules import Action
from tfdist.pipeline import partition, schedules


class SchedulesTest(workers.TestCase):
    @parameterized.parameters(
        ("gpipe", 1, 33, Fraction(3, 11), [8, 8, 8, 8]),
        ("1f1b", 1, 33, Fraction(3, 11), [4, 3, 2, 1]),
        ("interleaved", 2, 28.5, Fraction(3, 19), [11, 9, 7, 5]),
        ("zero_bubble", 1, 27, Fraction(1, 9), [4, 4, 4, 4]),
        ("sequential", 1, 96, Fraction(3, 4), [1, 1, 1, 1]),
    )
    def test_four_stages_and_eight_micro_batches(self, name, chunks, time, bubble, peaks):
        timeline = schedules.simulate(schedules.make(name, 4, 8, chunks))
        self.assertEqual((timeline.time, timeline.peaks), (time, peaks))
        self.assertAlmostEqual(timeline.bubble, bubble)

    @parameterized.parameters(*schedules.NAMES)
    def test_random_sizes(self, name):
        draw = random.Random(name)
        for _ in range(60):
            p, m, v = draw.randint(2, 6), draw.randint(1, 14), 1
            if name == "interleaved":
                m, v = p * draw.randint(1, 3), draw.randint(1, 3)
            f, b = draw.uniform(1, 2), draw.uniform(1, 2)
            w = draw.uniform(0.1, 1)
            timeline = schedules.simulate(
                schedules.make(name, p, m, v), forward=f, backward=b, weights=w
            )
            self.assertEachRunsOnceInOrder(timeline, p, m, v, is_split=name == "zero_bubble")
            live = {
                "gpipe": [m] * p,
                "1f1b": [min(m, p - s) for s in range(p)],
                "sequential": [1] * p,
                "interleaved": [min(m * v, 2 * (p - 1 - s) + (v - 1) * p + 1) for s in range(p)],
                "zero_bubble": [min(m, p)] * p,
            }
            self.assertEqual(timeline.peaks, live[name])
            whole = f + b + w
            idle = {"sequential": m * whole, "zero_bubble": f + b - w}.get(name, whole / v)
            if name != "zero_bubble" or m >= p:
                self.assertAlmostEqual(timeline.time, m * whole + (p - 1) * idle)

    def assertEachRunsOnceInOrder(self, timeline, p, m, v, is_split):
        spans = {span.action: span for stage in timeline.spans for span in stage}
        self.assertEqual(sum(map(len, timeline.spans)), len(spans))
        self.assertLen(spans, (2 + is_split) * p * v * m)
        chains = [[span.action for span in stage] for stage in timeline.spans]
        for i in range(m):
            there = [Action("F", piece, i) for piece in range(p * v)]
            back = [Action("B", piece, i) for piece in range(p * v)]
            chains += [there + back[::-1], *([a, a._replace(kind="W")] for a in back * is_split)]
        for chain in chains:
            times = [time for action in chain for time in spans[action][1:]]
            self.assertEqual(times, sorted(times))

    def test_unequal_costs(self):
        timeline = schedules.simulate(schedules.make("1f1b", 2, 4), [1, 3])
        self.assertEqual(timeline.spans[1][0], (("F", 1, 0), 1, 4))
        self.assertEqual(timeline.time, 3 + 4 * 9)

    def test_one_stage_runs_its_pieces_in_turn(self):
        (actions,) = schedules.make("1f1b", 1, 2, 2)
        self.assertEqual(" ".join(map(str, actions)), "0F0 1F0 1B0 0B0 0F1 1F1 1B1 0B1")

    @parameterized.parameters(
        ("0B0 0F0", "1F0 1B0", "deadlocks: 0B0 waits for 1B0"),
        ("0F0 0B0", "1F0", "Piece 1 must run B once"),
        ("0F0 0F0 0B0", "1F0 1B0", "Piece 0 must run F once"),
        ("0F0 0B0 1F0", "1B0", "1F0 cannot run on stage 0"),
    )
    def test_a_broken_schedule(self, first, second, message):
        schedule = [
            [Action(word[1], int(word[0]), int(word[2])) for word in stage.split()]
            for stage in (first, second)
        ]
        with self.assertRaisesRegex(UsageError, message):
            schedules.validate(schedule)

    def test_needs_no_tensorflow(self):
        done = commands.python("-c", "import sys, tfdist.pipeline.schedules; print(*sys.modules)")
        self.assertIn("tfdist.pipeline.schedules", done.stdout.split())
        self.assertNotIn("tensorflow", done.stdout.split())


def residual():
    """A nested network whose block has a shortcut that Keras runs before the main branch."""
    x = inputs = keras.Input((4,))
    x = shortcut = layers.Dense(4, name="stem")(x)
    for name in ("side_1", "side_2", "side_3"):
        shortcut = layers.Dense(4, name=name)(shortcut)
    x = layers.Add(name="add")([shortcut, layers.Dense(4, name="main")(x)])
    inner = keras.Model(inputs, keras.Sequential([layers.Dense(4, name="head")], name="top")(x))
    outer = keras.Input((4,))
    return keras.Model(outer, inner(layers.Rescaling(2, name="scale")(outer)))


class Tied(keras.Model):
    """A language model whose head is a raw product with the embeddings."""

    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(256, 64, name="words")
        self.blocks = [layers.Dense(64, name=f"block_{i}") for i in range(4)]
        self.norm = layers.Identity(name="norm")

    def call(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x)
        return tf.matmul(self.norm(x), self.words.embeddings, transpose_b=True)


class Eager(keras.Model):
    def call(self, x):
        return x.numpy()


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


class PartitionTest(workers.TestCase):
    def test_a_block_stays_whole_in_a_nested_model(self):
        pieces = partition(residual(), 3, ["main", "top"])
        self.assertEqual(
            [(set(piece.layers), piece.weights) for piece in pieces],
            [
                ({"scale", "stem"}, 20),
                ({"side_1", "side_2", "side_3", "main", "add"}, 80),
                ({"head"}, 20),
            ],
        )
        self.assertAlmostEqual(sum(piece.share for piece in pieces), 1)

    def test_balances_the_work_and_not_the_weights(self):
        convolutions = [layers.Conv2D(8, 3, padding="same", name=name) for name in "abcd"]
        ends = layers.GlobalMaxPool2D(name="e"), layers.Dense(1000, name="f")
        pieces = partition(keras.Sequential([keras.Input((32, 32, 8)), *convolutions, *ends]), 2)
        self.assertEqual([piece.layers for piece in pieces], [tuple("ab"), tuple("cdef")])
        self.assertNear(pieces[0].share, 0.5, 0.01)

    def test_a_tied_head_costs_its_product_and_is_on_both_pieces(self):
        pieces = partition(Tied(), 2, inputs=tf.TensorSpec([None, None], tf.int32))
        self.assertEqual(
            [(piece.layers[-1], piece.weights) for piece in pieces],
            [("block_3", 256 * 64 + 4 * 65 * 64), ("norm", 256 * 64)],
        )
        self.assertBetween(pieces[1].share, 0.4, 0.5)

    @parameterized.parameters(
        (lambda: layers.Dense(7), (5, 3), 5 * 3 * 7),
        (lambda: layers.EinsumDense("...ab,bcd->...acd", (5, 2, 7)), (5, 3), 5 * 3 * 14),
        (lambda: layers.Conv1D(6, 3, strides=2), (9, 4), 4 * 3 * 4 * 6),
        (lambda: layers.Conv2D(6, 3, groups=2), (5, 5, 4), 9 * 9 * 2 * 6),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (5, 5, 4), 9 * 9 * 8),
        (lambda: layers.Conv2DTranspose(6, 3, strides=2), (5, 5, 4), 25 * 9 * 4 * 6),
        (lambda: layers.LSTM(6, use_cudnn=False), (5, 3), 6 * 4 * (3 + 6) * 6),  # one trial step
    )
    def test_multiply_adds(self, layer, shape, expected):
        traced = tf.function(layer(), autograph=False).get_concrete_function(tf.zeros([2, *shape]))
        self.assertEqual(costs.multiply_adds(traced.graph.get_operations()), 2 * expected)

    def test_keeps_the_calls_of_one_dropout_together(self):
        inputs, noise = keras.Input((64,)), layers.Dropout(0.5)
        x = noise(inputs)
        for name in "abc":
            x = noise(layers.Dense(64, name=name)(x))
        model = keras.Model(inputs, layers.Dense(64, name="d")(x))
        self.assertEqual(partition(model, 2)[1].layers, ("d",))

    @parameterized.parameters("ragged", "sparse")
    def test_inputs_that_are_not_dense(self, kind):
        dense = layers.Lambda(lambda x: x.to_tensor() if kind == "ragged" else x, (3,))
        inputs = keras.Input((3,), **{kind: True})
        model = keras.Model(inputs, layers.Dense(2, name="z")(layers.Dense(2)(dense(inputs))))
        self.assertEqual(partition(model, 2, ["z"])[1].weights, 6)

    def test_says_why_a_model_cannot_be_traced(self):
        with self.assertRaisesRegex(UsageError, "Tied.* before its input is known.*`inputs`"):
            partition(Tied(), 2)
        with self.assertRaisesRegex(UsageError, "(?s)Eager.* inside a `tf.function`.*numpy"):
            partition(Eager(), 2, inputs=tf.zeros([1, 2]))

    def test_among_equals_cuts_where_least_crosses(self):
        stack = [layers.Dense(900), layers.MaxPool1D(4), layers.ReLU(name="b"), layers.Dense(3600)]
        stack.insert(1, layers.ReLU(name="a"))
        model = keras.Sequential([keras.Input((4, 900)), *stack])
        self.assertNotIn("a", partition(model, 2)[1].layers)

    @parameterized.parameters(
        (2, ["nowhere"], "no layer 'nowhere'"),
        (3, ["head", "stem"], "out of order: 'stem' comes before 'head'"),
        (3, ["head"], "3 pieces need 2 splits"),
        (2, ["scale"], "Piece 0 would be empty"),
        (3, ["head", "top"], "Piece 1 would be empty"),
        (9, None, "at most . pieces"),
    )
    def test_a_wrong_split(self, pieces, splits, message):
        with self.assertRaisesRegex(UsageError, f"{message}.*in this order: stem, side_1, .*head"):
            partition(residual(), pieces, splits)

    @parameterized.parameters(
        ((2, 4, "zigzag"), "one of gpipe, 1f1b, sequential, interleaved, zero_bubble"),
        ((2, 3, "interleaved"), "Try 2 or 4"),
        ((2, 4, "gpipe", None, 2), "interleaved"),
        ((2, 4, "1f1b", ["a", "b"]), "2 pieces need 1 splits"),
        ((2, 4, "1f1b", "a"), "list of layer names"),
        ((2, 0), "micro_batches"),
    )
    def test_wrong_arguments(self, arguments, message):
        with self.assertRaisesRegex(UsageError, message):
            tfdist.PipelineStrategy(*arguments)

    @parameterized.parameters(
        (residual, ["nowhere"], {}, "no layer 'nowhere'"),
        (residual, None, {"run_eagerly": True}, "cannot run eagerly"),
        (
            lambda: OwnStep([keras.Input((1,)), layers.ReLU(), layers.ReLU()]),
            None,
            {},
            "train_step",
        ),
    )
    def test_compile_refuses(self, build, splits, options, message):
        with tfdist.PipelineStrategy(2, 2, splits=splits).scope():
            model = build()
            with self.assertRaisesRegex(UsageError, message):
                model.compile("sgd", "mse", **options)
