"""Three small networks from the literature on distributed training."""

from collections.abc import Sequence

import keras
from keras import layers

from tfdist.models import ends
from tfdist.models.norms import BATCH_NORM, Norm


def mlp(shape: Sequence[int], classes: int) -> keras.Model:
    """Hidden layers of 100 and 30, without biases: 81,700 weights on MNIST."""
    image = ends.image(shape)
    x = layers.Flatten(name="flatten")(image)
    for index, width in enumerate((100, 30), start=1):
        x = layers.Dense(width, "relu", use_bias=False, name=f"dense{index}")(x)
    return keras.Model(image, ends.logits(x, classes, use_bias=False), name="mlp")


def bn_mlp(shape: Sequence[int], classes: int, *, norm: Norm = BATCH_NORM) -> keras.Model:
    """Hidden layers of 512 and 256 with a norm, then dropout: 536,586 weights on MNIST."""
    image = ends.image(shape)
    x = layers.Flatten(name="flatten")(image)
    for index, width in enumerate((512, 256), start=1):
        x = layers.Dense(width, use_bias=False, name=f"dense{index}")(x)
        x = layers.ReLU(name=f"relu{index}")(norm.layer(f"norm{index}")(x))
    x = layers.Dropout(0.5, name="dropout")(x)
    return keras.Model(image, ends.logits(x, classes), name="bn_mlp")


def lenet(shape: Sequence[int], classes: int) -> keras.Model:
    """Two 5x5 convolutions and three dense layers: 178,762 weights on MNIST.

    Images under 16 pixels a side are padded, or nothing would be left of them.
    """
    x = image = ends.image(shape)
    padding = "valid" if min(shape[:2]) >= 16 else "same"
    for index, width in enumerate((16, 32), start=1):
        x = layers.Conv2D(width, 5, padding=padding, activation="relu", name=f"conv{index}")(x)
        x = layers.MaxPool2D(2, padding=padding, name=f"pool{index}")(x)
    x = layers.Flatten(name="flatten")(x)
    for index, width in enumerate((256, 128), start=1):
        x = layers.Dense(width, "relu", name=f"dense{index}")(x)
    return keras.Model(image, ends.logits(x, classes), name="lenet")
