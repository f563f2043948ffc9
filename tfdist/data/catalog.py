"""The data sets that have a name."""

import gzip
from importlib import resources
from pathlib import Path

import numpy as np

from tfdist.data import idx, tfds
from tfdist.data.records import ImageSet, Records
from tfdist.errors import UsageError

NAMES = ("digits", "mnist", "fashion_mnist")


def load(name: str, folder: Path | None = None) -> ImageSet:
    """Reads a data set from its files in `folder`, or else has TensorFlow Datasets prepare it."""
    if name == "digits":
        return _digits()
    if folder is not None and not folder.is_dir():
        why = "is a file" if folder.exists() else "does not exist"
        raise UsageError(
            f"The data folder {str(folder)!r} {why}. Name the folder that holds {name}."
        )
    if folder is not None and (found := idx.read_set(folder, classes=10)):
        return found
    return tfds.read_set(name, folder)


def _digits() -> ImageSet:
    """The embedded set. `digits.txt` beside it gives its source and licence."""
    text = gzip.decompress(resources.files("tfdist.data").joinpath("digits.csv.gz").read_bytes())
    table = np.loadtxt(text.decode().splitlines(), np.uint8, delimiter=",")
    held_out = np.arange(len(table)) % 5 == 0
    train, validation = (
        Records(rows[:, :64].reshape(-1, 8, 8, 1), rows[:, 64])
        for rows in (table[~held_out], table[held_out])
    )
    return ImageSet(train, validation, classes=10, white=16)
