"""Turns records into each worker's batches, in an order that does not depend on the layout.

Training reads one endless stream of examples. Position `p` in it holds record
`permutation(seed, p // N)[p % N]`, and update `t` takes positions `t * B` to `(t + 1) * B`,
however they are dealt to workers and micro-batches.
"""

import tensorflow as tf

from tfdist.data.records import Records

#: Micro-batches are looked up together until they hold about this many bytes, or an epoch.
_CHUNK_BYTES = 1 << 20


def order(count: int, seed: int) -> tf.data.Dataset:
    """The indices of each epoch's records. They depend on the seed and the epoch alone."""

    def permutation(epoch: tf.Tensor) -> tf.Tensor:
        key = tf.stack([tf.constant(seed, tf.int64), epoch])
        return tf.random.experimental.stateless_shuffle(tf.range(count), key, alg="philox")

    return tf.data.Dataset.counter().map(permutation)


def training(
    records: Records, batch_size: int, seed: int, rank: int, workers: int
) -> tf.data.Dataset:
    """This worker's endless micro-batches: every `workers`-th run of `batch_size` positions."""
    images, labels = _tensors(records)
    chunk = max(1, min(_CHUNK_BYTES // records.images[0].nbytes, len(records)) // batch_size)

    def read(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mine = tf.reshape(indices, [chunk, workers, batch_size])[:, rank]
        return tf.gather(images, mine), tf.gather(labels, mine)

    chunks = order(len(records), seed).rebatch(chunk * workers * batch_size, drop_remainder=True)
    endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return _on_demand(chunks.map(read).unbatch().apply(endless))


def validation(records: Records, batch_size: int, rank: int, workers: int) -> tf.data.Dataset:
    """This worker's share of the records, each of them once."""
    images, labels = _tensors(records)
    starts = tf.data.Dataset.range(rank * batch_size, len(records), workers * batch_size)
    return _on_demand(
        starts.map(lambda i: (images[i : i + batch_size], labels[i : i + batch_size]))
    )


def _tensors(records: Records) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.device("CPU:0"):
        return tf.constant(records.images), tf.constant(records.labels, tf.int32)


def _on_demand(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Looking up rows in memory costs less than handing them over from another thread."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return batches.with_options(options)
