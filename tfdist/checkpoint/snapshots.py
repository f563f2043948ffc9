"""Frequent checkpoints of an elastic job, in the memory of a few of its hosts."""

import contextlib
import functools
import itertools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tfdist.checkpoint import folder, writing
from tfdist.checkpoint.contents import Captured
from tfdist.comm import ProcessGroup
from tfdist.runtime import cluster
from tfdist.runtime.elastic import standby
from tfdist.runtime.launch import events
from tfdist.runtime.launch.output import say

#: So many hosts have a copy, and one less than that may be lost at once.
_COPIES = 3
#: Snapshots take at most this share of the time, and come at most this often.
_SHARE, _SECONDS = 0.03, 1.0

_numbers = itertools.count()


class Snapshots:
    """Says when one is due, and writes it. Making this is collective.

    Args:
        directory: The chief's folder of checkpoints.
    """

    def __init__(self, group: ProcessGroup, directory: Path | None) -> None:
        mine = cluster.detect().local_rank == 0, directory and str(directory.absolute())
        everyones = group.all_gather_object("the hosts for snapshots", mine)
        holders = [rank for rank, (is_first, _) in enumerate(everyones) if is_first][:_COPIES]
        self._directory = Path(everyones[0][1])
        self._place = folder.of_snapshots(self._directory) if group.rank in holders else None
        self._group, self._due_at, self._has_room = group, 0.0, True

    @property
    def is_due(self) -> bool:
        return self._has_room and time.monotonic() >= self._due_at

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """The context of a save, from whose length the time of the next snapshot follows."""
        start = time.monotonic()
        yield
        is_first, took = not self._due_at, time.monotonic() - start  # the first one also traces
        self._due_at = start + max(_SECONDS, 0 if is_first else took / _SHARE)

    def start(self, checkpoint: Captured) -> list[writing.Write]:
        """This is collective."""
        size = sum(array.size * array.dtype.itemsize for array in checkpoint.arrays)
        needed = size * (1 if self._place and folder.numbered(self._place) else 2)
        is_full = bool(self._place and shutil.disk_usage(self._place.parent).free < needed)
        if self._has_room and self._group.largest(int(is_full)):
            self._has_room = False
            events.emit(snapshot=None)
            if self._group.rank == 0:
                say(
                    f"/dev/shm has no room for snapshots of {size / 2**20:,.0f} MiB. After a loss "
                    "the job goes on from its latest checkpoint, which needs a shared disk."
                )
        if not self._has_room:
            return []
        if self._place and not self._place.exists():
            self._place.mkdir()
            (self._place / standby.DESTINATION).symlink_to(self._directory)
        writes = writing.start(self._group, checkpoint, self._place, keep=1)
        report = functools.partial(events.emit, snapshot=next(_numbers), saved=checkpoint.iteration)
        for write in writes:
            write.when_whole(report)
        return writes
