"""`model.fit` on `gpt` and ResNet-50, on two workers, against all that a user could pick instead.

The peers do not fit the memory together. So our job stays alive, and takes turns with one peer
after another.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import chart, harness, turns

MODELS, POLICIES = ("gpt", "resnet50"), ("float32", "mixed_bfloat16")
OURS, LIMIT = "tfdist, 2 workers", "matrix products alone"

#: Each peer's module and arguments.
PEERS = {
    LIMIT: "keras limit",
    "PyTorch, one process": "torch alone",
    "PyTorch, `torch.compile`": "torch alone --compile",
    "DDP, 2 workers": "torch ddp",
    "DDP, `torch.compile`": "torch ddp --compile",
    "Keras, one process": "keras tensorflow",
    "Keras with XLA": "keras tensorflow --xla",
    "Keras on JAX": "keras jax --xla",
}

#: A peer that takes this many times as long in the first two rounds gets no more.
_FAR_BEHIND = 1.6


class Result(NamedTuple):
    """`slowness` is a job's time over ours in the same turns. `peak` is above idle, in MiB."""

    seconds: float
    slowness: float
    peak: float
    first_seconds: float


def command(words: str, model: str, policy: str) -> list[object]:
    module, peer, *flags = words.split()
    job = ["-m", f"benchmarks.real_size_{module}", peer, model, policy, *flags]
    if module == "torch":
        return [harness.torch_python(), *job]
    if peer == "jax":
        return ["env", f"PYTHONPATH={harness.keras_peers()}", sys.executable, *job]
    launch = ["-m", "tfdist.launch", "--nproc", 2] * (peer != "tensorflow")
    return [sys.executable, *launch, *job]


def measure(model: str, policy: str, peers: list[str], rounds: int) -> dict[str, Result]:
    results, own_seconds = {}, []
    with turns.Race() as race:

        def enter(name: str, words: str) -> tuple[int, float]:
            *_, weights, idle = race.enter(
                name, command(words, model, policy), 1, warm_up=2
            ).split()
            return int(weights), float(idle)

        weights, own_idle = enter(OURS, "keras tfdist")
        for name in peers:
            theirs, idle = enter(name, PEERS[name])
            if theirs != weights:
                sys.exit(f"{name} trains {theirs:,} weights, and not {weights:,}.")
            speeds = race.run(2)
            if speeds[OURS] < _FAR_BEHIND * speeds[name]:
                speeds = race.run(rounds - 2, goes_on=True)
            job, slowness = race.jobs.pop(name), speeds[OURS] / speeds[name]
            results[name] = Result(
                1 / speeds[name], slowness, job.peak_mib - idle, job.first_seconds
            )
            own_seconds.append(1 / speeds[OURS])
            job.close()
            print(model, policy, name, results[name], file=sys.stderr, flush=True)
        job, seconds = race.jobs[OURS], sum(own_seconds) / len(own_seconds)
        return {OURS: Result(seconds, 1, job.peak_mib - own_idle, job.first_seconds), **results}


def report(title: str, results: dict[str, Result]) -> str:
    limit = results[LIMIT].slowness if LIMIT in results else float("nan")
    rows = [
        [name, f"{1000 * r.seconds:,.0f}", f"{r.slowness:.2f}", f"{limit / r.slowness:.0%}"]
        + ([""] * 2 if name == LIMIT else [f"{r.peak:,.0f}", f"{r.first_seconds:.0f}"])
        for name, r in results.items()
    ]
    header = "ms an update", "time over ours", "of the limit", "peak MiB", "first update, s"
    return harness.table([title, *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_size", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, choices=range(2, 101), default=10, metavar="2..100")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the result in")
    options, speeds = parser.parse_args(), {}
    for model, policy in itertools.product(options.models, options.policies):
        results = measure(model, policy, options.peers, options.rounds)
        print(report(title := f"`{model}`, {policy}", results), end="\n\n", flush=True)
        speeds[title] = {name: 1 / r.slowness for name, r in results.items() if name != LIMIT}
    if options.chart:
        chart.draw(speeds, OURS, options.chart)


if __name__ == "__main__":
    main()
