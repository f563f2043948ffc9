"""Times `python -m tfdist.train` against all that a user could pick instead."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness, runs

WORKERS, BATCH_SIZE = 2, 32

#: The updates that are timed, for a few seconds' work. A fifth as many come first, untimed.
UPDATES = {"mlp": 5000, "lenet": 750, "resnet": 150, "transformer": 250}
TITLES = {"mlp": "`mlp`", "lenet": "`lenet`", "resnet": "ResNet-8", "transformer": "Transformer"}

OURS, FREE = "tfdist, 2 workers", "free exchange"

#: Each peer's script, with its settings. It runs with all at first, and then with its fastest.
PEERS = {
    "PyTorch DDP, 2 workers": ("peer_torch ddp", ["", "--compile"]),
    "PyTorch, one process": ("peer_torch alone", ["", "--compile"]),
    "Keras, one process": ("peer_keras stock", ["", "--xla"]),
    "Keras on JAX, `DataParallel`": ("peer_keras jax", ["--xla"]),
    "`tf-keras`, `MultiWorkerMirroredStrategy`": ("peer_keras mirrored", [""]),
    FREE: ("peer_keras free", [""]),
}

#: These are so slow that a fifth of the updates takes longer than all of the others'.
_SLOW = {"mlp": ("ddp", "mirrored"), "lenet": ("jax", "mirrored"), "resnet": ("jax",)}


class Race:
    """All contestants on one network."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder
        self.weights: set[int] = set()
        self.peaks: dict[str, float] = {}
        self.settings = {name: settings for name, (_, settings) in PEERS.items()}

    def contestants(self) -> dict[str, Callable[[], float]]:
        return {OURS: self._ours} | {name: functools.partial(self._peer, name) for name in PEERS}

    def _ours(self) -> float:
        network = {
            "resnet": "resnet --model-size 8",
            "transformer": "benchmarks.networks:transformer",
        }.get(self._model, self._model)
        flags = (
            f"--dataset fashion_mnist --model {network} --replicas {WORKERS} "
            f"--batch-size {BATCH_SIZE} --optimiser adam --weight-decay 0 --precision 32.32 "
            f"--lr-schedule constant --warmup-epochs 0 --learning-rate 0.001"
        )
        updates = UPDATES[self._model]
        result = runs.timed([*flags.split(), "--data-dir", self._folder], updates // 5, updates)
        self.peaks[OURS] = result.peak_mib
        self.weights.add(result.weights)
        return result.images_per_second

    def _peer(self, name: str) -> float:
        speeds = {setting: self._run(name, setting) for setting in self.settings[name]}
        self.settings[name] = [max(speeds, key=speeds.__getitem__)]
        return max(speeds.values())

    def _run(self, name: str, setting: str) -> float:
        script, peer = PEERS[name][0].split()
        updates = UPDATES[self._model] // (5 if peer in _SLOW.get(self._model, ()) else 1)
        line = (
            f"-m benchmarks.{script} {peer} {setting} --model {self._model} --workers {WORKERS} "
            f"--batch-size {BATCH_SIZE} --warmup {updates // 5} --updates {updates}"
        )
        if script == "peer_torch":
            python = [harness.torch_python()]
        else:
            path = [f"PYTHONPATH={harness.keras_peers()}"] * (peer in ("jax", "mirrored"))
            python = ["env", *path, sys.executable]
        finished = harness.run([*python, *line.split(), "--data-dir", self._folder])
        result = json.loads(finished.output.splitlines()[-1])
        self.weights.add(result["weights"])
        self.peaks[name] = finished.peak_mib
        return result["images_per_second"]


def measure(model: str, folder: Path, rounds: int) -> dict[str, float]:
    print(model, file=sys.stderr)
    race = Race(model, folder)
    speeds = harness.medians(race.contestants(), rounds)
    if len(race.weights) != 1:
        sys.exit(f"The contestants train different networks, of {sorted(race.weights)} weights.")
    print(f"  settings: {race.settings}\n  peak MiB: {race.peaks}", file=sys.stderr)
    return speeds


def best_peer(speeds: dict[str, float]) -> float:
    return max(speed for name, speed in speeds.items() if name not in (OURS, FREE))


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.7), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (model, speeds) in zip(panels, results.items(), strict=True):
        names = [name for name in speeds if name != FREE][::-1]
        shares = [speeds[name] / best_peer(speeds) for name in names]
        colours = ["#d95f02" if name == OURS else "#9aa5b1" for name in names]
        bars = axes.barh([name.replace("`", "") for name in names], shares, color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=TITLES[model].strip("`"), xlim=(0, 1.3 * max(shares)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("images a second on two CPU cores, against the best peer", size="medium")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--models", nargs="+", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--rounds", type=int, choices=range(1, 26), default=3, metavar="1..25")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the result in")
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
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
