"""The loss, the update rule and the loss scale."""

import dataclasses

from tfdist.flags.option import (
    FRACTION,
    NON_NEGATIVE,
    Computed,
    Kind,
    Values,
    choice,
    number,
    only_with,
    option,
)

_FIXED_SCALE = number("", lambda scale: 1 <= scale <= 2.0**126)
_SCALE = Kind(
    "a number of at least 1, or dynamic",
    lambda text: "dynamic" if text.lower() == "dynamic" else _FIXED_SCALE.parse(text),
)


def _weight_decay(values: Values) -> float:
    if values["optimiser"] == "adamw":
        return 0.01
    return 1e-6 if values["model"] == "resnet" else 0.0


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """Loss and optimiser"""

    loss: str = option(
        choice("cross_entropy", "mse"), "cross_entropy", "The loss, against one-hot targets."
    )
    optimiser: str = option(
        choice("SGD", "momentum", "adam", "adamw"),
        "SGD",
        "The update rule. momentum keeps the learning rate outside its velocity.",
        aliases=("optimizer",),
    )
    momentum: float = option(
        FRACTION,
        0.9,
        "How much of the velocity is kept at each update.",
        when=only_with("optimiser", "momentum", strict=False),
    )
    weight_decay: float = option(
        NON_NEGATIVE,
        Computed("0.01 for adamw; else 1e-6 for resnet and 0 for other models", _weight_decay),
        "This times the weight is added to the gradient. adamw instead shrinks the weight by "
        "this times the learning rate.",
    )
    loss_scaling: float | str = option(
        _SCALE, 128.0, "The factor on the loss. Updates that overflow are skipped either way."
    )
