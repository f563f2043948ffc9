"""One worker's share of an op whose operands or results are slices or partial sums."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, buckets, functional
from tfdist.comm.packing import shape_of
from tfdist.comm.scaling import sum_dtype
from tfdist.parallel.tensor import routes
from tfdist.parallel.tensor.placement import Decision, Placement
from tfdist.parallel.tensor.routes import PARTIAL, WHOLE
from tfdist.sharding import slicing
from tfdist.sharding.slicing import Sliced

#: For each op that is told the shape of its result, the operand that tells it.
_SHAPE_OPERANDS = {"BroadcastTo": 1, "Reshape": -1, "Slice": 2, "StridedSliceGrad": 0}


def compute(group: ProcessGroup, decision: Decision, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    op, results = decision.op, decision.results
    shapes = list(map(_local_shape, op.outputs, results))
    outputs = _special(group, decision, inputs)
    if outputs is None:
        if op.type in _SHAPE_OPERANDS and isinstance(result := results[0], Sliced):
            shape = inputs[at := _SHAPE_OPERANDS[op.type]]
            own = tf.constant([shapes[0][result.axis]], shape.dtype)
            inputs[at] = tf.concat([shape[: result.axis], own, shape[result.axis + 1 :]], 0)
        return list(copy(op, inputs, shapes).outputs)
    for output, shape in zip(outputs, shapes, strict=True):
        output.set_shape(shape)
    return outputs


def copy(
    op: tf.Operation, inputs: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape] = ()
) -> tf.Operation:
    """`copy_op`, for inputs in the order of `routes.operands`."""
    if total := routes.unbroadcast(op):
        inputs = [*internals.copy_op(total, inputs[:2], [tf.TensorShape(None)]).outputs, inputs[2]]
    return internals.copy_op(op, inputs, shapes)


def _local_shape(tensor: tf.Tensor, placement: Placement) -> tf.TensorShape:
    if isinstance(placement, Sliced):
        return tf.TensorShape(placement.local_shape(tensor.shape.as_list()))
    return tensor.shape


def _special(
    group: ProcessGroup, decision: Decision, inputs: list[tf.Tensor]
) -> list[tf.Tensor] | None:
    """The outputs, unless the op itself gives them when it is run on the inputs."""
    op, needs, results, mark = decision
    x, first, result = inputs[0], needs[0], results[0]
    if mark == slicing.WHOLE:
        return _made_whole(group, needs, inputs)
    if mark or op.type == "EnsureShape":
        return [tf.identity(x)]
    if op.type in internals.SHAPES:
        return list(map(_measure, op.outputs, needs, inputs))
    if op.type == "AddN" and result is WHOLE:
        terms = {
            kind: [y for y, n in zip(inputs, needs, strict=True) if n is kind] for kind in needs
        }
        return [tf.add_n([functional.allreduce(group, tf.add_n(terms[PARTIAL])), *terms[WHOLE]])]
    if op.type == "UnsortedSegmentSum" and isinstance(result, Sliced) and result.axis == 0:
        ids, count = inputs[1] - result.mine.start, len(result.mine)
        return [
            tf.math.unsorted_segment_sum(x, tf.where(ids < count, ids, -tf.ones_like(ids)), count)
        ]
    if not isinstance(first, Sliced):
        return None
    match op.type:
        case "GatherV2" if result is PARTIAL:
            places, is_mine = _places(first, inputs[1])
            rows = tf.gather(x, places)
            is_mine = is_mine[(..., *[None] * (x.shape.rank - 1))]
            return [tf.where(is_mine, rows, tf.zeros([], rows.dtype))]
        case "ArgMax" if result is WHOLE:
            return [tf.cast(_argmax(first, x), op.outputs[0].dtype)]
        case "Softmax" | "LogSoftmax" if first.axis == x.shape.rank - 1:
            softmax = _Softmax(first, x)
            return [tf.cast(softmax.shares if op.type == "Softmax" else softmax.logs, x.dtype)]
        case "SoftmaxCrossEntropyWithLogits":
            softmax = _Softmax(first, x)
            labels = tf.cast(inputs[1], softmax.shares.dtype)
            outputs = -tf.reduce_sum(labels * softmax.logs, 1), softmax.shares - labels
            return [tf.cast(each, x.dtype) for each in outputs]
        case "SparseSoftmaxCrossEntropyWithLogits":
            return [tf.cast(each, x.dtype) for each in _sparse_cross_entropy(first, *inputs)]
    return None


def _made_whole(
    group: ProcessGroup, placements: Sequence[Placement], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """One all-reduce makes them all whole: a slice among zeros is a partial sum."""

    def term(tensor: tf.Tensor, placement: Placement) -> tf.Tensor:
        if not isinstance(placement, Sliced):
            return tensor
        paddings = [(0, 0)] * tensor.shape.rank
        paddings[placement.axis] = placement.mine.start, placement.length - placement.mine.stop
        return tf.pad(tensor, paddings)

    pairs = list(zip(tensors, placements, strict=True))
    terms = [term(*pair) for pair in pairs if pair[1] is not WHOLE]
    totals = buckets.fused(terms, functools.partial(functional.allreduce, group))
    return [tf.identity(x) if placement is WHOLE else totals.pop(0) for x, placement in pairs]


def _measure(result: tf.Tensor, placement: Placement, mine: tf.Tensor) -> tf.Tensor:
    """The shape or the size of the whole tensor."""
    if not isinstance(placement, Sliced):
        return (tf.size if result.op.type == "Size" else tf.shape)(mine, result.dtype)
    lengths = shape_of(mine)
    lengths[placement.axis] = placement.length
    shape = tf.cast(tf.stack(lengths), result.dtype)
    return tf.reduce_prod(shape) if result.op.type == "Size" else shape


def _places(sliced: Sliced, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where indices are in this worker's slice, and whether. On CPUs a bad one fails on all."""
    numbers = tf.range(1, len(sliced.mine) + 1, dtype=tf.int64)
    found = tf.gather(tf.pad(numbers, [(sliced.mine.start, sliced.length - sliced.mine.stop)]), ids)
    return tf.maximum(found - 1, 0), found > 0


def _of_everyone(group: ProcessGroup, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """All members' values of some tensors of one shape, each along a new first axis."""
    mine = tf.stack(tensors)
    return tf.unstack(
        tf.reshape(group.allgather(mine), [group.size, *shape_of(mine)]), len(tensors), 1
    )


def _argmax(sliced: Sliced, x: tf.Tensor) -> tf.Tensor:
    mine = tf.reduce_max(x, sliced.axis), tf.argmax(x, sliced.axis) + sliced.mine.start
    tops, places = _of_everyone(sliced.group, [tf.cast(each, tf.float64) for each in mine])
    is_first = tf.one_hot(tf.argmax(tops, 0), sliced.group.size, axis=0, dtype=tf.float64)
    return tf.reduce_sum(is_first * places, 0)


class _Softmax:
    """The softmax along a sliced last axis, in at least float32. It takes one small all-gather.

    Args:
        terms: A number for each row, of which `totals` is the sum over the workers.

    Attributes:
        shares, logs: This worker's slice of the softmax, and of its logarithm.
        top, log_sum: Together they are the logarithm of each row's sum of exponentials.
    """

    def __init__(self, sliced: Sliced, logits: tf.Tensor, terms: tf.Tensor | None = None) -> None:
        x = tf.cast(logits, sum_dtype(logits.dtype))
        top = tf.maximum(tf.reduce_max(x, -1), x.dtype.min)  # a whole slice may be masked
        terms = tf.zeros_like(top) if terms is None else tf.cast(terms, x.dtype)
        with tf.control_dependencies([terms]):  # so that the logits' memory is free to be reused
            powers = tf.exp(x - top[..., None])
        tops, sums, totals = _of_everyone(sliced.group, [top, tf.reduce_sum(powers, -1), terms])
        self.top, self.totals = tf.reduce_max(tops, 0), tf.reduce_sum(totals, 0)
        total = tf.reduce_sum(sums * tf.exp(tops - self.top), 0)
        self.log_sum = tf.math.log(total)
        self.shares = powers * (tf.exp(top - self.top) / total)[..., None]
        self.logs = x - self.top[..., None] - self.log_sum[..., None]


def _sparse_cross_entropy(sliced: Sliced, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    columns, is_mine = _places(sliced, labels)
    places = tf.stack([tf.range(tf.size(columns, tf.int64)), columns], 1)
    picked = tf.where(is_mine, tf.gather_nd(logits, places), tf.zeros([], logits.dtype))
    softmax = _Softmax(sliced, logits, picked)
    is_valid, dtype = (labels >= 0) & (labels < sliced.length), softmax.shares.dtype
    faults = tf.where(
        is_valid, tf.zeros([], dtype), math.nan
    )  # a GPU raises nothing, and gives NaN
    ones = tf.cast(is_mine, dtype) + faults
    losses = softmax.top - softmax.totals + softmax.log_sum + faults
    return [losses, tf.tensor_scatter_nd_sub(softmax.shares, places, ones)]
