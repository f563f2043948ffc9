"""How every network begins and ends."""

from collections.abc import Sequence
from typing import Any

import keras


def pixels(shape: Sequence[int], white: float) -> tuple[Any, Any]:
    """The model's input, and that input scaled to [0, 1]."""
    image = keras.Input(tuple(shape), name="image")
    return image, keras.layers.Rescaling(1 / white, name="rescale")(image)


def classifier(image: Any, features: Any, classes: int, name: str, **dense: Any) -> keras.Model:
    """The model that ends in a dense layer on `features`. Logits are float32 at any precision."""
    logits = keras.layers.Dense(classes, dtype="float32", name="fc1", **dense)(features)
    return keras.Model(image, logits, name=name)
