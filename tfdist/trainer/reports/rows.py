"""What a run reports. The fields are the columns of its CSV files."""

import dataclasses
from collections.abc import Mapping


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

    @classmethod
    def of(
        cls,
        name: str,
        iteration: int,
        epoch: float,
        logs: Mapping[str, float],
        rows: int,
        seconds: float,
    ) -> "ValidationRow":
        return cls(
            name=name,
            iteration=iteration,
            epoch=epoch,
            val_acc=100 * logs["top1"],
            val_time=seconds,
            val_size=rows,
            img_per_sec=rows / seconds,
            latency=logs.get("latency", -1),
            val_top5=100 * logs["top5"],
            val_loss=logs["loss"],
        )

    def __str__(self) -> str:
        latency = f"latency: {self.latency:.2f} ms, " if self.latency >= 0 else ""
        return (
            f"validation {self.name}: iteration: {self.iteration}, epoch: {self.epoch:.2f}, "
            f"img/sec: {self.img_per_sec:.0f}, time: {self.val_time:.3f}, {latency}"
            f"loss: {self.val_loss:.3f}, top-1 accuracy: {self.val_acc:.3f} %"
        )


@dataclasses.dataclass(frozen=True)
class CostRow:
    """What the run has cost up to a validation. Bytes are summed over the workers."""

    iteration: int
    epoch: float
    seconds: float
    bytes_inside_groups: int
    bytes_between_groups: int
    gradient_evaluations: int


Row = TrainingRow | ValidationRow | CostRow

#: The file of each kind of row.
TABLES = {TrainingRow: "training.csv", ValidationRow: "validation.csv", CostRow: "costs.csv"}


def measures(row: TrainingRow | ValidationRow) -> dict[str, float]:
    """A row's numbers, under names such as `training/lr`. An average's go under its own name."""
    name = getattr(row, "name", "training")
    group = "validation" if name.startswith(("ckpt-", "update-")) else name
    cells = vars(row).items()
    return {f"{group}/{key}": x for key, x in cells if key not in ("name", "step", "iteration")}
