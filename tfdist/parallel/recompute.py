"""Activation recomputation without a pipeline (Chen et al., 2016, arxiv.org/abs/1604.06174).

The model is traced once, as always. After each `tape.gradient`, the new backward ops are rewired:
in place of an activation from inside a unit, they read a copy of the ops that made it. As in a
pipeline, only ops without state are copied. So the copy uses the random seeds, weights and
collectives' results of the forward pass, and changes no variable.
"""

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError
from tfdist.internals import SHAPES, inputs_first, sharded, tracing
from tfdist.overrides import override
from tfdist.parallel.units import Units
from tfdist.sharding.gathering import Gatherer
from tfdist.types import Gradient

T = TypeVar("T")


class Recomputation:
    """Keeps only the activations between a model's units, and computes the others twice."""

    def __init__(self, model: keras.Model) -> None:
        self._units = Units(model)
        self._calls: dict[tf.Graph, list[tuple[keras.Layer, int]]] = collections.defaultdict(list)
        self._backward: set[tf.Operation] = set()
        self._is_in_block = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A context that notes where each layer's ops start."""
        if tf.executing_eagerly():
            raise UsageError(
                "`recompute=True` rewrites the traced training step, and an eager step has no "
                "graph. Remove `run_eagerly=True`, or remove `recompute=True` while you debug."
            )
        with override(keras.Layer, "__call__", self._noting(keras.Layer.__call__)):
            yield

    def rewrite(self, sources: Sequence[object]) -> "_BackwardPass":
        """A `backward.Rewriter`."""
        calls = self._calls[tf.compat.v1.get_default_graph()]
        starts = [calls[at][1] for at in self._units.starts([layer for layer, _ in calls])]
        return _BackwardPass(starts, self._backward)

    def _noting(self, stock: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(stock)  # which also makes autograph treat it as Keras's own
        def call(layer: keras.Layer, /, *args: object, **kwargs: object) -> T:
            if self._is_in_block or tf.executing_eagerly():
                return stock(layer, *args, **kwargs)
            graph, is_block = tf.compat.v1.get_default_graph(), self._units.is_block(layer)
            if is_block or not isinstance(layer, keras.Model):
                self._calls[graph].append((layer, tracing.position(tf.no_op())))
            with override(self, "_is_in_block", is_block):
                return stock(layer, *args, **kwargs)

        return call


class _BackwardPass:
    """The ops of one `tape.gradient`.

    Args:
        starts: For each unit, the position in the graph after which its ops start.
        backward: The ops of all backward passes so far. This adds its own.
    """

    def __init__(self, starts: Sequence[int], backward: set[tf.Operation]) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._starts, self._backward = starts, backward
        self._last, self._before = len(starts) - 1, self._graph.num_operations()
        self._weights: dict[int, dict[int, tf.Tensor]] = {}

    def inputs_for(self, op_type: str, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Gathers a unit's sharded weights again. Later that would reorder the collectives."""
        gatherer = Gatherer.of(self._graph)
        if gatherer.reads and op_type not in SHAPES:
            own = (x for x in inputs if tf.is_symbolic_tensor(x) and x.graph is self._graph)
            for unit in sorted({self._unit_of(x.op) for x in own if x.shape.rank not in (0, 1)}):
                if unit in range(self._last) and unit not in self._weights:
                    read = [value for op, value in gatherer.reads if self._unit_of(op) == unit]
                    with sharded.without_taping():
                        self._weights[unit] = gatherer.again(read)
        return inputs

    def finish(self, gradients: list[Gradient | None]) -> list[Gradient | None]:
        self._ops = internals.ops_since(self._graph, self._before)
        self._backward.update(own := set(self._ops))
        results = filter(tf.is_symbolic_tensor, tf.nest.flatten(gradients, expand_composites=True))
        effects = (x for op in self._ops if internals.is_stateful(op) for x in op.inputs)
        needed = inputs_first([*results, *effects], _inputs, lambda x: x.op not in own)
        self._needed = {tensor.op for tensor in needed}  # TensorFlow prunes the others
        self._readers: dict[int, list[tf.Operation]] = collections.defaultdict(list)
        for op in self._ops:
            if op in self._needed and op.type not in SHAPES:  # those run at once, and keep nothing
                for unit in {self._unit_of(x.op) for x in op.inputs if not self._is_kept(x)}:
                    self._readers[unit].append(op)
        with tf.name_scope("recompute"):
            self._rewire()
        self._backward.update(internals.ops_since(self._graph, self._before))
        return gradients

    def _rewire(self) -> None:
        """Recomputes one unit at a time, from the last but one: the last would save nothing.

        The copies wait until all later units are done. Otherwise Grappler would merge them with
        the originals, or the executor would run them all at the start.
        """
        phases = self._phases()
        gate: list[tf.Operation] = []
        for unit in sorted(self._readers, reverse=True):
            done = [op for later in list(phases) if later > unit for op in phases.pop(later)]
            inner = {x.op for op in done for x in op.inputs}
            ends = [op for op in done if op not in inner]
            with tf.control_dependencies(gate + ends):
                gate = [tf.no_op("gate")]
            with tf.control_dependencies(gate):
                self._recompute(unit)

    def _phases(self) -> dict[int, list[tf.Operation]]:
        """The needed ops, by the earliest unit whose recomputation they wait for."""
        phase = {op: unit for unit in sorted(self._readers)[::-1] for op in self._readers[unit]}
        phases = collections.defaultdict(list)
        gathers: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        for unit, readers in self._readers.items():
            for op in readers:
                gathers[op] += [x.op for x in self._weights.get(unit, {}).values()]
        stateful: list[tf.Operation] = []  # the latest: TensorFlow will make the next wait for it
        for op in self._ops:
            earlier = [op, *(x.op for x in op.inputs), *op.control_inputs, *gathers[op]]
            if internals.is_stateful(op):
                earlier, stateful = earlier + stateful, [op]
            phase[op] = min(phase.get(each, self._last) for each in earlier)
            if op in self._needed:
                phases[phase[op]].append(op)
        return phases

    def _recompute(self, unit: int) -> None:
        readers = self._readers[unit]
        wanted = [x for op in readers for x in op.inputs if self._unit_of(x.op) == unit]
        weights = self._weights.get(unit, {})
        missing = inputs_first(wanted, _inputs, lambda x: id(x) in weights or self._is_kept(x))
        ops = dict.fromkeys(x.op for x in missing)
        values = dict(weights)
        for op in ops:
            copy = internals.copy_op(op, [values.get(id(x), x) for x in op.inputs])
            values.update(zip(map(id, op.outputs), copy.outputs, strict=True))
        for op in readers:
            for index, tensor in enumerate(op.inputs):
                if tensor.op in ops:
                    tracing.replace_input(op, index, values[id(tensor)])

    def _is_kept(self, tensor: tf.Tensor) -> bool:
        """What leaves its unit is kept. So are scalars and vectors, such as shapes and seeds."""
        op, unit = tensor.op, self._unit_of(tensor.op)
        return (
            unit not in range(self._last)
            or op in self._backward
            or tensor.shape.rank in (0, 1)
            or not internals.is_repeatable(op)
            or any(self._unit_of(x) != unit and x not in self._backward for x in tensor.consumers())
        )

    def _unit_of(self, op: tf.Operation) -> int:
        return bisect.bisect_left(self._starts, tracing.position(op)) - 1


def _inputs(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
    return tensor.op.inputs
