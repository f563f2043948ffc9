"""The peer of `benchmarks.fsdp`: the same Transformers under PyTorch's FSDP2.

Set up as its documentation says: each block is a unit, and the model is built on the meta device.
AdamW is fused, and attention is `scaled_dot_product_attention`.
"""

import argparse
import json

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

from benchmarks import torch_workers
from benchmarks.large_models import LEARNING_RATE, SIZES, WEIGHT_DECAY, forget_peak, mib
from benchmarks.large_torch import Transformer


def work(rank: int, options: argparse.Namespace) -> None:
    size, mesh = SIZES[options.model], init_device_mesh("cpu", (options.workers,))
    ids = torch.randint(size.vocabulary, (2, size.rows // options.workers, size.tokens))
    halves = torch.bfloat16 if options.policy == "mixed_bfloat16" else None
    idle = mib("VmRSS")
    forget_peak()
    with torch.device("meta"):
        model = Transformer(size)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(halves, torch.float32))
    for weight in model.to_empty(device="cpu").parameters():
        nn.init.normal_(weight.to_local(), std=0.02)
    adamw = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    weights = sum(weight.numel() for weight in model.parameters())
    for _ in range(10**6 if options.task == "race" else 4):
        functional.cross_entropy(model(ids[0]).flatten(0, 1).float(), ids[1].flatten()).backward()
        adamw.step()
        adamw.zero_grad()
        if options.task == "race" and rank == 0:
            print(weights, flush=True)
    print(json.dumps({"peaks": {"training": mib("VmHWM") - idle}, "weights": weights}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("workers", type=int)
    parser.add_argument("task", choices=("race", "train"))
    parser.add_argument("--policy", default="float32")
    options = parser.parse_args()
    torch_workers.run(options.workers, work, options)


if __name__ == "__main__":
    main()
