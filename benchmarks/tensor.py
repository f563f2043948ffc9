"""`gpt` on two workers with `tensor=2`, beside our data parallelism and PyTorch's own slices."""

import argparse
import sys

from benchmarks import harness, turns
from benchmarks.fsdp import WORKER


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tensor", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 51), default=10, metavar="1..50")
    rounds = parser.parse_args().rounds
    ours = [sys.executable, "-m", "tfdist.launch", "--nproc", 2, "-m", WORKER, "gpt"]
    commands = {
        "`MeshStrategy(tensor=2)`": [*ours, '{"tensor": 2}', "race"],
        "`DataParallelStrategy`": [*ours, "{}", "race"],
        "PyTorch's tensor parallelism": [harness.torch_python(), "-m", "benchmarks.torch_tensor"],
    }
    with turns.Race() as race:
        lines = {
            k: turns.last_numbers(race.enter(k, v, 1, warm_up=3))[:2] for k, v in commands.items()
        }
        if len(counts := {weights for weights, _ in lines.values()}) > 1:
            sys.exit(f"The models differ: they have {counts} weights.")
        speeds = race.run(rounds)
        peaks = {name: race.jobs[name].peak_mib - idle for name, (_, idle) in lines.items()}
    first = next(iter(commands))
    rows = [
        [
            k,
            f"{1000 / x:,.0f}",
            f"{speeds[first] / x:.2f}",
            f"{peaks[k]:,.0f}",
            f"{peaks[first] / peaks[k]:.0%}",
        ]
        for k, x in speeds.items()
    ]
    header = "ms an update", "our speed over theirs", "peak MiB above idle", "ours of theirs"
    print(harness.table(["`gpt`, float32", *header], rows))


if __name__ == "__main__":
    main()
