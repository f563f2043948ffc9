"""Replaces single ops of a traced step with others that give the same values faster on a CPU.

This comes after the step has been differentiated and analysed, so a rule needs no gradient. The old
op stays in the graph without a consumer, and TensorFlow prunes it.
"""

import collections
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.internals import tracing
from tfdist.kernels import convolutions
from tfdist.kernels.convolutions import as_matrix

#: Gives tensors to take the place of an op's outputs, or None to keep the op.
Rule = Callable[[tf.Operation], list[tf.Tensor] | None]

#: With fewer classes, the cross-entropy's time is that of its op, not of its elements.
_MANY_CLASSES = 2048
#: The elements of a kernel from which the time of its product counts for more than that of ops.
_LARGE = 1 << 16


def apply(ops: Sequence[tf.Operation]) -> None:
    """Rewrites some ops of the graph that is being traced."""
    waiting = collections.defaultdict(list)
    for op in ops:
        for earlier in op.control_inputs:
            waiting[earlier].append(op)
    for op in ops:
        if op.type in _RULES and op.outputs[0].dtype in (tf.float32, tf.bfloat16):
            with (
                tf.control_dependencies(op.control_inputs),
                tf.name_scope(f"{op.name}/"),
                tracing.without_tracebacks(),
            ):
                if outputs := _RULES[op.type](op):
                    tracing.replace_op(op, outputs, waiting[op])


def _cross_entropy(op: tf.Operation) -> list[tf.Tensor] | None:
    """The stock kernel takes each exponential twice. This takes it once, and works in place.

    oneDNN's softmax is a little faster, but its sum loses a long tail of small terms. That makes
    the gradients of a pretrained GPT-2 fifty times less exact.
    """
    logits, labels = op.inputs
    rows = logits.op.inputs[0] if logits.op.type == "Reshape" else logits  # before flattening
    if logits.dtype != tf.float32 or (rows.shape[-1] or 0) < _MANY_CLASSES:
        return None
    places = tf.stack([tf.range(tf.size(labels, labels.dtype)), labels], 1)
    picked, top = tf.gather_nd(logits, places), tf.reduce_max(logits, 1)
    with tf.control_dependencies([picked]):  # so that the logits' memory is free to be reused
        powers = tf.exp(logits - top[:, None])
    total = tf.reduce_sum(powers, 1)
    shares = powers * tf.math.reciprocal(total)[:, None]
    gradient = tf.tensor_scatter_nd_sub(shares, places, tf.ones_like(total))
    return [top - picked + tf.math.log(total), gradient]


def _transpose(op: tf.Operation) -> list[tf.Tensor] | None:
    """(AB)' is B'A'. The gradient of a tied embedding is such a product, and the largest tensor."""
    x, order = op.inputs
    order = tf.get_static_value(
        order.op.inputs[0] if order.op.type == "InvertPermutation" else order
    )
    while x.op.type == "Reshape" and len(x.consumers()) == 1 and _keeps_shape(x.op):
        x = x.op.inputs[0]
    if x.op.type != "MatMul" or len(x.consumers()) > 1 or order is None or list(order) != [1, 0]:
        return None
    (a, b), flips = x.op.inputs, [not x.op.get_attr(f"transpose_{side}") for side in "ba"]
    with tf.control_dependencies(x.op.control_inputs):
        return [tf.matmul(b, a, *flips)]


def _product(op: tf.Operation) -> list[tf.Tensor] | None:
    """One product of all rows with a kernel, which would otherwise be packed again for each."""
    x, kernel = op.inputs
    if x.shape.rank != 3 or kernel.shape.rank != 2 or op.get_attr("adj_x") or not _is_large(kernel):
        return None
    rows = tf.matmul(as_matrix(x), kernel, transpose_b=op.get_attr("adj_y"))
    return [tf.reshape(rows, [*tf.unstack(tf.shape(x))[:2], rows.shape[1]])]


def _kernel_gradient(op: tf.Operation) -> list[tf.Tensor] | None:
    """The gradient of that kernel, which TensorFlow adds up from a copy for each row."""
    total, result = op.inputs[0].op, op.outputs[0]
    if total.type != "Sum" or total.inputs[1].op.type != "BroadcastGradientArgs":
        return None
    each = total.inputs[0]
    is_product = each.op.type == "BatchMatMulV2" and [x.shape.rank for x in each.op.inputs] == [
        3,
        3,
    ]
    if not (is_product and _is_large(result) and each.shape[1:] == result.shape):
        return None
    if not each.op.get_attr("adj_x") or each.op.get_attr("adj_y"):
        return None
    with tf.control_dependencies(each.op.control_inputs):
        return [tf.matmul(*map(as_matrix, each.op.inputs), transpose_a=True)]


def _bias(op: tf.Operation) -> list[tf.Tensor] | None:
    """TensorFlow fuses a bias with a product, unless a reshape is between them."""
    x, bias = op.inputs
    rows = x.op.inputs[0] if x.op.type == "Reshape" else x
    is_last = op.get_attr("data_format") == b"NHWC" and rows.shape[-1:] == bias.shape
    if rows is x or rows.op.type != "MatMul" or not is_last or not bias.shape.is_fully_defined():
        return None
    return [tf.reshape(tf.nn.bias_add(rows, bias), x.op.inputs[1])]


def _sum(op: tf.Operation) -> list[tf.Tensor] | None:
    """Adds an embedding's looked-up rows to its dense gradient, without a dense copy of them."""
    sparse = [x.op for x in op.inputs if x.op.type == "UnsortedSegmentSum"]
    if len(op.inputs) != 2 or len(sparse) != 1 or sparse[0].inputs[1].shape.rank != 1:
        return None
    (total,) = (x for x in op.inputs if x.op is not sparse[0])
    if total.dtype != tf.float32:
        return None
    rows, ids, _ = sparse[0].inputs
    kept = tf.where(ids >= 0)[:, 0]  # as the segment sum does
    return [tf.tensor_scatter_nd_add(total, tf.gather(ids, kept)[:, None], tf.gather(rows, kept))]


def _is_large(x: tf.Tensor) -> bool:
    return (x.shape.num_elements() or 0) >= _LARGE


def _keeps_shape(op: tf.Operation) -> bool:
    """A reshape of a matrix does if it keeps one of the dimensions."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    return before.rank == after.rank == 2 and any(map(_are_known_equal, before, after))


def _are_known_equal(a: int | None, b: int | None) -> bool:
    return bool(a) and a == b


_RULES: dict[str, Rule] = {
    "AddN": _sum,
    "BatchMatMulV2": _product,
    "BiasAdd": _bias,
    "Conv2D": convolutions.forward,
    "Conv2DBackpropFilter": convolutions.kernel_gradient,
    "Conv2DBackpropInput": convolutions.input_gradient,
    "Reshape": _kernel_gradient,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "Transpose": _transpose,
}
