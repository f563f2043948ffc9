"""The reports that need a package of their own."""

import importlib.util

from tfdist.errors import UsageError

_PACKAGES = {"mlperf": ("mlperf_logging", "mlperf-logging"), "wandb": ("wandb", "wandb")}


def require(extra: str, purpose: str) -> None:
    module, package = _PACKAGES[extra]
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{purpose} needs the package {package}, of tfdist's extra `{extra}`. Run "
            f"`pip install {package}`."
        )
