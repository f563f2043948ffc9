"""Tries every mesh on the cost model, and ranks those that fit."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import overload

import keras

from tfdist.errors import UsageError, require_count, require_positive
from tfdist.parallel.tensor.rules import Rules, UserRules
from tfdist.planner import estimate
from tfdist.planner.estimate import Hardware, Setting
from tfdist.planner.trace import Trace
from tfdist.planner.work import Partitioned
from tfdist.sharding import mesh
from tfdist.strategies import arrangement, summary
from tfdist.strategies.mesh import DEFAULT_MIN_SHARD_SIZE

_MAX_WORKERS = 1 << 16
#: The rows of the table, and how often the workers are doubled in search of a job that would fit.
_SHOWN, _DOUBLINGS = 10, 4


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A layout, with the predicted figures of the worker where each is largest.

    Attributes:
        arguments: For `MeshStrategy`. The workers that they leave are plain replicas.
        memory: The peak in training, in bytes, beyond that of an idle process.
        bytes_sent: For one batch, as `strategy.bytes_sent` counts them.
        seconds: For one batch.
    """

    arguments: dict[str, object]
    memory: int
    bytes_sent: int
    seconds: float


class Plan(Sequence[Candidate]):
    """The layouts that fit, fastest first. It prints as a table, or says what would fit."""

    def __init__(self, candidates: Sequence[Candidate], remark: str) -> None:
        self._candidates, self._remark = list(candidates), remark

    def __len__(self) -> int:
        return len(self._candidates)

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> list[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | list[Candidate]:
        if not self._candidates and isinstance(index, int):
            raise IndexError(self._remark)
        return self._candidates[index]

    def __repr__(self) -> str:
        rows = [
            (
                _call(each),
                summary.size(each.memory),
                summary.size(each.bytes_sent),
                f"{each.seconds:.3g}",
            )
            for each in self[:_SHOWN]
        ]
        table = summary.table(("Layout", "Memory", "Sent", "Seconds"), rows)
        return f"{table}\n\n{self._remark}" if rows else self._remark


def plan(
    build: Callable[[], keras.Model],
    batch: object,
    *,
    workers: int,
    memory: float | None = None,
    flops: float = 1.5e11,
    memory_bandwidth: float = 2e10,
    bandwidth: float = 3e9,
    latency: float = 5e-5,
    workers_per_host: int | None = None,
    network_bandwidth: float = 1.25e9,
    min_shard_size: int = DEFAULT_MIN_SHARD_SIZE,
    rules: UserRules | None = None,
) -> Plan:
    """Predicts each layout's memory, traffic and time. It starts no worker and allocates no weight.

    The defaults for the hardware are those of CPU cores in one host. `python -m tfdist.check`
    measures the four figures that follow `memory` on your workers.

    Args:
        build: Returns a compiled model. Call `plan` outside a strategy's scope.
        batch: One global batch, as `train_step` gets it: arrays, a dataset, or `tf.TensorSpec`s.
        workers: The size of the job.
        memory: The bytes that one worker has. By default everything fits.
        flops: One worker's floating-point operations a second, in a large matrix product.
        memory_bandwidth: The bytes a second that it reads and writes in an element-wise op.
        bandwidth: The bytes a second that it sends in an all-reduce within a host.
        latency: The seconds of an all-reduce of one number.
        workers_per_host: By default all are on one.
        network_bandwidth: As `bandwidth`, across hosts.
        min_shard_size, rules: As for `MeshStrategy`.

    Example:

        layouts = tfdist.plan(build, (x[:64], y[:64]), workers=8, memory=16 * 2**30)
        print(layouts)
        strategy = tfdist.MeshStrategy(**layouts[0].arguments)
    """
    if require_count("workers", workers) > _MAX_WORKERS:
        raise UsageError(f"`workers` may be at most {_MAX_WORKERS:,}, not {workers:,}.")
    if memory is not None and require_positive("memory", memory) < 2**20:
        raise UsageError(f"`memory` is in bytes. For {memory} GiB, give `{memory} * 2**30`.")
    if mesh.current():
        raise UsageError("Call `tfdist.plan` outside `strategy.scope()`: it chooses the strategy.")
    on_host = _MAX_WORKERS if workers_per_host is None else workers_per_host
    hardware = Hardware(flops, memory_bandwidth, bandwidth, latency, on_host, network_bandwidth)
    options = Rules(rules), require_count("min_shard_size", min_shard_size, 0)
    given: dict[str, object] = {"rules": rules} if rules is not None else {}
    given |= {"min_shard_size": min_shard_size} if min_shard_size != DEFAULT_MIN_SHARD_SIZE else {}
    search = _Search(Trace(build, batch), hardware, *options, given)
    limit = math.inf if memory is None else memory
    everything = list(search.candidates(workers, limit))
    fitting = sorted((each for each in everything if each.memory <= limit), key=lambda x: x.seconds)
    if not fitting:
        return Plan([], search.what_would_fit(everything, workers, limit))
    count = f"{len(fitting)} layout{'s' * (len(fitting) > 1)}"
    within = "" if memory is None else f" within {summary.size(memory)}"
    remark = f"{count} for {_workers(workers)}{within}, as predicted for one worker and one batch."
    return Plan(fitting, remark)


class _Search:
    def __init__(
        self,
        trace: Trace,
        hardware: Hardware,
        rules: Rules,
        min_shard_size: int,
        given: dict[str, object],
    ) -> None:
        self._trace, self._hardware, self._given = trace, hardware, given
        self._sliced = functools.cache(lambda n: Partitioned(trace, n, rules, min_shard_size))

    def candidates(self, workers: int, limit: float) -> Iterator[Candidate]:
        """Recomputation is tried only where a layout does not fit without it."""
        for setting in self._settings(workers):
            with contextlib.suppress(UsageError):  # the model has too few layers for the stages
                yield (plain := self._candidate(setting))
                if plain.memory > limit:
                    yield self._candidate(setting._replace(recompute=True))

    def what_would_fit(self, tried: Sequence[Candidate], workers: int, limit: float) -> str:
        least = min(tried, key=lambda each: each.memory)
        text = (
            f"No layout for {_workers(workers)} fits in {summary.size(limit)}. "
            f"{_call(least)} needs the least, {summary.size(least.memory)}."
        )
        for more in (workers << n for n in range(1, _DOUBLINGS + 1)):
            if fitting := [each for each in self.candidates(more, limit) if each.memory <= limit]:
                best = min(fitting, key=lambda each: each.seconds)
                return f"{text} On {more} workers, {_call(best)} would fit."
        return (
            f"{text} More workers alone do not help. Take a smaller batch with `Accumulate`, mixed "
            "precision, an optimizer with less state, or frozen weights."
        )

    def _settings(self, workers: int) -> Iterator[Setting]:
        """Every replica gets a row, unless there is no other way to use the workers."""
        rows = self._trace.rows
        for sizes in arrangement.all_of(workers):
            replicas = sizes.data * sizes.fsdp
            is_idle = replicas > rows and replicas < workers
            if is_idle or (sizes.tensor > 1 and not self._sliced(sizes.tensor).slices):
                continue
            if sizes.stages == 1:
                yield Setting(sizes)
            elif len(self._trace.calls) >= sizes.stages:
                counts = {min(rows // replicas or 1, n * sizes.stages) for n in (2, 8)}
                yield from (Setting(sizes, count) for count in sorted(counts))

    def _candidate(self, setting: Setting) -> Candidate:
        sizes, micro_batches, recompute = setting
        works = self._sliced(sizes.tensor).on(sizes.stages)
        costs = estimate.of_layout(self._trace, works, setting, self._hardware)
        arguments: dict[str, object] = dict(sizes.arguments)
        arguments |= {"micro_batches": micro_batches} if micro_batches > 1 else {}
        arguments |= {"recompute": True} if recompute else {}
        return Candidate(
            arguments | self._given, round(costs.memory), round(costs.bytes_sent), costs.seconds
        )


def _call(candidate: Candidate) -> str:
    shown = {k: "..." if k == "rules" else v for k, v in candidate.arguments.items()}
    return f"MeshStrategy({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count > 1)}"
