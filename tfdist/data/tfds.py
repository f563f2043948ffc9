"""Data sets that TensorFlow Datasets prepares, downloading them the first time."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfdist.data.records import ImageSet, Records
from tfdist.errors import UsageError

_SILENCE_SECONDS = 60  # after which a download counts as stuck
_TURN_SECONDS = 3600  # for another worker to finish preparing the set


def read_set(name: str, folder: Path | None) -> ImageSet:
    folder = folder or Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    try:
        with _alone_in(folder):
            return _read(name, folder)
    except UsageError:
        raise
    except Exception as error:  # TFDS lets through whatever its downloads and readers raise
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"{str(folder)!r} does not hold the files of {name}, and TensorFlow Datasets could not "
            f"prepare it there: {cause} Point --data-dir at the folder with the files."
        ) from None


def _read(name: str, folder: Path) -> ImageSet:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # its mirror stalls for minutes when offline
    builder = tfds.builder(name, data_dir=folder)
    if not builder.is_prepared():
        previous = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_SILENCE_SECONDS)
        try:
            builder.download_and_prepare()
        finally:
            socket.setdefaulttimeout(previous)

    def records(split: str) -> Records:
        images, labels = builder.as_dataset(split=split, batch_size=-1, as_supervised=True)
        return Records(np.asarray(images), np.asarray(labels))

    return ImageSet(records("train"), records("test"), builder.info.features["label"].num_classes)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Lets one worker at a time into the folder, so that the set is downloaded once."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _TURN_SECONDS
        while True:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UsageError(f"Another process has held {folder} for an hour.") from None
                time.sleep(0.1)
        yield
    finally:
        os.close(handle)
