"""Distributed training for TensorFlow and Keras 3: any layout, same answer.

The names below load on first use, so that importing the package (as the launcher and `--help`
do) does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfdist import (
        callbacks,
        checkpoint,
        collectives,
        compression,
        errors,
        models,
        optimizers,
        pipeline,
    )
    from tfdist.loop import fit
    from tfdist.planner import plan
    from tfdist.runner import run
    from tfdist.strategies import (
        DataParallelStrategy,
        FullyShardedStrategy,
        HierarchicalStrategy,
        MeshStrategy,
        PipelineStrategy,
    )
    from tfdist.verification import verify

__version__ = "0.1.0"
__all__ = [
    "DataParallelStrategy",
    "FullyShardedStrategy",
    "HierarchicalStrategy",
    "MeshStrategy",
    "PipelineStrategy",
    "callbacks",
    "checkpoint",
    "collectives",
    "compression",
    "errors",
    "fit",
    "models",
    "optimizers",
    "pipeline",
    "plan",
    "run",
    "verify",
]

_HOMES = {
    "DataParallelStrategy": "tfdist.strategies",
    "FullyShardedStrategy": "tfdist.strategies",
    "HierarchicalStrategy": "tfdist.strategies",
    "MeshStrategy": "tfdist.strategies",
    "PipelineStrategy": "tfdist.strategies",
    "fit": "tfdist.loop",
    "plan": "tfdist.planner",
    "run": "tfdist.runner",
    "verify": "tfdist.verification",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"tfdist.{name}")
    raise AttributeError(f"module 'tfdist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
