"""All-reduce among the workers of one host, through memory that MPI lets them share.

MPI's own all-reduce needs system calls to move the bytes, and several messages to set that up.
"""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tfdist.comm import chunks, host
from tfdist.runtime.launch import segments

if TYPE_CHECKING:
    from mpi4py import MPI

#: A tensor is reduced in chunks of this size, which stay in the cache.
_CHUNK_BYTES = 512 << 10
_SLOT_BYTES = 1 << 20
#: A slot up to this size is one of two that stay in the cache. A larger one is a multiple of it.
_SMALL_BYTES = 32 << 10
#: The rings of all members together, where there is room: about a last-level cache.
_RINGS_BYTES = 32 << 20
#: From this size on, and with more than two workers, each reduces only its slice of a chunk.
_SCATTER_BYTES = 32 << 10
_LINE_BYTES = 128  # no two workers write to one line of the cache
_RING_START = _LINE_BYTES + 2 * _SMALL_BYTES
_MPI_OVERHEAD_BYTES = 16 << 10  # for each member
_OPS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}

#: Returns once its argument is true, or fails.
Wait = Callable[[Callable[[], bool]], None]
#: Returns once all members have called it, or fails.
Barrier = Callable[[], None]


class SharedMemoryReducer:
    """Each member has two flags, two small slots and a ring of large ones, in shared memory.

    It copies its chunk to the next slot, sets a flag, and reads the others' slots once their flags
    are set. No member can get two turns ahead, so no slot is written while it is read.

    Two slots would be enough for that. But a write to a line that another core still has in its
    cache is slow, and triples the time of a sum between cores that share no cache.
    """

    @classmethod
    def create(cls, mpi: ModuleType, comm: MPI.Intracomm) -> SharedMemoryReducer | None:
        """All members call this. It returns None if they are on several hosts."""
        local = comm.Split_type(mpi.COMM_TYPE_SHARED)
        is_shared = local.size == comm.size
        local.Free()
        return cls(mpi, comm) if is_shared else None

    def __init__(self, mpi: ModuleType, comm: MPI.Intracomm) -> None:
        self._rank, self._size, self._turn = comm.rank, comm.size, 0
        self._progress = comm.Iprobe
        rings = comm.allreduce(min(_RINGS_BYTES, segments.free_bytes() / 8), mpi.MIN)
        # With three slots or more, the first of a lap never overlaps the last of the one before.
        ring = max(3, int(rings / comm.size / _SLOT_BYTES)) * _SLOT_BYTES
        self._end = size = _RING_START + ring
        self._cursor = _RING_START
        segments.require_room(comm.size * (size + _MPI_OVERHEAD_BYTES))
        window = mpi.Win.Allocate_shared(size, comm=comm)
        window.Lock_all(mpi.MODE_NOCHECK)
        # On x86, writes reach other cores in their order anyway.
        self._fence = None if platform.machine() == "x86_64" else window.Sync
        # MPI_Finalize fails on an open window. It first calls these functions, the latest first.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: (window.Unlock_all(), window.Free()))
        mpi.COMM_SELF.Set_attr(key, True)
        self._memory = [memoryview(window.Shared_query(rank)[0]) for rank in range(comm.size)]
        self._flags = [memory[:16].cast("q") for memory in self._memory]
        np.frombuffer(self._memory[self._rank], np.uint8, size)[:] = 0  # takes the pages now
        self._slots = functools.lru_cache(256)(self._views)
        window.Sync()
        comm.Barrier()

    def barrier(self, digest: int, wait: Wait) -> bool:
        """Waits for all members. Returns whether they came with the same 32-bit `digest`."""
        self._turn = turn = (self._turn + 1) % 2**30
        side, mine = turn % 2, turn << 32 | digest
        if self._fence:
            self._fence()
        self._flags[self._rank][side] = mine
        is_same = True
        for flags in self._flags:
            if flags[side] >> 32 != turn:
                wait(functools.partial(self._is_set, flags, turn))
            is_same &= flags[side] == mine
        if self._fence:
            self._fence()
        if not is_same:  # the members may have taken slots of different sizes
            self._cursor = _RING_START
        return is_same

    def fits(self, sizes: Sequence[int]) -> bool:
        """Whether arrays of these byte sizes are small enough for `make_allgather`."""
        return sum(map(host.padded, sizes)) * (self._size - 1) <= _SLOT_BYTES

    def make_allgather(
        self, specs: Sequence[host.Spec], barrier: Barrier
    ) -> Callable[..., list[np.ndarray]]:
        """Makes a function that takes arrays of these `specs`, and returns every member's.

        It returns all members' first array in rank order, then their second, and so on. These are
        views of the slots, so they are valid only until the group's next collective.
        """

        @functools.cache
        def views(slot: int) -> list[np.ndarray]:
            by_rank = [host.views(memory, specs, slot) for memory in self._memory]
            return [view for same in zip(*by_rank, strict=True) for view in same]

        size = sum(
            host.padded(math.prod(shape) * np.dtype(dtype).itemsize) for shape, dtype in specs
        )

        def allreduce(*mine: np.ndarray) -> list[np.ndarray]:  # the op's name in a profile
            everyones = views(self._take(size))
            for view, array in zip(everyones[self._rank :: self._size], mine, strict=True):
                view[...] = array
            barrier()
            return everyones

        return allreduce

    @np.errstate(all="ignore")
    def allreduce(
        self, mine: np.ndarray, total: np.ndarray, op: str, barrier: Barrier, factor: float = 1
    ) -> None:
        """Members are reduced in rank order, so all get the same bits, run after run."""
        for chunk in chunks.slices(mine.size, mine.itemsize, _CHUNK_BYTES):
            piece, result = mine[chunk], total[chunk]
            slots = self._next_slots(piece.dtype, piece.size)
            _scale(piece, factor, slots[self._rank])
            barrier()
            if self._size == 2 or piece.nbytes < _SCATTER_BYTES:
                _reduce(op, slots, result)
                continue
            edges = [piece.size * rank // self._size for rank in range(self._size + 1)]
            shares = list(map(slice, edges, edges[1:]))
            own, reduced = shares[self._rank], self._next_slots(piece.dtype, piece.size)
            _reduce(op, [slot[own] for slot in slots], reduced[self._rank][own])
            barrier()
            for share, slot in zip(shares, reduced, strict=True):
                result[share] = slot[share]

    def join(
        self, mine: np.ndarray, whole: np.ndarray, runs: Sequence[range], barrier: Barrier
    ) -> None:
        """Fills the vector of which each member has one of the `runs`."""
        parts = [whole[run.start : run.stop] for run in runs]
        for chunk in chunks.slices(max(map(len, runs)), mine.itemsize, _CHUNK_BYTES):
            slots = self._next_slots(mine.dtype, chunk.stop - chunk.start)
            slots[self._rank][: parts[self._rank][chunk].size] = mine[chunk]
            barrier()
            for part, slot in zip(parts, slots, strict=True):
                part[chunk] = slot[: part[chunk].size]

    @np.errstate(all="ignore")
    def sum_runs(
        self,
        mine: np.ndarray,
        total: np.ndarray,
        runs: Sequence[range],
        factor: float,
        barrier: Barrier,
    ) -> None:
        """Fills in this member's run of the sum of `factor * mine`. 0 also clears NaN."""
        parts = [mine[run.start : run.stop] for run in runs]
        for chunk in chunks.slices(max(map(len, runs)), self._size * mine.itemsize, _SLOT_BYTES):
            count = self._size * (chunk.stop - chunk.start)
            slots = [slot.reshape(self._size, -1) for slot in self._next_slots(mine.dtype, count)]
            for part, row in zip(parts, slots[self._rank], strict=True):
                _scale(part[chunk], factor, row[: part[chunk].size])
            barrier()
            _reduce("sum", [slot[self._rank, : total[chunk].size] for slot in slots], total[chunk])

    def _is_set(self, flags: memoryview, turn: int) -> bool:
        if flags[turn % 2] >> 32 == turn:
            return True
        self._progress()  # a member may first need a message that this one has posted
        return False

    def _next_slots(self, dtype: np.dtype, count: int) -> list[np.ndarray]:
        return self._slots(self._take(count * dtype.itemsize), dtype, count)

    def _take(self, size: int) -> int:
        """Where the slot for the next turn starts."""
        if size <= _SMALL_BYTES:
            return _LINE_BYTES + (self._turn + 1) % 2 * _SMALL_BYTES
        size += -size % _SMALL_BYTES
        start = self._cursor if self._cursor + size <= self._end else _RING_START
        self._cursor = start + size
        return start

    def _views(self, start: int, dtype: np.dtype, count: int) -> list[np.ndarray]:
        return [np.frombuffer(memory, dtype, count, start) for memory in self._memory]


def _reduce(op: str, arrays: list[np.ndarray], out: np.ndarray) -> None:
    _OPS[op](arrays[0], arrays[1], out=out)
    for array in arrays[2:]:
        _OPS[op](out, array, out=out)


def _scale(array: np.ndarray, factor: float, out: np.ndarray) -> None:
    if factor in (0, 1):
        out[:] = array if factor else 0
    else:
        np.multiply(array, factor, out=out)
