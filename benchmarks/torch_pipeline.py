"""The peer: `torch.distributed.pipelining` on the model of `pipeline_worker.py`, in two stages.

Tuned as its users would: Gloo, fused Adam, in-place activations, one pinned thread a stage, and no
outputs kept. Runs in an environment of its own, and prints a line for each update.
"""

import argparse

import torch
from torch import nn
from torch.distributed import pipelining

from benchmarks import torch_workers

SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "zero_bubble": lambda stage, *args, **options: pipelining.ScheduleInterleavedZeroBubble(
        [stage], *args, **options
    ),
}


def dense(width: int) -> nn.Module:
    layer = nn.Linear(width, width)
    nn.init.xavier_uniform_(layer.weight)  # as Keras does, so that both see like numbers
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def work(rank: int, options: argparse.Namespace) -> None:
    half = nn.Sequential(*(dense(options.width) for _ in range(options.layers // 2)))
    stage = pipelining.PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = SCHEDULES[options.schedule](stage, options.micro_batches, loss_fn=nn.MSELoss())
    optimizer = torch.optim.Adam(half.parameters(), 1e-4, fused=True)
    rows = options.rows * options.micro_batches
    data = torch.randn(rows, options.width)
    for _ in range(options.updates):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(data, return_outputs=False)
        else:
            schedule.step(target=data, return_outputs=False)
        optimizer.step()
        if rank == 0:  # the first stage ends last
            print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedule", choices=SCHEDULES, required=True)
    for flag in ("--layers", "--width", "--rows", "--micro-batches", "--updates"):
        parser.add_argument(flag, type=int, required=True)
    torch_workers.run(2, work, parser.parse_args())
