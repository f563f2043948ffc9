"""The base of the traced and the eager micro-batch. It intercepts the step's gradient tapes."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist import collectives, micro_batch
from tfdist.comm.scaling import times
from tfdist.engine.split import Split
from tfdist.graph import stored
from tfdist.micro_batch import MicroBatch
from tfdist.overrides import override
from tfdist.types import Gradient, Nest, Scalar

#: One tape's `gradient(target, sources, output_gradients)`. Its result is shaped like `sources`.
Differentiate = Callable[[Nest, Nest, Nest], Any]


class WatchedMicroBatch(MicroBatch, abc.ABC):
    """A part on which the model's own `train_step` or `test_step` runs.

    Attributes:
        optimizers: The optimizers that the step has used so far.
        trained: The `id` of each variable that they have been given.
        notices: The warnings to give about this step.
        needs_even_window: Whether the gradients are exact only if all batches have the same size.
    """

    def __init__(
        self, model: keras.Model, split: Split, deltas: micro_batch.BufferDeltas | None
    ) -> None:
        super().__init__(split.rows, deltas)
        self.model, self.split = model, split
        self.trained: set[int] = set()
        self.needs_even_window = False
        self.optimizers: list[keras.Optimizer] = []
        self.notices: list[str] = []
        self._is_paused = split.is_whole

    @abc.abstractmethod
    def gradient(
        self, stock: Differentiate, target: Nest, sources: Nest, output_gradients: Nest
    ) -> Nest:
        """Replaces `tf.GradientTape.gradient`, whose original is `stock`."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which the step runs, with `tf.GradientTape.gradient` patched."""
        stock = tf.GradientTape.gradient

        @functools.wraps(stock)
        @tf.autograph.experimental.do_not_convert
        def gradient(
            tape: tf.GradientTape,
            target: Nest,
            sources: Nest,
            output_gradients: Nest = None,
            *args: object,
            **kwargs: object,
        ) -> Nest:
            def differentiate(target: Nest, sources: Nest, output_gradients: Nest) -> Nest:
                return stock(tape, target, sources, output_gradients, *args, **kwargs)

            if micro_batch.current() is not self or self._is_paused or target is None:
                return differentiate(target, sources, output_gradients)
            with self.paused(), tf.name_scope("tfdist"):  # the step's own ops keep their names
                return self.gradient(differentiate, target, sources, output_gradients)

        with override(tf.GradientTape, "gradient", gradient), self.active():
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """A context that leaves tapes alone, such as the one that recomputes a forward pass."""
        return override(self, "_is_paused", True)

    @contextlib.contextmanager
    def updating(self, optimizer: keras.Optimizer) -> Iterator[None]:
        self.optimizers.append(optimizer)
        with super().updating(optimizer), self.paused():
            yield

    def exchanged(self, values: Sequence[Gradient | None], weight: Scalar) -> list[Gradient | None]:
        """All-reduces this part's gradients, which have `weight`, into the global batch's."""
        terms = [None if value is None else times(value, self.factor) for value in values]
        totals, weight = collectives.allreduce((terms, weight), group=self.split.group.members)
        means = [
            None if t is None else times(t, tf.math.divide_no_nan(1.0, weight)) for t in totals
        ]
        return [cast_like(mean, value) for mean, value in zip(means, values, strict=True)]

    def warn(self, cause: str, remedy: str) -> None:
        if not self.split.is_whole:
            self.notices.append(f"The result differs from one device's: {cause}. {remedy}")

    def note_trained(self, variables: Sequence[keras.Variable]) -> None:
        self.trained |= {id(stored(variable)) for variable in variables}
        for variable in variables:
            if getattr(variable, "overwrite_with_gradient", False):
                return self.warn(
                    f"{variable.path!r} is set to its gradient, as float8's scales and maxima are, "
                    "and gets the mean of the parts' values",
                    "Train in bfloat16 or float16, and quantize afterwards.",
                )


def cast_like(value: Gradient | None, like: Gradient | None) -> Gradient | None:
    if value is None or like is None:
        return None
    return tf.cast(value, like.dtype)
