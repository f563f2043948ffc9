"""Rules G4, G5 and G6."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import oracle, twins, workers
from tests.support.twins import network, on_layouts, table
from tfdist.errors import MismatchError
from tfdist.optimizers import Accumulate, LossScale


class Count(keras.Metric):
    def __init__(self, name, make=None, start=0):
        super().__init__(name=name)
        self.start = start
        first = keras.initializers.Constant(start)
        self.count = make(start) if make else self.add_variable((), first, "int32")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.count.assign_add(tf.cast(tf.reduce_sum(y_true), tf.int32))

    def reset_state(self):
        self.count.assign(self.start)

    def result(self):
        return tf.cast(self.count, tf.float32)


class NeverReset(Count):
    def reset_state(self):
        pass


class Costs(keras.Metric):
    def __init__(self):
        super().__init__(name="cost")
        self.table = self.add_variable((2, 2), keras.initializers.Constant([[0, 1], [5, 0]]))
        self.counts = self.add_variable((2, 2), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        pairs = y_true[:, 0], tf.round(y_pred[:, 0])
        self.counts.assign_add(tf.math.confusion_matrix(*pairs, 2, dtype=tf.float32))

    def reset_state(self):
        self.counts.assign(tf.zeros((2, 2)))

    def result(self):
        return tf.reduce_sum(self.table * self.counts) / tf.reduce_sum(self.counts)


class Highest(keras.Metric):
    """It declares no reduction."""

    def __init__(self):
        super().__init__(name="highest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(y_pred)))

    def result(self):
        return tf.identity(self.value)


def root_of_batch(y, p):
    return tf.sqrt(tf.reduce_mean((y - p) ** 2))


def unusual_metrics():
    counts = Count("plain", tf.Variable), Count("prior", start=3), NeverReset("all")
    return [*counts, Costs(), Highest(), root_of_batch, keras.metrics.TruePositives(name="hits")]


class Logging(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        self.outside[0].update_state(y, y_pred)
        return logs | {
            "perplexity": tf.exp(logs["loss"]),
            "cast": tf.cast(logs["hits"], tf.float64),
            "outside": self.outside[0].result(),
            "mixed": logs["loss"] / tf.reduce_sum(y_pred),
        }


class Keeps(twins.Through):
    """Adds a variable to its outputs, and sets it to `rule(the variable, the inputs)`."""

    def __init__(self, rule, kind="float32", aggregation="none", shape=(4,), **options):
        super().__init__(**options)
        self.rule = rule
        self.kept = self.add_weight(
            shape, "zeros", kind, trainable=False, autocast=False, aggregation=aggregation
        )

    def call(self, x, training=False):
        outputs = x + 0.02 * tf.reduce_mean(tf.cast(self.kept, x.dtype))
        if training or not self.trainable:
            self.kept.assign(self.rule(self.kept.value, tf.stop_gradient(x)))
        return outputs


def wins(old, x):
    return old + tf.reduce_sum(tf.one_hot(tf.argmax(x, 1), 4, dtype=old.dtype), 0)


def keeping_layers():
    return [
        Keeps(wins, "int32", "sum"),
        Keeps(lambda old, x: old + 1, "int64"),
        Keeps(lambda old, x: 0.5 * old + 0.5 * tf.reduce_mean(x, 0)),
        Keeps(lambda old, x: 0.5 * old + 0.1 * tf.reduce_sum(x, 0)),
        Keeps(lambda old, x: tf.maximum(old, tf.reduce_max(x, 0))),
        Keeps(lambda old, x: 0.9 * old + tf.reduce_mean(x**2, 0), trainable=False),
    ]


def descend(model, data, *optimizers):
    with tf.GradientTape() as tape:
        outputs = model(data[0], training=True)
        loss = model.compute_loss(*data, outputs)
    gradients, weights = tape.gradient(loss, model.trainable_variables), model.trainable_variables
    for index, optimizer in enumerate(optimizers):
        optimizer.apply(gradients[index :: len(optimizers)], weights[index :: len(optimizers)])
    return outputs


class WithTeacher(keras.Model):
    """After each update it moves a mean of its outputs, and an average of a weight."""

    def __init__(self, *args):
        super().__init__(*args)
        self.centre = self.add_weight((3,), "zeros", trainable=False)
        self.teacher = self.add_weight((4, 3), "zeros", trainable=False)

    def train_step(self, data):
        outputs = descend(self, data, self.optimizer)
        self.centre.assign(0.5 * self.centre + 0.5 * tf.reduce_mean(outputs, 0))
        self.teacher.assign(0.5 * self.teacher + 0.5 * self.get_layer("last").kernel)
        return {"centre": tf.reduce_sum(self.centre), "updates": self.optimizer.iterations}


class LogsAndStateTest(twins.TestCase):
    @on_layouts()
    @workers.extra_test
    def test_g4_g5_logs_come_from_whole_states(self, window):
        def build():
            model = network(kind=Logging)
            vars(model)["outside"] = [keras.metrics.MeanAbsoluteError()]
            return model

        self.assertAsOnOneDevice(
            build, window, metrics=unusual_metrics, read=lambda model: model.outside[0].result()
        )

    @workers.extra_test
    @workers.on(2, 3)
    def test_g5_eagerly_and_in_tfdist_fit(self):
        def metrics():
            return unusual_metrics()[:4]

        history, *_ = self.assertAsOnOneDevice(network, metrics=metrics, run_eagerly=True)
        model, data = (
            self.distributed(network, oracle.sgd, "mse", metrics=metrics()),
            oracle.batched(table(), 12),
        )
        ours = oracle.fit("tfdist.fit", model, data, updates=3, epochs=2, validation_data=data)
        self.assertSame(ours, history)

    @workers.on(2)
    def test_g5_a_callback_that_resets_a_metric(self):
        histories = []
        for make in (self.distributed, oracle.reference):
            metric = NeverReset("all")
            reset = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs, m=metric: batch == 0 and m.count.assign(7)
            )
            model = make(network, oracle.sgd, "mse", metrics=[metric])
            data = oracle.batched(table(), 12)
            histories.append(oracle.fit("model.fit", model, data, epochs=2, callbacks=[reset]))
        self.assertSame(*histories)

    @workers.on(2)
    def test_g4_a_metric_that_cannot_be_read_is_told(self):
        class Median(Highest):
            def update_state(self, y_true, y_pred, sample_weight=None):
                self.value.assign(tf.sort(y_pred[:, 0])[tf.shape(y_pred)[0] // 2])

        told = "the states of metric 'highest' are summed"
        self.assertAsOnOneDevice(network, metrics=lambda: [Median()], told=told, epochs=1)

    @on_layouts()
    def test_g6_all_state_moves_together(self, window):
        self.assertAsOnOneDevice(lambda: network(*keeping_layers()), window)

    @workers.on(2)
    @workers.extra_test
    def test_g6_in_a_pipeline(self):
        pipeline = tfdist.PipelineStrategy(2, 3)
        self.assertAsOnOneDevice(lambda: network(*keeping_layers()), strategy=pipeline)

    @on_layouts()
    @workers.extra_test
    def test_g6_state_that_changes_after_the_update(self, window):
        self.assertAsOnOneDevice(functools.partial(network, kind=WithTeacher), window)

    @workers.on_each((2, "list"), *workers.extra((3, "closure"), (2, "closure")))
    @workers.extra_test
    def test_g6_two_accumulating_optimizers(self, held):
        def build():
            is_ours = tf.distribute.has_strategy()
            both = [Accumulate(oracle.sgd(), 2) if is_ours else oracle.sgd() for _ in range(2)]

            class Halves(keras.Model):
                def train_step(self, data):
                    return {"mean": tf.reduce_mean(descend(self, data, *both))}

            model = network(keeping_layers()[2], kind=Halves)
            model.both = both if held == "list" else None
            return model

        options = {"optimizer": lambda: None}
        halves = {"batch": lambda data, size: oracle.batched(data, 6)}
        ours, theirs = (
            self.trained(build, 1, **options, **halves),
            self.trained(build, None, **options),
        )
        self.assertSame(ours, theirs)

    @workers.on(2)
    @workers.extra_test
    def test_g6_a_skipped_update_leaves_no_trace(self):
        x, y = table(36)
        y[12:18] = np.nan
        good = tuple(np.delete(each, range(12, 24), 0) for each in (x, y))

        def build():
            return network(*keeping_layers()[:5])

        options = {"epochs": 1, "metrics": lambda: [root_of_batch]}
        history, *ours = self.trained(
            build, 2, data=(x, y), optimizer=lambda: LossScale(oracle.sgd()), **options
        )
        expected, *theirs = self.trained(build, None, data=good, **options)
        self.assertSame(ours, theirs)
        self.assertSame(history["root_of_batch"], expected["root_of_batch"])

    @workers.in_turn("queue", *workers.extra("first batch", "float8"))
    def test_g6_what_no_mean_or_sum_gives_is_told(self, case):
        class Shifts(twins.Through):
            def build(self, shape):
                self.shift = self.add_weight((4,), "zeros", name="shift")

            def call(self, x, training=False):
                if training:
                    self.shift.assign(tf.where(self.shift == 0, tf.reduce_mean(x, 0), self.shift))
                return x - self.shift

        def quantized():
            model = network()
            model.quantize("float8")
            return model

        queue = functools.partial(Keeps, lambda old, x: tf.concat([x, old], 0)[:12], shape=(12, 4))
        build, told = {
            "queue": (lambda: network(queue(name="bank")), "'bank/.*' gets the mean"),
            "first batch": (lambda: network(Shifts()), "sets the trained weight '.*shift'"),
            "float8": (quantized, "is set to its gradient"),
        }[case]
        has_copies = case == "first batch" and not workers.IS_SHARDED
        drifts = self.assertRaises(MismatchError) if has_copies else contextlib.nullcontext()
        with self.recording_warnings() as warned, drifts:
            self.distributed(build, oracle.sgd, "mse").train_on_batch(*table(12))
        self.assertRegex("\n".join(self.everyones(warned)[0]), told)
