"""The one step that `model.fit`, `tfdist.fit` and the trainer share."""

from tfdist.step.step import Step

__all__ = ["Step"]
