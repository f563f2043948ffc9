"""Finds the static shapes that TensorFlow loses where a graph computes shapes from shapes.

A backward pass does that whenever the number of rows is open, and an axis can be sliced only if its
length is known.
"""

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.parallel.tensor import routes

#: A shape, or a table of paddings, has at most this many elements.
_SMALL = 32


class Shapes:
    """Takes the ops of a graph in order. It keeps small integer tensors, with NaN where unknown."""

    def __init__(self) -> None:
        self._values: dict[int, np.ndarray] = {}
        self._refined: set[int] = set()
        self._scratch = internals.FuncGraph("shapes")

    def known(self, tensor: tf.Tensor) -> list[int] | None:
        """A `routes.Known`."""
        value = self._values.get(id(tensor))
        return None if value is None or np.isnan(value).any() else _integers(value)

    def add(self, op: tf.Operation) -> None:
        is_open = not all(x.shape.is_fully_defined() for x in op.outputs)
        computed = (x for x in op.inputs if x.op.type != "Const")
        has_news = any(id(x) in self._refined or id(x) in self._values for x in computed)
        if op.outputs and op.outputs[0].dtype in (tf.int32, tf.int64):
            for tensor in op.outputs:
                self._evaluate(tensor)
        elif is_open and has_news and routes.has_rule(op):
            self._refine(op)

    def _evaluate(self, tensor: tf.Tensor) -> None:
        op, size = tensor.op, tensor.shape.num_elements()
        if (size or 0) > _SMALL:
            return
        value = None if size is None else np.full(tensor.shape, np.nan)
        with contextlib.suppress(KeyError, ValueError, IndexError), np.errstate(all="ignore"):
            if op.type == "Const":
                value = tf.get_static_value(tensor)
            elif op.type in _MEASURES:
                lengths = np.array(op.inputs[tensor.value_index].shape.as_list(), float)
                value = _MEASURES[op.type](lengths)
            else:
                value = _FUNCTIONS[op.type](tensor, *(self._values[id(x)] for x in op.inputs))
        if value is not None and np.size(value) <= _SMALL:
            self._values[id(tensor)] = np.asarray(value, float)

    def _refine(self, op: tf.Operation) -> None:
        """Has TensorFlow infer the op's shapes again, from what is now known of its inputs."""
        with self._scratch.as_default():
            copy = internals.copy_op(op, list(map(self._stand_in, op.inputs)))
        for old, new in zip(op.outputs, copy.outputs, strict=True):
            if old.shape != new.shape:
                old.set_shape(new.shape)
                self._refined.add(id(old))

    def _stand_in(self, tensor: tf.Tensor) -> tf.Tensor:
        value, dtype = self._values.get(id(tensor)), tensor.dtype
        if value is not None and not np.isnan(value).any():
            return tf.constant(value.astype(dtype.as_numpy_dtype))
        if value is None or value.ndim != 1:
            return tf.compat.v1.placeholder(dtype, tensor.shape)
        unknown = (tf.compat.v1.placeholder(dtype, []) if np.isnan(n) else int(n) for n in value)
        return tf.stack(list(unknown))


def _integers(value: np.ndarray) -> list[int]:
    """Raises a ValueError if one of them is unknown."""
    return list(map(int, value.flat))


def _strided(result: tf.Tensor, vector: np.ndarray, *limits: np.ndarray) -> np.ndarray:
    op, ((begin,), (end,), (stride,)) = result.op, map(_integers, limits)
    if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        raise ValueError
    if op.get_attr("shrink_axis_mask"):
        return vector[begin]
    start, stop = (
        None if op.get_attr("begin_mask") else begin,
        None if op.get_attr("end_mask") else end,
    )
    return vector[start:stop:stride]


def _sliced(_: tf.Tensor, vector: np.ndarray, begin: np.ndarray, size: np.ndarray) -> np.ndarray:
    (start,), (count,) = _integers(begin), _integers(size)
    return vector[start:] if count < 0 else vector[start : start + count]


def _stitched(result: tf.Tensor, *given: np.ndarray) -> np.ndarray:
    count = len(given) // 2
    places = _integers(np.concatenate([each.ravel() for each in given[:count]]))
    found = dict(zip(places, np.concatenate([x.ravel() for x in given[count:]]), strict=True))
    return np.array([found[place] for place in range(len(found))])


_MEASURES: dict[str, Callable[..., np.ndarray]] = {
    "Rank": lambda lengths: np.array(lengths.size),
    "Shape": np.array,
    "ShapeN": np.array,
    "Size": np.prod,
}

#: Each takes the tensor that it computes, and the values of that op's inputs.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "AddV2": lambda _, a, b: a + b,
    "Cast": lambda _, a: a,
    "ConcatV2": lambda _, *given: np.concatenate(given[:-1], int(given[-1])),
    "DynamicStitch": _stitched,
    "ExpandDims": lambda _, a, axis: np.expand_dims(a, _integers(axis)),
    "Fill": lambda _, shape, value: np.full(np.minimum(_integers(shape), _SMALL + 1), value),
    "FloorDiv": lambda _, a, b: a // b,
    "FloorMod": lambda _, a, b: a % b,
    "GatherV2": lambda _, a, at, axis: np.take(a, np.reshape(_integers(at), at.shape), int(axis)),
    "Identity": lambda _, a: a,
    "InvertPermutation": lambda _, order: np.argsort(_integers(order)),
    "Mul": lambda _, a, b: a * b,
    "Pack": lambda result, *given: np.stack(given, result.op.get_attr("axis")),
    "Prod": lambda x, a, axes: a.prod(tuple(_integers(axes)), keepdims=x.op.get_attr("keep_dims")),
    "Range": lambda _, *limits: np.array(range(*map(int, limits))[: _SMALL + 1]),
    "Reshape": lambda _, a, shape: a.reshape(_integers(shape)),
    "Slice": _sliced,
    "StridedSlice": _strided,
    "Sub": lambda _, a, b: a - b,
    "Transpose": lambda _, a, order: a.transpose(_integers(order)),
    "Unpack": lambda result, a: np.take(a, result.value_index, result.op.get_attr("axis")),
}
