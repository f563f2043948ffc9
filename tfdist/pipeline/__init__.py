"""Cuts a model into pieces, and runs them as a pipeline.

`partition` loads on first use, so that `schedules` does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfdist.pipeline import schedules

if TYPE_CHECKING:
    from tfdist.pipeline.pieces import partition

__all__ = ["partition", "schedules"]


def __getattr__(name: str) -> Any:
    if name == "partition":
        return getattr(importlib.import_module("tfdist.pipeline.pieces"), name)
    raise AttributeError(f"module 'tfdist.pipeline' has no attribute {name!r}")
