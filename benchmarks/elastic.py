"""An elastic job whose hosts are killed or added once a minute. It needs root.

The hosts are network namespaces on the same cores, so a worker sleeps for each of its rows, as if
a device of its own computed them. What the living workers allow is the job's speed at their number,
as measured between the changes.
"""

import argparse
import bisect
import collections
import contextlib
import itertools
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import tfdist
from benchmarks import harness
from tests.support import elastic, namespaces, oracle

HOSTS, LEAST, BATCH, SECONDS_PER_ROW = 4, 2, 48, 0.01


def build() -> keras.Model:
    middle = [keras.layers.Dense(256, "tanh") for _ in range(2)]
    return oracle.network(*middle)


def fit(
    model: keras.Model, is_done: Callable[[int], bool], *callbacks: keras.callbacks.Callback
) -> list[np.ndarray]:
    def after_update(batch: int, logs: object) -> None:
        model.stop_training = is_done(int(model.optimizer.iterations))

    hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_update), *callbacks]
    model.fit(*oracle.table(100 * BATCH), BATCH, 10**4, verbose=0, shuffle=False, callbacks=hooks)
    return model.get_weights()


def compiled() -> keras.Model:
    return oracle.compiled(build, lambda: keras.optimizers.SGD(1e-3))


def work(folder: Path) -> None:
    with (strategy := tfdist.FullyShardedStrategy(min_shard_size=0)).scope():
        model = compiled()

    def is_done(update: int) -> bool:
        time.sleep(SECONDS_PER_ROW * BATCH / strategy.size)
        if strategy.is_chief:
            print(f"update {update} of {strategy.size} at {time.time()}")
        return bool(strategy.transport.largest(int((folder / "stop").exists())))

    weights = fit(model, is_done, tfdist.callbacks.Checkpoint(folder / "run", every=1000, keep=2))
    if strategy.is_chief:
        np.savez(folder / "weights.npz", *weights)


def disturb(job: elastic.Job, net: namespaces.Hosts, minutes: int) -> list[tuple[float, int]]:
    """Returns the time of each change, with the number of living hosts after it."""
    draw, hosts = random.Random(0), net.addresses[1:]
    alive, changes = set(hosts), [(time.time(), len(hosts))]
    for minute in range(minutes):
        time.sleep(max(0, changes[0][0] + 60 * minute + 30 - time.time()))
        if len(alive) == HOSTS or (len(alive) > LEAST and draw.random() < 0.5):
            net.switch_off(host := draw.choice(sorted(alive)))
        else:
            net.switch_on(host := draw.choice(sorted(set(hosts) - alive)))
        alive ^= {host}
        job.list(*sorted(alive))
        changes.append((time.time(), len(alive)))
    time.sleep(max(0, changes[0][0] + 60 * minutes - time.time()))
    return [*changes, (time.time(), 0)]


def report(changes: list[tuple[float, int]], output: str, error: float) -> None:
    found = re.findall(r"update (\d+) of (\d+) at (\S+)", output)
    lines = [(float(at), int(update), int(size)) for update, size, at in found]
    gaps = collections.defaultdict(list)
    for (then, before, size), (now, update, later) in itertools.pairwise(lines):
        gaps[size] += [now - then] * ((update, later) == (before + 1, size))
    allowed = sum(
        (b - a) / statistics.median(gaps[n]) for (a, n), (b, _) in itertools.pairwise(changes)
    )
    first, last = (lines[bisect.bisect(lines, (changes[at][0],)) - 1][1] for at in (0, -1))
    losses = [(at, n) for (_, was), (at, n) in itertools.pairwise(changes[:-1]) if n < was]
    waits = [next(t for t, _, size in lines if t > at and size == n) - at for at, n in losses]
    rows = [
        ["Hosts killed, and added", f"{len(losses)}, {len(changes) - 2 - len(losses)}"],
        ["Throughput, of what the living workers allow", f"{(last - first) / allowed:.0%}"],
        [
            "Seconds from a loss to the next update: median, most",
            f"{statistics.median(waits):.1f}, {max(waits):.1f}",
        ],
        [
            "Updates, and those that were made twice",
            f"{lines[-1][1]:,}, {len(lines) - lines[-1][1]}",
        ],
        ["Largest difference from an undisturbed run's weights", f"{error:.1e}"],
    ]
    print(harness.table([f"{(changes[-1][0] - changes[0][0]) / 60:.0f} minutes", ""], rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.elastic", description=__doc__)
    parser.add_argument("--minutes", type=int, choices=range(1, 121), default=20, metavar="1..120")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job, net = elastic.Job(folder), stack.enter_context(namespaces.hosts(HOSTS + 1, folder))
        for address in net.addresses:
            stack.callback(net.switch_off, address)
        job.list(*net.addresses[1:])
        words = "--min-nproc", LEAST, "-m", __spec__.name, "--worker", folder
        discovery = "--host-discovery", job.program
        launcher = stack.enter_context(net.launch(*words, hosts=discovery, **job.options))
        job.wait_for(f"update 2 of {HOSTS}")
        changes = disturb(job, net, options.minutes)
        (folder / "stop").touch()
        if launcher.wait(300):
            sys.exit(job.output[-4000:])
        last = int(re.findall(r"update (\d+)", job.output)[-1])
        expected = fit(compiled(), lambda update: update == last)  # plain Keras
        pairs = zip(np.load(folder / "weights.npz").values(), expected, strict=True)
        report(changes, job.output, max(np.abs(a - b).max() for a, b in pairs))


if __name__ == "__main__":
    main()
