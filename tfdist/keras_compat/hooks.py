"""Patches of Keras that are installed only while a strategy's scope is open.

Keras tells a strategy about datasets, steps and variables, but not about models or optimizers.
These hooks fill that gap. Each is a no-op in a thread that is not inside such a scope.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import collectives, internals
from tfdist.engine.strategy import Strategy
from tfdist.errors import UsageError
from tfdist.internals import writers, xla
from tfdist.keras_compat.binding import bind
from tfdist.optimizers import Accumulate, LossScale
from tfdist.optimizers.update import Update
from tfdist.optimizers.wrapper import Wrapper, find, members, variables_to_update
from tfdist.overrides import override
from tfdist.types import Gradient

T = TypeVar("T")

_COMPILE = inspect.signature(internals.BaseTrainer.compile)

_lock = threading.Lock()
_installed = contextlib.ExitStack()
_open_scopes = 0


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Installs the hooks until the last open scope, in any thread, has closed."""
    global _open_scopes
    with _lock:
        if _open_scopes == 0:
            for owner, name, hook in _HOOKS:
                _installed.enter_context(override(owner, name, _hooked(getattr(owner, name), hook)))
        _open_scopes += 1
    try:
        yield
    finally:
        with _lock:
            _open_scopes -= 1
            if _open_scopes == 0:
                _installed.close()


def _hooked(stock: Callable[..., T], hook: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(stock)
    @tf.autograph.experimental.do_not_convert
    def method(self: object, *args: object, **kwargs: object) -> T:
        strategy = tf.distribute.get_strategy()
        if not internals.is_ours(strategy):
            return stock(self, *args, **kwargs)
        return hook(strategy, functools.partial(stock, self), self, *args, **kwargs)

    return method


def _on_model(strategy: Strategy, stock: Callable[[], None], model: keras.Model) -> None:
    stock()
    bind(model, strategy)


def _on_compile(
    strategy: Strategy,
    stock: Callable[..., None],
    model: keras.Model,
    optimizer: keras.Optimizer | str | None = "rmsprop",
    *args: object,
    **options: object,
) -> None:
    _COMPILE.bind(model, optimizer, *args, **options)  # raises as the call would
    options |= zip(list(_COMPILE.parameters)[2:], args, strict=False)
    bind(model, strategy).forget_steps()
    float16 = options.get("auto_scale_loss", True) and model.dtype_policy.name == "mixed_float16"
    optimizer = _as_ours(keras.optimizers.get(optimizer), bool(float16))
    if optimizer:  # it may have been made outside the scope
        internals.move_optimizer(optimizer, strategy)
    if options.get("jit_compile", "auto") == "auto":
        options["jit_compile"] = not options.get("run_eagerly") and xla.is_chosen_automatically(
            model
        )
    optimizer = optimizer and strategy.wrap(optimizer)
    with override(type(strategy), "num_replicas_in_sync", 1):  # or Keras turns `jit_compile` off
        stock(optimizer, **options)
    if model.built or not isinstance(model, keras.Sequential):  # that one gets its graph from data
        strategy.place(model)


def _on_initialize(
    strategy: Strategy,
    stock: Callable[[keras.Initializer], None],
    variable: keras.Variable,
    initializer: keras.Initializer,
) -> None:
    strategy.initialize(variable, initializer, stock)


def _as_ours(optimizer: keras.Optimizer | None, float16: bool) -> keras.Optimizer | None:
    """Replaces Keras's loss scaling and accumulation, which ignore workers and batch sizes."""
    if optimizer is None:
        return None
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        scale = float(optimizer.dynamic_scale if optimizer.built else optimizer.initial_scale)
        inner = _as_ours(optimizer.inner_optimizer, float16=False)
        return LossScale(inner, max(scale, 1.0), growth_interval=optimizer.dynamic_growth_steps)
    plain = members(getattr(optimizer, "inner_optimizer", optimizer))
    steps, *others = {each.gradient_accumulation_steps for each in plain}
    if others:
        raise UsageError(
            "The optimizers of a MultiOptimizer must have the same `gradient_accumulation_steps`, "
            f"not {[each.gradient_accumulation_steps for each in plain]}."
        )
    if steps and not optimizer.built:
        if find(optimizer, Accumulate):
            raise UsageError("Remove `gradient_accumulation_steps`: Accumulate does that already.")
        for each in plain:
            each.gradient_accumulation_steps = None
        optimizer = Accumulate(optimizer, steps)
    if float16 and not find(optimizer, LossScale):
        optimizer.loss_scale_factor = None  # as Keras does
        optimizer = LossScale(optimizer)
    return optimizer


def _on_apply(
    strategy: Strategy,
    stock: Callable[..., None],
    optimizer: keras.Optimizer,
    grads: Sequence[Gradient | None],
    trainable_variables: Sequence[keras.Variable] | None = None,
) -> None:
    """Runs a plain Keras optimizer through the update sequence, which all-reduces first."""
    internals.move_optimizer(optimizer, strategy)
    if tf.distribute.in_cross_replica_context() or len(grads) == 0:
        return stock(grads, trainable_variables)
    Update([], optimizer, stock).run(grads, variables_to_update(optimizer, trainable_variables))


def _on_check_finite(
    strategy: Strategy,
    stock: Callable[[Sequence[Gradient | None]], tf.Tensor],
    optimizer: Wrapper,
    grads: Sequence[Gradient | None],
) -> tf.Tensor:
    """Makes Keras's own `LossScaleOptimizer`, in a user's loop, skip on all workers or none."""
    return collectives.allreduce(stock(grads), "min")


def _on_fits_in_memory(strategy: Strategy, stock: Callable[[], bool], model: keras.Model) -> bool:
    """Makes `load_model` read a sharded model's weights one by one."""
    return not strategy.mesh.has_shards and stock()


_HOOKS: list[tuple[object, str, Callable[..., object]]] = [
    (internals.Trainer, "__init__", _on_model),
    (internals.BaseTrainer, "compile", _on_compile),
    (keras.Variable, internals.INITIALIZE, _on_initialize),
    (internals.BaseOptimizer, "apply", _on_apply),
    (keras.optimizers.LossScaleOptimizer, "check_finite", _on_check_finite),
    (*writers.FITS_IN_MEMORY, _on_fits_in_memory),
]
