"""The numbered checkpoints of a folder, and their index `checkpoint`.

One is `ckpt-<iteration>.npz`, with `ckpt-<iteration>.<token>.shards` if its state is distributed.
Each save has a new token, so it never touches the shards of a checkpoint that exists.
"""

import collections
import contextlib
import hashlib
import os
import re
import shutil
import uuid
from pathlib import Path

from tfdist import files
from tfdist.checkpoint import file, shards
from tfdist.checkpoint.contents import Captured
from tfdist.errors import UsageError
from tfdist.runtime.elastic import spares


def numbered(folder: Path) -> dict[int, Path]:
    """By iteration, oldest first. The files decide, not the index."""
    matches = (re.fullmatch(r"ckpt-(\d+)", path.stem) for path in folder.glob(f"*{file.SUFFIX}"))
    found = {int(match[1]): folder / f"{match[0]}{file.SUFFIX}" for match in matches if match}
    return dict(sorted(found.items()))


def of_snapshots(directory: Path) -> Path | None:
    """Where this host keeps the snapshots that go with a folder of checkpoints, if it does."""
    home = spares.own_folder()
    return home and home / hashlib.sha256(os.fsencode(directory.absolute())).hexdigest()[:16]


def newest(directory: Path) -> Path:
    """`directory`, unless this host has a snapshot that is later than all checkpoints in it."""
    places = filter(None, [directory, of_snapshots(directory)])
    return max(places, key=lambda place: max(numbered(place), default=-1))


def path_of(folder: Path, iteration: int) -> Path:
    return folder / f"ckpt-{iteration}{file.SUFFIX}"


def new_shards(folder: Path, iteration: int) -> Path:
    """Creates the empty folder for the shards of one save."""
    sweep(folder, iteration)
    path = folder / f"ckpt-{iteration}.{uuid.uuid4().hex[:8]}.shards"
    with files.writing(path):
        path.mkdir(parents=True)
    return path


def save(
    checkpoint: Captured,
    folder: Path,
    keep: int | None = None,
    written: shards.Written | None = None,
) -> None:
    """Once it is on the disk, removes earlier ones until `keep` are left, this one included."""
    file.write(checkpoint, path_of(folder, checkpoint.iteration), written)
    earlier = [path for n, path in numbered(folder).items() if n < checkpoint.iteration]
    for path in earlier[::-1][keep - 1 :] if keep else ():
        with files.writing(path):
            path.unlink(missing_ok=True)
    sweep(folder, checkpoint.iteration)
    with files.writing(folder / "checkpoint"), files.replacing(folder / "checkpoint") as draft:
        draft.write_text("".join(f"{path.name}\n" for path in numbered(folder).values()))


def sweep(folder: Path, iteration: int) -> None:
    """Removes the shards of saves that failed, were pruned, or were replaced at `iteration`."""
    with contextlib.suppress(OSError, UsageError):  # in doubt, they stay
        found, current = collections.defaultdict(list), numbered(folder)
        for path in folder.glob("ckpt-*.shards"):
            if match := re.fullmatch(r"ckpt-(\d+)\.[0-9a-f]{8}\.shards", path.name):
                found[int(match[1])].append(path)
        stale = [
            path
            for n, paths in found.items()
            for path in paths
            if n not in current
            or ((n == iteration or len(paths) > 1) and path.name != _shards_of(current[n]))
        ]
        others = set(folder.glob(f"[!.]*{file.SUFFIX}")) - {current.get(n) for n in found}
        used = set(map(_shards_of, others if stale else ()))  # by a checkpoint that was renamed
        for path in stale:
            if path.name not in used:
                shutil.rmtree(path, ignore_errors=True)


def _shards_of(path: Path) -> str | None:
    try:
        return file.shards_of(path)
    except file.DamagedCheckpoint:
        return None


def latest(folder: Path) -> tuple[file.Reader, list[str]]:
    """The newest whole checkpoint, and a line for each damaged one that was passed over.

    An error that says nothing about a file's content is raised, so that no progress is lost.
    """
    damaged: list[str] = []
    for path in reversed(numbered(folder).values()):
        try:
            return file.verified(path), damaged
        except file.DamagedCheckpoint as error:
            damaged.append(f"{error} It is passed over.")
    raise UsageError(" ".join([f"{folder} has no checkpoint that can be read.", *damaged[:1]]))


def named(prefix: Path) -> Path:
    """The file that a user means by `RUN/ckpt-10`."""
    return prefix if prefix.suffix == file.SUFFIX else Path(f"{prefix}{file.SUFFIX}")
