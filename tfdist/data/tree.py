"""Looks through folders, following links."""

import collections
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tfdist.data.stored import blame
from tfdist.errors import UsageError

#: The most folders that one search enters.
MAX_FOLDERS = 100_000

_CLUTTER = ("__MACOSX", "__pycache__", "lost+found", "Thumbs.db", "desktop.ini", "@eaDir")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder, by name, but for hidden files and what systems leave behind."""
    with blame(folder), os.scandir(folder) as found:
        visible = [e for e in found if not e.name.startswith(".") and e.name not in _CLUTTER]
    return sorted(visible, key=lambda entry: entry.name)


def walk(root: str | Path, *, strict: bool = True) -> Iterator[os.DirEntry[str]]:
    """Everything below `root`, the nearest first. If `strict`, an unreadable folder is an error."""
    waiting, seen = collections.deque([root]), {os.path.realpath(root)}
    while waiting:
        try:
            found = entries(waiting.popleft())
        except UsageError:
            if strict:
                raise
            continue
        for entry in found:
            yield entry
            if is_folder(entry) and (real := os.path.realpath(entry)) not in seen:
                seen.add(real)
                waiting.append(entry.path)
                if len(seen) > MAX_FOLDERS:
                    raise UsageError(
                        f"{root} has more than {MAX_FOLDERS:,} folders below it. Name one that is "
                        "nearer to the data."
                    )


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Unlike `is_dir`, this does not fail on a link that leads to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def search(root: Path, name: str, holds_set: Callable[[Path], bool]) -> Path | None:
    """`root` if it holds the set, or else the nearest folder called `name` below it that does."""
    if holds_set(root):
        return root
    named = (Path(entry) for entry in walk(root, strict=False) if entry.name == name)
    return next((path for path in named if path.is_dir() and holds_set(path)), None)
