"""Ties an optimizer's variables to their weights. A slot has the layout of its weight."""

import dataclasses

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.sharding import shards
from tfdist.sharding.layout import OnStages, layout_of, mark_on_stages, set_layout
from tfdist.types import Variable

_WEIGHT = "_tfdist_weight"


def weight_of(slot: Variable) -> tf.Variable | None:
    """The weight that an optimizer's variable belongs to, if one is known."""
    weight = vars(stored(slot)).get(_WEIGHT)
    further = None if weight is None else weight_of(weight)  # that was one of Shard's stand-ins
    return weight if further is None else further


def tie(slot: Variable, weight: Variable) -> None:
    vars(stored(slot))[_WEIGHT] = stored(weight)
    follow(slot)


def follow(slot: Variable) -> None:
    """Shards a slot as its weight is, if it has that shape, and moves it to its stages."""
    if (weight := weight_of(slot)) is None:
        return
    theirs, own = layout_of(weight), layout_of(slot)
    is_due = theirs.sharded and not own.sharded and own.shape == theirs.shape
    if is_due and (store := shards.store_of(weight)) and isinstance(slot, keras.Variable):
        label = f"a slot of {store.label}"
        shards.shard(slot, store.group, store.sliced, label, store.bucket_bytes)
    elif is_due and internals.is_absent(weight):
        set_layout(slot, dataclasses.replace(own, sharded=theirs.sharded, sliced=theirs.sliced))
    elif store := shards.store_of(slot):
        shards.reslice(store, theirs.sliced)
    if theirs.on_stages:
        settle(slot, theirs.on_stages)


def settle(variable: Variable, placed: OnStages) -> None:
    """Frees a variable on the stages that do not hold it, and gives it a value on the others."""
    variable = stored(variable)
    mark_on_stages(variable, placed)
    if placed.group.rank not in placed.holders:
        internals.Absent.empty(variable, f"stage {placed.holders[0]}")
    elif isinstance(variable, internals.Pending):
        variable.fill()


def plain_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that keep the slots: inside any wrappers, and any `MultiOptimizer`."""
    if inner := getattr(optimizer, "inner_optimizer", None):
        return plain_optimizers(inner)
    parts = getattr(optimizer, "optimizers", None)
    return [plain for part in parts for plain in plain_optimizers(part)] if parts else [optimizer]


def tie_by_tracing(optimizer: keras.Optimizer) -> None:
    """Finds the weights of a plain optimizer's variables that were not made from a weight.

    Adafactor's row and column sums are such. One belongs to a weight if only that weight's
    `update_step` uses it.
    """
    weights = internals.known_variables(optimizer)
    for average, weight in zip(internals.moving_averages(optimizer), weights, strict=False):
        if average is not None and weight_of(average) is None:  # it was made outside the scope
            tie(average, weight)
    is_stock = type(optimizer).__module__.partition(".")[0] == "keras"  # no scalar is a weight's
    counters = optimizer.variables[0], internals.rate_source(optimizer)
    unknown = [
        variable
        for variable in optimizer.variables
        if _WEIGHT not in vars(variable.value)
        and not any(variable is each for each in counters)
        and (len(variable.shape) or not is_stock)
    ]
    if not unknown or not optimizer.built:
        return
    users: dict[int, list[Variable]] = {id(variable): [] for variable in unknown}
    for weight in weights:
        try:
            used = internals.used_by_update(optimizer, weight, unknown)
        except Exception as error:
            raise UsageError(
                f"{type(optimizer).__name__} has variables that are tied to no weight, such as "
                f"{unknown[0].path!r}, and its `update_step` cannot be traced to find out whose "
                "they are. Make them with `add_variable_from_reference`."
            ) from error
        for variable in used:
            users[id(variable)].append(weight)
    for variable in unknown:
        if len(own := users[id(variable)]) == 1:
            tie(variable, own[0])
        else:
            vars(variable.value)[_WEIGHT] = None
