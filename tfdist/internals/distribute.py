"""The protocol between `tf.distribute` and a strategy."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist.internals.variables import is_absent
from tfdist.types import Nest

T = TypeVar("T")


def set_strategy(owner: keras.Model | tf.Variable, strategy: tf.distribute.Strategy) -> None:
    vars(owner)["_distribute_strategy"] = strategy


def claim_for_scope(variable: tf.Variable) -> bool:
    """Makes a variable count as created in the open scope. Returns whether it did not before."""
    strategy = tf.distribute.get_strategy()
    is_stray = not strategy.extended.variable_created_in_scope(variable)
    set_strategy(variable, strategy)
    return is_stray


def is_ours(strategy: tf.distribute.Strategy) -> bool:
    """Whether a strategy is one of tfdist's."""
    return isinstance(strategy.extended, SingleReplicaExtended)


class SingleReplicaExtended(tf.distribute.StrategyExtended):
    """The private half of `tf.distribute`'s protocol, for one replica with ordinary variables.

    It forwards to methods of the strategy that have no underscore.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        self._retrace_functions_for_each_device = False

    @property
    def _owner(self) -> tf.distribute.Strategy:
        return self._container_strategy()

    @property
    def _num_replicas_in_sync(self) -> int:
        return self._owner.replicas.size

    @property
    def worker_devices(self) -> tuple[str]:
        return (self._owner.device,)

    parameter_devices = worker_devices

    @property
    def should_checkpoint(self) -> bool:
        return self._owner.is_chief

    should_save_summary = should_checkpoint

    def colocate_vars_with(
        self, colocate_with_variable: tf.Variable
    ) -> contextlib.AbstractContextManager[None]:
        return tf.variable_creator_scope(
            lambda create, **options: create(**{**options, "colocate_with": colocate_with_variable})
        )

    def call_for_each_replica(
        self,
        fn: Callable[..., T],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> T:
        return self._owner.call_in_replica(lambda: fn(*args, **(kwargs or {})))

    def value_container(self, value: T) -> T:
        return value

    def _use_merge_call(self) -> bool:
        return False

    def _in_multi_worker_mode(self) -> bool:
        return False  # it asks Keras and TensorFlow for their own, chief-and-workers behaviour

    def _get_local_replica_id(self, replica_id_in_sync_group: tf.Tensor) -> int:
        return 0

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return self._owner.replicas.rank

    def _local_results(self, value: T) -> tuple[T]:
        return (value,)

    def _create_variable(
        self, next_creator: Callable[..., tf.Variable], **options: object
    ) -> tf.Variable:
        return self._owner.create_variable(next_creator, **options)

    def _update(
        self,
        var: tf.Variable,
        fn: Callable[..., Nest],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        group: bool,
    ) -> Nest:
        result = None if is_absent(var) else fn(var, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _reduce_to(
        self, reduce_op: tf.distribute.ReduceOp, value: Nest, destinations: object, options: object
    ) -> Nest:
        return self._owner.reduce(reduce_op, value, axis=None)

    def _batch_reduce_to(
        self,
        reduce_op: tf.distribute.ReduceOp,
        pairs: Sequence[tuple[Nest, object]],
        options: object,
    ) -> Nest:
        return self._owner.reduce(reduce_op, [value for value, _ in pairs], axis=None)
