"""Reads users' text files, and writes files atomically, so that none is ever seen half written."""

import codecs
import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from tfdist.errors import UsageError

MAX_TEXT_BYTES = 1 << 20
MAX_NAME_BYTES, MAX_PATH_BYTES = 240, 3000  # the system's limits, less room for what we append
_LOCK_SECONDS = 60


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~` in a path that a user gave, and checks its length."""
    path = Path(os.path.expanduser(text))
    names = [len(os.fsencode(name)) for name in path.parts]
    if max(names, default=0) > MAX_NAME_BYTES or sum(names) + len(names) > MAX_PATH_BYTES:
        raise UsageError(
            f"The path {str(path)[:40]!r}... is too long. A name may have {MAX_NAME_BYTES} bytes, "
            f"and a whole path {MAX_PATH_BYTES:,}."
        )
    return path


def mounted_folder(directory: str | os.PathLike[str]) -> Path:
    """As `user_path`, for an argument `directory` that may not be a URL."""
    if "://" in os.fspath(directory):
        raise UsageError(f"`directory` must be a mounted folder, not {directory!r}.")
    return user_path(directory)


def read_text(path: str, what: str) -> str:
    """Reads a small file in UTF-8 or UTF-16. `what` names its kind in error messages."""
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
    """Writes a file atomically: yields a temporary path, then syncs and renames it to `path`."""
    path = path.resolve()
    draft = _temporary_path(path)
    try:
        yield draft
        fsync(draft)
        draft.replace(path)
        _fsync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def drafting(path: Path, is_folder: bool) -> Iterator[Path]:
    """As `replacing`, for a writer that may fill a folder, or put more files beside `path`.

    It yields a path of the same name in a temporary folder. Several processes may write one `path`
    at once: each moves its files into place under a lock, so that all are from one writer.
    """
    path = path.resolve()
    is_inside = is_folder and path.is_dir() and not _can_write_beside(path)
    hidden = _temporary_path(path / path.name if is_inside else path)
    hidden.mkdir(parents=is_folder)
    try:
        draft = hidden / path.name
        if is_folder and path.is_dir():  # a writer may count on it
            draft.mkdir()
        yield draft
        # An index of the other files, as sharded weights have, moves last.
        written = sorted(hidden.rglob("*"), key=lambda each: (each.suffix == ".json", each))
        for each in filter(Path.is_file, written):
            fsync(each)
        if len(written) == 1 and written[0].is_file():
            written[0].replace(path.parent / written[0].name)
        elif written:
            with _locked(hidden.with_name(f".turn.{path.name}")):
                _move(written, hidden, path.parent)
        _fsync_folder(hidden.parent)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _can_write_beside(folder: Path) -> bool:
    return os.access(folder.parent, os.W_OK) and not os.path.ismount(folder)


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".draft-{uuid.uuid4().hex[:8]}.{path.name}")


def _move(entries: list[Path], source: Path, target: Path) -> None:
    """A folder that `target` lacks moves in one step. The others are filled file by file."""
    for entry in filter(Path.exists, entries):
        place = target / entry.relative_to(source)
        if not (entry.is_dir() and place.is_dir()):
            entry.replace(place)


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    """An exclusive lock between processes, whose file is removed afterwards."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_mine = os.path.samestat(os.fstat(file.fileno()), lock.stat())
            except (BlockingIOError, FileNotFoundError):  # another has it, or has just removed it
                is_mine = False
            except OSError:  # some network file systems have no locks
                is_mine = True
            if is_mine:
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return
        time.sleep(0.01)
    raise UsageError(f"Another process has held {lock} for {_LOCK_SECONDS} s. Stop it, or wait.")


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turns an `OSError`, as from a full or read-only disk, into a `UsageError`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {place}: {error.strerror or error}.") from None


@contextlib.contextmanager
def holding(folder: Path, attempt: str | None = None) -> Iterator[None]:
    """Creates a folder, locks it against other jobs, and removes a killed job's temporary files.

    Args:
        attempt: As "job:number". It takes the lock over from another attempt of that job, since a
            host that is frozen or cut off keeps its locks.
    """
    path = folder / ".lock"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = path.read_text("latin-1") if attempt and path.exists() else ""
        if attempt and earlier != attempt and earlier.split(":")[0] == attempt.split(":")[0]:
            path.unlink()
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another job is writing {folder}. Stop it, or wait.") from None
        except OSError:  # some network file systems have no locks
            pass
        with writing(folder):
            os.ftruncate(lock, os.write(lock, (attempt or "").encode()))
            os.fsync(lock)
            for draft in folder.glob(".draft-????????.*"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        yield
    finally:
        os.close(lock)


def copy_missing(source: Path, target: Path) -> None:
    """Copies the files and folders that `target` lacks, each whole or not at all, folders first."""
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for path in sorted(source.glob("[!.]*"), key=Path.is_file):
            if not (target / path.name).exists():
                with replacing(target / path.name) as draft:
                    (shutil.copyfile if path.is_file() else shutil.copytree)(path, draft)


def _fsync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        fsync(folder)


def fsync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
