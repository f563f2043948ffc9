"""Times the all-reduce of two workers by size: from inside a graph, in MPI alone, and in Gloo."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable

from benchmarks import harness

SIZES = {"4 B": 4, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}


def repeats(size: int) -> int:
    return max(10, min(1000, (200 << 20) // size))


def work(rounds: int) -> None:
    """The graph and MPI take turns in one job."""
    import numpy as np
    import tensorflow as tf

    import tfdist
    from tfdist import collectives, graph

    strategy = tfdist.DataParallelStrategy("mpi")
    from mpi4py import MPI

    @tf.function(autograph=False)
    def ours(values: tf.Tensor, count: int) -> tf.Tensor:
        turn = lambda done, x: (done + 1, collectives.allreduce(x))  # noqa: E731
        return graph.loop(lambda done, _: done < count, turn, 0, values)[1]

    def alone(mine: np.ndarray, total: np.ndarray, count: int) -> None:
        for _ in range(count):
            MPI.COMM_WORLD.Allreduce(mine, total)

    def seconds(run: Callable[[int], object], count: int) -> float:
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    results = []
    for size in SIZES.values():
        mine, total = (np.full(size // 4, 0, "float32") for _ in range(2))
        runs = functools.partial(ours, tf.constant(mine)), functools.partial(alone, mine, total)
        times = [[seconds(run, repeats(size)) for run in runs] for _ in range(1 + rounds)]
        results.append([statistics.median(column) for column in zip(*times[1:], strict=True)])
    if strategy.is_chief:
        print(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.allreduce", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=7, metavar="1..25")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.rounds)
    output = harness.launched(2, __spec__.name, "--worker", "--rounds", options.rounds).output
    order = json.dumps([options.rounds, [[size, repeats(size)] for size in SIZES.values()]])
    peer = [harness.torch_python(), "-m", "benchmarks.torch_allreduce", order]
    gloo = json.loads(harness.run(peer).output)
    rows = [
        [name, *(f"{1000 * time:.3f}" for time in (ours, alone, theirs)), f"{ours / alone:.2f}"]
        for name, (ours, alone), theirs in zip(
            SIZES, json.loads(output.removeprefix("[0] ")), gloo, strict=True
        )
    ]
    print(harness.table(["", "in a graph, ms", "MPI alone", "Gloo", "graph against MPI"], rows))


if __name__ == "__main__":
    main()
