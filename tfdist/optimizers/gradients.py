"""The value that passes through the stages of an update."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfdist.comm import ProcessGroup, buckets, functional, overlap
from tfdist.comm.scaling import times
from tfdist.comm.work import Work
from tfdist.graph import stored
from tfdist.sharding import mesh
from tfdist.sharding.layout import layout_of
from tfdist.types import Condition, Gradient, Scalar, Variable


class Arriving(NamedTuple):
    """The exchange of some variables' gradients, which its owner started ahead of its stage."""

    variables: list[Variable]
    work: Work[dict[int, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Gradients:
    """A weighted sum of gradients. The update is made with `factor * values / weight`.

    Attributes:
        variables: The variables that have a gradient.
        values: A tensor or `tf.IndexedSlices` for each.
        factor: Applied by whichever stage next touches the values, to save a pass over them.
        weight: What the sum holds, such as rows or valid tokens.
        deltas: A float32 vector that is summed along with the values; see `BufferDeltas`.
        shards: The replicas that have the rest of each gradient, if these are only shards.
        is_exchanged: Whether all replicas have the same `values`, which need not travel again.
        arriving: The part of the exchange that is under way already.
    """

    variables: list[Variable]
    values: list[Gradient]
    factor: Scalar
    weight: Scalar
    deltas: tf.Tensor
    shards: ProcessGroup | None = None
    is_exchanged: bool = False
    arriving: Arriving | None = None

    def terms(self) -> list[Gradient]:
        """`factor * values`, in at least float32. A factor of 0 also clears NaN."""
        return [times(value, self.factor) for value in self.values]

    def means(self) -> list[Gradient]:
        """The values with which an update would be made now. Without weight they are zeros."""
        factor, weight = (tf.cast(number, tf.float32) for number in (self.factor, self.weight))
        ratio = tf.math.divide_no_nan(factor, weight)
        return [times(value, ratio) for value in self.values]

    def dense_means(self) -> list[tf.Tensor]:
        return [dense(mean, v) for mean, v in zip(self.means(), self.variables, strict=True)]

    def with_means(self, means: list[Gradient]) -> "Gradients":
        """The same weight and buffer deltas, with other `means`."""
        return dataclasses.replace(self, values=means, factor=self.weight, is_exchanged=False)

    def only(self, variables: Sequence[Variable]) -> "Gradients":
        """Those of the gradients that are for some of `variables`."""
        wanted = {id(stored(variable)) for variable in variables}
        kept = [i for i, v in enumerate(self.variables) if id(stored(v)) in wanted]
        return dataclasses.replace(
            self,
            variables=[self.variables[index] for index in kept],
            values=[self.values[index] for index in kept],
        )

    def without(self, variables: Sequence[Variable]) -> "Gradients":
        unwanted = set(map(id, variables))
        return self.only([variable for variable in self.variables if id(variable) not in unwanted])

    @property
    def is_partial(self) -> bool:
        """Whether other workers have more of this update: other stages, or other shards."""
        return bool(self._others())

    def total(self, numbers: Sequence[tf.Tensor]) -> tf.Tensor:
        """The sum over the whole update of one number for each variable. This is collective."""
        here, pairs = mesh.current(), zip(numbers, self.variables, strict=True)
        mine = [tf.cast(n, tf.float32) for n, v in pairs if not here or here.counts(layout_of(v))]
        total = tf.add_n([tf.zeros([]), *mine])
        for group in self._others():
            with group.uncounted():
                total = group.allreduce(total)
        return total

    def _others(self) -> list[ProcessGroup]:
        here = mesh.current()
        axes = here.model_axes if here else ()
        return [group for group in (self.shards, *axes) if group and group.size > 1]

    def is_finite(self) -> tf.Tensor:
        """Whether there is no inf or NaN, either of which survives any sum."""
        numbers = [getattr(value, "values", value) for value in (*self.values, self.deltas)]
        sums = [tf.cast(tf.reduce_sum(times(number, 1.0)), tf.float32) for number in numbers]
        if self.is_partial:
            sums = [self.total(sums[:-1]), sums[-1]]
        return tf.math.is_finite(tf.add_n(sums))

    def summed_over(self, group: ProcessGroup, bucket_bytes: int) -> "Gradients":
        """The sum over the workers. Dense values, weight and buffer deltas share one message."""
        if group.size == 1:
            return self
        if self.is_exchanged:
            numbers = [tf.cast(number, tf.float32) for number in (self.factor, self.weight)]
            factor, weight, deltas = buckets.fused([*numbers, self.deltas], group.allreduce)
            return Gradients(self.variables, self.values, factor, weight, deltas)
        late = self.without(self.arriving.variables) if self.arriving else self
        dense, numbers = late._dense_values(), [tf.cast(self.weight, tf.float32), self.deltas]
        weight, deltas, *sums = overlap.allreduce(group, dense, bucket_bytes, self.factor, numbers)
        early = self.arriving.work.wait() if self.arriving else {}
        values = [
            functional.allreduce_sparse(group, times(value, self.factor))
            if isinstance(value, tf.IndexedSlices)
            else (early[id(variable)] if id(variable) in early else sums.pop())
            for value, variable in zip(self.values, self.variables, strict=True)
        ]
        return Gradients(self.variables, values, 1.0, weight, deltas)

    def start_sum(self, group: ProcessGroup, bucket_bytes: int, is_due: Condition) -> Arriving:
        """Starts the part of `summed_over` that is for these values, which must be dense."""
        dense, keys = self._dense_values(), [id(v) for v in reversed(self.variables)]
        work = overlap.start_allreduce(
            group, dense, bucket_bytes, [self.factor] * len(keys), is_due
        )
        return Arriving(self.variables, work.then(lambda sums: dict(zip(keys, sums, strict=True))))

    def _dense_values(self) -> list[tf.Tensor]:
        """The last variables' come first, as they do from the backward pass."""
        return [
            times(value if value.shape.is_fully_defined() else tf.reshape(value, v.shape), 1.0)
            for v, value in zip(reversed(self.variables), reversed(self.values), strict=True)
            if not isinstance(value, tf.IndexedSlices)
        ]


def aligned(
    group: ProcessGroup, values: Sequence[Gradient | None], variables: Sequence[Variable]
) -> list[Gradient | None]:
    """Outside a graph, makes all workers have a gradient for the same variables, of the same kind.

    Which ones they have can depend on their rows. Zeros take the place of those that they lack.
    """
    if group.size == 1:
        return list(values)
    kinds = [0 if v is None else 1 if isinstance(v, tf.IndexedSlices) else 2 for v in values]
    with group.uncounted():
        agreed = group.allreduce(tf.constant([0, *kinds]), "max").numpy()[1:]

    def align(value: Gradient | None, variable: Variable, kind: int) -> Gradient | None:
        if value is not None or kind == 0:
            return dense(value, variable) if kind == 2 else value
        if kind == 2:
            return tf.zeros(variable.shape, variable.dtype)
        rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(
            rows, tf.zeros([0], tf.int64), tf.constant(variable.shape, tf.int64)
        )

    return [align(*each) for each in zip(values, variables, agreed, strict=True)]


def dense(value: Gradient, variable: Variable | tf.TensorSpec) -> tf.Tensor:
    """A gradient with its repeated rows added up, as a non-linear optimizer needs it."""
    if not isinstance(value, tf.IndexedSlices):
        return value
    rows = tf.math.unsorted_segment_sum(value.values, value.indices, variable.shape[0])
    return tf.ensure_shape(rows, variable.shape)


def touched_rows(total: tf.Tensor) -> tf.IndexedSlices:
    """The rows that are not all zero, so that the traffic follows the rows that were looked up."""
    touched = tf.reduce_any(tf.reshape(total, [total.shape[0], -1]) != 0, axis=1)
    indices = tf.where(touched)[:, 0]
    return tf.IndexedSlices(tf.gather(total, indices), indices, tf.shape(total, tf.int64))
