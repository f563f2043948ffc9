"""Variables of which each worker stores one run of the flat elements of its slice.

`tensor` slices a variable along one dimension, and `fsdp` cuts each slice into runs.

To all other code such a variable is whole. Reading it is collective, and assigning to it is not.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import keras
import tensorflow as tf

from tfdist import graph, micro_batch
from tfdist.comm import ProcessGroup, shards, work
from tfdist.comm.meeting import meet, require_everyone
from tfdist.comm.work import Work
from tfdist.errors import MismatchError
from tfdist.internals import sharded
from tfdist.overrides import override
from tfdist.sharding import gathering, slicing
from tfdist.sharding.digests import fingerprint
from tfdist.sharding.layout import Sharded, layout_of, set_layout
from tfdist.sharding.slicing import Sliced
from tfdist.types import Variable

#: A long run starts at a multiple of so many elements, where TensorFlow slices without a copy.
_GRAIN, _GRAIN_FROM = 64, 1 << 12

_STORE = "_tfdist_store"


class ShardStore:
    """The value of one variable. It implements `internals.sharded.Store`.

    Attributes:
        group: The workers that have the other runs of this worker's slice.
        label: What the members call the variable, to check that they mean the same one.
        unit: The variables that are gathered with it, in one message.
        digest: Of the whole values that it was assigned outside of training. The members hold
            shards of one value only if their digests are equal.
        is_updated: Whether an update of it has been made or traced.
    """

    is_resident = is_updated = False

    def __init__(
        self,
        variable: keras.Variable,
        value: tf.Tensor,
        group: ProcessGroup,
        sliced: Sliced | None,
        label: str,
        bucket_bytes: int,
    ) -> None:
        self.variable, self.group, self.sliced = variable, group, sliced
        self.label, self.bucket_bytes = label, bucket_bytes
        self.stored: sharded.ShardedVariable = graph.stored(variable)
        self.shape = tuple(variable.shape)
        self.slice_shape = sliced.local_shape(self.shape) if sliced else self.shape
        self.runs = even_runs(math.prod(self.slice_shape), group.size)
        self.unit: list[ShardStore] = []
        self.shard = graph.scratch(self.cut(value))
        vars(self.shard)[_STORE] = self
        self.digest = graph.counter(0, tf.int64)

    @property
    def mine(self) -> range:
        return self.runs[self.group.rank]

    @property
    def flat_run(self) -> range | None:
        """Where the shard is among the flat elements of the whole, if it is in one place."""
        if self.sliced and self.sliced.axis:
            return None
        start = self.sliced.mine.start * math.prod(self.shape[1:]) if self.sliced else 0
        return range(start + self.mine.start, start + self.mine.stop)

    def cut(self, whole: tf.Tensor) -> tf.Tensor:
        """This worker's elements. They are a copy, since a view would keep `whole` in memory."""
        return tf.raw_ops.DeepCopy(x=self.run_of(slicing.cut(self.sliced, whole)))

    def run_of(self, my_slice: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(my_slice, [self.runs[-1].stop])
        return flat if self.group.size == 1 else flat[self.mine.start : self.mine.stop]

    def read(self, dtype: tf.DType) -> tf.Tensor:
        if not tf.executing_eagerly():
            return gathering.read(self, dtype)
        (whole,) = self.gather([(self, dtype)])
        return self.stored.linked(whole, lambda gradient: tf.cast(gradient, self.stored.dtype))

    def write(self, method: str, value: tf.Tensor) -> None:
        value = tf.ensure_shape(value, self.shape)
        if not tf.executing_eagerly():
            gathering.require_writable([self])
        self.note(value, is_change=method != "assign")
        getattr(self.shard, method)(self.cut(value), read_value=False)

    def note(self, value: tf.Tensor, is_change: bool = False) -> None:
        if sharded.is_in_update() or micro_batch.current():  # a step's writes are analysed
            return
        with graph.on_cpu():
            pair = [self.digest * int(is_change), fingerprint(value)[0]]
            self.digest.assign(fingerprint(tf.stack(pair))[0], read_value=False)

    def gather(self, wanted: Sequence[tuple["ShardStore", tf.DType]]) -> list[tf.Tensor]:
        """The whole values of some variables of this group, each in a dtype of its own."""
        with sharded.without_taping():
            return self.start_gather(wanted).wait()

    def start_gather(
        self, wanted: Sequence[tuple["ShardStore", tf.DType]]
    ) -> Work[list[tf.Tensor]]:
        return self.join([(store, tf.cast(store.shard.value(), to)) for store, to in wanted])

    def join(self, parts: Sequence[tuple["ShardStore", tf.Tensor]]) -> Work[list[tf.Tensor]]:
        """Whole tensors from this worker's runs, each of which is laid out as its store is."""
        slices = [store.sliced for store, _ in parts]
        for sliced in list(filter(None, slices))[:1]:
            self._require_everyone(sliced.group)
        return self.join_slices(parts).then(lambda mine: list(map(slicing.join, slices, mine)))

    def join_slices(self, parts: Sequence[tuple["ShardStore", tf.Tensor]]) -> Work[list[tf.Tensor]]:
        """As `join`, but it stops at this worker's slices."""
        stores, mine = [store for store, _ in parts], [part for _, part in parts]
        self._require_everyone(self.group)
        if self.group.size == 1:
            joining = work.of_ops(mine[0], mine)
        else:
            with self.group.about(stores[0].label):
                runs = [store.runs for store in stores]
                joining = shards.join(self.group, mine, runs, self.bucket_bytes)
        shapes = [store.slice_shape for store in stores]
        return joining.then(lambda flat: list(map(tf.reshape, flat, shapes)))

    def _require_everyone(self, group: ProcessGroup) -> None:
        if tf.executing_eagerly():
            reason = f"{self.variable.path!r} is sharded over {group.size} workers"
            require_everyone(group, f"reading {self.label}", reason)

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        if self.is_resident:
            yield
            return
        self.stored.set_whole(*self.gather([(self, self.stored.dtype)]))
        try:
            with override(self, "is_resident", True):
                yield
            self.shard.assign(self.cut(self.stored.get_whole()), read_value=False)
        finally:
            self.stored.set_whole(None)


def even_runs(size: int, workers: int) -> tuple[range, ...]:
    """Runs of one length. The last ones are shorter, or empty, if `workers` does not divide."""
    length = -(-size // workers)
    length += -length % _GRAIN if length >= _GRAIN_FROM else 0
    return tuple(range(size)[rank * length : (rank + 1) * length] for rank in range(workers))


def store_of(variable: Variable) -> ShardStore | None:
    """A variable's store, if it is fully sharded and on this stage."""
    found = sharded.sharded_variable(variable)
    return found.store if found is not None and isinstance(found.store, ShardStore) else None


def owner_of(variable: tf.Variable) -> ShardStore | None:
    """The store whose shard this is, if it is one."""
    return vars(variable).get(_STORE)


def stores_of(variables: Iterable[Variable]) -> list[ShardStore]:
    return [store for variable in variables if (store := store_of(variable))]


def shard(
    variable: keras.Variable,
    group: ProcessGroup,
    sliced: Sliced | None,
    label: str,
    bucket_bytes: int,
) -> None:
    """Keeps this worker's elements of a variable that has the same value on all members."""
    with tf.init_scope(), sharded.showing_shards(False), sharded.without_taping():
        value = graph.stored(variable).read_value()
        store = ShardStore(variable, value, group, sliced, label, bucket_bytes)
        parts = {"sharded": Sharded(group, store.runs), "sliced": sliced}
        layout = dataclasses.replace(layout_of(variable), local_size=len(store.mine), **parts)  # type: ignore[arg-type]
        set_layout(variable, layout)
        sharded.ShardedVariable.convert(variable, store)


def unshard(store: ShardStore) -> None:
    """Makes a variable whole on all members. This is collective."""
    layout = dataclasses.replace(layout_of(store.stored), sharded=None, sliced=None)
    store.unit[:] = [other for other in store.unit if other is not store]
    with tf.init_scope():
        store.stored.set_whole(*store.gather([(store, store.stored.dtype)]))
        store.stored.restore()
        # A graph that was traced before must fail, and not read an old value.
        empty = sharded.nothing(store.shard.dtype)
        tf.raw_ops.AssignVariableOp(resource=store.shard.handle, value=empty)
    set_layout(store.stored, dataclasses.replace(layout, local_size=layout.size))


def reslice(store: ShardStore, sliced: Sliced | None) -> None:
    """Slices a variable in another way, or not at all. This is collective."""
    if sliced == store.sliced:
        return
    with tf.init_scope(), sharded.showing_shards(False):
        unshard(store)
        if sliced or store.group.size > 1:
            shard(store.variable, store.group, sliced, store.label, store.bucket_bytes)


@contextlib.contextmanager
def resident(variables: Iterable[Variable]) -> Iterator[None]:
    """In here the sharded ones of `variables` are whole on this worker. This is collective."""
    with contextlib.ExitStack() as stack:
        for store in stores_of(variables):
            stack.enter_context(store.resident())
        yield


def require_same_writes(group: ProcessGroup, stores: Sequence[ShardStore], when: str) -> None:
    """Raises on all members of `group` unless they hold shards of the same values."""
    everyones = meet(group, when, [int(store.digest) for store in stores])
    for store, digests in zip(stores, zip(*everyones, strict=True), strict=True):
        if len(set(digests)) > 1:
            raise MismatchError(
                f"The workers have assigned different values to {store.variable.path!r} before "
                f"{when}. It is sharded, so each has kept a part of its own value. Assign the same "
                "value on every worker."
            )
