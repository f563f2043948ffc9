"""How every network begins and ends."""

from collections.abc import Sequence
from typing import Any

import keras


def image(shape: Sequence[int]) -> Any:
    return keras.Input(tuple(shape), name="image")


def logits(features: Any, classes: int, name: str = "fc1", use_bias: bool = True) -> Any:
    """The dense classifier. Its result is float32 at any precision."""
    if keras.config.dtype_policy().variable_dtype == "float32":
        return keras.layers.Dense(classes, use_bias=use_bias, dtype="float32", name=name)(features)
    narrow = keras.layers.Dense(classes, use_bias=use_bias, name=name)(features)
    return keras.layers.Activation("linear", dtype="float32", name=f"{name}_float32")(narrow)
