"""Rules E1 and E2."""

import zipfile

import h5py
import keras
import numpy as np
from absl.testing import parameterized

from tests.support import commands, oracle, workers
from tests.support.oracle import batched, fit, network, sgd, table
from tests.support.workers import extra
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, LossScale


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

        if self.size == 2 and self.strategy.is_chief:  # and in a new process, on another layout
            commands.python("-c", RESUME_ALONE, whole, weights).check_returncode()
            alone = oracle.compiled(build, optimizer)
            alone.optimizer.build(alone.trainable_variables)
            alone.load_weights(weights)
            self.assertSameState(alone, model)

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
