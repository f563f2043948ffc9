"""Runs a compressor: keeps its memory of each variable, and takes the mean over a group."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup, functional
from tfdist.comm.scaling import sum_dtype, times
from tfdist.compression import Compressor
from tfdist.compression.base import Memory
from tfdist.compression.dense import Dense
from tfdist.compression.wire import Wire
from tfdist.errors import UsageError
from tfdist.optimizers.gradients import Gradients
from tfdist.sharding import mesh, slots
from tfdist.sharding.layout import layout_of
from tfdist.types import Gradient, Scalar, Variable

if TYPE_CHECKING:
    from tfdist.optimizers.reducer import GradientReducer

#: The means, the summed weight and buffer deltas, and what each tensor's memory would become.
_Averaged = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor, list[Memory]]


class Outcome(NamedTuple):
    """The sum over a link, and the changes to the compressors' memory that go with it."""

    total: Gradients
    commits: tuple[Callable[[], None], ...] = ()

    def settle(self) -> Gradients:
        """Makes the changes, unless the update is one that will be skipped."""
        if self.commits:
            graph.when(self.total.is_finite(), lambda: [commit() for commit in self.commits])
        return self.total


class Channel:
    """Sums gradients over a group through one compressor, or exactly.

    A compressor sees this worker's mean gradient, whatever the batch size and the loss scale.
    Sparse gradients are not compressed: their distinct rows are sent.

    Args:
        name: The argument through which the user gave the compressor.
        owner: The wrapper that keeps the compressor's memory. An exact channel needs none.
    """

    def __init__(
        self, name: str, compressor: Compressor | None, owner: "GradientReducer | None"
    ) -> None:
        self.compressor = checked(name, compressor) or Dense()
        self._owner, self._name = owner, name
        self._memories: dict[int, Memory] = {}
        if owner and self.compressor.momentum:
            owner.require_no_momentum(type(compressor).__name__)

    def build(self, variables: Sequence[Variable]) -> None:
        assert self._owner
        for index, variable in enumerate(variables):
            shape, dtype = tf.TensorShape(variable.shape), sum_dtype(variable.dtype).name
            if not self.compressor.compresses(shape):
                continue
            flat = tf.TensorShape([math.prod(shape)])
            if layout_of(variable).sharded and not self.compressor.compresses(flat):
                raise UsageError(
                    f"{type(self.compressor).__name__} compresses matrices, and under `fsdp` or "
                    "`tensor` a gradient is a flat shard. Use another compressor, or another mesh."
                )
            memory = self._memories[index] = {}
            for key, value in self.compressor.first_memory(shape).items():
                name = f"{self._name}_{key}_{index}"
                memory[key] = self._owner.add_own(name, value, dtype, np.shape(value) or shape)
                slots.tie(memory[key], variable)

    def sum(
        self, mine: Gradients, group: ProcessGroup, step: Scalar, kind: Callable[..., Wire] = Wire
    ) -> Outcome:
        """The sum over `among`, by a wire of `kind`. `step` counts the earlier exchanges."""
        means, bucket_bytes = mine.means(), mesh.bucket_bytes()
        places = [i for i, mean in enumerate(means) if not isinstance(mean, tf.IndexedSlices)]
        memories = [self._memory_of(mine.variables[i]) for i in places]
        dense, weight = [means[i] for i in places], tf.cast(mine.weight, tf.float32)

        def through(compressor: Compressor) -> _Averaged:
            def wire(weight: tf.Tensor) -> Wire:
                return kind(group, bucket_bytes, weight, mine.deltas)

            return _average(compressor, wire, weight, dense, memories, step)

        if self.compressor.dense_steps:
            is_early = graph.pinned(step < self.compressor.dense_steps)
            results = tf.cond(is_early, lambda: through(Dense()), lambda: through(self.compressor))
        else:
            results = through(self.compressor)
        averages, total_weight, deltas, changed = results

        def average(mean: Gradient) -> Gradient:
            if not isinstance(mean, tf.IndexedSlices):
                return averages.pop(0)
            rows = functional.allreduce_sparse(group, times(mean, weight))
            return times(rows, tf.math.divide_no_nan(1.0, total_weight))

        def commit(shared: bool) -> None:
            for memory, values in zip(memories, changed, strict=True):
                for key, value in values.items():
                    if memory and (key in self.compressor.SHARED) == shared:
                        memory[key].assign(value)

        def commit_all() -> None:
            commit(shared=True)
            # What a worker without rows has sent counted for nothing, so it is still to be sent.
            graph.when(weight > 0, lambda: commit(shared=False))

        values = [average(mean) for mean in means]
        total = Gradients(mine.variables, values, total_weight, total_weight, deltas)
        # A stage without memory of its own must still take part in the vote on an overflow.
        return Outcome(total, (commit_all,) if any(self._memories.values()) else ())

    def _memory_of(self, variable: Variable) -> Memory | None:
        if not self._memories:
            return None
        return self._memories.get(internals.variable_index(self._owner, variable))


def checked(name: str, compressor: object) -> Compressor | None:
    if compressor is not None and not isinstance(compressor, Compressor):
        raise UsageError(
            f"`{name}` must be a compressor, such as `tfdist.compression.Float16()`, not "
            f"{compressor!r}."
        )
    return compressor


def _average(
    compressor: Compressor,
    open_wire: Callable[[tf.Tensor], Wire],
    weight: tf.Tensor,
    tensors: list[tf.Tensor],
    memories: list[Memory | None],
    step: Scalar,
) -> _Averaged:
    changed = [{k: tf.convert_to_tensor(v) for k, v in (m or {}).items()} for m in memories]
    large = [i for i, tensor in enumerate(tensors) if compressor.compresses(tensor.shape)]
    small = sorted(set(range(len(tensors))) - set(large))
    if large:  # a message may leave out an inf or a NaN, so its weight carries the news
        total = tf.add_n([tf.cast(tf.reduce_sum(tensors[i]), tf.float32) for i in large])
        weight = tf.where(tf.math.is_finite(total), weight, math.nan)
    wire, plain = open_wire(weight), [compressor.narrow(tensors[i]) for i in small]
    found = compressor.average(wire, plain, [(tensors[i], changed[i]) for i in large], step)
    by_place = dict(zip(small + large, found, strict=True))
    means = [tf.cast(by_place[i], tensor.dtype) for i, tensor in enumerate(tensors)]
    return means, wire.weight, wire.deltas, changed
