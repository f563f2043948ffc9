"""Parses each command's arguments into its options."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags import helptext, parser, saved
from tfdist.flags.checkpoints import Checkpoints
from tfdist.flags.commands import Evaluate
from tfdist.flags.config import OPTIONS, TOPICS, Config, resolve
from tfdist.flags.exchange import Algorithm, Compression, Groups
from tfdist.flags.optimiser import Optimiser
from tfdist.flags.option import Values, filled, options_of, spelt
from tfdist.flags.schedule import Schedule
from tfdist.flags.values import Resolved
from tfdist.flags.workers import Pipeline

T = TypeVar("T")

#: Evaluation runs the whole model on each worker, and takes none of these from the training.
_UNSPLIT = {
    "shards": 1,
    "pipeline": False,
    "enable_recomputation": False,
    "available_memory_proportion": (),
    "BN_span": 1,
    "sync_batch_norm": False,
    "freeze_epochs": 0.0,
    "validation": True,
    "mixup_alpha": 0.0,
    "cutmix_lambda": 1.0,
    "mlperf_logging": False,
    "algorithm": "allreduce",
    "compression": "none",
    "group_size": None,
    "fsdp": 1,
    "min_replicas": None,
    "tensor_parallel": 1,
    "split_by_class": False,
    "data_slice_idx": (),
}
_TRAINING = Optimiser, Schedule, Pipeline, Algorithm, Compression, Groups, Checkpoints
_IDLE = {
    *_UNSPLIT,
    *(name for topic in _TRAINING for name in options_of(topic)),
    *("epochs", "iterations", "eval_every", "gradient_accumulation_count", "loss_scaling"),
    *("logs_per_epoch", "log_freq", "profile", "train_with_valid_preprocessing"),
    *("shard_optimizer", "min_shard_size", "syncs_per_epoch", "epochs_per_sync"),
} - {"loss", "label_smoothing"}
_OF_THAT_RUN = {"replicas": 1, "wandb": False, "log_all_instances": False}


def parse(
    argv: Sequence[str],
    launched: int | None = None,
    read: Callable[[Path, Values], Values] | None = None,
) -> Config:
    """The options of `tfdist.train`.

    Args:
        launched: The number of workers, if a launcher has started them.
        read: Returns a run's saved options, given its path and the command line's options. It is
            for workers that cannot see the run directory.
    """
    helptext.answer(argv, "train", list(TOPICS.values()))
    typed = parser.read(argv, OPTIONS)
    if typed.get("restore_path") is None:
        return resolve(typed, launched)
    run = user_path(typed["restore_path"])
    return resolve(typed, launched, read(run, typed) if read else saved.record(run))


def parse_evaluate(argv: Sequence[str], launched: int | None = None) -> tuple[Config, Evaluate]:
    helptext.answer(argv, "evaluate", [Evaluate, *TOPICS.values()])
    own = options_of(Evaluate)
    typed = parser.read(argv, OPTIONS | own)
    extra = filled(Evaluate, Resolved(own, typed))
    typed = {name: value for name, value in typed.items() if name not in own}
    run = run_of(typed["restore_path"]) if "restore_path" in typed else None
    fixed = {n: v for n, v in _OF_THAT_RUN.items() if run and n not in typed} | _UNSPLIT
    config = resolve(typed, launched, saved.record(run) if run else None, fixed)
    if refused := {"dry_run", "compile_only", "dataset_benchmark"} & typed.keys():
        raise UsageError(f"{spelt(min(refused))} is only for tfdist.train. Remove it.")
    notices = [f"{spelt(name)} has no effect on evaluation." for name in typed if name in _IDLE]
    return config.changed(*notices), extra


def parse_only(argv: Sequence[str], topic: type[T]) -> tuple[T, list[str]]:
    """The options of a command that has only those of `topic`, and the notices about them."""
    helptext.answer(argv, topic.__name__.lower(), [topic])
    typed = parser.read(argv, options_of(topic))
    values = Resolved(options_of(topic), typed)
    return filled(topic, values), values.notices(typed, typed)


def run_of(path: str) -> Path | None:
    """The run directory that is, or holds, a checkpoint's path."""
    here = user_path(path).absolute()
    candidates = [here] if here.is_dir() else here.parents[:2]
    return next((folder for folder in candidates if (folder / saved.FIRST).exists()), None)
