"""Starts PyTorch's workers on this host: Gloo on loopback, and one pinned thread each."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def run(size: int, work: Callable[..., None], *arguments: Any) -> None:
    """Calls `work(rank, *arguments)` on each."""
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_join, (size, f"{scratch}/store", work, arguments), size)


def _join(rank: int, size: int, store: str, work: Callable[..., None], arguments: Any) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as TensorFlow does
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=30), size, rank)
    work(rank, *arguments)
    dist.destroy_process_group()
