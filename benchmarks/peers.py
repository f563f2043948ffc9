"""Times `python -m tfdist.train` on small networks, against all that a user could pick instead."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import harness, turns

WORKERS, BATCH_SIZE = 2, 32

#: The updates between two lines of progress, and the lines after which a job ends by itself.
BLOCKS = {"mlp": 500, "lenet": 50, "resnet": 10, "transformer": 20}
LINES = 2000
TITLES = {"mlp": "`mlp`", "lenet": "`lenet`", "resnet": "ResNet-8", "transformer": "Transformer"}

OURS, FREE = "tfdist, 2 workers", "free exchange"

#: Each peer's script, and the settings that it runs with. The fastest counts. JAX gives up on a
#: device that is stopped for long, so it starts late.
PEERS = {
    "PyTorch, one process": ("peer_torch alone", ["", "--compile"]),
    "PyTorch DDP, 2 workers": ("peer_torch ddp", ["", "--compile"]),
    "Keras, one process": ("peer_keras stock", ["", "--xla"]),
    FREE: ("peer_keras free", [""]),
    "Keras on JAX, `DataParallel`": ("peer_keras jax", ["--xla"]),
    "`tf-keras`, `MultiWorkerMirroredStrategy`": ("peer_keras mirrored", [""]),
}


def enter_ours(race: turns.Race, model: str, data: Path) -> int:
    """Returns the number of weights."""
    network = {"resnet": "resnet --model-size 8", "transformer": "benchmarks.networks:transformer"}
    flags = (
        f"--dataset fashion_mnist --model {network.get(model, model)} --replicas {WORKERS} "
        f"--batch-size {BATCH_SIZE} --optimiser adam --weight-decay 0 --precision 32.32 "
        f"--lr-schedule constant --warmup-epochs 0 --learning-rate 0.001 --no-validation "
        f"--iterations {LINES * BLOCKS[model]} --log-freq {BLOCKS[model]} --ckpts-per-epoch 0"
    )
    command = [sys.executable, "-m", "tfdist.train", *flags.split(), "--data-dir", data]
    images = BLOCKS[model] * WORKERS * BATCH_SIZE
    run = race.home / "run"
    race.enter((OURS, ""), [*command, "--logs-path", run], images, run / "training.csv")
    return json.loads((run / "arguments.json").read_text())["trainable_parameters"]


def enter_peer(race: turns.Race, model: str, data: Path, name: str, setting: str) -> int:
    script, peer = PEERS[name][0].split()
    is_slow = peer in ("ddp", "jax", "mirrored")  # they need no long block, and get shorter turns
    block = BLOCKS[model] // (5 if is_slow else 1)
    line = (
        f"-m benchmarks.{script} {peer} {setting} --model {model} --workers {WORKERS} "
        f"--batch-size {BATCH_SIZE} --block {block} --lines {LINES}"
    )
    if script == "peer_torch":
        python = [harness.torch_python()]
    else:
        path = [f"PYTHONPATH={harness.keras_peers()}"] * (peer in ("jax", "mirrored"))
        python = ["env", *path, sys.executable]
    images = block * BATCH_SIZE * (1 if name == FREE else WORKERS)  # there, each worker writes
    command = [*python, *line.split(), "--data-dir", data]
    return int(race.enter((name, setting), command, images).split()[0])


def measure(model: str, data: Path, rounds: int) -> dict[str, float]:
    speeds: dict[str, float] = {}
    with turns.Race() as race:
        weights = enter_ours(race, model, data)
        for name, (_, settings) in PEERS.items():
            if any(enter_peer(race, model, data, name, each) != weights for each in settings):
                sys.exit(f"{name} does not train a network of {weights:,} weights.")
        for (name, setting), speed in race.run(rounds).items():
            peak = race.jobs[name, setting].peak_mib
            print(model, name, setting, f"{speed:,.0f}/s, {peak:,.0f} MiB", file=sys.stderr)
            speeds[name] = max(speed, speeds.get(name, 0))
    return speeds


def best_peer(speeds: dict[str, float]) -> float:
    return max(speed for name, speed in speeds.items() if name not in (OURS, FREE))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--models", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=15, metavar="1..100")
    options = parser.parse_args()
    results = {model: measure(model, options.data_dir, options.rounds) for model in options.models}
    columns = list(results.values())
    rows = [[name, *(f"{speeds[name]:,.0f}" for speeds in columns)] for name in columns[0]]
    rows.append(
        ["**tfdist against the best peer**", *(f"{s[OURS] / best_peer(s):.2f}" for s in columns)]
    )
    rows.append(
        ["**tfdist against free exchange**", *(f"{s[OURS] / s[FREE]:.0%}" for s in columns)]
    )
    print(harness.table(["images a second", *map(TITLES.get, results)], rows))


if __name__ == "__main__":
    main()
