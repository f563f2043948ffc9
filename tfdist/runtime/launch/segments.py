"""Checks for room in /dev/shm, and removes MPICH's segments, which would outlive a killed job."""

import contextlib
import math
import os
import re
from pathlib import Path

from tfdist.errors import UsageError

_FOLDER, _PREFIX = Path("/dev/shm"), "mpich_"
_MIB = 1 << 20
_MPI_BYTES = 1056 << 10  # what MPICH takes for each worker of a host as it starts

REMEDY = (
    "Remove files from it, or make it larger: with Docker's --shm-size, or in Kubernetes with an "
    "emptyDir volume whose medium is Memory."
)


def require_room(size: int) -> None:
    """Raises unless `size` bytes are free. Call it before shared memory is mapped.

    Mapping succeeds without room. The first write to a page then kills the process with SIGBUS.
    """
    if (free := free_bytes()) < size:
        raise UsageError(
            f"{_FOLDER} is full: the workers of this host need {size / _MIB:.1f} MiB more of it, "
            f"and {free / _MIB:.1f} MiB are free. {REMEDY}"
        )


def require_room_for_mpi(workers: int) -> None:
    """Raises unless MPI can start on a host with this many workers."""
    if workers > 1:
        require_room(workers * _MPI_BYTES)


def is_full() -> bool:
    """Whether a full /dev/shm explains a SIGBUS. The dead process may have freed 4 MiB of it."""
    return free_bytes() < 5 * _MIB


def free_bytes() -> float:
    try:
        status = os.statvfs(_FOLDER)
    except OSError:
        return math.inf
    return status.f_bavail * status.f_frsize if status.f_blocks else math.inf  # 0 is no limit


def unlink_own() -> None:
    """Unlinks this worker's segments. Call it once all workers have mapped them."""
    for name in _used_by(Path("/proc/self")):
        Path(name).unlink(missing_ok=True)


def unlink_orphans(since: float) -> None:
    """Cleans up after a worker that died early: unlinks unused segments newer than `since`."""
    for path in _FOLDER.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            is_recent = status.st_uid == os.getuid() and status.st_mtime > since - 1
            if is_recent and not any(
                str(path) in _used_by(p) for p in Path("/proc").glob("[0-9]*")
            ):
                path.unlink()


def _used_by(process: Path) -> set[str]:
    """The segments that a process, given by its folder in /proc, has open or mapped."""
    names = set()
    with contextlib.suppress(OSError):
        # Descriptors come first, since a file is open before it is mapped.
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                names.add(os.readlink(descriptor))
        names.update(line.split()[-1] for line in (process / "maps").read_text().splitlines())
    return {name for name in names if re.fullmatch(rf"{_FOLDER}/{_PREFIX}\S+", name)}
