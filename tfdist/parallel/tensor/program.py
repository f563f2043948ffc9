"""The part of a traced graph that has to run, prepared for slicing."""

import collections
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tfdist import internals
from tfdist.internals import tracing
from tfdist.parallel.tensor import routes
from tfdist.parallel.tensor.routes import Route
from tfdist.parallel.tensor.shapes import Shapes

#: The ops that need no element of their inputs.
MEASURES = internals.SHAPES | {"Rank"}


class Program:
    """The ops that `effects` and `results` need.

    Attributes:
        ops: Each comes after those that it depends on, and else in the order of their creation.
        of_inputs: Those that depend on the batch.
        of_weights: Those whose numbers depend on a variable's, other than by a broadcast.
    """

    def __init__(self, effects: Iterable[tf.Operation], results: Sequence[tf.Tensor]) -> None:
        self.results = results
        needed = _after_their_inputs([*effects, *(x.op for x in results)])
        self.ops = _after_their_inputs(sorted(needed, key=tracing.position))
        self._shapes = Shapes()
        self._routes: dict[tf.Operation, list[Route]] = {}
        self._uses: dict[int, list[tuple[tf.Operation, int]]] = collections.defaultdict(list)
        self._is_result = set(map(id, results))
        self.of_inputs, self.of_weights = set[tf.Operation](), set[tf.Operation]()
        with tracing.without_tracebacks():
            for op in self.ops:
                self._shapes.add(op)
                self._note_sources(op)
                for index, tensor in enumerate(() if op.type in MEASURES else routes.operands(op)):
                    self._uses[id(tensor)].append((op, index))

    def _note_sources(self, op: tf.Operation) -> None:
        given = routes.operands(op)
        is_input = op.type == "Placeholder" and op.outputs[0].dtype != tf.resource
        if is_input or any(x.op in self.of_inputs for x in given):
            self.of_inputs.add(op)
        is_read = op.type in ("ReadVariableOp", "ResourceGather")
        is_derived = any(x.op in self.of_weights and x.dtype.is_floating for x in given)
        if (is_read or is_derived) and op.type != "BroadcastTo":
            self.of_weights.add(op)

    def is_activation(self, tensor: tf.Tensor) -> bool:
        is_learned = tensor.dtype.is_floating and tensor.op in self.of_weights
        return is_learned and tensor.op in self.of_inputs

    def routes(self, op: tf.Operation) -> list[Route]:
        if op not in self._routes:
            self._routes[op] = routes.of(op, self._shapes.known)
        return self._routes[op]

    def route_from(self, op: tf.Operation, operand: int, axis: int) -> Route | None:
        return next((each for each in self.routes(op) if each.inputs.get(operand) == axis), None)

    def route_to(self, tensor: tf.Tensor, axis: int) -> Route | None:
        found = (r for r in self.routes(tensor.op) if r.outputs[tensor.value_index] == axis)
        return next(found, None)

    def uses(self, tensor: tf.Tensor) -> list[tuple[tf.Operation, int]]:
        """The ops that read a tensor's elements, each with its place among their operands."""
        return self._uses[id(tensor)]

    def is_used_once(self, tensor: tf.Tensor) -> bool:
        return len(self.uses(tensor)) == 1 and id(tensor) not in self._is_result


def _after_their_inputs(roots: Sequence[tf.Operation]) -> list[tf.Operation]:
    """The roots and all that they depend on. Graphs are too deep for recursion."""
    ordered: list[tf.Operation] = []
    stack, seen = [(op, False) for op in reversed(roots)], set()
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            earlier = [*(x.op for x in routes.operands(op)), *op.control_inputs]
            stack.append((op, True))
            stack += [(each, False) for each in sorted(earlier, key=tracing.position)[::-1]]
    return ordered
