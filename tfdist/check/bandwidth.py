"""How fast a worker computes, and how fast all sum a large tensor and a small one."""

import statistics
import time
from collections.abc import Callable

import tensorflow as tf

from tfdist import internals
from tfdist.check.finding import Finding
from tfdist.comm import ProcessGroup

_LARGE, _SIDE, _REPEATS = 8 << 20, 2048, 5


def measure(group: ProcessGroup) -> Finding:
    """The bandwidth is that of each link in a ring, which NCCL's tests call the bus bandwidth."""
    (large, is_right), (small, _) = _sum(group, _LARGE), _sum(group, 1)
    mebibytes = 4 * _LARGE >> 20
    if not is_right:
        return Finding(False, f"the sum of {mebibytes} MiB is wrong.")
    rate = 2 * (group.size - 1) / group.size * 4 * _LARGE / large
    square, vector = tf.ones([_SIDE, _SIDE]), tf.ones([_LARGE])
    figures = {
        "flops": 2 * _SIDE**3 / _seconds(lambda: tf.matmul(square, square)[0]),
        "memory_bandwidth": 8 * _LARGE / _seconds(lambda: vector + 1),
    }
    figures |= {"bandwidth": rate, "latency": small} if group.size > 1 else {}
    arguments = ", ".join(f"{name}={value:.2g}" for name, value in figures.items())
    return Finding(
        True,
        f"{rate / 1e9:.3g} GB/s in a sum of {mebibytes} MiB; one number takes {1e3 * small:.2g} "
        f"ms. For `tfdist.plan`: {arguments}",
    )


def _sum(group: ProcessGroup, length: int) -> tuple[float, bool]:
    """The median seconds of an all-reduce in a graph, and whether its result is right."""
    pattern = tf.cast(tf.range(length, dtype=tf.int64) % 251, tf.float32)
    mine, allreduce = pattern + group.rank, internals.own_function(group.allreduce)
    expected = group.size * pattern + sum(range(group.size))
    return _seconds(lambda: allreduce(mine)), bool(tf.reduce_all(allreduce(mine) == expected))


def _seconds(compute: Callable[[], tf.Tensor]) -> float:
    """The median, after a first call that is not counted."""
    seconds = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        compute()[0].numpy()  # a GPU works ahead of the host
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
