"""PyTorch's side of `benchmarks.slow_link`: DDP as in `peer_torch`, with its communication hooks.

Its PowerSGD has the rank and the dense first steps of ours, error feedback and a warm start.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional

from benchmarks import namespaces
from benchmarks.peer_torch import network, read
from benchmarks.slow_link import BATCH_SIZE, EVAL_EVERY, LEARNING_RATE, TIMED, WARMUP


def hooked(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    layers = network("lenet")
    for layer in layers:  # Keras's initial weights
        if hasattr(layer, "weight"):
            torch.nn.init.xavier_uniform_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
    model = torch.nn.parallel.DistributedDataParallel(
        layers.to(memory_format=torch.channels_last),
        gradient_as_bucket_view=True,
        static_graph=True,
    )
    if name == "float16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if name == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def pixels(images: torch.Tensor) -> torch.Tensor:
    return (images / 255).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def accuracy(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    mine = torch.arange(dist.get_rank(), len(labels), dist.get_world_size())
    hits = sum((model(pixels(images[i])).argmax(1) == labels[i]).sum() for i in mine.split(500))
    dist.all_reduce(hits)
    return float(hits) / len(labels)


def measure(name: str, train: Any, test: Any, steps: int, target: float) -> dict[str, Any]:
    (images, labels), model = train, hooked(name)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    rank, size = dist.get_rank(), dist.get_world_size()
    rounds, shuffle = len(labels) // (size * BATCH_SIZE), torch.Generator().manual_seed(0)
    readings, seconds, reached = {}, 0.0, False
    for step in range(steps):
        start = time.perf_counter()
        if step % rounds == 0:
            order = torch.randperm(len(labels), generator=shuffle)[rank::size]
        rows = order[step % rounds * BATCH_SIZE :][:BATCH_SIZE]
        optimizer.zero_grad()
        functional.cross_entropy(model(pixels(images[rows])), labels[rows]).backward()
        optimizer.step()
        seconds += time.perf_counter() - start
        if step + 1 in (WARMUP, WARMUP + TIMED):
            readings[step + 1] = seconds, namespaces.bytes_carried()
        if (step + 1) % EVAL_EVERY == 0 and (reached := accuracy(model.module, *test) >= target):
            break
    per_update, carried = ((b - a) / TIMED for a, b in zip(*readings.values(), strict=True))
    return {
        "name": f"PyTorch {name}",
        "seconds_per_update": per_update,
        "carried": carried,
        "updates": step + 1,
        "seconds": seconds,
        "reached": reached,
    }


def main() -> None:
    order, rank = json.loads(sys.argv[1]), int(os.environ["PMI_RANK"])
    size, folder = int(os.environ["PMI_SIZE"]), Path(order["data_dir"])
    dist.init_process_group("gloo", f"file://{order['store']}", timedelta(seconds=120), size, rank)
    train, test = (
        (
            read(folder, f"{part}-images", 16).view(-1, 1, 28, 28),
            read(folder, f"{part}-labels", 8).long(),
        )
        for part in ("train", "t10k")
    )
    results = [
        measure(n, train, test, steps, order["target"]) for n, steps in order["steps"].items()
    ]
    if rank == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
