"""Rules D1-D5."""

import contextlib
import csv
import io
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfdist.loop
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table, through_both_loops
from tests.support.workers import extra
from tfdist.optimizers import Accumulate, LossScale


class Peak(keras.Metric):
    def __init__(self):
        super().__init__(name="peak")
        self.highest = self.add_variable((), "zeros", name="highest")
        self.reductions = {"highest": "max"}

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.highest.assign(keras.ops.maximum(self.highest, keras.ops.max(y_pred)))

    def result(self):
        return tf.convert_to_tensor(self.highest)


def noisy():
    return network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))


def block(loop, model, length):
    """The options that set the block length of either loop."""
    model.steps_per_execution = length
    return {"steps_per_call": length} if loop == "tfdist.fit" else {}


class MetricsTest(oracle.TestCase):
    @oracle.through("model.fit")
    def test_d1_states_are_reduced_never_results(self, loop):
        def build():
            return keras.Sequential(
                [keras.Input((3,)), keras.layers.Dense(3, "softmax", False, "identity")]
            )

        labels = np.array([[0], [1, 1, 1], []][self.rank], "int64")
        own = np.eye(3, dtype="float32")[0 * labels], labels
        data = self.strategy.distribute_datasets_from_function(lambda _: batched(own, 3))
        model = self.distributed(build, lambda: keras.optimizers.SGD(0.0), metrics=["accuracy"])
        history = fit(loop, model, data, updates=1, validation_data=data)
        self.assertEqual((history["accuracy"], history["val_accuracy"]), ([0.25], [0.25]))
        if loop == "model.fit":
            self.assertEqual([model.get_metrics_result()["accuracy"] for _ in range(2)], [0.25] * 2)

    @oracle.through("tfdist.fit")
    @workers.extra_test
    def test_d1_metrics_that_are_no_mean(self, loop):
        def metrics():
            m = keras.metrics
            stock = m.AUC(num_thresholds=9), m.Precision(), m.RootMeanSquaredError(), m.R2Score()
            return [*stock, m.F1Score("macro", name="f1"), m.OneHotMeanIoU(3, name="iou"), Peak()]

        def named(each):
            for index, metric in enumerate(each):
                metric.name = f"metric_{index}"
            return each

        x, y = table(13)
        data = batched((x, np.eye(3, dtype="float32")[y]), 6)
        model, ref = (
            make(network, sgd, "categorical_crossentropy", metrics=named(metrics()))
            for make in (self.distributed, reference)
        )
        self.assertTrainsLike(loop, model, data, ref, data, epochs=1, validation_data=data)

    @workers.on(1, 3, *extra(2))
    def test_d2_each_validation_row_counts_once(self):
        still = {"optimizer": lambda: keras.optimizers.SGD(0.0), "metrics": ["accuracy"]}
        model, ref = self.distributed(**still), reference(**still)
        for size, rows in ((2, 97), (1, 96), (3, 1)):
            data = batched(table(rows), 16)
            expected = ref.evaluate(data, verbose=0, return_dict=True)
            self.assertSame(model.evaluate(data, verbose=0, return_dict=True), expected)
            if self.size not in (size, *extra(1, 2, 3)):
                continue  # each call of `tfdist.fit` traces anew
            history = tfdist.fit(model, data, steps=1, validation_data=data)
            self.assertSame({key: history.history[f"val_{key}"][0] for key in expected}, expected)
            self.assertEqual(history.validation_rows, [rows])

    @oracle.through("tfdist.fit")
    @workers.extra_test
    def test_d3_stock_callbacks(self, loop):
        def callbacks(name):
            return [
                keras.callbacks.SwapEMAWeights(),
                keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
                keras.callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True),
                keras.callbacks.CSVLogger(self.folder / name, append=True),
            ]

        data, held_out = table(16), batched(table(7, seed=1), 4)
        model = self.distributed(network, lambda: LossScale(Accumulate(sgd(use_ema=True), 2)))
        ref = reference(network, lambda: sgd(use_ema=True))
        options = {"epochs": 9, "updates": 2, "validation_data": held_out}
        history = fit(loop, model, batched(data, 4), callbacks=callbacks("log.csv"), **options)
        mine = callbacks(f"ref-{self.rank}.csv")
        self.assertSame(history, fit("model.fit", ref, batched(data, 8), callbacks=mine, **options))
        self.assertSame(history["learning_rate"], [0.1, 0.1, 0.05, 0.025])
        self.assertSameState(model, ref)
        self.everyones("written")
        rows = list(csv.DictReader((self.folder / "log.csv").read_text().splitlines()))
        self.assertSame([float(row["val_loss"]) for row in rows], history["val_loss"])

    @through_both_loops
    def test_d3_one_worker_stops_all_at_the_same_step(self, loop):
        class Stop(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                self.model.stop_training = batch == 2

        model = self.distributed()
        mine = [Stop()] if self.rank == self.size - 1 else []
        options = block(loop, model, 1)
        history = fit(
            loop, model, batched(table(30), 3), updates=10, epochs=2, callbacks=mine, **options
        )
        self.assertEqual((int(model.optimizer.iterations), len(history["loss"])), (3, 1))

    @workers.on(2, *extra(3))
    def test_d3_one_progress_bar(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self.distributed().fit(*table(8))
        self.assertEqual("loss" in output.getvalue(), self.strategy.is_chief)

    @workers.on(2)
    @workers.extra_test
    def test_d4_evaluation_does_not_disturb_tfdist_fit(self):
        held_out = batched(table(11, seed=1), 4)

        def run(**options):
            model = self.distributed(noisy, metrics=["accuracy"])
            data = tf.data.Dataset.from_tensor_slices(table(42)).shuffle(42, seed=3).batch(6)
            return model, tfdist.fit(model, data, steps=20, **options)

        undisturbed, whole = run()
        model, history = run(validation_data=held_out, eval_every=3)
        self.assertIdentical(oracle.state(model), oracle.state(undisturbed))
        self.assertEqual(history.steps, [3, 6, 9, 12, 15, 18, 20])
        for key, (value,) in whole.history.items():
            self.assertSame(np.average(history.history[key], weights=[3] * 6 + [2]), value)

        weights = []
        keep = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: weights.append(keep.model.get_weights())
        )
        _, without = run(eval_every=3, callbacks=[keep])
        self.assertIdentical(
            without.history, {key: history.history[key] for key in without.history}
        )
        for index, then in enumerate(weights):
            model.set_weights(then)
            for key, value in model.evaluate(held_out, verbose=0, return_dict=True).items():
                self.assertSame(history.history[f"val_{key}"][index], value)

    @workers.on(2, *extra(3))
    def test_d4_evaluation_does_not_disturb_model_fit(self):
        results = []
        for held_out in (None, batched(table(11, seed=1), 4)):
            model = self.distributed(noisy)
            data = tf.data.Dataset.from_tensor_slices(table(30)).shuffle(30, seed=3).batch(6)
            history = fit("model.fit", model, data, epochs=4, validation_data=held_out)
            results.append((history["loss"], oracle.state(model)))
        self.assertIdentical(*results)
        self.assertSame(history["val_loss"][-1], model.evaluate(held_out, verbose=0))

    @oracle.through("tfdist.fit")
    @workers.extra_test
    def test_d5_block_length_changes_nothing(self, loop):
        class Counting(keras.Sequential):
            def train_step(self, data):
                traces.append(1)
                return super().train_step(data)

        results = []
        for length in (1, 16):
            traces = []
            model = self.distributed(lambda: Counting([keras.Input((5,)), *noisy().layers]))
            options = block(loop, model, length)
            history = fit(loop, model, batched(table(298), 6), updates=50, epochs=2, **options)
            self.assertEqual((int(model.optimizer.iterations), len(traces)), (100, 1))
            results.append((history, oracle.state(model)))
        self.assertIdentical(*results)

    @workers.on(2)
    def test_d5_steps_per_epoch_is_not_overshot(self):
        data = batched(table(60), 3).repeat()
        model = self.distributed(steps_per_execution=16)
        self.assertTrainsLike("model.fit", model, data, reference(), data, steps_per_epoch=18)
        self.assertEqual((int(model.optimizer.iterations), model.steps_per_execution), (36, 16))

    @workers.on(2)
    def test_training_and_evaluation_run_in_one_call_of_one_trace(self):
        traces, events = [], []

        class Spy(keras.Layer):
            def call(self, x, training=False):
                traces.append(training)

                def note():
                    events.append(("train" if training else "test", len(calls)))

                with tf.control_dependencies([tf.numpy_function(note, [], [])]):
                    return tf.identity(x)

            def compute_output_shape(self, shape):
                return shape

        model, calls = self.distributed(lambda: network(Spy())), []
        stock = tfdist.loop._Graph.__call__

        def counted(graph, segments):
            calls.append(segments)
            return stock(graph, segments)

        with mock.patch.object(tfdist.loop._Graph, "__call__", counted):
            data = batched(table(12), 4)  # it starts again twice, inside the graph too
            history = tfdist.fit(model, data, steps=7, validation_data=data.take(2), eval_every=3)
        pattern = ["train"] * 3 + ["test"] * 2
        self.assertEqual(
            events, [(kind, len(calls)) for kind in [*pattern, *pattern, *pattern[2:]]]
        )
        self.assertEqual(traces, [False, True, False])  # the first builds the model
        self.assertLen(history.history["val_loss"], 3)
