"""Traced graphs: reading, ordering and copying their ops, and calling Python from them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ParamSpec, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops
from tensorflow.python.ops.resource_variable_ops import variable_accessed

from tfdist.overrides import override

P = ParamSpec("P")
T = TypeVar("T")

CompositeTensor = tf.__internal__.CompositeTensor

FuncGraph = tf.__internal__.FuncGraph

#: The ops that read only the shape of their input.
SHAPES = frozenset(("Shape", "ShapeN", "Size"))

_SELECTIONS = (
    *("Where", "Unique", "DynamicPartition", "ListDiff", "Ragged", "SparseFill", "SparseSlice"),
    *("StringSplit", "NonMax", "DenseToDense"),
)
_ORIGINALS = "_tfdist_originals"


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Adds a control dependency to an op that exists already."""
    op._add_control_input(earlier)


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def is_selection(op: tf.Operation) -> bool:
    """Whether the length of its output depends on the values of its inputs."""
    return op.type.startswith(_SELECTIONS)


def is_repeatable(op: tf.Operation) -> bool:
    """Whether a copy would give the same. A loop's gradient reads what the first run recorded."""
    return (
        bool(op.inputs)
        and not op.control_inputs
        and not is_stateful(op)
        and (is_compiled_call(op) or not any("func" in each.type for each in op.op_def.attr))
        and not any(x.dtype in (tf.variant, tf.resource) for x in op.outputs)
    )


def is_compiled_call(op: tf.Operation) -> bool:
    """Whether an op calls a function that has `jit_compile=True`."""
    return op.type.endswith("PartitionedCall") and "_XlaMustCompile" in op.node_def.attr


def inputs_first(
    roots: Iterable[tf.Tensor],
    inputs: Callable[[tf.Tensor], Iterable[tf.Tensor]],
    is_done: Callable[[tf.Tensor], bool],
) -> Iterator[tf.Tensor]:
    """Yields unfinished tensors in topological order. Graphs are too deep for recursion."""
    stack = [(root, False) for root in reversed(list(roots))]
    seen: set[int] = set()
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            yield tensor
        elif id(tensor) not in seen and not is_done(tensor):
            seen.add(id(tensor))
            stack.append((tensor, True))
            stack.extend((x, False) for x in reversed(list(inputs(tensor))))


def ops_since(graph: tf.Graph, count: int) -> list[tf.Operation]:
    """The ops of a graph after the first `count`."""
    return graph.get_operations()[count:] if graph.num_operations() > count else []


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape] = ()
) -> tf.Operation:
    """Repeats an op of another graph, on other inputs, in the graph that is being traced.

    Its outputs have the shapes of the original's, unless `shapes` are given.
    """
    graph, attributes = tf.compat.v1.get_default_graph(), dict(op.node_def.attr)
    attributes.pop("_class", None)  # it names ops of the other graph
    for value in attributes.values():
        for name in filter(None, (function.name for function in (value.func, *value.list.func))):
            graph._add_function_recursive(op.graph._get_function(name))
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        copy = graph._create_op_internal(
            op.type,
            list(inputs),
            [x.dtype for x in op.outputs],
            None,
            op.name,
            attributes,
            op.op_def,
        )
    for new, shape in zip(copy.outputs, shapes or [x.shape for x in op.outputs], strict=True):
        new.set_shape(shape)
    return copy


def keep_alive(original: tf.Graph) -> None:
    """Call it in a graph with copies of another's ops, whose calls of Python that one owns."""
    graph = tf.compat.v1.get_default_graph()
    setattr(graph, _ORIGINALS, [*getattr(graph, _ORIGINALS, ()), original])


def with_autograph(function: Callable[P, T]) -> Callable[P, T]:
    """`function` as `tf.function` would convert it, but traced in line with its caller."""
    state = tf.__internal__.autograph.control_status_ctx()
    enabled = type(state)(type(state.status).ENABLED)
    converted = tf.__internal__.autograph.tf_convert(function, enabled)

    @tf.autograph.experimental.do_not_convert
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with enabled:  # a method that was traced before converts itself, but only in here
            return converted(*args, **kwargs)

    return call


def out_of_line(function: Callable[..., T]) -> Callable[..., T]:
    """`function` as a graph function that is never inlined into its caller.

    It cannot be an `own_function`: as one, an all-reduce of three workers in a loop hung.
    """
    traced = tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    return lambda *args: traced.get_concrete_function(*args)(*args)  # it counts as no retracing


def own_function(function: Callable[P, T], **options: object) -> Callable[P, T]:
    """`tf.function`, without AutoGraph, for a function that each model traces separately.

    TensorFlow counts traces by code object, so with many models it would warn of retracing. A
    partial has no code object.
    """
    return tf.function(functools.partial(function), autograph=False, **options)


def call_on(
    function: tf.types.experimental.ConcreteFunction,
    arguments: Sequence[tf.Tensor],
    variables: Mapping[int, tf.Variable],
) -> None:
    """Calls a traced function on other variables, given by the `id` of the handles they replace."""
    for variable in variables.values():
        variable_accessed(variable)
    captured = [
        variables[id(x)].handle if id(x) in variables else x for x in function.captured_inputs
    ]
    function._call_flat(list(arguments), captured)


def traced(
    function: Callable[..., object], *arguments: tf.Tensor, jit_compile: bool | None = None
) -> tf.types.experimental.ConcreteFunction:
    """An `own_function`, traced for these arguments."""
    made = tf.function(functools.partial(function), autograph=False, jit_compile=jit_compile)
    return made.get_concrete_function(*arguments)


class _PlainCall(script_ops.EagerFunc):
    """TensorFlow hands a function of this class its arguments and returns its results as is."""

    def __init__(self, function: Callable[..., list[np.ndarray]]) -> None:
        self._function = function

    def __call__(self, device: str, token: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._function(*arrays)


def plain_call(
    function: Callable[..., list[np.ndarray]],
    inputs: Sequence[tf.Tensor],
    dtypes: list[tf.DType],
    name: str,
) -> list[tf.Tensor]:
    """`tf.numpy_function` without its wrappers, which cost more than a small exchange does.

    `function` must return a list of contiguous arrays.
    """
    with override(script_ops.autograph, "do_not_convert", _PlainCall):
        return tf.numpy_function(function, inputs, dtypes, name=name)
