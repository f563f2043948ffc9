"""What `Shard` does to the memory and the speed of two workers, on 50 million weights with Adam."""

import argparse
import functools
import json
import resource
import statistics
from pathlib import Path

from benchmarks import harness


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def work(is_sharded: bool) -> None:
    import keras

    import tfdist
    from benchmarks.stack import Stack

    strategy, adam = tfdist.DataParallelStrategy(), keras.optimizers.Adam(1e-5)
    stack = Stack(strategy, 12, 2048, 32, tfdist.optimizers.Shard(adam) if is_sharded else adam)
    before = resident_mib()
    with strategy.scope():
        stack.model.optimizer.build(stack.model.trainable_variables)
    state = resident_mib() - before
    milliseconds = 1000 * statistics.median(stack.time(12)[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([8 * stack.model.count_params() / 2**20, state, peak, milliseconds]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shard", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=3, metavar="1..25")
    parser.add_argument("--worker", choices=("Adam", "Shard"), help=argparse.SUPPRESS)
    options, memory = parser.parse_args(), {}
    if options.worker:
        return work(options.worker == "Shard")

    def milliseconds(name: str) -> float:
        lines = harness.launched(2, __spec__.name, "--worker", name).output.splitlines()
        *memory[name], time = map(max, zip(*(json.loads(line[4:]) for line in lines), strict=True))
        return time

    contestants = {name: functools.partial(milliseconds, name) for name in ("Adam", "Shard")}
    rows = [
        [f"`{name}`", f"{state:,.0f}", f"{state / whole:.1%}", f"{peak:,.0f}", f"{time:,.0f}"]
        for name, time in harness.medians(contestants, options.rounds).items()
        for whole, state, peak in [memory[name]]
    ]
    header = ["", "resident MiB that the state adds", "of Adam's", "peak MiB", "ms an update"]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
