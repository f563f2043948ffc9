"""The `mpi` transport: non-blocking MPI calls, made from the graph through Python."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.control.channel import LEAVING_SECONDS
from tfdist.control.mpi import World
from tfdist.errors import MismatchError, WorkerError
from tfdist.transport.base import Transport, on_host
from tfdist.transport.mpi_courier import Courier
from tfdist.transport.pacer import Pacer


class MpiTransport(Transport):
    name = "mpi"

    def __init__(self, world: World, timeout: float) -> None:
        mpi = world.mpi
        super().__init__(world.rank, mpi.COMM_WORLD.size, timeout, world)
        self._world = world
        self._ops = {"sum": mpi.SUM, "min": mpi.MIN, "max": mpi.MAX, "product": mpi.PROD}
        self._comm = mpi.COMM_WORLD.Dup()
        self._key = "job"
        self._courier = Courier(mpi, self._comm)
        self._pacer = Pacer()
        self._abandoned: list[Any] = []

    def _join(self) -> None:
        job = self._world.mpi.COMM_WORLD
        self._comm = job.Create_group(job.group.Incl(self.members))
        self._key = str(self.members)
        self._courier = Courier(self._world.mpi, self._comm)

    def _allreduce(self, values: tf.Tensor, op: str) -> tf.Tensor:
        def allreduce(mine: np.ndarray) -> np.ndarray:
            total = np.empty_like(mine)
            what = f"an all-reduce ({op}) of {mine.size:,} {mine.dtype}"
            self._complete(what, self._comm.Iallreduce, mine, total, self._ops[op])
            return total

        return on_host(allreduce, [values], values.dtype)

    def _broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        def broadcast(mine: np.ndarray) -> np.ndarray:
            buffer = mine if self.rank == root else np.empty_like(mine)
            what = f"a broadcast of {mine.size:,} bytes from rank {self.members[root]}"
            self._complete(what, self._comm.Ibcast, buffer, root)
            return buffer

        return on_host(broadcast, [data], tf.uint8)

    def _allgather(self, data: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        def allgather(mine: np.ndarray, counts: np.ndarray) -> np.ndarray:
            joined = np.empty(counts.sum(), np.uint8)
            what = f"an all-gather of {joined.size:,} bytes"
            self._complete(what, self._comm.Iallgatherv, mine, [joined, counts.tolist()])
            return joined

        return on_host(allgather, [data, counts], tf.uint8)

    def _collect(self, mine: np.ndarray) -> np.ndarray:
        joined = np.empty(0 if self.rank else self.size * mine.size, np.uint8)
        what = f"a gather of {mine.size:,} bytes"
        self._complete(what, self._comm.Igather, mine, None if self.rank else joined)
        return joined

    def _alltoall(self, data: tf.Tensor) -> tf.Tensor:
        def alltoall(mine: np.ndarray) -> np.ndarray:
            theirs = np.empty_like(mine)
            self._complete(
                f"an all-to-all of {mine.size:,} bytes", self._comm.Ialltoall, mine, theirs
            )
            return theirs

        return on_host(alltoall, [data], tf.uint8)

    def _post(self, message: np.ndarray, peer: int, tag: int) -> None:
        self._courier.post(message, (peer, tag))

    def _expect(self, count: int, peer: int, tag: int) -> None:
        self._courier.expect(count, (peer, tag))

    def has_message(self, peer: int, tag: int = 0) -> bool:
        return self._courier.has((peer, tag))

    def _take(self, peer: int, tag: int) -> np.ndarray:
        sender = self.members[peer]
        self._wait(
            lambda: self._courier.has((peer, tag)),
            f"a message from rank {sender}",
            lambda: [sender] if self._world.has_left(sender) else [],
        )
        return self._courier.take((peer, tag))

    def _complete(self, what: str, start: Callable[..., Any], *arguments: Any) -> None:
        """Makes a collective call, and compares it with the other members' while it runs."""
        digest = zlib.crc32(what.encode())
        extremes = np.array([digest, -digest])
        check = self._comm.Iallreduce(self._world.mpi.IN_PLACE, extremes, self._ops["max"])
        request = start(*arguments)
        self._wait(check.Test, what, self._deserters)
        if extremes.sum():
            self._abandoned.append(request)
            calls = self.share("the comparison of calls", what)
            other = next(index for index, call in enumerate(calls) if call != calls[0])
            raise MismatchError(
                f"Rank {self.members[0]} makes {calls[0]} where rank {self.members[other]} makes "
                f"{calls[other]}. Every worker must make the same calls in the same order."
            )
        self._wait(request.Test, what, self._deserters)
        self._world.completed[self._key] += 1

    def _deserters(self) -> list[int]:
        """The members that exited without doing the collective that this worker is in."""
        done = self._world.completed[self._key]
        notes = {rank: self._world.completed_on_leaving(rank) for rank in self.members}
        return [
            r for r, note in notes.items() if note is not None and note.get(self._key, 0) <= done
        ]

    def _wait(
        self, is_done: Callable[[], bool], what: str, deserters: Callable[[], list[int]]
    ) -> None:
        if is_done():
            return
        start, watch = time.monotonic(), self._world.watch
        with watch.waiting(what):
            while not is_done():
                self._pacer.pause(waited := time.monotonic() - start)
                if waited > LEAVING_SECONDS and (gone := deserters()):
                    cause = f"Rank {gone[0]} exited while others waited for {what}."
                elif watch.is_overdue(waited, self.timeout):
                    cause = watch.no_answer(self.timeout)
                else:
                    continue
                self._abandoned.append(is_done)  # MPI may still write to its request's buffers
                raise WorkerError(cause)
