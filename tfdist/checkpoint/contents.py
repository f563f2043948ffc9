"""What a checkpoint holds, however it is stored."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Generic, TypeAlias, TypedDict, TypeVar

import numpy as np

from tfdist.sharding.arrays import LazyArray, PartialArray

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"

A = TypeVar("A", bound=np.ndarray | LazyArray | PartialArray, covariant=True)
B = TypeVar("B", bound=np.ndarray | LazyArray | PartialArray)


class OptimizerNotes(TypedDict):
    """What identifies one optimizer.

    Attributes:
        kinds: The class of the plain optimizer, or of each one in a `MultiOptimizer`.
        settings: For each of those, its numbers and switches, and the learning rate of the script.
        rates: For each of those, the learning rate that callbacks had made of it.
    """

    kinds: list[str]
    settings: list[dict[str, float | str | None]]
    rates: list[float | str]


class Identity(TypedDict, total=False):
    """What tells a job from another one with the same model.

    Attributes:
        optimizers: By name.
        batch_size: The rows in an update over all workers, if the input shows that.
        epoch_updates: The updates in one pass over the input, if it has a length.
        first_rows: The rows in the first update, if the input is a generator.
        class_names: The trainer's, by label.
    """

    optimizers: dict[str, OptimizerNotes]
    batch_size: int | None
    epoch_updates: int | None
    first_rows: int | None
    class_names: list[str]


class Notes(TypedDict, total=False):
    """The state that is not in arrays.

    Attributes:
        job: Its identity.
        variables: By optimizer, the names of the weights that it is built for.
        callbacks: By callback, its state.
        position: The fields of a `Position`. Only `tfdist.callbacks.Checkpoint` writes it.
        is_in_epoch: Whether the callbacks had seen the epoch of `position` begin.
        progress: The totals from which the trainer's logs go on.
        phase: The fields of the trainer's `Phase`.
        data_seed: That of the order of the trainer's examples.
        is_planned: False if the trainer saved for a pre-emption. Its averages leave those out.
    """

    job: Identity
    variables: dict[str, list[str | None]]
    callbacks: dict[str, Json]
    position: dict[str, int]
    is_in_epoch: bool
    progress: Mapping[str, object]
    phase: tuple[bool, int]
    data_seed: int
    is_planned: bool


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[A]):
    """A job after `iteration` updates. An average has no `state`.

    Attributes:
        names: Those of the `weights`.
        state: All other arrays, by name.
        is_by_name: Whether the names are those of `sharding.names`. Format 1 has Keras's paths,
            which may differ between processes, so its weights go by position.
    """

    iteration: int
    names: list[str]
    weights: Sequence[A]
    state: Mapping[str, A] = dataclasses.field(default_factory=dict)
    notes: Notes = dataclasses.field(default_factory=Notes)
    is_by_name: bool = True

    @property
    def arrays(self) -> list[A]:
        """The weights, then the state. An array's index here identifies it between workers."""
        return [*self.weights, *self.state.values()]

    def section(self, prefix: str) -> dict[str, A]:
        """The state whose names start with `prefix` and a slash, by the rest of the name."""
        start = f"{prefix}/"
        return {k.removeprefix(start): v for k, v in self.state.items() if k.startswith(start)}

    def with_arrays(self, arrays: Sequence[B]) -> "Checkpoint[B]":
        count = len(self.weights)
        state = dict(zip(self.state, arrays[count:], strict=True))
        return Checkpoint(
            self.iteration, self.names, arrays[:count], state, self.notes, self.is_by_name
        )


#: One worker's view of a checkpoint that is to be saved.
Captured: TypeAlias = Checkpoint[np.ndarray | PartialArray]
