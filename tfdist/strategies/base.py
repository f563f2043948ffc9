"""What `tf.distribute` asks of a strategy: a scope, datasets, and reductions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfdist import collectives, comm, graph, internals, micro_batch
from tfdist.collectives import groups
from tfdist.comm.meeting import meet
from tfdist.engine.dataset import DistributedDataset
from tfdist.errors import UsageError
from tfdist.internals import scope
from tfdist.keras_compat import agreement, hooks
from tfdist.sharding import variables
from tfdist.sharding.mesh import Mesh
from tfdist.types import Nest

_ReduceOp: TypeAlias = tf.distribute.ReduceOp | str
_Axes: TypeAlias = int | Sequence[int]

T = TypeVar("T")

_as_written = tf.autograph.experimental.do_not_convert


class BaseStrategy(tf.distribute.Strategy):
    """The interface of `tf.distribute.Strategy`, with one process for each device of a mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._bytes_before = mesh.world.bytes_sent
        super().__init__(internals.SingleReplicaExtended(self))
        _leave_printing_to_the_chief(self)

    @property
    def transport(self) -> comm.ProcessGroup:
        return self.mesh.world

    @property
    def replicas(self) -> comm.ProcessGroup:
        return self.mesh.batch

    @property
    def stages(self) -> comm.ProcessGroup:
        return self.mesh.stages

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self.mesh.world.rank

    @property
    def size(self) -> int:
        """The number of workers."""
        return self.mesh.world.size

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0, the worker that should print and write files."""
        return self.rank == 0

    @property
    def stage(self) -> int:
        """This worker's stage, from 0. The workers of a replica have consecutive ranks."""
        return self.mesh.stages.rank

    @property
    def replica_ranks(self) -> tuple[int, ...]:
        """The ranks that hold the same weights as this worker, one for each replica."""
        return self.replicas.members

    @property
    def bytes_sent(self) -> int:
        """This worker's payload so far: gradients, weights and the program's own collectives."""
        return self.transport.bytes_sent - self._bytes_before

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, but 1 inside a model's `train_step` and `test_step`.

        Keras and `tf.nn` divide losses by this number, which is right only for equal parts. Told
        1, the step computes its part's loss as one device would, and tfdist weighs the parts.
        """
        return 1 if micro_batch.current() else self.replicas.size

    @property
    def device(self) -> str:
        gpus = tf.config.list_logical_devices("GPU")
        return (gpus or tf.config.list_logical_devices("CPU"))[0].name

    def scope(self) -> contextlib.AbstractContextManager["BaseStrategy"]:
        """Models that are made or compiled in here train, evaluate and predict on all workers."""
        return _Scope(self, super().scope)

    @_as_written
    def reduce(self, reduce_op: _ReduceOp, value: Nest, axis: _Axes | None = None) -> Nest:
        """The sum or the mean over the replicas, and over `axis` if one is given."""
        with self.entered(), self.within_stage():
            if axis is None:
                return collectives.allreduce(value, reduce_op)
            return tf.nest.map_structure(lambda leaf: _reduce_along(reduce_op, leaf, axis), value)

    @_as_written
    def gather(self, value: Nest, axis: int) -> Nest:
        """The replicas' values, joined along `axis`."""
        with self.entered(), self.within_stage():
            return collectives.allgather(value, axis)

    @_as_written
    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: object = None
    ) -> DistributedDataset:
        """Splits each of the dataset's batches over the replicas."""
        meet(self.transport, "the distribution of global batches", None)
        return DistributedDataset(dataset, self.replicas, self.mesh.replica, is_global=True)

    @_as_written
    def distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: object = None,
    ) -> DistributedDataset:
        """Lets each replica read its own shard, in batches of its own rows."""
        meet(self.transport, "`distribute_datasets_from_function`", None)
        count = self.replicas.size
        context = tf.distribute.InputContext(count, self.replicas.rank, count)
        return DistributedDataset(
            dataset_fn(context), self.replicas, self.mesh.replica, is_global=False
        )

    def experimental_distribute_values_from_function(
        self, value_fn: Callable[[tf.distribute.experimental.ValueContext], T]
    ) -> T:
        return value_fn(
            tf.distribute.experimental.ValueContext(self.replicas.rank, self.replicas.size)
        )

    # The rest is for the library's other layers.

    def within_stage(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a collective without a group is among the replicas."""
        return groups.defaulting_to(self.replicas)

    def create_variable(self, create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        return variables.create(self.mesh, create, **options)

    def call_in_replica(self, function: Callable[[], T]) -> T:
        """What `run` does with its function."""
        graph.mark_lockstep()
        with _ReplicaContext(self, self.replicas.rank):
            return function()

    def entered(self) -> contextlib.AbstractContextManager[object]:
        inside = tf.distribute.get_strategy() is self
        return contextlib.nullcontext() if inside else self.scope()


class _Scope:
    """TensorFlow's scope and our hooks. Like TensorFlow's, it can be entered many times."""

    def __init__(
        self, strategy: BaseStrategy, stock: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self._strategy = strategy
        self._stock = stock
        self._open: list[contextlib.AbstractContextManager[None]] = []

    @contextlib.contextmanager
    def _both(self) -> Iterator[None]:
        with (
            self._stock(),
            self._strategy.mesh.entered(),
            hooks.installed(),
            scope.keeping_default_graph(),
        ):
            agreement.separate_noise(self._strategy.mesh)
            _leave_printing_to_the_chief(self._strategy)
            yield

    def __enter__(self) -> BaseStrategy:
        both = self._both()
        both.__enter__()
        self._open.append(both)
        return self._strategy

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._open.pop().__exit__(kind, error, trace)


class _ReplicaContext(tf.distribute.ReplicaContext):
    def all_reduce(self, reduce_op: _ReduceOp, value: Nest, options: object = None) -> Nest:
        return collectives.allreduce(value, reduce_op, group=self.strategy.replica_ranks)

    def all_gather(self, value: Nest, axis: int, options: object = None) -> Nest:
        return collectives.allgather(value, axis, group=self.strategy.replica_ranks)


def _leave_printing_to_the_chief(strategy: BaseStrategy) -> None:
    """Sends what Keras prints on other workers, such as the bar of `adapt`, to absl's log."""
    if not strategy.is_chief and not scope.has_chosen_logging():
        keras.config.disable_interactive_logging()


def _reduce_along(reduce_op: _ReduceOp, value: tf.Tensor, axis: _Axes) -> tf.Tensor:
    op = str(getattr(reduce_op, "value", reduce_op)).lower()
    if op not in ("sum", "mean"):
        raise UsageError(f"`reduce` along an axis takes SUM or MEAN, not {reduce_op!r}.")
    value = tf.convert_to_tensor(value)
    if op == "sum":
        return collectives.allreduce(tf.reduce_sum(value, axis))
    wide = tf.cast(value, tf.float64)
    count = tf.cast(
        tf.reduce_prod(tf.gather(tf.shape(value), tf.constant(axis) % tf.rank(value))), tf.float64
    )
    total, count = collectives.allreduce((tf.reduce_sum(wide, axis), count))
    return tf.cast(total / count, value.dtype if value.dtype.is_floating else tf.float64)
