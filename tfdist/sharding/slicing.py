"""Tensors of which each worker of the `tensor` axis has a slice along one dimension.

`join` and `cut` are right in any code. In a graph that `parallel.tensor` will partition, they only
mark their tensors, and the ops between the marks then run on slices.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import tensorflow as tf

from tfdist.comm import ProcessGroup
from tfdist.comm.packing import shape_of
from tfdist.internals import tracing
from tfdist.types import Gradient

#: The marks of `join`, `cut` and `whole`.
JOIN, CUT, WHOLE = "join", "cut", "whole"

_IS_PARTITIONED = "_tfdist_is_partitioned"


class Sliced(NamedTuple):
    """Member i of `group` has the indices from `edges[i]` up to `edges[i + 1]` along `axis`.

    Attributes:
        repeats: How often that pattern repeats along the axis. A reshape that merges the axis with
            those before it makes it repeat. A variable's never does.
    """

    group: ProcessGroup
    axis: int
    edges: tuple[int, ...]
    repeats: int = 1

    @classmethod
    def evenly(cls, group: ProcessGroup, axis: int, length: int, units: int) -> Self:
        """Deals out `units` equal blocks, such as heads. The first members may get one more."""
        counts = (-(-units * rank // group.size) for rank in range(group.size + 1))
        return cls(group, axis, tuple(count * (length // units) for count in counts))

    @property
    def length(self) -> int:
        return self.repeats * self.edges[-1]

    @property
    def lengths(self) -> list[int]:
        return [self.repeats * (stop - start) for start, stop in itertools.pairwise(self.edges)]

    @property
    def mine(self) -> range:
        return range(*self.edges[self.group.rank : self.group.rank + 2])

    def local_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.lengths[self.group.rank], *whole[self.axis + 1 :])

    def moved(self, axis: int, length: int) -> "Sliced | None":
        """The same shares of another dimension, if they are whole numbers."""
        if any(edge * length % self.length for edge in self.edges):
            return None
        edges = tuple(edge * length // self.length for edge in self.edges)
        return self._replace(axis=axis, edges=edges)

    def reshaped(self, before: tf.TensorShape, after: tf.TensorShape) -> "Sliced | None":
        """The same elements in another shape, if they are slices of it."""
        if (stride := before[self.axis + 1 :].num_elements()) is None:
            return None
        period, step = stride * self.edges[-1], 1
        for axis in reversed(range(after.rank)):
            if (length := after[axis]) is None or any(x * stride % step for x in self.edges):
                break
            if step * length % period == 0:
                edges = tuple(edge * stride // step for edge in self.edges)
                return Sliced(self.group, axis, edges, step * length // period)
            step *= length
        return None


def along_longest(group: ProcessGroup, shape: Sequence[int]) -> Sliced | None:
    """Even slices of the longest dimension, if each member gets some of it."""
    if not 1 < group.size <= (length := max(shape, default=0)):
        return None
    return Sliced.evenly(group, list(shape).index(length), length, length)


def declare_partitioned() -> None:
    """Declares that the graph that is being traced will be partitioned, and not run as it is."""
    setattr(tf.compat.v1.get_default_graph(), _IS_PARTITIONED, True)


def is_partitioned() -> bool:
    return not tf.executing_eagerly() and hasattr(tf.compat.v1.get_default_graph(), _IS_PARTITIONED)


def join(sliced: Sliced | None, mine: tf.Tensor) -> tf.Tensor:
    """The whole tensor, given this worker's slice. This is collective."""
    if sliced is None:
        return mine
    if not is_partitioned():
        return allgather(sliced, mine)
    shape = mine.shape.as_list()
    shape[sliced.axis] = sliced.length
    hidden = tf.raw_ops.PlaceholderWithDefault(input=mine, shape=None)
    return _marked(tf.ensure_shape(hidden, shape), JOIN, sliced)  # it would fail if it were run


def cut(sliced: Sliced | None, gradient: Gradient) -> Gradient:
    """This worker's slice of a value that is the same on all members."""
    if sliced is None:
        return gradient
    if not isinstance(gradient, tf.IndexedSlices):
        return _marked(take(sliced, gradient), CUT, sliced)
    if sliced.axis:
        return tf.IndexedSlices(cut(sliced, gradient.values), gradient.indices)
    (rows,), places = whole([gradient.values]), gradient.indices - sliced.mine.start
    kept = tf.where((places >= 0) & (places < len(sliced.mine)))[:, 0]
    return tf.IndexedSlices(tf.gather(rows, kept), tf.gather(places, kept))


def whole(gradients: Sequence[Gradient]) -> list[Gradient]:
    """The same values. Those that come out in slices or as partial sums share one all-reduce."""
    dense = [gradient for gradient in gradients if not isinstance(gradient, tf.IndexedSlices)]
    if not (dense and is_partitioned()):
        return list(gradients)
    copies = tf.identity_n(dense)
    tracing.mark(copies[0].op, WHOLE)
    return [each if isinstance(each, tf.IndexedSlices) else copies.pop(0) for each in gradients]


def marked(op: tf.Operation, name: str, group: ProcessGroup) -> Sliced | None:
    """The slices that an op joins, or of which it cuts one."""
    numbers = tracing.marked(op, name)
    return Sliced(group, numbers[0], tuple(numbers[1:])) if numbers else None


def take(sliced: Sliced, tensor: tf.Tensor) -> tf.Tensor:
    """`cut` without a mark."""
    if sliced.repeats > 1:
        return _in_each_repeat(take, sliced, tensor)
    return tensor[(*[slice(None)] * sliced.axis, slice(sliced.mine.start, sliced.mine.stop))]


def allgather(sliced: Sliced, mine: tf.Tensor) -> tf.Tensor:
    """`join` without a mark."""
    if sliced.repeats > 1:
        return _in_each_repeat(allgather, sliced, mine)
    shape, axis = shape_of(mine), sliced.axis
    count = mine.shape.num_elements()
    each = (tf.size(mine) if count is None else count) // len(sliced.mine)
    sizes = [each * length for length in sliced.lengths]
    flat = sliced.group.allgather(mine, tf.stack(sizes))
    if axis == 0:
        return tf.reshape(flat, [sliced.length, *shape[1:]])
    shapes = [[*shape[:axis], length, *shape[axis + 1 :]] for length in sliced.lengths]
    return tf.concat(list(map(tf.reshape, tf.split(flat, tf.stack(sizes)), shapes)), axis)


def _in_each_repeat(
    function: Callable[[Sliced, tf.Tensor], tf.Tensor], sliced: Sliced, tensor: tf.Tensor
) -> tf.Tensor:
    shape, axis = shape_of(tensor), sliced.axis
    before, after = shape[:axis], shape[axis + 1 :]
    unfolded = tf.reshape(tensor, [*before, sliced.repeats, shape[axis] // sliced.repeats, *after])
    result = function(sliced._replace(axis=axis + 1, repeats=1), unfolded)
    return tf.reshape(result, [*before, sliced.repeats * shape_of(result)[axis + 1], *after])


def _marked(tensor: tf.Tensor, name: str, sliced: Sliced) -> tf.Tensor:
    if is_partitioned():
        tracing.mark(tensor.op, name, [sliced.axis, *sliced.edges])
    return tensor
