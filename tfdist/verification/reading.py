"""Reads the batches of one update at a time, for the strategy and for one device."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, functional
from tfdist.engine import batches
from tfdist.engine.dataset import DistributedDataset
from tfdist.errors import UsageError
from tfdist.strategies import MeshStrategy
from tfdist.types import Nest

#: What `model.fit` takes as `x`, or a tuple of arrays.
Data: TypeAlias = tf.data.Dataset | DistributedDataset | keras.utils.PyDataset | Iterable[object]


class Window(NamedTuple):
    """The batches of one update.

    Attributes:
        dataset: What this worker gives to `fit`.
        pieces: The batches, or else every worker's parts of them.
    """

    dataset: tf.data.Dataset | DistributedDataset
    pieces: list[Nest]

    def joined(self) -> tf.data.Dataset:
        """All rows in one batch."""
        pieces = [piece for piece in self.pieces if batches.count_rows(piece)]
        return _dataset_of([tf.nest.map_structure(_concat, *pieces)])


def windows(data: Data, strategy: MeshStrategy, length: int) -> Iterator[Window]:
    """Endless windows of `length` batches: finite data starts again."""
    is_sharded = isinstance(data, DistributedDataset) and not iter(data).splitter.is_global
    if not is_sharded:
        data = data.source if isinstance(data, DistributedDataset) else _as_dataset(data)
        # This refuses data that is not batched, or that has another length on some worker.
        strategy.experimental_distribute_dataset(data)
    spec = data.element_spec if isinstance(data, DistributedDataset) else None
    stream = itertools.cycle(map(batches.without_optionals, data))
    while mine := list(itertools.islice(stream, length)):
        dataset = _dataset_of(mine)
        if not is_sharded:
            yield Window(dataset, mine)
            continue
        parts = [_all_gather(strategy.replicas, spec, part) for part in mine]
        shard = DistributedDataset(
            dataset, strategy.replicas, strategy.mesh.replica, is_global=False
        )
        yield Window(shard, list(itertools.chain(*parts)))
    raise UsageError("`data` gave no batch. If it is a generator, make a new one.")


def _as_dataset(data: object) -> tf.data.Dataset:
    def as_array(values: object) -> object:
        is_plain_list = isinstance(values, list) and values and np.isscalar(values[0])
        return tf.constant(values) if is_plain_list else values

    arguments = keras.utils.unpack_x_y_sample_weight(data) if isinstance(data, tuple) else [data]
    try:
        return internals.as_dataset(*map(as_array, arguments))
    except ValueError as error:
        raise UsageError(
            "`data` must be a dataset, a PyDataset, a generator, or a tuple `(x, y)` of arrays. "
            f"Keras says: {str(error)[:300]}"
        ) from None


def _dataset_of(some: Sequence[Nest]) -> tf.data.Dataset:
    datasets = [tf.data.Dataset.from_tensors(batch) for batch in some]
    return functools.reduce(tf.data.Dataset.concatenate, datasets)


def _all_gather(group: ProcessGroup, spec: Nest, part: Nest) -> list[Nest]:
    """Every replica's part of a batch."""

    def gather(tensor: tf.Tensor | None) -> list[tf.Tensor | None]:
        if tensor is None:
            return [None] * group.size
        shapes = group.all_gather_object("the shards of `verify`", list(tensor.shape))
        with group.uncounted():
            flat, sizes = functional.allgather(group, tf.reshape(tensor, [-1]))
        return list(map(tf.reshape, tf.split(flat, sizes), shapes))

    components = map(gather, tf.nest.flatten(part, expand_composites=True))
    return [
        tf.nest.pack_sequence_as(spec, theirs, expand_composites=True)
        for theirs in zip(*components, strict=True)
    ]


def _concat(*leaves: tf.Tensor | tf.SparseTensor | None) -> tf.Tensor | tf.SparseTensor | None:
    if len(leaves) == 1 or leaves[0] is None:
        return leaves[0]
    if isinstance(leaves[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(leaves), expand_nonconcat_dims=True)
    shapes = sorted({tuple(leaf.shape[1:]) for leaf in leaves if isinstance(leaf, tf.Tensor)})
    if len(shapes) > 1:
        raise UsageError(
            f"One update has rows of shape {shapes[0]} and of shape {shapes[1]}, which one device "
            "cannot take as one batch. Give `verify` data that is padded to one length."
        )
    return tf.concat(leaves, 0)
