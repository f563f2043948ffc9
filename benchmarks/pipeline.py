"""Measures a two-stage pipeline: its speed against one core and PyTorch, and its memory."""

import argparse
import functools
import json
import sys

from benchmarks import harness

MICRO_BATCHES = 16

#: What the second core is worth at the time. On a shared host that is less than the first.
SIDE_BY_SIDE = "Keras, two processes that never talk"


def ours(workers: int, *options: object) -> dict[str, float]:
    """Runs `pipeline_worker.py`. With several workers, each figure is the largest of theirs."""
    launch = ["-m", "tfdist.launch", "--nproc", workers] if workers > 1 else []
    command = [sys.executable, *launch, "-m", "benchmarks.pipeline_worker", *options]
    lines = harness.run(command).output.splitlines()
    reports = [json.loads(line[line.index("{") :]) for line in lines if "{" in line]
    return {name: max(report[name] for report in reports) for name in reports[0]}


def pytorch(*options: object) -> dict[str, float]:
    command = [harness.torch_python(), "-m", "benchmarks.torch_pipeline", *options]
    return json.loads(harness.run(command).output)


def speed(options: argparse.Namespace) -> str:
    job = ["--layers", 8, "--width", options.width, "--rows", options.rows]
    job += ["--micro-batches", MICRO_BATCHES, "--updates", options.updates]
    runs = {"Keras, one process on one core": functools.partial(ours, 1, *job)}
    runs[SIDE_BY_SIDE] = functools.partial(ours, 2, *job)
    for schedule in options.schedules:
        same = [*job, "--schedule", schedule]
        runs[f"tfdist, `{schedule}`"] = functools.partial(ours, 2, *same)
        runs[f"`torch.distributed.pipelining`, `{schedule}`"] = functools.partial(pytorch, *same)
    contestants = {name: lambda run=run: run()["rows_per_second"] for name, run in runs.items()}
    rates = harness.medians(contestants, options.rounds)
    rates[SIDE_BY_SIDE] *= 2
    alone = next(iter(rates.values()))
    rows = [[name, f"{rate:,.0f}", f"{rate / alone:.2f}"] for name, rate in rates.items()]
    return harness.table(["", "rows/s", "against one core"], rows)


def memory(options: argparse.Namespace) -> str:
    job = ["--layers", 24, "--width", 2 * options.width, "--rows", 32, "--updates", 1]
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
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=5, metavar="1..25")
    parser.add_argument("--width", type=int, default=1024, help="of a layer; twice that for memory")
    parser.add_argument("--rows", type=int, default=256, help="of a micro-batch, for speed")
    parser.add_argument("--updates", type=int, default=4, help="timed in each round")
    schedules = ("1f1b", "gpipe", "zero_bubble")
    parser.add_argument("--schedules", nargs="+", choices=schedules, default=["1f1b"])
    options = parser.parse_args()
    for measure in (speed, memory):
        if options.only in (None, measure.__name__):
            print(measure(options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
