"""Gives each worker its part of the next batch, so that all agree on whether there is one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist import batches, graph, internals
from tfdist.batches import Batch
from tfdist.collectives import moves
from tfdist.transport import Transport

_PRESENT, _ROWS, _FINGERPRINT, _SHAPES = range(4)


@dataclasses.dataclass(frozen=True)
class Dealer:
    """How one dataset's batches become parts.

    Before each batch the workers share a small header. Where each reads its own shard, it tells
    them whether anyone has data left; those who have none get an empty part. Where each reads the
    global batch, it holds a fingerprint: if the batches differ, as after an unseeded shuffle, the
    chief's is sent to all, so that no row is lost or seen twice.

    Attributes:
        among: The replicas.
        stages: The workers of this replica. They compare their batches in the same way.
        is_global: Whether each worker reads whole batches, not its own shard.
        steady_rows: The rows of every batch, if no shard ever ends or changes its batch size.
            That needs no header.
        is_inline: Whether the step's own thread reads such batches.
    """

    among: Transport
    stages: Transport
    is_global: bool
    steady_rows: int | None = None
    is_inline: bool = False

    def deal(self, source: tf.data.Iterator, use: Callable[[Batch], Any]) -> Any:
        """Calls `use` with the next part, if there is one. Returns whether there was."""
        if self.steady_rows is not None:
            if self.stages.size > 1:
                data = self._read(source)[1]()
            else:
                data = internals.next_inline(source) if self.is_inline else source.get_next()
                data = batches.without_optionals(data)
            use(Batch(data, tf.constant(float(self.steady_rows))))
            return tf.constant(True)
        present, part = self.peek(source)
        graph.when(present, lambda: use(part()))
        return present

    def peek(self, source: tf.data.Iterator) -> tuple[tf.Tensor, Callable[[], Batch]]:
        """Whether there is a next batch, and the function that makes its part."""
        has_value, value = self._read(source)
        among, spec = self.among, tf.nest.map_structure(_as_read, source.element_spec)
        if self.is_global or among.size == 1:
            present, whole = _as_on_first(among, spec, has_value, value)
            return present, lambda: batches.part_of(whole(), among.rank, among.size)
        headers = _headers(among, spec, has_value, value, with_fingerprint=False)

        def own() -> Batch:
            data = tf.cond(has_value, value, lambda: _empty(spec, headers))
            return Batch(data, tf.cast(tf.reduce_sum(headers[:, _ROWS]), tf.float32))

        return tf.reduce_any(headers[:, _PRESENT] > 0), own

    def _read(self, source: tf.data.Iterator) -> tuple[tf.Tensor, Callable[[], Any]]:
        """Whether this replica has read a batch, and the function that gives it."""
        mine, spec = (
            source.get_next_as_optional(),
            tf.nest.map_structure(_as_read, source.element_spec),
        )
        present, value = _as_on_first(
            self.stages, spec, mine.has_value(), lambda: batches.without_optionals(mine.get_value())
        )
        if self.stages.size == 1:
            return present, value
        # The function may be called any number of times, but the stages must meet once.
        agreed = as_optional(present, value)
        return present, agreed.get_value


def as_optional(present: tf.Tensor, value: Callable[[], Any]) -> tf.experimental.Optional:
    found: list[tf.experimental.Optional] = []

    def some() -> tf.experimental.Optional:
        found.append(tf.experimental.Optional.from_value(value()))
        return found[0]

    def none() -> tf.experimental.Optional:
        return tf.experimental.Optional.empty(found[0].element_spec if found else None)

    return tf.cond(present, some, none)


def _as_on_first(
    among: Transport, spec: Any, has_value: tf.Tensor, value: Callable[[], Any]
) -> tuple[tf.Tensor, Callable[[], Any]]:
    """`has_value` and `value` as the first member has them. Its batch is sent only if need be."""
    if among.size == 1:
        return has_value, value
    headers = _headers(among, spec, has_value, value, with_fingerprint=True)

    def firsts() -> Any:
        data = value() if among.rank == 0 else _zeros(spec, headers[0])
        with among.uncounted():
            return _rebuild(spec, [moves.broadcast(among, t) for t in _components(data)])

    present = headers[0, _PRESENT] > 0
    return present, lambda: tf.cond(tf.reduce_all(headers == headers[0]), value, firsts)


def _headers(
    among: Transport, spec: Any, has_value: tf.Tensor, value: Any, with_fingerprint: bool
) -> tf.Tensor:
    def describe() -> tf.Tensor:
        components = _components(data := value())
        fingerprint = _fingerprint(components) if with_fingerprint else tf.constant(0, tf.int64)
        start = [tf.constant(1, tf.int64), tf.cast(batches.count_rows(data), tf.int64), fingerprint]
        return tf.concat([start, *(tf.shape(tensor, tf.int64) for tensor in components)], 0)

    width = _SHAPES + sum(component.shape.rank for component in _components(spec))
    header = tf.cond(has_value, describe, lambda: tf.zeros([width], tf.int64))
    with among.uncounted():
        return tf.reshape(among.allgather(header), [among.size, width])


def _as_read(spec: Any) -> Any:
    has_rows = isinstance(spec, (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec))
    return spec if has_rows else None


def _components(data: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(data, expand_composites=True) if leaf is not None]


def _rebuild(spec: Any, components: list[tf.Tensor]) -> Any:
    specs, given = tf.nest.flatten(spec, expand_composites=True), iter(components)
    leaves = [None if s is None else tf.ensure_shape(next(given), s.shape) for s in specs]
    return tf.nest.pack_sequence_as(spec, leaves, expand_composites=True)


def _fingerprint(components: list[tf.Tensor]) -> tf.Tensor:
    def digest(tensor: tf.Tensor) -> tf.Tensor:
        return tf.fingerprint(tf.reshape(tensor, [1, tf.size(tensor)]))

    return tf.bitcast(digest(tf.concat([digest(t) for t in components], 0)), tf.int64)[0]


def _zeros(spec: Any, header: tf.Tensor) -> Any:
    """A batch of the shapes in `header`."""
    specs = _components(spec)
    shapes = tf.split(header[_SHAPES:], [component.shape.rank for component in specs])
    return _rebuild(spec, [tf.zeros(n, s.dtype) for s, n in zip(specs, shapes, strict=True)])


def _empty(spec: Any, headers: tf.Tensor) -> Any:
    """A part without rows, whose other dimensions are those of a worker that has some."""
    relaxed = tf.nest.map_structure(with_any_rows, spec)
    data = _zeros(relaxed, headers[tf.argmax(headers[:, _PRESENT])])

    def widen(leaf: Any, leaf_spec: Any) -> Any:
        if not isinstance(leaf, tf.SparseTensor):
            return leaf
        shape = [size or 1 for size in leaf_spec.shape]
        return tf.SparseTensor(leaf.indices[:0], leaf.values[:0], shape)

    return batches.take_rows(tf.nest.map_structure(widen, data, relaxed), 0, 0)


def with_any_rows(spec: Any) -> Any:
    """A leaf's spec with its first dimension left open."""
    if _as_read(spec) is None:
        return None
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
