"""The peer: PyTorch DDP on the trainer's three networks. Runs in an environment of its own.

Tuned as its users would: Gloo, fused Adam, channels last, one pinned thread a worker, gradients
as views of the bucket, a static graph, and the data set held in memory as one tensor.
Prints one JSON object with the images a second after the warm-up.
"""

import argparse
import gzip
import json
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.extra = width - inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, width, 3, 2 if self.extra else 1, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = (
            functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra)) if self.extra else x
        )
        return functional.relu(self.body(x) + shortcut, inplace=True)


def network(name: str) -> nn.Module:
    relu = nn.ReLU(inplace=True)
    if name == "mlp":
        a, b, c = (nn.Linear(*size, bias=False) for size in ((784, 100), (100, 30), (30, 10)))
        return nn.Sequential(nn.Flatten(), a, relu, b, relu, c)
    if name == "lenet":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5), relu, nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 5), relu, nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(512, 256), relu, nn.Linear(256, 128), relu, nn.Linear(128, 10)),
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), relu),
        *(Block(16, 16), Block(16, 32), Block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def read(folder: Path, name: str, header: int) -> torch.Tensor:
    path = next(folder.glob(f"{name}*"))
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)


def work(rank: int, options: argparse.Namespace, store: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), options.workers, rank
    )
    images = read(options.data_dir, "train-images", 16).view(-1, 1, 28, 28)
    labels = read(options.data_dir, "train-labels", 8).long()
    model = nn.parallel.DistributedDataParallel(
        network(options.model).to(memory_format=torch.channels_last),
        gradient_as_bucket_view=True,
        static_graph=True,
        forward_sync_buffers=False,
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    rounds = len(labels) // (options.workers * options.batch_size)
    shuffle = torch.Generator().manual_seed(0)
    for step in range(options.warmup + options.updates):
        if step == options.warmup:
            start = time.perf_counter()
        if step % rounds == 0:
            order = torch.randperm(len(labels), generator=shuffle)[rank :: options.workers]
        rows = order[step % rounds * options.batch_size :][: options.batch_size]
        batch = (images[rows] / 255).contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        functional.cross_entropy(model(batch), labels[rows]).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    if rank == 0:
        result = {
            "images_per_second": options.updates * options.workers * options.batch_size / seconds,
            "weights": sum(weight.numel() for weight in model.parameters()),
        }
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data-dir", type=Path, required=True)
    for flag in ("--workers", "--batch-size", "--warmup", "--updates"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(work, (arguments, f"{scratch}/store"), arguments.workers)
