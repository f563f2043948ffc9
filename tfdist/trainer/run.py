"""Trains a job from its start to its saved model."""

import contextlib
import shlex
import tempfile
from pathlib import Path
from typing import cast

import keras

import tfdist
from tfdist import files
from tfdist.checkpoint import file, folder
from tfdist.checkpoint.saving import Saving
from tfdist.errors import DivergenceError
from tfdist.trainer import callbacks, checkpoints
from tfdist.trainer.job import Job, Phase
from tfdist.trainer.progress import Notes as ProgressNotes
from tfdist.trainer.progress import Progress
from tfdist.trainer.reports import Reporters, stages, summary
from tfdist.trainer.reports.opening import Reporting
from tfdist.trainer.reports.rows import ValidationRow
from tfdist.trainer.start import Start


def train(job: Job, start: Start, command_line: str) -> None:
    config, earlier, is_planned = job.config, None, False
    source = start.reader.path if start.reader else None  # on the chief
    mine = start.resumed_at, source and str(source), start.is_whole
    resumed_at, path, is_whole = job.from_chief("the start of the run", mine)
    if path:
        notes = checkpoints.load(job, start.reader, is_whole).notes
        earlier = cast(ProgressNotes, notes.get("progress")) if is_whole else None
        is_planned = is_whole and notes.get("is_planned", False)
        start.reader = None  # or its file would stay open for the whole run
    with Reporters() as reporters, contextlib.ExitStack() as stack:
        reporting = Reporting(job, reporters, command_line, resumed_at)
        description = job.images.description
        reporters.log(summary.settings(config, description, job.plan, job.network, reporting.run))
        if job.strategy.is_chief:
            stages.report(job.layout, job.network, reporters, reporting.run)
        if path:
            reporters.log(f"{'Resuming' if is_whole else 'Starting'} from {path}.")
        place = reporting.home
        if is_planned and place and source and source.parent == folder.of_snapshots(place):
            files.copy_missing(source.parent, place)  # its own write may have failed
        if place is None and (config.checkpoints.weight_avg_N or config.checkpoints.weight_avg_exp):
            place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        progress = Progress(job, resumed_at or 0, reporters, earlier)
        with _saving(job, place, reporting.run) as saving:
            saves_first = not is_whole and job.plan.iterations_per_checkpoint > 0
            saver = checkpoints.PlannedCheckpoints(job, saving, progress, reporters, saves_first)
            saves = place is not None and not config.training.compile_only
            hooks = [progress, saver] if saves else [progress]
            profile = [callbacks.Profile(reporting.run, reporters)] if config.logs.profile else []
            for end, is_frozen in job.plan.phases(progress.iteration):
                if is_frozen != job.phase.is_frozen:
                    job.enter(Phase(is_frozen, job.applied_updates))
                    reporters.log(summary.phase(job.network, is_frozen, progress.iteration))
                _fit(job, progress.iteration, end, [*profile, *hooks])
                profile = []
        if config.training.compile_only:
            return
        _save_results(job, reporting)
        _average(job, reporting, reporters, place)
        reporters.log(
            summary.outcome(progress.last_training, progress.last_validation, reporting.run)
        )


def _saving(job: Job, place: Path | None, run: Path | None) -> Saving:
    options = job.config.checkpoints
    writes = job.strategy.is_chief or options.ckpt_all_instances
    command = shlex.join(["python", "-m", "tfdist.train", "--restore-path", str(run)])
    resume = f"To resume: {command}" if run else None
    return Saving(job.model, place if writes else None, options.keep_ckpts or None, resume)


def _fit(job: Job, first: int, end: int, hooks: list[keras.callbacks.Callback]) -> None:
    config, plan = job.config, job.plan
    if plan.iterations_per_sync:
        hooks.append(callbacks.Sync(job, first))
    if config.training.identical_replica_seeding:
        hooks.append(callbacks.SameNoise())
    try:
        tfdist.fit(
            job.model,
            job.training(first),
            initial_step=end if config.training.compile_only else first,
            steps=end,
            validation_data=job.validation if config.training.validation else None,
            eval_every=plan.iterations_per_validation,
            steps_per_call=plan.iterations_per_call,
            callbacks=hooks,
        )
    except DivergenceError:
        if not config.precision.fp_exceptions:
            raise
        raise DivergenceError(
            f"Update {job.applied_updates + 1} had inf or NaN in its gradient, and "
            "--fp-exceptions is on. Lower the learning rate or --loss-scaling."
        ) from None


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
    rows = reporting.directory.validations if reporting.directory else []
    scored = job.from_chief("the averages", [row.name for row in rows if row.iteration == total])
    for name, path in checkpoints.averages(job, place if job.strategy.is_chief else None):
        reporters.note(f"Saved ckpt/{name}.")
        if job.config.training.validation and name not in scored:
            checkpoints.load(job, file.verified(path) if path else None)
            logs, seconds = job.score()
            size = job.images.description.validation_size
            reporters.validation(
                ValidationRow.of(name, total, plan.epoch(total), logs, size, seconds)
            )
