"""Turns the logs of `tfdist.fit` into the run's rows."""

import collections
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfdist.flags import Config
from tfdist.trainer.plan import Plan
from tfdist.trainer.rows import Reporter, TrainingRow, ValidationRow


class _Call(NamedTuple):
    """One call of the graph, with its means over the updates that were applied."""

    updates: int
    applied: int
    loss: float
    accuracy: float


class Progress(keras.callbacks.Callback):
    """Runs on every worker. Those other than the chief have no reporters.

    Attributes:
        last_training: The latest row of its kind, if any.
        last_validation: Likewise.
    """

    def __init__(
        self, strategy: Any, config: Config, plan: Plan, rate: Any, reporters: Sequence[Reporter]
    ) -> None:
        super().__init__()
        self._strategy, self._plan, self._reporters = strategy, plan, reporters
        self._rate = tf.function(rate, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        self._micro_batches = config.training.gradient_accumulation_count
        self._recent: collections.deque[_Call] = collections.deque()  # about an epoch of them
        self._calls = self._iteration = self._applied = self._first_of_epoch = 0
        self._created = self._start = time.perf_counter()
        self._training_seconds = 0.0  # at the latest row
        self.last_training: TrainingRow | None = None
        self.last_validation: ValidationRow | None = None

    def say(self, text: str) -> None:
        for reporter in self._reporters:
            reporter.log(text)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_of_epoch = self._iteration
        if epoch == 0:
            self._start = time.perf_counter()
            self.say(f"Compiled in {self._start - self._created:.1f} s.")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # so that each call's logs are its own
        if not self._reporters:
            return
        plan, before, applied = self._plan, self._iteration, int(self.model.optimizer.iterations)
        self._iteration = self._first_of_epoch + batch + 1
        self._calls += 1
        self._recent.append(
            _Call(
                self._iteration - before, applied - self._applied, logs["loss"], 100 * logs["top1"]
            )
        )
        self._applied = applied
        while (
            sum(call.updates for call in self._recent) > plan.iterations_per_epoch
            and len(self._recent) > 1
        ):
            self._recent.popleft()
        is_due = before // plan.iterations_per_log < self._iteration // plan.iterations_per_log
        is_near_end = plan.total_iterations - self._iteration <= plan.iterations_per_call
        if self._calls == 1 or is_due or is_near_end:
            self.last_training = self._training_row()
            for reporter in self._reporters:
                reporter.training(self.last_training)

    def _training_row(self) -> TrainingRow:
        optimizer, total_time = self.model.optimizer, time.perf_counter() - self._start
        seconds = total_time - sum(self.model.history.validation_seconds)
        updates = self._iteration - (self.last_training.iteration if self.last_training else 0)
        it_time, self._training_seconds = (seconds - self._training_seconds) / updates, seconds
        loss_batch, accuracy_batch = _means([self._recent[-1]])
        loss_avg, accuracy_avg = _means(self._recent)
        return TrainingRow(
            step=self._calls * self._micro_batches,
            iteration=self._iteration,
            epoch=self._plan.epoch(self._iteration),
            lr=float(self._rate(max(0, self._applied - 1))),
            loss_batch=loss_batch,
            loss_avg=loss_avg,
            train_acc_batch=accuracy_batch,
            train_acc_avg=accuracy_avg,
            it_time=it_time,
            img_per_sec=self._plan.total_batch_size / it_time,
            total_time=total_time,
            loss_scale=float(optimizer.scale),
            skipped_steps=self._iteration - self._applied,
            bytes_sent=self._strategy.bytes_sent,
        )

    def on_test_end(self, logs: Any = None) -> None:
        history = self.model.history
        rows, seconds = history.validation_rows[-1], history.validation_seconds[-1]
        self.last_validation = ValidationRow(
            name=f"update-{self._iteration}",
            iteration=self._iteration,
            epoch=self._plan.epoch(self._iteration),
            val_acc=100 * logs["top1"],
            val_time=seconds,
            val_size=rows,
            img_per_sec=rows / seconds,
            latency=-1,
            val_top5=100 * logs["top5"],
            val_loss=logs["loss"],
        )
        for reporter in self._reporters:
            reporter.validation(self.last_validation)


def _means(calls: Iterable[_Call]) -> tuple[float, float]:
    """Loss and accuracy over the applied updates. They are NaN if every one was skipped."""
    applied = sum(call.applied for call in calls) or math.nan
    return (
        sum(call.loss * call.applied for call in calls) / applied,
        sum(call.accuracy * call.applied for call in calls) / applied,
    )
