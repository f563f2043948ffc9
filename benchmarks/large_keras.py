"""The large networks from stock Keras layers, on any backend."""

import math

import keras
import numpy as np
from keras import layers

from benchmarks.large_models import IMAGES, LEARNING_RATE, LLAMAS, SIZES, WEIGHT_DECAY, Size


class Positions(keras.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.table


def transformer(size: Size) -> keras.Model:
    ids = keras.Input((size.tokens,), dtype="int32")
    dtype = keras.config.dtype_policy().compute_dtype  # as in PyTorch. The default is float32
    embedding = layers.ReversibleEmbedding(size.vocabulary, size.width, reverse_dtype=dtype)
    x = Positions()(embedding(ids))
    for _ in range(size.blocks):
        attention = layers.MultiHeadAttention(size.heads, size.width // size.heads)
        x += attention(h := layers.LayerNormalization()(x), h, use_causal_mask=True)
        h = layers.Dense(4 * size.width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(size.width)(h)
    return keras.Model(ids, embedding(layers.LayerNormalization()(x), reverse=True))


def llama(size: Size) -> keras.Model:
    from keras_hub import models

    widths = size.width, size.width * 7 // 2
    heads = {"num_query_heads": size.heads, "num_key_value_heads": size.heads // 4}
    return models.LlamaCausalLM(
        models.LlamaBackbone(
            size.vocabulary, size.blocks, hidden_dim=widths[0], intermediate_dim=widths[1], **heads
        )
    )


def compiled(name: str, **options: object) -> keras.Model:
    if name in LLAMAS:
        model = llama(LLAMAS[name])
        options["jit_compile"] = False  # a task would choose True
    elif name in SIZES:
        model = transformer(SIZES[name])
    else:
        model = keras.applications.ResNet50(
            weights=None, input_shape=(IMAGES.side, IMAGES.side, 3), classifier_activation=None
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(LEARNING_RATE, WEIGHT_DECAY), loss, **options)
    return model


def batch(name: str) -> tuple[object, np.ndarray]:
    """One global batch of random inputs and labels."""
    draw = np.random.default_rng(0)
    if size := (SIZES | LLAMAS).get(name):
        ids, labels = draw.integers(
            size.vocabulary, size=(2, size.rows, size.tokens), dtype="int32"
        )
        masked = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
        return masked if name in LLAMAS else ids, labels
    images = draw.random((IMAGES.rows, IMAGES.side, IMAGES.side, 3), "float32")
    return images, draw.integers(IMAGES.classes, size=IMAGES.rows, dtype="int32")


def operations(name: str, model: keras.Model) -> int:
    """The multiplications and additions of an update's products: a pass forward, and two back."""
    if size := SIZES.get(name):
        block = 12 * size.width**2 + 2 * size.tokens * size.width
        return 6 * size.rows * size.tokens * (size.blocks * block + size.vocabulary * size.width)
    kernels = [layer for layer in model.layers if hasattr(layer, "kernel")]
    shapes = [(*layer.output.shape[1:-1], *layer.kernel.shape) for layer in kernels]
    return 6 * IMAGES.rows * sum(map(math.prod, shapes))
