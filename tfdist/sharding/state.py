"""Reads and writes variables as one device would have them, whatever their layouts.

`gather` and `local_part` deal in whole values. `entries` does the same work a part at a time.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, buckets
from tfdist.comm.meeting import require_everyone
from tfdist.graph import stored
from tfdist.internals import writers
from tfdist.sharding import shards
from tfdist.sharding.layout import Layout, layout_of, local, mark_on_stages
from tfdist.sharding.slicing import Sliced
from tfdist.types import Variable

#: A variable, or a value that this worker has whole.
Source: TypeAlias = Variable | np.ndarray

_is_gathering = contextvars.ContextVar("is_gathering", default=False)


class _Pieces(NamedTuple):
    """A value of which each member of `group` has `counts[rank]` elements, in rank order."""

    group: ProcessGroup
    counts: Sequence[int]
    shape: tuple[int, ...]
    mine: np.ndarray


def gather(
    sources: Sequence[Source],
    purpose: str,
    *,
    summed_over: ProcessGroup | None = None,
    stacked_over: ProcessGroup | None = None,
) -> list[np.ndarray]:
    """The whole values, in host memory. This is collective where any of them is distributed.

    Args:
        purpose: What a worker that calls this alone is told that it cannot do, such as "saving".
        summed_over: Replicas whose own values of each variable are added up.
        stacked_over: Replicas whose own values are stacked along a new first axis.
    """
    layouts = [_layout(source) for source in sources]
    meet_holders(layouts, purpose)
    here = [index for index, layout in enumerate(layouts) if _is_read_here(layout)]
    token = _is_gathering.set(True)
    try:
        values = {index: _read(sources[index]) for index in here}
    finally:
        _is_gathering.reset(token)
    values |= _join({i: _shards(layouts[i], values[i]) for i in here if layouts[i].sharded})
    for index in here:
        if sliced := layouts[index].sliced:
            joined = _join({index: _slices(sliced, values[index])})[index]
            values[index] = np.ascontiguousarray(np.moveaxis(joined, 0, sliced.axis))
    if summed_over:
        terms = [i for i in here if not isinstance(sources[i], np.ndarray)]
        values |= zip(terms, _sum(summed_over, [values[i] for i in terms]), strict=True)
    if stacked_over:
        values = _join({index: _rows(stacked_over, values[index]) for index in here})
    leading = (stacked_over.size,) if stacked_over else ()
    staged = {
        index: _from_stage(layout, leading, values.get(index, _nothing(sources[index])))
        for index, layout in enumerate(layouts)
        if needs_other_stages(layout)
    }
    values |= _join(staged)
    return [values[index] for index in range(len(sources))]


def local_part(variable: Variable, whole: np.ndarray) -> np.ndarray:
    """What this worker assigns to `variable`, so that the workers together hold `whole`."""
    layout, shape = layout_of(variable), tuple(variable.shape)
    if not layout.sharded or whole.shape != layout.shape or shape == layout.shape:
        return whole
    run = layout.sharded.mine
    return whole.reshape(-1)[run.start : run.stop] if run else np.zeros(shape, whole.dtype)


@contextlib.contextmanager
def readable(variables: Iterable[Variable], purpose: str) -> Iterator[None]:
    """In here every stage can read all of `variables`, as Keras does when it saves a model.

    Each read fetches one value, so all stages must read the same ones in the same order.
    """

    def fetch(variable: tf.Variable) -> tf.Tensor | None:
        return None if _is_gathering.get() else tf.constant(gather([variable], purpose)[0])

    staged = _staged(variables)
    meet_holders(map(layout_of, staged), purpose)
    with contextlib.ExitStack() as stack:
        for each in staged:
            stack.enter_context(internals.reading_from(each, functools.partial(fetch, each)))
        yield


@contextlib.contextmanager
def resident(variables: Sequence[keras.Variable], purpose: str) -> Iterator[None]:
    """In here this worker has all of `variables` as ordinary ones, for a graph or an export."""
    meet_holders(map(layout_of, variables), purpose)
    with contextlib.ExitStack() as stack:
        for variable in _staged(variables):
            (value,) = gather([variable], purpose)
            if internals.is_absent(variable):
                stack.enter_context(writers.with_storage(variable, value))
            # Until the block ends all stages have it, so an inner block fetches nothing.
            stack.callback(mark_on_stages, variable, layout_of(variable).on_stages)
            mark_on_stages(variable, None)
        stack.enter_context(shards.resident(variables))
        yield


def _staged(variables: Iterable[Variable]) -> list[tf.Variable]:
    return [stored(variable) for variable in variables if needs_other_stages(layout_of(variable))]


def meet_holders(layouts: Iterable[Layout], purpose: str) -> None:
    """Waits for the workers that hold the rest of these variables, or says that they are needed."""
    groups: dict[tuple[int, ...], tuple[ProcessGroup, str]] = {}
    shards: dict[tuple[int, ...], tuple[ProcessGroup, str]] = {}
    slices: dict[tuple[int, ...], tuple[ProcessGroup, str]] = {}
    for layout in layouts:
        if layout.on_stages and needs_other_stages(layout):
            group = layout.on_stages.group
            groups[group.members] = group, f"The weights are spread over {group.size} stages"
        if layout.sharded:
            group = layout.sharded.group
            shards[group.members] = group, f"The state is sharded over {group.size} replicas"
        if layout.sliced:
            group = layout.sliced.group
            slices[group.members] = group, f"The weights are sliced over {group.size} workers"
    for group, reason in (*groups.values(), *shards.values(), *slices.values()):
        require_everyone(group, purpose, reason)


def _layout(source: Source) -> Layout:
    is_value = isinstance(source, np.ndarray)
    return Layout(source.shape, source.size) if is_value else layout_of(source)


def needs_other_stages(layout: Layout) -> bool:
    """Whether some stage lacks the variable."""
    placed = layout.on_stages
    return placed is not None and len(placed.holders) < placed.group.size


def _is_read_here(layout: Layout) -> bool:
    placed = layout.on_stages
    return not (placed and needs_other_stages(layout)) or layout.is_counted_on(placed.group.rank)


def _read(source: Source) -> np.ndarray:
    return source if isinstance(source, np.ndarray) else np.asarray(local(source).numpy())


def _nothing(source: Source) -> np.ndarray:
    return np.zeros(0, tf.as_dtype(source.dtype).as_numpy_dtype)


def _shards(layout: Layout, mine: np.ndarray) -> _Pieces:
    assert layout.sharded
    counts = [len(run) for run in layout.sharded.runs]
    own = mine.reshape(-1)[: len(layout.sharded.mine)]
    return _Pieces(layout.sharded.group, counts, layout.slice_shape, own)


def _slices(sliced: Sliced, mine: np.ndarray) -> _Pieces:
    """They are joined with their axis first."""
    rows = np.moveaxis(mine, sliced.axis, 0)
    counts = [length * math.prod(rows.shape[1:]) for length in sliced.lengths]
    return _Pieces(sliced.group, counts, (sliced.length, *rows.shape[1:]), rows)


def _rows(group: ProcessGroup, mine: np.ndarray) -> _Pieces:
    return _Pieces(group, [mine.size] * group.size, (group.size, *mine.shape), mine)


def _from_stage(layout: Layout, leading: tuple[int, ...], mine: np.ndarray) -> _Pieces:
    assert layout.on_stages
    group, shape = layout.on_stages.group, (*leading, *layout.shape)
    counts = [math.prod(shape) * layout.is_counted_on(stage) for stage in range(group.size)]
    return _Pieces(group, counts, shape, mine)


def _sum(group: ProcessGroup, values: list[np.ndarray]) -> list[np.ndarray]:
    with group.uncounted(), group.on_cpu():
        totals = buckets.fused([tf.constant(value) for value in values], group.allreduce)
    return [np.asarray(total) for total in totals]


def _join(values: dict[int, _Pieces]) -> dict[int, np.ndarray]:
    """Puts each value together on all members of its group, with one message for each bucket."""
    whole: dict[int, np.ndarray] = {}
    items = list(values.items())
    kinds = [(v.group.members, math.prod(v.shape) * v.mine.itemsize) for _, v in items]
    for places in buckets.assign(kinds, buckets.DEFAULT_BUCKET_BYTES):
        bucket = dict(items[place] for place in places)
        group = next(iter(bucket.values())).group
        lengths = np.array([np.multiply(v.counts, v.mine.itemsize) for v in bucket.values()])
        data = np.concatenate([v.mine.ravel().view(np.uint8) for v in bucket.values()])
        if lengths.any():
            with group.uncounted(), group.on_cpu():
                data = internals.as_array(
                    group.allgather(tf.constant(data), tf.constant(lengths.sum(0)))
                )
        parts = np.split(data, np.cumsum(lengths.T)[:-1])  # by member, then by value
        for place, (index, value) in enumerate(bucket.items()):
            joined = np.concatenate(parts[place :: len(bucket)]) if len(bucket) > 1 else data
            whole[index] = joined.view(value.mine.dtype).reshape(value.shape)
    return whole
