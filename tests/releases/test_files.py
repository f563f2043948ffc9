"""Files that a release wrote on two workers open, and training goes on to that release's result."""

import tarfile
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np

import tfdist
from tests.releases import FIXTURES, RELEASES, jobs
from tests.releases.jobs import JOBS
from tests.support import oracle, workers

FILES = ("model.keras", "checkpoints", "model.weights.h5")
WRITTEN_WITH_KERAS = (3, 16)

EVERY = [
    (name, file)
    for name, job in JOBS.items()
    for file in FILES
    if job.strategy or file != "checkpoints"
]
SOME = [
    ("loss_scale_accumulate", "model.weights.h5"),
    ("power_sgd", "checkpoints"),
    ("diloco", "model.keras"),
    ("pipeline", "checkpoints"),
    ("pipeline_accumulate", "model.keras"),
]


def on_each(size, cases):
    if tuple(map(int, keras.__version__.split(".")[:2])) < WRITTEN_WITH_KERAS:
        # Keras itself cannot read the layers' configuration that a later Keras wrote.
        cases = [(name, file.replace(".keras", ".weights.h5")) for name, file in cases]
    return workers.on_each(*((size, release, *case) for release in RELEASES for case in cases))


class FilesTest(oracle.TestCase):
    def unpack(self, release, name):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(FIXTURES / release / jobs.ARCHIVE) as archive:
            members = [member for member in archive if Path(member.name).parts[0] == name]
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since 3.11.4
            archive.extractall(folder, members)
        return folder / name

    def assertContinues(self, release, name, file):
        job, folder = JOBS[name], self.unpack(release, name)
        expected = dict(np.load(folder / "result.npz"))
        loss = expected.pop("loss")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(Skipping variable|was dropped|starts anew)")
            with job.scope():
                is_whole = file == "model.keras"
                model = keras.models.load_model(folder / file) if is_whole else job.model()
            if file == "checkpoints":
                resume = tfdist.callbacks.Checkpoint(folder / file)
                self.assertSame(job.fit(model, callbacks=[resume]), loss)
            else:
                if not is_whole:
                    with model.distribute_strategy.scope():
                        model.optimizer.build(model.trainable_variables)
                    model.load_weights(folder / file)
                job.fit(model, start=jobs.SAVED_AFTER)
        self.assertSame(jobs.result(model), expected)

    @on_each(2, workers.extra(*EVERY) or SOME)
    def test_a_job_continues(self, release, name, file):
        self.assertContinues(release, name, file)

    @on_each(
        1,
        workers.extra(*(case for case in EVERY if JOBS[case[0]].is_exact))
        or [("shard", "model.weights.h5")],
    )
    def test_e4_an_exact_job_continues_on_one_worker(self, release, name, file):
        self.assertContinues(release, name, file)
