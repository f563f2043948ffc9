"""The peer of `benchmarks.tensor`: `gpt` under PyTorch's tensor parallelism, on two workers.

Set up as its documentation says: blocks by columns and then rows, the vocabulary by rows, and
`loss_parallel`. After each update it prints the number of weights, and the MiB that it held idle.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, parallel
from torch.nn import functional

from benchmarks import torch_workers
from benchmarks.large_models import LEARNING_RATE, SIZES, WEIGHT_DECAY, mib
from benchmarks.large_torch import Transformer


def work(rank: int) -> None:
    size, mesh, idle = SIZES["gpt"], init_device_mesh("cpu", (2,)), mib("VmRSS")
    torch.manual_seed(0)
    model, (ids, labels) = (
        Transformer(size),
        torch.randint(size.vocabulary, (2, size.rows, size.tokens)),
    )
    for table in (model.embedding.weight, model.positions):
        nn.init.normal_(table, std=0.02)
    columns, rows = parallel.ColwiseParallel(), parallel.RowwiseParallel()
    for block in model.blocks:
        block.heads //= 2
        parallel.parallelize_module(
            block, mesh, {"attend": columns, "mix": rows, "up": columns, "down": rows}
        )
    parallel.parallelize_module(
        model.embedding, mesh, parallel.RowwiseParallel(input_layouts=Replicate())
    )
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if isinstance(w, DTensor) == is_split]}
        for is_split in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    for _ in range(10**4):
        x = model.norm(model.blocks(model.embedding(ids) + model.positions)).flatten(0, 1)
        logits = functional.linear(
            DTensor.from_local(x, mesh, [Replicate()]), model.embedding.weight
        )
        with parallel.loss_parallel():
            functional.cross_entropy(logits, labels.flatten()).backward()
        del logits
        adamw.step()
        adamw.zero_grad()
        if rank == 0:
            print(sum(weight.numel() for weight in weights), idle, flush=True)


if __name__ == "__main__":
    torch_workers.run(2, work)
