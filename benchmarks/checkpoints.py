"""How long a checkpoint holds training up, and whether a long run's memory stays flat."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness


def pause(rounds: int) -> list[list[str]]:
    import keras
    import numpy as np

    import tfdist.models
    from tfdist.checkpoint import state
    from tfdist.checkpoint.saving import Saving

    with tfdist.DataParallelStrategy().scope():
        model = tfdist.models.resnet((224, 224, 3), 1000, size=50, variant="imagenet")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), loss)
    batch = np.zeros((1, 224, 224, 3), "float32"), np.zeros(1)
    model.train_on_batch(*batch)
    with tempfile.TemporaryDirectory() as folder, Saving(model, Path(folder), 1, None) as saving:

        def step() -> float:
            start = time.perf_counter()
            model.train_on_batch(*batch)
            return time.perf_counter() - start

        def timed(save):
            def milliseconds() -> float:
                """The pause, and what the next update loses to the save."""
                usual, start = statistics.median(step() for _ in range(3)), time.perf_counter()
                save()
                step()
                seconds = time.perf_counter() - start - usual
                saving.wait()
                return 1000 * seconds

            return milliseconds

        contestants = {
            "tfdist": timed(lambda: saving.save(lambda: state.capture(model, 0))),
            "Keras": timed(lambda: keras.Model.save_weights(model, f"{folder}/a.weights.h5")),
        }
        ours, theirs = harness.medians(contestants, rounds).values()
    label = "ResNet-50 with momentum, ms lost: a checkpoint against `save_weights`"
    return [[label, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]]


def memory(rounds: int) -> list[list[str]]:
    peaks = []
    for updates in (100_000, 10_000):
        line = f"--model mlp --replicas 2 --iterations {updates} --eval-every 1000 --log-freq 100"
        line += " --epochs-per-ckpt 50 --keep-ckpts 2 --optimiser adam"
        with tempfile.TemporaryDirectory() as run:
            command = [sys.executable, "-m", "tfdist.train", *line.split(), "--logs-path", run]
            peaks.append(harness.run(command).peak_mib)
    label = "`mlp` on 2 workers, peak MiB: 100,000 updates against 10,000"
    return [[label, *(f"{peak:,.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=11, metavar="1..25")
    parser.add_argument("--only", choices=("pause", "memory"))
    options = parser.parse_args()
    measures = [m for m in (memory, pause) if options.only in (None, m.__name__)]
    rows = [row for measure in measures for row in measure(options.rounds)]
    print(harness.table(["A against B", "A", "B", "A / B"], rows))


if __name__ == "__main__":
    main()
