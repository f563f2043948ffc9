"""The workers of a job, arranged along named axes."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Self

import tensorflow as tf

from tfdist.comm import ProcessGroup, buckets
from tfdist.comm.relay import Relay
from tfdist.sharding.layout import Layout


class Hierarchy:
    """Splits the `data` axis into groups. Only a group's first member uses the links between them.

    Args:
        data: The replicas.
        group_size: The replicas in a group, which are consecutive.
        relay: Whether the mean over the groups spreads along the fastest links.
        is_exact: Whether every update sums the uncompressed gradients of all groups.

    Attributes:
        group: This worker's group.
        leaders: The first members of all groups, if this is one. It counts its bytes apart.
    """

    def __init__(
        self, data: ProcessGroup, group_size: int, relay: bool = False, is_exact: bool = True
    ) -> None:
        first = data.rank - data.rank % group_size
        self.is_exact = is_exact
        self.group = data.subgroup(data.members[first : first + group_size])
        leads = data.rank == first
        self.leaders = data.subgroup(data.members[::group_size]).metered() if leads else None
        self.relay = Relay(self.leaders) if relay and self.leaders else None


@dataclasses.dataclass(eq=False)
class Mesh:
    """One worker's process group along each axis.

    `tensor` varies fastest with the rank, so that it stays within a host. Then come `stages`,
    `fsdp` and `data`.

    Attributes:
        world: All workers.
        data: The workers with the same elements of the same weights, and other rows.
        fsdp: The workers with other shards of the same weights, and other rows.
        stages: The workers with the same rows, and other weights.
        tensor: The workers with the same rows, and other slices of the same weights.
        replica: `stages` and `tensor` together: all workers with the same rows.
        batch: `data` and `fsdp` together: the replicas, over which a batch is split.
        bucket_bytes: Tensors are packed into messages of about this size.
        hierarchy: The two tiers of `data`, if it has any.
    """

    world: ProcessGroup
    data: ProcessGroup
    fsdp: ProcessGroup
    stages: ProcessGroup
    tensor: ProcessGroup
    replica: ProcessGroup
    batch: ProcessGroup
    bucket_bytes: int = buckets.DEFAULT_BUCKET_BYTES
    hierarchy: Hierarchy | None = None

    @classmethod
    def over(
        cls, world: ProcessGroup, fsdp: int, stages: int, tensor: int, bucket_bytes: int
    ) -> Self:
        """Arranges `world`. What the other axes leave of it is `data`. This is collective."""

        def axis(size: int, stride: int) -> ProcessGroup:
            first = world.rank - world.rank // stride % size * stride
            return world.subgroup(range(first, first + size * stride, stride))

        workers = stages * tensor
        replica, batch = axis(workers, 1), axis(world.size // workers, workers)
        batch.ranks_per_replica = workers
        data, shards = axis(batch.size // fsdp, fsdp * workers), axis(fsdp, workers)
        inner = axis(stages, tensor), axis(tensor, 1)
        return cls(world, data, shards, *inner, replica, batch, bucket_bytes)

    @classmethod
    def alone(cls) -> Self:
        """The mesh of a worker that talks to no other."""
        with tf.init_scope():
            group = ProcessGroup(0, 1, 1.0, None)
        return cls(group, group, group, group, group, group, group)

    @property
    def has_shards(self) -> bool:
        """Whether weights are stored in parts, along `fsdp` or `tensor`."""
        return self.fsdp.size * self.tensor.size > 1

    @property
    def model_axes(self) -> tuple[ProcessGroup, ...]:
        """The axes along which workers have other elements of the model."""
        return self.fsdp, self.stages, self.tensor

    def counts(self, layout: Layout) -> bool:
        """Whether this worker's elements count in a sum over the `model_axes`."""
        return (
            (layout.sharded is not None or self.fsdp.rank == 0)
            and (layout.sliced is not None or self.tensor.rank == 0)
            and layout.is_counted_on(self.stages.rank)
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the `current` mesh, as a strategy's scope does."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


def current() -> Mesh | None:
    """The mesh of the strategy in whose scope the caller is, if that is one of tfdist's."""
    return _current.get()


def bucket_bytes() -> int:
    """The size of a message in the current mesh, or else the default."""
    here = current()
    return here.bucket_bytes if here else buckets.DEFAULT_BUCKET_BYTES
