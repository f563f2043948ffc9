"""How a wrapped optimizer's state is laid out in `.keras` and `.weights.h5` files.

The outermost wrapper writes it all. Format 1 has these keys:

    tfdist_format         1
    <Wrapper>.<key>       each wrapper's `export_state`, so the order of nesting does not matter
    inner.<index>         the variables of the plain Keras optimizer
"""

import warnings
from typing import Any

import keras
import numpy as np

from tfdist import internals
from tfdist.errors import UsageError

FORMAT = 1

_FORMAT_KEY = "tfdist_format"


def export(optimizer: Any) -> dict[str, np.ndarray]:
    saved = {_FORMAT_KEY: np.asarray(FORMAT)}
    for wrapper in optimizer.sequence().wrappers:
        saved |= {f"{type(wrapper).__name__}.{k}": v for k, v in wrapper.export_state().items()}
    for index, variable in enumerate(optimizer.inner_optimizer.variables):
        saved[f"inner.{index}"] = variable.numpy()
    return saved


def restore(optimizer: Any, saved: dict[str, np.ndarray]) -> None:
    inner = optimizer.inner_optimizer
    if _FORMAT_KEY not in saved:
        return _restore_from_keras(optimizer, [saved[str(index)] for index in range(len(saved))])
    if (version := int(saved[_FORMAT_KEY])) > FORMAT:
        raise UsageError(
            f"The optimizer was saved in format {version}, and this tfdist reads up to {FORMAT}. "
            "Upgrade tfdist."
        )
    sections: dict[str, dict[str, np.ndarray]] = {}
    for key, value in saved.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    del sections[_FORMAT_KEY]
    assign(inner.variables, sections.pop("inner"), type(inner).__name__)
    for wrapper in optimizer.sequence().wrappers:
        if (state := sections.pop(type(wrapper).__name__, None)) is not None:
            wrapper.import_state(state)
    if sections:
        warnings.warn(
            f"The saved state of {', '.join(sections)} was dropped: the optimizer has no such "
            "wrapper.",
            stacklevel=1,
        )


def _restore_from_keras(optimizer: Any, values: list[np.ndarray]) -> None:
    """Reads a plain Keras optimizer, whose loss scale and accumulation `compile` has replaced."""
    inner = optimizer.inner_optimizer
    slots, weights = len(inner.variables), len(internals.known_variables(inner))
    # LossScaleOptimizer puts four scalars first; the last of them is the scale.
    is_scaled = len(values) - 4 in (slots, slots + weights) and not any(v.shape for v in values[:5])
    if is_scaled and hasattr(optimizer, "scale"):
        optimizer.scale.assign(values[3])
        values = values[4:]
    # With accumulation it counts batches, and has its sums after the scalars and the averages.
    if len(values) == slots + weights and hasattr(optimizer, "micro_step"):
        has_rate = isinstance(internals.rate_source(inner), keras.Variable)
        start = 1 + has_rate + weights * inner.use_ema
        values = [values[0] // optimizer.steps, *values[1:start], *values[start + weights :]]
    inner.load_own_variables({str(index): value for index, value in enumerate(values)})


def assign(variables: list[Any], state: dict[str, np.ndarray], owner: str) -> None:
    """Assigns the numbered values, after checking them all.

    An optimizer that was saved before it was built has scalars alone, and leaves the rest as is.
    """
    values = [state[str(index)] for index in range(len(state))]
    theirs = [value.shape for value in values]
    ours = [tuple(variable.shape) for variable in variables]
    if theirs != ours and (any(theirs) or theirs != ours[: len(theirs)]):
        raise UsageError(
            f"The saved state of {owner} does not fit: it has {len(theirs)} variables and this "
            f"optimizer has {len(ours)}, or their shapes differ. Use the optimizer and the "
            "trainable layers that it was saved with, or load the weights before `compile`."
        )
    for variable, value in zip(variables, values, strict=False):
        variable.assign(value)
