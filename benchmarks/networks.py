"""The reference networks from stock Keras layers, for the peers. They take pixels from 0 to 1.

`keras` is the module to build with, as one peer needs `tf_keras`.
"""

from typing import Any

SHAPE, CLASSES = (28, 28, 1), 10


def build(name: str, keras: Any) -> Any:
    image = keras.Input(SHAPE)
    body = {"mlp": _mlp, "lenet": _lenet, "resnet": _resnet, "transformer": _transformer}[name]
    return keras.Model(image, body(keras.layers, image))


def transformer(shape: Any, classes: int) -> Any:
    """For the trainer's `--model`."""
    import keras

    return build("transformer", keras)


def _mlp(layers: Any, x: Any) -> Any:
    x = layers.Flatten()(x)
    for width in (100, 30):
        x = layers.Dense(width, "relu", use_bias=False)(x)
    return layers.Dense(CLASSES, use_bias=False)(x)


def _lenet(layers: Any, x: Any) -> Any:
    for width in (16, 32):
        x = layers.MaxPool2D(2)(layers.Conv2D(width, 5, activation="relu")(x))
    x = layers.Flatten()(x)
    for width in (256, 128):
        x = layers.Dense(width, "relu")(x)
    return layers.Dense(CLASSES)(x)


def _resnet(layers: Any, x: Any) -> Any:
    def convolve(x: Any, width: int, stride: int = 1) -> Any:
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = layers.ReLU()(convolve(x, 16))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        y = convolve(layers.ReLU()(convolve(x, width, stride)), width)
        if stride > 1:  # every other pixel, and as many channels of zeros
            x = layers.MaxPool2D(1, stride)(x)
            x = layers.Concatenate()([x, 0 * x])
        x = layers.ReLU()(layers.Add()([x, y]))
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x))


def _transformer(layers: Any, x: Any) -> Any:
    """Each row of pixels is a token. Two pre-norm blocks of width 64, with four heads."""
    x = layers.Dense(64)(layers.Reshape(SHAPE[:2])(x))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(y, y)])
        y = layers.Dense(256, "relu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(64)(y)])
    return layers.Dense(CLASSES)(layers.Flatten()(layers.LayerNormalization()(x)))
