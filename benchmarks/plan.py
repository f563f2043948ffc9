"""`tfdist.plan` against measurements, and on a Llama of 8 billion weights. It needs KerasHub."""

import argparse
import functools
import json
import sys
import time

from benchmarks import harness, turns
from benchmarks.fsdp import WORKER

#: The workers for each model. All layouts of two workers are measured, and these of four.
WORKERS = {"gpt": 2, "resnet50": 2, "llama": 2, "deep": 4}
_OF_FOUR = {"fsdp": 2, "tensor": 2}, {"tensor": 4}


def predict(model: str, workers: int) -> None:
    """In a process of its own, whose time and memory can be measured."""
    import keras

    import tfdist
    from benchmarks import large_keras

    options = {}
    if model == "llama-8b":  # eight H100s to a host, at 40 % of their peak, and 400 Gbit/s for each
        keras.config.set_dtype_policy("mixed_bfloat16")
        options = {"memory": 80 * 2**30, "flops": 4e14, "memory_bandwidth": 3e12, "latency": 2e-5}
        options |= {"bandwidth": 3e11, "workers_per_host": 8, "network_bandwidth": 5e10}
    build = functools.partial(large_keras.compiled, model)
    layouts = tfdist.plan(build, large_keras.batch(model), workers=workers, **options)
    print(layouts, json.dumps([vars(each) for each in layouts]), sep="\n")


def planned(model: str, workers: int) -> harness.Finished:
    return harness.run([sys.executable, "-m", __spec__.name, "--predict", model, workers])


def compare(model: str, rounds: int) -> list[list[str]]:
    """Layouts of two workers take turns, so that their speeds can be compared."""
    workers, rows = WORKERS[model], []
    layouts = json.loads(planned(model, workers).output.splitlines()[-1])
    layouts = [each for each in layouts if workers == 2 or each["arguments"] in _OF_FOUR]
    meshes = [{**each["arguments"], "micro_batches": 1} for each in layouts]
    layouts = [each for at, each in enumerate(layouts) if meshes[at] not in meshes[:at]]
    launch = [sys.executable, "-m", "tfdist.launch", "--nproc", workers, "-m", WORKER, model]
    with turns.Race() as race:
        for at, layout in enumerate(layouts):
            output = race.enter(
                at, [*launch, json.dumps(layout["arguments"]), "race"], 1, warm_up=3
            )
            _, idle, sent = turns.last_numbers(output)
            layout |= {"peak": race.jobs[at].peak_mib - idle, "sent": sent}
            if workers > 2:  # there is no room for two of these
                race.jobs.pop(at).close()
        speeds = race.run(rounds)
    for at, layout in enumerate(layouts):
        memory, sent = layout["memory"] / 2**20, layout["bytes_sent"]
        rows.append(
            [
                f"`{model}`",
                ", ".join(f"{k}={v}" for k, v in layout["arguments"].items()) or "data parallelism",
                f"{layout['peak']:,.0f}",
                f"{memory / layout['peak'] - 1:+.0%}",
                f"{layout['sent'] / 2**20:,.1f}",
                f"{sent / layout['sent'] - 1:+.1%}",
                f"{max(speeds.values()) / speeds[at]:.2f}" if speeds else "",
            ]
        )
        print(rows[-1], layout, speeds.get(at), file=sys.stderr, flush=True)
    return rows


def project() -> None:
    start = time.perf_counter()
    finished = planned("llama-8b", 64)
    print(*finished.output.splitlines()[:-1], sep="\n")
    print(f"That took {time.perf_counter() - start:.0f} s and {finished.peak_mib:,.0f} MiB in all.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan", description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*WORKERS, "llama-8b"], default=[*WORKERS, "llama-8b"]
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 51), default=6, metavar="1..50")
    parser.add_argument("--predict", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.predict:
        return predict(options.predict[0], int(options.predict[1]))
    rows = [
        row
        for model in options.models
        if model in WORKERS
        for row in compare(model, options.rounds)
    ]
    header = "layout, in the plan's order", "peak MiB", "plan's error", "MiB sent", "plan's error"
    print(harness.table(["model", *header, "time over the fastest"], rows))
    if "llama-8b" in options.models:
        project()


if __name__ == "__main__":
    main()
