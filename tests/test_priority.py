"""Across hosts, gradients leave during the backward pass and weights return during the next."""

import contextlib
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import links, oracle, workers
from tests.support.oracle import batched, network, reference, sgd, table
from tfdist.engine import priority
from tfdist.optimizers import Accumulate, LocalSGD, LossScale, Shard, ownership
from tfdist.optimizers.shard import shards_of

BOTH = "mpi", "tensorflow"


def deep():
    return network(layers.Dense(8, "tanh", kernel_regularizer="l2"), layers.Dense(8, "tanh"))


class Noted(keras.Layer):
    """Notes when each pass gets here. It has no state, so the graph may run it at any time."""

    def __init__(self, events):
        super().__init__()
        self.note = lambda name: events.append(name)

    def call(self, x):
        def noted(name, value):
            def note(value):
                self.note(name)
                return value

            result = tf.numpy_function(note, [value], value.dtype, stateful=False)
            return tf.ensure_shape(result, value.shape)

        @tf.custom_gradient
        def both(x):
            return noted("forward", x), lambda dy: noted("backward", dy)

        return both(x) if tf.inside_function() else x

    def compute_output_shape(self, shape):
        return shape


class ScoresAfterUpdating(keras.Sequential):
    def train_step(self, data):
        logs = super().train_step(data)
        return {**logs, "after": tf.reduce_mean(self(data[0])[:, 0])}


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append([weight.numpy() for weight in self.model.weights])


class PriorityTest(oracle.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(ownership, "_SPREAD_FROM", 16))

    def across_hosts(self):
        return links.as_across_hosts(self.strategy.transport)

    @contextlib.contextmanager
    def noting(self, events):
        """Notes the start of each reduction, and the end of each gather."""
        transport = self.strategy.transport

        def begin(what, calls, is_awaited=False, stock=transport._begin):
            wait = stock(what, calls, is_awaited)
            events.extend(["sent"] * (not is_awaited and "reduce" in what))
            return lambda: (
                wait(),
                events.extend(["arrived"] * (not is_awaited and "gather" in what)),
            )

        with self.across_hosts(), mock.patch.object(transport, "_begin", begin):
            yield

    @workers.on_each(
        (2, "model.fit"), (3, "tfdist.fit"), transports=("mpi", *workers.extra(BOTH[1]))
    )
    @workers.extra_test
    def test_the_weights_and_logs_of_one_device(self, loop):
        data, ref = table(22), reference(deep)
        options = {"epochs": 2, "validation_data": batched(table(5, 1), 5)}
        expected = oracle.fit("model.fit", ref, batched(data, 8), **options)
        with self.across_hosts():
            model = self.distributed(deep, lambda: LossScale(Shard(Accumulate(sgd(), 2))))
            history = oracle.fit(loop, model, batched(data, 4), updates=3, **options)
            self.assertTrue(priority.may_be_behind(model))
            self.assertSame([weight.numpy() for weight in model.weights], ref.get_weights())
        self.assertSame(history, expected)

    @workers.on(2, transports=BOTH)
    @workers.extra_test
    def test_a_skipped_update_and_a_callback_on_one_worker_see_whole_updates(self):
        (x, y), recorders = table(16), [Recorder(), Recorder()]
        x[9] = np.nan
        ref = reference(network, lambda: keras.optimizers.LossScaleOptimizer(sgd()))
        oracle.fit("model.fit", ref, batched((x, y), 4), callbacks=recorders[:1])
        with self.across_hosts():
            model = self.distributed(network, lambda: LossScale(Shard(sgd())))
            mine = recorders[1:] * self.rank
            oracle.fit("model.fit", model, batched((x, y), 4), callbacks=mine)
            self.assertSame(model.get_weights(), ref.get_weights())
            self.assertSame(recorders[1].seen, recorders[0].seen * self.rank)
            for each in (model, ref):
                each.train_on_batch(x[:4], y[:4])
            self.assertSame([weight.numpy() for weight in model.weights], ref.get_weights())

    @workers.on(2)
    def test_a_step_that_uses_its_new_weights_gets_them(self):
        def build():
            return ScoresAfterUpdating(network().layers)

        data, ref = batched(table(12), 4), reference(lambda: _built(build()))
        with self.across_hosts():
            model = self.distributed(lambda: _built(build()), lambda: Shard(sgd()))
            history = oracle.fit("model.fit", model, data)
        self.assertSame(history, oracle.fit("model.fit", ref, data))
        self.assertSame(model.get_weights(), ref.get_weights())

    @workers.on(2)
    def test_a_checkpoint_between_two_batches_holds_the_whole_update(self):
        data, ref = batched(table(16), 4), reference()
        oracle.fit("model.fit", ref, data.take(3))
        with self.across_hosts():
            model = self.distributed(network, lambda: Shard(sgd()))
            saving = tfdist.callbacks.Checkpoint(self.folder, every=3)
            behind = []

            def capture(*args, stock=saving.capture):
                behind.append(shards_of(model.optimizer).is_behind)
                return stock(*args)

            with mock.patch.object(saving, "capture", capture):
                oracle.fit("model.fit", model, data, callbacks=[saving])
        self.assertEqual(behind, [True, False])
        self.everyones("written")
        if self.strategy.is_chief:
            (self.folder / "ckpt-4.npz").unlink()
        self.everyones("removed")
        loaded = self.distributed(network, lambda: Shard(sgd()))
        tfdist.checkpoint.load(self.folder, loaded)
        self.assertSame(loaded.get_weights(), ref.get_weights())

    @workers.on(2)
    def test_an_input_that_looks_at_the_model_sees_the_whole_update(self):
        (x, y), seen = table(8), []

        class Mining(keras.utils.PyDataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return x[4 * index :][:4], y[4 * index :][:4]

            def on_epoch_end(self):
                seen[:] = [weight.numpy() for weight in model.weights]

        with self.across_hosts():
            model = self.distributed(network, lambda: Shard(sgd()))
            oracle.fit("model.fit", model, Mining())
            self.assertSame(seen, model.get_weights())

    @workers.on(2)
    def test_an_exception_that_leaves_an_update_unfinished_is_told(self):
        class Interrupting(keras.callbacks.Callback):
            LEAVES_WEIGHTS_ALONE = True

            def on_train_batch_end(self, batch, logs=None):
                raise KeyboardInterrupt

        data, ref = batched(table(8), 4), reference()
        oracle.fit("model.fit", ref, data.take(1))
        with self.across_hosts(), warnings.catch_warnings(record=True, action="always") as told:
            model = self.distributed(network, lambda: Shard(sgd()))
            with self.assertRaises(KeyboardInterrupt):
                oracle.fit("model.fit", model, data, callbacks=[Interrupting()])
            self.assertSame(model.get_weights(), ref.get_weights())
        self.assertEqual(sum("latest update" in str(w.message) for w in told), self.rank == 0)

    @workers.on(2)
    def test_an_exchange_inside_a_branch(self):
        data, ref = batched(table(8), 4), reference(deep)
        with self.across_hosts():
            model = self.distributed(deep, lambda: LocalSGD(sgd(), 2, warmup_steps=2))
            oracle.fit("model.fit", model, data)
            oracle.fit("model.fit", ref, data)
            self.assertSame(model.get_weights(), ref.get_weights())

    @workers.on_each((2, "Shard"), *workers.extra((2, "Accumulate"), (2, "fsdp")))
    def test_messages_move_between_the_layers(self, kind):
        events = []

        def build():
            pairs = [(layers.Dense(8, use_bias=False), Noted(events)) for _ in range(8)]
            return network(*(layer for pair in pairs for layer in pair))

        wrappers = {"Shard": Shard, "Accumulate": lambda inner: Accumulate(inner, 2)}
        wrap = wrappers.get(kind, lambda inner: inner)
        strategy = tfdist.MeshStrategy(fsdp=2 if kind == "fsdp" else 1, min_shard_size=0)
        with self.noting(events):
            with strategy.scope():
                model = oracle.compiled(build, lambda: wrap(sgd()))
            events.clear()
            with mock.patch.object(priority, "_needs_new_weights", return_value=False):  # `Noted`
                oracle.fit("model.fit", model, batched(table(8), 4))
        last = " ".join(events[len(events) - events[::-1].index("forward") - 1 :])
        self.assertGreaterEqual(last.count("backward sent") + last.count("arrived sent"), 5)
        self.assertIn("sent backward", last.replace(" arrived", ""))
        if kind != "Accumulate":
            self.assertGreaterEqual(" ".join(events).count("forward arrived"), 6)

    @workers.on_each(
        (2, False), *workers.extra((3, True)), transports=("mpi", *workers.extra(BOTH[1]))
    )
    @workers.extra_test
    def test_fully_sharded_with_collectives_of_the_model(self, recompute):
        def build():
            tied = layers.Dense(8, "tanh")
            x = tied(layers.Dense(8, "tanh")(given := keras.Input((5,))))
            x = layers.BatchNormalization(synchronized=True)(layers.Dense(8, "tanh")(x))
            return keras.Model(given, layers.Dense(3, "softmax")(tied(x)))

        data, ref = batched(table(11), 6), reference(build)
        options = {"recompute": recompute, "transport": self.strategy.transport.name}
        with self.across_hosts():
            with tfdist.FullyShardedStrategy(min_shard_size=0, **options).scope():
                model = oracle.compiled(build, sgd)
            self.assertSame(
                oracle.fit("model.fit", model, data), oracle.fit("model.fit", ref, data)
            )
            self.assertSame(model.get_weights(), ref.get_weights())


def _built(model):
    model.build((None, 5))
    return model
