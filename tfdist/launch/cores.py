"""Shares this host's cores among its workers."""

import contextlib
import math
import os
import platform
from pathlib import Path


def take_share(rank: int, workers: int) -> dict[str, str]:
    """Pins this process, and so its children. Returns their `thread_variables`."""
    cores = available()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share(cores, rank, workers))
        # A thread that is woken need not displace its waker: that costs switches on one core, and
        # makes the tuner of tf.data miss its signal to stop.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return thread_variables(len(cores), workers)


def prefer_fast_kernels() -> None:
    """Call it before TensorFlow loads, which leaves oneDNN off on all but recent x86 processors."""
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        # Otherwise it sets up the kernel of each convolution's gradient anew at every step.
        os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "0")


def available() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def share(cores: list[int], rank: int, workers: int) -> list[int]:
    """An equal run of cores for each worker; all of them where there are too few to split."""
    each = len(cores) // workers
    return cores[rank * each : (rank + 1) * each] or cores


def thread_variables(cores: int, workers: int) -> dict[str, str]:
    """The environment that sizes a worker's thread pools to its share."""
    threads = max(1, min(cores, _quota() or cores) // workers)
    return {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(min(threads, 2)),
    }


def _quota() -> int | None:
    """The cores' worth of time that a container allows, which can be far below what it shows."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return None
