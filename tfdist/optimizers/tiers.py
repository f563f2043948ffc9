"""Sums gradients over two tiers: up to each group's leader, across the leaders, and down."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tfdist.comm import functional, packing
from tfdist.comm.scaling import sum_dtype
from tfdist.compression.wire import Funnel, Star, Wire
from tfdist.errors import UsageError
from tfdist.optimizers.channel import Channel, Outcome
from tfdist.optimizers.gradients import Gradients
from tfdist.sharding.mesh import Hierarchy, Mesh
from tfdist.sharding.variables import equalize_strays
from tfdist.types import Gradient, Scalar


class Tiers:
    """The steps of a sum over a hierarchy. Its attributes are the hierarchy's."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.group, self.leaders, self._relay = hierarchy.group, hierarchy.leaders, hierarchy.relay

    def up(self, mine: Gradients, channel: Channel, step: Scalar) -> Outcome:
        """The group's sum, on its leader."""
        kind = Wire if channel.compressor.is_multi_round else Funnel
        return channel.sum(mine, self.group, step, kind)

    def across(self, groups: Gradients, channel: Channel, step: Scalar) -> Outcome:
        """The sum of the groups' sums, on each leader."""
        if not self.leaders:
            return Outcome(groups)
        kind = functools.partial(Star, self._relay.broadcast) if self._relay else Wire
        return channel.sum(groups, self.leaders, step, kind)

    def down(self, leaders: Gradients, channel: Channel) -> Gradients:
        """The leader's sum on its whole group. Of the compressor, only its dtype applies."""
        dense = [channel.compressor.narrow(v) for v in leaders.values if isinstance(v, tf.Tensor)]
        weight, deltas, *dense = self.from_leader([leaders.weight, leaders.deltas, *dense])

        def received(value: Gradient) -> Gradient:
            if isinstance(value, tf.Tensor):
                return tf.cast(dense.pop(0), sum_dtype(value.dtype))
            rows = slice(None if self.leaders else 0)
            mine = tf.IndexedSlices(value.values[rows], value.indices[rows], value.dense_shape)
            return functional.allreduce_sparse(self.group, mine)

        values = [received(value) for value in leaders.values]
        return dataclasses.replace(
            leaders, values=values, factor=weight, weight=weight, deltas=deltas
        )

    def from_leader(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self.group.size == 1:
            return list(tensors)
        return packing.apply_as_bytes(self.group.broadcast, tensors)

    def sum(self, mine: Gradients, inside: Channel, between: Channel, step: Scalar) -> Gradients:
        """The sum over all workers."""
        groups = self.up(mine, inside, step)
        everyones = self.across(groups.total, between, step)
        return Outcome(
            self.down(everyones.total, inside), groups.commits + everyones.commits
        ).settle()


def sum_over_replicas(mesh: Mesh, mine: Gradients) -> Gradients:
    """The exchange as it is without a wrapper: the exact sum, on one tier or on two."""
    equalize_strays(mesh, mine.variables)
    if mesh.hierarchy is None:
        return mine.summed_over(mesh.data, mesh.bucket_bytes)
    if not mesh.hierarchy.is_exact:
        raise UsageError(
            "This hierarchy keeps state with the optimizer. Use `strategy.wrap(optimizer)` for "
            "one that is not given to `compile`."
        )
    exact = Channel("exact", None, None)
    return Tiers(mesh.hierarchy).sum(mine, exact, exact, 0)
