"""Sums the gradients of sharded variables, so that each worker gets the sum for its own run."""

import math
from collections.abc import Mapping

import tensorflow as tf

from tfdist.comm import functional, shards, work
from tfdist.comm.scaling import times
from tfdist.comm.work import Work
from tfdist.sharding.shards import ShardStore
from tfdist.types import Gradient, Scalar

_SCATTERED = "_tfdist_scattered"


def scatter(
    gradients: Mapping[ShardStore, Gradient], factor: Scalar
) -> Work[dict[ShardStore, tf.Tensor]]:
    """The runs of the members' sums of `factor * gradient`, in at least float32.

    Each gradient is for this worker's slice of its variable.
    """
    dense = {s: g for s, g in gradients.items() if not isinstance(g, tf.IndexedSlices)}
    totals = {s: _scatter_rows(s, g, factor) for s, g in gradients.items() if s not in dense}
    if not (first := next(iter(dense), None)):
        return work.together([]).then(lambda _: totals)
    terms = [tf.reshape(times(g, 1.0), [math.prod(s.slice_shape)]) for s, g in dense.items()]
    with first.group.about(first.label):
        runs = [store.runs for store in dense]
        started = shards.sum_runs(first.group, terms, runs, factor, first.bucket_bytes)
    return started.then(lambda sums: totals | dict(zip(dense, sums, strict=True)))


def remember(gradient: Gradient, factor: Scalar, total: tf.Tensor) -> None:
    """Notes that `scatter` has given `total` for this gradient."""
    vars(gradient)[_SCATTERED] = factor, total


def recall(gradient: Gradient, factor: Scalar) -> tf.Tensor | None:
    """What `scatter` has given for this gradient and factor, if it was called."""
    theirs, total = getattr(gradient, _SCATTERED, (None, None))
    is_same = theirs is factor or (isinstance(theirs, float) and theirs == factor)
    return total if is_same else None


def _scatter_rows(store: ShardStore, gradient: tf.IndexedSlices, factor: Scalar) -> tf.Tensor:
    """Only the rows that were looked up are sent."""
    values = tf.reshape(times(gradient.values, factor), [-1, *store.slice_shape[1:]])
    with store.group.about(store.label):
        rows = functional.allreduce_sparse(store.group, tf.IndexedSlices(values, gradient.indices))
    width, run = math.prod(store.slice_shape[1:]), store.mine
    first, count = run.start // width, -(-run.stop // width) - run.start // width
    places = rows.indices - first
    places = tf.where(places < count, places, -tf.ones_like(places))  # negative ones are dropped
    flat = tf.reshape(tf.math.unsorted_segment_sum(rows.values, places, count), [count * width])
    return flat[run.start - first * width : run.stop - first * width]
