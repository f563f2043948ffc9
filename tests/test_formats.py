"""Files that earlier versions stored. They stay as they are, and every later version opens them.

A new format gets a new folder in `fixtures`, which `python -m tests.test_formats FOLDER` writes.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
from absl.testing import parameterized

import tfdist.models
from tests.support import oracle, workers
from tests.trainer.support import TestCase, rows, weights
from tfdist import train
from tfdist.checkpoint import file
from tfdist.optimizers import Accumulate, Compress, LossScale

FIXTURES = sorted(str(path) for path in Path(__file__).with_name("fixtures").glob("format-*"))
FIXTURES[-1:] = workers.extra(*FIXTURES[-1:])  # many other tests read the latest format

LINE = "--model mlp --optimiser momentum --batch-size 100 --warmup-epochs 0 --lr-schedule constant"


def model():
    def optimizer():
        return LossScale(Accumulate(Compress(oracle.sgd(), tfdist.compression.TopK(0.5)), 2))

    with tfdist.DataParallelStrategy().scope():
        return oracle.reference(oracle.network, optimizer)


def fit(model, epochs, *callbacks):
    oracle.fit(
        "model.fit", model, oracle.batched(oracle.table(8), 4), epochs=epochs, callbacks=callbacks
    )
    return model


def write(folder):
    """Each kind of file after some training, and the weights after some more."""
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        first = fit(model(), 1, tfdist.callbacks.Checkpoint("checkpoints"))
        first.save("model.keras")
        np.savez("later.npz", *fit(first, 1).get_weights())
        train.main(f"{LINE} --iterations 4 --keep-ckpts 1 --seed 1 --logs-path run".split())
        Path("run/history.png").unlink()


@parameterized.parameters(FIXTURES or ["missing"])
class FormatsTest(TestCase):
    def copy(self, fixtures):
        self.later = list(np.load(Path(fixtures, "later.npz")).values())
        return Path(shutil.copytree(fixtures, self.folder / "copy"))

    def test_a_checkpoint_resumes(self, fixtures):
        resumed = model()
        resumed.set_weights([0 * weight for weight in resumed.get_weights()])
        fit(resumed, 2, tfdist.callbacks.Checkpoint(self.copy(fixtures) / "checkpoints"))
        self.assertAllClose(resumed.get_weights(), self.later)

    def test_a_keras_file_trains_on(self, fixtures):
        with tfdist.DataParallelStrategy().scope():
            loaded = keras.models.load_model(self.copy(fixtures) / "model.keras")
        loaded.run_eagerly = True
        self.assertAllClose(fit(loaded, 1).get_weights(), self.later)

    @workers.extra_test
    def test_a_run_directory_resumes(self, fixtures):
        run = self.copy(fixtures) / "run"
        before, stored = rows(run / "training.csv"), file.read(run / "ckpt-4.npz")
        self.assertAllEqual(weights(run), weights(run, "ckpt-4"))
        self.assertIn("Resuming", self.command("train", f"--restore-path {run} --iterations 5"))
        after = file.read(run / "ckpt-5.npz")
        self.assertEqual(rows(run / "training.csv")[:-1], before)
        if stored.is_by_name:
            self.assertEqual(list(after.state), list(stored.state))
        self.assertEqual(*([a.shape for a in each.state.values()] for each in (after, stored)))
        self.assertAllClose(after.weights, stored.weights, atol=0.05)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
