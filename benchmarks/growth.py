"""How the time of an update, and that of tracing it, grow with the job. It runs on two workers."""

import argparse
import gc
import statistics

from benchmarks import harness

BASE = {"layers": 4, "width": 256, "steps": 2, "updates": 5}
GROWN = {
    "the weights": {"width": 811},
    "the layers": {"layers": 40},
    "the accumulation steps": {"steps": 20},
    "the updates in a call": {"updates": 50},
}


def work(rounds: int) -> None:
    import keras
    import numpy as np

    import tfdist
    from benchmarks.stack import Stack

    strategy = tfdist.DataParallelStrategy()

    def seconds(layers: int, width: int, steps: int, updates: int) -> tuple[float, float]:
        optimizer = tfdist.optimizers.Accumulate(keras.optimizers.Adam(1e-5), steps)
        gc.collect()
        gc.freeze()  # or a collection, which walks all earlier graphs, falls on one of the jobs
        tracing, times = Stack(strategy, layers, width, 32, optimizer).time(25, updates)
        return statistics.median(times), tracing

    seconds(**BASE)  # what TensorFlow does once
    jobs = [BASE, *(BASE | change for change in GROWN.values())]
    base, *grown = np.median([[seconds(**job) for job in jobs] for _ in range(rounds)], 0)
    rows = [
        [name, *(f"{ratio:.1f}" for ratio in times / base)]
        for name, times in zip(GROWN, grown, strict=True)
    ]
    if strategy.is_chief:
        print(harness.table(["ten times", "time of an update", "time of tracing"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=5, metavar="1..25")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.rounds)
    output = harness.launched(2, __spec__.name, "--worker", "--rounds", options.rounds).output
    print(output.replace("[0] ", ""), end="")


if __name__ == "__main__":
    main()
