"""Stock `model.fit` on images, with loss scaling and accumulation, on any number of workers.

python -m tfdist.launch --nproc 2 examples/images.py
"""

import keras
from keras import layers

import tfdist
from tfdist.data import load
from tfdist.optimizers import Accumulate, LossScale

strategy = tfdist.DataParallelStrategy()
keras.utils.set_random_seed(0)
digits = load("digits")

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / 16),
            layers.Conv2D(16, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ]
    )
    optimizer = LossScale(Accumulate(keras.optimizers.Adam(0.01), steps=2))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

# 32 is the global batch: each worker takes its rows of it. An update covers two such batches.
history = model.fit(
    digits.train.images,
    digits.train.labels,
    batch_size=32,
    epochs=6,
    validation_data=(digits.validation.images, digits.validation.labels),
    verbose=2,
)
if strategy.is_chief:
    print(f"accuracy: {history.history['val_accuracy'][-1]:.3f}")
