"""What a Keras optimizer knows about its variables, and steps of its update that we replace."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tfdist.internals.variables import is_absent, tracing_only
from tfdist.overrides import override
from tfdist.types import Variable

#: The method with which an update decays the weights that it is given.
APPLY_DECAY = "_apply_weight_decay"


def is_decayed(optimizer: keras.Optimizer, variable: Variable) -> bool:
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def known_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that a built optimizer updates."""
    return list(optimizer._trainable_variables)


def register_variables(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Marks an optimizer as built for `variables`, and creates no slot."""
    with (
        override(optimizer, "use_ema", False),
        override(optimizer, "gradient_accumulation_steps", 0),
    ):
        BaseOptimizer.build(optimizer, variables)


def rate_source(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., tf.Tensor]:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def variable_index(optimizer: keras.Optimizer, variable: Variable) -> int:
    """The position of `variable` in `known_variables`. Keras's own error if it is not there."""
    optimizer._check_variables_are_known([variable])
    return optimizer._get_variable_index(variable)


def used_by_update(
    optimizer: keras.Optimizer, weight: Variable, candidates: Sequence[keras.Variable]
) -> list[keras.Variable]:
    """Those of `candidates` that the update of `weight` reads or writes. Nothing is computed."""
    stored = weight.value if isinstance(weight, keras.Variable) else weight
    update = tf.function(lambda gradient, rate: optimizer.update_step(gradient, stored, rate))
    with tf.init_scope(), tracing_only():
        traced = update.get_concrete_function(
            tf.TensorSpec(stored.shape, stored.dtype), tf.TensorSpec([], tf.float32)
        )
    captured = set(map(id, traced.captured_inputs))
    return [variable for variable in candidates if id(variable.value._handle) in captured]


def hands_gradients_to_update_step(optimizer: keras.Optimizer) -> bool:
    """Whether all else that it does to a gradient is element-wise, if it clips by no norm."""
    names = "apply", "_backend_apply_gradients", "_backend_update_step", "_clip_gradients"
    bases = (base for base in type(optimizer).__mro__ if not base.__module__.startswith("keras."))
    return not any(name in vars(base) for base in bases for name in names)


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """Under `use_ema`, one for each of `known_variables`."""
    return list(getattr(optimizer, "_model_variables_moving_average", []))


def share_decay(optimizer: keras.Optimizer, pairs: Iterable[tuple[Variable, Variable]]) -> None:
    """Before `build`, spares each pair's first variable weight decay if its second is spared.

    The two must have the same name, by which variables can be spared too.
    """
    key = optimizer._var_key
    spared: set[object] = getattr(optimizer, "_exclude_from_weight_decay", set())
    vars(optimizer)["_exclude_from_weight_decay"] = {key(a) for a, b in pairs if key(b) in spared}


def move_optimizer(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> None:
    """Makes an optimizer work under `strategy`, wherever it was created."""
    vars(optimizer)["_distribution_strategy"] = strategy


@contextlib.contextmanager
def without_all_reduce(optimizer: keras.Optimizer) -> Iterator[None]:
    """Stops a Keras optimizer from summing gradients that are summed already."""
    with override(optimizer, "_all_reduce_sum_gradients", lambda pairs: pairs):
        yield


@contextlib.contextmanager
def without_absent_averages(optimizer: keras.Optimizer) -> Iterator[None]:
    """Stops `use_ema` from reading weights that are on another stage."""
    present = [None if is_absent(average) else average for average in moving_averages(optimizer)]
    with override(optimizer, "_model_variables_moving_average", present):
        yield
