"""Copies a traced graph so that it computes on slices, with collectives where those end."""

import bisect
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, functional
from tfdist.internals import sharded, tracing
from tfdist.internals.variables import is_never_run
from tfdist.kernels import passes
from tfdist.parallel.tensor import agreement, local
from tfdist.parallel.tensor.placement import Decision, Placement, Placements
from tfdist.parallel.tensor.program import Program
from tfdist.parallel.tensor.routes import PARTIAL, WHOLE
from tfdist.sharding import slicing
from tfdist.sharding.slicing import Sliced
from tfdist.types import ConcreteFunction

T = TypeVar("T")


def run(group: ProcessGroup, compute: Callable[[], T]) -> T:
    """Adds what `compute` does to the graph that is being traced, on slices where that can be."""
    is_plain = group.size == 1 or tf.executing_eagerly() or is_never_run() or sharded.is_taping()
    if is_plain or slicing.is_partitioned():
        return compute()

    def declared() -> T:
        slicing.declare_partitioned()
        return compute()

    def checked(function: ConcreteFunction) -> list[tf.Tensor]:
        agreement.require_same_inputs(group, function.graph)
        return call(group, function)

    return passes.through(checked, declared)


def call(group: ProcessGroup, function: ConcreteFunction) -> list[tf.Tensor]:
    """Adds a function without arguments to the graph that is being traced. Returns its results."""
    traced = function.graph
    internals.keep_alive(traced)
    agreement.share_seeds(group, traced)
    program = Program(filter(internals.is_stateful, traced.get_operations()), traced.outputs)
    values = {id(inner): outer for outer, inner in traced.captures}
    return Replay(Placements(program, group, {}), values).run()


class Replay:
    """Adds the ops of a program to the graph that is being traced.

    Args:
        values: By `id`, the tensor that stands for each placeholder. Each op's results are added.
    """

    def __init__(self, placements: Placements, values: dict[int, tf.Tensor]) -> None:
        self._placements, self._group, self._values = placements, placements.group, values
        self._whole: dict[int, tf.Tensor] = {}
        self._done: dict[tf.Operation, tf.Operation] = {}
        self._causes: list[tuple[int, tuple[tf.Operation, ...]]] = []

    def run(self) -> list[tf.Tensor]:
        """Returns the program's results, whole."""
        self._graph = tf.compat.v1.get_default_graph()
        with tracing.without_tracebacks():
            for decision in self._placements.decisions:
                if decision.op.type != "Placeholder":
                    self._add(decision)
            return [self._as(x, WHOLE, x.op) for x in self._placements.program.results]

    def causes(self) -> Iterator[tuple[tf.Operation, tuple[tf.Operation, ...]]]:
        """Each new op, with the old ones that it serves. For a collective, its source is first."""
        starts = [start for start, _ in self._causes]
        for index, op in enumerate(self._graph.get_operations()):
            if place := bisect.bisect_right(starts, index):
                yield op, self._causes[place - 1][1]

    def _add(self, decision: Decision) -> None:
        op = decision.op
        inputs = [
            self._as(x, n, op) for x, n in zip(decision.operands, decision.needs, strict=True)
        ]
        self._causes.append((self._graph.num_operations(), (op,)))
        is_plain = all(each is WHOLE for each in (*decision.needs, *decision.results))
        with tf.control_dependencies([self._done[c] for c in op.control_inputs if c in self._done]):
            if is_plain:
                self._done[op] = local.copy(op, inputs)
                outputs = agreement.with_same_noise(self._group, op, self._done[op].outputs)
            else:
                outputs = local.compute(self._group, decision, inputs)
                self._done[op] = outputs[0].op
        self._values.update(zip(map(id, op.outputs), outputs, strict=True))

    def _as(self, tensor: tf.Tensor, need: Placement, user: tf.Operation) -> tf.Tensor:
        have, value = self._placements[tensor], self._values[id(tensor)]
        if have == need:
            return value
        if have is not WHOLE and id(tensor) not in self._whole:
            self._causes.append((self._graph.num_operations(), (tensor.op, user)))
            with tf.name_scope("tensor"):
                if isinstance(have, Sliced):
                    self._whole[id(tensor)] = slicing.allgather(have, value)
                else:
                    self._whole[id(tensor)] = functional.allreduce(self._group, value)
            self._whole[id(tensor)].set_shape(tensor.shape)
        value = self._whole.get(id(tensor), value)
        if not isinstance(need, Sliced):
            assert need is not PARTIAL
            return value
        self._causes.append((self._graph.num_operations(), (user,)))
        return _taken(need, value)


def _taken(sliced: Sliced, whole: tf.Tensor) -> tf.Tensor:
    """A length that is not known may turn out to be 1, and is then broadcast."""
    if whole.shape.rank is not None and whole.shape[sliced.axis] is not None:
        return slicing.take(sliced, whole)
    is_broadcast, run = tf.shape(whole)[sliced.axis] == 1, sliced.mine
    mine = slice(tf.where(is_broadcast, 0, run.start), run.stop)
    return whole[(*[slice(None)] * sliced.axis, mine)]
