"""What can be told from a model's layers."""

import re
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from tfdist.models.normalise import Normalise

_UNIT = re.compile(r"b0|b\d_\d+(_relu)?|reduce_mean|fc1|block0|block\d[a-z]+(_[bc])?|Top")


def units(model: keras.Model) -> list[str]:
    """The places where a pipeline stage may start, in network order.

    A unit of ResNet, ResNeXt or EfficientNet starts at the layer of its name, with `_` for `/`.
    In any other model each layer is a unit.
    """
    names = [layer.name for layer in model.layers if not isinstance(layer, layers.InputLayer)]
    # The name alone would not do: keras.applications has a `resnet50` too.
    if re.match("resnet|resnext|efficientnet", model.name) and names[0] in ("b0", "block0"):
        found = filter(_UNIT.fullmatch, names)
        return [name.replace("_", "/") if name.startswith("b") else name for name in found]
    return names


def takes_raw_pixels(model: keras.Model) -> bool:
    """Whether the model rescales or normalises its input before any layer with weights."""
    for step in _steps(model):
        if isinstance(step, layers.Rescaling | layers.Normalization | Normalise):
            return True
        if getattr(step, "weights", None):
            break
    return False


def gives_probabilities(model: keras.Model) -> bool:
    """Whether the model ends in a softmax, apart from casts and changes of shape."""
    for step in reversed(list(_steps(model))):
        activation = getattr(getattr(step, "activation", None), "__name__", "")
        kind = type(step).__name__  # a layer and its namesake in keras.ops share no public class
        is_cast = kind in ("Cast", "Identity") or (kind, activation) == ("Activation", "linear")
        if not is_cast and kind not in ("Flatten", "Reshape"):
            return kind == "Softmax" or activation.startswith("softmax")
    return False


def _steps(model: keras.Model) -> Iterator[Any]:
    """The layers and operations in order, those of nested models included."""
    for step in getattr(model, "operations", model.layers):
        if isinstance(step, keras.Model):
            yield from _steps(step)
        else:
            yield step
