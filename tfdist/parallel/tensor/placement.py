"""Decides how each op of a program is computed, from the slices of the weights onwards.

An op takes a route on which its operands are sliced already, and whatever does not fit that route
is made whole. A partial sum is all-reduced as late as possible, so that several are added first.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tfdist.comm import ProcessGroup
from tfdist.internals import tracing
from tfdist.parallel import costs
from tfdist.parallel.tensor import routes
from tfdist.parallel.tensor.program import MEASURES, Program
from tfdist.parallel.tensor.routes import PARTIAL, WHOLE, Route, Unsliced
from tfdist.sharding import slicing
from tfdist.sharding.slicing import Sliced

Placement: TypeAlias = Sliced | Unsliced

#: They are linear in their first operand, and do not enlarge it.
_LINEAR = "Cast EnsureShape ExpandDims Identity Neg Reshape Squeeze Sum Transpose".split()  # noqa: SIM905


class Decision(NamedTuple):
    """How one op is computed.

    Attributes:
        needs: The placement in which it takes each operand.
        results: That of each output.
        mark: One of `slicing`'s, if the op only stands for a change of placement.
    """

    op: tf.Operation
    needs: Sequence[Placement]
    results: Sequence[Placement]
    mark: str | None = None

    @property
    def operands(self) -> Sequence[tf.Tensor]:
        return self.op.inputs[:1] if self.mark == slicing.CUT else routes.operands(self.op)


class Placements:
    """`placements[tensor]` is how a tensor is computed. Nothing here adds an op or communicates.

    Args:
        reads: Ops that give a slice of a weight, beside those that `slicing.join` has marked.
        cuts: By `id`, the results of which only a slice is wanted. The others are wanted whole.

    Attributes:
        joined: The sliced and partial tensors that are also needed whole, by `id`.
    """

    def __init__(
        self,
        program: Program,
        group: ProcessGroup,
        reads: Mapping[tf.Operation, Sliced],
        cuts: Mapping[int, Sliced] | None = None,
    ) -> None:
        self.program, self.group, self._reads = program, group, reads
        self.joined: dict[int, tf.Tensor] = {}
        self.decisions: list[Decision] = []
        self._placements: dict[int, Placement] = {}
        self._weights: set[int] = set()
        self._wanted = self._slices_for_cuts(dict(cuts := cuts or {}))
        for op in program.ops:
            self._note(self._decide(op))
        self.joined |= {
            id(x): x for x in program.results if self[x] not in (WHOLE, cuts.get(id(x)))
        }

    def __getitem__(self, tensor: tf.Tensor) -> Placement:
        return self._placements.get(id(tensor), WHOLE)

    def _note(self, decision: Decision) -> None:
        self.decisions.append(decision)
        operands, outputs = decision.operands, decision.op.outputs
        for tensor, need in zip(operands, decision.needs, strict=True):
            if self[tensor] not in (WHOLE, need):
                self.joined[id(tensor)] = tensor
        self._placements.update(zip(map(id, outputs), decision.results, strict=True))
        sizes = {x.shape.num_elements() for x in operands if id(x) in self._weights}
        if decision.mark == slicing.JOIN or (sizes and decision.op.type not in routes.PRODUCTS):
            alike = (x for x in outputs if not sizes or x.shape.num_elements() in sizes)
            self._weights.update(map(id, alike))

    def _decide(self, op: tf.Operation) -> Decision:
        have = [self[x] for x in routes.operands(op)]
        whole = Decision(op, [WHOLE] * len(have), [WHOLE] * len(op.outputs))
        if sliced := self._reads.get(op) or self._marked(op, "EnsureShape", slicing.JOIN):
            return Decision(op, [WHOLE], [sliced], slicing.JOIN)
        if sliced := self._marked(op, "StridedSlice", slicing.CUT):
            return Decision(op, [sliced], [WHOLE], slicing.CUT)
        wanted = self._wanted.get(op)
        if not wanted and all(each is WHOLE for each in have):
            return whole
        if op.type in MEASURES:
            return whole._replace(needs=have)
        if op.type == "IdentityN":
            if tracing.marked(op, slicing.WHOLE) is not None:
                plain = [WHOLE if getattr(each, "repeats", 1) > 1 else each for each in have]
                return whole._replace(needs=plain, mark=slicing.WHOLE)
            kept = [self._at_hand(x) for x in op.inputs]
            return Decision(op, kept, kept)
        if decision := self._on_partial_sums(op):
            return decision
        options = [wanted] if wanted else list(self._on_slices(op))
        return min(options, key=self._cost, default=whole)

    def _marked(self, op: tf.Operation, kind: str, mark: str) -> Sliced | None:
        return slicing.marked(op, mark, self.group) if op.type == kind else None

    def _at_hand(self, tensor: tf.Tensor) -> Placement:
        """A tensor that has been made whole stays so, or slices would spread where they cost."""
        is_whole = id(tensor) in self.joined and id(tensor) not in self._weights
        return WHOLE if is_whole or self[tensor] is PARTIAL else self[tensor]

    def _on_partial_sums(self, op: tf.Operation) -> Decision | None:
        given = routes.operands(op)
        lone = [self[x] is PARTIAL and self.program.is_used_once(x) for x in given]
        needs = [PARTIAL if is_lone else WHOLE for is_lone in lone]
        if op.type in ("AddN", "AddV2") and sum(lone) > 1:
            return Decision(op, needs, [PARTIAL if all(lone) else WHOLE])
        if op.type in _LINEAR and lone[0]:
            before, after = given[0].dtype, op.outputs[0].dtype
            if after == before or (after.is_floating and after.size > before.size):
                return Decision(op, needs, [PARTIAL])
        return None

    def _on_slices(self, op: tf.Operation) -> Iterator[Decision]:
        given, is_element_wise = routes.operands(op), op.type in routes.ELEMENT_WISE_OPS
        if is_element_wise and any(self._is_whole_activation(x, op.outputs[0]) for x in given):
            return  # or a gradient's slices would spread along the residual stream
        for index, tensor in enumerate(given):
            if not isinstance(sliced := self._at_hand(tensor), Sliced):
                continue
            if op.type == "Reshape" and not routes.unbroadcast(op):
                after = op.outputs[0].shape
                if after.rank and (result := sliced.reshaped(tensor.shape, after)):
                    yield Decision(op, [sliced, WHOLE], [result])
            elif sliced.repeats == 1 or is_element_wise or op.type in routes.PRODUCTS:
                route = self.program.route_from(op, index, sliced.axis)
                if route and (decision := _following(op, route, sliced)):
                    yield decision

    def _is_whole_activation(self, tensor: tf.Tensor, like: tf.Tensor) -> bool:
        is_alike = tensor.shape.rank and tensor.shape == like.shape
        return (
            bool(is_alike) and self._at_hand(tensor) is WHOLE and self.program.is_activation(tensor)
        )

    def _cost(self, decision: Decision) -> tuple[int, int]:
        """The elements of weights that would be gathered, and then those of other tensors."""
        pairs = zip(decision.operands, decision.needs, strict=True)
        moved = [x for x, need in pairs if self._at_hand(x) not in (WHOLE, need)]
        weights = (x for x in moved if id(x) in self._weights)
        return sum(costs.elements(x.shape) for x in weights), sum(
            costs.elements(x.shape) for x in moved
        )

    def _slices_for_cuts(self, wanted: dict[int, Sliced]) -> dict[tf.Operation, Decision]:
        """The ops from a product to a gradient's cut compute only the slice that will be kept."""
        decisions: dict[tf.Operation, Decision] = {}
        for op in reversed(self.program.ops):
            needs: Sequence[Placement | None] = [self._marked(op, "StridedSlice", slicing.CUT)]
            if len(op.outputs) == 1 and (sliced := wanted.get(id(op.outputs[0]))):
                route = self.program.route_to(op.outputs[0], sliced.axis)
                if route and (decision := _following(op, route, sliced)):
                    decisions[op] = decision
                    needs = () if op.type in routes.PRODUCTS else decision.needs
            for tensor, need in zip(routes.operands(op), needs, strict=False):
                if isinstance(need, Sliced) and self.program.is_used_once(tensor):
                    wanted[id(tensor)] = need
        return decisions


def _following(op: tf.Operation, route: Route, sliced: Sliced) -> Decision | None:
    """Takes a route with the shares of `sliced`, if all its dimensions can be divided so."""

    def placed(tensor: tf.Tensor, axis: int | Unsliced) -> Placement | None:
        if isinstance(axis, Unsliced):
            return axis
        if tensor.shape[axis] is None and sliced.repeats > 1:
            return None
        return sliced.moved(axis, tensor.shape[axis] or sliced.length)

    needs = [placed(x, route.inputs.get(i, WHOLE)) for i, x in enumerate(routes.operands(op))]
    results = list(map(placed, op.outputs, route.outputs))
    if None in needs or None in results:
        return None
    return Decision(op, list(filter(None, needs)), list(filter(None, results)))
