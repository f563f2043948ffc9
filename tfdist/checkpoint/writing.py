"""Writes one checkpoint from all workers, in the background.

The workers agree on who writes which run of each distributed array. Each then writes its runs into
a new folder, from a thread that makes no collective call. The worker that owns the directory waits
for all their receipts, and writes the manifest last, which makes the checkpoint exist.

A worker that cannot reach that folder sends its runs to the owner instead, before training goes on.
"""

import collections
import concurrent.futures
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import folder, shards, transfer
from tfdist.checkpoint.contents import Captured
from tfdist.checkpoint.shards import Shard, Span
from tfdist.comm import ProcessGroup, chunks
from tfdist.errors import UsageError
from tfdist.sharding.arrays import PartialArray

_WRITE_SECONDS = 3600

#: How long the owner still waits for the others' files when its own job has failed.
_GRACE_SECONDS = 30

#: An update copies each variable that is not written yet. It may begin when this much is left.
_BACKLOG_BYTES = 256 << 20


def start(
    group: ProcessGroup, checkpoint: Captured, place: Path | None, keep: int | None
) -> list["Write"]:
    """Starts a write for each worker that has a `place`. This is collective."""
    mine = _my_runs(checkpoint)
    offers = [(*span, values.nbytes, is_alike) for span, (values, is_alike) in mine.items()]
    everyones = transfer.all_gather_json(group, "the plan of a checkpoint", (bool(place), offers))
    plan = _divide([theirs for _, theirs in everyones])
    own = [(span, mine[span][0]) for span in plan.get(group.rank, ())]
    bare = checkpoint.with_arrays(
        [
            dataclasses.replace(array, runs={}) if isinstance(array, PartialArray) else array
            for array in checkpoint.arrays
        ]
    )
    return [
        Write(group, owner, place if owner == group.rank else None, keep, bare, plan, own)
        for owner, (has_place, _) in enumerate(everyones)
        if has_place
    ]


def _my_runs(checkpoint: Captured) -> dict[Span, tuple[np.ndarray, bool]]:
    runs = {}
    for index, array in enumerate(checkpoint.arrays):
        if isinstance(array, PartialArray):
            for first, vector in array.runs.items():
                for cut in chunks.slices(vector.size, vector.itemsize, shards.RUN_BYTES):
                    span = Span(index, first + cut.start, first + cut.stop)
                    runs[span] = vector[cut], array.is_alike
    return runs


def _divide(offers: Sequence[Sequence[tuple[int, int, int, int, bool]]]) -> dict[int, list[Span]]:
    """By rank, the runs to write. Of the workers that have a run, it goes to the least busy."""
    holders: dict[tuple[Span, int], list[int]] = {}
    for rank, theirs in enumerate(offers):
        for array, first, stop, size, is_alike in theirs:
            ranks = holders.setdefault((Span(array, first, stop), size), [])
            if is_alike or not ranks:
                ranks.append(rank)
    plan, loads = collections.defaultdict(list), [0] * len(offers)
    for (span, size), ranks in holders.items():
        rank = min(ranks, key=loads.__getitem__)
        plan[rank].append(span)
        loads[rank] += size
    return dict(sorted(plan.items()))


class Write:
    """One checkpoint on its way into the directory of the worker `owner`. Making it is collective.

    Args:
        place: The directory, on the owner.
        keep: How many checkpoints stay there.
        checkpoint: The replicated arrays, and the shapes of the others.
        plan: The runs that each worker writes.
        own: This worker's, with their elements.
    """

    def __init__(
        self,
        group: ProcessGroup,
        owner: int,
        place: Path | None,
        keep: int | None,
        checkpoint: Captured,
        plan: dict[int, list[Span]],
        own: Sequence[Shard],
    ) -> None:
        self._group, self._owner, self._place, self._writers = group, owner, place, list(plan)
        self._iteration, self._backlog = checkpoint.iteration, collections.deque(own)
        self._patience: float = _WRITE_SECONDS
        self._failure: UsageError | None = None  # of writing for another worker
        self._shards = self._new_shards(checkpoint.iteration) if plan else None
        if self._shards:
            self._relay(self._shards, checkpoint, plan)
        thread = concurrent.futures.ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write_own)
        self._committing = thread.submit(self._commit, checkpoint, keep)
        thread.shutdown(wait=False)
        if not tf.config.get_visible_devices("GPU"):  # there the arrays are copies already
            self._wait_for_room()

    @property
    def has_failed(self) -> bool:
        return any(step.done() and step.exception() for step in (self._writing, self._committing))

    def when_whole(self, callback: Callable[[], object]) -> None:
        """Has the owner call back, perhaps from another thread, once the checkpoint exists."""
        if self._place:
            self._committing.add_done_callback(lambda done: done.exception() or callback())

    def finish(self) -> None:
        """Returns when the checkpoint is on the disk, or raises why it is not, on all workers."""
        try:
            with transfer.failing_together(self._group, "the shards of a checkpoint"):
                self._wait(self._writing)
            with transfer.failing_together(self._group, "the end of a checkpoint"):
                self._wait(self._committing)
        except Exception:
            self.abandon(has_hope=False)
            raise

    def abandon(self, has_hope: bool = True) -> None:
        """Ends this worker's part alone. With `has_hope`, the others get a moment to finish."""
        self._patience = _GRACE_SECONDS if has_hope else 0
        if concurrent.futures.wait([self._committing], _WRITE_SECONDS).done and self._place:
            folder.sweep(self._place, self._iteration)

    def _new_shards(self, iteration: int) -> Path:
        with transfer.failing_together(self._group, "the start of a checkpoint"):
            mine = self._place and str(folder.new_shards(self._place, iteration).absolute())
        return Path(self._group.all_gather_object("the folder of a checkpoint", mine)[self._owner])

    def _relay(self, target: Path, checkpoint: Captured, plan: dict[int, list[Span]]) -> None:
        """Has the owner write for the workers that cannot."""
        group, arrays = self._group, checkpoint.arrays
        can_write = bool(self._place) or os.access(target, os.W_OK | os.X_OK)
        everyones = group.all_gather_object("the disks of a checkpoint", can_write)

        def sent_by(rank: int) -> Iterator[Shard]:
            for span in plan[rank]:
                mine = self._backlog.popleft()[1] if rank == group.rank else None
                count, dtype = span.stop - span.start, arrays[span.array].dtype
                yield span, transfer.broadcast(group, rank, mine, count, dtype)

        for rank in (rank for rank in plan if not everyones[rank]):
            arriving = sent_by(rank)
            if self._place and not self._failure:
                try:
                    shards.write(target, rank, arriving)
                except UsageError as error:
                    self._failure = error
            collections.deque(arriving, maxlen=0)  # all take part to the end, whatever is written

    def _write_own(self) -> None:
        try:
            if self._failure:
                raise self._failure
            if self._shards and self._backlog:
                taken = (self._backlog.popleft() for _ in range(len(self._backlog)))
                shards.write(self._shards, self._group.rank, taken)
        finally:
            self._backlog.clear()

    def _commit(self, checkpoint: Captured, keep: int | None) -> None:
        if self._place:
            self._writing.result()
            written = self._collect(self._shards) if self._shards else None
            folder.save(checkpoint, self._place, keep, written)

    def _collect(self, target: Path) -> shards.Written:
        began, pause = time.monotonic(), 0.001
        while late := shards.unfinished(target, self._writers):
            if (waited := time.monotonic() - began) > self._patience:
                raise UsageError(
                    f"Cannot write {target}: the files of rank {late[0]} have not appeared in "
                    f"{waited:.0f} s. Check the disk of that worker."
                )
            time.sleep(pause := min(2 * pause, 0.1))
        return shards.collect(target, self._writers)

    def _wait_for_room(self) -> None:
        deadline = time.monotonic() + _WRITE_SECONDS
        while sum(values.nbytes for _, values in self._backlog.copy()) > _BACKLOG_BYTES:
            if time.monotonic() > deadline:
                return  # `finish` says so
            time.sleep(0.01)

    def _wait(self, step: concurrent.futures.Future[None]) -> None:
        if not concurrent.futures.wait([step], _WRITE_SECONDS).done:
            target = self._place or self._shards
            raise UsageError(f"Cannot write {target}: no answer in {_WRITE_SECONDS} s.")
        step.result()
