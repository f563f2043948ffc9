"""Rules H1-H8 along the `tensor` axis, alone and beside the others."""

import collections
import contextlib
import io
import random
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests import test_fully_sharded
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra
from tests.test_fully_sharded import OPTIMIZERS, Routed, deep
from tests.test_partition import gathering
from tfdist import graph
from tfdist.comm import ProcessGroup
from tfdist.errors import MismatchError, UsageError
from tfdist.optimizers import Accumulate, LossScale, Shard
from tfdist.sharding.layout import layout_of
from tfdist.strategies import arrangement

VOCABULARY, WIDTH = 13, 6
FROM_LOGITS = {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
EVERY_AXIS = {"fsdp": 2, "tensor": 2, "stages": 2, "micro_batches": 2}


def tokens(rows):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (rows, 6))
    return ids[:, :-1], ids[:, 1:]


def transformer(blocks=1, heads=4, shared_heads=None, dropout=0.0, length=5):
    """Its vocabulary is tied, and no length is a multiple of both 2 and 3."""
    ids = keras.Input((length,), dtype="int32")
    embedding = layers.ReversibleEmbedding(VOCABULARY, WIDTH)
    x = embedding(ids)
    for _ in range(blocks):
        if shared_heads:
            attention = layers.GroupQueryAttention(2, heads, shared_heads, dropout)
        else:
            attention = layers.MultiHeadAttention(heads, 2, dropout=dropout)
        x += attention(h := layers.LayerNormalization()(x), h, use_causal_mask=True)
        h = layers.Dropout(dropout)(layers.Dense(11, "gelu")(layers.LayerNormalization()(x)))
        x += layers.Dropout(dropout)(layers.Dense(WIDTH)(h))
    return keras.Model(ids, embedding(layers.LayerNormalization()(x), reverse=True))


def axes(model):
    """The axis along which each matrix is sliced, in the model's order."""
    layouts = (
        layout_of(weight)
        for weight in model.weights
        if len(weight.shape) > 1 and weight.name != "bias"
    )
    return [layout.sliced and layout.sliced.axis for layout in layouts]


@contextlib.contextmanager
def counting():
    """What is traced in here counts its all-reduces and all-gathers, whenever it runs."""
    counts = {name: graph.counter(0, tf.int64) for name in ("allreduce", "allgather")}

    def counted(name, stock):
        def collective(group, *args):
            counts[name].assign_add(int(group.size > 1))
            return stock(group, *args)

        return collective

    methods = {name: counted(name, getattr(ProcessGroup, name)) for name in counts}
    with mock.patch.multiple(ProcessGroup, **methods):
        yield lambda: collections.Counter({name: int(count) for name, count in counts.items()})


class TestCase(test_fully_sharded.TestCase):
    def sharding(self, **options):
        return super().sharding(**{"fsdp": 1, "tensor": self.size, **options})

    def assertTrainsAsOne(self, build=network, optimizer=sgd, data=None, layout=None, **options):
        """Both models are compiled with `options`. The last batch has one row."""
        plain, eager = options.pop("plain", optimizer), options.pop("eager_oracle", True)
        data, model = data or table(17), self.sharded(build, optimizer, layout=layout, **options)
        ref = reference(build, plain, **options | {"run_eagerly": eager, "jit_compile": False})
        rows = 8 // getattr(model.optimizer, "steps", 1)
        self.assertTrainsLike(
            "model.fit", model, batched(data, rows), ref, batched(data, 8), epochs=1
        )
        return model, ref

    def summary(self, model):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            model.distribute_strategy.summary(model)
        return self.everyones(text.getvalue())[0]


class AnyShapeTest(TestCase):
    @workers.on(3, *extra(2), transports=("mpi", *extra("tensorflow")))
    @workers.extra_test
    def test_h1_a_transformer_gets_megatrons_layout_and_gathers_nothing(self):
        model, _ = self.assertTrainsAsOne(
            transformer, data=tokens(17), metrics=["accuracy"], **FROM_LOGITS
        )
        self.assertEqual(axes(model), [0, 1, 1, 1, 0, 1, 0])
        with gathering() as gathered:
            model.make_train_function(force=True)
            model.train_on_batch(*tokens(4))
        self.assertEmpty(gathered)

    @workers.on_each((2, 2), *extra((2, 1), (3, 2)))
    @workers.extra_test
    def test_h1_heads_that_share_keys_and_lengths_that_vary(self, shared_heads):
        def build():
            return transformer(shared_heads=shared_heads, length=None)

        model, _ = self.assertTrainsAsOne(build, data=tokens(17), **FROM_LOGITS)
        keys = 1 if shared_heads >= self.size else None
        self.assertEqual(axes(model)[1:5], [1, keys, keys, 0])

    @workers.on(2, transports=("tensorflow",))
    def test_h1_on_the_tensorflow_transport(self):
        self.assertTrainsAsOne(deep)

    @workers.on(3)
    @workers.extra_test
    def test_h1_fewer_elements_than_workers_and_a_weight_in_two_places(self):
        def build():
            x, twice = keras.Input((5,)), layers.Dense(7, "tanh")
            h = layers.Dense(7)(layers.Dense(2)(layers.Dense(2)(x)))
            return keras.Model(x, layers.Dense(3, "softmax")(twice(twice(h))))

        model, _ = self.assertTrainsAsOne(build)
        self.assertIsNone(axes(model)[1])

    @workers.on(2)
    def test_a_block_makes_two_all_reduces_forward_and_two_backward(self):
        def counts(blocks):
            model, batch = self.sharded(lambda: transformer(blocks), **FROM_LOGITS), tokens(4)
            found = []
            for run in (model.test_on_batch, model.train_on_batch):
                with counting() as read:
                    run(*batch)
                    before = read()
                    run(*batch)
                    found.append(read() - before)
            return found

        forward, both = (more - fewer for fewer, more in zip(counts(1), counts(2), strict=True))
        self.assertEqual((forward, both), ({"allreduce": 2}, {"allreduce": 4}))

    @workers.on(2)
    @workers.extra_test
    def test_any_other_loss_or_metric_gets_whole_logits(self):
        def loss(labels, logits):
            return tf.reduce_mean(tf.cumsum(logits, -1) ** 2, -1) + tf.reduce_max(logits, -1)

        metrics = [keras.metrics.SparseTopKCategoricalAccuracy(3)]
        self.assertTrainsAsOne(lambda: transformer(0), data=tokens(17), loss=loss, metrics=metrics)

    @workers.on_each((2, "mixed_bfloat16"), *extra((3, "mixed_float16")))
    @workers.extra_test
    def test_mixed_precision(self, policy):
        with oracle.policy(policy):
            model, ref = self.sharded(deep), self.distributed(deep)
        for each in (model, ref):
            each.train_on_batch(*table(16))
        # Partial sums are rounded before they are added, so a gradient's last bits may differ.
        self.assertAllClose(model.get_weights(), ref.get_weights(), rtol=0, atol=5e-4)

    @workers.on_each((2, "jit_compile"), *extra((2, "run_eagerly")))
    @workers.extra_test
    def test_an_eager_step_and_xla(self, option):
        self.assertTrainsAsOne(deep, **{option: True})


class WholeVariablesTest(TestCase):
    @workers.in_turn("clipnorm", *extra("Lamb", *sorted(OPTIMIZERS.keys() - {"clipnorm", "Lamb"})))
    def test_h2_optimizers(self, name):
        model, _ = self.assertTrainsAsOne(optimizer=OPTIMIZERS[name])
        slots = [v for v in model.optimizer.variables if tuple(v.shape) == (5, 8)]
        self.assertEqual({layout_of(v).sliced for v in slots}, {layout_of(model.weights[0]).sliced})

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h2_penalties_constraints_and_weights_that_a_layer_sets(self):
        self.assertTrainsAsOne(test_fully_sharded.constrained)

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h2_lora_that_comes_after_training_began(self):
        model, ref = self.assertTrainsAsOne(lambda: deep(2))
        for each, scope in (
            (model, model.distribute_strategy.scope),
            (ref, contextlib.nullcontext),
        ):
            keras.utils.set_random_seed(2)
            with scope():
                each.layers[0].trainable = False
                for layer in each.layers[1:]:
                    layer.enable_lora(2)
                each.compile(sgd(), "sparse_categorical_crossentropy")
        data = batched(table(17), 8)
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)

    @workers.extra_test
    @workers.on(2, 3)
    def test_h2_quantized_weights_under_lora(self):
        def build():
            model = deep(2)
            model.layers[2].quantize("int8")
            model.layers[2].enable_lora(2)
            return model

        self.assertTrainsAsOne(build)

    @workers.on(2)
    def test_a_loop_of_ones_own_computes_on_slices(self):
        def train(model, run):
            def step(x, y):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, model(x)))
                model.optimizer.apply(
                    tape.gradient(loss, model.trainable_variables), model.trainable_variables
                )
                return {"loss": loss}

            return tf.function(lambda: run(step, table(8)))()

        model, ref = self.sharded(), reference()
        with gathering() as gathered:
            logs = train(model, model.distribute_strategy.run)
        self.assertSame(logs, train(ref, lambda step, batch: step(*batch)))
        self.assertEmpty(gathered)
        self.assertSameState(model, ref)

    @workers.on(2)
    def test_a_loop_of_ones_own_on_a_model_that_is_not_compiled(self):
        with (strategy := self.sharding()).scope():
            model, optimizer = deep(1), sgd()

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return loss

        run, x = tf.function(lambda x: strategy.run(step, (x,))), table(4)[0]
        run(x)
        predicted = model.predict(x, verbose=0)
        self.assertSame(run(x), np.sum(predicted**2))
        with self.assertRaisesRegex(MismatchError, "different inputs"), graph.plain_errors():
            run(x + self.rank)

    @workers.on(2)
    def test_a_model_of_two_networks_without_a_call(self):
        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.first, self.second = network(), network()

            def train_step(self, data):
                x = data[0]
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self.first(x) - self.second(x)) ** 2)
                gradients = tape.gradient(loss, self.trainable_variables)
                gradients, _ = tf.clip_by_global_norm(gradients, 0.05)
                self.optimizer.apply(gradients, self.trainable_variables)
                return {"gap": loss}

        model, _ = self.assertTrainsAsOne(Pair, data=table(8))
        self.assertEqual(axes(model), [1, 0, 1, 0])


class StartTest(TestCase):
    @workers.on(2, 3)
    def test_h3_h4_a_worker_holds_its_share_of_the_weights_of_one_device(self):
        def build():
            return deep(2, kernel_initializer="orthogonal")

        def held(variables):
            sizes = sum(layout_of(v).local_size for v in variables if len(v.shape) > 1)
            return sum(self.everyones(sizes)) / sum(
                layout_of(v).size for v in variables if len(v.shape) > 1
            )

        with self.sharding().scope():
            self.assertEqual(held(build().weights), 1)
        model = self.sharded(build, lambda: Accumulate(keras.optimizers.Adam(), 2))
        self.assertIdentical(model.get_weights(), reference(build).get_weights())
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
        self.assertEqual([held(model.weights), held(model.optimizer.variables)], [1, 1])

    @workers.on(2)
    def test_an_assignment_on_one_worker_is_told(self):
        with self.sharding().scope():
            model, uncompiled = oracle.compiled(network, sgd), network()
        for each, then in ((model, lambda: model.fit(*table(4))), (uncompiled, uncompiled.compile)):
            if self.rank == 0:
                each.weights[0].assign(tf.ones((5, 8)))
            with self.assertRaisesRegex(MismatchError, "assigned different values to .*kernel"):
                then()

    def test_a_mesh_that_does_not_fit_shows_those_that_do(self):
        with self.assertRaisesRegex(
            UsageError,
            "6 workers .* stages=2 x tensor=2 = 4. These fit: stages=2, tensor=1; .* multiple of 4",
        ):
            arrangement.fitting(6, stages=2, tensor=2)
        self.assertEqual(arrangement.fitting(12, -1, 2, 3), (1, 2, 2, 3))
        self.assertEqual(arrangement.fitting(1, 2, 2, 2), (1, 1, 1, 1))


class OrderAndNoiseTest(TestCase):
    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h5_a_branch_and_a_loop_on_the_data(self):
        def build():
            middle = layers.Reshape((2, 4)), layers.GRU(8), Routed()
            return network(*middle)

        self.assertTrainsAsOne(build, eager_oracle=False)

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h6_dropout_draws_the_masks_of_one_device(self):
        self.assertTrainsAsOne(lambda: transformer(dropout=0.3), data=tokens(17), **FROM_LOGITS)

    @workers.on(2)
    def test_h6_a_worker_that_has_drawn_alone_takes_the_first_ones_seed(self):
        def build():
            return network(layers.LayerNormalization(), layers.Dropout(0.5, name="noise"))

        model, ref = self.sharded(build), reference(build)
        for each in (model, ref):
            each.train_on_batch(*table(8))
        if self.rank:
            model.get_layer("noise")(tf.ones(3), training=True)
        self.assertSame(*(each.train_on_batch(*table(8)) for each in (model, ref)))

    @workers.on(2)
    def test_h6_noise_without_a_seed_is_the_same_on_what_is_whole(self):
        def noisy():
            return network(
                layers.Dense(8),
                layers.Lambda(lambda x: tf.nn.dropout(x, 0.5)),
                layers.LayerNormalization(),
            )

        model = self.sharded(noisy)
        tf.random.set_seed(self.rank)
        self.assertSameOnAllWorkers(
            model.fit(*table(8), verbose=0, shuffle=False).history, model.get_weights()
        )


class Gated(keras.Layer):
    def build(self, shape):
        self.up, self.gate = (self.add_weight((shape[-1], 12)) for _ in range(2))
        self.down = self.add_weight((12, shape[-1]), name="last")

    def call(self, x):
        return (tf.matmul(x, self.up) * tf.sigmoid(tf.matmul(x, self.gate))) @ self.down


def gated():
    return network(layers.LayerNormalization(), Gated(name="gated"))


class RulesTest(TestCase):
    @workers.on_each(
        (2, None, [None] * 3),
        *extra(
            (2, {Gated: "auto"}, [1, 1, 0]),
            (3, {"gated": {"up": 1, "gate": -1, "last": 0}}, [1, 1, 0]),
            (2, {"gated": {"up": 0, "gate": 1, "down": 1}}, [0, 1, 1]),
        ),
    )
    def test_h7_a_rule_costs_speed_and_never_the_answer(self, rules, expected):
        model, _ = self.assertTrainsAsOne(gated, layout={"rules": rules})
        self.assertEqual(axes(model)[1:4], expected)
        is_told = self.assertNotRegex if rules else self.assertRegex
        is_told(self.summary(model), "gated .* computes on whole weights")

    @workers.on(2)
    def test_h7_a_layout_map_says_how_to_store_the_rest(self):
        wishes = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((1, 2), ("batch", "model"), ["cpu:0", "cpu:1"])
        )
        wishes[".*gated/last"] = None, "model"
        with self.sharding(rules=wishes).scope():
            model = oracle.compiled(gated, sgd)
        self.assertEqual(axes(model)[1:4], [None, None, 1])
        self.assertRegex(self.summary(model), "gated .* axis 1 sliced .* computes on whole weights")

    @workers.on(2)
    def test_h7_bad_rules(self):
        for rules, message in (
            ({"gate": "auto"}, "'gate' names no layer .* gated"),
            ({layers.Conv2D: "auto"}, "'Conv2D' names no layer"),
            ({Gated: {"kernel": 0}}, "'kernel', but layer 'gated' has only down, gate"),
            ({Gated: {"up": 2}}, r"axis 2, but its shape is \(8, 12\)"),
            ({Gated: "column"}, "`rules` is a dict"),
            ([Gated], "`rules` is a dict"),
        ):
            with self.assertRaisesRegex(UsageError, message):
                self.sharded(gated, layout={"rules": rules})


class UseTest(TestCase):
    @workers.on(2, *extra(3))
    def test_h8_the_trained_model_can_be_used(self):
        (model, ref), x = self.assertTrainsAsOne(lambda: deep(1)), table(5)[0]
        with gathering() as gathered:
            predicted = model.predict(x, verbose=0)
        self.assertNotIn((5, 4), [tuple(each.shape) for each in gathered])  # the first kernel
        for outputs in (predicted, model(x), tf.function(model)(x)):
            self.assertSame(outputs, ref(x))
        model.save(path := self.folder / "model.keras")
        self.assertSameState(keras.models.load_model(path), ref)
        with model.distribute_strategy.scope():
            self.assertSameState(keras.models.load_model(path), ref)
        model.export(self.folder / "served", verbose=False)
        served = tf.saved_model.load(str(self.folder / "served"))
        self.assertSame(served.serve(x), ref(x))


class MixTest(TestCase):
    def assertMixTrainsAsOne(self, build, layout, optimizer=sgd, plain=sgd):
        model = self.sharded(build, optimizer, layout=layout, **FROM_LOGITS)
        ref, data = reference(build, plain, **FROM_LOGITS), tokens(17)
        rows = 8 // getattr(model.optimizer, "steps", 1)
        self.assertSame(
            fit("model.fit", model, batched(data, rows)), fit("model.fit", ref, batched(data, 8))
        )
        self.assertSame(model.get_weights(), ref.get_weights())
        return model, ref

    @workers.on_each(
        (4, {"fsdp": 2, "recompute": True}),
        (4, {"stages": 2, "micro_batches": 2}),
        *extra(
            (4, {}),
            (4, {"stages": 2, "micro_batches": 4, "schedule": "zero_bubble", "recompute": True}),
            (2, {"micro_batches": 2}),
            (8, EVERY_AXIS),
        ),
    )
    @workers.extra_test
    def test_beside_the_other_axes(self, layout):
        def optimizer():
            return sgd(global_clipnorm=0.5)

        model, ref = self.assertMixTrainsAsOne(
            lambda: transformer(2), {"tensor": 2, **layout}, optimizer, optimizer
        )
        self.assertSame(model.predict(x := tokens(3)[0], verbose=0), ref(x))

    @workers.extra_test
    @workers.on(8)
    def test_the_other_rules_on_every_axis(self):
        def build():
            bounded = layers.Dense(
                8, kernel_constraint=keras.constraints.MaxNorm(0.5), kernel_regularizer="l2"
            )
            return network(bounded, layers.LayerNormalization(), Gated(), Routed(), layers.Dense(2))

        def optimizer():
            return keras.optimizers.Lamb(0.02, use_ema=True)

        model, ref = (
            self.sharded(build, optimizer, layout=EVERY_AXIS),
            reference(build, optimizer, run_eagerly=False),
        )
        self.assertIdentical(model.get_weights(), ref.get_weights())
        data, x = batched(table(17), 8), table(5)[0]
        self.assertSame(fit("model.fit", model, data), fit("model.fit", ref, data))
        self.assertLess(layout_of(model.weights[0]).local_size, 40 / 3)
        self.assertSame(model(x), ref(x))
        model.save(path := self.folder / "model.keras")
        self.assertSameState(keras.models.load_model(path, {"Gated": Gated, "Routed": Routed}), ref)

        noisy = self.sharded(
            lambda: network(layers.Dropout(0.5), layers.Dense(4), layers.Dropout(0.5)),
            layout=EVERY_AXIS,
        )
        self.assertSameOnAllWorkers(fit("model.fit", noisy, data), noisy.get_weights())

    @workers.on_each(
        (4, 0), *extra(*((size, seed) for seed, size in enumerate((2, 3, 4, 4, 6, 4, 4), 1)))
    )
    def test_any_model_optimizer_wrappers_and_mesh(self, seed):
        draw = random.Random(seed)
        heads = draw.choice((2, 3, 4))
        shape = {
            "heads": heads,
            "shared_heads": draw.choice((None, 1, heads)),
            "length": draw.choice((5, None)),
        }
        sizes = draw.choice(
            [s for s in arrangement.all_of(self.size) if s.tensor > 1 and s.stages < 3]
        )
        layout = sizes.arguments | {
            "recompute": draw.random() < 0.3,
            "min_shard_size": draw.choice((0, 20)),
        }
        layout |= {"micro_batches": 2} if sizes.stages > 1 else {}
        plain = OPTIMIZERS[draw.choice(("clipnorm", "clipvalue", "ema", "LARS", "Adadelta"))]
        wrappers = draw.sample(
            (LossScale, Shard, lambda inner: Accumulate(inner, 2)), draw.randint(0, 3)
        )

        def optimizer():
            made = plain()
            for wrap in wrappers:
                made = wrap(made)
            return made

        self.assertMixTrainsAsOne(lambda: transformer(**shape), layout, optimizer, plain)
