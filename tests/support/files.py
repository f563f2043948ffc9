"""Writes data sets in their real formats."""

import gzip
import struct

import numpy as np

from tfdist import data


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype("uint8").tobytes()


def write_idx_set(folder, packed=False):
    """The embedded digits, enlarged to 28 x 28, as the four files of MNIST."""
    digits = data.load("digits")
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, records in (("train", digits.train), ("t10k", digits.validation)):
        images = np.pad(
            np.kron(records.images[..., 0] * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)]
        )
        for name, content in (("images-idx3", idx(images)), ("labels-idx1", idx(records.labels))):
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)
    return folder
