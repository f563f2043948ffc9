"""Rule G13, ragged input of rule G10, and what a program is told about its calls."""

import contextlib
import gc
import io
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra
from tfdist.errors import MismatchError
from tfdist.optimizers import Accumulate

#: Workers and accumulation steps.
CROSS = ((2, 2), *extra((2, 1), (3, 2), (3, 1)))


def accumulating(steps):
    return lambda: Accumulate(sgd(), steps) if steps > 1 else sgd()


class Blocks(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.ends = {"train": [], "test": [], "predict": []}

    def on_train_batch_end(self, batch, logs=None):
        self.ends["train"].append(batch + 1)

    def on_test_batch_end(self, batch, logs=None):
        self.ends["test"].append(batch + 1)

    def on_predict_batch_end(self, batch, logs=None):
        self.ends["predict"].append(len(logs["outputs"]))


class Bags(keras.Model):
    """Uses what only a ragged tensor has."""

    def __init__(self):
        super().__init__()
        start = keras.initializers.RandomNormal(seed=1)
        self.embedding = keras.layers.Embedding(9, 4, start)
        self.head = keras.layers.Dense(3, "softmax", kernel_initializer=start)

    def call(self, ids):
        rows = self.embedding(ids.values)
        return self.head(tf.math.unsorted_segment_sum(rows, ids.value_rowids(), ids.nrows()))


class CallsTest(oracle.TestCase):
    @workers.on_each((3, 2), *extra((2, 1), (2, 2), (3, 1)))
    @workers.extra_test
    def test_g13_blocks_keep_their_length_and_end_at_the_limit(self, steps):
        data, held_out, blocks = table(132), batched(table(60, 1), 6), Blocks()
        model = self.distributed(network, accumulating(steps), steps_per_execution=5 * steps)
        ref, limits = reference(), {"epochs": 2, "validation_data": held_out, "validation_steps": 7}
        expected = fit("model.fit", ref, batched(data, 6), steps_per_epoch=11, **limits)
        history = fit(
            "model.fit",
            model,
            batched(data, 6 // steps),
            steps_per_epoch=11 * steps,
            callbacks=[blocks],
            **limits,
        )
        self.assertEqual(blocks.ends["train"], [5 * steps, 10 * steps, 11 * steps] * 2)
        self.assertEqual(blocks.ends["test"], ([5, 7] if steps == 1 else [7]) * 2)
        self.assertSame(history["loss"], expected["loss"])
        self.assertSame(history["val_loss"], expected["val_loss"])
        self.assertSameState(model, ref)

        model.steps_per_execution = 2
        outputs = model.predict(held_out, steps=3, callbacks=[blocks], verbose=0)
        self.assertEqual((blocks.ends["predict"], model.steps_per_execution), ([12, 6], 2))
        self.assertSame(outputs, ref(table(60, 1)[0][:18]))

    @workers.on(1)
    def test_g13_a_resume_may_fall_inside_a_block(self):
        def run(length, *callbacks):
            model = self.distributed(steps_per_execution=length, run_eagerly=True)
            given = [tfdist.callbacks.Checkpoint(self.folder / "run"), *callbacks]
            fit("model.fit", model, data, epochs=2, steps_per_epoch=5, callbacks=given)
            return model

        data, ref, blocks = batched(table(20), 2), reference(), Blocks()
        stop = keras.callbacks.LambdaCallback()
        stop.on_train_batch_end = lambda batch, logs: setattr(
            stop.model, "stop_training", batch == 1
        )
        run(1, stop)
        fit("model.fit", ref, data)
        self.assertSameState(run(3, blocks), ref)
        self.assertEqual(blocks.ends["train"], [3, 5, 3, 5])

    @workers.on_each(
        (2, 2, "model.fit"), *extra((3, 1, "model.fit"), (2, 1, "tfdist.fit"), (3, 2, "tfdist.fit"))
    )
    @workers.extra_test
    def test_g10_ragged_input_to_a_model_that_is_not_built(self, steps, loop):
        ids = tf.RaggedTensor.from_row_lengths(np.arange(30) % 9, [1, 2, 3, 4] * 3)
        data, options = (ids, table(12)[1]), {"metrics": ["accuracy"]}
        model, ref = (
            self.distributed(Bags, accumulating(steps), **options),
            reference(Bags, **options),
        )
        held_out = {"validation_data": batched(data, 5)}
        self.assertTrainsLike(
            loop, model, batched(data, 6 // steps), ref, batched(data, 6), **held_out
        )
        self.assertNotAllClose(model.get_weights()[0], ref.embedding.embeddings_initializer((9, 4)))

    @workers.on(2, *extra(3))
    def test_a_call_on_the_chief_alone_is_named_at_once(self):
        model, (x, y) = self.distributed(run_eagerly=True), table(6)
        for others, name in (
            (lambda: model.fit(x, y), "`fit`"),
            (lambda: self.distributed(), "the creation of a variable"),
            (lambda: tfdist.fit(model, batched((x, y), 3), steps=1), "the distribution"),
        ):
            with self.assertRaisesRegex(MismatchError, f"0 is at `predict`.* rank 1 is at {name}"):
                model.predict(x) if self.strategy.is_chief else others()
        predict = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.predict(x))
        with self.assertRaisesRegex(MismatchError, r"`predict`.*end of an epoch.*`model\(x\)`"):
            model.fit(x, y, verbose=0, callbacks=[predict] * self.strategy.is_chief)

    @workers.on(2)
    def test_clearing_keras_state_leaves_the_scope_open(self):
        with self.strategy.scope():
            keras.backend.clear_session(free_memory=False)
            self.assertIs(tf.distribute.get_strategy(), self.strategy)
            keras.utils.set_random_seed(self.rank)
            model = network()
        self.assertFalse(tf.distribute.has_strategy())
        self.assertSameOnAllWorkers(model.get_weights())

    @workers.on(2)
    def test_only_the_chief_shows_the_bar_of_adapt(self):
        keras.backend.clear_session(free_memory=False)
        tfdist.DataParallelStrategy(timeout=self.strategy.transport.timeout)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            keras.layers.Normalization().adapt(batched(table(4)[0], 2))
        self.assertEqual(bool(printed.getvalue()), self.strategy.is_chief)

    @workers.on(1)
    def test_many_models_are_no_retracing(self):
        with mock.patch.object(tf.get_logger(), "warning") as warning:
            for _ in range(6):
                with self.strategy.scope():
                    model = keras.Sequential([keras.Input((5,)), keras.layers.ReLU()])
                model.predict_on_batch(table(2)[0])
        self.assertEmpty([call for call in warning.call_args_list if "retracing" in str(call)])

    @workers.on(2)
    def test_a_model_that_is_dropped_is_freed(self):
        model, data = self.distributed(network, accumulating(2)), batched(table(8), 4)
        graphs = {id(each) for each in gc.get_objects() if isinstance(each, tf.Graph)}
        fit("model.fit", model, data)
        alive = [weakref.ref(model), weakref.ref(model.optimizer)]
        del model
        for _ in range(3):  # a graph frees the functions that it calls only once it is gone
            gc.collect()
        self.assertEqual([each() for each in alive], [None, None])
        left = [g for g in gc.get_objects() if isinstance(g, tf.Graph) and id(g) not in graphs]
        self.assertEmpty([getattr(each, "name", each) for each in left])
