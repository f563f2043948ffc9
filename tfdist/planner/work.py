"""What the traced step holds, computes and sends on each stage, for one size of `tensor`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfdist.comm import ProcessGroup, buckets
from tfdist.parallel import costs, fsdp
from tfdist.parallel.pipeline import network, pieces
from tfdist.parallel.tensor import routes, slicer
from tfdist.parallel.tensor.placement import Placement, Placements
from tfdist.parallel.tensor.program import MEASURES
from tfdist.parallel.tensor.routes import PARTIAL
from tfdist.parallel.tensor.rules import Rules
from tfdist.planner.trace import Trace, bytes_of, values_of
from tfdist.sharding import gathering
from tfdist.sharding.slicing import Sliced

#: Their result shares the memory of their first operand.
_VIEWS = "EnsureShape ExpandDims Identity IdentityN Reshape Squeeze StopGradient".split()  # noqa: SIM905


@dataclasses.dataclass
class Work:
    """One stage's figures on its worker with the largest slices. Sizes are in bytes.

    Those from `saved` on are for the whole global batch, and shrink with a worker's rows.

    Attributes:
        weights, trained: All that the stage has, and those with a gradient. Each is a pair: the
            weights that stay whole under `fsdp`, and those that it shards.
        gathered: What `fsdp` gathers in one step, and `window` the most of that at one time.
        shared: Gradients that it all-reduces with other stages, times the share that is sent.
        sparse: The embeddings' gradients that are sent as rows, as if they were dense.
        joined: Gradients of whole weights that the `tensor` axis sends, in each backward pass.
        saved: Activations that the backward pass needs. `largest` is the largest of all.
        touched: What ops other than products write.
        looked_up: The rows that are sent in the place of `sparse`.
        sent: Within the `tensor` axis, in a number of `collectives`.
        crossing: To other stages.
    """

    weights: list[float] = dataclasses.field(default_factory=lambda: [0, 0])
    trained: list[float] = dataclasses.field(default_factory=lambda: [0, 0])
    gathered: float = 0
    window: float = 0
    shared: float = 0
    sparse: float = 0
    joined: float = 0
    saved: float = 0
    largest: float = 0
    multiply_adds: float = 0
    touched: float = 0
    looked_up: float = 0
    sent: float = 0
    collectives: int = 0
    crossing: float = 0


class Partitioned:
    """The traced step, as `workers` of the `tensor` axis would compute it.

    Attributes:
        slices: Those of each weight that has any, by its `id`.
    """

    def __init__(self, trace: Trace, workers: int, rules: Rules, min_shard_size: int) -> None:
        self._trace, self._workers, self._min_size = trace, workers, max(min_shard_size, 1)
        self._weights = {id(weight): weight for weight in trace.model.weights}
        group, wishes = ProcessGroup(0, workers, 1.0, None), rules.for_model(trace.model)
        for key in (key for key in self._weights if not self._is_large(key)):
            wishes.settle(key, None)
        self.slices: dict[int, Sliced] = {}
        self._placements = None
        if workers > 1:
            chosen = slicer.choose([trace.regions], trace.model.weights, wishes, group)
            self.slices = {key: sliced for key, (sliced, _) in chosen.items()}
            reads = {op: self.slices[key] for op, key in trace.reads.items() if key in self.slices}
            dense = ((k, g) for k, g in trace.gradients.items() if isinstance(g, tf.Tensor))
            cuts = {id(each): self.slices[key] for key, each in dense if key in self.slices}
            self._placements = Placements(trace.program, group, reads, cuts)

    @functools.cache  # noqa: B019
    def on(self, stages: int) -> list[Work]:
        """Raises a `UsageError` if the model cannot be cut so."""
        trace, works = self._trace, [Work() for _ in range(stages)]
        holders: dict[int, set[int]] = collections.defaultdict(set)
        if stages > 1:
            owners = pieces.assign(trace.calls, stages, None)
            width = tf.as_dtype(trace.model.compute_dtype).size
            for stage, work in enumerate(works):
                work.crossing = trace.rows * width * network.crossing(trace.calls, owners, stage)
            for call, owner in zip(trace.calls, owners, strict=True):
                for weight in call.weights:
                    holders[id(weight)].add(owner)
        homes = {key: holders[key] or {stages - 1} for key in self._weights}
        self._add_weights(works, homes)
        self._add_ops(works, homes)
        if stages == 1:
            works[0].gathered, works[0].window = self._gathers()
        return works

    def _add_weights(self, works: Sequence[Work], homes: Mapping[int, set[int]]) -> None:
        for key, weight in self._weights.items():
            size, gradient = (
                bytes_of(weight) * _share(self.slices.get(key)),
                self._trace.gradients.get(key),
            )
            for work in (works[stage] for stage in homes[key]):
                work.weights[self._is_large(key)] += size
                if gradient is not None:
                    work.trained[self._is_large(key)] += size
                    work.shared += 2 * size * (1 - 1 / len(homes[key]))
                if isinstance(gradient, tf.IndexedSlices) and self._is_large(key):
                    work.sparse += size
                    work.looked_up += _bytes(values_of(gradient)) * _share(self.slices.get(key))

    def _add_ops(self, works: Sequence[Work], homes: Mapping[int, set[int]]) -> None:
        """An op of the forward pass is on its inputs' last stage, a later one on their first."""
        trace, of_rows = self._trace, self._trace.program.of_inputs
        stages: dict[tf.Operation, int] = {}
        saved: dict[int, tf.Tensor] = {}
        for op in trace.program.ops:
            given = routes.operands(op)
            if op in trace.reads:
                stages[op] = min(homes[trace.reads[op]])
            elif op in trace.forward:
                stages[op] = max((stages[x.op] for x in given), default=0)
            else:
                own = (stages[x.op] for x in given if x.op in of_rows and x.dtype.is_floating)
                stages[op] = min(own, default=len(works) - 1)
                kept = (_viewed(x) for x in given if x.op in trace.forward and x.op in of_rows)
                saved |= {} if op.type in MEASURES else {id(x): x for x in kept}
            work = works[stages[op]]
            if op in of_rows and op.outputs and op.type not in _VIEWS:
                size, products = self._local_bytes(op.outputs[0]), costs.multiply_adds([op])
                is_partial = self._placement(op.outputs[0]) is PARTIAL
                share = 1 / self._workers if is_partial else _share(self._placement(op.outputs[0]))
                work.multiply_adds += products * share
                if op in trace.forward:
                    work.largest = max(work.largest, size)
                    work.touched += 0 if products else 3 * size  # and twice in the backward pass
        for tensor in saved.values():
            works[stages[tensor.op]].saved += self._local_bytes(tensor)
        if self._placements:
            self._add_slicing(works, stages, self._placements)

    def _add_slicing(
        self, works: Sequence[Work], stages: Mapping[tf.Operation, int], placements: Placements
    ) -> None:
        """What the `tensor` axis sends, and what its slices save between the stages."""
        trace = self._trace
        gradients = set(map(id, trace.program.results[1:]))
        for key, tensor in placements.joined.items():
            work, is_partial = works[stages[tensor.op]], placements[tensor] is PARTIAL
            size = (1 + is_partial) * (1 - 1 / self._workers) * _bytes(tensor)
            if key in gradients:
                work.joined += size
            else:
                work.sent += size
                work.collectives += 1
        links = {
            (id(x), stages[op]): x
            for op in trace.program.ops
            if op in trace.forward
            for x in routes.operands(op)
            if stages[x.op] != stages[op] and x.op in trace.program.of_inputs
        }
        for stage, work in enumerate(works):
            own = [x for (_, to), x in links.items() if stage in (stages[x.op], to)]
            if whole := sum(map(_bytes, own)):
                work.crossing *= sum(map(self._local_bytes, own)) / whole

    def _gathers(self) -> tuple[float, float]:
        """Follows `sharding.gathering`, where the reads of a step share the latest few gathers."""
        trace, keys = self._trace, list(filter(self._is_large, self._weights))
        whole = [bytes_of(self._weights[key]) for key in keys]
        units = fsdp.units(whole, buckets.DEFAULT_BUCKET_BYTES)
        unit_of = {keys[place]: index for index, unit in enumerate(units) for place in unit}
        sizes: list[dict[int, float]] = [{} for _ in units]
        for op, key in trace.reads.items():
            if key in unit_of:
                users = op.outputs[0].consumers()
                value = (
                    users[0].outputs[0] if [x.type for x in users] == ["Cast"] else op.outputs[0]
                )
                sizes[unit_of[key]][key] = _bytes(value) * _share(self.slices.get(key))
        of_rows, behind = trace.program.of_inputs, dict[tf.Operation, set[int]]()
        window, total, most = collections.deque[int](maxlen=gathering.WINDOW), 0.0, 0.0
        for op in trace.program.ops:
            used = {unit for x in op.inputs for unit in behind.get(x.op, ())}
            if trace.reads.get(op) in unit_of:
                used = {unit_of[trace.reads[op]]}
            if op not in of_rows and op.type not in MEASURES:
                behind[op] = used
            for unit in used if op in of_rows and op.type not in MEASURES else ():
                if unit not in window:
                    window.append(unit)
                    total += sum(sizes[unit].values())
                    most = max(most, sum(sum(sizes[each].values()) for each in window))
        return total, most

    def _is_large(self, key: int) -> bool:
        return math.prod(self._weights[key].shape) >= self._min_size

    def _placement(self, tensor: tf.Tensor) -> Placement | None:
        return self._placements[tensor] if self._placements else None

    def _local_bytes(self, tensor: tf.Tensor) -> float:
        return _bytes(tensor) * _share(self._placement(tensor))


def _share(placement: Placement | None) -> float:
    return max(placement.lengths) / placement.length if isinstance(placement, Sliced) else 1


def _bytes(tensor: tf.Tensor) -> int:
    is_numeric = tensor.dtype not in (tf.resource, tf.variant, tf.string)
    return costs.elements(tensor.shape) * tensor.dtype.size if is_numeric else 0


def _viewed(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _VIEWS:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
