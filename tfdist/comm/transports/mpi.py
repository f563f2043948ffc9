"""The `mpi` transport: non-blocking MPI calls or shared memory, reached through Python.

It cuts large messages into chunks again at run time, for tensors whose size is not static.
"""

import functools
import itertools
import operator
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tfdist.comm import chunks, host
from tfdist.comm.host import filled_on_host, on_host
from tfdist.comm.packing import static_bytes
from tfdist.comm.process_group import ProcessGroup
from tfdist.comm.transports.backoff import Backoff
from tfdist.comm.transports.mpi_progress import ProgressThread
from tfdist.comm.transports.shared_memory import SharedMemoryReducer
from tfdist.comm.work import Work
from tfdist.errors import MismatchError, WorkerError
from tfdist.runtime.control.channel import LEAVING_SECONDS
from tfdist.runtime.control.mpi import World
from tfdist.types import Count, Scalar

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

#: The MPI calls that make up one collective. Each starts when it is taken from the iterator.
Requests = Iterator["Request"]

# MPICH's all-gather moves blocks as small as the smallest contribution, or 32 KiB, one for each
# poll. Beyond this many blocks a member, a broadcast from each member is used instead.
_MIN_BLOCK_BYTES, _MAX_BLOCKS = 32 << 10, 8
# Where a process may not read another's memory, as in many containers, MPICH passes a message
# through a queue of small cells, one for each poll. So many polls after a sleep empty that queue.
_BURST_POLLS = 64
# From this size on, a broadcast in shared memory is worth the dearer call that copies nothing.
_LARGE_BROADCAST_BYTES = 1 << 20


class MpiProcessGroup(ProcessGroup):
    """Each collective also checks that all members are making the same call."""

    name = "mpi"

    def __init__(self, world: World, timeout: float) -> None:
        mpi = world.mpi
        super().__init__(world.rank, mpi.COMM_WORLD.size, timeout, world)
        self._world = world
        self._ops = {"sum": mpi.SUM, "min": mpi.MIN, "max": mpi.MAX, "product": mpi.PROD}
        self._open(mpi.COMM_WORLD.Dup(), "job")
        self._backoff = Backoff()
        self._tickets = itertools.count()
        self._begun: dict[int, tuple[np.ndarray, Callable[[], None], np.ndarray]] = {}
        self._abandoned: list[object] = []  # failed requests, whose buffers must stay allocated

    def _join(self) -> None:
        job = self._world.mpi.COMM_WORLD
        self._open(job.Create_group(job.group.Incl(self.members)), str(self.members))

    def _open(self, comm: "Intracomm", key: str) -> None:
        self._comm, self._key = comm, key
        self._progress = ProgressThread(self._world.mpi, comm)
        self._reducer = SharedMemoryReducer.create(self._world.mpi, comm)
        self.overlaps = self._reducer is None

    @property
    def shares_memory(self) -> bool:
        return self.size > 1 and self._reducer is not None

    def iallreduce(self, flat: tf.Tensor) -> Work[tf.Tensor]:
        what = _allreduce_of(flat.shape.num_elements() or 0, flat.dtype, "sum")
        calls = functools.partial(self._allreduces, op="sum")
        return self._start(what, calls, flat, self._ring_bytes(flat))

    def ireduce_scatter(self, flat: tf.Tensor) -> Work[tf.Tensor]:
        def calls(mine: np.ndarray, theirs: np.ndarray) -> Requests:
            yield self._comm.Ialltoall(mine, theirs)

        if self.shares_memory or chunks.is_large(flat):
            return super().ireduce_scatter(flat)
        what = f"a reduce-scatter of {flat.shape[0]:,} {flat.dtype.name}{self._subject}"
        started = self._start(what, calls, flat, static_bytes(flat) // self.size * (self.size - 1))
        return started.then(lambda terms: tf.add_n(tf.split(terms, self.size)))

    def iallgather(self, flat: tf.Tensor, sizes: Sequence[int]) -> Work[tf.Tensor]:
        def calls(mine: np.ndarray, joined: np.ndarray) -> Requests:
            """MPICH's all-gather takes many rounds. Several at once would all end late."""
            counts, data = [size * mine.itemsize for size in sizes], mine.view(np.uint8)
            same = [data.size] * self.size, [0] * self.size
            yield self._comm.Ialltoallv((data, same), (joined.view(np.uint8), counts))

        if sum(sizes) * flat.dtype.size > chunks.MAX_BYTES:
            return super().iallgather(flat, sizes)
        what = f"an all-gather of {sum(sizes):,} {flat.dtype.name}{self._subject}"
        return self._start(what, calls, flat, (self.size - 1) * static_bytes(flat), sum(sizes))

    def _start(
        self,
        what: str,
        calls: Callable[[np.ndarray, np.ndarray], Requests],
        flat: tf.Tensor,
        sent: Count,
        size: int | None = None,
    ) -> Work[tf.Tensor]:
        """`calls` reads `flat`, and fills a vector of `size` elements, or else of as many."""
        dtype, shape = flat.dtype, flat.shape if size is None else [size]

        def begin(mine: np.ndarray) -> np.int64:
            result = host.empty(mine.nbytes if size is None else size * mine.itemsize)
            result, ticket = result.view(mine.dtype), next(self._tickets)
            wait = self._begin(what, calls(mine, result))
            self._begun[ticket] = (
                result,
                wait,
                mine,
            )  # MPI reads `mine`, and mpi4py does not keep it
            return np.int64(ticket)

        def finish(ticket: np.ndarray) -> np.ndarray:
            result, wait, _ = self._begun.pop(int(ticket))
            wait()
            return result

        def wait_in_graph(handles: Sequence[tf.Tensor]) -> tf.Tensor:
            return tf.ensure_shape(self._ordered(lambda: on_host(finish, handles, dtype), 0), shape)

        ticket = self._ordered(lambda: on_host(begin, [flat], tf.int64), sent)
        ticket.set_shape([])
        return Work(ticket, [ticket], wait_in_graph)

    def can_sum_unpacked(self, tensors: Sequence[tf.Tensor]) -> bool:
        sizes = [tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors]
        return self.size > 1 and self._reducer is not None and self._reducer.fits(sizes)

    def sum_unpacked(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The graph reads the terms straight from shared memory, and adds them itself."""
        assert self._reducer
        what = " and ".join(_allreduce_of(t.shape.num_elements(), t.dtype, "sum") for t in tensors)
        specs = [(tuple(tensor.shape), tensor.dtype.as_numpy_dtype) for tensor in tensors]
        allgather = self._reducer.make_allgather(specs, functools.partial(self._barrier, what))

        def add_up() -> list[tf.Tensor]:
            with tf.device("CPU:0"):
                dtypes = [tensor.dtype for tensor in tensors for _ in self.members]
                terms = iter(on_host(allgather, tensors, dtypes))
                each = [[next(terms) for _ in self.members] for _ in tensors]
                return [functools.reduce(operator.add, terms) for terms in each]

        totals = self._ordered(add_up, self._ring_bytes(*tensors))
        for total, tensor in zip(totals, tensors, strict=True):
            total.set_shape(tensor.shape)
        return totals

    def join_unpacked(
        self, mine: Sequence[tf.Tensor], runs: Sequence[Sequence[range]]
    ) -> list[tf.Tensor]:
        reducer, sizes = self._reducer, [each[-1].stop for each in runs]
        what = f"an all-gather of {sum(sizes):,} {mine[0].dtype.name}{self._subject}"
        barrier = functools.partial(self._barrier, what)
        assert reducer

        def allgather(arrays: list[np.ndarray], wholes: list[np.ndarray]) -> None:
            for each in zip(arrays, wholes, runs, strict=True):
                reducer.join(*each, barrier)

        specs = [tf.TensorSpec([size], x.dtype) for x, size in zip(mine, sizes, strict=True)]
        sent = (self.size - 1) * sum(map(static_bytes, mine))
        return self._ordered(lambda: filled_on_host(allgather, mine, specs), sent)

    def sum_runs_unpacked(
        self, terms: Sequence[tf.Tensor], runs: Sequence[Sequence[range]], factor: Scalar
    ) -> list[tf.Tensor]:
        reducer, sizes = self._reducer, [len(each[self.rank]) for each in runs]
        what = f"a reduce-scatter of {sum(each[-1].stop for each in runs):,}{self._subject}"
        barrier = functools.partial(self._barrier, what)
        assert reducer

        def reduce_scatter(arrays: list[np.ndarray], totals: list[np.ndarray]) -> None:
            for each in zip(arrays[1:], totals, runs, strict=True):
                reducer.sum_runs(*each, float(arrays[0]), barrier)

        specs = [tf.TensorSpec([size], x.dtype) for x, size in zip(terms, sizes, strict=True)]
        sent = sum((x.shape[0] - n) * x.dtype.size for x, n in zip(terms, sizes, strict=True))
        inputs = [tf.convert_to_tensor(factor), *terms]
        return self._ordered(lambda: filled_on_host(reduce_scatter, inputs, specs), sent)

    def sum_scaled(self, terms: Sequence[tf.Tensor], factor: Scalar) -> list[tf.Tensor]:
        reducer, count = self._reducer, sum(term.shape.num_elements() for term in terms)
        barrier = functools.partial(self._barrier, _allreduce_of(count, terms[0].dtype, "sum"))
        assert reducer

        def allreduce(arrays: list[np.ndarray], totals: list[np.ndarray]) -> None:
            for mine, total in zip(arrays[1:], totals, strict=True):
                reducer.allreduce(mine.ravel(), total.ravel(), "sum", barrier, float(arrays[0]))

        inputs, specs = (
            [tf.convert_to_tensor(factor), *terms],
            [*map(tf.TensorSpec.from_tensor, terms)],
        )
        sent = self._ring_bytes(*terms)
        return self._ordered(lambda: filled_on_host(allreduce, inputs, specs), sent)

    def broadcast(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        # In a graph, the members may differ in what they know of the shape.
        is_large = tf.executing_eagerly() and static_bytes(tensor) >= _LARGE_BROADCAST_BYTES
        if not (is_large and self.shares_memory) or tensor.dtype == tf.bool:
            return super().broadcast(tensor, root)
        flat = tf.reshape(tensor, [-1])
        edges = [flat.shape[0] * (rank > root) for rank in range(self.size + 1)]
        runs = [range(*pair) for pair in itertools.pairwise(edges)]
        with self.about(f"a broadcast from rank {self.members[root]}"):
            (whole,) = self.join_unpacked([flat if self.rank == root else flat[:0]], [runs])
        return tf.reshape(whole, tensor.shape)

    def reduce_scatter(self, flat: tf.Tensor) -> tf.Tensor:
        if not self.shares_memory:
            return super().reduce_scatter(flat)
        length = flat.shape[0] // self.size
        runs = [range(rank * length, (rank + 1) * length) for rank in range(self.size)]
        return self.sum_runs_unpacked([flat], [runs], 1.0)[0]

    def _allreduce(self, values: tf.Tensor, op: str) -> tf.Tensor:
        dtype = values.dtype

        def allreduce(mine: np.ndarray) -> np.ndarray:
            total, what = host.empty_like(mine), _allreduce_of(mine.size, dtype, op)
            if self._reducer:
                self._reducer.allreduce(mine, total, op, functools.partial(self._barrier, what))
            else:
                self._complete(what, self._allreduces(mine, total, op))
            return total

        return on_host(allreduce, [values], values.dtype)

    def _allreduces(self, mine: np.ndarray, total: np.ndarray, op: str) -> Requests:
        for chunk in chunks.slices(mine.size, mine.itemsize):
            yield self._comm.Iallreduce(mine[chunk], total[chunk], self._ops[op])

    def _broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        def broadcast(mine: np.ndarray) -> np.ndarray:
            buffer = mine if self.rank == root else host.empty_like(mine)
            what = f"a broadcast of {mine.size:,} bytes from rank {self.members[root]}"
            self._complete(what, self._broadcasts(buffer, root))
            return buffer

        return on_host(broadcast, [data], tf.uint8)

    def _broadcasts(self, buffer: np.ndarray, root: int) -> Requests:
        for chunk in chunks.slices(buffer.size):
            yield self._comm.Ibcast(buffer[chunk], root)

    def _allgather(self, data: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        def allgather(mine: np.ndarray, counts: np.ndarray) -> np.ndarray:
            joined = host.empty(counts.sum())
            what = f"an all-gather of {joined.size:,} bytes{subject}"
            self._complete(what, self._allgathers(mine, joined, counts.tolist()))
            return joined

        subject = self._subject
        return on_host(allgather, [data, counts], tf.uint8)

    def _allgathers(self, mine: np.ndarray, joined: np.ndarray, counts: list[int]) -> Requests:
        is_balanced = max(counts) <= _MAX_BLOCKS * max(min(counts), _MIN_BLOCK_BYTES)
        if is_balanced and joined.size <= chunks.MAX_BYTES:
            yield self._comm.Iallgatherv(mine, (joined, counts))
            return
        parts = np.split(joined, np.cumsum(counts[:-1]))
        parts[self.rank][:] = mine
        for root, part in enumerate(parts):
            if part.size:
                yield from self._broadcasts(part, root)

    def _gather(self, mine: np.ndarray) -> np.ndarray:
        joined = np.empty(0 if self.rank else self.size * mine.size, np.uint8)
        self._complete(f"a gather of {mine.size:,} bytes", self._gathers(mine, joined))
        return joined

    def _gathers(self, mine: np.ndarray, joined: np.ndarray) -> Requests:
        """One call for each chunk of the result, since MPI limits offsets as it does counts."""
        for chunk in chunks.slices(self.size * mine.size):
            parts = chunks.parts([mine.size] * self.size, chunk)
            own, counts = parts[self.rank], list(map(len, parts))
            yield self._comm.Igatherv(mine[own.start : own.stop], (joined[chunk], counts))

    def _alltoall(self, data: tf.Tensor) -> tf.Tensor:
        def alltoall(mine: np.ndarray) -> np.ndarray:
            theirs, what = host.empty_like(mine), f"an all-to-all of {mine.size:,} bytes{subject}"
            sent, received = (array.reshape(self.size, -1) for array in (mine, theirs))
            for chunk in chunks.slices(sent.shape[1], self.size):
                # These columns are copied only if they are not the whole.
                ours, room = (np.ascontiguousarray(rows[:, chunk]) for rows in (sent, received))
                self._complete(what, map(self._comm.Ialltoall, [ours], [room]))
                received[:, chunk] = room
            return theirs

        subject = self._subject
        return on_host(alltoall, [data], tf.uint8)

    def _isend(self, message: np.ndarray, peer: int, tag: int) -> None:
        self._progress.isend(message, (peer, tag))

    def _irecv(self, count: int, peer: int, tag: int) -> None:
        self._progress.irecv(count, (peer, tag))

    def is_ready(self, peer: int, tag: int = 0) -> bool:
        return self._progress.is_ready((peer, tag))

    def _recv(self, peer: int, tag: int) -> np.ndarray:
        sender = self.members[peer]
        self._wait(
            lambda: self._progress.is_ready((peer, tag)),
            f"a message from rank {sender}",
            lambda: [sender] if self._world.has_left(sender) else [],
        )
        return self._progress.pop((peer, tag))

    def _complete(self, what: str, calls: Requests) -> None:
        """Runs a collective, and checks that the other members are in the same one."""
        self._begin(what, calls, is_awaited=True)()

    def _begin(self, what: str, calls: Requests, is_awaited: bool = False) -> Callable[[], None]:
        """Starts a collective, and returns the function that waits for it."""
        extremes, requests = np.array([1, -1]) * _digest(what), []
        if self._reducer:
            self._barrier(what)
        else:  # a round trip may be slow, so the comparison travels beside the call
            maximum = self._ops["max"]
            requests.append(self._comm.Iallreduce(self._world.mpi.IN_PLACE, extremes, maximum))
        requests.extend(calls)
        tests = [r.Test if is_awaited else self._progress.track(r) for r in requests]
        burst = _BURST_POLLS if self._reducer else 0

        def wait() -> None:
            for is_done in tests:
                self._wait(is_done, what, self._exited_members, burst)
                if extremes.sum():
                    self._abandoned.append(requests)
                    raise self._mismatch(what)
            self._world.completed[self._key] += 1

        return wait

    def _barrier(self, what: str) -> None:
        assert self._reducer
        if not self._reducer.barrier(
            _digest(what), lambda ready: self._wait(ready, what, self._exited_members)
        ):
            raise self._mismatch(what)
        self._world.completed[self._key] += 1

    def _mismatch(self, what: str) -> MismatchError:
        calls = self.all_gather_object("the comparison of calls", what)
        other = next(index for index, call in enumerate(calls) if call != calls[0])
        return MismatchError(
            f"Rank {self.members[0]} makes {calls[0]} where rank {self.members[other]} makes "
            f"{calls[other]}. Every worker must make the same calls in the same order."
        )

    def _exited_members(self) -> list[int]:
        """The members that exited without doing the collective that this worker is in."""
        done = self._world.completed[self._key]
        notes = {rank: self._world.completed_on_leaving(rank) for rank in self.members}
        return [
            r for r, note in notes.items() if note is not None and note.get(self._key, 0) <= done
        ]

    def _wait(
        self,
        is_done: Callable[[], bool],
        what: str,
        exited: Callable[[], list[int]],
        burst: int = 0,
    ) -> None:
        """Polls until `is_done`, and `burst` more times after each sleep."""
        if is_done():
            return
        start, watch = time.monotonic(), self._world.monitor
        with watch.waiting(what):
            while not is_done():
                has_slept = self._backoff.pause(waited := time.monotonic() - start)
                if has_slept and any(is_done() for _ in range(burst)):
                    return
                if waited > LEAVING_SECONDS and (gone := exited()):
                    cause = f"Rank {gone[0]} exited while others waited for {what}."
                elif watch.is_overdue(waited, self.timeout):
                    cause = watch.timeout_message(self.timeout)
                else:
                    continue
                self._abandoned.append(is_done)  # MPI may still write to its request's buffers
                raise WorkerError(cause)


@functools.lru_cache(1024)
def _allreduce_of(size: int, dtype: tf.DType, op: str) -> str:
    return f"an all-reduce ({op}) of {size:,} {dtype.name}"


@functools.lru_cache(1024)
def _digest(call: str) -> int:
    return zlib.crc32(call.encode())
