"""Where the elements of a variable are, along each axis of the mesh."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup
from tfdist.graph import stored
from tfdist.sharding.slicing import Sliced
from tfdist.types import Variable

_LAYOUT = "_tfdist_layout"

T = TypeVar("T")


class OnStages(NamedTuple):
    """Only some stages have the value. The first of them speaks for all.

    Attributes:
        group: The stages of this replica.
        holders: The ranks in `group` that have the value.
    """

    group: ProcessGroup
    holders: tuple[int, ...]


class Sharded(NamedTuple):
    """Each member of `group` has one run of the flat elements. The runs are in rank order."""

    group: ProcessGroup
    runs: tuple[range, ...]

    @property
    def mine(self) -> range:
        return self.runs[self.group.rank]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one variable is distributed. By default every worker has all of it, with one value.

    Attributes:
        shape: The shape of the whole variable, as on one device.
        local_size: The elements that this worker stores.
        on_stages: The stages that have it, unless all do.
        sharded: How the replicas split it, or this worker's slice of it. It is set for any variable
            that is stored flat, so its group may have one member.
        is_per_replica: Whether each replica has a value of its own, such as a compression residual.
        sliced: How the `tensor` axis splits it, if it does.
    """

    shape: tuple[int, ...]
    local_size: int
    on_stages: OnStages | None = None
    sharded: Sharded | None = None
    is_per_replica: bool = False
    sliced: Sliced | None = None

    @property
    def size(self) -> int:
        """The elements of the whole variable."""
        return math.prod(self.shape)

    @property
    def slice_shape(self) -> tuple[int, ...]:
        """The shape of this worker's slice, before the replicas split that."""
        return self.sliced.local_shape(self.shape) if self.sliced else self.shape

    @property
    def stages(self) -> tuple[int, ...] | None:
        """The stages that have the variable, or None if it is not placed on any."""
        return self.on_stages.holders if self.on_stages else None

    @property
    def is_on_this_stage(self) -> bool:
        return not self.on_stages or self.on_stages.group.rank in self.on_stages.holders

    @property
    def is_replicated(self) -> bool:
        """Whether all replicas have the same elements with the same values."""
        return not (self.sharded or self.is_per_replica)

    def is_counted_on(self, stage: int) -> bool:
        """Whether `stage` counts the variable in a norm or a checksum. Exactly one does."""
        return stage == (self.stages or (0,))[0]

    def __repr__(self) -> str:
        return f"Layout(shape={self.shape}, local_size={self.local_size}, {self.describe()})"

    def describe(self) -> str:
        words = []
        if stages := self.stages:
            words.append(f"on stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}")
        if self.sliced:
            words.append(f"axis {self.sliced.axis} sliced over {self.sliced.group.size} workers")
        if self.sharded and self.sharded.group.size > 1:
            words.append(f"sharded over {self.sharded.group.size} replicas")
        if self.is_per_replica:
            words.append("each replica's own")
        return ", ".join(words) or "replicated"


def layout_of(variable: Variable) -> Layout:
    if not (layout := vars(stored(variable)).get(_LAYOUT)):
        layout = Layout(tuple(variable.shape), math.prod(variable.shape))
    return dataclasses.replace(layout, local_size=0) if internals.is_absent(variable) else layout


def set_layout(variable: Variable, layout: Layout) -> None:
    """Records a layout. Moving the value is up to the caller."""
    vars(stored(variable))[_LAYOUT] = layout


def local(variable: Variable) -> tf.Variable:
    """The ordinary variable that stores this worker's elements. Using it is never collective."""
    return getattr(stored(variable), "shard", stored(variable))


def mark_per_replica(variable: Variable) -> None:
    set_layout(variable, dataclasses.replace(layout_of(variable), is_per_replica=True))


def mark_on_stages(variable: Variable, on_stages: OnStages | None) -> None:
    set_layout(variable, dataclasses.replace(layout_of(variable), on_stages=on_stages))


def held(values: Iterable[T]) -> list[T]:
    """Variables or tensors, without the variables that are on other stages."""
    return [value for value in values if not internals.is_absent(value)]
