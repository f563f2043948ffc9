"""The learning rate over the run."""

import dataclasses

from tfdist.flags.option import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Computed,
    Values,
    When,
    choice,
    comma_separated,
    number,
    only_with,
    option,
)


def _rate(values: Values) -> float | None:
    adam = values["optimiser"] in ("adam", "adamw")
    return 0.001 if adam and values.get("typed_base_learning_rate_exponent") is None else None


def _exponent(values: Values) -> float:
    if values["model"] == "resnet":
        return -6.0
    return -11.0 if values["optimiser"] == "momentum" else -8.0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Learning rate"""

    lr_schedule: str = option(
        choice("stepped", "cosine", "constant"), "stepped", "The shape of the curve."
    )
    abs_learning_rate: float | None = option(
        NON_NEGATIVE,
        Computed("0.001 for adam and adamw, else unset", _rate),
        "The peak rate. It wins over --base-learning-rate-exponent.",
        aliases=("learning_rate",),
    )
    base_learning_rate_exponent: float = option(
        number("a number from -100 to 100", lambda x: abs(x) <= 100),
        Computed("-6 for resnet; else -8, or -11 with momentum", _exponent),
        "The peak rate is 2 to this power, times the global batch.",
        when=When("without --abs-learning-rate", lambda v: v["abs_learning_rate"] is None),
    )
    warmup_epochs: float = option(
        NON_NEGATIVE, 5.0, "The rate rises from 0 over this many epochs. 0 means no warm-up."
    )
    learning_rate_decay: float = option(
        POSITIVE, 0.1, "The factor at each drop.", when=only_with("lr_schedule", "stepped")
    )
    learning_rate_schedule: tuple[float, ...] = option(
        comma_separated(FRACTION),
        (0.5, 0.75),
        "The drops, as fractions of the run.",
        when=only_with("lr_schedule", "stepped"),
    )
