"""Rules G7, G8 and G14: workers start equal, and never drift apart unnoticed."""

import contextlib
import warnings

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra
from tfdist import compression
from tfdist.errors import LayoutWarning, MismatchError
from tfdist.optimizers import Accumulate, Compress, LocalSGD, Shard

#: Workers and accumulation steps.
CROSS = ((2, 1), *extra((3, 2), (2, 2), (3, 1)))
ONE = ((3, 2), *extra((2, 1), (2, 2), (3, 1)))
WORDS = ["ash", "birch", "cedar", "elm"]
L = keras.layers


def halve(model):
    model.set_weights([weight / 2 for weight in model.get_weights()])


def at_epoch_end(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: action())


class TestCase(oracle.TestCase):
    def model(self, steps, build=network, wrap=lambda inner: inner, **options):
        def optimizer():
            return wrap(Accumulate(sgd(), steps) if steps > 1 else sgd())

        return self.distributed(build, optimizer, **{"run_eagerly": True, **options})

    @contextlib.contextmanager
    def assertChiefIsWarned(self, *patterns):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        given = [str(each.message) for each in caught if each.category is LayoutWarning]
        self.assertLen(given, len(patterns) * self.strategy.is_chief, given)
        for message, pattern in zip(given, patterns, strict=False):
            self.assertRegex(message, pattern)


class DriftTest(TestCase):
    @workers.on_each(*CROSS)
    @workers.extra_test
    def test_g7_a_rate_callback_on_the_chief_alone(self, steps):
        for loop, wrap in (
            ("model.fit", lambda inner: inner),
            ("tfdist.fit", Shard),
            *extra(("tfdist.fit", lambda x: x), ("model.fit", lambda x: LocalSGD(x, period=2))),
        ):
            model = self.model(steps, wrap=wrap)
            lower = at_epoch_end(lambda m=model: m.optimizer.learning_rate.assign(0.01))
            given = [lower] * self.strategy.is_chief
            with self.assertRaisesRegex(
                MismatchError, "learning_rate' differs .* end of an epoch, by 0.09.* same callbacks"
            ):
                fit(loop, model, batched(table(6), 6), updates=1, epochs=2, callbacks=given)
            self.assertEqual(int(model.optimizer.iterations), 1)

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*ONE)
    def test_g7_set_weights_on_one_worker_then_a_call_on_a_batch(self, steps):
        model, (x, y) = self.model(steps, run_eagerly=False), table(6)
        calls = {"train": (x, y), "test": (x, y), "predict": (x,)}
        for name, batch in calls.items():
            getattr(model, f"{name}_on_batch")(*batch)
        if self.rank == self.size - 1:
            halve(model)
        for name, batch in calls.items():
            with self.assertRaisesRegex(
                MismatchError,
                f"{model.weights[0].path}' differs between ranks 0 and {self.size - 1} at the end "
                f"of `{name}_on_batch`",
            ):
                getattr(model, f"{name}_on_batch")(*batch)

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*ONE)
    def test_g7_no_collective_save_writes_a_state_that_differs(self, steps):
        def savers():
            yield keras.callbacks.ModelCheckpoint(self.folder / "last.keras", save_freq=steps)
            yield tfdist.callbacks.Checkpoint(self.folder, every=1)

        for saver in savers():
            model = self.model(steps)
            slot = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs, m=model: m.optimizer.variables[
                    -1
                ].assign_add([self.rank * (batch + 1 == steps)] * 3)
            )
            with self.assertRaisesRegex(MismatchError, "bias_momentum' differs .* at a save"):
                fit("model.fit", model, batched(table(24), 6), callbacks=[slot, saver])
        model = self.model(steps, wrap=Shard)
        model.train_on_batch(*table(6))
        if self.strategy.is_chief:
            halve(model)
        with self.assertRaisesRegex(MismatchError, "kernel' differs .* at a save"):
            keras.saving.save_model(model, self.folder / "last.keras")
        self.everyones("refused")
        self.assertEqual([path.name for path in self.folder.iterdir()], [".lock"])

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*ONE)
    def test_g7_a_callback_that_evaluates_hides_no_drift(self, steps):
        model = self.model(steps)
        given = [at_epoch_end(lambda: halve(model))] * self.strategy.is_chief
        given.append(at_epoch_end(lambda: model.evaluate(*table(6))))
        with self.assertRaisesRegex(MismatchError, "kernel' differs .* a call from a callback"):
            fit("model.fit", model, batched(table(6), 6), callbacks=given)

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*ONE)
    def test_g7_rounding_and_moving_statistics_are_mended_with_a_warning(self, steps):
        for index, change, message in (
            (0, 1e-6, "kernel.*rounding"),
            (4, 1, "moving_mean.*outside"),
        ):
            model = self.model(steps, lambda: network(L.BatchNormalization()))
            weight = model.weights[index]
            nudge = at_epoch_end(lambda w=weight, c=change: w.assign(w * (1 + c * self.rank)))
            with self.assertChiefIsWarned(message):
                fit("model.fit", model, batched(table(6), 6), epochs=2, callbacks=[nudge])
            self.assertSameOnAllWorkers(model.get_weights())

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*ONE)
    def test_g7_what_differs_by_design_and_a_lone_save_raise_no_alarm(self, steps):
        def build():
            rnn = L.SimpleRNN(3, "softmax", stateful=True)
            layers = L.Reshape((5, 1)), L.Dropout(0.5), rnn
            return keras.Sequential([keras.Input(batch_shape=(2, 5)), *layers])

        model, rows = self.model(steps, build), 2 * self.size
        saver = keras.callbacks.ModelCheckpoint(self.folder / "last.keras")
        with self.assertChiefIsWarned():
            model.train_on_batch(*table(rows))
            data = batched(table(rows), rows)
            fit("model.fit", model, data, callbacks=[saver] * self.strategy.is_chief)
        self.everyones("written")
        self.assertTrue((self.folder / "last.keras").exists())
        state = model.layers[-1].states[0].numpy()
        self.assertNotAllClose(*self.everyones(state.tolist())[:2])

    @workers.replicated_only("PowerSGD needs whole matrices")
    @workers.on_each((2, 1), *extra((2, 2), (3, 1), (3, 2)))
    def test_g7_methods_with_state_on_each_worker_raise_no_alarm(self, steps):
        data = batched(table(18), 6)
        for wrap in (
            Shard,
            lambda inner: Compress(inner, compression.PowerSGD(1)),
            lambda inner: LocalSGD(inner, period=2),
        ):
            with self.assertChiefIsWarned():
                model = self.model(steps, lambda: network(L.BatchNormalization()), wrap)
                saver = keras.callbacks.ModelCheckpoint(self.folder / "last.keras", save_freq=2)
                fit("model.fit", model, data, callbacks=[saver])
                model.train_on_batch(*table(6))
                model.test_on_batch(*table(6))
                fit("tfdist.fit", model, data, updates=1)
            self.assertSameOnAllWorkers(model.get_weights())

    @workers.on(2, *extra(3))
    def test_g7_the_stages_of_a_pipeline_compare_what_they_share(self):
        with tfdist.PipelineStrategy(self.size, 1).scope():
            model = oracle.compiled(lambda: network(L.Dense(4)), sgd)
        model.train_on_batch(*table(6))
        if self.rank == 1:
            model.optimizer.learning_rate = 0.5
        with self.assertRaisesRegex(MismatchError, "learning_rate' differs between ranks 0 and 1"):
            model.train_on_batch(*table(6))


class Scales(keras.Layer):
    """Computes with a number that it derives from its weight."""

    def build(self, shape):
        self.log_scale = self.add_weight((), "zeros", trainable=False)
        self.scale = 1.0

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.scale = float(np.exp(self.log_scale.numpy()))

    def call(self, x):
        return x * self.scale


class Heads(keras.Model):
    def __init__(self, names, as_keys):
        super().__init__()
        self.heads = (
            {n: L.Dense(3) for n in names} if as_keys else [L.Dense(3, name=n) for n in names]
        )

    def call(self, x):
        return sum(head(x) for head in keras.tree.flatten(self.heads))


def with_lookup(lookup):
    layers = lookup, L.Embedding(6, 3), L.Flatten(), L.Softmax()
    return keras.Sequential([keras.Input((1,), dtype="string"), *layers])


class StartTest(TestCase):
    def assertFollows(self, model, ref, steps, data):
        self.assertSame(model.predict(batched(data, 12), verbose=0), ref(tf.constant(data[0])))
        self.assertTrainsLike(
            "model.fit", model, batched(data, 12 // steps), ref, batched(data, 12), epochs=1
        )

    @workers.replicated_only("one worker has no copy of its own to read or change")
    @workers.on_each(*CROSS)
    def test_g8_what_a_layer_derives_follows_the_weights_that_the_chief_loads(self, steps):
        def build():
            return network(L.Normalization(), Scales())

        source, path = build(), self.folder / f"{self.rank}.weights.h5"
        source.layers[1].adapt(3 * np.eye(8, dtype="float32") + 1)
        source.layers[2].log_scale.assign(-1.0)
        source.save_weights(path)
        ref, model = reference(build), self.model(steps, build, run_eagerly=False)
        for each in (ref, model)[: 1 + self.strategy.is_chief]:
            each.load_weights(path)
        with self.assertChiefIsWarned():
            self.assertFollows(model, ref, steps, table(12))

    @workers.on_each(*ONE)
    @workers.extra_test
    def test_g8_the_chief_alone_adapts(self, steps):
        (x, y), words = table(12), np.array(WORDS * 3, object)[:, None]

        def with_bins():
            layers = L.Normalization(), L.Discretization(num_bins=4), L.Embedding(4, 2), L.Flatten()
            return keras.Sequential([keras.Input((5,)), *layers, L.Dense(3, "softmax")])

        for build, inputs, count in (
            (with_bins, 2 * x + 1, 2),
            (lambda: with_lookup(L.StringLookup()), words, 1),
            (lambda: with_lookup(L.TextVectorization(output_sequence_length=1)), words, 1),
        ):
            ref, model = reference(build), self.model(steps, build)
            for each in (ref, model)[: 1 + self.strategy.is_chief]:
                for layer in each.layers[:count]:
                    layer.adapt(x if isinstance(layer, L.Discretization) else inputs)
            self.assertFollows(model, ref, steps, (inputs, y))

    @workers.on_each(*ONE)
    def test_g8_what_cannot_be_copied_is_told(self, steps):
        names, (x, y) = WORDS[:: -1 if self.rank == 1 else 1], table(4)
        model = self.model(steps, lambda: with_lookup(L.StringLookup(vocabulary=names, name="id")))
        with self.assertRaisesRegex(
            MismatchError, "vocabulary .* layer 'id' differs .* sort a set"
        ):
            fit("model.fit", model, batched((np.array(WORDS)[:, None], y), 4))
        for as_keys in (False, True):
            model = self.model(steps, lambda k=as_keys: Heads(names, k))
            with self.assertRaisesRegex(MismatchError, "layer 'ash' where rank 1 has layer 'elm'"):
                model.train_on_batch(x, y)
        model = self.model(steps)
        model.layers[0].projection = np.full(3, self.rank)
        with self.assertChiefIsWarned("`projection` of layer .* each worker keeps its own"):
            model.predict(x, verbose=0)
            model.predict(x, verbose=0)

    @workers.on(2, *extra(3))
    def test_g8_names_that_are_numbered_from_another_start_are_no_difference(self):
        def build():
            return Heads([f"head_{self.rank + index}" for index in range(3)], as_keys=False)

        for _ in range(self.rank):
            L.Dense(1)
        model = self.model(1, lambda: network(build()))
        model.train_on_batch(*table(6))
        self.assertSameOnAllWorkers(model.get_weights())

    @workers.on_each(*ONE)
    def test_g14_unseeded_noise_differs_though_it_was_first_drawn_before_the_scope(self, steps):
        drawn = []

        def noisy(x):
            noise = keras.random.normal(keras.ops.shape(x))
            if tf.executing_eagerly():
                drawn.append(noise.numpy().tolist())
            return x + noise

        model = self.model(steps, lambda: network(L.Lambda(noisy, output_shape=(8,))))
        runs = []
        for _ in range(2):
            keras.utils.set_random_seed(0)
            self.assertSameOnAllWorkers(keras.random.normal((1,)).numpy())
            model.train_on_batch(*table(self.size))
            runs.append(self.everyones(drawn[-1]))
        self.assertLen(set(map(str, runs[0])), self.size)
        self.assertEqual(*runs)
