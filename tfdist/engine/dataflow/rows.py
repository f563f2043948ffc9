"""Inference rules for ops whose inputs or outputs have an axis of rows."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfdist import internals
from tfdist.engine.dataflow import ops, polynomials, shapes
from tfdist.engine.dataflow.algebra import Algebra
from tfdist.engine.dataflow.kinds import Extent, Kind, Kinds, Opaque, Partial, Replicated, Rows
from tfdist.engine.dataflow.polynomials import ONE, ROWS, Statistic

#: Those of an op's inputs that have rows.
Inputs = Sequence[tuple[tf.Tensor, Rows]]


class RowRules:
    """Each method gives the kind of an op's output."""

    def __init__(self, kinds: Kinds, algebra: Algebra, dimensions: shapes.Shapes) -> None:
        self._kinds, self._algebra, self._shapes = kinds, algebra, dimensions

    def measure(self, tensor: tf.Tensor, source: tf.Tensor, kind: Rows) -> Kind:
        """For the shape or the size of `source`."""
        if (axis := self._shapes.axis_of(source, kind)) is None and tensor.op.type == "Size":
            return self._algebra.reduction(tensor, "sum", ONE)
        if axis is None:
            return Opaque(doubt=f"{ops.describe(tensor.op)} measures a tensor of unknown rank")
        extent = Extent(kind.length, extra=kind.extra)
        extents = [extent if index == axis else None for index in range(source.shape.rank)]
        return shapes.of_extents(extents, is_product=tensor.op.type == "Size")

    def reduce(self, tensor: tf.Tensor, rows: Inputs) -> Kind:
        """For an output that has lost the axis of rows."""
        op, kind = tensor.op, ops.type_of(tensor.op)
        how = "sum" if kind in ops.SUMS else ops.REDUCTIONS.get(kind)
        scale = self._algebra.scale(op)
        if how is None or scale is None or (scale and how != "sum"):
            return Opaque(doubt=f"{ops.describe(op)} combines rows other than by a sum or a mean")
        if kind == "Mean":
            scale = polynomials.times(scale, polynomials.power(rows[0][1].length, -1))
        return self._algebra.reduction(tensor, how, scale)

    def create(self, tensor: tf.Tensor) -> Kind:
        """For an output that is made from a size, as noise or a vector of labels is."""
        kinds = [self._kinds[x] for x in tensor.op.inputs if x.dtype.is_integer]
        terms = frozenset().union(*(kind.terms for kind in kinds if isinstance(kind, Partial)))
        sizes = {s for s in polynomials.statistics_in(terms) if s.reduction != "max"}
        if not sizes:  # its length is that of the longest text, up to which all are padded
            return Replicated()
        return self._checked(tensor, [], None, ROWS if sizes == {ROWS} else self._length(tensor))

    def keep(self, tensor: tf.Tensor, rows: Inputs, is_normalising: bool) -> Kind:
        """For an output that still has rows. `is_normalising` says that the op is batch norm's."""
        op = tensor.op
        source, kind = max(rows, key=lambda pair: pair[1].axis is not None)
        reduced = ops.axes(op, 1) if op.type in ops.REDUCTIONS else None
        if self._shapes.axis_of(source, kind) in (reduced or ()):
            return Opaque(doubt=f"{ops.describe(op)} reduces the rows to a shape that varies")
        axis, length = self._shapes.follow(tensor, source, kind), self._follow(tensor, rows)
        extra = kind.extra * (op.type in ops.COPIES)
        found = (
            Rows(axis=axis, length=length)
            if is_normalising
            else self._checked(tensor, rows, axis, length, extra)
        )
        is_stacked = _joins_along(op, axis) or any(each.is_stacked for _, each in rows)
        return dataclasses.replace(found, is_stacked=is_stacked)

    def _checked(
        self, tensor: tf.Tensor, rows: Inputs, axis: int | None, length: Statistic, extra: int = 0
    ) -> Rows:
        op, cause = tensor.op, None
        scale = self._algebra.scale(op)
        selectors = op.inputs if op.type in ops.ELEMENT_WISE else _conditions(op)
        if scale is None or any(map(self._is_data_dependent, selectors)):
            cause = "uses a statistic of the batch on each of its rows"
        elif self._couples(tensor, rows):
            cause = "combines the rows of a batch with each other"
        elif "PyFunc" in op.type and tensor.shape.rank is None:
            cause = "runs Python, and gives a tensor of unknown shape"
        doubt = cause and f"{ops.describe(op)} {cause}"
        return Rows(axis=axis, length=length, extra=extra, scale=scale or ONE, doubt=doubt)

    def _follow(self, tensor: tf.Tensor, rows: Inputs) -> Statistic:
        """What the length of an output's axis of rows is proportional to."""
        op, lengths = tensor.op, [kind.length for _, kind in rows]
        if internals.is_selection(op):
            return self._length(tensor)
        if op.type in ops.GATHERS and rows[-1][0] is op.inputs[1]:
            return lengths[-1]
        if op.type in ops.ROW_WISE:
            return ROWS if ROWS in lengths else lengths[0]
        return ROWS if set(lengths) == {ROWS} else self._length(tensor)

    def _length(self, tensor: tf.Tensor) -> Statistic:
        candidates = self._shapes.open_axes(tensor)
        return self._algebra.length(tensor, candidates[0]) if candidates else ROWS

    def _couples(self, tensor: tf.Tensor, rows: Inputs) -> bool:
        """Whether a row of the output is sure to depend on other rows, or on its position."""
        op, certain = tensor.op, [(x, kind.axis) for x, kind in rows if kind.axis is not None]
        if op.type in ops.ELEMENT_WISE and op.type != "Select":  # whose condition may be a vector
            return len({axis - x.shape.rank for x, axis in certain}) > 1
        if op.type in ops.CONTRACTIONS:
            last_two = [(tensor.shape.rank or 0) - 2, (tensor.shape.rank or 0) - 1]
            return len(rows) == 2 and self._shapes.open_axes(tensor) == last_two
        if not certain or certain[0][0] is not rows[0][0] or rows[0][1].length is not ROWS:
            return False
        if tensor.dtype.is_integer and "Ragged" in op.name:  # its row splits
            return False
        (source, axis), kind = certain[0], rows[0][1]
        if op.type == "Split":
            return (
                not kind.is_stacked
                and axis == tf.get_static_value(op.inputs[0]) % tensor.shape.rank
            )
        if source is not op.inputs[0]:
            return False
        if op.type in ops.MIXING:
            return axis in (ops.axes(op, ops.MIXING[op.type]) or ())
        if _joins_along(op, axis):
            return any(isinstance(self._kinds[x], Replicated) for x in op.inputs[:-1])
        if op.type == "StridedSlice" and axis == 0 and not kind.extra and not kind.is_stacked:
            begin, end, ellipsis, new_axis = (
                op.get_attr(f"{name}_mask") & 1 for name in ("begin", "end", "ellipsis", "new_axis")
            )
            strides = tf.get_static_value(op.inputs[3])
            is_all = begin and end and (strides is None or strides[0] == 1)
            return not (ellipsis or new_axis or is_all or self._ends_with_the_rows(op))
        return False

    def _ends_with_the_rows(self, op: tf.Operation) -> bool:
        """Whether a slice is `x[:rows]`, which leaves none out."""
        end = self._kinds[op.inputs[2]]
        first = end.elements[0] if isinstance(end, Partial) and end.elements else None
        return bool(op.get_attr("begin_mask") & 1) and first == polynomials.just(ROWS)

    def _is_data_dependent(self, tensor: tf.Tensor) -> bool:
        """Whether it is a flag or an integer that depends on the rows' values, not their number."""
        is_value = tensor.dtype.is_floating or isinstance(self._kinds[tensor], Rows)
        return not is_value and not self._algebra.is_size(tensor)


def _conditions(op: tf.Operation) -> list[tf.Tensor]:
    """A branch's predicate, unless it tests all rows, as Keras's hinge loss does on its labels."""
    if not op.type.endswith(("If", "Case")):
        return []
    source = op.inputs[0].op
    while source.type in ("Squeeze", *ops.COPIES):
        source = source.inputs[0].op
    return [] if source.type == "All" else [op.inputs[0]]


def _joins_along(op: tf.Operation, axis: int | None) -> bool:
    return op.type == "ConcatV2" and axis in (ops.axes(op, len(op.inputs) - 1) or ())
