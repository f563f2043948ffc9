"""Chooses how the ops of a model's passes are computed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.kernels import layers, rewrites, segments

T = TypeVar("T")


def fusing(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """The context in which the model's layers are traced."""
    return layers.fused() if _is_plain_cpu(model) else contextlib.nullcontext()


@contextlib.contextmanager
def rewriting(model: keras.Model) -> Iterator[None]:
    """A context whose ops are rewritten at its end. Nothing may use their results after it."""
    owner = tf.compat.v1.get_default_graph()
    before = owner.num_operations()
    yield
    if _is_plain_cpu(model):
        rewrites.apply(internals.ops_since(owner, before))


def run(model: keras.Model, compute: Callable[[], T]) -> T:
    """Adds what `compute` does to the graph that is being traced, on the fastest kernels."""
    if not model.jit_compile:
        with rewriting(model):
            return _map_tensors(tf.identity, compute())
    return through(segments.call, compute)


def through(
    call: Callable[[tf.types.experimental.ConcreteFunction], Sequence[tf.Tensor]],
    compute: Callable[[], T],
) -> T:
    """Traces `compute` as a function of its own, and has `call` give that function's results."""
    results: list[T] = []

    def flat() -> list[tf.Tensor]:
        results.append(compute())
        return [x for x in tf.nest.flatten(results[-1], True) if tf.is_symbolic_tensor(x)]

    values = iter(call(internals.traced(flat)))
    return _map_tensors(lambda _: next(values), results[-1])


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], nest: T) -> T:
    return tf.nest.map_structure(
        lambda x: function(x) if tf.is_symbolic_tensor(x) else x, nest, expand_composites=True
    )


def _is_plain_cpu(model: keras.Model) -> bool:
    return not (model.jit_compile or tf.config.get_visible_devices("GPU"))
