"""Turns records into each worker's batches, in an order that does not depend on the layout.

Training reads one endless stream of examples. Position `p` in it holds record
`permutation(seed, p // N)[p % N]`, and update `t` takes positions `t * B` to `(t + 1) * B`,
however they are split over workers and micro-batches.

Images are raw pixels: uint8, or float32 from 0 to 255 in a set of ImageNet's kind. Iterate under
`tfdist.graph.plain_errors()` to get a bad record's `UsageError` as itself.
"""

import os
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist.data import crops, ending
from tfdist.data.records import Records
from tfdist.data.stored import Stored, ThreadLimits
from tfdist.errors import require_count

#: Micro-batches are looked up together until they hold about this many bytes, or an epoch.
_CHUNK_BYTES = 1 << 20
#: From files, until they hold this many records, each of which may be a large photograph.
_CHUNK_RECORDS = 256
_READERS = 4

Lookup = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def order(count: int, seed: int, start: int = 0) -> tf.data.Dataset:
    """The indices of each epoch's records, from position `start` on."""

    def permutation(epoch: tf.Tensor) -> tf.Tensor:
        key = tf.stack([tf.constant(seed, tf.int64), epoch])
        indices = tf.random.experimental.stateless_shuffle(tf.range(count), key, alg="philox")
        return indices[tf.maximum(start - epoch * count, 0) :]

    return tf.data.Dataset.counter(start // count).map(permutation)


def rows_of(rank: int, workers: int, total: int) -> range:
    """A worker's share of `total` consecutive rows."""
    return range(rank * total // workers, (rank + 1) * total // workers)


def training(
    records: Records | Stored,
    batch_size: int,
    seed: int,
    rank: int,
    workers: int,
    *,
    total: int | None = None,
    start: int = 0,
    distort: bool = True,
    keyed: bool = True,
    parallel: int = 48,
    readers: int | None = None,
) -> tf.data.Dataset:
    """This worker's endless micro-batches: every `workers`-th block of `batch_size` positions.

    Args:
        total: The rows of all workers' micro-batches together, if those differ in size. This
            worker's `batch_size` is then that of `rows_of`.
        start: How many positions all workers together have consumed.
        distort: Whether large pictures get a random crop, or the central one of validation.
        keyed: Whether to give the keys.
        parallel: The most threads that decode at once. The worker's cores are a limit too.
        readers: The most threads that read at once.

    Returns:
        Images, int32 labels and int64 keys. A row's key is (seed, position), its stateless seed.
    """
    start, chunk = require_count("start", start, minimum=0), _chunk(records, batch_size)
    total = total or workers * batch_size
    span = chunk * total
    mine = np.arange(span).reshape(chunk, total)[:, rows_of(rank, workers, total)]

    def select(number: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        positions = start + number * span + mine
        keys = tf.stack([tf.constant(seed, tf.int64, mine.shape), positions], axis=-1)
        return tf.gather(indices, mine), keys

    chunks = order(len(records), seed, start).rebatch(span, drop_remainder=True)
    chunks = chunks.enumerate().map(select)
    threads = _Threads(records, parallel, readers)
    if isinstance(records, Stored) and records.sizes_vary:

        def example(index: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, ...]:
            found = _cropped(records, threads.limits, index, key if distort else None)
            return (*found, key) if keyed else found

        examples = threads.map(chunks.unbatch().unbatch(), example)
        batches = examples.batch(batch_size, drop_remainder=True).prefetch(2)
    else:
        lookup = _lookup(records, threads.limits)
        found = threads.map(chunks, lambda i, keys: (*lookup(i), keys) if keyed else lookup(i))
        batches = found.unbatch()
    endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return batches.apply(endless).with_options(threads.options())


def validation(
    records: Records | Stored,
    batch_size: int,
    rank: int,
    workers: int,
    *,
    parallel: int = 48,
    readers: int | None = None,
) -> tf.data.Dataset:
    """This worker's share of the images and labels, each of them once."""
    starts = tf.data.Dataset.range(rank * batch_size, len(records), workers * batch_size)
    runs = starts.map(lambda first: tf.range(first, tf.minimum(first + batch_size, len(records))))
    threads = _Threads(records, parallel, readers)
    if isinstance(records, Stored) and records.sizes_vary:
        examples = threads.map(runs.unbatch(), lambda i: _cropped(records, threads.limits, i, None))
        known = tf.data.experimental.assert_cardinality(runs.cardinality())
        batches = examples.batch(batch_size).apply(known).prefetch(2)
    else:
        batches = threads.map(runs, _lookup(records, threads.limits))
    return batches.with_options(threads.options())


class _Threads:
    """The threads that fetch records. Rows in memory get none: a hand-over costs more."""

    def __init__(self, records: Records | Stored, parallel: int, readers: int | None) -> None:
        decoders = min(require_count("parallel", parallel), _cores())
        readers = _READERS if readers is None else require_count("readers", readers)
        self.limits = ThreadLimits(threading.Semaphore(readers), threading.Semaphore(decoders))
        self._count = readers + decoders if isinstance(records, Stored) else None

    def map(self, dataset: tf.data.Dataset, fetch: Callable[..., object]) -> tf.data.Dataset:
        return dataset.map(fetch, num_parallel_calls=self._count)

    def options(self) -> tf.data.Options:
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread can stall the end of the process
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        # The training step may be waiting, on the only thread that TensorFlow has for it.
        options.threading.private_threadpool_size = self._count or _cores()
        if self._count:
            options.threading.max_intra_op_parallelism = 1
        return options


def _cores() -> int:
    """This worker's share of the cores, which a launcher gives as TensorFlow's thread count."""
    given = tf.config.threading.get_intra_op_parallelism_threads()
    given = given or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return given or usable or 1


def _chunk(records: Records | Stored, batch_size: int) -> int:
    rows = (
        _CHUNK_BYTES // records.images[0].nbytes if isinstance(records, Records) else _CHUNK_RECORDS
    )
    return max(1, min(rows, len(records)) // batch_size)


def _lookup(records: Records | Stored, limits: ThreadLimits) -> Lookup:
    """From indices of any shape to images of one size and their labels."""
    if isinstance(records, Records):
        with tf.device("CPU:0"):
            images, labels = tf.constant(records.images), tf.constant(records.labels, tf.int32)

        def gather(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = indices % len(records.labels)  # `Repeated` is longer than its arrays
            return tf.gather(images, rows), tf.gather(labels, rows)

        return gather

    def fetch(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, labels = records.batch(indices.ravel(), limits)
        return images.reshape(*indices.shape, *records.shape), labels.reshape(indices.shape)

    def read(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images, labels = _in_python(fetch, indices, [tf.uint8, tf.int32])
        images.set_shape([*indices.shape, *records.shape])
        labels.set_shape(indices.shape)
        return images, labels

    return read


def _cropped(
    records: Stored, limits: ThreadLimits, index: tf.Tensor, key: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """One large picture and its label. With a key, the crop is random."""

    def fetch(index: np.ndarray) -> tuple[np.ndarray, np.int32, np.ndarray]:
        ((pixels, label, boxes),) = records.examples(np.reshape(index, 1), limits)
        return pixels, np.int32(label), boxes

    side, _, channels = records.shape
    pixels, label, boxes = _in_python(fetch, index, [tf.uint8, tf.int32, tf.float32])
    pixels.set_shape([None, None, channels])
    label.set_shape([])
    boxes.set_shape([None, 4])
    image = (
        crops.central(pixels, side) if key is None else crops.at_random(pixels, boxes, key, side)
    )
    return image, label


def _in_python(
    fetch: Callable[..., object], indices: tf.Tensor, dtypes: list[tf.DType]
) -> list[tf.Tensor]:
    # Under `enable_op_determinism`, tf.data would run a stateful function on one thread.
    return tf.numpy_function(ending.awaited()(fetch), [indices], dtypes, stateful=False)
