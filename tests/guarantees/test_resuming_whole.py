"""E7, E8 and E10: callbacks resume, another job is noticed, and a passing error is not damage."""

import errno
import io
import os
import warnings
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import commands, oracle, workers
from tests.support.workers import extra
from tfdist import errors
from tfdist.callbacks import Checkpoint
from tfdist.checkpoint import file, folder, matching
from tfdist.errors import StorageError, UsageError
from tfdist.optimizers import Accumulate, LocalSGD, Shard
from tfdist.sharding import names

SCORES = (5, 4, 1, 2, 3, 4, 5, 6, 7, 8)
LOOPS = ("model.fit", "tfdist.fit")

#: Its first start is killed in epoch 5, and its second cannot read the checkpoint.
UNLUCKY = """
import errno, os, pathlib, signal, sys
from unittest import mock
import keras, numpy as np, tfdist
from tests.support import oracle

strategy, home = tfdist.DataParallelStrategy(), pathlib.Path(sys.argv[1])
start = len(list(home.glob(f"start-{strategy.rank}-*")))
(home / f"start-{strategy.rank}-{start}").touch()
if start == 1:
    np.lib.format.read_magic = mock.Mock(side_effect=OSError(errno.EIO, os.strerror(errno.EIO)))

def score(epoch, logs):
    logs["score"] = (5, 4, 1, 2, 3, 4, 5, 6)[epoch]
    if (start, epoch, strategy.rank) == (0, 4, 1):
        signal.raise_signal(signal.SIGKILL)

with strategy.scope():
    model = oracle.reference()
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=score),
    keras.callbacks.CSVLogger(home / "log.csv"),
    keras.callbacks.EarlyStopping("score", mode="min", patience=3),
    tfdist.callbacks.Checkpoint(home / "run"),
]
print(model.fit(*oracle.table(8), epochs=8, verbose=0, callbacks=callbacks).history["score"])
"""


class Killed(Exception):
    pass


class Scores(keras.callbacks.Callback):
    """A user's callback, whose scores go wrong unless its state is restored."""

    def __init__(self, dies_at=None):
        super().__init__()
        self._dies_at, self.batches = dies_at, 0

    def on_train_begin(self, logs=None):
        self.epochs = np.zeros(1, int)

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        if self.batches == self._dies_at:
            raise Killed

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = float(SCORES[self.epochs[0]])
        self.epochs += 1

    def state_dict(self):
        return {"seen": {"epochs": self.epochs}}

    def load_state_dict(self, state):
        self.epochs = state["seen"]["epochs"]


def towers(order="ab"):
    """Two named layers of one shape, which the model lists in the given order."""
    x = keras.Input((5,))
    made = {
        name: keras.layers.Dense(3, name=name, kernel_initializer=keras.initializers.HeNormal(seed))
        for seed, name in enumerate("ab")
    }
    scaled = [made[name](x) * {"a": 1.0, "b": 2.0}[name] for name in order]
    return keras.Model(x, keras.layers.Softmax()(keras.layers.Add()(scaled)))


class ListedOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.network, self.others = oracle.network(), {"head": [keras.optimizers.Adam(0.1)]}

    def call(self, x):
        return self.network(x)

    def train_step(self, data):
        steps = (self.optimizer, self.weights), (self.others["head"][0], self.weights[2:])
        for optimizer, variables in steps:
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            optimizer.apply(tape.gradient(loss, variables), variables)
        return {"loss": loss}


class TestCase(oracle.TestCase):
    def fit(self, loop, epochs, *callbacks, build=oracle.network, optimizer=oracle.sgd, data=None):
        """Each epoch has two updates."""
        model = self.distributed(build, optimizer, run_eagerly=True)
        data = oracle.batched(oracle.table(8), 4) if data is None else data
        options = {"steps_per_call": 1} if loop == "tfdist.fit" else {}
        oracle.fit(loop, model, data, updates=2, epochs=epochs, callbacks=callbacks, **options)
        self.everyones("all have trained")
        return model

    def saver(self, **options):
        return Checkpoint(self.folder / "run", **options)

    def contents(self):
        found = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        self.everyones("all have looked")
        return found

    def notices(self, action):
        """What the chief is told."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = action()
        texts = [str(each.message) for each in caught if each.category is UserWarning]
        return result, self.everyones("\n".join(texts))[0]


class CallbacksTest(TestCase):
    def job(self, loop, name, place, every=None, dies_at=None, patience=3):
        """`place` is that of the Checkpoint in the list."""
        home, stock = self.folder / name, keras.callbacks
        home.mkdir(exist_ok=True)
        options = {"monitor": "score", "mode": "min"}
        callbacks = [
            scores := Scores(dies_at),
            stock.ModelCheckpoint(
                home / "best.weights.h5", save_best_only=True, save_weights_only=True, **options
            ),
            stock.EarlyStopping(patience=patience, restore_best_weights=True, **options),
            stock.ReduceLROnPlateau(factor=0.5, patience=2, **options),
            stock.CSVLogger(home / "log.csv"),
        ]
        if place is not None:
            callbacks.insert(place, Checkpoint(home / "run", every))
        model = self.fit(loop, len(SCORES), *callbacks)
        best = oracle.network()
        best.load_weights(home / "best.weights.h5")
        log = np.genfromtxt(home / "log.csv", delimiter=",", names=True, missing_values="NA")
        self.everyones("all have read the files")
        return scores.batches, {
            "best": best.get_weights(),
            "state": oracle.state(model),
            "log": {column: np.nan_to_num(log[column]) for column in log.dtype.names},
            "history": model.history.history,
            "epochs": [model.history.epoch, getattr(model.history, "steps", [])],
        }

    @workers.on_each(
        (2, "model.fit", 5, None),
        *extra(
            (2, "tfdist.fit", 0, 3),
            (2, "model.fit", 0, 3),
            (3, "tfdist.fit", 5, None),
            (1, "model.fit", 2, 1),
        ),
    )
    def test_e7_stock_callbacks_resume(self, loop, place, every):
        batches, expected = self.job(loop, "whole", None)
        self.assertEqual((batches, expected["history"]["score"]), (12, [*SCORES[:6]]))
        self.assertAllClose(expected["history"]["learning_rate"], [0.1] * 5 + [0.05])
        with self.assertRaises(Killed):
            self.job(loop, "killed", place, every, dies_at=10)  # in epoch 5
        for to_train in (3 if every else 4, 0):  # the second time, it has stopped early already
            (batches, got), notices = self.notices(lambda: self.job(loop, "killed", place, every))
            self.assertEqual((batches, notices), (to_train, ""))
            self.assertAllClose(got, expected, rtol=0, atol=1e-6)

    @workers.on_each((1, "model.fit"), *extra((1, "tfdist.fit")))
    def test_e7_more_patience_goes_on_from_the_last_weights(self, loop):
        self.job(loop, "extended", 5, patience=1)
        batches, got = self.job(loop, "extended", 5, patience=2)
        self.assertEqual(batches, 2)
        self.assertAllClose(got, self.job(loop, "whole", None, patience=2)[1], rtol=0, atol=0)

    @workers.on(1)
    def test_e7_a_new_callback_is_told_and_a_state_that_cannot_be_saved_is_refused(self):
        self.fit("model.fit", 1, self.saver())
        odd = Scores()
        odd.state_dict = lambda: {"seen": {1, 2}}
        with (
            self.assertWarnsRegex(UserWarning, "no state for the callbacks Scores"),
            self.assertRaisesRegex(UsageError, "Cannot save callbacks/Scores/seen, of type set"),
        ):
            self.fit("model.fit", 2, self.saver(), odd)


class AnotherJobTest(TestCase):
    @workers.on_each(
        (2, "model.fit", "plain"),
        *extra(
            (2, "tfdist.fit", "sharded"), (2, "model.fit", "sharded"), (1, "tfdist.fit", "plain")
        ),
    )
    def test_e8_swapped_layers_resume_by_name(self, loop, kind):
        def fit(order, epochs, *callbacks):
            def optimizer():
                adam = keras.optimizers.Adam(0.1)
                return Shard(Accumulate(adam, 1)) if kind == "sharded" else adam

            return self.fit(
                loop, epochs, *callbacks, build=lambda: towers(order), optimizer=optimizer
            )

        saved, whole = fit("ab", 1, self.saver()), fit("ab", 2)
        swapped = fit("ba", 2, self.saver())
        self.assertNotEqual(*([w.path for w in model.weights] for model in (saved, swapped)))
        for name in "ab":
            self.assertSame(*(model.get_layer(name).get_weights() for model in (swapped, whole)))

    @workers.extra_test
    @workers.on(2)
    def test_e8_swapped_layers_go_on_from_the_consensus_of_local_updates(self):
        def fit(order):
            options = {
                "build": lambda: towers(order),
                "optimizer": lambda: LocalSGD(oracle.sgd(), 3),
            }
            return self.fit("model.fit", 1, self.saver(), **options)

        saved = fit("ab").get_weights()
        swapped, notices = self.notices(lambda: fit("ba"))
        self.assertIn("starts anew", notices)
        self.assertSame(swapped.get_weights(), saved[2:] + saved[:2])

    @workers.on_each((2, "tfdist.fit"), (1, "model.fit"), *extra((2, "model.fit")))
    def test_e8_another_optimizer_or_batch_is_refused_before_anything_is_written(self, loop):
        def fit(epochs, **options):
            log = keras.callbacks.CSVLogger(self.folder / "log.csv")
            self.fit(loop, epochs, log, self.saver(), **{"optimizer": lambda: "adam", **options})

        def frozen():
            model = oracle.network()
            model.layers[0].trainable = False
            return model

        fit(1)
        before = self.contents()
        schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
        for message, options in {
            "state of Adam .* has Adamax": {"optimizer": lambda: "adamax"},
            "batch of 4 rows .* has 8": {"data": oracle.batched(oracle.table(8), 8).prefetch(1)},
            "batch of 4 rows an update, .* has 8": {"optimizer": lambda: Accumulate("adam", 2)},
            "does not fit CosineDecay": {"optimizer": lambda: keras.optimizers.Adam(schedule)},
            "only the checkpoint has the slot inner/Dense#0/kernel/0": {"build": frozen},
        }.items():
            with self.assertRaisesRegex(UsageError, message):
                fit(2, **options)
        self.assertEqual(self.contents(), before)

    @workers.on(2)
    def test_e8_the_global_batch_of_arrays_and_of_shards(self):
        def shards(size):
            return self.strategy.distribute_datasets_from_function(
                lambda context: oracle.batched(oracle.table(4, context.input_pipeline_id), size)
            )

        model = self.distributed(run_eagerly=True)
        model.fit(*oracle.table(7), batch_size=4, verbose=0, callbacks=[self.saver()])
        with self.assertRaisesRegex(UsageError, "batch of 4 rows .* has 8"):
            self.fit("model.fit", 2, self.saver(), data=shards(4))
        model = self.fit("model.fit", 2, self.saver(), data=shards(2))
        self.assertEqual(int(model.optimizer.iterations), 4)

    @workers.on_each(*((1, loop) for loop in LOOPS))
    def test_e8_a_generator_with_other_batches_is_told(self, loop):
        def fit(rows, epochs):
            data = (oracle.table(rows) for _ in range(2 * epochs))
            model, saver = self.distributed(run_eagerly=True), self.saver(replay=False)
            options = {"steps_per_epoch": 2} if loop == "model.fit" else {}
            oracle.fit(loop, model, data, updates=2, epochs=epochs, callbacks=[saver], **options)

        fit(4, 1)
        with self.assertWarnsRegex(UserWarning, "4 rows in its first update, and this one has 8"):
            fit(8, 2)

    @workers.on(1)
    def test_e8_an_epoch_that_ends_before_the_saved_batch_is_refused(self):
        with self.assertRaises(Killed):
            data = oracle.batched(oracle.table(20), 4)
            self.fit("model.fit", 1, Scores(dies_at=5), self.saver(every=4), data=data)
        with warnings.catch_warnings(), self.assertRaisesRegex(UsageError, "batch 4 .* now has 2"):
            warnings.simplefilter("ignore")
            self.fit("model.fit", 2, self.saver())

    @workers.on_each((2, "model.fit"), *extra((2, "tfdist.fit")))
    def test_e8_another_learning_rate_is_followed_with_a_notice(self, loop):
        def slower():
            return keras.optimizers.SGD(0.01, momentum=0.9)

        self.fit(loop, 1, self.saver())
        model, notices = self.notices(lambda: self.fit(loop, 2, self.saver(), optimizer=slower))
        self.assertRegex(notices, "SGD with `learning_rate` 0.1. .* this script's 0.01")
        rates = keras.callbacks.LearningRateScheduler(lambda epoch, rate: (0.1, 0.01)[epoch])
        self.assertSameState(model, self.fit(loop, 2, rates))
        self.assertEmpty(self.notices(lambda: self.fit(loop, 2, self.saver(), optimizer=slower))[1])

    @workers.on(1)
    def test_an_optimizer_in_a_list_or_dict_resumes(self):
        def fit(epochs, *callbacks):
            return self.fit("model.fit", epochs, *callbacks, build=ListedOptimizers).get_weights()

        fit(1, self.saver())
        self.assertIdentical(fit(2, self.saver()), fit(2))


class PassingErrorTest(TestCase):
    @workers.on_each(*((1, loop) for loop in LOOPS))
    def test_e10_no_older_checkpoint_is_taken(self, loop):
        self.fit(loop, 2, self.saver())
        before, read = self.contents(), zipfile.ZipFile.open
        faults = {"MemoryError": MemoryError()} | {
            name: OSError(code := getattr(errno, name), os.strerror(code))
            for name in ("EIO", "ESTALE")
        }
        for name, fault in faults.items():

            def fails_on_the_latest(archive, member, *args, fault=fault):
                if archive.filename.endswith("ckpt-4.npz") and member.startswith("weights"):
                    raise fault
                return read(archive, member, *args)

            with (
                mock.patch.object(zipfile.ZipFile, "open", fails_on_the_latest),
                self.assertRaisesRegex(StorageError, rf"ckpt-4.npz: .*\({name}\)") as caught,
            ):
                self.fit(loop, 3, self.saver())
            self.assertFalse(errors.is_sure_to_recur(caught.exception))
        self.assertEqual(self.contents(), before)

    @workers.extra_test
    def test_e7_e10_the_launcher_restarts_after_a_kill_and_after_a_passing_error(self):
        (script := self.folder / "job.py").write_text(UNLUCKY)
        launch = "-m", "tfdist.launch", "--nproc", 2, "--max-restarts", 2, script, self.folder
        done = commands.python(*launch, env={"PYTHONPATH": commands.ROOT})
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, r"(?s)signal 9.*rank 0 failed: StorageError.*EIO.*2 of 2")
        self.assertEqual(done.stdout.count("[5, 4, 1, 2, 3, 4]"), 2)
        log = np.genfromtxt(self.folder / "log.csv", delimiter=",", names=True)
        self.assertAllEqual(log["score"], SCORES[:6])

    def test_e10_a_failed_read_of_the_directory_is_not_taken_for_damage(self):
        class Failing(io.FileIO):
            def read(self, size=-1):
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        folder.save(file.Checkpoint(1, [], []), self.folder)
        with mock.patch.object(io, "open", Failing), self.assertRaisesRegex(StorageError, "EIO"):
            folder.latest(self.folder)


class NamesTest(workers.TestCase):
    def test_names_do_not_depend_on_what_the_process_has_made_before(self):
        class Block(keras.Layer):
            def __init__(self, **options):
                super().__init__(**options)
                self.parts = {"up": keras.layers.Dense(2, use_bias=False)}
                self.out = keras.layers.Dense(2, use_bias=False, name="out")
                self.gain = self.add_weight(())

            def call(self, x):
                return self.gain * self.out(self.parts["up"](x))

        def built():
            model = keras.Sequential([keras.Input((2,)), Block(), Block(name="last")])
            return names.of_variables(model, model.weights)

        ends = "gain", "parts.up/kernel", "out/kernel"
        for _ in range(2):
            self.assertEqual(built(), [f"{a}/{b}" for a in ("Block#0", "last") for b in ends])

    @parameterized.parameters(
        ("fc_1 fc_2", "fc_2 fc_1", [1, 0]),
        ("forward_lstm_1 forward_lstm_2 b", "b forward_lstm forward_lstm_1", [1, 2, 0]),
    )
    def test_numbered_names(self, ours, theirs, places):
        saved = file.Checkpoint(0, theirs.split(), [np.zeros(())] * len(places))
        self.assertEqual(matching.places(saved, ours.split(), [()] * len(places), "it"), places)

    def test_e8_a_renamed_layer_is_told(self):
        saved = file.Checkpoint(0, ["old", "b"], [np.zeros(())] * 2)
        with self.assertWarnsRegex(UserWarning, "new gets its old"):
            self.assertEqual(matching.places(saved, ["b", "new"], [(), ()], "it"), [1, 0])
