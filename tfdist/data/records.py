"""Records that are all in memory."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Records:
    """Labelled images, by index.

    Attributes:
        images: Raw pixels, of shape (count, height, width, channels).
        labels: Class numbers, of shape (count,).
    """

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Records":
        rows = indices % len(self.labels)
        return Records(self.images[rows], self.labels[rows])


@dataclasses.dataclass(frozen=True)
class Repeated(Records):
    """The same few records over and over, `count` in all."""

    count: int

    def __len__(self) -> int:
        return self.count
