"""Counts the multiply-adds of traced ops, from their shapes."""

import math
from collections.abc import Iterable

import tensorflow as tf

from tfdist.internals import tracing

#: What an axis or a loop of unknown length counts as.
ASSUMED_LENGTH = 64


def elements(shape: tf.TensorShape) -> int:
    lengths = [None] if shape.rank is None else shape
    return math.prod(ASSUMED_LENGTH if length is None else length for length in lengths)


def multiply_adds(ops: Iterable[tf.Operation]) -> int:
    """Those of matrix products and convolutions, also inside loops, branches and functions."""
    return sum(map(_of_op, ops))


def _of_op(op: tf.Operation) -> int:
    match op.type:
        case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            is_transposed = op.get_attr("transpose_b" if op.type == "MatMul" else "adj_y")
            return _size(op.outputs[0]) * _length(op.inputs[1], -1 if is_transposed else -2)
        case "Einsum":
            return _size(op.outputs[0]) * _contracted(op)
        case "Conv" | "Conv2D" | "Conv3D":
            return _size(op.outputs[0]) * elements(op.inputs[1].shape[:-1])
        case "DepthwiseConv2dNative":
            return _size(op.outputs[0]) * elements(op.inputs[1].shape[:2])
        case "Conv2DBackpropInput" | "Conv3DBackpropInputV2":  # a transposed convolution
            return _size(op.inputs[2]) * elements(op.inputs[1].shape[:-1])
        case "CudnnRNNV3":
            gates = {b"lstm": 4, b"gru": 3}.get(op.get_attr("rnn_mode"), 1)
            width = _length(op.inputs[0], -1) + _length(op.outputs[0], -1)
            return _size(op.outputs[0]) * gates * width
        case "While" | "StatelessWhile":
            return _iterations(op) * sum(_of_functions(op))
        case "If" | "StatelessIf" | "Case" | "StatelessCase":
            return max(_of_functions(op))
        case "PartitionedCall" | "StatefulPartitionedCall":
            return sum(_of_functions(op))
    return 0


def _of_functions(op: tf.Operation) -> list[int]:
    return [multiply_adds(graph.get_operations()) for graph in tracing.called_graphs(op)]


def _size(tensor: tf.Tensor) -> int:
    return elements(tensor.shape)


def _length(tensor: tf.Tensor, axis: int) -> int:
    return tensor.shape[axis] or ASSUMED_LENGTH


def _contracted(einsum: tf.Operation) -> int:
    """The number of terms in each element of the result."""
    operands, result = einsum.get_attr("equation").decode().split("->")
    lengths = {}
    for labels, tensor in zip(operands.split(","), einsum.inputs, strict=True):
        head, _, tail = labels.partition("...")
        for axis, label in (*enumerate(head), *enumerate(tail, -len(tail))):
            lengths[label] = _length(tensor, axis)
    return math.prod(length for label, length in lengths.items() if label not in result)


def _iterations(loop: tf.Operation) -> int:
    """The length of the tensor that a loop steps through, as an RNN or `tf.map_fn` does."""
    lists = [x.op for x in loop.inputs if x.op.type == "TensorListFromTensor"]
    return _length(lists[0].inputs[0], 0) if lists else ASSUMED_LENGTH
