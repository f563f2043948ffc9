"""Where a run's reports go: the screen, its directory, TensorBoard, MLPerf's log and W&B."""

from tfdist.trainer.reports.reporter import Reporter, Reporters

__all__ = ["Reporter", "Reporters"]
