"""The `tensorflow` transport: its collective ops, so NCCL on GPUs and a gRPC ring elsewhere."""

import concurrent.futures
import itertools
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist import internals
from tfdist.transport.base import Transport
from tfdist.transport.control import Control

_MERGE_OPS = {"sum": "Add", "min": "Min", "max": "Max", "product": "Mul"}
_LARGEST_KEY = 2**31 - 1


class TensorFlowTransport(Transport):
    """Bytes travel as int64, which every device's kernels accept, and never as an empty tensor."""

    name = "tensorflow"

    def __init__(self, control: Control, size: int, timeout: float) -> None:
        super().__init__(control.rank, size, timeout, control)
        on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._device, self._hint = ("GPU:0", "nccl") if on_gpu else ("CPU:0", "ring")
        self._lanes: dict[Any, concurrent.futures.Executor] = {}
        self._receiving: dict[int, concurrent.futures.Future[tf.Tensor]] = {}
        self._tickets = itertools.count()

    def _allreduce(self, values: tf.Tensor, op: str) -> tf.Tensor:
        wide = tf.cast(values, tf.int64) if values.dtype == tf.int32 else values
        is_padded = not values.shape.num_elements()
        total = self._run(
            tf.raw_ops.CollectiveReduceV2,
            tf.pad(wide, [[0, 1]]) if is_padded else wide,
            merge_op=_MERGE_OPS[op],
            final_op="Id",
            ordering_token=[],
        )
        return tf.cast(total[:-1] if is_padded else total, values.dtype)

    def _broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        words = self._pass_on(_to_words(data[None])[0], self.members, self.members[root])
        return _from_words(words[None], tf.size(data, tf.int64))[0]

    def _allgather(self, data: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        longest = tf.reduce_max(counts)
        words = _to_words(tf.pad(data, [[0, longest - counts[self.rank]]])[None])
        rows = self._run(tf.raw_ops.CollectiveGatherV2, words, ordering_token=[])
        rows = _from_words(self._in_member_order(rows), longest)
        return tf.concat([rows[rank, : counts[rank]] for rank in range(self.size)], 0)

    def _gathered_bytes(self, counts: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(counts)

    def _alltoall(self, data: tf.Tensor) -> tf.Tensor:
        width = tf.size(data, tf.int64) // self.size
        by_job_rank = sorted(range(self.size), key=self.members.__getitem__)
        words = tf.gather(_to_words(tf.reshape(data, [self.size, width])), by_job_rank)
        rows = self._run(tf.raw_ops.CollectiveAllToAllV2, words, ordering_token=[])
        return tf.reshape(_from_words(self._in_member_order(rows), width), [-1])

    # A transfer is a broadcast between two. That op returns only when the receiver has the data,
    # so each direction and tag has a thread in which its transfers wait, in order.

    def _send(self, data: tf.Tensor, peer: int, tag: int) -> tf.Tensor:
        def send(mine: tf.Tensor) -> bool:
            self._transfer(mine, self.rank, peer, tag)
            return True

        return tf.py_function(send, [data], tf.bool)

    def _start_receive(self, count: tf.Tensor, peer: int, tag: int) -> tf.Tensor:
        def start(count: tf.Tensor) -> int:
            ticket = next(self._tickets)
            self._receiving[ticket] = self._transfer(
                tf.zeros([count], tf.uint8), peer, self.rank, tag
            )
            return ticket

        return tf.py_function(start, [count], tf.int64)

    def _finish_receive(self, ticket: tf.Tensor) -> tf.Tensor:
        return tf.py_function(lambda t: self._receiving.pop(int(t)).result(), [ticket], tf.uint8)

    def _transfer(self, data: tf.Tensor, source: int, target: int, tag: int) -> Any:
        pair = self.members[source], self.members[target]
        lane = self.members, pair, tag

        def transfer() -> tf.Tensor:
            words = self._pass_on(_to_words(data[None])[0], pair, pair[0], lane)
            return _from_words(words[None], tf.size(data, tf.int64))[0]

        if lane not in self._lanes:
            self._lanes[lane] = concurrent.futures.ThreadPoolExecutor(1)
        return self._lanes[lane].submit(transfer)

    def _pass_on(self, words: tf.Tensor, members: Any, source: int, lane: Any = None) -> tf.Tensor:
        def receive(input: tf.Tensor, **options: Any) -> tf.Tensor:
            return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(input), T=input.dtype, **options)

        op = tf.raw_ops.CollectiveBcastSendV2 if self.members[self.rank] == source else receive
        return self._run(op, words, members=members, kind=f"broadcast {source} {lane}")

    def _run(
        self,
        op: Callable[..., tf.Tensor],
        tensor: tf.Tensor,
        members: Any = None,
        kind: str | None = None,
        **options: Any,
    ) -> tf.Tensor:
        """Runs one op, under keys that follow from what it does, not from when it was traced.

        TensorFlow remembers the shape that goes with an instance key, so the size is part of it.
        """
        members = sorted(members or self.members)
        base = _key(kind or op.__name__, options, tensor.dtype.name)

        def collective(mine: tf.Tensor) -> tf.Tensor:
            instance = tf.cast((tf.size(mine, tf.int64) + base) % _LARGEST_KEY, tf.int32)
            with tf.device(self._device):
                return op(
                    input=mine,
                    group_size=len(members),
                    group_key=_key(members),
                    instance_key=instance,
                    communication_hint=self._hint,
                    timeout_seconds=self.timeout,
                    **options,
                )

        # The ops of two workers meet only if they are in the same turn of loops with the same
        # names. In a function of its own, an op is in no loop.
        if not tf.executing_eagerly():
            return internals.out_of_line(lambda mine: tf.stop_gradient(collective(mine)))(tensor)
        return collective(tensor)

    def _in_member_order(self, rows: tf.Tensor) -> tf.Tensor:
        """TensorFlow orders a group by the job's ranks."""
        return tf.gather(rows, [sorted(self.members).index(member) for member in self.members])


def _key(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode()) % _LARGEST_KEY


def _to_words(rows: tf.Tensor) -> tf.Tensor:
    """Rows of bytes as rows of at least one int64."""
    padded = tf.pad(rows, [[0, 0], [0, 8 - tf.shape(rows)[1] % 8]])
    return tf.bitcast(tf.reshape(padded, [rows.shape[0], -1, 8]), tf.int64)


def _from_words(rows: tf.Tensor, width: Any) -> tf.Tensor:
    return tf.reshape(tf.bitcast(rows, tf.uint8), [tf.shape(rows)[0], -1])[:, :width]
