"""MPICH's files in shared memory, which would outlive a job that is killed."""

import contextlib
import os
import re
from pathlib import Path

_FOLDER, _PREFIX = Path("/dev/shm"), "mpich_"


def unlink_own() -> None:
    """Drops the names of this worker's segments. Call it once all workers have mapped them."""
    for name in _used_by(Path("/proc/self")):
        Path(name).unlink(missing_ok=True)


def unlink_orphans(since: float) -> None:
    """For a worker that died before it could do so: those made since then, that no process uses."""
    for path in _FOLDER.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            is_recent = status.st_uid == os.getuid() and status.st_mtime > since - 1
            if is_recent and not any(
                str(path) in _used_by(p) for p in Path("/proc").glob("[0-9]*")
            ):
                path.unlink()


def _used_by(process: Path) -> set[str]:
    names = set()
    with contextlib.suppress(OSError):
        for descriptor in (
            process / "fd"
        ).iterdir():  # first, as a file is open before it is mapped
            with contextlib.suppress(OSError):
                names.add(os.readlink(descriptor))
        names.update(line.split()[-1] for line in (process / "maps").read_text().splitlines())
    return {name for name in names if re.fullmatch(rf"{_FOLDER}/{_PREFIX}\S+", name)}
