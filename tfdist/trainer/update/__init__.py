"""The trainer's optimizer: an update rule, where it keeps its numbers, and the wrappers."""

from tfdist.trainer.update.build import build

__all__ = ["build"]
