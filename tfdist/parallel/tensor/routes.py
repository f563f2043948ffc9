"""The ways in which each kind of op can be computed on slices. An op without one runs whole."""

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tfdist.internals import tracing
from tfdist.kernels.layers import ELEMENT_WISE
from tfdist.sharding import slicing


class Unsliced(enum.Enum):
    """Each worker has a tensor's value, or else a term of the sum that is its value."""

    WHOLE = enum.auto()
    PARTIAL = enum.auto()


WHOLE, PARTIAL = Unsliced.WHOLE, Unsliced.PARTIAL


class Route(NamedTuple):
    """If the operands in `inputs` are sliced along those axes, and the others are whole, each
    output is sliced along its entry of `outputs`, or is as that says."""

    inputs: Mapping[int, int]
    outputs: tuple[int | Unsliced, ...]


#: The flat elements of an integer tensor, if they are known while tracing.
Known: TypeAlias = Callable[[tf.Tensor], list[int] | None]
_Routes: TypeAlias = Iterator[Route]
_Labels: TypeAlias = Sequence[Hashable]

PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")

ELEMENT_WISE_OPS = """
    Abs Add AddN AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil CheckNumerics ClipByValue Conj Cos
    DivNoNan Elu EluGrad EnsureShape Equal Erf Erfc Exp Expm1 Floor Greater GreaterEqual Identity
    IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow PreventGradient RealDiv
    Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Round Rsqrt RsqrtGrad SelectV2 Selu
    SeluGrad Sigmoid SigmoidGrad Sign Sin Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt
    SqrtGrad Square SquaredDifference StopGradient Sub Tanh TanhGrad Xdivy Xlog1py Xlogy ZerosLike
""".split()  # noqa: SIM905


def operands(op: tf.Operation) -> Sequence[tf.Tensor]:
    """An op's inputs. A few pairs of ops count as one, which takes the inputs of both."""
    if total := unbroadcast(op):
        return [*total.inputs, op.inputs[1]]
    if op.type == "EnsureShape" and tracing.marked(op, slicing.JOIN):
        return op.inputs[0].op.inputs
    return op.inputs


def unbroadcast(op: tf.Operation) -> tf.Operation | None:
    """The sum before a reshape, if the two undo a broadcast, as they do in a gradient.

    The axes of that sum are known only when it runs, but the shape of the result shows them.
    """
    total = op.inputs[0].op if op.type == "Reshape" else op
    if total is op or total.type != "Sum":
        return None
    axes = total.inputs[1].op
    if axes.type == "AddV2" and axes.inputs[0].op.type == "Const":  # from where an ellipsis starts
        is_first = not tf.get_static_value(axes.inputs[0]).any()
        axes = axes.inputs[1].op if is_first else axes
    return total if axes.type == "BroadcastGradientArgs" else None


def of(op: tf.Operation, known: Known) -> list[Route]:
    given = operands(op)
    if op.type not in _RULES or any(x.shape.rank is None for x in (*given, *op.outputs)):
        return []
    return [
        route
        for route in _RULES[op.type](op, known)
        if all(
            isinstance(axis, Unsliced) or (x.shape[axis] or 0) > 1
            for x, axis in zip(op.outputs, route.outputs, strict=True)
        )
    ]


def has_rule(op: tf.Operation) -> bool:
    return op.type in _RULES and op.type != "PartitionedCall"


def _by_labels(
    op: tf.Operation,
    inputs: Mapping[int, _Labels],
    output: _Labels,
    broadcasts: bool = False,
    sums: bool = False,
) -> _Routes:
    """A route for each label. As in an einsum, axes with one label are one dimension.

    Args:
        broadcasts: Whether an operand's axis may have length 1. If not, all lengths must be equal.
        sums: Whether the op adds over the labels that its output lacks.
    """
    given = operands(op)
    for label in dict.fromkeys(x for labels in (*inputs.values(), output) for x in labels):
        if any(list(labels).count(label) > 1 for labels in (*inputs.values(), output)):
            continue
        axes = {i: labels.index(label) for i, labels in inputs.items() if label in labels}
        if broadcasts:
            axes = {i: axis for i, axis in axes.items() if given[i].shape[axis] != 1}
        elif len(axes) < len(inputs):
            continue
        lengths = {given[i].shape[axis] for i, axis in axes.items()}
        if label in output:
            axis = output.index(label)
            lengths |= {x.shape[axis] for x in op.outputs}
        if len(lengths - {None} if broadcasts else lengths) == 1 and (label in output or sums):
            yield Route(
                axes, (output.index(label) if label in output else PARTIAL,) * len(op.outputs)
            )


def _from_the_right(x: tf.Tensor, stop: int = 0) -> list[Hashable]:
    return list(range(-x.shape.rank, stop))


def _element_wise(op: tf.Operation, known: Known) -> _Routes:
    is_other_call = op.type == "PartitionedCall" and tracing.marked(op, ELEMENT_WISE) is None
    changes_rank = (
        op.type in ("Bitcast", "Select") and op.inputs[0].shape.rank != op.outputs[0].shape.rank
    )
    if not (is_other_call or changes_rank or _has_channels_first(op)):
        given = op.inputs[:1] if op.type == "BroadcastTo" else op.inputs
        inputs = dict(enumerate(map(_from_the_right, given)))
        yield from _by_labels(op, inputs, _from_the_right(op.outputs[0]), broadcasts=True)


def _has_channels_first(op: tf.Operation) -> bool:
    return op.type.startswith("BiasAdd") and op.get_attr("data_format") != b"NHWC"


def _bias_gradient(op: tf.Operation, known: Known) -> _Routes:
    if not _has_channels_first(op):
        yield from _by_labels(op, {0: _from_the_right(op.inputs[0])}, [-1], sums=True)


def _product(op: tf.Operation, known: Known) -> _Routes:
    flips = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = {
        i: [*_from_the_right(op.inputs[i], -2), *(labels[::-1] if op.get_attr(flip) else labels)]
        for i, (labels, flip) in enumerate(zip(("ik", "kj"), flips, strict=True))
    }
    output = [*_from_the_right(op.outputs[0], -2), *"ij"]
    return _by_labels(op, inputs, output, broadcasts=True, sums=True)


def _einsum(op: tf.Operation, known: Known) -> _Routes:
    def labels(term: str, x: tf.Tensor) -> _Labels:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - x.shape.rank, 0), *tail]

    terms, result = op.get_attr("equation").decode().split("->")
    inputs = dict(enumerate(map(labels, terms.split(","), op.inputs)))
    return _by_labels(op, inputs, labels(result, op.outputs[0]), broadcasts=True, sums=True)


def _reshape(op: tf.Operation, known: Known) -> _Routes:
    """An axis goes to the one that spans the same elements with all that follow it."""
    before, after = operands(op)[0].shape, op.outputs[0].shape
    if unbroadcast(op):
        for axis in range(-before.rank, 0):
            is_summed = -axis > after.rank or after[axis] == 1
            if is_summed or after[axis] == before[axis]:
                result = PARTIAL if is_summed else after.rank + axis
                yield Route({0: before.rank + axis}, (result,))
        return

    def spans(shape: tf.TensorShape) -> dict[int, int]:
        axes = [a for a in range(shape.rank) if shape[a:].is_fully_defined() and shape[a] > 1]
        return {math.prod(shape[axis:]): axis for axis in axes}

    targets = spans(after)
    yield from (Route({0: a}, (targets[n],)) for n, a in spans(before).items() if n in targets)


def _transpose(op: tf.Operation, known: Known) -> _Routes:
    if (order := known(op.inputs[1])) is not None:
        yield from _by_labels(op, {0: range(len(order))}, [axis % len(order) for axis in order])


def _without(x: tf.Tensor, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.shape.rank) if not {axis, axis - x.shape.rank} & set(axes)]


def _adding_an_axis(op: tf.Operation, known: Known) -> _Routes:
    is_stack, result = op.type == "Pack", op.outputs[0]
    if axes := [op.get_attr("axis")] if is_stack else known(op.inputs[1]):
        inputs = dict.fromkeys(range(len(op.inputs) if is_stack else 1), _without(result, axes))
        yield from _by_labels(op, inputs, range(result.shape.rank))


def _dropping_axes(op: tf.Operation, known: Known) -> _Routes:
    x, result = op.inputs[0], op.outputs[0]
    if op.type in ("Squeeze", "Unpack"):
        axes = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    else:
        axes = known(op.inputs[1])
    if axes is None:
        return
    output: list[Hashable] = list(kept := _without(x, axes))
    if result.shape.rank == x.shape.rank:  # `keepdims`
        output = [axis if axis in kept else f"reduced {axis}" for axis in range(x.shape.rank)]
    if len(output) == result.shape.rank:
        yield from _by_labels(op, {0: range(x.shape.rank)}, output, sums=op.type == "Sum")
    if op.type == "ArgMax" and x.dtype.is_floating:
        yield Route({0: axes[0] % x.shape.rank}, (WHOLE,))


def _along_other_axes(op: tf.Operation, known: Known) -> _Routes:
    """These ops leave alone each axis whose length they keep."""
    given = range(len(op.inputs) - 1) if op.type == "ConcatV2" else [int(op.type == "Split")]
    labels = range(op.outputs[0].shape.rank)
    return _by_labels(op, dict.fromkeys(given, labels), labels)


def _strided_slice(op: tf.Operation, known: Known) -> _Routes:
    is_gradient = op.type == "StridedSliceGrad"
    full = op.outputs[0] if is_gradient else op.inputs[0]
    if (strides := known(op.inputs[3])) is None:
        return
    ellipsis, new, shrunk = (
        op.get_attr(f"{m}_mask") for m in ("ellipsis", "new_axis", "shrink_axis")
    )
    axes, part = list(range(full.shape.rank)), list[Hashable]()
    for index, stride in enumerate(strides):
        if ellipsis >> index & 1:
            later = sum(not new >> each & 1 for each in range(index + 1, len(strides)))
            part += [axes.pop(0) for _ in range(len(axes) - later)]
        elif new >> index & 1:
            part.append(f"new {index}")
        elif shrunk >> index & 1:
            axes.pop(0)
        else:
            axis = axes.pop(0)
            part.append(axis if stride == 1 else f"strided {axis}")
    part, labels = [*part, *axes], range(full.shape.rank)
    yield from (
        _by_labels(op, {4: part}, labels) if is_gradient else _by_labels(op, {0: labels}, part)
    )


def _gather(op: tf.Operation, known: Known) -> _Routes:
    table, ids, along = op.inputs
    if (axes := known(along)) and not op.get_attr("batch_dims"):
        axis, labels = axes[0] % table.shape.rank, list[Hashable](range(table.shape.rank))
        output = [*labels[:axis], *(f"id {n}" for n in range(ids.shape.rank)), *labels[axis + 1 :]]
        yield from (route for route in _by_labels(op, {0: labels}, output) if route.inputs)
        if axis == 0 and table.dtype.is_floating:
            yield Route({0: 0}, (PARTIAL,))


def _segment_sum(op: tf.Operation, known: Known) -> _Routes:
    yield Route({}, (0,))
    skipped = op.inputs[1].shape.rank - 1
    yield from (Route({0: a + skipped}, (a,)) for a in range(1, op.outputs[0].shape.rank))


def _softmax(op: tf.Operation, known: Known) -> _Routes:
    return (Route({0: axis}, (axis,)) for axis in range(op.inputs[0].shape.rank))


def _cross_entropy(op: tf.Operation, known: Known) -> _Routes:
    """Its outputs are the losses and their gradient."""
    if op.type.startswith("Sparse"):
        yield Route({0: 1}, (WHOLE, 1))
    elif op.inputs[1].shape.rank == 2:
        yield Route({0: 1, 1: 1}, (PARTIAL, 1))


def _squares(op: tf.Operation, known: Known) -> _Routes:
    return _by_labels(op, {0: range(op.inputs[0].shape.rank)}, (), sums=True)


_RULES: dict[str, Callable[[tf.Operation, Known], _Routes]] = {
    **dict.fromkeys(ELEMENT_WISE_OPS, _element_wise),
    **dict.fromkeys(("BiasAdd", "Bitcast", "BroadcastTo", "Select"), _element_wise),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("ExpandDims", "Pack"), _adding_an_axis),
    **dict.fromkeys(("All", "Any", "ArgMax", "Max", "Mean", "Min", "Sum"), _dropping_axes),
    **dict.fromkeys(("Squeeze", "Unpack"), _dropping_axes),
    **dict.fromkeys(("ConcatV2", "Pad", "Slice", "Split", "SplitV", "Tile"), _along_other_axes),
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), _strided_slice),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "BiasAddGrad": _bias_gradient,
    "Einsum": _einsum,
    "GatherV2": _gather,
    "L2Loss": _squares,
    "PartitionedCall": _element_wise,
    "Reshape": _reshape,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "Transpose": _transpose,
    "UnsortedSegmentSum": _segment_sum,
}
