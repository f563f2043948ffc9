"""Tables of TensorFlow's ops by algebraic property. An unlisted op is never treated as a sum."""

import os
import site
import sysconfig
from pathlib import Path

import tensorflow as tf

from tfdist.engine.dataflow.polynomials import Reduction
from tfdist.internals import SHAPES, tracing


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: They take the axes as their second input.
REDUCTIONS: dict[str, Reduction] = {
    "Sum": "sum",
    "Mean": "sum",
    "Max": "max",
    "Any": "max",
    "Min": "min",
    "All": "min",
}
CONTRACTIONS = _names("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
#: Where their output has no rows, they have added the rows up.
SUMS = CONTRACTIONS | _names(
    "L2Loss Bincount DenseBincount HistogramFixedWidth ScatterNd SegmentSum UnsortedSegmentSum"
)
PRODUCTS = CONTRACTIONS | _names("Mul MulNoNan")
QUOTIENTS = _names("RealDiv DivNoNan")
#: Linear in all their operands together.
ADDITIONS = _names("Add AddV2 AddN Sub Pack ConcatV2 Select SelectV2")
COPIES = _names("Identity Cast StopGradient PreventGradient EnsureShape CheckNumerics Snapshot")
#: Linear in their first input.
LINEAR = COPIES | _names(
    """Neg Reshape Squeeze ExpandDims Transpose Sum Mean Cumsum ReverseV2 StridedSlice Slice Unpack
    SplitV Pad Tile BroadcastTo GatherV2 DiagPart MatrixDiagPartV3 UnsortedSegmentSum"""
)
#: Their output has the shape of their inputs, once those are broadcast.
ELEMENT_WISE = (
    (COPIES | QUOTIENTS | (ADDITIONS - {"Pack", "ConcatV2"}))
    | _names("Mul MulNoNan Neg Abs Square Sqrt Rsqrt Exp Log Log1p Pow Maximum Minimum Round")
    | _names("SquaredDifference Sigmoid Tanh Relu Softplus BiasAdd ZerosLike OnesLike")
    | _names("Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot")
)
#: They keep the number of rows, whatever it is.
ROW_WISE = (
    ELEMENT_WISE | REDUCTIONS.keys() | _names("Squeeze ExpandDims Transpose Softmax LogSoftmax")
)
#: They mix the elements along the last axis, or along the axes that an input gives.
MIXING = {
    "Softmax": None,
    "LogSoftmax": None,
    "TopKV2": None,
    "Cumsum": 1,
    "ReverseV2": 1,
    "Roll": 2,
}
GATHERS = _names("GatherV2 GatherNd ResourceGather")
WITHOUT_GRADIENT = SHAPES | _names("StopGradient ZerosLike OnesLike Rank")
ASSIGNMENTS = _names("AssignVariableOp AssignAddVariableOp AssignSubVariableOp")

_LIBRARIES = (
    *site.getsitepackages(),
    sysconfig.get_path("stdlib"),
    f"{Path(__file__).parents[2]}{os.sep}",
    "<frozen",
)


def type_of(op: tf.Operation) -> str:
    """An op's type. Keras takes a mean in float16 through a function, which counts as `Mean`."""
    is_mean = op.type == "PartitionedCall" and tracing.called_op_types(op) == {
        "Const",
        "Mean",
        "Identity",
    }
    return "Mean" if is_mean else op.type


def operands(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs of an op that is linear in them. The others are axes, indices or conditions."""
    inputs = list(op.inputs)
    if op.type in ("Select", "SelectV2", "Fill"):
        return inputs[1:]
    return inputs[:-1] if op.type == "ConcatV2" else inputs[:1] if op.type in LINEAR else inputs


def axes(op: tf.Operation, index: int | None) -> set[int] | None:
    """The axes of its first input that input `index` names, or else the last one."""
    rank = op.inputs[0].shape.rank
    if not rank or (index or 0) >= len(op.inputs):
        return None
    given = tf.get_static_value(tf.constant(-1) if index is None else op.inputs[index])
    return None if given is None else {int(axis) % rank for axis in given.reshape(-1)}


def is_users(filename: str) -> bool:
    """Whether a source file belongs to the user's program, rather than to a library."""
    return not filename.startswith(_LIBRARIES)


def describe(op: tf.Operation) -> str:
    """Names an op for a message, with the line of the user's code that created it."""
    frames = [frame for frame in op.traceback or () if is_users(frame.filename)]
    line = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"`{op.name}`{line}"
