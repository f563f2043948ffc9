"""What a reader returns."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Records:
    """Labelled images, by index.

    Attributes:
        images: uint8, of shape (count, height, width, channels).
        labels: Class numbers, of shape (count,).
    """

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """A data set for classification.

    Attributes:
        white: The largest pixel value. Models divide by it.
    """

    train: Records
    validation: Records
    classes: int
    white: int = 255

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]
