"""Fully sharded training beside PyTorch's FSDP2 and our data parallelism: speed and memory."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from typing import Any

from benchmarks import harness, turns

WORKER = "benchmarks.large_worker"
_SHARDED, _REPLICATED = '{"fsdp": -1}', "{}"


def reports(finished: harness.Finished) -> list[dict[str, Any]]:
    """One for each worker."""
    return list(map(json.loads, re.findall(r'{"peaks".*?"weights": \d+}', finished.output)))


def peer(*words: object) -> list[object]:
    return [harness.torch_python(), "-m", "benchmarks.torch_fsdp", *words]


def speed(rounds: int, policy: str) -> None:
    """`gpt` on two workers."""
    ours = [sys.executable, "-m", "tfdist.launch", "--nproc", 2, "-m", WORKER, "gpt"]
    commands = {
        "`FullyShardedStrategy`": [*ours, _SHARDED],
        "`DataParallelStrategy`": [*ours, _REPLICATED],
        "FSDP2": peer("gpt", 2),
    }
    with turns.Race() as race:
        outputs = [race.enter(k, [*v, "race", "--policy", policy], 1) for k, v in commands.items()]
        if len(counts := {turns.last_numbers(output)[0] for output in outputs}) > 1:
            sys.exit(f"The models differ: they have {counts} weights.")
        speeds = race.run(rounds)
    first = next(iter(speeds.values()))
    rows = [[name, f"{1000 / each:,.0f}", f"{first / each:.2f}"] for name, each in speeds.items()]
    print(harness.table([f"`gpt`, {policy}", "ms an update", "our speed over theirs"], rows))


def memory() -> None:
    """`deep` on four workers. The resume is by new processes."""
    with tempfile.TemporaryDirectory() as folder:
        ours = [
            report
            for task in ("checkpoint", "resume")
            for report in reports(
                harness.launched(4, WORKER, "deep", _SHARDED, task, "--folder", folder)
            )
        ]
    theirs, rows = reports(harness.run(peer("deep", 4, "train"))), []
    whole = 16 * ours[0]["weights"] / 2**20
    for name, found in (("tfdist", ours), ("FSDP2", theirs)):
        for phase in dict.fromkeys(phase for report in found for phase in report["peaks"]):
            peak = max(report["peaks"].get(phase, 0) for report in found)
            rows.append([f"{name}, {phase}", f"{peak:,.0f}", f"{peak / whole:.0%}"])
    print(harness.table(["`deep`", "peak MiB above idle", "of 16 bytes a weight"], rows))


def tracing(rounds: int) -> None:
    """What the first update of `deep` takes beyond a later one. Four replicas would not fit."""

    def seconds(layout: str) -> float:
        first, *later = reports(harness.launched(2, WORKER, "deep", layout, "train"))[0]["seconds"]
        return first - statistics.median(later)

    found = harness.medians(
        {"fsdp": lambda: seconds(_SHARDED), "data": lambda: seconds(_REPLICATED)}, rounds
    )
    rows = [[name, f"{each:.1f}", f"{each / found['data']:.2f}"] for name, each in found.items()]
    print(harness.table(["`deep`", "seconds to trace and compile", "ratio"], rows))


def main() -> None:
    parts = "speed", "memory", "tracing"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fsdp", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, choices=range(1, 51), default=10, metavar="1..50")
    parser.add_argument("--policy", choices=("float32", "mixed_bfloat16"), default="float32")
    options = parser.parse_args()
    if options.only in (None, "speed"):
        speed(options.rounds, options.policy)
    if options.only in (None, "memory"):
        memory()
    if options.only in (None, "tracing"):
        tracing(max(1, options.rounds // 5))


if __name__ == "__main__":
    main()
