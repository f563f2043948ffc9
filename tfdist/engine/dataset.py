"""Distributed datasets and their iterators, as `tf.distribute` defines them."""

import dataclasses
import weakref
from collections.abc import Callable, MutableMapping
from typing import ClassVar, TypeVar

import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.engine.batches import Batch
from tfdist.engine.splitter import GIVE_SHARDS, BatchSplitter, as_optional
from tfdist.errors import UsageError
from tfdist.types import Count, Nest

T = TypeVar("T")

_as_written = tf.autograph.experimental.do_not_convert


class DistributedDataset(tf.distribute.DistributedDataset):
    """Yields this worker's part of each batch. Creating and iterating it are collective.

    Attributes:
        source: The dataset that this worker reads.
        cardinality: The number of batches, the same on every worker, or a negative `tf.data` code.
        is_global: Whether every worker reads whole batches, and not a shard of its own.
    """

    def __init__(
        self, source: tf.data.Dataset, group: ProcessGroup, replica: ProcessGroup, is_global: bool
    ) -> None:
        if not isinstance(source, tf.data.Dataset):
            raise UsageError(f"Expected a tf.data.Dataset of batches, not {type(source).__name__}.")
        specs = [s for s in tf.nest.flatten(source.element_spec) if hasattr(s, "shape")]
        if not specs or not all(spec.shape.rank for spec in specs):
            raise UsageError(
                f"The dataset must give batches of known rank, but gives {source.element_spec}. "
                "Call `.batch(size)` on it, or `tf.ensure_shape` in its `map`."
            )
        self.source, self.is_global = _without_tuning_thread(source), is_global
        dtypes = [f"{spec.dtype.name} of rank {spec.shape.rank}" for spec in specs]
        with tf.init_scope():
            mine = [int(source.cardinality()), specs[0].shape[0], dtypes]
        if any(
            theirs != mine for theirs in replica.all_gather_object("a replica's datasets", mine)
        ):
            raise UsageError(
                "The workers of one replica read datasets of different lengths or types. Shard by "
                "the `InputContext`, which counts replicas, and not by rank."
            )
        lengths, rows, kinds = zip(
            *group.all_gather_object("a distributed dataset", mine), strict=True
        )
        for rank in range(group.size):
            sizes = (lengths[0], rows[0]), (lengths[rank], rows[rank])
            if kinds[rank] != kinds[0] or (is_global and sizes[0] != sizes[1]):
                raise UsageError(
                    f"Rank 0 reads {_batches(*sizes[0])} of {kinds[0]}, but rank {rank} reads "
                    f"{_batches(*sizes[1])} of {kinds[rank]}. {GIVE_SHARDS}"
                )
        endless = [length == tf.data.INFINITE_CARDINALITY for length in lengths]
        known = min(lengths) >= 0
        self.cardinality = int(
            tf.data.INFINITE_CARDINALITY
            if any(endless)
            else (max(lengths) if known else tf.data.UNKNOWN_CARDINALITY)
        )
        steady = all(endless) and all(rows) and (group.size == 1 or not is_global)
        self._splitter = BatchSplitter(
            group, replica, is_global, sum(rows) if steady else None, _can_be_read_inline(source)
        )
        self._next = internals.own_function(_next_as_optional)

    @property
    def element_spec(self) -> Nest:
        return self._splitter.part_spec(self.source.element_spec, filled=False)

    @property
    def filled_spec(self) -> Nest:
        """The spec of `Batch.filled`. Its batch size stays static even if a shard can run out."""
        return self._splitter.part_spec(self.source.element_spec, filled=True)

    def allow_any_order(self) -> None:
        """Silences the warning about differing batches: the workers shuffle the same rows."""
        self._splitter = dataclasses.replace(self._splitter, has_same_rows=True)

    def with_source(self, source: tf.data.Dataset) -> "DistributedDataset":
        splitter = self._splitter
        return DistributedDataset(source, splitter.group, splitter.replica, splitter.is_global)

    @_as_written
    def __iter__(self) -> "DistributedIterator":
        return DistributedIterator(iter(self.source), self._splitter, self._next)

    @_as_written
    def reduce(self, initial_state: T, reduce_func: Callable[[T, Nest], T]) -> T:
        """What a `for` loop over this dataset becomes inside `tf.function`."""
        iterator = iter(self)

        def body(_: tf.Tensor, state: T) -> tuple[tf.Tensor, T]:
            present, part = iterator.peek()
            after = tf.cond(present, lambda: reduce_func(state, part().data), lambda: state)
            return graph.flag(present), after

        return graph.loop(lambda more, _: more > 0, body, 1, initial_state)[1]


class DistributedIterator(tf.distribute.DistributedIterator, internals.CompositeTensor):
    """Can be an argument of a `tf.function`, which is traced once for all iterators of a kind."""

    def __init__(
        self,
        source: tf.data.Iterator,
        splitter: BatchSplitter,
        traced_next: Callable[..., tf.experimental.Optional] | None = None,
    ) -> None:
        self.source = source
        self.splitter = splitter
        self._traced_next = traced_next

    @property
    def element_spec(self) -> Nest:
        return self.splitter.part_spec(self.source.element_spec, filled=False)

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _IteratorSpec(tf.type_spec_from_value(self.source), self.splitter)

    def consume(self, use: Callable[[Batch], object]) -> tf.Tensor:
        return self.splitter.consume(self.source, use)

    def consume_many(self, use: Callable[[Batch], object], limit: Count) -> tf.Tensor:
        """Calls `use` on up to `limit` batches, and returns how many there were."""

        def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            present = self.consume(use)
            found = graph.flag(present)
            return done + found, found * limit

        return graph.loop(tf.less, body, 0, limit)[0]

    def peek(self) -> tuple[tf.Tensor, Callable[[], Batch]]:
        return self.splitter.peek(self.source)

    @_as_written
    def get_next_as_optional(self) -> tf.experimental.Optional:
        if tf.executing_eagerly() and self._traced_next:
            with graph.plain_errors():
                return self._traced_next(self)
        return _next_as_optional(self)

    @_as_written
    def get_next(self) -> Nest:
        """The next part. Past the end, raises `OutOfRangeError` as `tf.data` does."""
        part = self.get_next_as_optional()
        graph.when(
            part.has_value(), lambda: None, lambda: iter(tf.data.Dataset.range(0)).get_next()
        )
        return part.get_value()

    @_as_written
    def __next__(self) -> Nest:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def __iter__(self) -> "DistributedIterator":
        return self


def _batches(length: int, rows: int | None) -> str:
    unknown = "endless" if length == tf.data.INFINITE_CARDINALITY else "an unknown number of"
    return f"{length if length >= 0 else unknown} batches" + (f" with {rows} rows" if rows else "")


def _without_tuning_thread(source: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off `tf.data`'s tuner, unless the user has set it. `AUTOTUNE` then means all threads.

    The tuner's thread can miss the signal to stop, most often on a worker that has few cores. The
    end of an epoch then stalls for up to a minute, and every other worker with it.
    """
    if tf.executing_eagerly() and source.options().autotune.enabled is not None:
        return source
    options = tf.data.Options()
    options.autotune.enabled = False
    return source.with_options(options)


def _can_be_read_inline(source: tf.data.Dataset) -> bool:
    """Whether the step's thread can fetch batches itself, without the risk of a deadlock.

    That needs a dataset with its own thread pool and no Python calls. Handing each fetch to another
    thread costs a small model a tenth of its step time.
    """
    return (
        tf.executing_eagerly()
        and source.options().threading.private_threadpool_size is not None
        and not internals.may_call_python(source)
    )


def _next_as_optional(iterator: DistributedIterator) -> tf.experimental.Optional:
    present, part = iterator.peek()
    with graph.on_cpu():
        return as_optional(present, lambda: part().data)


class _IteratorSpec(tf.TypeSpec):
    _splitters: ClassVar[MutableMapping[str, BatchSplitter]] = weakref.WeakValueDictionary()

    def __init__(self, source: tf.TypeSpec, splitter: BatchSplitter) -> None:
        self._source = source
        self._splitter = splitter

    @property
    def value_type(self) -> type:
        return DistributedIterator

    @property
    def _component_specs(self) -> tf.TypeSpec:
        return self._source

    def _serialize(self) -> tuple[tf.TypeSpec, str]:
        # A spec may hold plain values only, so the splitter is identified by its repr. That has
        # the addresses of its process groups, which stay unique while this spec lives.
        name = repr(self._splitter)
        self._splitters[name] = self._splitter
        return self._source, name

    @classmethod
    def _deserialize(cls, serialization: tuple[tf.TypeSpec, str]) -> "_IteratorSpec":
        source, name = serialization
        return cls(source, cls._splitters[name])

    def _to_components(self, value: DistributedIterator) -> tf.data.Iterator:
        return value.source

    def _from_components(self, components: tf.data.Iterator) -> DistributedIterator:
        return DistributedIterator(components, self._splitter)
