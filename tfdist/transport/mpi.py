"""The `mpi` transport: non-blocking MPI calls, made from the graph through Python."""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.errors import WorkerError
from tfdist.transport.base import Transport
from tfdist.transport.mpi_world import World

_SPIN_SECONDS = 1.0  # a longer wait stops occupying its core
_PATIENCE_SECONDS = 2.0  # before a wait asks whether a worker has left


class MpiTransport(Transport):
    name = "mpi"

    def __init__(self, world: World, timeout: float) -> None:
        mpi = world.mpi
        super().__init__(world.rank, mpi.COMM_WORLD.size, timeout, world)
        self._world = world
        self._ops = {"sum": mpi.SUM, "min": mpi.MIN, "max": mpi.MAX, "product": mpi.PROD}
        self._comm = mpi.COMM_WORLD.Dup()
        self._key = "job"
        self._sending: list[Any] = []
        self._receiving: dict[int, tuple[Any, np.ndarray, int]] = {}
        self._tickets = itertools.count()

    def _join(self) -> None:
        job = self._world.mpi.COMM_WORLD
        self._comm = job.Create_group(job.group.Incl(self.members))
        self._key = str(self.members)

    def _allreduce(self, values: tf.Tensor, op: str) -> tf.Tensor:
        def allreduce(mine: np.ndarray) -> np.ndarray:
            total = np.empty_like(mine)
            self._complete(self._comm.Iallreduce(mine, total, self._ops[op]), "an all-reduce")
            return total

        return _on_host(allreduce, [values], values.dtype)

    def _broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        def broadcast(mine: np.ndarray) -> np.ndarray:
            buffer = mine if self.rank == root else np.empty_like(mine)
            self._complete(self._comm.Ibcast(buffer, root), "a broadcast")
            return buffer

        return _on_host(broadcast, [data], tf.uint8)

    def _allgather(self, data: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        def allgather(mine: np.ndarray, counts: np.ndarray) -> np.ndarray:
            joined = np.empty(counts.sum(), np.uint8)
            self._complete(self._comm.Iallgatherv(mine, [joined, counts.tolist()]), "an all-gather")
            return joined

        return _on_host(allgather, [data, counts], tf.uint8)

    def _alltoall(self, data: tf.Tensor) -> tf.Tensor:
        def alltoall(mine: np.ndarray) -> np.ndarray:
            theirs = np.empty_like(mine)
            self._complete(self._comm.Ialltoall(mine, theirs), "an all-to-all")
            return theirs

        return _on_host(alltoall, [data], tf.uint8)

    def _send(self, data: tf.Tensor, peer: int, tag: int) -> tf.Tensor:
        def send(mine: np.ndarray) -> np.bool_:
            self._sending[:] = [request for request in self._sending if not request.Test()]
            # TensorFlow may reuse the tensor's memory as soon as this returns.
            self._sending.append(self._comm.Isend(mine.copy(), peer, tag))
            return np.True_

        return _on_host(send, [data], tf.bool)

    def _start_receive(self, count: tf.Tensor, peer: int, tag: int) -> tf.Tensor:
        def start(count: np.ndarray) -> np.int64:
            ticket, buffer = next(self._tickets), np.empty(count, np.uint8)
            self._receiving[ticket] = self._comm.Irecv(buffer, peer, tag), buffer, peer
            return np.int64(ticket)

        return _on_host(start, [count], tf.int64)

    def _finish_receive(self, ticket: tf.Tensor) -> tf.Tensor:
        def finish(ticket: np.ndarray) -> np.ndarray:
            request, buffer, peer = self._receiving.pop(int(ticket))
            sender = self.members[peer]
            what = f"a tensor from rank {sender}"
            self._wait(request, what, lambda: [sender] if self._world.has_left(sender) else [])
            return buffer

        return _on_host(finish, [ticket], tf.uint8)

    def _complete(self, request: Any, what: str) -> None:
        self._wait(request, what, self._deserters)
        self._world.completed[self._key] += 1

    def _deserters(self) -> list[int]:
        """The members that exited without doing the collective that this worker is in."""
        done = self._world.completed[self._key]
        notes = {rank: self._world.completed_on_leaving(rank) for rank in self.members}
        return [
            r for r, note in notes.items() if note is not None and note.get(self._key, 0) <= done
        ]

    def _wait(self, request: Any, what: str, deserters: Callable[[], list[int]]) -> None:
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited < min(_SPIN_SECONDS, self.timeout):
                os.sched_yield()  # workers may outnumber the cores
                continue
            time.sleep(1e-4)
            if waited > _PATIENCE_SECONDS and (gone := deserters()):
                self._fail(request, f"Rank {gone[0]} exited while others waited for {what}.")
            if waited > self.timeout:
                self._fail(
                    request, f"No answer to {what} within the timeout of {self.timeout:g} s."
                )

    def _fail(self, request: Any, cause: str) -> None:
        self._sending.append(request)  # MPI may still write to its buffers
        raise WorkerError(f"{cause} Every worker must make the same calls in the same order.")


def _on_host(function: Callable[..., Any], inputs: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    if tf.executing_eagerly():
        return tf.convert_to_tensor(function(*(tensor.numpy() for tensor in inputs)), dtype)
    return tf.numpy_function(function, inputs, dtype, name=function.__name__)
