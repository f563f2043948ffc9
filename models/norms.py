"""Batch and group normalisation. Statistics are float32 at any precision."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfdist import collectives
from tfdist.errors import UsageError, require_count
from tfdist.kernels import layers
from tfdist.models.checks import require_choice, require_share
from tfdist.models.ends import Shape


@dataclasses.dataclass(frozen=True)
class Norm:
    """The normalisation that a network uses throughout.

        resnet((32, 32, 3), 10, norm=Norm("group", groups=16))

    Attributes:
        kind: `batch` (Ioffe and Szegedy, 2015) or `group` (Wu and He, 2018).
        groups: Group norm's number of channel groups.
        decay: The share of batch norm's moving statistics that an update keeps.
        span: How many consecutive replicas pool their batch statistics.
        stable: Whether group norm and pooled batch norm take the variance in two passes, not as
            E[x^2] - E[x]^2.
    """

    kind: str = "batch"
    groups: int = 32
    decay: float = 0.97
    span: int = 1
    stable: bool = False

    def __post_init__(self) -> None:
        require_choice("The kind of norm", self.kind, ("batch", "group"))
        require_count("groups", self.groups)
        require_count("span", self.span)
        require_share("decay", self.decay)

    def layer(self, name: str, **options: Any) -> keras.Layer:
        """A new layer. `options` are `epsilon`, `scale`, `center` and `gamma_initializer`."""
        if self.kind == "group":
            return GroupNorm(self.groups, self.stable, name=name, **options)
        options = {"momentum": self.decay, "epsilon": 1e-5, **options}
        if self.span > 1:
            return PooledBatchNorm(self.span, self.stable, name=name, **options)
        return BatchNorm(name=name, **options)


BATCH_NORM = Norm()


@keras.saving.register_keras_serializable("tfdist")
class BatchNorm(keras.layers.BatchNormalization):
    """Keras's batch norm, with the same weights and results, on TensorFlow's fused kernel.

    Keras builds the layer from a dozen element-wise ops, each a pass over the activations.
    """

    def add_weight(self, *args: object, **kwargs: object) -> keras.Variable:
        if not kwargs.get("trainable", True):  # float16 would round a moving average's steps away
            kwargs["dtype"] = "float32"
        return super().add_weight(*args, **kwargs)

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        if layers.can_fuse(self, inputs, mask):
            return layers.batch_norm(self, inputs, training)
        return super().call(inputs, training=training, mask=mask)


@keras.saving.register_keras_serializable("tfdist")
class PooledBatchNorm(BatchNorm):
    """Batch norm over the joint batch of `span` consecutive replicas, channels last.

    Outside a tfdist strategy it is plain batch norm.
    """

    def __init__(self, span: int, stable: bool = False, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.span = span
        self.stable = stable

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        pool = self._pool()
        if not (training and self.trainable and len(pool) > 1):
            return super().call(inputs, training=training, mask=mask)
        count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)

        def average(*values: tf.Tensor) -> list[tf.Tensor]:
            sums = [tf.reduce_sum(value, list(range(value.shape.rank - 1))) for value in values]
            total, *sums = collectives.allreduce([count, *sums], group=pool)
            return [x / tf.maximum(total, 1) for x in sums]  # a whole pool may be without rows

        outputs, mean, variance = _normalise(self, inputs, average)
        layers.update_moving(self, mean, variance)
        return outputs

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "span": self.span, "stable": self.stable}

    def _pool(self) -> list[int]:
        """The ranks that this worker pools with, its own included."""
        strategy = tf.distribute.get_strategy()
        if not hasattr(strategy, "replica_ranks"):
            return []
        ranks = list(strategy.replica_ranks)
        start = ranks.index(strategy.rank) // self.span * self.span
        return ranks[start : start + self.span]


@keras.saving.register_keras_serializable("tfdist")
class GroupNorm(keras.Layer):
    """Normalises each example over `groups` runs of neighbouring channels, channels last.

    It averages over the pixels first and the groups afterwards. On a CPU that is about three
    times as fast as one reduction over both, whose axes are not adjacent.
    """

    def __init__(
        self,
        groups: int,
        stable: bool = False,
        epsilon: float = 1.53e-5,
        scale: bool = True,
        center: bool = True,
        gamma_initializer: str = "ones",
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.groups = groups
        self.stable = stable
        self.epsilon = epsilon
        self.scale = scale
        self.center = center
        self.gamma_initializer = gamma_initializer

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1]
        if channels % self.groups:
            divisors = ", ".join(str(n) for n in range(1, self.groups) if channels % n == 0)
            raise UsageError(
                f"Group norm cannot split the {channels} channels of `{self.name}` into "
                f"{self.groups} groups. Use a number that divides them: {divisors}."
            )
        each = {"shape": (channels,), "autocast": False}
        if self.scale:
            self.gamma = self.add_weight(name="gamma", initializer=self.gamma_initializer, **each)
        if self.center:
            self.beta = self.add_weight(name="beta", initializer="zeros", **each)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        pixels, channels = list(range(1, len(inputs.shape) - 1)), inputs.shape[-1]
        size = channels // self.groups

        def average(value: tf.Tensor) -> tf.Tensor:
            by_channel = tf.reshape(tf.reduce_mean(value, pixels), [-1, self.groups, size])
            by_group = tf.tile(tf.reduce_mean(by_channel, 2, keepdims=True), [1, 1, size])
            return tf.reshape(by_group, [-1, *[1] * len(pixels), channels])

        return _normalise(self, inputs, lambda *values: [average(x) for x in values])[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        names = ("groups", "stable", "epsilon", "scale", "center", "gamma_initializer")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _normalise(
    layer: keras.Layer, inputs: tf.Tensor, average: Callable[..., list[tf.Tensor]]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The outputs, mean and variance. `average` gives the mean of each of its arguments."""
    x, (gamma, beta) = tf.cast(inputs, tf.float32), layers.affine(layer, inputs)
    if layer.stable:
        (mean,) = average(x)
        centred = x - mean
        (variance,) = average(tf.square(centred))
        outputs = centred * (gamma * tf.math.rsqrt(variance + layer.epsilon)) + beta
    else:
        mean, square = average(x, tf.square(x))
        variance = tf.maximum(square - tf.square(mean), 0)
        factor = gamma * tf.math.rsqrt(variance + layer.epsilon)
        outputs = x * factor + (beta - mean * factor)
    return tf.cast(outputs, inputs.dtype), mean, variance
