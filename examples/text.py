"""A small Transformer that learns to sort the letters of padded words.

Words differ in length, so workers and micro-batches hold different numbers of valid tokens.
tfdist weighs them by those, and the result is that of one device with the whole batch.

python -m tfdist.launch --nproc 2 examples/text.py
"""

import keras
import numpy as np
from keras import layers

import tfdist
from tfdist.optimizers import Accumulate

LETTERS, LONGEST, WIDTH = "abcd", 5, 32


def encode(words: list[str]) -> np.ndarray:
    """Letters count from 1, and 0 pads."""
    return np.array([[LETTERS.find(c) + 1 for c in word.ljust(LONGEST)] for word in words])


class Positions(keras.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape[1:], "random_normal")
        self.supports_masking = True

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.table


strategy = tfdist.DataParallelStrategy()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
words = [
    "".join(random.choice(list(LETTERS), random.integers(1, LONGEST + 1))) for _ in range(2000)
]

with strategy.scope():
    tokens = keras.Input((LONGEST,), dtype="int32")
    x = Positions()(layers.Embedding(len(LETTERS) + 1, WIDTH, mask_zero=True)(tokens))
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 8)(x, x)]))
    hidden = layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "relu")(x))
    x = layers.LayerNormalization()(layers.Add()([x, hidden]))
    model = keras.Model(tokens, layers.Dense(len(LETTERS) + 1, "softmax")(x))
    model.compile(
        Accumulate(keras.optimizers.Adam(0.005, global_clipnorm=1.0), steps=2),
        "sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],  # weighted, so that padding does not count
        steps_per_execution=10,
    )

targets = encode(["".join(sorted(word)) for word in words])
history = model.fit(encode(words), targets, 32, epochs=3, validation_split=0.1, verbose=2)
if strategy.is_chief:
    print(f"accuracy: {history.history['val_accuracy'][-1]:.3f}")
