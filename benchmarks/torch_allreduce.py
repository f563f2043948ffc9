"""Gloo's side of `benchmarks.allreduce`. Prints the median seconds for each size."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

from benchmarks import torch_workers


def work(rank: int, rounds: int, sizes: list[list[int]]) -> None:
    def seconds(values: torch.Tensor, count: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            dist.all_reduce(values)
        return (time.perf_counter() - start) / count

    medians = [
        statistics.median(seconds(torch.zeros(size // 4), count // 5) for _ in range(rounds))
        for size, count in sizes
    ]
    if rank == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    torch_workers.run(2, work, *json.loads(sys.argv[1]))
