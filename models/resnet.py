"""ResNet v1.5 for small images."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from tfdist.errors import UsageError
from tfdist.models import ends
from tfdist.models.norms import BatchNorm

#: Depth -> blocks in each of the three stages. 56 fits both kinds, and is the usual basic one.
BASIC = {depth: (depth - 2) // 6 for depth in (8, 14, 20, 32, 44, 56, 110)}
BOTTLENECK = {depth: (depth - 2) // 9 for depth in (11, 29, 38, 47, 65)}


def resnet(
    shape: Sequence[int],
    classes: int,
    size: int = 20,
    *,
    white: float = 255,
    bn_decay: float = 0.97,
) -> keras.Model:
    """A ResNet of depth `size`, with stages of 16, 32 and 64 channels.

    Layers are named after their unit: `b0` is the stem, `b2_0` the first block of stage 2, and
    `b2_0_relu` the activation after its sum.
    """
    if size not in BASIC | BOTTLENECK:
        raise UsageError(f"ResNet has the sizes {sorted(BASIC | BOTTLENECK)}, and no {size}.")

    def convolve(
        x: Any, width: int, kernel: int, stride: int, name: str, gamma: str = "ones"
    ) -> Any:
        initializer = keras.initializers.VarianceScaling(1.0, "fan_in", "truncated_normal")
        x = layers.Conv2D(
            width, kernel, stride, "same", use_bias=False, kernel_initializer=initializer, name=name
        )(x)
        norm = BatchNorm(
            momentum=bn_decay, epsilon=1e-5, gamma_initializer=gamma, name=f"{name}_norm"
        )
        return norm(x)

    def basic(x: Any, width: int, stride: int, first: bool, name: str) -> list[Any]:
        y = layers.ReLU(name=f"{name}_1_relu")(convolve(x, width, 3, stride, f"{name}_1"))
        y = convolve(y, width, 3, 1, f"{name}_2")
        return [y, Widen(width, stride, name=f"{name}_shortcut")(x) if stride > 1 else x]

    def bottleneck(x: Any, width: int, stride: int, first: bool, name: str) -> list[Any]:
        y = layers.ReLU(name=f"{name}_1_relu")(convolve(x, width, 1, 1, f"{name}_1"))
        y = layers.ReLU(name=f"{name}_2_relu")(convolve(y, width, 3, stride, f"{name}_2"))
        y = convolve(y, 4 * width, 1, 1, f"{name}_3", "ones" if first else "zeros")
        return [y, convolve(x, 4 * width, 1, stride, f"{name}_shortcut") if first else x]

    block = basic if size in BASIC else bottleneck
    image, x = ends.pixels(shape, white)
    x = layers.ReLU(name="b0_relu")(convolve(x, 16, 3, 1, "b0"))
    for stage, width in enumerate((16, 32, 64), start=1):
        for index in range((BASIC | BOTTLENECK)[size]):
            name, stride = f"b{stage}_{index}", 2 if stage > 1 and index == 0 else 1
            x = layers.Add(name=f"{name}_sum")(block(x, width, stride, index == 0, name))
            x = layers.ReLU(name=f"{name}_relu")(x)
    x = layers.GlobalAveragePooling2D(name="reduce_mean")(x)
    return ends.classifier(image, x, classes, f"resnet{size}")


@keras.saving.register_keras_serializable("tfdist")
class Widen(keras.Layer):
    """The shortcut without weights: keeps every `stride`-th pixel, and appends zero channels."""

    def __init__(self, width: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.stride = stride

    def call(self, inputs: Any) -> Any:
        kept = keras.ops.max_pool(inputs, 1, self.stride)  # several times as fast as slicing
        return keras.ops.pad(kept, [[0, 0], [0, 0], [0, 0], [0, self.width - inputs.shape[-1]]])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width, "stride": self.stride}
