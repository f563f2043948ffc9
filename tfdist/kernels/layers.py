"""Batch norm and GELU in one op each. Keras builds them from many, each a pass over the data."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.internals import sharded, tracing
from tfdist.overrides import override

_DTYPES = tf.float32, tf.bfloat16

#: From this many elements a row, a compiled GELU repays the fifth of a second that XLA takes.
_COMPILE_FROM = 1 << 16

#: The mark of a call whose function treats each element by itself.
ELEMENT_WISE = "element_wise"


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """In here Keras's layers use the functions below, where those apply."""
    norm = keras.layers.BatchNormalization
    stock_norm, stock_gelu = norm.call, tf.nn.gelu

    @functools.wraps(stock_norm)
    @tf.autograph.experimental.do_not_convert
    def call(
        layer: keras.Layer,
        inputs: tf.Tensor,
        training: bool | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if _is_traced(inputs) and can_fuse(layer, inputs, mask):
            return batch_norm(layer, inputs, training)
        return stock_norm(layer, inputs, training, mask)

    @tf.autograph.experimental.do_not_convert
    def gelu(features: tf.Tensor, approximate: bool = False, name: str | None = None) -> tf.Tensor:
        # XLA compiles anew for each shape, so only the number of rows may be open.
        is_sequence = _is_traced(features) and (features.shape.rank or 0) > 2
        if is_sequence and (features.shape[1:].num_elements() or 0) >= _COMPILE_FROM:
            return _compiled_gelu(bool(approximate))(features)
        return stock_gelu(features, approximate, name)

    with override(norm, "call", call), override(tf.nn, "gelu", gelu):
        yield


def can_fuse(layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> bool:
    """Whether `batch_norm` does all that this call of a batch norm layer asks for."""
    on_images = inputs.shape.rank == 4 and layer.axis in (-1, 3) and inputs.shape[3] is not None
    is_plain = mask is None and not (layer.synchronized or getattr(layer, "renorm", False))
    return on_images and is_plain and internals.has_stock_moments(layer)


def batch_norm(layer: keras.Layer, inputs: tf.Tensor, training: bool | None) -> tf.Tensor:
    """A batch norm layer's `call`, on TensorFlow's fused kernel."""
    is_learning = bool(training and layer.trainable)
    gamma, beta = affine(layer, inputs)
    moving = layer.moving_mean, layer.moving_variance
    mean, variance = (tf.zeros([0]) if is_learning else tf.cast(v, tf.float32) for v in moving)
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=layer.epsilon,
        is_training=is_learning,
    )
    if is_learning:
        # The kernel returns the unbiased variance, and Keras keeps the biased one.
        count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
        update_moving(layer, mean, variance * (tf.maximum(count - 1, 1) / count))
    return tf.cast(outputs, layer.compute_dtype)


def update_moving(layer: keras.Layer, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        old = tf.cast(average, value.dtype)
        average.assign(old * layer.momentum + value * (1 - layer.momentum))


def affine(layer: keras.Layer, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A norm layer's gamma and beta in float32, neutral where it has none."""
    channels = inputs.shape[-1]
    return (
        tf.cast(layer.gamma, tf.float32) if layer.scale else tf.ones(channels),
        tf.cast(layer.beta, tf.float32) if layer.center else tf.zeros(channels),
    )


def _is_traced(x: object) -> bool:
    return isinstance(x, tf.Tensor) and tf.is_symbolic_tensor(x) and x.dtype in _DTYPES


@functools.cache
def _compiled_gelu(approximate: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """Keeps only its input for the backward pass, which can itself be differentiated."""

    def forward(x: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(x, tf.float32)
        if approximate:
            odd = tf.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
        else:
            odd = tf.math.erf(wide * math.sqrt(0.5))
        return tf.cast(0.5 * wide * (1 + odd), x.dtype)

    def backward(x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return tf.gradients(forward(x), x, dy)[0]

    functions = [internals.own_function(f, jit_compile=True) for f in (forward, backward)]

    def call(function: tf.types.experimental.PolymorphicFunction, *xs: tf.Tensor) -> tf.Tensor:
        """It is traced for any lengths, so that tensor parallelism can give it slices."""
        spec = tf.TensorSpec([None] * xs[0].shape.rank, xs[0].dtype)
        result = function.get_concrete_function(*[spec] * len(xs))(*xs)
        tracing.mark(result.op, ELEMENT_WISE)
        result.set_shape(xs[0].shape)
        return result

    @tf.custom_gradient
    def gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        with sharded.without_taping():  # a tape would make the function return its intermediates
            return call(functions[0], x), lambda dy: call(functions[1], x, tf.convert_to_tensor(dy))

    return gelu
