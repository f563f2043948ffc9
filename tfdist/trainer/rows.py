"""What a run reports. The fields are the columns of its two CSV files."""

import dataclasses
from typing import Protocol


@dataclasses.dataclass(frozen=True)
class TrainingRow:
    step: int
    iteration: int
    epoch: float
    lr: float
    loss_batch: float
    loss_avg: float
    train_acc_batch: float
    train_acc_avg: float
    it_time: float
    img_per_sec: float
    total_time: float
    loss_scale: float
    skipped_steps: int
    bytes_sent: int

    def __str__(self) -> str:
        return (
            f"step: {self.step}, iteration: {self.iteration}, epoch: {self.epoch:.2f}, "
            f"lr: {self.lr:.4g}, loss: {self.loss_avg:.3f}, "
            f"top-1 accuracy: {self.train_acc_avg:.3f} %, img/sec: {self.img_per_sec:.0f}, "
            f"time: {self.it_time:.6f}, total_time: {self.total_time:.1f}"
        )


@dataclasses.dataclass(frozen=True)
class ValidationRow:
    name: str
    iteration: int
    epoch: float
    val_acc: float
    val_time: float
    val_size: int
    img_per_sec: float
    latency: float
    val_top5: float
    val_loss: float

    def __str__(self) -> str:
        return (
            f"validation {self.name}: iteration: {self.iteration}, epoch: {self.epoch:.2f}, "
            f"img/sec: {self.img_per_sec:.0f}, time: {self.val_time:.3f}, "
            f"loss: {self.val_loss:.3f}, top-1 accuracy: {self.val_acc:.3f} %"
        )


class Reporter(Protocol):
    """A place where reports go."""

    def log(self, text: str) -> None: ...

    def training(self, row: TrainingRow) -> None: ...

    def validation(self, row: ValidationRow) -> None: ...
