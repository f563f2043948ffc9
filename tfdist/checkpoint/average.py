"""Averages of checkpoints, moving statistics included. They are read one at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfdist.checkpoint import file
from tfdist.checkpoint.file import Checkpoint


def mean(paths: Sequence[Path]) -> Checkpoint:
    return _weighted(paths, [1 / len(paths)] * len(paths))


def exponential(paths: Sequence[Path], decay: float) -> Checkpoint:
    """`a = w[0]`, then `a = decay * a + (1 - decay) * w[i]`."""
    ages = range(len(paths) - 1, -1, -1)
    return _weighted(paths, [decay**age * (1 - decay if i else 1) for i, age in enumerate(ages)])


def _weighted(paths: Sequence[Path], shares: Sequence[float]) -> Checkpoint:
    last = file.read(paths[-1])
    sums = [np.zeros(weight.shape) for weight in last.weights]
    for path, share in zip(paths, shares, strict=True):
        checkpoint = file.read(path)
        checkpoint.require_fit(last.names, [total.shape for total in sums], str(path))
        for total, weight in zip(sums, checkpoint.weights, strict=True):
            total += share * weight.astype(np.float64)
    weights = [
        (total.round() if like.dtype.kind in "iub" else total).astype(like.dtype)
        for total, like in zip(sums, last.weights, strict=True)
    ]
    return Checkpoint(last.iteration, last.names, weights)
