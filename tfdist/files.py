"""Writing files so that a reader, or a crash, never finds half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tfdist.errors import UsageError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden draft beside `path`, and puts it in place once it is on the disk."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
        with contextlib.suppress(OSError):  # not every file system can flush a folder
            _flush(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turns a full or read-only disk into a plain message."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {place}: {error.strerror or error}.") from None


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
