"""One process of the pipeline benchmark: a stack of equal dense layers, trained with Adam.

With `--schedule` it is one of two stages. Without, it is plain Keras on the whole batch. Either
way it has one core. The first prints a line for each update, and
all end with a JSON object.
"""

import argparse
import json
import os
import resource

import keras
import tensorflow as tf

import tfdist


def train(options: argparse.Namespace, strategy: tf.distribute.Strategy) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    with strategy.scope():
        dense = [
            keras.layers.Dense(options.width, "relu", name=f"dense_{index}")
            for index in range(options.layers)
        ]
        model = keras.Sequential([keras.Input((options.width,)), *dense])
        model.compile(keras.optimizers.Adam(1e-4), "mse")
    rows = options.rows * options.micro_batches
    batch = tuple(tf.random.normal([rows, options.width]) for _ in "xy")
    batches = tf.data.Dataset.from_tensors(batch).repeat(options.updates)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: print(flush=True))
    is_first = getattr(strategy, "is_chief", True)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[note] * is_first)
    return {"weights": model.count_params()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--layers", "--width", "--rows", "--micro-batches", "--updates"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--schedule")
    parser.add_argument("--idle", action="store_true", help="only start TensorFlow")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    cores = sorted(os.sched_getaffinity(0))  # the launcher has given each worker its own
    os.sched_setaffinity(0, cores[:1])
    strategy = tf.distribute.get_strategy()
    if options.schedule:
        splits = [f"dense_{options.layers // 2}"]
        strategy = tfdist.PipelineStrategy(2, options.micro_batches, options.schedule, splits)
    tf.zeros([])
    report = {} if options.idle else train(options, strategy)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({**report, "peak_mib": peak}))


if __name__ == "__main__":
    main()
