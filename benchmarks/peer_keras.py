"""The peers that run Keras, each tuned as its users would.

All hold the data in memory, run many steps a call, track no metric but the loss, and log nothing
but the number of weights after each block of updates.
"""

import argparse
import gzip
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import networks

BLOCK = 50


def read(folder: Path, name: str, header: int) -> np.ndarray:
    path = next(folder.glob(f"{name}*"))
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(data, np.uint8, offset=header)


def batches(options: argparse.Namespace, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled and scaled before the clock starts."""
    images = read(options.data_dir, "train-images", 16).reshape(-1, *networks.SHAPE)
    labels = read(options.data_dir, "train-labels", 8).astype("int32")
    order = np.random.default_rng(seed).permutation(len(labels))[: len(labels) // rows * rows]
    order = order.reshape(-1, rows)
    return images[order] / np.float32(255), labels[order]


def dataset(options: argparse.Namespace, rows: int, seed: int = 0) -> Any:
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(batches(options, rows, seed)).repeat()


def fit(keras: Any, model: Any, data: Any, options: argparse.Namespace) -> None:
    """One epoch, since starting another costs time."""

    def after_batch(batch: int, logs: Any) -> None:
        if (batch + 1) % options.block == 0 and not options.rank:
            report(model)

    watch = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    model.fit(data, steps_per_epoch=options.lines * options.block, verbose=0, callbacks=[watch])


def report(model: Any) -> None:
    os.write(1, b"%d\n" % sum(math.prod(weight.shape) for weight in model.trainable_weights))


def compiled(keras: Any, options: argparse.Namespace, block: int = BLOCK) -> Any:
    model = networks.build(options.model, keras)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    block = math.gcd(block, options.block)
    model.compile("adam", loss, steps_per_execution=block, jit_compile=options.xla)
    return model


def stock(options: argparse.Namespace) -> None:
    import keras

    data = dataset(options, options.workers * options.batch_size)
    fit(keras, compiled(keras, options), data, options)


def jax(options: argparse.Namespace) -> None:
    os.environ.update(KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES=str(options.workers))
    os.environ["NPROC"] = str(2 * options.workers)  # with one thread a device, it deadlocks
    import keras

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    images, labels = batches(options, options.workers * options.batch_size)
    endless = ((images[i % len(labels)], labels[i % len(labels)]) for i in range(2**62))
    fit(keras, compiled(keras, options, block=1), endless, options)


def mirrored(options: argparse.Namespace) -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    import tf_keras
    from tensorflow.python.eager import context

    # Between its turns the job stands still for longer than the usual limit of 10 s.
    leader = "/job:worker/replica:0/task:0"
    context.context().configure_coordination_service(
        "standalone", leader, heartbeat_timeout_in_ms=600_000
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = compiled(tf_keras, options)
    data = strategy.distribute_datasets_from_function(
        lambda place: dataset(options, options.batch_size, place.input_pipeline_id)
    )
    fit(tf_keras, model, data, options)


def free(options: argparse.Namespace) -> None:
    """Workers that never talk, in a bare loop whose update XLA compiles."""
    import keras
    import tensorflow as tf

    model, optimizer = networks.build(options.model, keras), keras.optimizers.Adam()
    optimizer.build(weights := model.trainable_variables)
    update = tf.function(lambda gradients: optimizer.apply(gradients, weights), jit_compile=True)
    source = iter(dataset(options, options.batch_size, options.rank))

    @tf.function
    def train(updates: tf.Tensor) -> None:
        for _ in tf.range(updates):
            images, labels = next(source)
            with tf.GradientTape() as tape:
                logits = model(images, training=True)
                loss = tf.reduce_mean(
                    tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                )
            update(tape.gradient(loss, weights))

    for _ in range(options.lines):
        train(tf.constant(options.block))
        report(model)


def start_workers(options: argparse.Namespace) -> None:
    """One process a core."""
    addresses = []
    for _ in range(options.workers):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            addresses.append(f"127.0.0.1:{probe.getsockname()[1]}")
    cores, workers = sorted(os.sched_getaffinity(0)), []
    for rank in range(options.workers):
        cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
        threads = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
        environment = os.environ | dict.fromkeys(threads, "1") | {"TF_CONFIG": json.dumps(cluster)}
        pinned = ["taskset", "-c", str(cores[rank % len(cores)]), sys.executable]
        command = [*pinned, "-m", __spec__.name, *sys.argv[1:], "--rank", str(rank)]
        workers.append(subprocess.Popen(command, env=environment))
    for worker in workers:
        if worker.wait(3600):
            sys.exit("A worker failed.")


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (stock, jax, mirrored, free)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--xla", action="store_true", help="compile the whole step")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    for flag in ("--workers", "--batch-size", "--block", "--lines"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    has_workers = arguments.peer in ("mirrored", "free") and arguments.rank is None
    (start_workers if has_workers else peers[arguments.peer])(arguments)
