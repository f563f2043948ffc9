"""Finds out what a part's loss divides by, while the model computes it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.overrides import override
from tfdist.part import Part

_MEANS = ("sum_over_batch_size", "mean")
_NOT_PLAIN_MEANS = ("Sum", "RealDiv", "DivNoNan")


class Term(NamedTuple):
    """How a value adds up over parts: as `sum(factor * value) / sum(weight)`."""

    kind: Literal["rows", "count", "sum"]
    factor: Any
    weight: Any


class Weighing:
    """Watches the Keras losses of one step, and keeps its `Part` up to date with them.

    Args:
        rows: This part's rows, as a float.
        share: This part's share of what is counted once an update. The shares add up to 1.

    Attributes:
        by_rows: The term of a mean over rows.
        latest: The term of the loss that was computed last.
        overall: The term of the total loss.
    """

    def __init__(self, model: keras.Model, rows: Any, share: Any) -> None:
        self.by_rows = self.latest = self.overall = Term("rows", rows, rows)
        self.part = Part(rows, rows, is_empty=rows == 0)
        self._model = model
        self._share = share
        self._terms: list[Term] | None = []
        self._latest_result: Any = None
        self._is_compiled = False  # whether the loss given to `compile` is being computed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module, name = internals.REDUCE_LOSS
        reduce = functools.partial(self._reduce, getattr(module, name))
        add = functools.partial(self._add, getattr(self._model, internals.ADDED_LOSS))
        average = functools.partial(_average_over_part, tf.nn.compute_average_loss)
        compiled = internals.compiled_loss(self._model)
        with (
            override(compiled, "call", functools.partial(self._compiled, compiled.call))
            if compiled
            else contextlib.nullcontext(),
            override(module, name, reduce),
            override(self._model, internals.ADDED_LOSS, add),
            override(tf.nn, "compute_average_loss", average),
            self.part.active(),
        ):
            yield

    def paused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For metrics, which may compute a Keras loss that is no part of the model's."""
        return override(self, "_terms", None)(function)

    def term_of(self, name: str) -> Term:
        """The term of a logged scalar. It is a mean over rows, unless it is named as a loss."""
        return self.overall if "loss" in name else self.by_rows

    def _reduce(
        self,
        stock: Any,
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = _MEANS[0],
        dtype: Any = None,
    ) -> Any:
        result = stock(values, sample_weight, mask, reduction, dtype)
        # A function that only returns a Keras loss has been counted with that loss.
        if self._terms is not None and values is not self._latest_result:
            self.latest = self._term(tf.convert_to_tensor(values), sample_weight, mask, reduction)
            self._terms.append(self.latest)
            self._combine(self._terms)
        self._latest_result = result
        return result

    def _compiled(self, stock: Any, *args: Any) -> Any:
        with override(self, "_is_compiled", True):
            return stock(*args)

    def _term(self, values: tf.Tensor, sample_weight: Any, mask: Any, reduction: Any) -> Term:
        rows = self.by_rows.weight
        if values.shape.rank == 0:  # Keras leaves it as it is: the function reduced it already
            if tf.is_symbolic_tensor(values) and values.op.type in _NOT_PLAIN_MEANS:
                _warn_of_own_reduction()
            return self.by_rows
        if reduction in (None, "none"):  # the stock step sums it; a custom one takes its mean
            is_sum = self._is_compiled and _has_stock_step(self._model)
            return Term("sum", tf.sign(rows), self._share) if is_sum else self.by_rows
        if reduction == "sum":
            if self._is_compiled:
                return Term("sum", tf.sign(rows), self._share)
            _warn_of_own_reduction()
            return self.by_rows
        weights = [] if mask is None else [tf.cast(mask, tf.float32)]
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights.append(tf.cast(sample_weight, tf.float32))
        if not weights:
            return self.by_rows
        count = tf.reduce_sum(functools.reduce(_multiply, weights))
        # A part without one valid token still has the gradient of its regularizers, which is all
        # there is if no other part has a token either.
        count = tf.where((count == 0) | (rows == 0), rows * 1e-10, count)
        return Term("count", count, count)

    def _combine(self, terms: list[Term]) -> None:
        kinds = {term.kind for term in terms}
        if len(terms) == 1 or kinds in ({"rows"}, {"sum"}):
            self.overall = terms[0]
        else:
            self.overall = self.by_rows
            warnings.warn(
                "The terms of this model's loss have different denominators (masks, sample "
                "weights or a `sum` reduction). Workers and micro-batches are weighted by their "
                "rows, so the result can differ from one device's.",
                stacklevel=1,
            )
        self.part.factor, self.part.weight = self.overall.factor, self.overall.weight

    def _add(self, stock: Any, loss: Any) -> Any:
        """Beside a loss that is summed over the parts, an added one must count only once."""
        loss = stock(loss)
        if self.overall.kind == "count" and internals.has_added_losses(self._model):
            warnings.warn(
                "This model has a masked loss, and adds another through `add_loss` or an activity "
                "regularizer. Both are weighted by valid tokens, so the result can differ from one "
                "device's.",
                stacklevel=1,
            )
        return loss * tf.cast(self._share, loss.dtype) if self.overall.kind == "sum" else loss


def _has_stock_step(model: keras.Model) -> bool:
    names = ("train_step", "compute_loss")
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in names)


def _warn_of_own_reduction() -> None:
    warnings.warn(
        "This loss sums or divides by itself, and is taken for a mean over rows. If it is none, "
        "the result differs from one device's: give `compile` a loss that returns one value a row "
        "or token, and leave masks and the reduction to Keras.",
        stacklevel=1,
    )


def _multiply(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The product, where one may have a last axis of 1 that the other lacks."""
    a, b = sorted((a, b), key=lambda tensor: tensor.shape.rank)
    return b * (a[..., None] if a.shape.rank < b.shape.rank else a)


def _average_over_part(
    stock: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
) -> Any:
    """A `train_step` written for `tf.distribute` divides by the global batch; we do that later."""
    return stock(per_example_loss, sample_weight)
