"""Trains a job from its start to its saved model."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import tfdist
from tfdist import files
from tfdist.errors import DivergenceError
from tfdist.trainer import callbacks, checkpoints
from tfdist.trainer.job import Job
from tfdist.trainer.progress import Progress
from tfdist.trainer.reporting import Reporting
from tfdist.trainer.reports import Reporters, stages, summary
from tfdist.trainer.reports.rows import ValidationRow
from tfdist.trainer.start import Start


def train(job: Job, start: Start, command_line: str) -> None:
    config, resumed_at = job.config, None
    if start.path:
        resumes = config.sources.restore_path is not None
        iteration = checkpoints.load(job, start.checkpoint, start.path, whole=resumes)
        resumed_at = iteration if resumes else None
    with Reporters() as reporters, contextlib.ExitStack() as stack:
        reporting = Reporting(job, reporters, command_line, resumed_at)
        description = job.images.description
        reporters.log(summary.settings(config, description, job.plan, job.network, reporting.run))
        if job.strategy.is_chief:
            stages.report(job.layout, job.network, reporters, reporting.run)
        if start.path:
            reporters.log(f"{'Starting' if resumed_at is None else 'Resuming'} from {start.path}.")
        place = reporting.home
        if place is None and (config.checkpoints.weight_avg_N or config.checkpoints.weight_avg_exp):
            place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        progress = _fit(job, resumed_at, reporting, reporters, place)
        if config.training.compile_only:
            return
        _save_results(job, reporting)
        _average(job, reporting, reporters, place)
        reporters.log(
            summary.outcome(progress.last_training, progress.last_validation, reporting.run)
        )


def _fit(
    job: Job, resumed_at: int | None, reporting: Reporting, reporters: Reporters, place: Path | None
) -> Progress:
    config, plan, first = job.config, job.plan, resumed_at or 0
    progress = Progress(job, first, reporters, reporting.earlier)
    hooks: list[Any] = [progress]
    if plan.iterations_per_sync:
        hooks.append(callbacks.Sync(job, first))
    if config.training.identical_replica_seeding:
        hooks.append(callbacks.SameNoise())
    if place and plan.iterations_per_checkpoint and not config.training.compile_only:
        writes = job.strategy.is_chief or config.checkpoints.ckpt_all_instances
        saver = checkpoints.Saver(
            job, first, place if writes else None, reporters, resumed_at is None
        )
        hooks.insert(0, saver)
    try:
        tfdist.fit(
            job.model,
            job.training(first),
            initial_step=plan.total_iterations if config.training.compile_only else first,
            steps=plan.total_iterations,
            validation_data=job.validation if config.training.validation else None,
            eval_every=plan.iterations_per_validation,
            steps_per_call=plan.iterations_per_call,
            callbacks=hooks,
        )
    except DivergenceError:
        if not config.precision.fp_exceptions:
            raise
        raise DivergenceError(
            f"Update {int(job.model.optimizer.iterations) + 1} had inf or NaN in its gradient, and "
            "--fp-exceptions is on. Lower the learning rate or --loss-scaling."
        ) from None
    return progress


def _save_results(job: Job, reporting: Reporting) -> None:
    directory = reporting.directory if job.strategy.is_chief else None
    if reporting.run:
        job.export(directory.path / "model.keras" if directory else None)
    if directory:
        from tfdist.trainer.reports import plot  # matplotlib takes a second to load

        directory.write_json("class_names.json", job.images.description.class_names)
        with files.writing(directory.path):
            plot.history(directory.path)


def _average(job: Job, reporting: Reporting, reporters: Reporters, place: Path | None) -> None:
    """Leaves the model with the weights of the last average."""
    plan, total = job.plan, job.plan.total_iterations
    rows = reporting.earlier(ValidationRow)
    scored = job.from_chief("the averages", [row.name for row in rows if row.iteration == total])
    for name, checkpoint in checkpoints.averages(job, place if job.strategy.is_chief else None):
        reporters.note(f"Saved ckpt/{name}.")
        if job.config.training.validation and name not in scored:
            checkpoints.load(job, checkpoint, name)
            logs, seconds = job.score()
            size = job.images.description.validation_size
            reporters.validation(
                ValidationRow.of(name, total, plan.epoch(total), logs, size, seconds)
            )
