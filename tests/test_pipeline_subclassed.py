"""A pipeline cuts a model by tracing it, so the model needs no graph of layers."""

import contextlib
import io
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, table
from tests.test_pipeline import PipelineCase, sentences
from tfdist.errors import UsageError
from tfdist.parallel.pipeline import network
from tfdist.pipeline import partition
from tfdist.sharding.layout import layout_of


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.up, self.down = layers.Dense(6, "tanh"), layers.Dense(4)

    def call(self, x):
        return x + self.down(self.up(x))


class Encoder(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [Block(name=f"block_{i}") for i in range(2)]

    def call(self, x):
        for block in self.blocks:
            x = tf.sin(block(x))
        return x


@keras.saving.register_keras_serializable("tests")
class Handmade(keras.Model):
    """Weights of its own, raw ops, a skip, and a layer and a model with layers inside."""

    def __init__(self, **options):
        super().__init__(**options)
        self.tied = self.add_weight((3, 4), name="tied", regularizer="l2")
        self.temperature = self.add_weight((), "ones", name="temperature")
        self.stem, self.encoder = layers.Dense(3, name="stem"), Encoder()
        self.top = keras.Sequential([layers.Dense(4, name="last")], name="top")

    def call(self, x):
        early = tf.matmul(self.stem(x), self.tied)
        late = self.top(self.encoder(early)) + early
        return tf.nn.softmax(tf.matmul(late, self.tied, transpose_b=True))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred**self.temperature, sample_weight, training)


class Moody(keras.Model):
    """Training and inference call other layers, and one layer a different number of times."""

    def __init__(self):
        super().__init__()
        self.a, self.m, self.z = (layers.Dense(5, "tanh", name=name) for name in "amz")
        self.teacher, self.student = layers.Dense(5), layers.Dense(5)
        self.shift = self.add_weight((5,), name="shift")

    def call(self, x, training=False):
        if training:
            return tf.nn.softmax(self.z(self.m(self.teacher(self.a(x)))))
        both = [self.z(self.m(self.student(self.a(each) + self.shift))) for each in (x, -x)]
        return tf.nn.softmax(sum(both))


class Words(keras.Model):
    """A mask and a loop cross the stages, inside a `tf.function`."""

    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(9, 4, mask_zero=True)
        self.first, self.m = layers.GRU(4, return_sequences=True), layers.SimpleRNN(4, name="m")
        self.z = layers.Dense(3, "softmax")

    @tf.function(autograph=False)
    def call(self, inputs):
        x = self.m(self.first(self.words(inputs["tokens"])))
        return self.z(layers.Concatenate()([x, inputs["extra"]]))


class Noisy(keras.Model):
    """A draw, an added loss and a branch between the layers, around a stock network."""

    def __init__(self):
        super().__init__()
        self.base = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
        self.base.trainable = False
        self.a, self.b, self.z = (layers.Dense(3, name=name) for name in "abz")
        self.b.build((None, 3))

    def call(self, x):
        x = self.a(x) + 0 * tf.random.normal([3])
        self.add_loss(tf.reduce_mean(x**2))
        x = tf.cond(tf.size(x) > 0, lambda: self.b(x), lambda: x)
        features = self.base(tf.tile(x[:, None, None], [1, 32, 32, 1]))[:, 0, 0]
        return tf.nn.softmax(self.z(tf.concat([features, x], 1)))


class TwoEnds(layers.Layer):
    """Like an untied embedding, it uses one weight at the start and another at the end."""

    def build(self, shape):
        self.into, self.out = (self.add_weight(s, regularizer="l2") for s in ((5, 4), (4, 3)))

    def call(self, x, reverse=False):
        return tf.nn.softmax(x @ self.out) if reverse else x @ self.into

    def compute_output_spec(self, x, reverse=False):
        return keras.KerasTensor((x.shape[0], 3 if reverse else 4))


def without_input():
    return keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(3, "softmax", name="m")])


def stages_of(*weights):
    return [layout_of(weight).stages for weight in weights]


def reference(build, x, **options):
    """Built on one row. A `tf.function` would keep the trace of building for later batches."""
    ref = oracle.reference(build, **options)
    for training in (False, True):
        ref(tf.nest.map_structure(lambda array: array[:1], x), training=training)
    return ref


class SubclassedTest(PipelineCase):
    @workers.on_each(
        (2, "model.fit", None),
        *workers.extra((4, "tfdist.fit", ["block_1"]), (1, "model.fit", ["top"])),
    )
    @workers.extra_test
    def test_trains_evaluates_predicts_and_saves(self, loop, splits):
        (x, _), data = table(10), batched(table(10), 8)
        model = self.piped((2, 3, "1f1b", splits), Handmade, metrics=["acc"])
        ref = reference(Handmade, x, metrics=["acc"])
        with mock.patch.object(network, "Network", wraps=network.Network) as traced:
            self.assertTrainsLike(loop, model, data, ref, data, epochs=1)
            self.assertSame(model.evaluate(data, verbose=0), ref.evaluate(data, verbose=0))
            self.assertSame(model.predict(x, verbose=0), ref.predict(x, verbose=0))
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                self.pipeline.summary(model)
            pieces = partition(model, 2, splits)
        self.assertEqual(traced.call_count, 1)
        model.save(self.folder / "model.keras")
        self.assertSameState(keras.saving.load_model(self.folder / "model.keras"), ref)
        with self.pipeline.scope():
            loaded = keras.saving.load_model(self.folder / "model.keras")
        self.assertSameState(loaded, ref)
        if self.pipeline.size > 1:
            self.assertEqual(pieces[1].layers[0], "block_1")
            for each in (model, loaded):
                self.assertEqual(
                    stages_of(each.tied, each.temperature, each.stem.kernel), [(0, 1), (1,), (0,)]
                )
            self.assertRegex(self.everyones(printed.getvalue())[0], r"\nlast +20 +on stage 1\n")

    @workers.on(2)
    def test_a_stage_computes_only_its_own_weights_when_predict_builds_the_model(self):
        computed, stock, (x, _) = [], keras.initializers.GlorotUniform.__call__, table(5)

        def counting(initializer, shape, dtype=None):
            computed.extend([tuple(shape)] * tf.executing_eagerly())
            return stock(initializer, shape, dtype)

        with mock.patch.object(keras.initializers.GlorotUniform, "__call__", counting):
            model = self.piped((2, 2), without_input)
            with self.assertRaisesRegex(UsageError, "before its input is known"):
                self.pipeline.summary(model)
            predicted = model.predict(x, verbose=0)
        self.assertEqual(computed, [[(5, 4)], [(4, 3)]][self.rank])
        self.assertSame(predicted, oracle.reference(without_input)(x))

    @workers.on(2)
    def test_a_model_that_is_built_on_symbolic_inputs_is_cut_at_compile(self):
        def build():
            model = Words()
            model({"tokens": keras.Input((None,), dtype="int32"), "extra": keras.Input((5,))})
            return model

        model = self.piped((2, 2, "1f1b", ["m"]), build)
        self.assertEqual(stages_of(model.words.embeddings, model.z.kernel), [(0,), (1,)])

    @workers.on(2)
    def test_workers_whose_batches_differ_in_length_take_the_chiefs_cut(self):
        def build():
            steps = [layers.Dense(8, name=name) for name in "abc"]
            return keras.Sequential([*steps, layers.GlobalMaxPool1D(), layers.Dense(40, name="z")])

        model = self.piped((2, 2), build)
        self.pipeline.place(model, tf.TensorSpec([4, [1, 99][self.rank], 8]))
        self.assertEqual(stages_of(*(model.get_layer(name).kernel for name in "cz")), [(0,), (1,)])

    @workers.on(2)
    def test_each_weight_of_a_layer_is_where_it_is_used(self):
        def build():
            x, ends = keras.Input((5,)), TwoEnds(name="ends")
            return keras.Model(x, ends(layers.Dense(4, name="m")(ends(x)), reverse=True))

        model, data = self.piped((2, 2, "1f1b", ["m"]), build), batched(table(4), 4)
        self.assertEqual(stages_of(*model.get_layer("ends").weights), [(0,), (1,)])
        self.assertTrainsLike("model.fit", model, data, oracle.reference(build), data, epochs=1)

    @workers.on(2)
    def test_training_and_inference_may_call_other_layers(self):
        model, (x, y) = self.piped((2, 2, "1f1b", ["m"]), Moody), table(4)
        ref = reference(Moody, x)
        with warnings.catch_warnings(action="ignore"):  # of weights without gradients
            self.assertSame(model.train_on_batch(x, y), ref.train_on_batch(x, y))
        self.assertSame(model.predict_on_batch(x), ref.predict_on_batch(x))
        self.assertEqual(
            stages_of(model.teacher.kernel, model.student.kernel, model.shift), [(0,)] * 3
        )

    @workers.extra_test
    @workers.on(2)
    def test_ops_with_state_stay_on_the_stage_of_their_neighbours(self):
        model, data = self.piped((2, 2), Noisy), batched(table(4), 4)
        ref = reference(Noisy, table(1)[0])
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)
        ends = model.b.kernel, model.base.get_layer("conv_pw_13").kernel
        self.assertEqual(stages_of(*ends), [(0,), (1,)])

    @workers.extra_test
    @workers.on(4)
    def test_beside_fsdp_when_predict_builds_the_model(self):
        (x, _), data = table(5), batched(table(10), 8)
        with tfdist.MeshStrategy(fsdp=2, stages=2, micro_batches=2, min_shard_size=0).scope():
            model = oracle.compiled(Handmade, oracle.sgd)
        ref = reference(Handmade, x)
        self.assertSame(model.predict(x, verbose=0), ref(x))
        self.assertSame(*(oracle.fit("model.fit", each, data) for each in (model, ref)))
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertTrue(layout_of(model.stem.kernel).sharded)

    @workers.extra_test
    @workers.on(2)
    def test_masks_and_loops_in_a_function(self):
        x = {"tokens": sentences(6, 5), "extra": table(6)[0]}
        data = batched((x, np.arange(6) % 3), 4)
        model, ref = self.piped((2, 2, "zero_bubble", ["m"]), Words), reference(Words, x)
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)
        self.assertSame(model.predict(x, verbose=0), ref.predict(x, verbose=0))
