"""The names of new run directories."""

import contextlib
import re
import secrets
import string
from pathlib import Path

import tfdist
from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags import Config


def new_folder(config: Config) -> Path:
    parent, name = user_path(config.logs.log_dir), run_name(config)
    parent.mkdir(parents=True, exist_ok=True)
    for _ in range(1000):
        tail = "".join(secrets.choice(string.ascii_uppercase + string.digits) for _ in range(3))
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{name}_{tail}").mkdir()
            return folder
    raise UsageError(f"{parent} has no free name left for {name}. Change --log-dir.")


def run_name(config: Config) -> str:
    model, training, precision = config.model, config.training, config.precision
    count, replicas = training.gradient_accumulation_count, config.workers.replicas
    batch, wide = f"bs{training.batch_size}", f"x{replicas}r" * (replicas > 1)
    deep = f"x{count}p" if config.pipeline.pipeline else f"x{count}a" * (count > 1)
    norm = f"GN{model.groups}" if model.group_norm else "BN"
    numbers = [str(precision.precision), "noSR" * precision.no_stochastic_rounding]
    if model.model == "efficientnet":
        parts = [f"EfficientNet-{str(model.model_size).upper()}", batch + deep + wide, norm]
    elif family := {"resnet": "RN", "resnext": "RNX"}.get(model.model):
        parts = [f"{family}{model.model_size}", batch + wide + deep, norm, *numbers]
    else:
        own = re.split(r"[/:]", model.model.removesuffix(".keras"))[-1][:40]
        parts = [own, batch + wide + deep, *numbers]
    return "_".join(filter(None, [*parts, config.logs.name_suffix, f"v{tfdist.__version__}"]))
