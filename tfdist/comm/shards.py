"""Reduce-scatter and all-gather for lists of vectors, where each worker owns some of them.

A worker's shard is the concatenation of its vectors. Each message holds the same chunk of every
shard, and at most about `bucket_bytes`.
"""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.comm import ProcessGroup, buckets, chunks, host, work
from tfdist.comm.scaling import times
from tfdist.comm.work import Work
from tfdist.types import Scalar

#: For each vector, the consecutive runs of it that the members have, in rank order.
Runs = Sequence[Sequence[range]]


def join(
    group: ProcessGroup, mine: Sequence[tf.Tensor], runs: Runs, bucket_bytes: int
) -> Work[list[tf.Tensor]]:
    """The whole vectors, given this worker's run of each."""
    if group.shares_memory:
        return work.of_ops(mine[0], group.join_unpacked(mine, runs))

    def start(places: list[int]) -> Work[list[tf.Tensor]]:
        sizes = [[len(runs[at][rank]) for at in places] for rank in range(group.size)]
        return _allgather(group, [mine[at] for at in places], sizes, bucket_bytes)

    return _for_each_dtype(mine, start)


def sum_runs(
    group: ProcessGroup, terms: Sequence[tf.Tensor], runs: Runs, factor: Scalar, bucket_bytes: int
) -> Work[list[tf.Tensor]]:
    """This worker's run of each sum of `factor * term`. A factor of 0 also clears NaN."""
    if group.shares_memory:
        return work.of_ops(terms[0], group.sum_runs_unpacked(terms, runs, factor))

    def start(places: list[int]) -> Work[list[tf.Tensor]]:
        scaled = [times(terms[at], factor) for at in places]
        owned = [
            [x[run.start : run.stop] for x, run in zip(scaled, own, strict=True)]
            for own in zip(*(runs[at] for at in places), strict=True)
        ]
        return _reduce_scatter(group, owned, bucket_bytes)

    return _for_each_dtype(terms, start)


def _reduce_scatter(
    group: ProcessGroup, owned: Sequence[Sequence[tf.Tensor]], bucket_bytes: int
) -> Work[list[tf.Tensor]]:
    """The sums of this worker's vectors. `owned[i]` has this worker's terms for worker i's."""
    sizes = [[vector.shape[0] for vector in vectors] for vectors in owned]
    dtype, works = owned[0][0].dtype, []
    for chunk in _chunks(sizes, dtype, bucket_bytes):
        rows = [_padded_parts(vectors, chunk, dtype) for vectors in owned]
        works.append(group.ireduce_scatter(tf.concat(list(itertools.chain(*rows)), 0)))
    return work.together(works).then(
        lambda totals: [_joined(parts, dtype) for parts in _regrouped(totals, sizes[group.rank])]
    )


def _allgather(
    group: ProcessGroup,
    mine: Sequence[tf.Tensor],
    sizes: Sequence[Sequence[int]],
    bucket_bytes: int,
) -> Work[list[tf.Tensor]]:
    """The whole vectors. Worker i has `sizes[i][j]` elements of vector j."""
    dtype = mine[0].dtype
    cuts = _chunks(sizes, dtype, bucket_bytes)
    counts = [[len(range(sum(lengths))[chunk]) for lengths in sizes] for chunk in cuts]
    works = [
        group.iallgather(_joined(_parts(mine, chunk), dtype), each)
        for chunk, each in zip(cuts, counts, strict=True)
    ]

    def unpack(messages: list[tf.Tensor]) -> list[tf.Tensor]:
        by_rank = [
            _regrouped([m[_places(c)[rank]] for m, c in zip(messages, counts, strict=True)], own)
            for rank, own in enumerate(sizes)
        ]
        return [_joined([*itertools.chain(*parts)], dtype) for parts in zip(*by_rank, strict=True)]

    return work.together(works).then(unpack)


def _joined(parts: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    return tf.concat(parts, 0) if parts else tf.zeros([0], dtype)


def _for_each_dtype(
    vectors: Sequence[tf.Tensor], start: Callable[[list[int]], Work[list[tf.Tensor]]]
) -> Work[list[tf.Tensor]]:
    """Gives `start` the indices of each dtype's vectors, and puts the results back in order."""
    groups = buckets.assign([(vector.dtype, 0) for vector in vectors], 1)

    def in_order(results: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        found = dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))
        return [found[at] for at in range(len(vectors))]

    return work.together([start(places) for places in groups]).then(in_order)


def _chunks(sizes: Sequence[Sequence[int]], dtype: tf.DType, bucket_bytes: int) -> list[slice]:
    longest = max(map(sum, sizes))
    max_bytes = max(1, bucket_bytes // len(sizes) // host.ALIGNMENT) * host.ALIGNMENT
    return chunks.slices(longest, dtype.size, max_bytes) if longest else []


def _places(sizes: Sequence[int]) -> list[slice]:
    """Where vectors of these sizes lie in their concatenation."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _parts(vectors: Sequence[tf.Tensor], chunk: slice) -> list[tf.Tensor]:
    """The slices that make up `concat(vectors)[chunk]`."""
    parts = chunks.parts([vector.shape[0] for vector in vectors], chunk)
    return [v[part.start : part.stop] for v, part in zip(vectors, parts, strict=True) if part]


def _padded_parts(vectors: Sequence[tf.Tensor], chunk: slice, dtype: tf.DType) -> list[tf.Tensor]:
    parts = _parts(vectors, chunk)
    missing = chunk.stop - chunk.start - sum(part.shape[0] for part in parts)
    return [*parts, tf.zeros([missing], dtype)] if missing else parts


def _regrouped(vectors: Sequence[tf.Tensor], sizes: Sequence[int]) -> list[list[tf.Tensor]]:
    """Cuts `concat(vectors)` at `sizes`, without concatenating."""
    return [_parts(vectors, place) for place in _places(sizes)]
