"""Measures a two-stage pipeline: its speed against one core and PyTorch, and its memory."""

import argparse
import json
import sys

from benchmarks import harness, turns

MICRO_BATCHES = 16


def command(workers: int, *options: object) -> list[object]:
    launch = ["-m", "tfdist.launch", "--nproc", workers] if workers > 1 else []
    return [sys.executable, *launch, "-m", "benchmarks.pipeline_worker", *options]


def ours(workers: int, *options: object) -> dict[str, float]:
    """With several workers, each figure is the largest of theirs."""
    lines = harness.run(command(workers, *options)).output.splitlines()
    reports = [json.loads(line[line.index("{") :]) for line in lines if "{" in line]
    return {name: max(report[name] for report in reports) for name in reports[0]}


def speed(options: argparse.Namespace) -> str:
    job = ["--layers", 8, "--width", options.width, "--rows", options.rows]
    job += ["--micro-batches", MICRO_BATCHES, "--updates", 1000]
    commands = {"Keras, one process on one core": command(1, *job)}
    for schedule in options.schedules:
        same = [*job, "--schedule", schedule]
        peer = [harness.torch_python(), "-m", "benchmarks.torch_pipeline", *same]
        commands[f"tfdist, `{schedule}`"] = command(2, *same)
        commands[f"`torch.distributed.pipelining`, `{schedule}`"] = peer
    with turns.Race() as race:
        for name, words in commands.items():
            race.enter(name, words, options.rows * MICRO_BATCHES)
        rates = race.run(options.rounds)
    alone = next(iter(rates.values()))
    rows = [[name, f"{rate:,.0f}", f"{rate / alone:.2f}"] for name, rate in rates.items()]
    return harness.table(["", "rows/s", "against one core"], rows)


def memory(options: argparse.Namespace) -> str:
    job = ["--layers", 24, "--width", 2 * options.width, "--rows", 32, "--updates", 3]
    few, many = (["--micro-batches", count, "--schedule", "1f1b"] for count in (4, 40))
    idle = ours(1, "--idle")["peak_mib"]
    unsplit = ours(1, *job, "--micro-batches", 4)
    runs = {
        f"Keras, {unsplit['weights']:,} weights": unsplit,
        "2 stages, 4 micro-batches": ours(2, *job, *few),
        "2 stages, 40 micro-batches": ours(2, *job, *many),
    }
    peaks = {name: run["peak_mib"] - idle for name, run in runs.items()}
    whole = unsplit["peak_mib"] - idle
    rows = [[name, f"{peak:,.0f}", f"{peak / whole:.0%}"] for name, peak in peaks.items()]
    return harness.table(["", f"peak MiB, less {idle:,.0f} when idle", "share"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=15, metavar="1..100")
    parser.add_argument("--width", type=int, default=1024, help="of a layer; twice that for memory")
    parser.add_argument("--rows", type=int, default=256, help="of a micro-batch, for speed")
    schedules = ("1f1b", "gpipe", "zero_bubble")
    parser.add_argument("--schedules", nargs="+", choices=schedules, default=["1f1b"])
    options = parser.parse_args()
    for measure in (speed, memory):
        if options.only in (None, measure.__name__):
            print(measure(options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
