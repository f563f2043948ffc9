"""The network that the options ask for."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import keras

from tfdist import internals, models
from tfdist.data import Description
from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.flags.model import BUILT_IN, is_own, is_preset
from tfdist.models import structure
from tfdist.trainer.update.base import matches

_POLICIES = {
    "32.32": "float32",
    "16.32": "mixed_float16",
    "bf16.32": "mixed_bfloat16",
    "16.16": "float16",
}


def build(config: Config, images: Description) -> keras.Model:
    """Builds the network, and freezes the variables that `--variable-filter` leaves out."""
    keras.config.set_dtype_policy(_POLICIES[str(config.precision.precision)])
    shape, name = input_shape(config, images), config.model.model
    if name in BUILT_IN:
        network = getattr(models, name)(shape, images.classes, **_arguments(config, images))
    elif is_own(name):
        network = models.load_user_model(name, shape, images.classes, white=images.white)
    else:
        builder: Callable[..., keras.Model] = (
            models.preset if is_preset(name) else models.application
        )
        given = {"side": config.data.image_size, "weights": _weights(config), "white": images.white}
        network = builder(name, shape, images.classes, **given)
    if words := config.optimiser.variable_filter:
        _train_only(network, words)
    if config.model.freeze_epochs:
        models.freeze_base(network)()  # it refuses a network that cannot be frozen
    return network


def input_shape(config: Config, images: Description) -> tuple[int, int, int]:
    height, width, channels = images.shape
    return height, width, 4 if config.preprocessing.fused_preprocessing else channels


def with_input_settled(config: Config, images: Description, network: keras.Model) -> Config:
    """The options with `--raw-pixels` on, if it is unset and the user's network calls for it."""
    is_open = config.preprocessing.raw_pixels is None and is_own(config.model.model)
    if not is_open or models.takes_raw_pixels(network):
        return config
    if not structure.applies_preprocess_input(network, images.shape):
        return config
    notice = "The model applies preprocess_input, so it gets raw pixels; see --raw-pixels."
    return config.changed(notice, raw_pixels=True)


def synchronize_batch_norm(network: keras.Model) -> None:
    norms = [n for n in internals.layers(network) if isinstance(n, keras.layers.BatchNormalization)]
    if not norms:
        raise UsageError(f"{network.name} has no BatchNormalization. Remove --sync-batch-norm.")
    for norm in norms:
        norm.synchronized = True


def count(weights: Iterable[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _weights(config: Config) -> bool | Path:
    """`--weights` as the builders take it. A dry run downloads nothing."""
    weights = str(config.model.weights)
    if weights in ("pretrained", "none"):
        return weights == "pretrained" and not config.sources.dry_run
    return Path(weights)


def _arguments(config: Config, images: Description) -> dict[str, object]:
    options = config.model
    variant = "imagenet" if images.kind == "imagenet" else "cifar"
    norm = models.Norm(
        "group" if options.group_norm else "batch",
        groups=options.groups,
        decay=options.BN_decay,
        span=options.BN_span,
        stable=options.stable_norm,
    )
    match options.model:
        case "resnet" | "resnext":
            common = {"size": int(str(options.model_size)), "variant": variant, "norm": norm}
            own = ("group_dim", "convolution_groups", "widenet") * (options.model == "resnext")
            return common | {name: getattr(options, name) for name in own}
        case "efficientnet":
            given = dataclasses.asdict(config.efficientnet)
            given |= {name: not given.pop(f"no_{name}") for name in ("se", "proxy_recompute")}
            return given | {
                "size": options.model_size,
                "norm": norm,
                "group_dim": options.group_dim,
            }
        case "squeezenet":
            return {"variant": variant, "use_bypass": options.use_bypass}
    return {"norm": norm} if options.model == "bn_mlp" else {}


def _train_only(network: keras.Model, words: tuple[str, ...]) -> None:
    variables = network.trainable_variables
    for word in words:
        if not any(matches(variable, [word]) for variable in variables):
            raise UsageError(
                f"No trainable variable has {word!r} of --variable-filter in its name. The names "
                f"run from {variables[0].path} to {variables[-1].path}; --dry-run lists them in "
                "log.txt."
            )
    for variable in variables:
        variable.trainable = matches(variable, words)
