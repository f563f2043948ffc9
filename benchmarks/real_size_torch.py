"""One job of `benchmarks.real_size` on PyTorch, tuned as `peer_torch` is, with autocast.

After each update it prints the number of weights, and the MiB that it held when idle.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

from benchmarks import large_torch, torch_workers
from benchmarks.large_models import IMAGES, LEARNING_RATE, SIZES, WEIGHT_DECAY, mib


def train(rank: int, workers: int, options: argparse.Namespace) -> None:
    idle = mib("VmRSS")
    if size := SIZES.get(options.model):
        model = large_torch.Transformer(size)
        for table in (model.embedding.weight, model.positions):
            nn.init.normal_(table, std=0.02)
        x, y = torch.randint(size.vocabulary, (2, size.rows // workers, size.tokens))
    else:
        model, rows = large_torch.resnet50(), IMAGES.rows // workers
        x = torch.rand(rows, 3, IMAGES.side, IMAGES.side).to(memory_format=torch.channels_last)
        y = torch.randint(IMAGES.classes, (rows,))
    weights = sum(weight.numel() for weight in model.parameters())
    adamw = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    model = torch.compile(model) if options.compile else model
    if workers > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
    for _ in range(10**4):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.policy == "mixed_bfloat16"):
            loss = functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        if rank == 0:
            print(weights, idle, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("ddp", "alone"))
    parser.add_argument("model")
    parser.add_argument("policy")
    parser.add_argument("--compile", action="store_true", help="use `torch.compile`")
    options = parser.parse_args()
    if options.peer == "alone":
        torch.set_flush_denormal(True)  # as TensorFlow does
        train(0, 1, options)
    else:
        torch_workers.run(2, train, 2, options)


if __name__ == "__main__":
    main()
