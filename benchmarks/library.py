"""Times the library's two loops against each other, and its wrappers against Keras's own."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfdist
from benchmarks import harness
from tfdist import data, models
from tfdist.optimizers import Accumulate, LossScale

GLOBAL_BATCH, BLOCK, BATCHES = 64, 25, 100


class Stopwatch(keras.callbacks.Callback):
    """Times one pass, without what either loop does before its first batch."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.images_per_second = BATCHES * GLOBAL_BATCH / (time.perf_counter() - self.start)


def contestant(
    strategy: Any,
    network: str,
    optimizer: Callable[[], Any],
    batches: tf.data.Dataset,
    ours: bool = False,
) -> Callable[[], float]:
    """A function that trains for two passes, and returns the speed of the second."""
    with strategy.scope():
        model = getattr(models, network)((28, 28, 1), 10)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer(), loss, metrics=["accuracy"], steps_per_execution=BLOCK)

    def train() -> float:
        watch = Stopwatch()
        if ours:
            tfdist.fit(model, batches, steps=2 * BATCHES, eval_every=BATCHES, callbacks=[watch])
        else:
            model.fit(batches, epochs=2, shuffle=False, verbose=0, callbacks=[watch])
        return watch.images_per_second

    return train


def compare(name: str, folder: Path, rounds: int) -> None:
    strategy = tfdist.DataParallelStrategy()
    records = data.load("fashion_mnist", folder).train
    rows = tf.data.Dataset.from_tensor_slices((records.images / np.float32(255), records.labels))
    batches = rows.batch(GLOBAL_BATCH).take(BATCHES).cache()
    if name == "loops":
        make = functools.partial(contestant, strategy, "lenet", keras.optimizers.Adam, batches)
        pairs = {"`lenet`, 2 workers: `model.fit` against `tfdist.fit`": (make(), make(ours=True))}
    else:

        def ours() -> Any:
            return LossScale(Accumulate(keras.optimizers.Adam(), 4))

        def theirs() -> Any:
            adam = keras.optimizers.Adam(gradient_accumulation_steps=4)
            return keras.optimizers.LossScaleOptimizer(adam)

        default = tf.distribute.get_strategy()
        pairs = {
            f"`{network}`, {where}: our wrappers against Keras's": (
                contestant(host, network, ours, batches),
                contestant(default, network, theirs, batches),
            )
            for network in ("mlp", "lenet")
            for where, host in (("1 worker", strategy), ("no strategy", default))
        }
    for label, (first, second) in pairs.items():
        a, b = harness.medians({"first": first, "second": second}, rounds).values()
        if strategy.is_chief:
            print(f"{label}\t{a:,.0f}\t{b:,.0f}\t{a / b:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.library", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=11, metavar="1..25")
    parser.add_argument("--compare", choices=("loops", "wrappers"), help="run one, in this process")
    options = parser.parse_args()
    if options.compare:
        return compare(options.compare, options.data_dir, options.rounds)
    rows = []
    for name, workers in (("loops", 2), ("wrappers", 1)):
        output = harness.launched(workers, __spec__.name, *sys.argv[1:], "--compare", name).output
        rows += [line.removeprefix("[0] ").split("\t") for line in output.splitlines()]
    print(harness.table(["images a second: A against B", "A", "B", "A / B"], rows))


if __name__ == "__main__":
    main()
