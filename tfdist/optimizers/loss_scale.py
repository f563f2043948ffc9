"""Loss scaling with an overflow decision that all replicas share."""

import dataclasses

import keras
import tensorflow as tf

from tfdist import graph, micro_batch
from tfdist.comm.scaling import sum_dtype
from tfdist.errors import DivergenceError, UsageError, require_count, require_positive
from tfdist.optimizers.gradients import Gradients
from tfdist.optimizers.update import Proceed
from tfdist.optimizers.wrapper import Wrapper, increment
from tfdist.types import Scalar

_LARGEST_SCALE = 2.0**126


@keras.saving.register_keras_serializable("tfdist")
class LossScale(Wrapper):
    """Multiplies the loss so that small float16 gradients survive, and skips what overflows.

    The decision is made on the gradient summed over all micro-batches and replicas, so all of
    them skip an update or none does. A skipped update changes no weight and no slot.

        model.compile(LossScale(keras.optimizers.Adam()), loss)

    In a loop of your own, differentiate `optimizer.scale_loss(loss)`.

    Args:
        inner: A Keras optimizer, or another wrapper.
        initial_scale: The scale to start with.
        dynamic: Whether the scale adapts. Overflowing updates are skipped either way.
        growth_interval: The scale grows after this many finite updates in a row.
        growth_factor: What it is then multiplied by.
        backoff_after: The scale falls after this many overflows since it last changed.
        backoff_factor: What it is then multiplied by.
        min_scale: The floor of a dynamic scale.
        max_scale: Its ceiling: by default 2**32, or `initial_scale` if that is larger.
        max_skips: Training stops with `DivergenceError` at this many skipped updates in a row.

    Attributes:
        scale: The current scale, a variable.
        skipped_steps: How many updates have been skipped in all, a variable.
    """

    SETTINGS = (
        "initial_scale",
        "dynamic",
        "growth_interval",
        "growth_factor",
        "backoff_after",
        "backoff_factor",
        "min_scale",
        "max_scale",
        "max_skips",
    )

    def __init__(
        self,
        inner: keras.Optimizer | str,
        initial_scale: float = 2.0**15,
        dynamic: bool = True,
        growth_interval: int = 2000,
        *,
        growth_factor: float = 2.0,
        backoff_after: int = 1,
        backoff_factor: float = 0.5,
        min_scale: float = 1.0,
        max_scale: float | None = None,
        max_skips: int = 100,
        name: str | None = None,
        **options: object,
    ) -> None:
        super().__init__(inner, name, **options)
        self.initial_scale = require_positive("initial_scale", initial_scale)
        self.dynamic = bool(dynamic)
        self.growth_interval = require_count("growth_interval", growth_interval)
        self.growth_factor = require_positive("growth_factor", growth_factor)
        self.backoff_after = require_count("backoff_after", backoff_after)
        self.backoff_factor = require_positive("backoff_factor", backoff_factor)
        self.min_scale = require_positive("min_scale", min_scale)
        ceiling = max(2.0**32, initial_scale) if max_scale is None else max_scale
        self.max_scale = require_positive("max_scale", ceiling)
        self.max_skips = require_count("max_skips", max_skips)
        self._check_settings()
        self.scale = self.add_state("scale", self.initial_scale, "float32")
        self.skipped_steps = self.add_counter("skipped_steps")
        self._finite_in_a_row = self.add_counter("finite_in_a_row")
        self._skipped_in_a_row = self.add_counter("skipped_in_a_row")
        self._overflows = self.add_counter("overflows_at_this_scale")

    def _check_settings(self) -> None:
        if not self.min_scale <= self.initial_scale <= self.max_scale <= _LARGEST_SCALE:
            raise UsageError(
                "LossScale needs min_scale <= initial_scale <= max_scale <= 2**126, but they are "
                f"{self.min_scale:g}, {self.initial_scale:g} and {self.max_scale:g}."
            )
        if not self.backoff_factor < 1 < self.growth_factor:
            raise UsageError(
                "LossScale needs backoff_factor < 1 < growth_factor, but they are "
                f"{self.backoff_factor:g} and {self.growth_factor:g}."
            )
        if self.loss_scale_factor is not None:
            raise UsageError(
                "The wrapped optimizer has a `loss_scale_factor`, so the loss would be scaled "
                "twice. Remove it; `LossScale(..., dynamic=False)` gives a fixed scale."
            )

    def scale_loss(self, loss: Scalar) -> tf.Tensor:
        if here := micro_batch.current():
            here.scaled = True
        loss = tf.convert_to_tensor(loss)
        dtype = sum_dtype(loss.dtype)  # in float16, a scale of 65536 is inf
        return tf.cast(loss, dtype) * tf.cast(self.scale, dtype)

    def stage_unscale(self, gradients: Gradients, proceed: Proceed) -> None:
        here = micro_batch.current()
        if here is None or here.scaled:  # a custom `train_step` may not have called `scale_loss`
            gradients = dataclasses.replace(gradients, factor=gradients.factor / self.scale.value)
        proceed(gradients)

    def stage_guard(self, gradients: Gradients, proceed: Proceed) -> None:
        def apply() -> None:
            proceed(gradients)
            self._skipped_in_a_row.value.assign(0)
            if self.dynamic:
                finite = increment(self._finite_in_a_row)
                self._rescale(finite >= self.growth_interval, self.growth_factor)

        graph.when(gradients.is_finite(), apply, self._skip)

    def _skip(self) -> None:
        increment(self.skipped_steps)
        if self.dynamic:
            self._finite_in_a_row.value.assign(0)
            self._rescale(increment(self._overflows) >= self.backoff_after, self.backoff_factor)
        remedy = "" if self.dynamic else ", or the fixed loss scale is too high"
        error = DivergenceError(
            f"{self.max_skips} updates in a row had inf or NaN gradients and were skipped. Likely "
            "causes: NaN or inf in the inputs or labels, a learning rate that is too high, "
            f"activations beyond the range of float16{remedy}. The limit is `max_skips`."
        )
        graph.require(increment(self._skipped_in_a_row) < self.max_skips, error)

    def _rescale(self, now: tf.Tensor, factor: float) -> None:
        scaled = tf.clip_by_value(self.scale * factor, self.min_scale, self.max_scale)
        self.scale.assign(tf.where(now, scaled, self.scale))
        for counter in (self._finite_in_a_row, self._overflows):
            counter.assign(graph.pinned(tf.where(now, tf.zeros([], tf.int64), counter)))
