"""Compiles the update of Keras's own optimizers, which they build from element-wise ops.

A model with few variables gets one function for all. With many, tracing and compiling that would
take longer than the model's own passes do, so the variables of one shape share a function.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm.scaling import times
from tfdist.graph import stored
from tfdist.internals import tracing
from tfdist.optimizers import fully_sharded
from tfdist.overrides import override
from tfdist.sharding import slots
from tfdist.sharding.layout import layout_of
from tfdist.types import Variable

#: From this many weights on, XLA's fused update repays the second that it takes to compile.
_COMPILE_FROM_WEIGHTS = 50_000
#: From this many variables on, a call for each costs little beside the step.
_SHARE_FROM_VARIABLES = 48


def is_from_keras(thing: object) -> bool:
    return type(thing).__module__.partition(".")[0] == "keras"


def gains_from_xla(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> bool:
    """Whether to compile the update. Code that is not Keras's own might not compile."""
    return (
        tf.inside_function()
        and sum(layout_of(variable).size for variable in variables) >= _COMPILE_FROM_WEIGHTS
        and is_from_keras(optimizer)
        and is_from_keras(internals.rate_source(optimizer))
        and all(v.constraint is None or is_from_keras(v.constraint) for v in variables)
    )


def gains_from_sharing(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> bool:
    """Whether `by_shape` applies: only `update_step` may see a gradient, and not its name."""
    return (
        len(variables) >= _SHARE_FROM_VARIABLES
        and fully_sharded.is_stock_element_wise(optimizer)
        and not (optimizer.clipnorm or optimizer.clipvalue)
        and not optimizer.gradient_accumulation_steps
        and not any(getattr(v, "overwrite_with_gradient", False) for v in variables)
        and all(slots.weight_of(v) is not None for v in optimizer.variables if len(v.shape))
    )


@contextlib.contextmanager
def by_shape(optimizer: keras.Optimizer, factor: tf.Tensor) -> Iterator[None]:
    """In here `apply` multiplies by `factor`, decays and updates each variable in one call.

    A function is traced on the first variable of its shape, and is then given the others' handles.
    """
    stock_step, stock_decay = optimizer.update_step, getattr(optimizer, internals.APPLY_DECAY)
    functions: dict[object, tuple[tf.types.experimental.ConcreteFunction, list[int]]] = {}
    slots_of = collections.defaultdict(list)
    for slot in optimizer.variables:
        slots_of[id(slots.weight_of(slot))].append(stored(slot))

    def update_step(gradient: tf.Tensor, weight: tf.Variable, rate: tf.Tensor) -> None:
        def update(gradient: tf.Tensor, factor: tf.Tensor, rate: tf.Tensor) -> None:
            stock_decay([weight])
            stock_step(tf.cast(times(gradient, factor), weight.dtype), weight, rate)

        owner = slots.weight_of(weight)  # under Shard, the weight that this one stands in for
        own = [weight, *slots_of[id(weight if owner is None else owner)]]
        kinds = tuple((tuple(v.shape), v.dtype) for v in (gradient, *own))
        is_alone = not weight.shape.rank and len(own) == 1  # its slots may be tied to no weight
        key = kinds, internals.is_decayed(optimizer, weight), is_alone and id(weight)
        arguments = gradient, factor, tf.convert_to_tensor(rate)
        if key not in functions:
            with tracing.without_tracebacks():
                traced = internals.traced(update, *arguments, jit_compile=True)
            functions[key] = traced, [id(variable.handle) for variable in own]
        traced, firsts = functions[key]
        internals.call_on(traced, arguments, dict(zip(firsts, own, strict=True)))

    with (
        override(optimizer, "update_step", update_step),
        override(optimizer, internals.APPLY_DECAY, lambda variables: None),
    ):
        yield
