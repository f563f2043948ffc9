"""The yardstick for memory: stock `model.fit` on one process, with stock batch norm."""

import sys
from pathlib import Path

import keras

from tfdist import data, models


def stock(layer: keras.Layer) -> keras.Layer:
    is_norm = isinstance(layer, keras.layers.BatchNormalization)
    kind = keras.layers.BatchNormalization if is_norm else type(layer)
    return kind.from_config(layer.get_config())


if __name__ == "__main__":
    name, folder, batch_size, updates = sys.argv[1:]
    images = data.load("fashion_mnist", Path(folder))
    size = [8] if name == "resnet" else []
    network = getattr(models, name)(images.description.shape, images.description.classes, *size)
    network = keras.models.clone_model(network, clone_function=stock)
    model = keras.Sequential([keras.layers.Rescaling(1 / 255), network])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    x, y = images.train.images, images.train.labels
    model.fit(x, y, int(batch_size), steps_per_epoch=int(updates), verbose=0)
