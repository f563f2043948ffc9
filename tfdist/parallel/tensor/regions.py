"""Chooses along which axis each weight is sliced, from the graph of a forward pass.

A *region* is one dimension, followed through all the tensors that have it: the heads of an
attention layer, the units of a feed-forward block, or the vocabulary. If its weights are sliced
along it, no worker communicates until a product sums over it. The regions that slice the most
weights for each element that is sent are taken first. For a Transformer that is Megatron's layout.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping

import tensorflow as tf

from tfdist.comm import ProcessGroup
from tfdist.parallel import costs
from tfdist.parallel.tensor import routes
from tfdist.parallel.tensor.program import Program
from tfdist.parallel.tensor.routes import PARTIAL, Route
from tfdist.sharding.slicing import Sliced


@dataclasses.dataclass
class Region:
    """Weights go by their `id`.

    Attributes:
        weights, axes: The axis of each weight and, by its `id`, of each tensor.
        units: The greatest common divisor of their lengths, such as the number of key heads.
        is_whole: Whether it reaches back to all the weights that lead into it.
        inputs: The `id` of each whole activation that enters one of its products.
        score: The weights that it slices for each element that it sends.
    """

    is_whole: bool
    weights: dict[int, int] = dataclasses.field(default_factory=dict)
    axes: dict[int, int] = dataclasses.field(default_factory=dict)
    ops: dict[tf.Operation, Route] = dataclasses.field(default_factory=dict)
    units: int = 0
    inputs: set[int] = dataclasses.field(default_factory=set)
    score: float = 0


class Regions:
    """The regions of a forward pass.

    Args:
        reads: The `id` of the weight that each op reads.
    """

    def __init__(self, program: Program, reads: Mapping[tf.Operation, int]) -> None:
        self._program, self._reads = program, reads
        self._values: dict[int, list[tf.Tensor]] = collections.defaultdict(list)
        for op in filter(reads.__contains__, program.ops):
            self._values[reads[op]] += op.outputs

    def choose(
        self, group: ProcessGroup, free: Collection[int], given: Mapping[int, int]
    ) -> dict[int, Sliced]:
        """The slices of the weights that can be computed on in slices.

        Args:
            free: The weights that may be sliced along any axis.
            given: The axes of those that must be sliced.
        """
        wanted = {**dict.fromkeys(free), **given}
        seeds = [
            (weight, axis)
            for weight, (value, *_) in self._values.items()
            for axis in range(value.shape.rank)
            if weight in wanted and wanted[weight] in (None, axis)
            if value.shape.rank > 1 or weight in given
        ]
        found: list[Region] = []
        covered: set[tuple[int, int]] = set()
        for is_whole, seed in itertools.product((True, False), seeds):
            region = None if seed in covered else self._grow(*seed, wanted, Region(is_whole))
            if region and region.units >= group.size:
                found.append(region)
                covered.update(region.weights.items())
        found.sort(key=lambda each: (given.keys().isdisjoint(each.weights), -each.score))
        chosen: dict[int, Sliced] = {}
        taken = Region(True)
        for region in found:
            is_apart = (
                taken.ops.keys().isdisjoint(region.ops) and not chosen.keys() & region.weights
            )
            # A key head that the workers share stays whole. Its own all-reduce would cost more.
            is_shared = len(region.weights) == 1 and not region.inputs.isdisjoint(taken.inputs)
            is_shared &= not region.is_whole and given.keys().isdisjoint(region.weights)
            if is_apart and not is_shared:
                taken.ops |= region.ops
                taken.inputs |= region.inputs
                for weight, axis in region.weights.items():
                    length = self._values[weight][0].shape[axis]
                    chosen[weight] = Sliced.evenly(group, axis, length, region.units)
        return chosen

    def _grow(
        self, weight: int, axis: int, wanted: Mapping[int, int | None], region: Region
    ) -> Region | None:
        """The region of one axis of a weight, unless an op in it would need a whole tensor."""
        program, waiting = self._program, collections.deque([(self._values[weight][0], axis)])

        def leads_to_weights(tensor: tf.Tensor, axis: int) -> bool:
            if (op := tensor.op) in self._reads:
                return wanted.get(self._reads[op], -1) in (None, axis)
            is_open = op in program.of_weights and (region.is_whole or op not in program.of_inputs)
            return is_open and program.route_to(tensor, axis) is not None

        def take(op: tf.Operation, route: Route) -> bool:
            if op not in region.ops:
                region.ops[op], given = route, routes.operands(op)
                waiting.extend(
                    (given[i], a) for i, a in route.inputs.items() if leads_to_weights(given[i], a)
                )
                pairs = zip(op.outputs, route.outputs, strict=True)
                waiting.extend((x, axis) for x, axis in pairs if isinstance(axis, int))
            return region.ops[op] == route

        while waiting:
            tensor, axis = waiting.popleft()
            if id(tensor) in region.axes:
                if region.axes[id(tensor)] != axis:
                    return None
                continue
            region.axes[id(tensor)] = axis
            region.units = math.gcd(region.units, tensor.shape[axis] or 0)
            if tensor.op in self._reads:
                region.weights[weight := self._reads[tensor.op]] = axis
                waiting.extend((value, axis) for value in self._values[weight])
            elif (route := program.route_to(tensor, axis)) and not take(tensor.op, route):
                return None
            for op, index in program.uses(tensor):
                if op.type == "IdentityN":
                    waiting.append((op.outputs[index], axis))
                elif route := program.route_from(op, index, axis):
                    if not take(op, route):
                        return None
                elif tensor.shape.rank > 1:  # a vector, such as a moving mean, is cheap to gather
                    return None
        return self._scored(region)

    def _scored(self, region: Region) -> Region:
        """A partial sum is all-reduced, and so is the gradient of what enters a product whole."""
        sent: dict[int, float] = {}
        for op, route in region.ops.items():
            pairs = zip(op.outputs, route.outputs, strict=True)
            sent |= {id(x): costs.elements(x.shape) for x, axis in pairs if axis is PARTIAL}
            for tensor in op.inputs if op.type in routes.PRODUCTS else ():
                if id(tensor) not in region.axes and tensor.op in self._program.of_inputs:
                    while tensor.op.type in ("Cast", "Identity", "Reshape"):
                        tensor = tensor.op.inputs[0]
                    region.inputs.add(id(tensor))
                    sent[id(tensor)] = costs.elements(tensor.shape)
        sizes = (costs.elements(self._values[weight][0].shape) for weight in region.weights)
        region.score = sum(sizes) / (1 + sum(sent.values()))
        return region
