"""Private names with which a graph is read, and changed, while it is being traced."""

import contextlib
import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import ops
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.ops.control_flow_v2_func_graphs import CondBranchFuncGraph

from tfdist import internals
from tfdist.overrides import override

#: A graph orders these only against other ops on the same variable.
VARIABLE_OPS = frozenset(
    "ReadVariableOp ResourceGather AssignVariableOp AssignAddVariableOp AssignSubVariableOp".split()  # noqa: SIM905
)

_LIBRARIES = ("keras", "tensorflow", "tfdist")
_WRITTEN = "_tfdist_written"


def position(op: tf.Operation) -> int:
    """An op's position in program order. It grows with each op that is added to a graph."""
    return op._id


def mark(op: tf.Operation, name: str, numbers: Sequence[int] = ()) -> None:
    """Gives an op an attribute that its copies keep, and that TensorFlow ignores."""
    value = tf.compat.v1.AttrValue(list=tf.compat.v1.AttrValue.ListValue(i=numbers))
    op._set_attr(f"_tfdist_{name}", value)


def marked(op: tf.Operation, name: str) -> list[int] | None:
    """The numbers that `mark` has given an op under this name, if it has."""
    value = op.node_def.attr.get(f"_tfdist_{name}")
    return None if value is None else list(value.list.i)


def writes_to(op: tf.Operation, handle: tf.Tensor) -> bool:
    """Whether an op, or a function that it calls, may change the variable behind `handle`."""
    if op.type == "ReadVariableOp":
        return False
    if not hasattr(op, _WRITTEN):  # finding them for a call with many variables takes long
        setattr(op, _WRITTEN, get_read_write_resource_inputs(op)[1])
    return handle in getattr(op, _WRITTEN)


def variables_of(graph: tf.Graph) -> dict[int, tf.Variable]:
    """The variables that a graph has used so far, by the `id` of their handles."""
    return {id(variable._handle): variable for variable in graph._watched_variables}


def called_op_types(op: tf.Operation) -> set[str]:
    """The types of the ops in the function that a call runs."""
    function = op.graph._get_function(op.get_attr("f").name)
    return {node.op for node in function.cached_definition.node_def}


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    """The graphs of the functions that a call, a loop or a branch runs."""
    names = [f.name for value in op.node_def.attr.values() for f in (value.func, *value.list.func)]
    return [op.graph._get_function(name).graph for name in names if name]


def branches(op: tf.Operation) -> list[tf.Graph]:
    """The two graphs of a `tf.cond`, whose inputs are the op's after the condition, or none."""
    return [getattr(op, name) for name in ("_true_graph", "_false_graph") if hasattr(op, name)]


def is_loop(graph: tf.Graph) -> bool:
    """Whether the graph of some control flow is a loop's, and not a branch."""
    return not isinstance(graph, CondBranchFuncGraph)


@contextlib.contextmanager
def replacing_inputs(
    graph: tf.Graph, replace: Callable[[str, Sequence[tf.Tensor]], Sequence[tf.Tensor]]
) -> Iterator[None]:
    """In here a new op of `graph` gets `replace(its type, its inputs)`, which may create ops."""
    stock = graph._create_op_internal

    def create(
        op_type: str, inputs: Sequence[tf.Tensor], *args: object, **kwargs: object
    ) -> object:
        graph._create_op_internal = stock
        try:
            inputs = list(replace(op_type, inputs))
        finally:
            graph._create_op_internal = create
        return stock(op_type, inputs, *args, **kwargs)

    graph._create_op_internal = create  # a graph has no `__dict__`, which `override` needs
    try:
        yield
    finally:
        graph._create_op_internal = stock


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """In here ops do not note the Python stack, of which a running graph keeps 10 KB for each."""
    create = functools.partial(ops._create_c_op, extract_traceback=False)
    with override(ops, "_create_c_op", create):
        yield


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that takes `old` take `new`."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                replace_input(op, index, new)


def replace_op(op: tf.Operation, outputs: Sequence[tf.Tensor], waiting: list[tf.Operation]) -> None:
    """Leaves `op` without a use. `waiting` are the ops that have it as a control input."""
    for old, new in zip(op.outputs, outputs, strict=True):
        new.set_shape(old.shape)
        reroute(old, new)
    for later in waiting:
        kept = [earlier for earlier in later.control_inputs if earlier is not op]
        later._remove_all_control_inputs()
        later._add_control_inputs([*kept, outputs[0].op])


def replace_input(op: tf.Operation, index: int, new: tf.Tensor) -> None:
    op._update_input(index, new)


@contextlib.contextmanager
def inlining_functions(graph: tf.Graph) -> Iterator[None]:
    """A context in which a user's `tf.function` is traced into `graph`, not called as one op."""
    stock = Function.__call__

    @functools.wraps(stock)
    def call(function: Function, *args: object, **kwargs: object) -> object:
        python = function.python_function
        package = (getattr(inspect.unwrap(python), "__module__", None) or "").partition(".")[0]
        is_ours = not tf.executing_eagerly() and _is_within(graph)
        if not is_ours or package in _LIBRARIES or function._jit_compile:
            return stock(function, *args, **kwargs)
        if function.input_signature:
            given = inspect.signature(python).bind(*args, **kwargs)
            specs = itertools.chain(function.input_signature, itertools.repeat(None))
            args, kwargs = tuple(map(_as_specified, given.args, specs)), given.kwargs
        python = internals.with_autograph(python) if function._autograph else python
        args, kwargs = tf.nest.map_structure(_as_given, (args, kwargs))
        return tf.nest.map_structure(_as_returned, python(*args, **kwargs))

    with override(Function, "__call__", tf.autograph.experimental.do_not_convert(call)):
        yield


def _is_within(graph: tf.Graph) -> bool:
    inner = tf.compat.v1.get_default_graph()
    while inner is not graph and hasattr(inner, "outer_graph"):
        inner = inner.outer_graph
    return inner is graph


def _as_specified(value: object, spec: tf.TypeSpec | None) -> object:
    return tf.convert_to_tensor(value, spec.dtype) if isinstance(spec, tf.TensorSpec) else value


def _as_given(value: object) -> object:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _as_returned(value: object) -> object:
    is_number = isinstance(value, (numbers.Number, np.ndarray, tf.Variable, keras.Variable))
    return tf.convert_to_tensor(value) if is_number else value


def untraced(function: Function) -> Function:
    """A copy without the graphs that it has traced, which cannot be pickled."""
    return function._clone(None)
