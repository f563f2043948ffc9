"""E3 and E4, through `tfdist.callbacks.Checkpoint`."""

import errno
import os
import signal
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import commands, oracle, workers
from tests.support.workers import extra
from tfdist import files
from tfdist.callbacks import Checkpoint
from tfdist.checkpoint import file, folder
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, LocalSGD, LossScale
from tfdist.runtime import cluster

UPDATES, EPOCHS = 5, 4  # each epoch has 9 batches, so its last window is short
HALVING = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


class At(keras.callbacks.Callback):
    """Acts once, before the update that follows so many."""

    def __init__(self, updates, action):
        super().__init__()
        self._updates, self._action = updates, action

    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self._updates:
            self._updates = None
            self._action()


def data():
    """Seeded shuffling and augmentation, both of which keep a state."""
    noise = tf.random.Generator.from_seed(2)
    rows = tf.data.Dataset.from_tensor_slices(oracle.table(52)).shuffle(52, seed=1).batch(6)
    return rows.map(lambda x, y: (x + noise.normal(tf.shape(x)), y))


def noisy():
    return oracle.network(keras.layers.Dropout(0.3), keras.layers.BatchNormalization())


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.network, self.other = oracle.network(), keras.optimizers.Adam(0.1)

    def call(self, x):
        return self.network(x)

    def train_step(self, data):
        for optimizer, variables in (self.optimizer, self.weights), (self.other, self.weights[2:]):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            optimizer.apply(tape.gradient(loss, variables), variables)
        return {"loss": loss}


def wrapped():
    return LossScale(Accumulate(oracle.sgd(), 2), growth_interval=3)


LAYOUTS = {
    "replicas": (lambda: tfdist.DataParallelStrategy(timeout=120), wrapped),
    "local": (lambda: tfdist.DataParallelStrategy(timeout=120), lambda: LocalSGD(wrapped(), 3)),
    "stages": (lambda: tfdist.PipelineStrategy(2, 2, timeout=120), wrapped),
}


class ResumingTest(oracle.TestCase):
    def model(self, layout, build=noisy, **options):
        strategy, optimizer = LAYOUTS[layout]
        with strategy().scope():
            return oracle.compiled(build, optimizer, metrics=["accuracy"], **options)

    def fit(self, loop, model, *callbacks):
        options = {"steps_per_call": 1} if loop == "tfdist.fit" else {}
        callbacks = [*callbacks, HALVING]
        return oracle.fit(
            loop, model, data(), updates=UPDATES, epochs=EPOCHS, callbacks=callbacks, **options
        )

    def place(self):
        """Only the chief has the disk."""
        return self.folder / "run" if self.rank == 0 else "/proc/nowhere"

    def saved(self):
        self.everyones("the chief is done")
        return list(folder.numbered(self.folder / "run"))

    @workers.on_each(
        (2, "replicas", "model.fit"),
        (2, "stages", "tfdist.fit"),
        *extra(
            (2, "local", "tfdist.fit"), (3, "replicas", "tfdist.fit"), (2, "stages", "model.fit")
        ),
    )
    @workers.extra_test
    def test_e3_resuming_is_exact(self, layout, loop):
        undisturbed, resumed = self.model(layout), self.model(layout)
        history = self.fit(loop, undisturbed, Checkpoint(self.place(), every=7))
        self.assertEqual(self.saved(), [7, 14, 20])
        end = file.read(self.folder / "run/ckpt-20.npz")
        if self.everyones("all have read it") and self.rank == 0:  # as if killed at any later point
            (self.folder / "run/ckpt-20.npz").rename(
                self.folder / "run/.draft-01234567.ckpt-20.npz"
            )
            os.truncate(self.folder / "run/ckpt-14.npz", 900)
        rest = self.fit(loop, resumed, Checkpoint(self.place(), every=7, keep=2))
        self.assertEqual(self.saved(), [14, 20])
        again = file.read(self.folder / "run/ckpt-20.npz")
        self.assertIdentical([again.weights, again.state], [end.weights, end.state])
        self.assertSame(rest, history)
        self.assertEmpty(list(self.folder.glob("run/.draft*")))

    @workers.on_each((2, "stages"), *extra((2, "replicas"), (3, "replicas")))
    @workers.extra_test
    def test_e4_a_job_that_one_worker_stops_goes_on_in_another_layout(self, layout):
        stop = At(7, lambda: self.rank == 1 and signal.raise_signal(signal.SIGTERM))
        with (
            self.assertRaises(SystemExit) as stopped,
            mock.patch("tfdist.runtime.launch.events.emit"),
        ):
            self.fit(
                "model.fit", self.model(layout, oracle.network), stop, Checkpoint(self.place())
            )
        self.assertEqual((stopped.exception.code, self.saved()), (143, [5, 7]))
        self.assertEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)
        if self.everyones("all have looked") and self.rank == 0:
            with mock.patch.object(cluster, "detect", cluster.Cluster):
                alone = self.model("replicas", oracle.network, run_eagerly=True)
                self.fit("model.fit", alone, Checkpoint(self.place()))
            whole = oracle.reference()
            windows = data().rebatch(12).apply(tf.data.experimental.assert_cardinality(UPDATES))
            whole.fit(windows, epochs=EPOCHS, verbose=0, callbacks=[HALVING])
            self.assertSameState(alone, whole)

    @workers.on(2)
    def test_e4_local_updates_go_on_from_their_consensus(self):
        def fit(epochs):
            model = self.model("local", oracle.network, run_eagerly=True)
            batches, callbacks = oracle.batched(oracle.table(16), 4), [Checkpoint(self.place())]
            oracle.fit("model.fit", model, batches, epochs=epochs, callbacks=callbacks)
            return model

        consensus = fit(1).get_weights()  # in the middle of a period, so the workers differ
        if self.saved() and self.rank == 0:
            with mock.patch.object(cluster, "detect", cluster.Cluster):
                with self.assertWarnsRegex(UserWarning, "another layout, of 2 workers"):
                    self.assertIdentical(fit(1).get_weights(), consensus)
                self.assertEqual(int(fit(2).optimizer.iterations), 4)

    @workers.on_each((1, errno.ENOSPC), *extra((1, errno.EROFS)))
    @workers.extra_test
    def test_arrays_blocks_and_a_disk_that_takes_nothing(self, code):
        def fit(*callbacks):
            model = self.model("replicas", oracle.network, steps_per_execution=2)
            keras.utils.set_random_seed(3)
            model.fit(*oracle.table(24), batch_size=4, epochs=3, verbose=0, callbacks=callbacks)
            return model.get_weights()

        write, full = np.save, OSError(code, os.strerror(code))
        fills = At(5, lambda: self.enter_context(mock.patch.object(np, "save", side_effect=full)))
        waits = At(5, lambda: saver._saving.wait())
        saver = Checkpoint(self.place(), every=4)
        with self.assertRaisesRegex(UsageError, f"Cannot write .*ckpt-8.npz: {full.strerror}"):
            fit(waits, fills, saver)
        self.assertCountEqual(os.listdir(self.place()), [".lock", "checkpoint", "ckpt-4.npz"])
        with mock.patch.object(np, "save", write):
            self.assertIdentical(fit(Checkpoint(self.place())), fit())

    @workers.on(1)
    def test_refusals(self):
        def fit(model):
            model.fit(*oracle.table(4), verbose=0, callbacks=[Checkpoint(self.place())])

        with self.assertRaisesRegex(UsageError, "one of tfdist's strategies"):
            fit(oracle.reference())
        fit(model := self.model("replicas", oracle.network, run_eagerly=True))
        with files.holding(self.place()), self.assertRaisesRegex(UsageError, "Another job"):
            fit(model)
        with self.assertRaisesRegex(UsageError, r"another model: .* \(8, 3\) where .*gamma"):
            fit(self.model("replicas", run_eagerly=True))
        with mock.patch.object(file, "FORMAT", 0), self.assertRaisesRegex(UsageError, "Upgrade"):
            fit(model)

    @workers.on(1)
    def test_a_run_that_a_callback_stops_or_that_is_extended(self):
        def fit(epochs, *callbacks):
            with self.strategy.scope():
                model = oracle.compiled(TwoOptimizers, oracle.sgd, run_eagerly=True)
            stop = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 0)
            )
            callbacks = [HALVING, *(stop if each == "stop" else each for each in callbacks)]
            oracle.fit(
                "model.fit",
                model,
                oracle.batched(oracle.table(8), 4),
                epochs=epochs,
                callbacks=callbacks,
            )
            return model.get_weights()

        fit(1, Checkpoint(self.place()))
        fit(2, Checkpoint(self.place()), "stop")
        self.assertEqual(self.saved(), [2, 3])
        self.assertIdentical(fit(3, Checkpoint(self.place())), fit(3))

    def test_a_forked_child_has_signals_of_its_own(self):
        program = (
            "import os, signal\nfrom tfdist.checkpoint import signals\n"
            "with signals.noted() as numbers:\n"
            "    if not (child := os.fork()):\n"
            "        signal.raise_signal(signal.SIGTERM), os._exit(0)\n"
            "    signal.raise_signal(signal.SIGINT)\n"
            "    print(os.waitstatus_to_exitcode(os.wait()[1]), *numbers, flush=True)\n"
            "    signal.raise_signal(signal.SIGINT), signal.sigtimedwait([], 60)"
        )
        done = commands.python("-c", program)
        self.assertEqual((done.returncode, done.stdout), (130, "-15 2\n"))
        self.assertIn("second Ctrl-C", done.stderr)


class PositionTest(oracle.TestCase):
    @workers.on_each((1, None), *extra((1, "own"), (2, None), (1, "global")))
    def test_a_resume_reads_no_earlier_batch_unless_reads_draw_noise(self, noise):
        (x, y), reads = oracle.table(40), []

        class Rotating(keras.utils.PyDataset):
            num_batches, shift = 10, 0

            def __getitem__(self, index):
                reads.append(index)
                rows = (4 * index + self.shift + np.arange(4)) % 40
                generator = {"own": self.generator, "global": np.random}.get(noise)
                return x[rows] * np.float32(generator.uniform() if noise else 1), y[rows]

            def on_epoch_end(self):
                self.shift += 3

        def train(name, stop_at=None):
            def stop(batch, logs):
                model.stop_training = int(model.optimizer.iterations) == stop_at

            model, saving = self.distributed(), tfdist.callbacks.Checkpoint(self.folder / name)
            hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop), saving]
            (dataset := Rotating()).generator = np.random.default_rng(0)
            model.fit(dataset, epochs=9, verbose=0, callbacks=hooks)
            return model.get_weights()

        expected = train("whole")
        train("parts", stop_at=87)
        reads.clear()
        self.assertIdentical(train("parts"), expected)
        self.assertLen(reads, 2 + (90 if noise else 1 + 3))  # Keras reads two for their shapes
