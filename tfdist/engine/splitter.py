"""Gives each worker its part of the next batch, and makes all agree on when the data ends."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup, functional
from tfdist.comm.host import on_host
from tfdist.engine import batches
from tfdist.engine.batches import Batch
from tfdist.errors import UsageError
from tfdist.notices import Notices
from tfdist.types import Condition, Leaf, Nest

_PRESENT, _ROWS, _FINGERPRINT, _SHAPES = range(4)

#: The remedy for workers that were given other rows.
GIVE_SHARDS = (
    "Give every worker the same global batches, or their own shards through "
    "`strategy.distribute_datasets_from_function`."
)
_OTHER_ROWS = (
    "The workers were given different batches, so only the chief's rows count: they are split "
    f"over all workers, and the others' rows are dropped. {GIVE_SHARDS} If the cause is a shuffle "
    "or an augmentation without a seed, nothing is lost, and a seed ends this warning."
)
_OTHER_ROWS_IN_REPLICA = (
    "The workers of one replica read different batches, so only the first one's rows count. "
    "Shard by the `InputContext`, which counts replicas, and not by rank. If the cause is a "
    "shuffle or an augmentation without a seed, nothing is lost, and a seed ends this warning."
)


@dataclasses.dataclass(frozen=True)
class BatchSplitter:
    """Turns a dataset's batches into per-worker parts.

    Before each batch the workers all-gather a small header. If each reads its own shard, the header
    says who has data left, and a worker that has none gets an empty part. If each reads the global
    batch, the header holds a fingerprint. When those differ, as after an unseeded shuffle, the
    chief's batch is broadcast, so that no row is lost or seen twice. Shards that were passed by
    mistake look the same, so the user gets a warning.

    Attributes:
        group: The replicas.
        replica: The workers of this replica. They compare their batches in the same way.
        is_global: Whether each worker reads global batches, rather than its own shard.
        steady_rows: The global batch size, if no shard ever ends or changes its batch size. No
            header is needed then.
        is_inline: Whether the step's own thread fetches such batches.
        has_same_rows: Whether all workers are known to read the same rows, in any order.
    """

    group: ProcessGroup
    replica: ProcessGroup
    is_global: bool
    steady_rows: int | None = None
    is_inline: bool = False
    has_same_rows: bool = False
    _notices: Notices = dataclasses.field(default_factory=Notices, compare=False, repr=False)

    def consume(self, source: tf.data.Iterator, use: Callable[[Batch], object]) -> tf.Tensor:
        """Calls `use` with the next part, if there is one. Returns whether there was."""
        if self.steady_rows is not None:
            use(self._steady_part(source, self.steady_rows))
            return tf.constant(True)
        present, part = self.peek(source)
        graph.when(present, lambda: use(part()))
        return present

    def peek(self, source: tf.data.Iterator) -> tuple[tf.Tensor, Callable[[], Batch]]:
        """Whether there is a next batch, and the function that makes its part."""
        with self._on_cpu():
            present, part = self._peek(source)
        return present, self._on_cpu()(part)

    def split(self, data: Nest) -> Batch:
        """This worker's part of one global batch, as the `*_on_batch` methods are given it."""
        with self._on_cpu():
            whole = self._data_of_first(self.group, self._data_of_first(self.replica, data))
            return batches.part_of(whole, self.group.rank, self.group.size)

    def part_spec(self, spec: Nest, filled: bool) -> Nest:
        """The spec of `Batch.data`, or of `Batch.filled`, given the source dataset's spec.

        The first dimension is static only if every part has that many rows.
        """
        is_whole = self.is_global or self.group.size == 1

        def of_leaf(leaf: tf.TypeSpec) -> tf.TypeSpec | None:
            rows = None if _as_read(leaf) is None else leaf.shape[0]
            if rows and is_whole:
                rows = None if rows % self.group.size else rows // self.group.size
            elif self.steady_rows is None and not (filled and _can_repeat(leaf)):
                rows = None
            return _with_rows(leaf, rows or None)

        return tf.nest.map_structure(of_leaf, spec)

    @contextlib.contextmanager
    def _on_cpu(self) -> Iterator[None]:
        """Batches are compared and split on the host, so that a GPU gets only its own rows."""
        with self.group.on_cpu(), self.replica.on_cpu():
            yield

    def _steady_part(self, source: tf.data.Iterator, total_rows: int) -> Batch:
        with self._on_cpu():
            if self.replica.size > 1:
                data = self._read(source)[1]()
            else:
                data = internals.next_inline(source) if self.is_inline else source.get_next()
                data = batches.without_optionals(data)
            return Batch(data, batches.count_rows(data), tf.constant(float(total_rows)))

    def _peek(self, source: tf.data.Iterator) -> tuple[tf.Tensor, Callable[[], Batch]]:
        has_value, value = self._read(source)
        group, spec = self.group, tf.nest.map_structure(_as_read, source.element_spec)
        if self.is_global or group.size == 1:
            present, whole = self._from_first(group, spec, has_value, value)
            return present, lambda: batches.part_of(whole(), group.rank, group.size)
        headers = _headers(group, spec, has_value, value, with_fingerprint=False)
        present, rows = headers[:, _PRESENT] > 0, tf.cast(headers[:, _ROWS], tf.int32)
        return tf.reduce_any(present), lambda: _own_part(group, spec, value, rows, present)

    def _read(self, source: tf.data.Iterator) -> tuple[tf.Tensor, Callable[[], Nest]]:
        """Whether this replica has read a batch, and the function that gives it."""
        mine, spec = (
            source.get_next_as_optional(),
            tf.nest.map_structure(_as_read, source.element_spec),
        )
        present, value = self._from_first(
            self.replica,
            spec,
            mine.has_value(),
            lambda: batches.without_optionals(mine.get_value()),
        )
        if self.replica.size == 1:
            return present, value
        # The function may be called any number of times, but the workers must communicate once.
        agreed = as_optional(present, value)
        return present, agreed.get_value

    def _from_first(
        self, group: ProcessGroup, spec: Nest, has_value: tf.Tensor, value: Callable[[], Nest]
    ) -> tuple[tf.Tensor, Callable[[], Nest]]:
        """`has_value` and `value` as the group's first member has them."""
        if group.size == 1:
            return has_value, value
        headers = _headers(group, spec, has_value, value, with_fingerprint=True)
        return headers[0, _PRESENT] > 0, lambda: self._broadcast_if_different(
            group, spec, headers, value
        )

    def _data_of_first(self, group: ProcessGroup, data: Nest) -> Nest:
        """The `data` of the group's first member. Shapes must match, as graphs are per shape."""
        if group.size == 1:
            return data

        def of_equal_shapes(headers: np.ndarray) -> np.ndarray:
            if (headers[:, _SHAPES:] != headers[0, _SHAPES:]).any():
                rows = headers[:, _ROWS].tolist()
                raise UsageError(
                    f"The workers were given batches of different shapes, of {rows} rows, and only "
                    f"the chief's rows count. {GIVE_SHARDS}"
                )
            return headers

        spec = _spec_of(data)
        headers = _headers(group, spec, True, lambda: data, with_fingerprint=True)
        headers = tf.reshape(on_host(of_equal_shapes, [headers], tf.int64), headers.shape)
        return self._broadcast_if_different(group, spec, headers, lambda: data)

    def _broadcast_if_different(
        self, group: ProcessGroup, spec: Nest, headers: tf.Tensor, value: Callable[[], Nest]
    ) -> Nest:
        """The batch of the group's first member. It is sent only if another's differs."""

        def other_rows() -> np.bool_:
            self._notices.warn(_OTHER_ROWS if self.is_global else _OTHER_ROWS_IN_REPLICA)
            return np.True_

        def sent() -> Nest:
            if group.rank == 0 and not self.has_same_rows:
                on_host(other_rows, [], tf.bool)
            data = value() if group.rank == 0 else _zeros(spec, headers[0])
            with group.uncounted():
                return _rebuild(spec, [functional.broadcast(group, t) for t in _components(data)])

        return tf.cond(tf.reduce_all(headers == headers[0]), value, sent)


def own_part(group: ProcessGroup, data: Nest) -> Batch:
    """The part that consists of this worker's `data`, which may have no rows. Collective."""
    if group.size == 1:
        return batches.part_of(data, 0, 1)
    mine = batches.count_rows(data)
    with group.uncounted(), group.on_cpu():
        rows = tf.reshape(group.allgather(tf.stack([mine])), [group.size])
    return _own_part(group, _spec_of(data), lambda: data, rows, tf.fill([group.size], True))


def _own_part(
    group: ProcessGroup, spec: Nest, value: Callable[[], Nest], rows: tf.Tensor, present: tf.Tensor
) -> Batch:
    """`rows` and `present` have one entry per worker. A stand-in is sent only if one is empty."""

    def with_stand_ins() -> Nest:
        lends = tf.argmax(tf.sign(rows) + tf.cast(present, tf.int32)) == group.rank
        spare = _from_one(group, spec, lends, lambda: batches.spare_row(value()))
        stand_in = tf.nest.map_structure(_repeated, spare, spec)
        return tf.cond(rows[group.rank] > 0, value, lambda: stand_in)

    filled = tf.cond(tf.reduce_all(rows > 0), value, with_stand_ins)
    return Batch(filled, rows[group.rank], tf.cast(tf.reduce_sum(rows), tf.float32))


def _from_one(group: ProcessGroup, spec: Nest, sends: tf.Tensor, value: Callable[[], Nest]) -> Nest:
    """The `value` of the one worker that `sends`, which is not known in advance."""
    spec = tf.nest.map_structure(lambda leaf: _with_rows(leaf, None), spec)
    specs = _components(spec)

    def flat() -> list[tf.Tensor]:
        components = _components(value())
        return [_shapes(components), *(tf.reshape(tensor, [-1]) for tensor in components)]

    dtypes = [tf.int64, *(component.dtype for component in specs)]
    mine = tf.cond(sends, flat, lambda: [tf.zeros([0], dtype) for dtype in dtypes])
    with group.uncounted():
        shapes, *flats = (functional.allgather(group, tensor)[0] for tensor in mine)
    shapes = tf.split(shapes, [component.shape.rank for component in specs])
    return _rebuild(spec, list(map(tf.reshape, flats, shapes)))


def _can_repeat(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) and bool(spec.shape[0])


def _repeated(leaf: Leaf, spec: tf.TypeSpec) -> Leaf:
    """A stand-in with as many rows as the spec has, if that is a fixed number."""
    if not _can_repeat(spec):
        return leaf
    repeated = tf.gather(leaf, tf.range(spec.shape[0]) % batches.count_rows(leaf))
    return _rebuild(spec, _components(repeated))


def as_optional(present: tf.Tensor, value: Callable[[], Nest]) -> tf.experimental.Optional:
    found: list[tf.experimental.Optional] = []

    def some() -> tf.experimental.Optional:
        found.append(tf.experimental.Optional.from_value(value()))
        return found[0]

    def none() -> tf.experimental.Optional:
        return tf.experimental.Optional.empty(found[0].element_spec if found else None)

    return tf.cond(present, some, none)


def _headers(
    group: ProcessGroup,
    spec: Nest,
    has_value: Condition,
    value: Callable[[], Nest],
    with_fingerprint: bool,
) -> tf.Tensor:
    def describe() -> tf.Tensor:
        components = _components(data := value())
        fingerprint = _fingerprint(components) if with_fingerprint else tf.constant(0, tf.int64)
        start = [tf.constant(1, tf.int64), tf.cast(batches.count_rows(data), tf.int64), fingerprint]
        return tf.concat([start, _shapes(components)], 0)

    width = _SHAPES + sum(component.shape.rank for component in _components(spec))
    absent = functools.partial(tf.zeros, [width], tf.int64)
    header = describe() if has_value is True else tf.cond(has_value, describe, absent)
    with group.uncounted():
        return tf.reshape(group.allgather(header), [group.size, width])


def _shapes(components: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.shape(tensor, tf.int64) for tensor in components], 0)


def _spec_of(data: Nest) -> Nest:
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), data
    )


def _as_read(spec: tf.TypeSpec) -> tf.TypeSpec | None:
    has_rows = isinstance(spec, (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec))
    return spec if has_rows else None


def _components(data: Nest) -> list[tf.Tensor | tf.TensorSpec]:
    return [leaf for leaf in tf.nest.flatten(data, expand_composites=True) if leaf is not None]


def _rebuild(spec: Nest, components: list[tf.Tensor]) -> Nest:
    specs, given = tf.nest.flatten(spec, expand_composites=True), iter(components)
    leaves = [None if s is None else tf.ensure_shape(next(given), s.shape) for s in specs]
    return tf.nest.pack_sequence_as(spec, leaves, expand_composites=True)


def _fingerprint(components: list[tf.Tensor]) -> tf.Tensor:
    def digest(tensor: tf.Tensor) -> tf.Tensor:
        return tf.fingerprint(tf.reshape(tensor, [1, tf.size(tensor)]))

    return tf.bitcast(digest(tf.concat([digest(t) for t in components], 0)), tf.int64)[0]


def _zeros(spec: Nest, header: tf.Tensor) -> Nest:
    """A batch of the shapes in `header`."""
    specs = _components(spec)
    shapes = tf.split(header[_SHAPES:], [component.shape.rank for component in specs])
    return _rebuild(spec, [tf.zeros(n, s.dtype) for s, n in zip(specs, shapes, strict=True)])


def _with_rows(spec: tf.TypeSpec, rows: int | None) -> tf.TypeSpec | None:
    """A leaf's spec with another first dimension."""
    if _as_read(spec) is None:
        return None
    shape = [rows, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
