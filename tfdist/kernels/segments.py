"""Cuts a traced graph at its collectives, and has XLA compile the segments between them.

XLA cannot contain an exchange. So each op that has state or that XLA lacks stays in TensorFlow's
graph, with its order unchanged, and a segment is a pure function of the tensors that enter it.
"""

import collections
import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tfdist import internals
from tfdist.internals import tracing, xla

#: The copy of each tensor that has one so far, by the tensor's `id`.
Values: TypeAlias = dict[int, tf.Tensor]

_OPAQUE = tf.string, tf.variant, tf.resource
#: With fewer ops that compute on more than a vector, a segment is not worth a call.
_FEWEST_OPS = 2


def call(
    function: tf.types.experimental.ConcreteFunction,
    stays_out: Callable[[tf.Operation], bool] = lambda op: False,
) -> list[tf.Tensor]:
    """Adds a function without arguments to the graph that is being traced, in segments.

    Returns its flat results.
    """
    return internals.own_function(lambda: _replay(function.graph, stays_out))()


def _replay(traced: tf.Graph, stays_out: Callable[[tf.Operation], bool]) -> list[tf.Tensor]:
    internals.keep_alive(traced)
    values, wanted = {id(inner): outer for outer, inner in traced.captures}, traced.outputs
    ops = _needed(traced)
    inside = {op for op in ops if not stays_out(op) and _compiles(op)} - _data_dependent(ops)
    levels = _levels(ops, inside)
    stages: dict[tuple[int, bool], list[tf.Operation]] = collections.defaultdict(list)
    for op in ops:
        if not _is_free(op):
            stages[-levels[op], op in inside].append(op)
    done: dict[tf.Operation, tf.Operation] = {}
    leaving = set(map(id, wanted))
    for stage in stages.values():
        own = set(stage)
        leaving |= {id(x) for op in stage for x in op.inputs if x.op not in own}
    with tracing.without_tracebacks():
        for (_, is_inside), stage in sorted(stages.items()):
            outputs = [x for op in stage for x in op.outputs if id(x) in leaving]
            if is_inside and outputs and sum(map(_is_heavy, stage)) >= _FEWEST_OPS:
                _call_segment(stage, outputs, values, done)
            else:
                _copy(stage, values, done)
        return [_value(x, values) for x in wanted]


def _needed(traced: tf.Graph) -> list[tf.Operation]:
    """The ops that have an effect, or that those or a result need, each after its inputs."""
    earlier: dict[tf.Operation, list[tf.Operation]] = {}
    waiting = [*filter(internals.is_stateful, traced.get_operations())]
    waiting += [x.op for x in traced.outputs]
    for op in waiting:
        if op not in earlier:
            earlier[op] = [*(x.op for x in op.inputs), *op.control_inputs]
            waiting += earlier[op]
    return list(graphlib.TopologicalSorter(earlier).static_order())


def _data_dependent(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops whose shapes may follow from a batch's values. XLA would compile them for each."""
    found, varying = set(), set[int]()
    for op in ops:
        is_length = op.type in ("Max", "Sum") and op.outputs[0].dtype.is_integer
        if is_length or internals.is_selection(op) or any(id(x) in varying for x in op.inputs):
            found.add(op)
            open_or_size = (
                x for x in op.outputs if x.dtype.is_integer or not x.shape.is_fully_defined()
            )
            varying.update(map(id, open_or_size))
    return found


def _compiles(op: tf.Operation) -> bool:
    is_plain = not any(x.dtype in _OPAQUE for x in (*op.inputs, *op.outputs))
    return bool(op.outputs) and is_plain and not op.device and _has_kernels(op)


def _has_kernels(op: tf.Operation) -> bool:
    if internals.is_stateful(op) or internals.is_selection(op):
        return False
    inner = (each for called in tracing.called_graphs(op) for each in called.get_operations())
    return op.type == "Placeholder" or (xla.has_kernel(op) and all(map(_has_kernels, inner)))


def _is_free(op: tf.Operation) -> bool:
    """Whether each user gets an argument or a constant by itself. XLA must see a shape's value."""
    return op.type in ("Placeholder", "Const") and not op.control_inputs


def _is_heavy(op: tf.Operation) -> bool:
    return op.outputs[0].dtype.is_floating and _rank(op.outputs[0]) > 1


def _rank(tensor: tf.Tensor) -> int:
    return 2 if tensor.shape.rank is None else tensor.shape.rank


def _levels(ops: Sequence[tf.Operation], inside: set[tf.Operation]) -> dict[tf.Operation, int]:
    """How many cuts must follow each op. Each runs as late as it can, to keep no result waiting."""
    levels = dict.fromkeys(ops, 0)

    def cuts(op: tf.Operation) -> Iterable[tuple[tf.Operation, bool]]:
        """XLA ignores control edges, so one that leaves a segment ends it."""
        yield from ((x.op, x.op in inside and op not in inside) for x in op.inputs)
        yield from ((earlier, earlier in inside) for earlier in op.control_inputs)

    for op in reversed(ops):
        for earlier, is_cut in cuts(op):
            levels[earlier] = max(levels[earlier], levels[op] + is_cut)
    for op in filter(inside.__contains__, ops):  # but a reduction runs early, to free its input
        if any(x.op in inside and _rank(x) > _rank(op.outputs[0]) for x in op.inputs):
            bounds = (levels[each] - is_cut for each, is_cut in cuts(op) if not _is_free(each))
            levels[op] = min(bounds, default=levels[op])
    return levels


def _call_segment(
    ops: Sequence[tf.Operation],
    outputs: Sequence[tf.Tensor],
    values: Values,
    done: dict[tf.Operation, tf.Operation],
) -> None:
    def segment() -> list[tf.Tensor]:
        own = {id(x): values[id(x)] for op in ops for x in op.inputs if _enters(x, values)}
        _copy(ops, own, {})
        return [own[id(x)] for x in outputs]

    function = internals.own_function(segment, jit_compile=True)
    earlier = dict.fromkeys(done[each] for op in ops for each in op.control_inputs if each in done)
    with tf.control_dependencies(list(earlier)), tf.name_scope("segment"):
        results = function()
    values.update(zip(map(id, outputs), results, strict=True))
    done.update(dict.fromkeys(ops, results[0].op))


def _enters(tensor: tf.Tensor, values: Values) -> bool:
    return id(tensor) in values and tensor.op.type != "Const"


def _copy(
    ops: Sequence[tf.Operation], values: Values, done: dict[tf.Operation, tf.Operation]
) -> None:
    for op in ops:
        inputs = [_value(x, values) for x in op.inputs]
        with tf.control_dependencies([done[each] for each in op.control_inputs if each in done]):
            done[op] = internals.copy_op(op, inputs)
        values.update(zip(map(id, op.outputs), done[op].outputs, strict=True))


def _value(tensor: tf.Tensor, values: Values) -> tf.Tensor:
    if id(tensor) not in values:  # a constant
        (values[id(tensor)],) = internals.copy_op(tensor.op, []).outputs
    return values[id(tensor)]
