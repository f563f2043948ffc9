"""The `tensorflow` transport: its collective ops, so NCCL on GPUs and a gRPC ring elsewhere."""

import collections
import concurrent.futures
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.control.channel import Control
from tfdist.control.watch import PATIENCE
from tfdist.errors import WorkerError
from tfdist.transport.base import Transport

_MERGE_OPS = {"sum": "Add", "min": "Min", "max": "Max", "product": "Mul"}
_NAMES = {
    "collective_reduce_v2": "an all-reduce",
    "collective_gather_v2": "an all-gather",
    "collective_all_to_all_v2": "an all-to-all",
} | {theirs: ours for ours, theirs in _MERGE_OPS.items()}
_LARGEST_KEY = 2**31 - 1


class TensorFlowTransport(Transport):
    """Bytes travel as int64, which every device's kernels accept, and never as an empty tensor."""

    name = "tensorflow"
    overlaps = True

    def __init__(self, control: Control, timeout: float) -> None:
        super().__init__(control.rank, control.size, timeout, control)
        self._watch = control.watch
        self._calls: dict[int, str] = {}  # what each key stands for
        with tf.init_scope(), tf.device("CPU:0"):
            self._latest = graph.scratch([0, 0, 0], tf.int64)  # starts and ends so far, key, size
        self._watch.in_graph = self._open_call
        on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._device, self._hint = ("GPU:0", "nccl") if on_gpu else ("CPU:0", "ring")
        self._lanes: dict[Any, concurrent.futures.Executor] = {}
        self._inbox: dict[Any, collections.deque[concurrent.futures.Future[np.ndarray]]]
        self._inbox = collections.defaultdict(collections.deque)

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

    # A message is two broadcasts between two: its length, then its bytes. That op returns only when
    # the receiver has the data, so each direction and tag has a thread in which they queue.

    def _post(self, message: np.ndarray, peer: int, tag: int) -> None:
        self._transfer(message.view(np.int64), self.rank, peer, tag)

    def _expect(self, count: int, peer: int, tag: int) -> None:
        arrivals = (self._transfer(None, peer, self.rank, tag) for _ in range(count))
        self._inbox[self.members, peer, tag].extend(arrivals)

    def _take(self, peer: int, tag: int) -> np.ndarray:
        arrival, start = self._inbox[self.members, peer, tag].popleft(), time.monotonic()
        what = f"a message from rank {self.members[peer]}"
        with self._watch.waiting(what):
            while not concurrent.futures.wait([arrival], 0.1).done:
                if self._watch.is_overdue(time.monotonic() - start, self.timeout):
                    raise WorkerError(self._watch.no_answer(self.timeout))
        if error := arrival.exception():
            raise WorkerError(f"The wait for {what} failed: {error}")
        return arrival.result()

    def _transfer(self, words: np.ndarray | None, source: int, target: int, tag: int) -> Any:
        pair = self.members[source], self.members[target]
        lane = self.members, pair, tag

        def pass_on(mine: Any) -> np.ndarray:
            with tf.device("CPU:0"):
                return self._pass_on(tf.convert_to_tensor(mine), pair, pair[0], lane).numpy()

        def transfer() -> np.ndarray:
            (length,) = pass_on(np.array([0 if words is None else len(words)], np.int64))
            return pass_on(np.empty(length, np.int64) if words is None else words).view(np.uint8)

        if lane not in self._lanes:
            self._lanes[lane] = concurrent.futures.ThreadPoolExecutor(1)
        return self._lanes[lane].submit(transfer)

    def _pass_on(self, words: tf.Tensor, members: Any, source: int, lane: Any = None) -> tf.Tensor:
        def receive(input: tf.Tensor, **options: Any) -> tf.Tensor:
            return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(input), T=input.dtype, **options)

        op = tf.raw_ops.CollectiveBcastSendV2 if self.members[self.rank] == source else receive
        return self._run(
            op, words, members=members, kind=f"broadcast {source} {lane}", on_cpu=bool(lane)
        )

    def _run(
        self,
        op: Callable[..., tf.Tensor],
        tensor: tf.Tensor,
        members: Any = None,
        kind: str | None = None,
        on_cpu: bool = False,
        **options: Any,
    ) -> tf.Tensor:
        """Runs one op, under keys that follow from what it does, not from when it was traced.

        TensorFlow remembers the shape that goes with an instance key, so the size is part of it.
        """
        members = sorted(members or self.members)
        base = _key(kind or op.__name__, options, tensor.dtype.name)
        # NCCL deadlocks when threads start their transfers in different orders on two workers.
        device, hint = ("CPU:0", "ring") if on_cpu else (self._device, self._hint)

        def noted(mine: tf.Tensor) -> tf.Tensor:
            """The op runs without Python, so a variable tells the watch what it waits for."""
            count = self._latest[0]
            start = self._latest.assign(
                [count + 1, base, tf.size(mine, tf.int64)], read_value=False
            )
            with tf.control_dependencies([] if start is None else [start]):
                result = collective(mine)
            with tf.control_dependencies([result]):
                self._latest.assign([count + 2, 0, 0], read_value=False)
            return result

        def collective(mine: tf.Tensor) -> tf.Tensor:
            instance = tf.cast((tf.size(mine, tf.int64) + base) % _LARGEST_KEY, tf.int32)
            with tf.device(device):
                return op(
                    input=mine,
                    group_size=len(members),
                    group_key=_key(members, device),
                    instance_key=instance,
                    communication_hint=hint,
                    name=None if on_cpu else self._label(),
                    timeout_seconds=(PATIENCE + 1) * self.timeout,  # the watch comes first
                    **options,
                )

        # The ops of two workers meet only if they are in the same turn of loops with the same
        # names. In a function of its own, an op is in no loop.
        if on_cpu:
            return collective(tensor)
        how = f" ({_NAMES[options['merge_op']]})" if "merge_op" in options else ""
        self._calls[base] = (
            f"{_NAMES.get(op.__name__, 'a broadcast')}{how} of {{:,}} {tensor.dtype.name}"
        )
        if tf.executing_eagerly():
            return noted(tensor)
        return internals.out_of_line(lambda mine: tf.stop_gradient(noted(mine)))(tensor)

    def _open_call(self) -> tuple[int, str] | None:
        count, key, size = self._latest.numpy().tolist()
        return (count, self._calls[key].format(size)) if key in self._calls else None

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
