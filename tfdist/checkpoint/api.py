"""Saves and loads checkpoints in a loop of your own."""

import contextlib
import os
from pathlib import Path

import keras

from tfdist import files
from tfdist.checkpoint import folder, identity, reading, state, transfer, writing
from tfdist.checkpoint.contents import Notes
from tfdist.comm import ProcessGroup
from tfdist.comm.meeting import require_everyone
from tfdist.errors import UsageError, require_count
from tfdist.keras_compat.loop_state import InputSize
from tfdist.keras_compat.replicated import Checksum
from tfdist.runtime.launch import events
from tfdist.sharding import names
from tfdist.sharding.mesh import Mesh

_UNKNOWN_INPUT = InputSize(None, None, None)


def save(
    directory: str | os.PathLike[str],
    model: keras.Model,
    *,
    step: int | None = None,
    keep: int | None = None,
) -> Path:
    """Saves a model's weights, optimizers and random states. Call it on every worker.

        start = tfdist.checkpoint.load("run", model) or 0
        for step in range(start + 1, 1001):
            train_step(batch_for(step))
            if step % 100 == 0:
                tfdist.checkpoint.save("run", model, step=step, keep=2)

    Each worker writes its own shards, and none gathers the model. It returns when the checkpoint
    is on the disk, or raises on all workers.

    Args:
        directory: Where the checkpoints are. The chief's counts.
        model: One that was built in the scope of a tfdist strategy. Its optimizers are the one that
            it is compiled with, and any in its attributes.
        step: The number of the checkpoint, which replaces one of the same number. By default, the
            updates that the model's optimizer has made.
        keep: How many checkpoints stay, counting back from this one. By default all do.

    Returns:
        The path of the checkpoint, on the chief's disk.
    """
    group, place = _meet(model, "saving a checkpoint"), files.mounted_folder(directory)
    keep = None if keep is None else require_count("keep", keep)
    if step is None:
        optimizer = next(iter(names.of_optimizers(model).values()), None)
        step = group.largest(int(optimizer.iterations) if optimizer else 0)
    mine = str(place), require_count("step", step, minimum=0)
    chiefs, step = group.all_gather_object("the number of a checkpoint", mine)[0]
    with contextlib.ExitStack() as stack:
        with transfer.failing_together(group, "the directory of a checkpoint"):
            if group.rank == 0:
                stack.enter_context(files.holding(place, events.recall("attempt")))
        notes = Notes(job=identity.Job(model, _UNKNOWN_INPUT).notes())
        checkpoint = state.capture(model, step, notes)
        Checksum(model, model.distribute_strategy.mesh).require_equal("a save", at_consensus=True)
        for write in writing.start(group, checkpoint, None if group.rank else place, keep):
            write.finish()
    return folder.path_of(Path(chiefs), step)


def load(directory: str | os.PathLike[str], model: keras.Model) -> int | None:
    """Restores a model's weights, optimizers and random states. Call it on every worker.

    The checkpoint may be from any layout, and from `save`, the `Checkpoint` callback or the
    trainer. Each worker reads just the elements that it keeps.

    Args:
        directory: Where the checkpoints are. The whole one with the highest number is taken. It
            may also be the path of one, as `save` returns it. The chief's counts.
        model: As for `save`. If it has no optimizer, it gets only weights and random states.

    Returns:
        The checkpoint's step, or None if the directory has no checkpoint or does not exist.
    """
    group, place = _meet(model, "loading a checkpoint"), files.mounted_folder(directory)
    if not (reader := reading.latest(group, None if group.rank else place)):
        return None
    job = identity.Job(model, _UNKNOWN_INPUT)
    if names.of_optimizers(model):
        job.compare(reader.checkpoint.notes.get("job", {}), reader.path)
    restorer = state.Restorer(model, reader)
    with job.keeping_new_rates():
        restorer.restore()
    return reader.checkpoint.iteration


def _meet(model: keras.Model, purpose: str) -> ProcessGroup:
    mesh = getattr(getattr(model, "distribute_strategy", None), "mesh", None)
    if not isinstance(mesh, Mesh):
        raise UsageError(
            f"{purpose.capitalize()} needs a model of one of tfdist's strategies, which may have a "
            "single worker. Build the model inside `with strategy.scope():`."
        )
    if not model.built and not model.weights:
        raise UsageError(
            f"{purpose.capitalize()} needs the model's weights. Call it on a batch first."
        )
    require_everyone(mesh.world, purpose, "Each worker has its own part of the state")
    return mesh.world
