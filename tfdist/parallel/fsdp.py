"""Fully sharded data parallelism (Rajbhandari et al., 2020, "ZeRO"; Zhao et al., 2023, "FSDP").

`sharding.shards` makes any code right on sharded variables. This module says which variables are
sharded, and keeps a traced backward pass from holding all weights or all gradients.
"""

import collections
import ctypes
import functools
import itertools
import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfdist import graph, internals, micro_batch
from tfdist.comm import ProcessGroup, buckets, functional, overlap
from tfdist.comm.work import Work
from tfdist.internals import sharded
from tfdist.parallel import backward
from tfdist.sharding import gathering, scattering, shards, slicing, slots
from tfdist.sharding.gathering import Gatherer
from tfdist.sharding.layout import layout_of
from tfdist.sharding.mesh import Mesh
from tfdist.sharding.shards import ShardStore
from tfdist.types import Gradient

#: A unit has at least this share of the weights, or `bucket_bytes`, before the next one starts.
_UNITS = 64

_STAYS_WHOLE = "_tfdist_was_sharded"


class Sharder:
    """Shards the weights of at least `min_size` elements over a mesh's `fsdp` axis.

    It also slices them over `tensor`, along their longest dimension until the model is placed.
    """

    def __init__(self, mesh: Mesh, min_size: int) -> None:
        self._mesh, self._min_size = mesh, min_size
        self._numbers = itertools.count()

    def adopt(self, variable: keras.Variable) -> None:
        """Shards a variable that the strategy has just made, if it is a weight or a slot."""
        if slots.weight_of(variable) is not None:
            slots.follow(variable)
        elif self._is_due(variable):
            self._shard(variable)

    def shard_the_rest(self, model: keras.Model) -> None:
        """Shards the weights that were made outside the scope, from the chief's values."""
        state = {id(v) for layer in internals.layers(model) for v in internals.own_state(layer)}
        for weight in model.weights:
            if self._is_due(weight, is_weight=id(weight) not in state):
                with tf.init_scope(), self._mesh.world.uncounted():
                    value = tf.convert_to_tensor(weight)
                    weight.assign(functional.broadcast(self._mesh.world, value))
                self._shard(weight)

    def form_units(self, model: keras.Model) -> None:
        """Groups consecutive weights into units, each of which travels in one message."""
        stores = [s for s in shards.stores_of(model.weights) if s.group is self._mesh.fsdp]
        sizes = [math.prod(store.shape) * store.shard.dtype.size for store in stores]
        for places in units(sizes, self._mesh.bucket_bytes):
            unit = [stores[place] for place in places]
            for store in unit:
                store.unit = unit

    def _is_due(self, variable: keras.Variable, is_weight: bool = False) -> bool:
        """Quantized kernels are the only weights that are not trainable when they are made."""
        layout, dtype = layout_of(variable), graph.stored(variable).dtype
        is_weight |= variable.trainable or dtype in (tf.int8, tf.uint8)
        return (
            is_weight
            and layout.size >= max(self._min_size, 1)
            and (dtype.is_floating or dtype.is_integer)
            and not (layout.sharded or layout.on_stages or _STAYS_WHOLE in vars(variable))
            and variable.aggregation == "none"
        )

    def _shard(self, variable: keras.Variable) -> None:
        label = f"sharded variable {next(self._numbers)} of shape {tuple(variable.shape)}"
        sliced = slicing.along_longest(self._mesh.tensor, tuple(variable.shape))
        if sliced or self._mesh.fsdp.size > 1:
            shards.shard(variable, self._mesh.fsdp, sliced, label, self._mesh.bucket_bytes)
        vars(variable)[_STAYS_WHOLE] = True  # if a step makes it whole again


def units(sizes: Sequence[int], bucket_bytes: int) -> list[list[int]]:
    """The indices in each unit, given the bytes of consecutive weights."""
    limit = min(bucket_bytes, sum(sizes) // _UNITS)
    return buckets.assign([(None, size) for size in sizes], max(limit, 1))


class BackwardPass:
    """Gathers each unit again when the backward pass reaches it, and scatters its gradients.

    The tape still returns this worker's whole gradients. An optimizer that gets them unchanged
    takes the scattered ones in their place, so they are never computed as such.
    """

    def __init__(self, sources: Sequence[object]) -> None:
        self._gatherer = Gatherer.of(tf.compat.v1.get_default_graph())
        self._stores = [shards.store_of(s) if graph.is_variable(s) else None for s in sources]
        here = micro_batch.current()
        self._factor = here.factor if here else 1.0
        self._parts: dict[ShardStore, list[Gradient]] = collections.defaultdict(list)
        self._pending: dict[int, dict[ShardStore, Gradient]] = {}
        self._sent = collections.deque[Work[dict[ShardStore, tf.Tensor]]]()
        self._totals: dict[ShardStore, tf.Tensor] = {}
        self._passing_on = self._gatherer.on_gradient
        if here is None or here.applies_gradients:
            self._wanted = set(filter(None, self._stores))
            self._gatherer.on_gradient = self._take

    def inputs_for(self, op_type: str, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        if op_type in internals.SHAPES or sharded.is_taping():  # it would not see the new ops
            return inputs
        owner = tf.compat.v1.get_default_graph()
        return [self._gatherer.renewed(x) if _is_in(owner, x) else x for x in inputs]

    def finish(self, gradients: list[Gradient | None]) -> list[Gradient | None]:
        self._gatherer.on_gradient = self._passing_on
        for store, rest in dict(zip(self._stores, gradients, strict=True)).items():
            if store and store in self._parts and rest is not None:  # it came through no read
                self._take(store, rest)
        while self._pending:
            self._send_oldest()
        self._receive(keep=0)
        whole = {
            store: functools.reduce(_add, [self._passing_on(store, part) for part in parts])
            for store, parts in self._parts.items()
        }
        for store, gradient in whole.items():
            scattering.remember(gradient, self._factor, self._totals[store])
        pairs = zip(self._stores, gradients, strict=True)
        return [whole.get(store, gradient) if store else gradient for store, gradient in pairs]

    def _take(self, store: ShardStore, gradient: Gradient) -> Gradient | None:
        if store not in self._wanted or sharded.is_taping() or backward.is_nested():
            return self._passing_on(store, gradient)
        self._parts[store].append(gradient)
        key = id(store.unit or store)
        unit = self._pending[key] = self._pending.pop(key, {})
        wide = slicing.cut(store.sliced, self._passing_on(store, gradient))
        unit[store] = _add(unit[store], wide) if store in unit else wide
        if len(self._pending) > gathering.WINDOW:
            self._send_oldest()
        return None

    def _send_oldest(self) -> None:
        unit = self._pending.pop(next(iter(self._pending)))
        with tf.name_scope("scatter"):
            self._sent.append(scattering.scatter(unit, self._factor))
        self._receive(keep=gathering.WINDOW if overlap.is_possible(next(iter(unit)).group) else 0)

    def _receive(self, keep: int) -> None:
        """Waits for all but the latest `keep` units that are on their way."""
        while len(self._sent) > keep:
            with tf.name_scope("scatter"):
                for store, total in self._sent.popleft().wait().items():
                    known = self._totals.get(store)
                    self._totals[store] = total if known is None else known + total


def release_compiler_memory(group: ProcessGroup) -> None:
    """Makes the graph's first two runs start by returning free heap memory to the system.

    Grappler and XLA leave hundreds of MiB of it behind, which glibc keeps for their threads alone.
    """
    trim, runs = getattr(ctypes.CDLL(None), "malloc_trim", None), itertools.count()

    def release() -> bool:
        return next(runs) < 2 and trim is not None and bool(trim(0))

    if not tf.executing_eagerly():
        group.call_on_host(release, [], tf.bool)


def _is_in(owner: tf.Graph, tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.graph is owner


def _add(a: Gradient, b: Gradient) -> Gradient:
    if isinstance(a, tf.IndexedSlices) and isinstance(b, tf.IndexedSlices):
        indices = [tf.cast(each.indices, tf.int64) for each in (a, b)]
        values = tf.concat([a.values, b.values], 0)
        return tf.IndexedSlices(values, tf.concat(indices, 0), a.dense_shape)
    if isinstance(b, tf.IndexedSlices):
        a, b = b, a
    if isinstance(a, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(b, a.indices[:, None], a.values)
    return a + b
