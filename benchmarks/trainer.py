"""Times `python -m tfdist.train` against PyTorch DDP, and weighs it against plain Keras."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import harness, runs

WORKERS, BATCH_SIZE = 2, 32

#: The updates that are timed, for a few seconds' work. A fifth as many come first, untimed.
UPDATES = {"mlp": 2500, "lenet": 750, "resnet": 200}

TORCH = ["torch==2.14.1", "numpy"]


def measure(model: str, folder: Path, rounds: int) -> list[str]:
    updates, here = UPDATES[model], Path(__file__).parent
    warmup, peaks, weights = updates // 5, [], set()

    def ours() -> float:
        flags = (
            f"--dataset fashion_mnist --model {model} --replicas {WORKERS} "
            f"--batch-size {BATCH_SIZE} --optimiser adam --weight-decay 0 --precision 32.32 "
            f"--lr-schedule constant --warmup-epochs 0"
        ).split() + ["--model-size", "8"] * (model == "resnet")
        result = runs.timed([*flags, "--data-dir", folder], warmup, updates)
        peaks.append(result.peak_mib)
        weights.add(result.weights)
        return result.images_per_second

    def ddp() -> float:
        flags = (
            f"--model {model} --workers {WORKERS} --batch-size {BATCH_SIZE} --warmup {warmup} "
            f"--updates {updates}"
        ).split()
        python = harness.peer_python("torch", TORCH)
        finished = harness.run([python, here / "torch_ddp.py", *flags, "--data-dir", folder])
        result = json.loads(finished.output.splitlines()[-1])
        weights.add(result["weights"])
        return result["images_per_second"]

    print(model, file=sys.stderr)
    speed = harness.medians({"tfdist": ours, "DDP": ddp}, rounds)
    if len(weights) != 1:
        sys.exit(f"The two sides train different networks, of {sorted(weights)} weights.")
    plain = [sys.executable, here / "plain_keras.py", model, folder, WORKERS * BATCH_SIZE, warmup]
    yardstick = harness.run(plain).peak_mib
    return [
        "ResNet-8" if model == "resnet" else f"`{model}`",
        *(
            f"{speed['tfdist']:,.0f}",
            f"{speed['DDP']:,.0f}",
            f"{speed['tfdist'] / speed['DDP']:.2f}",
        ),
        *(f"{max(peaks):,.0f}", f"{yardstick:,.0f}", f"{max(peaks) / yardstick:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainer", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--models", nargs="+", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=5, metavar="1..25")
    options = parser.parse_args()
    rows = [measure(model, options.data_dir, options.rounds) for model in options.models]
    speed, memory = ["tfdist, images/s", "DDP", "ratio"], ["worker, MiB", "plain Keras", "ratio"]
    print(harness.table(["", *speed, *memory], rows))


if __name__ == "__main__":
    main()
