"""Where a run starts from. It is settled before TensorFlow loads, so that errors come at once."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from tfdist.checkpoint import file, folder
from tfdist.checkpoint.contents import Notes
from tfdist.data import ImageSet
from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags import Config, saved
from tfdist.flags.option import spelt
from tfdist.runtime.launch import events
from tfdist.trainer import dataset
from tfdist.trainer.plan import Plan

#: What a resume must keep, or else the optimizer's state or the position in the data is wrong.
_KEPT = {"optimiser": "--optimiser", "dataset": "--dataset", "train_size": "count of images"}


@dataclasses.dataclass
class Start:
    """A fresh start, a resume, or a new run from given weights. Only the chief's is filled in.

    Attributes:
        seed: That of the order of the examples, if it is settled.
        resumed_at: The iteration from which the run directory goes on, if it is not new.
        reader: The checkpoint to start from, which has been verified.
        is_whole: Whether all of the checkpoint is restored, and not only its weights.
    """

    seed: int | None
    resumed_at: int | None = None
    reader: file.Reader | None = None
    is_whole: bool = False
    notices: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, plan: Plan, images: ImageSet) -> "Start":
        seed, init_path = config.training.seed, config.checkpoints.init_path
        if (run := run_to_resume(config)) is None:
            return cls._from_weights(seed, None, init_path)
        record = saved.record(run) if (run / saved.FIRST).exists() else {}
        seed = record.get("data_seed") if seed is None else seed
        is_unfinished = events.recall("run") or not (run / "model.keras").exists()
        place = folder.newest(run)
        if is_unfinished and not folder.numbered(place):  # it ended before its first checkpoint
            source = saved.record(run, first=True).get("init_path") if record else init_path
            return cls._from_weights(seed, 0, source)
        reader, damaged = folder.latest(place)
        checkpoint = reader.checkpoint
        seed = checkpoint.notes.get("data_seed") if seed is None else seed
        if record or place == run:  # or the run directory was lost with its host
            _require_continuation(config, plan, record, checkpoint.iteration)
            dataset.require_same_held_out(config, images, record)
        notices = (
            *damaged,
            *compare_classes(checkpoint.notes, run, images),
            *_changes(config, record),
        )
        return cls(seed, checkpoint.iteration, reader, True, notices)

    @classmethod
    def _from_weights(cls, seed: int | None, resumed_at: int | None, source: str | None) -> "Start":
        notices = ("The run has no checkpoint yet, so it begins again.",) * (resumed_at is not None)
        if source is None:
            return cls(seed, resumed_at, notices=notices)
        if (path := user_path(source)).is_dir():
            reader, damaged = folder.latest(path)
            return cls(seed, resumed_at, reader, notices=(*notices, *damaged))
        return cls(seed, resumed_at, file.verified(folder.named(path)), notices=notices)


def run_to_resume(config: Config) -> Path | None:
    """That of `--restore-path`, or the one that this job had before the launcher restarted it."""
    run = config.sources.restore_path or events.recall("run")
    return user_path(run) if run else None


def compare_classes(notes: Notes, run: Path | None, images: ImageSet) -> list[str]:
    """Refuses a class that has another label than in a checkpoint, and tells of a renamed one.

    Labels follow the order of the class folders' names, so a new name can shift them.
    """
    before, now = notes.get("job", {}).get("class_names") or _listed(run), images.description
    labels = {name: label for label, name in enumerate(now.class_names)}
    for label, name in enumerate(before):
        if labels.get(name, label) != label:
            raise UsageError(
                f"The run was trained with class {name!r} as label {label}, but it is label "
                f"{labels[name]} now. Give the classes their old names ({_some(before)}), or "
                "start a new run from its weights with --init-path."
            )
    return [
        f"Label {label} was class {old!r} in training, and is {new!r} now. They count as the same."
        for label, (old, new) in enumerate(zip(before, now.class_names, strict=False))
        if old != new
    ][:1]


def _listed(run: Path | None) -> list[str]:
    """Format 1 has no class names, but a run that has ended lists them."""
    if run is None or not (path := run / "class_names.json").exists():
        return []
    try:
        return [str(name) for name in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Repair it, or remove it.") from None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)


def _changes(config: Config, record: Mapping[str, object]) -> list[str]:
    """Tells of each option of the learning rate or the optimiser that the resume has changed."""
    now = json.loads(json.dumps(vars(config.schedule) | vars(config.optimiser)))  # as recorded
    return [
        f"{spelt(name)} was {record[name]}, and the run goes on with {value}."
        for name, value in now.items()
        if record.get(name, value) != value
    ]


def _require_continuation(
    config: Config, plan: Plan, record: Mapping[str, object], iteration: int
) -> None:
    now = config.values() | vars(plan)
    for name, what in _KEPT.items():
        if now[name] != record[name]:
            raise UsageError(
                f"A resume must keep the run's {what}, which was {record[name]} and is now "
                f"{now[name]}. Undo that, or start a new run from its weights with --init-path."
            )
    if plan.total_batch_size != (batch := record["total_batch_size"]):
        training = config.training
        raise UsageError(
            f"The run has a global batch of {batch}, and a resume must keep it, but "
            f"{config.workers.replicas} (replicas) x {training.batch_size} (batch size) x "
            f"{training.gradient_accumulation_count} (accumulation) is {plan.total_batch_size}. "
            "Change those, or start a new run from its weights with --init-path."
        )
    if iteration > plan.total_iterations:
        raise UsageError(
            f"The run has made {iteration:,} updates already, more than the "
            f"{plan.total_iterations:,} now asked for. Raise --epochs or --iterations."
        )
