"""Notices when a checkpoint is resumed by another job than the one that saved it."""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from tfdist import internals
from tfdist.checkpoint.contents import Identity, OptimizerNotes
from tfdist.checkpoint.matching import notify
from tfdist.errors import UsageError
from tfdist.keras_compat.loop_state import InputSize
from tfdist.sharding import names
from tfdist.sharding.slots import plain_optimizers

_RATE = "learning_rate"

#: Attributes of an optimizer that a resume may change without changing the result.
_FREE = ("built", "gradient_accumulation_steps")

_REMEDY = "Undo that, or give Checkpoint a new directory."

_SIZES = {"epoch_updates": "updates in one pass", "first_rows": "rows in its first update"}


class Job:
    """The identity of a job, as its script has set it up. Make it before training starts."""

    def __init__(self, model: keras.Model, size: InputSize) -> None:
        self._size = size
        self._optimizers = {
            k: plain_optimizers(each) for k, each in names.of_optimizers(model).items()
        }
        self._settings = {k: list(map(_settings, plain)) for k, plain in self._optimizers.items()}
        self._with_new_rate: list[keras.Optimizer] = []

    def notes(self) -> Identity:
        optimizers = {
            name: OptimizerNotes(
                kinds=_kinds(plain), settings=self._settings[name], rates=list(map(_rate, plain))
            )
            for name, plain in self._optimizers.items()
        }
        batch_size, epoch_updates, first_rows, _ = self._size
        return Identity(
            optimizers=optimizers,
            batch_size=batch_size,
            epoch_updates=epoch_updates,
            first_rows=first_rows,
        )

    def compare(self, saved: Identity, subject: str) -> None:
        """Refuses another optimizer or global batch, and warns of other settings or input."""
        theirs, ours = saved.get("batch_size"), self._size.batch_size
        if theirs and ours and theirs != ours:
            raise UsageError(
                f"{subject} was trained with a global batch of {theirs} rows an update, and a "
                f"resume must keep it, but this job has {ours}. {_REMEDY}"
            )
        for name, notes in saved.get("optimizers", {}).items():
            self._compare_optimizer(name, notes, subject)
        for key, what in _SIZES.items():
            before, now = saved.get(key), getattr(self._size, key)
            if before and now and before != now:
                notify(
                    f"The input of {subject} had {before} {what}, and this one has {now}. Training "
                    "goes on, but with another global batch or other data it is another run."
                )

    @contextlib.contextmanager
    def keeping_new_rates(self) -> Iterator[None]:
        """A restore in here does not undo a learning rate that the script has changed."""
        rates = [_rate(optimizer) for optimizer in self._with_new_rate]
        yield
        for optimizer, rate in zip(self._with_new_rate, rates, strict=True):
            optimizer.learning_rate = rate

    def _compare_optimizer(self, name: str, saved: OptimizerNotes, subject: str) -> None:
        plain = self._optimizers.get(name, [])
        if _kinds(plain) != saved["kinds"]:
            raise UsageError(
                f"{subject} has the state of {' and '.join(saved['kinds'])} as `{name}`, but this "
                f"model has {' and '.join(_kinds(plain)) or 'none'}. {_REMEDY}"
            )
        rows = plain, self._settings[name], saved["settings"], saved["rates"]
        for optimizer, ours, theirs, last_rate in zip(*rows, strict=True):
            kind = type(optimizer).__name__
            if isinstance(ours[_RATE], str) != isinstance(theirs[_RATE], str):
                raise UsageError(
                    f"{subject} has {kind} with the learning rate {_shown(theirs[_RATE])}, whose "
                    f"state does not fit {_shown(ours[_RATE])}. {_REMEDY}"
                )
            # In a second `fit` of one process, the rate is what callbacks have left it at.
            if ours[_RATE] == last_rate and int(optimizer.iterations):
                ours[_RATE] = theirs[_RATE]
            for key in (key for key in ours if theirs.get(key, ours[key]) != ours[key]):
                notify(
                    f"{subject} has {kind} with `{key}` {_shown(theirs[key])}. Training goes on "
                    f"with this script's {_shown(ours[key])}."
                )
            if ours[_RATE] != theirs[_RATE] and not isinstance(ours[_RATE], str):
                self._with_new_rate.append(optimizer)


def _kinds(optimizers: Sequence[keras.Optimizer]) -> list[str]:
    return [type(optimizer).__name__ for optimizer in optimizers]


def _settings(optimizer: keras.Optimizer) -> dict[str, float | str | None]:
    return {**_numbers(optimizer), _RATE: _rate(optimizer)}


def _numbers(owner: object) -> dict[str, float | None]:
    return {
        name: value
        for name, value in sorted(getattr(owner, "__dict__", {}).items())
        if isinstance(value, int | float | None) and not name.startswith("_") and name not in _FREE
    }


def _rate(optimizer: keras.Optimizer) -> float | str:
    """The learning rate, or a description of its schedule."""
    source = internals.rate_source(optimizer)
    if isinstance(source, keras.Variable):
        return float(source.numpy())
    lists = {k: v for k, v in getattr(source, "__dict__", {}).items() if _is_numbers(k, v)}
    arguments = ", ".join(f"{key}={value}" for key, value in (_numbers(source) | lists).items())
    return f"{type(source).__name__}({arguments})"


def _is_numbers(name: str, value: object) -> bool:
    """Whether an attribute is like the boundaries or the values of `PiecewiseConstantDecay`."""
    if name.startswith("_") or not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, int | float) for item in value)


def _shown(value: float | str | None) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
