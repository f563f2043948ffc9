"""A short training on each layout, against one device."""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tfdist.check.finding import Check, Finding
from tfdist.comm import ProcessGroup
from tfdist.optimizers import Accumulate, LossScale, Shard
from tfdist.strategies import (
    DataParallelStrategy,
    FullyShardedStrategy,
    HierarchicalStrategy,
    MeshStrategy,
    PipelineStrategy,
)
from tfdist.verification import verify

_STEPS = 2

Wrap = Callable[[keras.Optimizer], keras.Optimizer]


def layouts(group: ProcessGroup) -> Iterator[tuple[str, Check]]:
    """The name and the check of each layout."""
    name, timeout = "auto" if group.size == 1 else group.name, group.timeout
    factor = next((n for n in range(2, group.size + 1) if group.size % n == 0), 1)
    plain = DataParallelStrategy(name, timeout=timeout)
    pipeline = PipelineStrategy(factor, 4, transport=name, timeout=timeout)
    hierarchy = HierarchicalStrategy(group.size // factor, transport=name, timeout=timeout)
    sharded = FullyShardedStrategy(transport=name, timeout=timeout)
    sliced = MeshStrategy(tensor=factor, transport=name, timeout=timeout)
    cases: list[tuple[str, MeshStrategy, Wrap]] = [
        ("data parallelism", plain, lambda inner: LossScale(Accumulate(inner, 2))),
        ("sharded optimizer", plain, Shard),
        ("fully sharded", sharded, lambda inner: inner),
        (f"tensor parallelism over {factor}", sliced, lambda inner: inner),
        (f"pipeline of {factor} stages", pipeline, lambda inner: inner),
        (f"hierarchy of {factor} groups", hierarchy, lambda inner: inner),
    ]
    for title, strategy, wrap in cases:
        yield title, functools.partial(_train, strategy, wrap, max(factor, 2))


def _train(strategy: MeshStrategy, wrap: Wrap, depth: int, group: ProcessGroup) -> Finding:
    def build() -> keras.Model:
        """It has a convolution, for cuDNN, and enough weights for XLA to compile its update."""
        layers = keras.layers
        first = [keras.Input((8, 8, 1)), layers.Conv2D(4, 3, activation="tanh"), layers.Flatten()]
        hidden = [layers.Dense(256, "tanh") for _ in range(depth)]
        model = keras.Sequential([*first, *hidden, layers.Dense(3)])
        model.compile(wrap(keras.optimizers.SGD(0.05, momentum=0.9)), "mse")
        return model

    random, rows = np.random.default_rng(0), 4 * group.size + 1
    x, y = (random.normal(size=(2 * rows, *shape)).astype("float32") for shape in ((8, 8, 1), (3,)))
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(rows)
    report = verify(build, data, strategy=strategy, steps=_STEPS)
    return Finding(bool(report), f"{_STEPS} updates equal one device's" if report else str(report))
