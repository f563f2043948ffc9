"""Replaces a method for a while, and leaves no trace afterwards."""

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def override(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Sets `owner.name` on an instance, class or module, out of sight of Keras's tracking."""
    base: Any = type if isinstance(owner, type) else object
    previous = vars(owner).get(name, _ABSENT)
    base.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        if previous is _ABSENT:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, previous)
