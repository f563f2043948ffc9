"""Shares this host's cores among its workers."""

import contextlib
import itertools
import math
import os
import platform
from pathlib import Path
from typing import NamedTuple

from tfdist.runtime import cgroups
from tfdist.runtime.launch import topology
from tfdist.runtime.launch.topology import Core, Node


class Plan(NamedTuple):
    """How a host's workers use its CPUs.

    Attributes:
        cpus: Those that each worker may run on.
        threads: The size of a worker's thread pool. It is the same for all, because the order of
            a sum depends on it, and replicas must compute the same update bit for bit.
    """

    cpus: list[list[int]]
    threads: int


def take_share(rank: int, workers: int) -> dict[str, str]:
    """Pins this process, and so its children. Returns the variables that size thread pools."""
    cpus, threads = plan(available(), workers)
    pin(cpus[rank])
    return {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(min(threads, 2)),
    }


def pin(cpus: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
        # A thread that is woken need not displace its waker: that costs switches on one core, and
        # makes the tuner of tf.data miss its signal to stop.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def prefer_fast_kernels() -> None:
    """Turns on oneDNN, which older x86 CPUs lack by default. Call it before TensorFlow loads."""
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        # Otherwise it sets up the kernel of each convolution's gradient anew at every step.
        os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "0")


def available() -> list[int]:
    """The CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def plan(cpus: list[int], workers: int, root: Path = cgroups.ROOT) -> Plan:
    """Gives out all of `cpus`, in whole cores and within NUMA nodes where it can.

    A worker gets one thread for each physical core of the smallest share, within its part of the
    cgroup's quota. Hyperthreads share a core's vector units, so they are left to input and MPI.
    """
    nodes = topology.nodes(cpus, root)
    cores = sum(map(len, nodes))
    if workers > cores:  # then a core's hyperthreads go to different workers
        nodes = [[[cpu] for core in node for cpu in core] for node in nodes]
    shares = _shares(nodes, workers)
    usable = min(cores, math.ceil(cgroups.cpu_quota(root) or cores))
    threads = max(1, min(usable // workers, *map(len, shares)))
    return Plan([sorted(itertools.chain(*share)) for share in shares], threads)


def _shares(nodes: list[Node], workers: int) -> list[list[Core]]:
    counts = [0] * len(nodes)
    for _ in range(workers):  # each goes where its share is largest
        counts[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (counts[i] + 1))] += 1
    if not all(counts):  # rather than leave a node idle, some workers span two
        return _runs(list(itertools.chain(*nodes)), workers)
    return [run for node, count in zip(nodes, counts, strict=True) for run in _runs(node, count)]


def _runs(cores: list[Core], workers: int) -> list[list[Core]]:
    """Consecutive cores for each worker, larger shares first. If there are too few, all share."""
    each, extra = divmod(len(cores), workers)
    edges = [rank * each + min(rank, extra) for rank in range(workers + 1)]
    return [cores[start:stop] if each else cores for start, stop in itertools.pairwise(edges)]
