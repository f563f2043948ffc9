"""An elastic job in a folder: its worker, its discovery program, and its output so far."""

import re
import sys
import time
from pathlib import Path

from tests.support import commands
from tfdist.checkpoint import folder as folders
from tfdist.runtime.elastic import standby

ROWS, BATCH, EPOCHS = 110, 24, 60


def build():
    import keras

    from tests.support import oracle

    rate = keras.optimizers.schedules.CosineDecay(0.02, 5 * EPOCHS)
    return oracle.compiled(oracle.network, lambda: keras.optimizers.SGD(rate, momentum=0.5))


def fit(model, **options):
    from tests.support import oracle

    model.fit(*oracle.table(ROWS), BATCH, EPOCHS, verbose=0, shuffle=False, **options)
    return model.get_weights()


def work(folder, fsdp):
    """It dawdles until the folder has a file `hurry`, and fails on a host that has a file there."""
    import os

    if (folder / f"{os.environ.get('TFDIST_HOST')}.broken").exists():
        raise OSError("a library is missing")

    import keras
    import numpy as np
    import tensorflow as tf

    import tfdist

    with (strategy := tfdist.MeshStrategy(fsdp=fsdp, min_shard_size=0)).scope():
        noise = strategy.transport.all_gather_object(
            "noise", [np.random.rand(), float(tf.random.uniform([]))]
        )
        assert len(set(np.ravel(noise))) == 2 * strategy.size
        model = build()
    if strategy.is_chief and strategy.size > 1 and (folder / "no-link").exists():
        raise OSError("the link to another host is down")

    def report(batch, logs):
        if strategy.is_chief:
            print(f"update {int(model.optimizer.iterations)} of {strategy.size}")
        time.sleep(0 if (folder / "hurry").exists() else 0.3)

    saving = tfdist.callbacks.Checkpoint(folder / "run", every=10**6)
    weights = fit(
        model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=report), saving]
    )
    if strategy.is_chief:
        np.savez(folder / "weights.npz", *weights)


class Job:
    def __init__(self, folder):
        self.folder, self._log = folder, (folder / "log").open("w")
        self.program = folder / "discover hosts"
        self.program.write_text(f'#!/bin/sh\ncat "{folder}/hosts"\n')
        self.program.chmod(0o700)
        self.options = {"stdout": self._log, "stderr": self._log}
        self._seen, self.launcher = 0, None

    def list(self, *lines):
        (draft := self.folder / "draft").write_text("\n".join(lines))
        draft.replace(self.folder / "hosts")

    def worker(self, fsdp=1):
        return "-m", __spec__.name, self.folder, fsdp

    @property
    def output(self):
        return (self.folder / "log").read_text()

    @property
    def _is_over(self):
        return self.launcher and self.launcher.poll() is not None

    def wait_for(self, pattern, seconds=120):
        """The next match in the output."""
        search = re.compile(pattern).search
        try:
            commands.wait_until(lambda: search(self.output, self._seen) or self._is_over, seconds)
            assert search(self.output, self._seen)
        except AssertionError:
            raise AssertionError(f"There is no {pattern!r} in:\n{self.output[-5000:]}") from None
        self._seen = (found := search(self.output, self._seen)).end()
        return found

    def has_snapshots(self, update):
        """Waits until each host that keeps snapshots has one of that update, or of a later one."""

        def latest(link):
            return max(folders.numbered(link.parent), default=0)

        def links():
            found = Path("/dev/shm").glob(f"tfdist-*/*/*{standby.DESTINATION}")
            return [link for link in found if link.readlink().parent == self.folder]

        commands.wait_until(lambda: min(map(latest, links()), default=0) >= update, 120)

    def trains_on(self, workers, updates=1):
        """The number of the first of its next updates."""
        return min(int(self.wait_for(rf"update (\d+) of {workers}\n")[1]) for _ in range(updates))


if __name__ == "__main__":
    work(Path(sys.argv[1]), int(sys.argv[2]))
