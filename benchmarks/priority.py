"""How much of the exchange hides behind the passes, on a link that is limited. It needs root.

The link's rate is set so that an all-reduce of the gradient takes as long as both passes.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

from benchmarks import harness, namespaces
from benchmarks.scaling import seconds
from tfdist.overrides import override

#: Many rows and few weights, since the kernel limits the rate on the cores that also compute.
LAYERS, WIDTH, ROWS = 32, 256, 4096
BATCHES = 4
#: TCP hands the link up to 64 kB at once. With a smaller burst the kernel cuts that into packets,
#: which a network card would do, and takes a quarter of the cores' time for it.
BURST_KB = 80
_FRAMING = 1514 / 1448  # an Ethernet frame's bytes, over those that TCP carries in it


def work(rounds: int) -> None:
    import keras
    import tensorflow as tf

    import tfdist
    from benchmarks.stack import Stack
    from tfdist.optimizers import Accumulate, Shard

    strategy = tfdist.DataParallelStrategy()
    link = strategy.transport

    def sgd() -> keras.Optimizer:
        return keras.optimizers.SGD(1e-3)

    def job(
        optimizer: keras.Optimizer, overlaps: bool = True, owner: tf.distribute.Strategy = strategy
    ) -> Callable[[], float]:
        """Returns the function that times a batch, over an epoch of `model.fit`."""
        stack = Stack(owner, LAYERS, WIDTH, ROWS, optimizer)
        batches = tf.data.Dataset.from_tensors(stack.batch).repeat()
        is_ours = isinstance(owner, tfdist.MeshStrategy)
        data = owner.distribute_datasets_from_function(lambda _: batches) if is_ours else batches
        times: list[float] = []

        class Clock(keras.callbacks.Callback):
            LEAVES_WEIGHTS_ALONE = True

            def on_train_batch_end(self, batch: int, logs: object = None) -> None:
                times.append(time.perf_counter())

        def run() -> float:
            link.all_gather_object("the start of a turn")
            with override(link, "overlaps", overlaps):
                stack.model.fit(data, steps_per_epoch=2 + BATCHES, verbose=0, callbacks=[Clock()])
            return (times[-1] - times[-1 - BATCHES]) / BATCHES

        return run

    def slowest(run: Callable[[], float]) -> float:
        return max(link.all_gather_object("the times", run()))

    alone = job(sgd(), owner=tf.distribute.get_strategy())
    jobs = {
        "`Shard`, with P3": job(Shard(sgd())),
        "`Shard`, without overlap": job(Shard(sgd()), False),
        "data parallelism, with overlap": job(sgd()),
        "`Shard(Accumulate(2))`, with P3": job(Shard(Accumulate(sgd(), 2))),
        "`Shard(Accumulate(2))`, without overlap": job(Shard(Accumulate(sgd(), 2)), False),
        "`Accumulate(2)`, with overlap": job(Accumulate(sgd(), 2)),
        "`fsdp`": job(sgd(), owner=tfdist.FullyShardedStrategy()),
    }
    gradient = tf.zeros([LAYERS * (WIDTH + 1) * WIDTH])
    jobs["an all-reduce alone"] = lambda: seconds(lambda: link.allreduce(gradient), 1)
    found = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, run in jobs.items():  # the cores' speed keeps changing, and the rate follows it
            compute = slowest(alone)
            namespaces.limit(32e-6 * gradient.shape[0] * _FRAMING / compute, burst_kb=BURST_KB)
            found[name].append(slowest(run) / compute)
    if strategy.is_chief:
        print(json.dumps({name: statistics.median(x) for name, x in found.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.priority", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 6), default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.rounds)
    with namespaces.joined(1000) as hosts:
        job = [sys.executable, "-m", __spec__.name, "--worker", "--rounds", options.rounds]
        found = json.loads(harness.run(hosts.launch(1, job)).output.splitlines()[-1])
    rows = [[name, f"{ratio:.2f}"] for name, ratio in found.items()]
    print(harness.table(["", "time of a batch, over that of the compute alone"], rows))


if __name__ == "__main__":
    main()
