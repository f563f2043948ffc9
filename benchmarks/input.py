"""Whether the trainer's input keeps up with a network, and what more records cost in memory."""

import argparse
import csv
import functools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from tests.support import files

UPDATES, RECORDS = 200, 2000


def images_per_second(flags: Sequence[object], warmup: int, updates: int) -> float:
    """The trainer's `updates` updates after `warmup` that are not timed."""
    length = f"--iterations {warmup + updates} --log-freq {min(warmup, 50)} --no-validation"
    with tempfile.TemporaryDirectory() as run:
        words = [*flags, *length.split(), "--ckpts-per-epoch", 0, "--logs-path", run]
        harness.run([sys.executable, "-m", "tfdist.train", *words])
        arguments = json.loads(Path(run, "arguments.json").read_text())
        with open(Path(run, "training.csv")) as file:
            times = {
                int(row["iteration"]): float(row["total_time"]) for row in csv.DictReader(file)
            }
    return updates * arguments["total_batch_size"] / (times[warmup + updates] - times[warmup])


def speed(folder: Path, rounds: int) -> list[str]:
    flags = ["--dataset", "cifar-10", "--model-size", 8, "--replicas", 2]
    flags += ["--data-dir", files.write_cifar(folder, 50_000, 10)]

    def timed(*more: str) -> float:
        return images_per_second([*flags, *more], UPDATES // 5, UPDATES)

    contestants = {"files": timed, "synthetic": functools.partial(timed, "--synthetic-data")}
    ours, limit = harness.medians(contestants, rounds).values()
    label = "ResNet-8 on 2 workers, images/s: augmented CIFAR files against `--synthetic-data`"
    return [label, f"{ours:,.0f}", f"{limit:,.0f}", f"{ours / limit:.2f}"]


def memory(folder: Path) -> list[str]:
    """Each run reads all of its records."""
    peaks = []
    for count in (10 * RECORDS, RECORDS):
        records = files.write_imagenet(folder / str(count), count, 8, shards=count // 500)
        line = "--dataset imagenet --image-size 72 --model mlp --batch-size 100 --epochs 1"
        line += " --learning-rate 1e-6 --no-dataset-cache --no-logs --no-validation"
        command = [sys.executable, "-m", "tfdist.train", *line.split(), "--data-dir", records]
        peaks.append(harness.run(command).peak_mib)
    label = f"Peak MiB without the cache: {10 * RECORDS:,} TFRecords against {RECORDS:,}"
    return [label, *(f"{peak:,.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.input", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=3, metavar="1..25")
    parser.add_argument("--only", choices=("speed", "memory"))
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "memory":
            rows.append(speed(Path(folder), options.rounds))
        if options.only != "speed":
            rows.append(memory(Path(folder)))
    print(harness.table(["A against B", "A", "B", "A / B"], rows))


if __name__ == "__main__":
    main()
