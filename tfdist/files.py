"""Reading users' text, and writing so that a reader, or a crash, never finds half of a file."""

import codecs
import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tfdist.errors import UsageError

MAX_TEXT_BYTES = 1 << 20
MAX_NAME_BYTES, MAX_PATH_BYTES = 240, 3000  # the system's limits, less room for what we append


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user gave it. `~` is a home folder, if there is one of that name."""
    path = Path(os.path.expanduser(text))
    names = [len(os.fsencode(name)) for name in path.parts]
    if max(names, default=0) > MAX_NAME_BYTES or sum(names) + len(names) > MAX_PATH_BYTES:
        raise UsageError(
            f"The path {str(path)[:40]!r}... is too long. A name may have {MAX_NAME_BYTES} bytes, "
            f"and a whole path {MAX_PATH_BYTES:,}."
        )
    return path


def read_text(path: str, what: str) -> str:
    """A small text file, as editors on any system save it."""
    try:
        with user_path(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path!r}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise UsageError(
            f"The {what} {path!r} is larger than the limit of {MAX_TEXT_BYTES:,} bytes."
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"Line {line} of {path!r} is not UTF-8. Save the file as UTF-8.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden draft beside `path`, and puts it in place once it is on the disk."""
    path = path.resolve()
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}.{path.name}")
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


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes a folder, keeps other jobs out of it, and removes the drafts of one that was killed."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another job is writing {folder}. Stop it, or wait.") from None
        except OSError:  # some network file systems have no locks
            pass
        with writing(folder):
            for draft in folder.glob(".draft-????????.*"):
                draft.unlink()
        yield
    finally:
        os.close(lock)


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
