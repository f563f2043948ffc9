"""Saves and loads variables one at a time, so that no worker holds more than its share."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, buckets
from tfdist.sharding import shards, state
from tfdist.sharding.arrays import LazyArray, PartialArray, Value
from tfdist.sharding.layout import Layout, layout_of, local
from tfdist.types import Variable


class Entry(NamedTuple):
    """One array of a saved file. The fields are the arguments of `state.gather`."""

    source: state.Source
    summed_over: ProcessGroup | None = None
    stacked_over: ProcessGroup | None = None


def gather_each(entries: Mapping[str, Entry], purpose: str) -> Iterator[tuple[str, np.ndarray]]:
    """The whole values, gathered a bucket at a time. This is collective, as `state.gather` is."""
    for (summed, stacked), alike in itertools.groupby(entries.items(), lambda item: item[1][1:]):
        keys, sources = zip(*((key, entry.source) for key, entry in alike), strict=True)
        sizes = [(None, _bytes(source)) for source in sources]
        for places in buckets.assign(sizes, buckets.DEFAULT_BUCKET_BYTES):
            bucket = [sources[place] for place in places]
            values = state.gather(bucket, purpose, summed_over=summed, stacked_over=stacked)
            yield from ((keys[place], values.pop(0)) for place in places)


def snapshot(entry: Entry, stage: int) -> np.ndarray | PartialArray:
    """What this worker has of an entry. It stays as it is when the variable changes.

    Nothing is gathered, nor copied on a CPU, except for slices that are not runs. Those and a sum
    are collective.
    """
    source, _, stacked = entry
    is_value = isinstance(source, np.ndarray)
    layout = Layout(source.shape, source.size) if is_value else layout_of(source)
    if not (stacked or layout.sharded or state.needs_other_stages(layout)):
        return _elements(entry)
    runs = {}
    if layout.is_counted_on(stage):
        run, mine = _run(entry, layout)
        runs = {row * layout.size + run.start: mine for row in _rows(layout, stacked) if run}
    shape = (stacked.size, *layout.shape) if stacked else layout.shape
    return PartialArray(shape, _dtype(source), runs, not (stacked or layout.is_per_replica))


def assign(variable: Variable, whole: Value) -> None:
    """Gives `variable` this worker's part of `whole`. Of a lazy array it reads just that part."""
    layout = layout_of(variable)
    target, run, is_scattered = variable, range(layout.size), False
    if store := shards.store_of(variable):
        target, is_scattered = store.shard, store.flat_run is None
        run = run if store.flat_run is None else store.flat_run
        store.digest.assign(0)  # whatever the members were assigned before, they agree now
    elif internals.is_absent(variable):
        run = range(0)
    elif layout.sharded and tuple(variable.shape) != layout.shape:  # a slot under `Shard`
        run = layout.sharded.mine

    def receive(flat: np.ndarray) -> None:
        if store and is_scattered:
            flat = store.cut(tf.constant(flat.reshape(layout.shape))).numpy()
        if flat.size:
            target.assign(flat.reshape(target.shape).astype(_dtype(target), copy=False))

    if isinstance(whole, LazyArray):
        whole.request(run, receive)
    else:
        receive(np.reshape(whole, -1)[run.start : run.stop])


def _run(entry: Entry, layout: Layout) -> tuple[range, np.ndarray]:
    """A run of the whole value's flat elements that this worker stands for, and the elements."""
    store = None if isinstance(entry.source, np.ndarray) else shards.store_of(entry.source)
    if not store:
        run = layout.sharded.mine if layout.sharded else range(layout.size)
        return run, _elements(entry).reshape(-1)[: len(run)] if run else np.zeros(0)
    if store.flat_run is not None:
        return store.flat_run, _elements(entry)
    assert store.sliced
    fsdp, tensor = store.group, store.sliced.group
    with fsdp.uncounted(), tensor.uncounted():
        (whole,) = store.join([(store, tf.constant(_elements(entry)))]).wait()
    runs = shards.even_runs(layout.size, fsdp.size * tensor.size)
    run = runs[fsdp.rank * tensor.size + tensor.rank]
    return run, internals.as_array(whole).reshape(-1)[run.start : run.stop].copy()


def _elements(entry: Entry) -> np.ndarray:
    source, summed, _ = entry
    if isinstance(source, np.ndarray):
        return source
    value = local(source).read_value()
    if summed and value.shape.num_elements():
        with summed.uncounted(), summed.on_cpu():
            value = summed.allreduce(value)
    return internals.as_array(value)


def _rows(layout: Layout, stacked: ProcessGroup | None) -> list[int]:
    """The rows of the stack that this worker's elements are in. Replicas may share one value."""
    if not stacked:
        return [0]
    sharing = layout.sharded.group.members if layout.sharded else [stacked.members[stacked.rank]]
    return [row for row, member in enumerate(stacked.members) if member in sharing]


def _dtype(source: state.Source) -> np.dtype:
    is_value = isinstance(source, np.ndarray)
    return source.dtype if is_value else np.dtype(tf.as_dtype(source.dtype).as_numpy_dtype)


def _bytes(source: state.Source) -> int:
    """Only a Keras variable is sure to have one size on all stages. The others are small."""
    is_known = isinstance(source, keras.Variable)
    return layout_of(source).size * _dtype(source).itemsize if is_known else 0
