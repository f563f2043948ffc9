"""What the layers below the step may know about the part of a batch that is being computed."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import tensorflow as tf


class Cargo(Protocol):
    """Numbers that travel with the gradients: summed over the window, then over the workers."""

    def load(self) -> tf.Tensor:
        """This part's contribution, as a float32 vector."""

    def unload(self, total: tf.Tensor) -> None:
        """Takes the sum, when and only when the update is applied."""


@dataclasses.dataclass
class Part:
    """One worker's rows of one micro-batch.

    The model computes its loss as if these rows were all there is. Over the parts of an update,
    the whole batch's loss is `sum(factor * loss) / sum(weight)`, and likewise its gradient. For a
    loss that is a mean, both numbers are what it divides by: rows, or valid tokens.

    Attributes:
        factor: Multiplies this part's loss. It is 0 for an empty part, whose loss may be NaN.
        weight: This part's share of the denominator.
        is_empty: Whether it has no rows, in which case the model computes a stand-in row.
        cargo: What travels with the gradients.
        scaled: Whether the loss has gone through a loss scale.
    """

    factor: Any
    weight: Any
    is_empty: Any = False
    cargo: Cargo | None = None
    scaled: bool = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: contextvars.ContextVar[Part | None] = contextvars.ContextVar("part", default=None)


def current() -> Part | None:
    """The part whose step is being traced. There is none in a user's own loop."""
    return _active.get()
