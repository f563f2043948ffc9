"""Rules E1, E2 and E12."""

import concurrent.futures
import zipfile

import h5py
import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist
from tests.support import commands, oracle, workers
from tests.support.oracle import batched, fit, network, sgd, table
from tests.support.workers import extra
from tfdist import files
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, LossScale, Shard


def build():
    return network(keras.layers.BatchNormalization(momentum=0.5, synchronized=True))


def optimizer():
    return LossScale(Accumulate(keras.optimizers.Adam(0.01), 4), 1024)


def twelve_batches():
    x, y = table(72)
    x[8] = np.inf
    return batched((x, y), 6)


class After(keras.callbacks.Callback):
    def __init__(self, batches, action):
        super().__init__()
        self.batches, self.action = batches, action

    def on_train_batch_end(self, batch, logs=None):
        if batch + 1 == self.batches:
            self.action()


RESUME_ALONE = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import sys, keras, tfdist.optimizers
from tests.guarantees.test_saving import twelve_batches
with tfdist.DataParallelStrategy().scope():
    model = keras.models.load_model(sys.argv[1])
model.fit(twelve_batches().skip(6), shuffle=False, verbose=0)
model.save_weights(sys.argv[2])
"""


class SavingTest(oracle.TestCase):
    @workers.on_each((2, ".keras"), *extra((2, ".weights.h5"), (3, ".keras"), (3, ".weights.h5")))
    def test_e1_wrappers_survive_both_formats_in_mid_window(self, suffix):
        whole, weights = self.folder / "model.keras", self.folder / "model.weights.h5"
        model = self.distributed(build, optimizer)
        save = After(6, lambda: (model.save(whole), model.save_weights(weights)))
        fit("model.fit", model, twelve_batches(), callbacks=[save])
        self.assertEqual((float(model.optimizer.scale), int(model.optimizer.iterations)), (512, 2))

        if suffix == ".keras":
            with self.strategy.scope():
                resumed = keras.models.load_model(whole)
        else:
            resumed = self.distributed(build, optimizer)
            resumed.load_weights(weights)  # its optimizer is not built yet
        fit("model.fit", resumed, twelve_batches().skip(6))
        self.assertSameState(resumed, model)
        self.assertEqual(resumed.optimizer.scale, 512)
        self.assertEqual(resumed.optimizer.skipped_steps, 1)

        expected = oracle.state(model)
        if self.size == 2 and self.strategy.is_chief:  # and in a new process, on another layout
            commands.python("-c", RESUME_ALONE, whole, weights).check_returncode()
            alone = oracle.compiled(build, optimizer)
            alone.optimizer.build(alone.trainable_variables)
            alone.load_weights(weights)
            self.assertSame(oracle.state(alone), expected)

    @workers.on(2, *extra(3))
    def test_e2_model_checkpoint_writes_one_valid_file(self):
        model = self.distributed(network, lambda: Accumulate(sgd(), 4))
        callbacks = [
            keras.callbacks.ModelCheckpoint(self.folder / "last.keras"),
            keras.callbacks.ModelCheckpoint(
                self.folder / "{batch}.weights.h5", save_weights_only=True, save_freq=3
            ),
            keras.callbacks.BackupAndRestore(str(self.folder / "backup"), save_freq=3),
        ]
        fit("model.fit", model, batched(table(15), 3), callbacks=callbacks)
        self.everyones("written")
        self.assertCountEqual(
            [p.name for p in self.folder.iterdir()], ["last.keras", "3.weights.h5"]
        )
        self.assertSameState(keras.models.load_model(self.folder / "last.keras"), model)

    @workers.replicated_only("saving is collective")
    @workers.on(3, *extra(2))
    def test_e2_any_one_worker_can_save_a_plain_keras_model(self):
        model = self.distributed()
        fit("model.fit", model, batched(table(6), 3))
        if self.rank == self.size - 1:
            with self.strategy.scope():
                model.save(self.folder / "model.keras")
        self.everyones("written")
        with zipfile.ZipFile(self.folder / "model.keras") as archive:
            self.assertNotIn(b"tfdist", archive.read("config.json"))
        self.assertSameState(keras.models.load_model(self.folder / "model.keras"), model)

    @workers.replicated_only("saving is collective anyway")
    @workers.on(2, *extra(3))
    def test_e2_saving_half_a_window_alone_is_an_error(self):
        model = self.distributed(network, lambda: Accumulate(sgd(), 4))
        model.train_on_batch(*table(6))
        if self.strategy.is_chief:
            with (
                self.timeout(0.3),
                self.assertRaisesRegex(UsageError, "1 of 4 batches.*saving is collective"),
            ):
                model.save(self.folder / "model.keras")
            self.assertEmpty(list(self.folder.iterdir()))

    @parameterized.parameters(
        (lambda: Accumulate(sgd(), 2), None, "state of SGD does not fit"),
        (optimizer, 2, "format 2.*Upgrade tfdist"),
    )
    def test_state_that_does_not_fit_is_refused(self, other, version, message):
        path = self.folder / "model.weights.h5"
        saved, model = oracle.compiled(network, optimizer), oracle.compiled(network, other)
        for each in (saved, model):
            each.optimizer.build(each.trainable_variables)
        saved.save_weights(path)
        if version:
            with h5py.File(path, "r+") as file:
                file["optimizer/vars/tfdist_format"][()] = version
        with self.assertRaisesRegex(ValueError, message):
            model.load_weights(path)


def _weights_in(path):
    model = network()
    model.load_weights(path)
    return model


def _served(path):
    loaded = tf.saved_model.load(path)
    return lambda x: loaded.serve(x)


#: For each way of saving: the name that it is given, how it saves, and how the result is read.
WAYS = {
    "a.keras": (keras.saving.save_model, keras.models.load_model),
    "a.weights.h5": (keras.saving.save_weights, _weights_in),
    "folder": (lambda model, path: model.save(path, zipped=False), keras.models.load_model),
    "b.weights.json": (lambda m, path: m.save_weights(path, max_shard_size=2e-7), _weights_in),
    "exported": (lambda m, path: m.export(filepath=path), _served),
}


class EveryWayTest(oracle.TestCase):
    def trained(self, layout):
        """A model that one step has changed, and its outputs."""
        if layout == "stages":
            self.enter_context(tfdist.PipelineStrategy(self.size, 1).scope())
            model = oracle.compiled(lambda: network(keras.layers.Identity()), sgd)
            self.doCleanups()
        else:
            wrap = {"window": lambda x: Accumulate(x, 2), "shard": Shard}.get(layout, lambda x: x)
            model = self.distributed(network, lambda: wrap(sgd()), run_eagerly=True)
        for _ in range(3):
            model.train_on_batch(*table(6))
        return model, model.predict_on_batch(table(6)[0])

    @workers.on_each(
        (3, "window"),
        *extra(
            (2, "stages"), (2, "plain"), (3, "plain"), (2, "window"), (2, "shard"), (3, "shard")
        ),
    )
    def test_e12_all_workers_save_at_once_in_every_way(self, layout):
        (model, outputs), x = self.trained(layout), table(6)[0]
        for name, (save, load) in WAYS.items():
            for _ in range(1 if name == "exported" and not extra(2) else 2):  # anew, then over it
                self.everyones("ready")
                save(model, str(self.folder / name))
            self.everyones("written")
            if self.strategy.is_chief:
                self.assertSame(load(str(self.folder / name))(x), outputs)
        self.assertEmpty(list(self.folder.rglob(".*")))
        self.assertGreater(len(list(self.folder.glob("b_0*.weights.h5"))), 1)
        self.assertSame(model.predict_on_batch(x), outputs)

    @workers.replicated_only("saving is collective")
    @workers.on(2, *extra(3))
    def test_e12_one_worker_saves_alone_unless_the_state_is_spread(self):
        (plain, outputs), (sharded, _) = self.trained("plain"), self.trained("shard")
        if self.strategy.is_chief:
            for name, (save, load) in list(WAYS.items())[:4]:
                path = str(self.folder / name)
                with self.timeout(0.1), self.assertRaisesRegex(UsageError, "saving is collective"):
                    save(sharded, path)
                self.assertEmpty(list(self.folder.glob(f"*{name}")))
                save(plain, path)
                self.assertSame(load(path)(table(6)[0]), outputs)
        self.everyones("written")

    def test_e12_a_folder_has_the_files_of_one_writer(self):
        def write(mark):
            with files.drafting(self.folder / "model", is_folder=True) as draft:
                (draft / "inner").mkdir(parents=True)
                for index in range(20):
                    (draft / "inner" / str(index)).write_text(mark)

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            list(pool.map(write, "abcdef"))
        marks = [path.read_text() for path in self.folder.rglob("*") if path.is_file()]
        self.assertEqual(marks, marks[:1] * 20)
