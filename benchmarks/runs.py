"""Times the trainer by its own log."""

import csv
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness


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
