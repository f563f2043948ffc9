"""Trains `lenet` on two groups of two workers that a slow link joins, beside PyTorch's hooks."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness, namespaces

#: Each method, and whether it trains to the target. The others are timed over a few updates.
OURS = {
    "allreduce": True,
    "float32": False,
    "float16": False,
    "powersgd": True,
    "bisparse": True,
    "periodic": True,
}
THEIRS = {"allreduce": False, "float16": False, "powersgd": True}

BATCH_SIZE, LEARNING_RATE = 32, 0.002

#: The updates before the timing starts, in the timing, between evaluations, and at most.
WARMUP, TIMED, EVAL_EVERY, LIMIT = 20, 60, 100, 4000


def row(result: dict[str, Any]) -> list[str]:
    counted, carried = result.get("counted"), result["carried"]
    reached = f"{result['seconds']:.1f}" if result["reached"] else "never"
    return [
        result["name"],
        f"{1000 * result['seconds_per_update']:.1f}",
        f"{carried / 1000:,.1f}",
        *([f"{counted / 1000:,.1f}", f"{carried / counted - 1:+.1%}"] if counted else ["", ""]),
        *([f"{result['updates']:,}", reached] if result["updates"] >= EVAL_EVERY else ["", ""]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--megabits", type=float, default=50, help="the link's rate")
    parser.add_argument("--target", type=float, default=87, help="the accuracy to reach, in %%")
    parser.add_argument("--methods", nargs="+", choices=OURS, default=list(OURS))
    options = parser.parse_args()
    sides = (
        (sys.executable, "benchmarks.slow_link_worker", OURS),
        (harness.torch_python(), "benchmarks.torch_hooks", THEIRS),
    )
    rows = []
    with namespaces.joined(options.megabits) as hosts, tempfile.TemporaryDirectory() as scratch:
        for python, module, methods in sides:
            order = {
                "data_dir": str(options.data_dir),
                "store": f"{scratch}/store",
                "target": options.target / 100,
                "steps": {
                    name: LIMIT if to_target else WARMUP + TIMED
                    for name, to_target in methods.items()
                    if name in options.methods
                },
            }
            finished = harness.run(hosts.launch(2, [python, "-m", module, json.dumps(order)]))
            print(results := finished.output.splitlines()[-1], file=sys.stderr, flush=True)
            rows += map(row, json.loads(results))
    header = ["", "ms an update", "kB on the link", "kB counted", "difference"]
    print(harness.table([*header, f"updates to {options.target:g} %", "seconds"], rows))


if __name__ == "__main__":
    main()
