"""The job that the benchmarks of slow links give to tfdist: `lenet` on Fashion-MNIST."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from benchmarks.slow_link import BATCH_SIZE, LEARNING_RATE
from tfdist import data, models


class Job:
    def __init__(self, folder: Path) -> None:
        self._images = data.load("fashion_mnist", folder)

    def model(self, strategy: Any) -> keras.Model:
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = models.lenet((28, 28, 1), 10)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.Adam(LEARNING_RATE), loss, metrics=["accuracy"])
        return model

    def training(self, strategy: Any) -> Any:
        def mine(place: Any) -> tf.data.Dataset:
            count = len(self._images.train)
            order = tf.data.Dataset.range(count).shuffle(count, seed=0).repeat()
            order = order.shard(place.num_input_pipelines, place.input_pipeline_id)
            return _looked_up(order.batch(BATCH_SIZE, drop_remainder=True), self._images.train)

        return strategy.distribute_datasets_from_function(mine)

    def validation(self, strategy: Any) -> Any:
        def mine(place: Any) -> tf.data.Dataset:
            records = self._images.validation
            order = tf.data.Dataset.range(len(records))
            order = order.shard(place.num_input_pipelines, place.input_pipeline_id)
            return _looked_up(order.batch(500), records)

        return strategy.distribute_datasets_from_function(mine)


def _looked_up(indices: tf.data.Dataset, records: Any) -> tf.data.Dataset:
    images, labels = tf.constant(records.images), tf.constant(records.labels)
    return indices.map(
        lambda rows: (tf.cast(tf.gather(images, rows), tf.float32) / 255, tf.gather(labels, rows))
    )
