"""Which variables a graph reads and writes."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfdist.internals import tracing

#: The name scope of an optimizer's ops.
UPDATE_SCOPE = "tfdist_update"
#: That of the ops that bring the previous step's weights. To the analysis they change nothing.
ARRIVAL_SCOPE = "tfdist_arrival"


class Variables:
    """The variables of a graph that is still being traced."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._outside: dict[int, tf.Tensor] = {}
        self._by_handle: dict[int, tf.Variable] = {}

    def outside(self, placeholder: tf.Tensor) -> tf.Tensor | None:
        """The outer-graph or eager tensor that a placeholder captures."""
        if id(placeholder) not in self._outside:
            captures = getattr(placeholder.graph, "captures", ())
            self._outside |= {id(inner): outer for outer, inner in captures}
        return self._outside.get(id(placeholder))

    def behind(self, handle: tf.Tensor) -> tf.Variable | None:
        outer = self.outside(handle)
        if id(outer) not in self._by_handle:
            self._by_handle = tracing.variables_of(self._graph)
        return self._by_handle.get(id(outer))

    def read_by(self, op: tf.Operation) -> list[tf.Variable]:
        found = [self.behind(x) for x in op.inputs if x.dtype == tf.resource]
        return [variable for variable in found if variable is not None]

    def written(self) -> Iterator[tuple[tf.Variable, list[tf.Operation]]]:
        """Each variable that is changed other than by an optimizer, with the ops that do so."""
        for _, handle in list(self._graph.captures):
            variable = self.behind(handle) if handle.dtype == tf.resource else None
            ops = [] if variable is None else [op for op in writers(handle) if not is_update(op)]
            if ops:
                yield variable, ops


def writers(handle: tf.Tensor) -> list[tf.Operation]:
    """The ops that may change a variable, in the order of the program."""
    users = {op for op in handle.consumers() if ARRIVAL_SCOPE not in op.name}
    ops = {op for op in users if tracing.writes_to(op, handle)}
    return sorted(ops, key=tracing.position)


def earlier_writers(op: tf.Operation) -> list[tf.Operation]:
    """The ops that may have changed the variables of `op` before it."""
    ops = [writer for x in op.inputs if x.dtype == tf.resource for writer in writers(x)]
    return [writer for writer in ops if tracing.position(writer) < tracing.position(op)]


def follows_update(op: tf.Operation) -> bool:
    """Whether an op reads a variable that an optimizer may have changed in this step."""
    return any(map(is_update, earlier_writers(op)))


def is_final(op: tf.Operation) -> bool:
    """Whether an op reads its variables after all that changes them."""
    handles = [x for x in op.inputs if x.dtype == tf.resource]
    return len(earlier_writers(op)) == sum(len(writers(handle)) for handle in handles)


def updating() -> contextlib.AbstractContextManager[str]:
    """A context that marks new ops as part of an optimizer's update."""
    return tf.name_scope(UPDATE_SCOPE)


def is_update(op: tf.Operation) -> bool:
    return UPDATE_SCOPE in op.name
