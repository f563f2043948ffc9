"""The run's checkpoints: starting from one, writing them, and averaging them."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfdist.checkpoint import average, file, folder, state
from tfdist.checkpoint.contents import Captured, Checkpoint, Identity, Notes
from tfdist.checkpoint.reading import SharedReader
from tfdist.checkpoint.saving import Checkpointer, Saving
from tfdist.keras_compat.loop_state import Position
from tfdist.sharding.arrays import LazyArray
from tfdist.trainer.job import Job, Phase
from tfdist.trainer.progress import Progress
from tfdist.trainer.reports import Reporters


class PlannedCheckpoints(Checkpointer):
    """Saves when the run's plan says so. One of these serves all phases of a run.

    Args:
        saves_first: Whether there is a checkpoint before the first update.
    """

    def __init__(
        self, job: Job, saving: Saving, progress: Progress, reporters: Reporters, saves_first: bool
    ) -> None:
        super().__init__()
        self._job, self._saving, self._progress, self._reporters = job, saving, progress, reporters
        self._saves_first = saves_first

    def is_due(self, before: Position, now: Position, is_last: bool) -> bool:
        has_trained = now.updates > before.updates
        return (
            self._job.plan.saves(before.updates, now.updates) if has_trained else self._saves_first
        )

    def note_save(self, now: Position) -> None:
        self._saves_first = False
        self._reporters.note(f"Saving ckpt-{now.updates}.")

    def capture(self, now: Position, is_due: bool, is_last: bool) -> Captured:
        notes = Notes(
            job=Identity(class_names=list(self._job.images.description.class_names)),
            progress=self._progress.notes(),
            data_seed=self._job.seed,
            is_planned=is_due,
            phase=self._job.phase,
        )
        return state.capture(self.model, now.updates, notes)


def load(job: Job, reader: file.Reader | None, whole: bool = False) -> Checkpoint[LazyArray]:
    """Restores the checkpoint that the chief has open, and returns it.

    Without `whole` only the weights are restored.
    """
    shared = SharedReader(job.strategy.transport, reader)
    if whole:
        phase = Phase(*shared.checkpoint.notes.get("phase", Phase()))
        job.enter(phase)  # which has its own optimizer
        state.Restorer(job.model, shared).restore()
    else:
        state.restore_weights(job.model, shared)
    return shared.checkpoint


class Average(NamedTuple):
    name: str
    path: Path | None  # on the chief


def averages(job: Job, place: Path | None) -> Iterator[Average]:
    """Saves those that the options ask for. `place` has the chief's checkpoints."""
    options, plan = job.config.checkpoints, job.plan
    found = folder.numbered(place) if place else {}
    paths = {n: path for n, path in found.items() if 0 < n <= plan.total_iterations}
    if options.weight_avg_N or options.weight_avg_exp:  # a pre-emption must not change them
        paths = {n: path for n, path in paths.items() if file.notes(path).get("is_planned")}

    def tenths(iteration: int) -> int:
        return round(10 * round(plan.epoch(iteration), 1))

    def of_last(epochs: int) -> Captured:
        since = tenths(plan.total_iterations) - 10 * epochs
        return average.mean([path for n, path in paths.items() if tenths(n) >= since])

    def moving(decay: float) -> Captured:
        return average.exponential(list(paths.values()), decay)

    recipes: list[tuple[str, Callable[[], Captured]]] = [
        *((f"weight_avg_N_{n}", functools.partial(of_last, n)) for n in options.weight_avg_N),
        *((f"weight_avg_exp_{d}", functools.partial(moving, d)) for d in options.weight_avg_exp),
    ]
    for name, make in recipes:
        if path := place and folder.named(place / "ckpt" / name):
            file.write(make(), path)
        yield Average(name, path)
