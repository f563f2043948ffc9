"""What an update does along the `fsdp` and `tensor` axes.

It first cuts this worker's slices from the gradients, and sums those over `fsdp`. From there on the
group acts as one replica whose variables are shorter, so the wrappers work on shards without
knowing it.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import buckets
from tfdist.comm.scaling import times
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.internals import sharded
from tfdist.optimizers.gradients import Gradients, dense
from tfdist.overrides import override
from tfdist.sharding import gathering, scattering, shards, slicing, slots
from tfdist.sharding.layout import layout_of
from tfdist.sharding.mesh import Mesh
from tfdist.sharding.shards import ShardStore, store_of, stores_of
from tfdist.sharding.variables import equalize_strays
from tfdist.types import Gradient, Scalar, Variable

_ELEMENT_WISE = tuple(
    getattr(keras.optimizers, name)
    for name in "SGD Adadelta Adagrad Adam Adamax AdamW Ftrl Lion Nadam RMSprop".split()  # noqa: SIM905
)


def is_stock_element_wise(optimizer: keras.Optimizer) -> bool:
    return type(optimizer) in _ELEMENT_WISE


def is_element_wise(optimizer: keras.Optimizer) -> bool:
    """Whether its `update_step` treats each element by itself, so that it may be cut anywhere."""
    return is_stock_element_wise(optimizer) or getattr(optimizer, "is_element_wise", False)


def sum_over_group(mesh: Mesh, mine: Gradients, are_slices: bool) -> Gradients:
    """The sum over the `fsdp` axis. For a sharded variable it is this worker's run of that.

    Args:
        are_slices: Whether the gradients are for this worker's slices already.
    """
    equalize_strays(mesh, mine.variables)
    stores = [store_of(variable) for variable in mine.variables]
    whole = mine.only([v for v, store in zip(mine.variables, stores, strict=True) if not store])
    whole = dataclasses.replace(whole, values=slicing.whole(whole.values))
    given = {store: value for store, value in zip(stores, mine.values, strict=True) if store}
    if not tf.executing_eagerly():
        gathering.require_writable(given)
    for store in given:
        store.is_updated = True
    sent = {s: scattering.recall(g, mine.factor) for s, g in given.items() if not mine.is_exchanged}
    runs = {store: total for store, total in sent.items() if total is not None}
    rest = {
        store: value if are_slices else slicing.cut(store.sliced, value)
        for store, value in given.items()
        if store not in runs
    }
    if mine.is_exchanged or mesh.fsdp.size == 1:
        runs |= {s: s.run_of(dense(g, tf.TensorSpec(s.slice_shape))) for s, g in rest.items()}
    else:
        runs |= _scattered(rest, mine.factor)
    total = whole.summed_over(mesh.fsdp, mesh.bucket_bytes)
    others = iter(total.values)
    values = [runs[store] if store else next(others) for store in stores]
    return dataclasses.replace(
        total, variables=mine.variables, values=values, is_exchanged=mine.is_exchanged
    )


def _scattered(given: dict[ShardStore, Gradient], factor: Scalar) -> dict[ShardStore, tf.Tensor]:
    stores, totals = list(reversed(given)), dict[ShardStore, tf.Tensor]()
    sizes = [(None, store.runs[-1].stop * 4) for store in stores]
    for places in buckets.assign(sizes, stores[0].bucket_bytes) if stores else ():
        totals |= scattering.scatter(
            {stores[at]: given[stores[at]] for at in places}, factor
        ).wait()
    return totals


def clipped_by_norm(
    optimizer: keras.Optimizer, variables: Sequence[Variable], values: list[tf.Tensor], mesh: Mesh
) -> list[tf.Tensor]:
    """Does what `clipnorm` would. Keras would see only this worker's run of each gradient."""
    limit = optimizer.clipnorm * (optimizer.loss_scale_factor or 1)
    squares = [tf.cast(tf.reduce_sum(tf.square(value)), tf.float64) for value in values]
    layouts = list(map(layout_of, variables))
    totals = tf.stack(squares)
    for group, is_split in (
        (mesh.fsdp, [layout.sharded is not None for layout in layouts]),
        (mesh.tensor, [layout.sliced is not None for layout in layouts]),
    ):
        with group.uncounted():
            totals = tf.where(is_split, group.allreduce(totals), totals)
    norms = tf.unstack(tf.sqrt(totals), len(squares))
    return [
        times(v, limit / tf.maximum(norm, limit)) for v, norm in zip(values, norms, strict=True)
    ]


def can_update_shards(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> bool:
    """Whether each worker can update its runs without seeing the others'."""
    with sharded.showing_shards(False), contextlib.suppress(UsageError):
        slots.tie_by_tracing(optimizer)  # which shards the slots that it finds

    def fits(slot: keras.Variable) -> bool:
        weight = slots.weight_of(slot)
        if weight is None:
            return not len(slot.shape)
        is_alike = layout_of(slot).sliced == layout_of(weight).sliced
        return is_alike and bool(store_of(slot)) == bool(store_of(weight))

    return (
        is_element_wise(optimizer)
        and all(store.variable.constraint is None for store in stores_of(variables))
        and all(map(fits, optimizer.variables))
    )


def apply_to_whole_variables(
    optimizer: keras.Optimizer,
    apply: Callable[..., object],
    values: Sequence[tf.Tensor],
    variables: Sequence[Variable],
) -> None:
    """Runs an update that looks at whole variables, as trust ratios and constraints do.

    Every member computes all of it, one variable after another, and keeps its runs.
    """

    def whole(value: tf.Tensor, variable: Variable) -> tf.Tensor:
        store = store_of(variable)
        return store.join([(store, value)]).wait()[0] if store else value

    def update_step(value: tf.Tensor, variable: Variable, rate: tf.Tensor) -> None:
        needed = [variable, *slots_of[id(stored(variable))]]
        with tf.control_dependencies(done), shards.resident(needed):
            stock(whole(value, variable), variable, rate)
        if stores := stores_of(needed):  # or the executor may gather all variables at the start
            done[:] = [store.shard.read_value() for store in stores]

    stock, done = optimizer.update_step, list[tf.Tensor]()
    slots_of = collections.defaultdict(list)
    for slot in optimizer.variables:
        slots_of[id(slots.weight_of(slot))].append(slot)
    with sharded.showing_shards(False):
        if internals.hands_gradients_to_update_step(optimizer):
            with override(optimizer, "update_step", update_step):
                apply(values, variables)
        else:
            apply(list(map(whole, values, variables)), variables)
