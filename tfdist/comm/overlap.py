"""Sums gradients bucket by bucket, while the backward pass still computes the later ones.

This is DDP's overlap (Li et al., 2020). Workers that share memory gain nothing from it, since their
own cores move the bytes. They sum after the pass, and pack only what is small.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, buckets, work
from tfdist.comm.packing import static_bytes
from tfdist.comm.scaling import times
from tfdist.comm.work import Work
from tfdist.internals import tracing
from tfdist.types import Condition, Scalar

#: The last bucket overlaps with nothing, so use about this many, unless they would be tiny.
BUCKETS, _SMALLEST_BYTES = 32, 64 << 10
#: From this size on, a tensor in shared memory costs less as it is than in a bucket.
_UNPACKED_BYTES = 128 << 10

T = TypeVar("T")


def allreduce(
    group: ProcessGroup,
    tensors: Sequence[tf.Tensor],
    bucket_bytes: int,
    factor: Scalar = 1.0,
    unscaled: Sequence[tf.Tensor] = (),
) -> list[tf.Tensor]:
    """The sums of `unscaled`, and then those of `factor * tensors`.

    All are float32 or float64, with static shapes, and in the order of their computation.
    """
    everything = [*unscaled, *tensors]
    factors = [1.0] * len(unscaled) + [factor] * len(tensors)
    if is_possible(group):
        return start_allreduce(group, everything, bucket_bytes, factors).wait()
    is_large = [group.shares_memory and static_bytes(t) >= _UNPACKED_BYTES for t in tensors]
    is_large = [False] * len(unscaled) + is_large
    large = list(itertools.compress(everything, is_large))
    small = [
        times(*pair)
        for *pair, alone in zip(everything, factors, is_large, strict=True)
        if not alone
    ]
    if group.can_sum_unpacked(everything) and sum(map(static_bytes, everything)) <= bucket_bytes:
        filled = buckets.fill(small, bucket_bytes)
        totals = group.sum_unpacked([*(times(t, factor) for t in large), *(b.flat for b in filled)])
        of_large, of_small = totals[: len(large)], buckets.unpack(filled, totals[len(large) :])
    else:
        with tf.control_dependencies(large):  # each meeting within the pass would add a wait
            of_small = buckets.fused(small, group.allreduce, bucket_bytes, aligned_first=True)
        of_large = []
        for places in buckets.assign([(None, static_bytes(t)) for t in large], bucket_bytes):
            of_large += group.sum_scaled([large[place] for place in places], factor)
    remaining = iter(of_small), iter(of_large)
    return [next(remaining[alone]) for alone in is_large]


def is_possible(group: ProcessGroup) -> bool:
    return group.size > 1 and group.overlaps and tf.inside_function()


def start_allreduce(
    group: ProcessGroup,
    tensors: Sequence[tf.Tensor],
    bucket_bytes: int,
    factors: Sequence[Scalar],
    is_due: Condition = True,
) -> Work[list[tf.Tensor]]:
    def start(places: list[int]) -> Work[dict[int, tf.Tensor]]:
        terms = {place: times(tensors[place], factors[place]) for place in places}
        bucket = buckets.Bucket(terms, aligned_first=True)
        return group.iallreduce(bucket.flat).then(bucket.unpack)

    places = assign([(tensor.dtype, static_bytes(tensor)) for tensor in tensors], bucket_bytes)
    return in_turn(dict(enumerate(tensors)), places, start, is_due).then(
        lambda totals: [totals[place] for place in range(len(tensors))]
    )


def assign(items: Sequence[tuple[tf.DType, int]], bucket_bytes: int) -> list[list[int]]:
    """`buckets.assign`, with buckets that are small enough to overlap."""
    share = sum(size for _, size in items) // BUCKETS
    return buckets.assign(items, min(bucket_bytes, max(share, _SMALLEST_BYTES)))


def in_turn(
    gradients: dict[int, tf.Tensor],
    places: Sequence[list[int]],
    start: Callable[[list[int]], Work[dict[int, T]]],
    is_due: Condition = True,
) -> Work[dict[int, T]]:
    """Starts each bucket as soon as the backward pass has its gradients, and merges the results.

    TensorFlow may finish the whole pass before it packs the first bucket. So ops that only later
    buckets need wait for the previous bucket's start, unless a stateful op needs them.
    """
    ops = tf.compat.v1.get_default_graph().get_operations()
    seen = _needed_for(filter(internals.is_stateful, ops), set())
    works: list[Work[dict[int, T]]] = []
    for bucket in places:
        new = _needed_for([gradients[place].op for place in bucket], seen)
        seen |= new
        for op in new if works else ():
            if op.inputs and not any(x.op in new and x.op.inputs for x in op.inputs):
                internals.run_after(op, works[-1].started.op)
        works.append(work.start_if(is_due, functools.partial(start, bucket)))
    return work.merged(works)


def start_before(started: Work[T], ops: Sequence[tf.Operation], since: int) -> None:
    """Makes ops that were traced after position `since` wait for a later start, where they can.

    Those that the start may itself be waiting for are left alone. No edge shows all of them until
    the graph is finished: it follows each stateful op that is not on a variable, and an op on a
    variable follows the earlier ones on that variable.
    """
    needed = {started.started.op}
    for op in reversed(internals.ops_since(started.started.graph, since)):
        is_ordered = internals.is_stateful(op) and op.type not in tracing.VARIABLE_OPS
        shares_variable = any(x.dtype == tf.resource and x.op in needed for x in op.inputs)
        if op in needed or is_ordered or shares_variable:
            needed.update([op], op.control_inputs, (x.op for x in op.inputs))
    for op in ops:
        if op not in needed:
            internals.run_after(op, started.started.op)


def _needed_for(ops: Iterable[tf.Operation], known: set[tf.Operation]) -> set[tf.Operation]:
    """The ops and all that they depend on, except those that are `known` or outside a branch."""
    found: set[tf.Operation] = set()
    waiting, here = list(ops), tf.compat.v1.get_default_graph()
    while waiting:
        if (op := waiting.pop()) not in found and op not in known and op.graph is here:
            found.add(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    return found
