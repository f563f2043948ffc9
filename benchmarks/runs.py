"""Times the trainer by its own log."""

import csv
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness


class Timed(NamedTuple):
    images_per_second: float
    peak_mib: float
    weights: int


def timed(flags: Sequence[object], warmup: int, updates: int) -> Timed:
    """The trainer's `updates` updates after `warmup` that are not timed."""
    length = f"--iterations {warmup + updates} --log-freq {min(warmup, 500)} --no-validation"
    with tempfile.TemporaryDirectory() as run:
        words = [*flags, *length.split(), "--ckpts-per-epoch", 0, "--logs-path", run]
        peak = harness.run([sys.executable, "-m", "tfdist.train", *words]).peak_mib
        arguments = json.loads(Path(run, "arguments.json").read_text())
        with open(Path(run, "training.csv")) as file:
            times = {
                int(row["iteration"]): float(row["total_time"]) for row in csv.DictReader(file)
            }
    speed = updates * arguments["total_batch_size"] / (times[warmup + updates] - times[warmup])
    return Timed(speed, peak, arguments["trainable_parameters"])
