"""The cost model: from a stage's work to one worker's memory, traffic and time on a mesh."""

import dataclasses
import math
from typing import NamedTuple

from tfdist.errors import require_count, require_non_negative, require_positive
from tfdist.optimizers import Accumulate, Shard
from tfdist.optimizers.wrapper import find
from tfdist.planner.trace import Trace
from tfdist.planner.work import Work
from tfdist.strategies.arrangement import Sizes

# These are fitted to `gpt` and `resnet50` of the benchmarks, on a CPU.

#: The memory of the traced and compiled graphs: once, for each op, and for each weight.
_FIXED_BYTES, _BYTES_PER_OP, _BYTES_PER_WEIGHT = 30 << 20, 25 << 10, 1280 << 10
#: The saved activations take this much more, with their gradients and the kernels' own buffers.
_ACTIVATIONS = 1.3
#: The shares of a large product's rate, and of a large all-reduce's, that a step reaches.
_OF_FLOPS, _OF_BANDWIDTH = 0.85, 0.5


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The arguments of `plan` that describe one worker and its links."""

    flops: float
    memory_bandwidth: float
    bandwidth: float
    latency: float
    workers_per_host: int
    network_bandwidth: float

    def __post_init__(self) -> None:
        for name in ("flops", "memory_bandwidth", "bandwidth", "network_bandwidth"):
            require_positive(name, getattr(self, name))
        require_non_negative("latency", self.latency)
        require_count("workers_per_host", self.workers_per_host)


class Setting(NamedTuple):
    """A layout, as far as the cost model knows it."""

    sizes: Sizes
    micro_batches: int = 1
    recompute: bool = False


class Costs(NamedTuple):
    """One worker's, for one batch."""

    memory: float
    bytes_sent: float
    seconds: float


def of_layout(trace: Trace, works: list[Work], setting: Setting, hardware: Hardware) -> Costs:
    """Each figure is that of the stage where it is largest."""
    stages = (_Stage(trace, work, setting, index) for index, work in enumerate(works))
    each = [(s.memory(), sum(s.traffic().values()), s.seconds(hardware)) for s in stages]
    return Costs(*map(max, zip(*each, strict=True)))


class _Stage:
    def __init__(self, trace: Trace, work: Work, setting: Setting, index: int) -> None:
        self._trace, self._work, self._index = trace, work, index
        self._sizes, self._micro_batches, self._recomputes = setting
        self._is_pipeline = self._sizes.stages > 1
        self._rows = math.ceil(trace.rows / (self._sizes.data * self._sizes.fsdp)) / trace.rows
        self._weights, self._gradients = (
            whole + sharded / self._sizes.fsdp for whole, sharded in (work.weights, work.trained)
        )
        has_shards = self._sizes.fsdp * self._sizes.tensor > 1
        shares_slots = find(trace.model.optimizer, Shard) and not has_shards
        self._slots = self._gradients * trace.slots / (self._sizes.data if shares_slots else 1)

    def memory(self) -> float:
        work, sizes = self._work, self._sizes
        rows, gathered = self._rows / self._micro_batches, 0.0
        if self._is_pipeline:  # it has gradients and sums for whole slices, and the slices too
            gradients = 2 * sum(work.trained) + 3 * work.shared
            gathered = work.weights[1] * (sizes.fsdp > 1)
            kept = min(self._micro_batches, sizes.stages - self._index)
            saved = work.saved * (1 if self._recomputes else kept) + work.crossing * kept
        else:
            gradients, gathered = self._gradients, 2 * work.window * (sizes.fsdp > 1)
            saved = work.saved * (self._trace.kept_share if self._recomputes else 1)
        graph = _FIXED_BYTES + _BYTES_PER_OP * len(self._trace.program.ops)
        graph += _BYTES_PER_WEIGHT * len(self._trace.model.weights)
        activations = rows * max(_ACTIVATIONS * saved, saved + work.largest * self._recomputes)
        return self._weights + self._slots + gradients + gathered + activations + graph

    def traffic(self) -> dict[str, float]:
        """The bytes for each axis. A ring sends all but a worker's own part, twice for a sum."""
        work, sizes, (whole, sharded) = self._work, self._sizes, self._work.trained
        rows = work.looked_up * self._rows
        inside, between = 1 - 1 / sizes.fsdp, 1 - 1 / sizes.data
        gathered = work.weights[1] if self._is_pipeline else work.gathered
        summed = 2 * between * self._gradients
        if sizes.fsdp * sizes.tensor == 1:
            summed += (sizes.data - 1) * rows - 2 * between * work.sparse
        window = getattr(find(self._trace.model.optimizer, Accumulate), "steps", 1)
        repeats = 1.25 if self._recomputes and not self._is_pipeline else 1
        return {
            "tensor": work.sent * self._rows * repeats + work.joined * self._micro_batches,
            "stages": work.crossing * self._rows + work.shared,
            "fsdp": inside * (gathered + 2 * whole + sharded - work.sparse)
            + (sizes.fsdp - 1) * rows,
            "data": summed / window,
        }

    def seconds(self, hardware: Hardware) -> float:
        work, sizes, count = self._work, self._sizes, self._micro_batches
        passes = 2 * work.multiply_adds * self._rows / (_OF_FLOPS * hardware.flops)
        touched = 2 * work.touched * self._rows + (3 + 2 * self._is_pipeline) * count * sum(
            work.weights
        )
        passes = (passes + touched / hardware.memory_bandwidth) * (4 / 3 if self._recomputes else 1)
        passes += hardware.latency * work.collectives * count
        update = (3 * self._gradients + 2 * self._slots) / hardware.memory_bandwidth
        span, blocking, overlapped = 1, 0.0, 0.0
        for axis, sent in self.traffic().items():
            span *= getattr(sizes, axis)
            is_far = span > hardware.workers_per_host
            seconds = sent / (
                hardware.network_bandwidth if is_far else _OF_BANDWIDTH * hardware.bandwidth
            )
            if axis == "tensor":
                passes += seconds
            elif is_far and not self._is_pipeline and (axis == "fsdp" or sizes.tensor == 1):
                overlapped += seconds
            else:
                blocking += seconds
        bubble = (count + sizes.stages - 1) / count
        return max(passes * bubble, overlapped) + blocking + update
