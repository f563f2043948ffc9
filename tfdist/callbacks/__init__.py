"""Keras callbacks for `model.fit` under a tfdist strategy, and for `tfdist.fit`."""

from tfdist.callbacks.checkpoint import Checkpoint
from tfdist.callbacks.profile import Profile

__all__ = ["Checkpoint", "Profile"]
