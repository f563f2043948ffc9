"""The interface of all transports, with the ordering and the byte count that they share."""

import contextlib
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import tensorflow as tf

from tfdist import graph
from tfdist.comm import chunks, messages, work
from tfdist.comm.host import HostFunction, on_host
from tfdist.comm.packing import count_elements, from_bytes, reshape_like, to_bytes
from tfdist.comm.work import Work
from tfdist.errors import UsageError
from tfdist.overrides import override
from tfdist.runtime.control.channel import Control
from tfdist.types import Count, Scalar

#: Callers may choose lower tags themselves. MPI guarantees no higher ones.
_GATHER_TAG, _FREE_TAGS = 9_999, range(10_000, 2**15)

T = TypeVar("T")


class ProcessGroup:
    """Moves tensors among a group of workers, eagerly or from inside a graph.

    Every member makes the same collective calls in the same order, with equal shapes. A transport
    subclasses this and implements the methods at the end, which see flat tensors: numbers to
    reduce, or bytes to move. This class itself is the group of a job with one worker.

    Point-to-point messages go through the host and do not block: `isend`, `irecv`, `recv`. NCCL
    cannot send in the background, so it also has the blocking `send_on_device` and
    `recv_on_device`, which keep tensors on the GPU.

    Attributes:
        name: The transport's name.
        members: The job's ranks of the workers in this group.
        rank: This worker's position among them.
        timeout: The longest wait for another worker, in seconds.
        control: The job's control channel, if there is another worker.
        ranks_per_replica: More than 1 in a group that joins one stage of several pipelines.
        overlaps: Whether bytes can move while the worker computes. In shared memory they cannot,
            since the worker's own cores copy them.
        keeps_on_device: Whether tensors go from GPU to GPU, and `send_on_device` is available.
    """

    name = "local"
    overlaps = False
    keeps_on_device = False
    ranks_per_replica = 1
    _counting = True
    _subject = ""
    _own_bytes: tf.Variable | None = None

    def __init__(self, rank: int, size: int, timeout: float, control: Control | None) -> None:
        self.members = tuple(range(size))
        self.rank = rank
        self.timeout = timeout
        self.control = control
        self._groups: dict[tuple[int, ...], ProcessGroup] = {self.members: self}
        self._tags = itertools.cycle(_FREE_TAGS)
        self._bytes_sent = graph.counter(0, tf.int64)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def shares_memory(self) -> bool:
        """Whether `sum_scaled`, `join_unpacked` and `sum_runs_unpacked` are available."""
        return False

    @property
    def bytes_sent(self) -> int:
        """This worker's payload so far, in all groups. A ring is assumed for collectives."""
        return int(self._bytes_sent.numpy())

    @property
    def bytes_metered(self) -> int:
        """The part of `bytes_sent` that this group sent, if it was made by `metered`."""
        return 0 if self._own_bytes is None else int(self._own_bytes.numpy())

    def metered(self) -> Self:
        """A copy of this group that also counts its bytes separately."""
        group = copy.copy(self)
        group._own_bytes = graph.counter(0, tf.int64)
        return group

    def allreduce(self, tensor: tf.Tensor, op: str = "sum") -> tf.Tensor:
        """The `sum`, `min`, `max` or `product` of a 32- or 64-bit tensor over the group."""
        if self.size == 1:
            return tensor
        if chunks.is_large(tensor):
            return chunks.apply(lambda chunk: self.allreduce(chunk, op), tensor)
        flat = tf.reshape(tensor, [-1])
        sent = self._ring_bytes(flat)
        return reshape_like(self._ordered(lambda: self._allreduce(flat, op), sent), tensor)

    def can_sum_unpacked(self, tensors: Sequence[tf.Tensor]) -> bool:
        """Whether `sum_unpacked` accepts these tensors. Their shapes must be static."""
        return False

    def sum_unpacked(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """All-reduces a few tensors in one call, without packing them into a bucket first."""
        raise NotImplementedError

    def sum_scaled(self, terms: Sequence[tf.Tensor], factor: Scalar) -> list[tf.Tensor]:
        """The sums of `factor * term` for large tensors, which are neither packed nor copied."""
        raise NotImplementedError

    def join_unpacked(
        self, mine: Sequence[tf.Tensor], runs: Sequence[Sequence[range]]
    ) -> list[tf.Tensor]:
        """`shards.join`, without packing the vectors into a message first."""
        raise NotImplementedError

    def sum_runs_unpacked(
        self, terms: Sequence[tf.Tensor], runs: Sequence[Sequence[range]], factor: Scalar
    ) -> list[tf.Tensor]:
        """`shards.sum_runs`, without packing the vectors into a message first."""
        raise NotImplementedError

    def largest(self, number: int) -> int:
        """The maximum of a Python integer over the group, such as a stop flag. Eager only."""
        if self.size == 1:
            return number
        with self.on_cpu():
            return int(self._allreduce(tf.constant([number]), "max").numpy()[0])

    # These three go on while the worker computes. TensorFlow's own ops do that anyway.

    def iallreduce(self, flat: tf.Tensor) -> Work[tf.Tensor]:
        return _as_work(flat, self.allreduce(flat))

    def ireduce_scatter(self, flat: tf.Tensor) -> Work[tf.Tensor]:
        return _as_work(flat, self.reduce_scatter(flat))

    def iallgather(self, flat: tf.Tensor, sizes: Sequence[int]) -> Work[tf.Tensor]:
        joined = self.allgather(flat, tf.constant(sizes))
        return _as_work(flat, tf.ensure_shape(joined, [sum(sizes)]))

    def reduce_scatter(self, flat: tf.Tensor) -> tf.Tensor:
        """For member i, the i-th of `size` equal pieces of the sum of a 32- or 64-bit vector."""
        return tf.add_n(tf.split(self.alltoall(flat), self.size))

    def broadcast(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        """The root's tensor."""
        if self.size == 1:
            return tensor
        if chunks.is_large(tensor):
            return chunks.apply(lambda chunk: self.broadcast(chunk, root), tensor)
        data = to_bytes(tensor)
        sent = _byte_count(data, times=self.size - 1) if self.rank == root else 0
        received = self._ordered(lambda: self._broadcast(data, root), sent)
        return reshape_like(from_bytes(received, tensor.dtype), tensor)

    def allgather(self, tensor: tf.Tensor, sizes: tf.Tensor | None = None) -> tf.Tensor:
        """All members' elements in one vector. `sizes` has their counts, if these differ."""
        if self.size == 1:
            return tf.reshape(tensor, [-1])
        if known := _large_sizes(tensor, sizes, self.size):
            return self._allgather_in_chunks(tf.reshape(tensor, [-1]), known)
        data, count = to_bytes(tensor), count_elements(tensor)
        with graph.on_cpu():
            each = [count] * self.size if sizes is None else tf.cast(sizes, tf.int64)
            counts = tf.convert_to_tensor(each, tf.int64) * tensor.dtype.size
            sent = (self.size - 1) * self._gathered_bytes(counts)
        return from_bytes(self._ordered(lambda: self._allgather(data, counts), sent), tensor.dtype)

    def gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """As `allgather`, but only the first member receives. The others get zeros."""
        if self.size == 1:
            return tf.reshape(tensor, [-1])
        data = to_bytes(tensor)
        sent = _byte_count(data) if self.rank else 0
        joined = self._ordered(lambda: on_host(self._gather, [data], tf.uint8), sent)
        if self.rank:
            return tf.zeros([self.size * tf.size(tensor)], tensor.dtype)
        return from_bytes(joined, tensor.dtype)

    def alltoall(self, tensor: tf.Tensor) -> tf.Tensor:
        """Sends the i-th of `size` equal pieces to member i, and returns the pieces received."""
        if self.size == 1:
            return tensor
        if chunks.is_large(tensor):
            return chunks.apply(self.alltoall, tensor, pieces=self.size)
        data, count = to_bytes(tensor), _byte_count(tensor)
        with graph.on_cpu():
            sent = count // self.size * (self.size - 1)
        received = self._ordered(lambda: self._alltoall(data), sent)
        return reshape_like(from_bytes(received, tensor.dtype), tensor)

    def isend(self, tensors: Sequence[tf.Tensor], peer: int, tag: int = 0) -> None:
        """Starts sending the tensors as one message. Messages with one tag arrive in order."""
        self._require_peer(peer)

        def isend(*arrays: np.ndarray) -> np.bool_:
            self._isend(messages.encode([np.asarray(array) for array in arrays]), peer, tag)
            return np.True_

        self._ordered(lambda: on_host(isend, tensors, tf.bool), _byte_count(*tensors))

    def irecv(self, count: Count, peer: int, tag: int = 0) -> None:
        """Starts receiving the next `count` messages from `peer`. `recv` then returns each."""
        self._require_peer(peer)

        def irecv(count: np.ndarray) -> np.bool_:
            self._irecv(int(count), peer, tag)
            return np.True_

        self.call_on_host(irecv, [tf.convert_to_tensor(count)], tf.bool)

    def recv(self, specs: Sequence[tf.TensorSpec], peer: int, tag: int = 0) -> list[tf.Tensor]:
        """Waits for the next message that `irecv` asked for. `specs` may leave shapes open."""
        dtypes = [spec.dtype for spec in specs]

        def recv() -> list[np.ndarray]:
            return messages.decode(self._recv(peer, tag), [d.as_numpy_dtype for d in dtypes])

        tensors = self._ordered(lambda: on_host(recv, [], dtypes), 0, "waiting")
        for tensor, spec in zip(tensors, specs, strict=True):
            tensor.set_shape(spec.shape)
        return tensors

    def recv_array(self, dtype: tf.DType, peer: int, tag: int = 0) -> np.ndarray:
        """`irecv` and `recv` of a message with one array, for Python code."""
        self._irecv(1, peer, tag)
        return messages.decode(self._recv(peer, tag), [dtype.as_numpy_dtype])[0]

    def is_ready(self, peer: int, tag: int = 0) -> bool:
        """Whether `recv` would return at once. Only the `mpi` transport can tell."""
        raise NotImplementedError

    def send_on_device(
        self, tensors: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec], peer: int
    ) -> None:
        """Blocks until `peer` calls `recv_on_device` with the same `specs`."""
        for tensor, spec in zip(tensors, specs, strict=True):
            self._send_or_recv(tensor, spec, self.rank, peer)

    def recv_on_device(self, specs: Sequence[tf.TensorSpec], peer: int) -> list[tf.Tensor]:
        """Blocks until `peer` calls `send_on_device`. `specs` may leave dimensions open."""
        return [self._send_or_recv(None, spec, peer, self.rank) for spec in specs]

    def call_on_host(
        self, function: HostFunction, inputs: Sequence[tf.Tensor], dtype: tf.DType
    ) -> tf.Tensor:
        """Calls a function on arrays, in order with the collectives. It may send and receive."""
        return self._ordered(lambda: on_host(function, inputs, dtype), 0)

    def new_tag(self) -> int:
        """A tag that nothing else uses. All members ask for theirs in the same order."""
        return next(self._tags)

    def set_timeout(self, seconds: float) -> None:
        """Sets the timeout of the job and of all its groups."""
        for group in self._groups.values():
            group.timeout = seconds
        if self.control:
            self.control.monitor.timeout = seconds

    def all_gather_object(self, topic: str, value: object = None) -> list[Any]:
        """Every member's JSON `value`, over the control channel. `topic` names it in errors."""
        if self.control is None or self.size == 1:
            return [value]
        return self.control.all_gather_object(topic, value, self.members, self.timeout)

    def subgroup(self, members: Sequence[int]) -> "ProcessGroup":
        """The group of some of the job's ranks. All of them must make the first call together."""
        members, me = tuple(members), self.members[self.rank]
        if members not in self._groups:
            job = range(max(map(len, self._groups)))
            if me not in members or len(set(members) & set(job)) != len(members):
                raise UsageError(
                    f"A group lists distinct ranks from 0 to {len(job) - 1}, and only its members "
                    f"use it. Rank {me} was given {list(members)}."
                )
            group = copy.copy(self)
            group.members, group.rank = members, members.index(me)
            group._tags, group._own_bytes = itertools.cycle(_FREE_TAGS), None
            group.all_gather_object(f"the first collective of group {list(members)}")
            if group.size > 1:
                group._join()
            self._groups[members] = group
        return self._groups[members]

    def on_cpu(self) -> contextlib.AbstractContextManager[None]:
        """As `graph.on_cpu`, but it also moves collectives there. All members must use it."""
        return graph.on_cpu()

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keeps bookkeeping (batch sizes, metrics, stop flags, input) out of `bytes_sent`."""
        with override(self, "_counting", False):
            yield

    def about(self, subject: str) -> contextlib.AbstractContextManager[None]:
        """In here a gather or a scatter matches only those of members with the same `subject`."""
        return override(self, "_subject", f" for {subject}")

    def _allgather_in_chunks(self, flat: tf.Tensor, sizes: list[int]) -> tf.Tensor:
        def chunk(root: int, run: slice) -> tf.Tensor:
            return flat[run] if root == self.rank else tf.zeros([run.stop - run.start], flat.dtype)

        runs = [(i, run) for i, n in enumerate(sizes) for run in chunks.slices(n, flat.dtype.size)]
        return tf.concat([self.broadcast(chunk(root, run), root) for root, run in runs], 0)

    def _send_or_recv(
        self, tensor: tf.Tensor | None, spec: tf.TensorSpec, source: int, target: int
    ) -> tf.Tensor:
        """Either end of a blocking message. If the shape is not static, it is sent first."""

        def transfer(mine: tf.Tensor) -> tf.Tensor:
            if chunks.is_large(mine):
                return chunks.apply(transfer, mine)
            data = to_bytes(mine)
            sent = _byte_count(data) if self.rank == source else 0
            received = self._ordered(lambda: self._transfer(data, source, target), sent, "waiting")
            return reshape_like(from_bytes(received, mine.dtype), mine)

        shape = spec.shape
        if not shape.is_fully_defined():
            known = None if tensor is None else tf.shape(tensor)
            shape_spec = tf.TensorSpec([shape.rank], tf.int32)
            with self.uncounted():
                shape = self._send_or_recv(known, shape_spec, source, target)
        with self.on_cpu() if spec.dtype in graph.ON_HOST else contextlib.nullcontext():
            mine = tf.zeros(shape, spec.dtype) if tensor is None else tensor
            return tf.ensure_shape(transfer(mine), spec.shape)

    def _ordered(self, operation: Callable[[], T], sent: Count, phase: str = "exchange") -> T:
        """Runs `operation` after all earlier ones, and counts its bytes.

        A graph orders only the ops that share a resource. Writing the counter on both sides of
        each operation chains them all, also across conditionals, loops and nested functions.
        """
        sent = sent if self._counting else 0
        if self._own_bytes is not None:
            self._own_bytes.assign_add(sent, read_value=False)
        before = self._bytes_sent.assign_add(sent, read_value=False)
        if tf.executing_eagerly():
            return operation()
        with tf.control_dependencies([before]), tf.name_scope(self._label(phase)):
            result = operation()
        with tf.control_dependencies(tf.nest.flatten(result)):
            self._bytes_sent.assign_add(0, read_value=False)
        return result

    def _label(self, phase: str = "exchange") -> str:
        """Part of an op's name, from which the profiler reads its phase and its group."""
        return f"{phase}_{zlib.crc32(str(self.members).encode())}"

    def _ring_bytes(self, *tensors: tf.Tensor) -> Count:
        """This worker's share of the bytes of an all-reduce."""
        total = _byte_count(*tensors, times=2 * (self.size - 1))
        with graph.on_cpu():
            return (total + self.size - 1 - self.rank) // self.size

    def _gathered_bytes(self, counts: tf.Tensor) -> tf.Tensor:
        """The bytes that this worker sends to each other member in an all-gather."""
        return counts[self.rank]

    def _require_peer(self, peer: int) -> None:
        if peer == self.rank or peer not in range(self.size):
            raise UsageError(f"Rank {self.rank} of {self.size} has no peer {peer!r}.")

    # What a transport implements.

    def _join(self) -> None:
        """Sets up a new subgroup. All its members call this together."""

    def _allreduce(self, values: tf.Tensor, op: str) -> tf.Tensor:
        raise NotImplementedError

    def _broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        raise NotImplementedError

    def _transfer(self, data: tf.Tensor, source: int, *targets: int) -> tf.Tensor:
        """A broadcast that only these members call. `send_on_device` alone needs it."""
        raise NotImplementedError

    def _allgather(self, data: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _gather(self, mine: np.ndarray) -> np.ndarray:
        """Gathers on the first member. By default the others send it a message each."""
        if self.rank:
            self._isend(messages.encode([mine]), 0, _GATHER_TAG)
            return mine[:0]
        theirs = [self.recv_array(tf.uint8, peer, _GATHER_TAG) for peer in range(1, self.size)]
        return np.concatenate([mine, *theirs])

    def _alltoall(self, data: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _isend(self, message: np.ndarray, peer: int, tag: int) -> None:
        raise NotImplementedError

    def _irecv(self, count: int, peer: int, tag: int) -> None:
        raise NotImplementedError

    def _recv(self, peer: int, tag: int) -> np.ndarray:
        raise NotImplementedError


def _as_work(given: tf.Tensor, result: tf.Tensor) -> Work[tf.Tensor]:
    return work.of_ops(given, [result]).then(lambda results: results[0])


def _large_sizes(tensor: tf.Tensor, sizes: tf.Tensor | None, members: int) -> list[int]:
    """The sizes of an all-gather, if one of them is known not to fit a message."""
    if sizes is None:
        return [tensor.shape.num_elements()] * members if chunks.is_large(tensor) else []
    known = tf.get_static_value(sizes)
    is_large = known is not None and int(max(known)) * tensor.dtype.size > chunks.MAX_BYTES
    return known.tolist() if is_large else []


def _byte_count(*tensors: tf.Tensor, times: int = 1) -> Count:
    counts = list(map(count_elements, tensors))
    with graph.on_cpu():
        return sum(n * (times * t.dtype.size) for n, t in zip(counts, tensors, strict=True))
