"""Keras's data adapters, and the iterators of `tf.data`."""

import contextlib
import copy
import hashlib
import io
import random
import re
from collections.abc import Iterator, Mapping

import cloudpickle
import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context

from tfdist.overrides import override
from tfdist.types import Nest

_HAS_STATE = "_tfdist_has_state"

#: The method with which the iterator of `fit` lists the blocks of steps of one epoch.
BLOCKS = "_enumerate_iterator"

#: Matches the classes of the datasets that leave the batches of their first input at their size.
_KEEPS_BATCHES = re.compile(
    "AssertCardinality|Cache|Filter|Options|Prefetch|Repeat|Shard|Shuffle|Skip|Take|Zip"
    "|^_?(Parallel)?MapDataset"
)


def as_dataset(x: object, y: object = None, sample_weight: object = None) -> tf.data.Dataset:
    """Whatever `model.fit` accepts as input, as a dataset of batches."""
    adapter = get_data_adapter(x, y, sample_weight)
    dataset = adapter.get_tf_dataset()
    if not isinstance(x, keras.utils.PyDataset):
        return dataset

    def one_pass() -> Iterator[object]:
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()

    return tf.data.Dataset.from_generator(one_pass, output_signature=dataset.element_spec)


def with_class_weight(
    dataset: tf.data.Dataset, class_weight: Mapping[int, float]
) -> tf.data.Dataset:
    return TFDatasetAdapter(dataset, class_weight).get_tf_dataset()


def input_spec(epoch_iterator: TFEpochIterator) -> Nest:
    """The spec of the batches that `fit` or `evaluate` will read."""
    dataset = epoch_iterator._distributed_dataset
    return getattr(dataset, "filled_spec", dataset.element_spec)


def distributed_input(epoch_iterator: TFEpochIterator) -> tf.distribute.DistributedDataset:
    """The dataset that `fit` or `evaluate` reads."""
    return epoch_iterator._distributed_dataset


def declared_rows(dataset: tf.data.Dataset) -> int | None:
    """The size of a full batch, if a dataset's shapes or its last `batch` show it."""
    first = next((s for s in tf.nest.flatten(dataset.element_spec) if hasattr(s, "shape")), None)
    if first is not None and first.shape.rank and first.shape[0]:
        return int(first.shape[0])
    if (size := getattr(dataset, "_batch_size", None)) is not None:
        return int(size)
    keeps = _KEEPS_BATCHES.search(type(dataset).__name__) and dataset._inputs()
    return declared_rows(keeps[0]) if keeps else None


def first_rows(adapter: DataAdapter) -> int | None:
    """The rows of a generator's first batch, which Keras has read ahead."""
    leaves = keras.tree.flatten(getattr(adapter, "_first_batches", [])[:1])
    shapes = (leaf.shape for leaf in leaves if len(getattr(leaf, "shape", ())))
    return next((shape[0] for shape in shapes), None)


def is_indexed(adapter: DataAdapter) -> bool:
    """Whether a batch follows from its index and its epoch, as far as `skipping` has seen."""
    is_known = isinstance(adapter, ArrayDataAdapter | PyDatasetAdapter)
    return is_known and bool(adapter.num_batches) and not vars(adapter).get(_HAS_STATE)


def skipping(adapter: DataAdapter, count: int) -> contextlib.AbstractContextManager[None]:
    """A pass over a `PyDataset` that starts in here reads one batch for its first `count`.

    If that read draws random numbers or changes the dataset, all of them are read.
    """
    if not (count and isinstance(adapter, PyDatasetAdapter)):
        return contextlib.nullcontext()
    dataset, first = adapter.py_dataset, vars(adapter).setdefault("_tfdist_first", [])

    class Skipping:
        num_batches, left = dataset.num_batches, count

        def __getitem__(self, index: int) -> object:
            self.left -= 1
            if self.left < 0 or not is_indexed(adapter):
                return dataset[index]
            if not first:
                before = _state_of(dataset)
                first.append(dataset[index])
                vars(adapter)[_HAS_STATE] = before is None or _state_of(dataset) != before
            return first[0]

    def generator() -> Iterator[Nest]:
        twin = copy.copy(adapter)
        twin.py_dataset = Skipping()
        return PyDatasetAdapter._finite_generator(twin)

    return override(adapter, "_finite_generator", generator)


class _StatePickler(cloudpickle.Pickler):
    """Leaves out large arrays, which are data and no state."""

    def persistent_id(self, thing: object) -> int | None:
        is_data = isinstance(thing, np.ndarray) and thing.size > 1 << 12
        return 0 if is_data or isinstance(thing, type) else None


def _state_of(dataset: keras.utils.PyDataset) -> bytes | None:
    """A digest of its attributes and the global generators, or None if they cannot be read."""
    generators = random.getstate(), np.random.get_state(), vars(context.context()).get("_rng")
    seeds = global_state.get_global_attribute("global_seed_generator")
    try:
        state = vars(dataset), generators, seeds and seeds.state.numpy()
        _StatePickler(buffer := io.BytesIO()).dump(state)
    except Exception:  # an open file, say, which has a position
        return None
    return hashlib.sha256(buffer.getbuffer()).digest()


def restart(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Starts an iterator on a new pass over `dataset`, also from inside a graph."""
    tf.raw_ops.MakeIterator(
        dataset=tf.data.experimental.to_variant(dataset), iterator=iterator._iterator_resource
    )


def next_inline(iterator: tf.data.Iterator) -> Nest:
    """`get_next`, on the thread that runs the op."""
    flat = tf.raw_ops.IteratorGetNextSync(
        iterator=iterator._iterator_resource,
        output_types=iterator._flat_output_types,
        output_shapes=iterator._flat_output_shapes,
    )
    return structure.from_tensor_list(iterator.element_spec, flat)


def may_call_python(dataset: tf.data.Dataset) -> bool:
    """Whether a dataset or one of its sources runs Python, or holds datasets that might."""
    graphs = [wrapper.function.graph for wrapper in dataset._functions()]
    nested = [function for graph in graphs for function in graph._functions.values()]
    kinds = {op.type for graph in graphs for op in graph.get_operations()}
    kinds |= {node.op for function in nested for node in function.cached_definition.node_def}
    return (
        any("PyFunc" in kind for kind in kinds)
        or any(x.dtype == tf.variant for graph in graphs for x in graph.inputs)
        or any(map(may_call_python, dataset._inputs()))
    )
