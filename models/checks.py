"""Checks of the builders' arguments."""

from collections.abc import Collection
from typing import Any

from tfdist.errors import UsageError

VARIANTS = ("cifar", "imagenet")


def require_choice(what: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise UsageError(f"{what} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def require_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UsageError(f"`{name}` must be from 0 to 1, not {value!r}.")
