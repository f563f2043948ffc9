"""The peers that run PyTorch: DDP, or one process on all cores. Needs an environment of its own.

Tuned as its users would: fused Adam, channels last, and the data set held in memory as one tensor.
DDP has Gloo, one pinned thread a worker, gradients as views of the bucket, and a static graph.
Prints the number of weights after each block of updates.
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from benchmarks import torch_workers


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
    if name == "transformer":
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        blocks = [nn.TransformerEncoderLayer(64, 4, 256, **options) for _ in range(2)]
        head = nn.LayerNorm(64), nn.Flatten(), nn.Linear(28 * 64, 10)
        return nn.Sequential(nn.Flatten(1, 2), nn.Linear(28, 64), *blocks, *head)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), relu),
        *(Block(16, 16), Block(16, 32), Block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def read(folder: Path, name: str, header: int) -> torch.Tensor:
    path = next(folder.glob(f"{name}*"))
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)


def train(rank: int, size: int, options: argparse.Namespace) -> None:
    images = read(options.data_dir, "train-images", 16).view(-1, 1, 28, 28) / 255
    labels = read(options.data_dir, "train-labels", 8).long()
    model = network(options.model).to(memory_format=torch.channels_last)
    if options.compile:
        model = torch.compile(model)
    if size > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    total = options.workers * options.batch_size
    rounds, count = len(labels) // total, total // size
    shuffle = torch.Generator().manual_seed(0)
    weights = sum(weight.numel() for weight in model.parameters())
    for step in range(options.lines * options.block):
        if step % rounds == 0:
            order = torch.randperm(len(labels), generator=shuffle)[rank::size]
        rows = order[step % rounds * count :][:count]
        batch = images.index_select(0, rows).contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        functional.cross_entropy(model(batch), labels[rows]).backward()
        optimizer.step()
        if rank == 0 and (step + 1) % options.block == 0:
            print(weights, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("ddp", "alone"))
    parser.add_argument("--model", required=True)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--compile", action="store_true", help="use `torch.compile`")
    for flag in ("--workers", "--batch-size", "--block", "--lines"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    if arguments.peer == "alone":
        torch.set_flush_denormal(True)  # as TensorFlow does
        train(0, 1, arguments)
    else:
        torch_workers.run(arguments.workers, train, arguments.workers, arguments)
