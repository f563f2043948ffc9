"""Every private name of Keras and TensorFlow that tfdist uses. Each has a test of its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.losses import loss as loss_module
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers.compile_utils import CompileMetrics
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from keras.src.trainers.trainer import BaseTrainer
from tensorflow.compiler.xla.tsl.protobuf.coordination_config_pb2 import CoordinatedJob
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfdist.errors import UsageError
from tfdist.overrides import override

if keras.config.backend() != "tensorflow":
    raise UsageError(
        f"tfdist needs Keras's TensorFlow backend, not {keras.config.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow."
    )

__all__ = ["BaseOptimizer", "BaseTrainer", "TFDatasetAdapter", "Trainer"]

CompositeTensor = tf.__internal__.CompositeTensor

#: The name that Keras gives the state of each random generator.
SEED_STATE = "seed_generator_state"

#: The method with which `fit` and `evaluate` turn the last batch's logs into the final ones.
FINAL_LOGS = "_get_metrics_result_or_logs"

#: The method that takes each added loss into the total.
ADDED_LOSS = "_aggregate_additional_loss"

#: The method with which `fit` and `evaluate` build a model from a batch of their input.
BUILD_FROM_INPUT = "_maybe_symbolic_build"

#: The module and the name of the function that reduces the values of every `keras.Loss`.
REDUCE_LOSS = (loss_module, "reduce_weighted_values")

#: The epoch at which `BackupAndRestore` has `fit` resume.
INITIAL_EPOCH = "_initial_epoch"

#: The method with which `ModelCheckpoint` and `BackupAndRestore` write.
SAVE_MODEL = "_save_model"


def set_strategy(owner: keras.Model | tf.Variable, strategy: tf.distribute.Strategy) -> None:
    vars(owner)["_distribute_strategy"] = strategy


def build(model: keras.Model, batch: Any) -> None:
    """Creates the variables of a compiled model and of its metrics, running nothing."""
    with override(model, "optimizer", None):
        model._symbolic_build(data_batch=batch)


def layers(model: keras.Model) -> list[keras.Layer]:
    """The model and all layers below it."""
    return model._flatten_layers()


def own_state(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's own random states, and those of its weights that were never trainable."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._non_trainable_variables, *seeds]


def compiled_loss(model: keras.Model) -> keras.losses.Loss | None:
    """The object that computes all the losses that were given to `compile`."""
    return model._compile_loss


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metrics behind `loss` and each output's own loss in the logs."""
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


def submetrics(metric: keras.Metric) -> list[keras.Metric]:
    """The metrics inside a metric. Keras keeps those given to `compile` inside one."""
    return list(metric.metrics if isinstance(metric, CompileMetrics) else metric._metrics)


def is_compile_metrics(metric: keras.Metric) -> bool:
    return isinstance(metric, CompileMetrics)


def as_dataset(x: Any, y: Any = None, sample_weight: Any = None) -> tf.data.Dataset:
    """Whatever `model.fit` accepts as input, as a dataset of batches."""
    adapter = get_data_adapter(x, y, sample_weight)
    dataset = adapter.get_tf_dataset()
    if not isinstance(x, keras.utils.PyDataset):
        return dataset

    def one_pass() -> Iterator[Any]:
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()

    return tf.data.Dataset.from_generator(one_pass, output_signature=dataset.element_spec)


def with_class_weight(dataset: tf.data.Dataset, class_weight: Any) -> tf.data.Dataset:
    return TFDatasetAdapter(dataset, class_weight).get_tf_dataset()


def input_spec(epoch_iterator: Any) -> Any:
    """The spec of the batches that `fit` or `evaluate` will read."""
    return epoch_iterator._distributed_dataset.element_spec


def restart(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Starts an iterator on a new pass over `dataset`, also from inside a graph."""
    tf.raw_ops.MakeIterator(
        dataset=tf.data.experimental.to_variant(dataset), iterator=iterator._iterator_resource
    )


def known_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The variables that a built optimizer updates."""
    return list(optimizer._trainable_variables)


def register_variables(optimizer: keras.Optimizer, variables: list[Any]) -> None:
    """Marks an optimizer as built for `variables`, and creates no slot."""
    with (
        override(optimizer, "use_ema", False),
        override(optimizer, "gradient_accumulation_steps", 0),
    ):
        BaseOptimizer.build(optimizer, variables)


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """The position of `variable` in `known_variables`. Keras's own error if it is not there."""
    optimizer._check_variables_are_known([variable])
    return optimizer._get_variable_index(variable)


def move_optimizer(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> None:
    """Makes an optimizer work under `strategy`, wherever it was created."""
    vars(optimizer)["_distribution_strategy"] = strategy


@contextlib.contextmanager
def without_all_reduce(optimizer: keras.Optimizer) -> Iterator[None]:
    """Stops a Keras optimizer from summing gradients that are summed already."""
    with override(optimizer, "_all_reduce_sum_gradients", lambda pairs: pairs):
        yield


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as `tf.function` would convert it, but traced in line with its caller."""
    state = tf.__internal__.autograph.control_status_ctx()
    return tf.__internal__.autograph.tf_convert(function, type(state)(type(state.status).ENABLED))


def out_of_line(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a graph that is never merged into its caller's."""
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def unseen_variable(value: Any, dtype: Any) -> tf.Variable:
    """A variable that no strategy sees, nor a `tf.function`, which would trace itself again."""
    return ResourceVariable(value, trainable=False, dtype=dtype)


def has_started() -> bool:
    """Whether TensorFlow has created its devices, after which they cannot be configured."""
    return context.context()._context_handle is not None


def start_cluster(rank: int, addresses: Sequence[str], timeout: float) -> None:
    """Starts the server for collective ops, and waits for the other workers'.

    `MultiWorkerMirroredStrategy` does the same, but with health checks and limits of its own.
    """
    runtime, leader = context.context(), "/job:worker/replica:0/task:0"
    runtime.configure_collective_ops(leader, device_filters=(f"/job:worker/task:{rank}",))
    runtime.configure_coordination_service(
        "standalone",
        leader,
        enable_health_check=False,
        cluster_register_timeout_in_ms=int(1000 * timeout),
        coordinated_jobs=[CoordinatedJob(name="worker", num_tasks=len(addresses))],
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        default_session_config=runtime.config,
        job_name="worker",
        task_index=rank,
        protocol="grpc",
    )
    runtime.enable_collective_ops(server)
    runtime.ensure_initialized()


def put_value(key: str, text: str) -> None:
    """Stores a value with the cluster's coordination service."""
    context.context().set_config_key_value(key, text)


def take_value(key: str, timeout_ms: int) -> str:
    """Waits for a stored value, and removes it."""
    text = context.context().get_config_key_value(key, timeout_ms)
    context.context().delete_config_key_value(key)
    return text


class SingleReplicaExtended(tf.distribute.StrategyExtended):
    """The private half of `tf.distribute`'s protocol, for one replica with ordinary variables.

    It forwards to methods of the strategy that have no underscore.
    """

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self._retrace_functions_for_each_device = False

    @property
    def _owner(self) -> Any:
        return self._container_strategy()

    @property
    def _num_replicas_in_sync(self) -> int:
        return self._owner.size

    @property
    def worker_devices(self) -> tuple[str]:
        return (self._owner.device,)

    parameter_devices = worker_devices

    @property
    def should_checkpoint(self) -> bool:
        return self._owner.is_chief

    should_save_summary = should_checkpoint

    def colocate_vars_with(self, colocate_with_variable: Any) -> Any:
        return tf.variable_creator_scope(
            lambda create, **options: create(**{**options, "colocate_with": colocate_with_variable})
        )

    def call_for_each_replica(self, fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._owner.replica_context():
            return fn(*args, **(kwargs or {}))

    def value_container(self, value: Any) -> Any:
        return value

    def _use_merge_call(self) -> bool:
        return False

    def _in_multi_worker_mode(self) -> bool:
        return False  # it asks Keras and TensorFlow for their own, chief-and-workers behaviour

    def _get_local_replica_id(self, replica_id_in_sync_group: Any) -> int:
        return 0

    def _get_replica_id_in_sync_group(self, replica_id: Any) -> int:
        return self._owner.rank

    def _local_results(self, value: Any) -> tuple[Any]:
        return (value,)

    def _create_variable(self, next_creator: Callable[..., tf.Variable], **options: Any) -> Any:
        return self._owner.create_variable(next_creator, **options)

    def _update(self, var: Any, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool) -> Any:
        result = fn(var, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._owner.reduce(reduce_op, value, axis=None)

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
        return self._owner.reduce(reduce_op, [value for value, _ in pairs], axis=None)
