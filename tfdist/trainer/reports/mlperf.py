"""MLPerf's events, in `result_<seed>.txt`."""

import logging
import math
import re
import time
from pathlib import Path

import tensorflow as tf
from mlperf_logging.mllog import constants as key
from mlperf_logging.mllog.mllog import MLLogger

from tfdist.data import Description
from tfdist.flags import Config
from tfdist.trainer.plan import Plan
from tfdist.trainer.reports.reporter import Reporter
from tfdist.trainer.reports.rows import ValidationRow

_TARGET = 0.759


class MLPerf(Reporter):
    """Logs validations in one block after the training's, each with its real time stamp."""

    def __init__(self, folder: Path, config: Config, plan: Plan, images: Description) -> None:
        self._plan = plan
        self._handler = logging.FileHandler(folder / f"result_{config.training.seed}.txt")
        logger = logging.Logger("mlperf")
        logger.addHandler(self._handler)
        root = str(Path(__file__).parents[3])
        self._log = MLLogger(logger, key.RESNET, default_stack_offset=1, root_dir=re.escape(root))
        self._epoch = 0  # the open one, from 1
        self._is_running = False
        self._validations: list[tuple[ValidationRow, float]] = []
        self._log.event(key.CACHE_CLEAR, True)
        self._log.start(key.INIT_START)
        for name, value in (_settings(config, plan, images) | _optimiser(config, plan)).items():
            self._log.event(name, value)
        self._log.event(key.WEIGHTS_INITIALIZATION)

    def started(self, iteration: int) -> None:
        self._log.end(key.INIT_STOP)
        self._log.start(key.RUN_START)
        self._is_running = True
        if iteration < self._plan.total_iterations:
            self._epoch = self._first = self._epoch_of(iteration + 1)
            count = self._epoch_of(self._plan.total_iterations) - self._first + 1
            block = {key.FIRST_EPOCH_NUM: self._first, key.EPOCH_COUNT: count}
            self._log.start(key.BLOCK_START, metadata=block)
            self._log.start(key.EPOCH_START, metadata={key.EPOCH_NUM: self._epoch})

    def advanced(self, iteration: int) -> None:
        total = self._plan.total_iterations
        while self._epoch < self._epoch_of(min(iteration + 1, total)):
            self._log.end(key.EPOCH_STOP, metadata={key.EPOCH_NUM: self._epoch})
            self._epoch += 1
            self._log.start(key.EPOCH_START, metadata={key.EPOCH_NUM: self._epoch})
        if iteration == total:
            self._end_training()

    def validation(self, row: ValidationRow) -> None:
        self._validations.append((row, time.time()))

    def close(self, failed: bool) -> None:
        self._end_training()
        if self._validations:
            self._write_validations()
        if self._is_running:
            reached = any(row.val_acc > 100 * _TARGET for row, _ in self._validations)
            status = key.SUCCESS if reached else key.ABORTED
            self._log.end(key.RUN_STOP, metadata={key.STATUS: status})
        self._handler.close()

    def _epoch_of(self, update: int) -> int:
        """The epoch of the run's n-th update. The few after the last whole epoch belong to it."""
        plan = self._plan
        last = math.ceil(plan.epoch(plan.total_iterations) - 1e-9)
        return min(last, math.ceil(update / plan.iterations_per_epoch))

    def _end_training(self) -> None:
        if self._epoch:
            self._log.end(key.EPOCH_STOP, metadata={key.EPOCH_NUM: self._epoch})
            self._log.end(key.BLOCK_STOP, metadata={key.FIRST_EPOCH_NUM: self._first})
            self._epoch = 0

    def _write_validations(self) -> None:
        epochs = [round(row.epoch) for row, _ in self._validations]
        block = {key.FIRST_EPOCH_NUM: epochs[0], key.EPOCH_COUNT: epochs[-1] - epochs[0] + 1}
        self._log.start(key.BLOCK_START, metadata=block)
        for epoch, (row, end) in zip(epochs, self._validations, strict=True):
            about = {"metadata": {key.EPOCH_NUM: epoch}}
            self._log.start(key.EVAL_START, time_ms=int(1000 * (end - row.val_time)), **about)
            self._log.end(key.EVAL_STOP, time_ms=int(1000 * end), **about)
            self._log.event(key.EVAL_ACCURACY, row.val_acc / 100, time_ms=int(1000 * end), **about)
        self._log.end(key.BLOCK_STOP, metadata={key.FIRST_EPOCH_NUM: epochs[0]})


def _settings(config: Config, plan: Plan, images: Description) -> dict[str, object]:
    training, workers = config.training, config.size
    device = "GPU" if tf.config.list_logical_devices("GPU") else "CPU worker"
    return {
        key.SUBMISSION_BENCHMARK: key.RESNET,
        key.SUBMISSION_DIVISION: key.CLOSED,
        key.SUBMISSION_ORG: config.logs.mlperf_organisation,
        key.SUBMISSION_STATUS: key.ONPREM,
        key.SUBMISSION_PLATFORM: config.logs.mlperf_platform or f"{workers} x {device}",
        **({} if training.seed is None else {key.SEED: training.seed}),
        key.GLOBAL_BATCH_SIZE: plan.total_batch_size,
        key.GRADIENT_ACCUMULATION_STEPS: training.gradient_accumulation_count,
        key.OPT_WEIGHT_DECAY: config.optimiser.weight_decay,
        key.OPT_LR_WARMUP_EPOCHS: config.schedule.warmup_epochs,
        key.MODEL_BN_SPAN: config.model.BN_span * training.batch_size,
        key.TRAIN_SAMPLES: images.train_size,
        key.EVAL_SAMPLES: images.validation_size,
    }


def _optimiser(config: Config, plan: Plan) -> dict[str, object]:
    options, schedule = config.optimiser, config.schedule
    name = {"momentum": key.SGD}.get(options.optimiser, options.optimiser.lower())
    if options.optimiser not in ("momentum", "LARS"):
        return {key.OPT_NAME: name, key.OPT_BASE_LR: plan.peak_learning_rate}
    is_lars, end = name == key.LARS, schedule.abs_end_learning_rate
    own = {
        "momentum": options.momentum,
        "weight_decay": options.lars_weight_decay if is_lars else options.weight_decay,
        "base_learning_rate": plan.peak_learning_rate,
    }
    if schedule.lr_schedule == "polynomial_decay_lr":
        ratio = schedule.poly_lr_end_ratio
        own["end_learning_rate"] = ratio * plan.peak_learning_rate if end is None else end
        own["learning_rate_decay_poly_power"] = schedule.poly_lr_decay_power
    if is_lars:
        own["learning_rate_warmup_epochs"] = schedule.warmup_epochs
    return {
        f"{name}_opt_learning_rate_decay_steps": plan.total_iterations - plan.warmup_iterations,
        key.OPT_NAME: name,
        **({key.LARS_EPSILON: options.lars_epsilon} if is_lars else {}),
        **{f"{name}_opt_{setting}": value for setting, value in own.items()},
    }
