"""What a run says about itself, before and after training."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from tfdist.data import ImageSet
from tfdist.flags import Config
from tfdist.trainer.plan import Plan
from tfdist.trainer.rows import TrainingRow, ValidationRow


def trainable_parameters(model: Any) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def arguments(config: Config, plan: Plan, model: Any) -> dict[str, Any]:
    """The options, and what follows from them."""
    derived = {"trainable_parameters": trainable_parameters(model)}
    return {**config.values(), **dataclasses.asdict(plan), **derived}


def variables(model: Any) -> str:
    lines = [f"  {weight.path} {tuple(weight.shape)} {weight.dtype}" for weight in model.weights]
    return "\n".join(["Variables:", *lines, f"Trainable weights: {trainable_parameters(model):,}"])


def settings(config: Config, images: ImageSet, plan: Plan, model: Any, folder: Path | None) -> str:
    training, total = config.training, plan.total_iterations
    scale = str(config.optimiser.loss_scaling).removesuffix(".0")
    facts = {
        "Data": (
            f"{config.data.dataset}, {len(images.train):,} training and {len(images.validation):,} "
            f"held-out images of {'x'.join(map(str, images.image_shape))}"
        ),
        "Model": (
            f"{model.name}, {trainable_parameters(model):,} weights, "
            f"precision {config.model.precision}, loss scale {scale}"
        ),
        "Global batch": (
            f"{plan.total_batch_size} = {config.workers.replicas} (replicas) x "
            f"{training.batch_size} (batch size) x "
            f"{training.gradient_accumulation_count} (accumulation)"
        ),
        "Length": f"{total:,} updates, {plan.epoch(total):.2f} epochs",
        "Optimiser": (
            f"{config.optimiser.optimiser}, {config.schedule.lr_schedule} rate of "
            f"{plan.peak_learning_rate:.4g}, {plan.warmup_iterations:,} updates of warm-up"
        ),
        "Run directory": folder or "none",
    }
    return "\n".join([*config.notices, *(f"{name + ':':15}{fact}" for name, fact in facts.items())])


def outcome(
    training: TrainingRow | None, validation: ValidationRow | None, folder: Path | None
) -> str:
    lines = []
    if training:
        lines.append(f"Trained for {training.iteration:,} updates in {training.total_time:.1f} s.")
    if training and training.skipped_steps:
        lines.append(f"{training.skipped_steps:,} of them overflowed and were skipped.")
    if validation:
        score = f"{validation.val_acc:.2f} % of {validation.val_size:,} images"
        lines.append(f"Held-out top-1 accuracy: {score}.")
    if folder:
        lines.append(f"The model and the logs are in {folder}")
    return "\n".join(lines)
