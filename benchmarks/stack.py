"""A stack of equal dense layers on random rows, for benchmarks that need a model of any size."""

import time
from typing import Any

import keras
import tensorflow as tf

import tfdist


class Stack:
    """`rows` are those of a batch on each worker."""

    def __init__(self, strategy: Any, layers: int, width: int, rows: int, optimizer: Any) -> None:
        self._strategy = strategy
        with strategy.scope():
            dense = [keras.layers.Dense(width, "tanh") for _ in range(layers)]
            self.model = keras.Sequential([keras.Input((width,)), *dense])
            self.model.compile(optimizer, "mse")
        self.batch = tuple(tf.random.normal([rows, width]) for _ in "xy")

    def time(self, calls: int, updates: int = 1) -> tuple[float, list[float]]:
        """The seconds until training starts, and those of an update in each call but the first."""
        times = [time.perf_counter()]

        def note(*_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        data = self._strategy.distribute_datasets_from_function(
            lambda _: tf.data.Dataset.from_tensors(self.batch).repeat()
        )
        watch = keras.callbacks.LambdaCallback(on_train_batch_begin=note, on_train_batch_end=note)
        steps = (1 + calls) * updates
        tfdist.fit(self.model, data, steps=steps, steps_per_call=updates, callbacks=[watch])
        pairs = zip(times[3::2], times[4::2], strict=True)
        return times[1] - times[0], [(end - start) / updates for start, end in pairs]
