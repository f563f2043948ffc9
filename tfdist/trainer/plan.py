"""The arithmetic of a run: its batch, length, peak rate and reporting periods."""

import dataclasses
import math
from fractions import Fraction

from tfdist.errors import UsageError
from tfdist.flags import Config


@dataclasses.dataclass(frozen=True)
class Plan:
    """What follows from the options and the size of the training set. Lengths are in updates."""

    train_size: int
    total_batch_size: int
    iterations_per_epoch: int
    total_iterations: int
    warmup_iterations: int
    peak_learning_rate: float
    iterations_per_log: int
    iterations_per_call: int
    iterations_per_validation: int

    @classmethod
    def of(cls, config: Config, train_size: int) -> "Plan":
        training, schedule, logs = config.training, config.schedule, config.logs
        batch = training.batch_size * training.gradient_accumulation_count * config.workers.replicas
        if training.batch_size > train_size:
            raise UsageError(
                f"--batch-size {training.batch_size} is more than the {train_size:,} training "
                "examples. Lower it."
            )
        per_epoch = max(1, train_size // batch)
        total = training.iterations or math.floor(train_size * exact(training.epochs or 0) / batch)
        if total == 0:
            raise UsageError(
                f"--epochs {training.epochs:g} of {train_size:,} examples is less than one global "
                f"batch of {batch:,}. Raise it, lower the batch, or give --iterations."
            )
        epochs = exact(training.epochs) if training.epochs else Fraction(total * batch, train_size)
        rate = schedule.abs_learning_rate
        per_log = logs.log_freq if training.iterations else max(1, per_epoch // logs.logs_per_epoch)
        calls_per_log = max(1, round(per_log / training.batches_per_step))
        return cls(
            train_size=train_size,
            total_batch_size=batch,
            iterations_per_epoch=per_epoch,
            total_iterations=total,
            warmup_iterations=math.floor(total * exact(schedule.warmup_epochs) / epochs),
            peak_learning_rate=2**schedule.base_learning_rate_exponent * batch
            if rate is None
            else rate,
            iterations_per_log=per_log,
            iterations_per_call=per_log // calls_per_log,
            iterations_per_validation=(training.eval_every or per_epoch)
            if training.validation
            else total,
        )

    def epoch(self, iteration: int) -> float:
        return iteration * self.total_batch_size / self.train_size


def exact(number: float) -> Fraction:
    """The number as it was typed, so that 0.3 of 10 updates is 3 and not just below."""
    return Fraction(str(number))
