"""Checks on import that the installed Keras and TensorFlow have each private name that we use.

Some names are only assigned or overridden. Without this check, their loss would give no error but
a wrong result.
"""

import inspect
import pkgutil
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfdist.errors import UsageError

#: By package, the oldest and the newest release that the tests pass on.
TESTED = {"tensorflow": ("2.20", "2.22"), "keras": ("3.13", "3.16")}

#: By module or class, the private names in it. A class's include those of its instances.
PRIVATE_NAMES = {
    "keras:Layer": "_clear_losses _flatten_layers _get_own_losses _non_trainable_variables "
    "_seed_generators",
    "keras:Metric": "_metrics",
    "keras:Model": "_aggregate_additional_loss _compile_loss _compile_metrics _compute_loss "
    "_distribute_strategy _get_metrics_result_or_logs _initial_epoch _loss_tracker "
    "_maybe_symbolic_build _symbolic_build",
    "keras:Optimizer": "_all_reduce_sum_gradients _backend_apply_gradients _backend_update_step "
    "_apply_weight_decay _check_variables_are_known _clip_gradients _use_weight_decay "
    "_distributed_container _distribution_strategy _exclude_from_weight_decay _get_variable_index "
    "_learning_rate _model_variables_moving_average _trainable_variables _var_key",
    "keras:Sequential": "_functional",
    "keras:Variable": "_autocast _dtype _initialize_with_initializer _maybe_autocast _name _path "
    "_shape _value",
    "keras:layers.BatchNormalization": "_moments",
    "keras:callbacks.BackupAndRestore": "_save_model",
    "keras:callbacks.ModelCheckpoint": "_save_model _batches_seen_since_last_saving "
    "_last_batch_seen",
    "keras.src.backend.common.global_state": "get_global_attribute",
    "keras.src.backend.common.symbolic_scope": "in_symbolic_scope",
    "keras.src.backend.common.variables": "get_autocast_scope",
    "keras.src.backend.tensorflow.trainer:TFEpochIterator": "_distributed_dataset "
    "_enumerate_iterator",
    "keras.src.legacy.saving.legacy_h5_format": "save_model_to_hdf5",
    "keras.src.losses.loss": "reduce_weighted_values",
    "keras.src.models.functional": "Functional",
    "keras.src.optimizers.base_optimizer": "BaseOptimizer",
    "keras.src.saving.object_registration": "get_registered_name",
    "keras.src.saving.saving_lib": "H5IOStore is_memory_sufficient save_model save_weights_only",
    "keras.src.trainers.compile_utils": "CompileMetrics",
    "keras.src.trainers.data_adapters": "get_data_adapter",
    "keras.src.trainers.data_adapters.array_data_adapter": "ArrayDataAdapter",
    "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter": "_finite_generator",
    "keras.src.trainers.data_adapters.data_adapter": "DataAdapter",
    "keras.src.trainers.data_adapters.generator_data_adapter:GeneratorDataAdapter": (
        "_first_batches"
    ),
    "keras.src.trainers.data_adapters.tf_dataset_adapter": "TFDatasetAdapter",
    "keras.src.trainers.trainer": "model_supports_jit",
    "tensorflow:Graph": "_add_function_recursive _create_op_internal _functions _get_function",
    "tensorflow:Operation": "_add_control_input _gradient_function _id _is_stateful _set_device "
    "_add_control_inputs _remove_all_control_inputs _set_attr _update_input",
    "tensorflow:__internal__": "CompositeTensor FuncGraph",
    "tensorflow:__internal__.EagerTensor": "_numpy",
    "tensorflow:__internal__.FuncGraph": "_watched_variables",
    "tensorflow:__internal__.autograph": "control_status_ctx tf_convert",
    "tensorflow:data.Dataset": "_functions _inputs",
    "tensorflow:distribute.Strategy": "_retrace_functions_for_each_device",
    "tensorflow.compiler.xla.tsl.protobuf.coordination_config_pb2": "CoordinatedJob",
    "tensorflow.python.data.ops.batch_op:_BatchDataset": "_batch_size",
    "tensorflow.python.data.ops.iterator_ops:OwnedIterator": "_flat_output_shapes "
    "_flat_output_types _iterator_resource",
    "tensorflow.python.data.util.structure": "from_tensor_list",
    "tensorflow.python.distribute.mirrored_strategy:MirroredExtended": "_batch_reduce_to "
    "_container_strategy _create_variable _get_local_replica_id _get_replica_id_in_sync_group "
    "_in_multi_worker_mode _local_results _num_replicas_in_sync _reduce_to _update _use_merge_call",
    "tensorflow.python.eager.context": "FunctionCallOptions context",
    "tensorflow.python.eager.context:Context": "_context_handle configure_collective_ops "
    "configure_coordination_service delete_config_key_value enable_collective_ops "
    "ensure_initialized function_call_options num_gpus get_config_key_value set_config_key_value",
    "tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction": "_call_flat",
    "tensorflow.python.framework.kernels": "get_registered_kernels_for_op",
    "tensorflow.python.framework.ops": "_create_c_op _default_graph_stack",
    "tensorflow.python.eager.polymorphic_function.polymorphic_function:Function": "_autograph "
    "_clone "
    "_jit_compile",
    "tensorflow.python.framework.auto_control_deps_utils": "get_read_write_resource_inputs",
    "tensorflow.python.eager.record": "could_possibly_record record_operation stop_recording",
    "tensorflow.python.ops.control_flow_v2_func_graphs": "CondBranchFuncGraph",
    "tensorflow.python.ops.resource_variable_ops": "BaseResourceVariable UninitializedVariable "
    "variable_accessed",
    "tensorflow.python.ops.resource_variable_ops:ResourceVariable": "_handle _read_variable_op "
    "_restore_from_tensors _serialize_to_tensors _shape _strided_slice_assign",
    "tensorflow.python.ops.script_ops": "EagerFunc autograph",
    "tensorflow.tsl.profiler.protobuf.xplane_pb2": "XSpace",
}


def check() -> None:
    if keras.config.backend() != "tensorflow":
        raise UsageError(
            f"tfdist needs Keras's TensorFlow backend, not {keras.config.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    if missing := [name for row in PRIVATE_NAMES.items() for name in _missing(*row)]:
        tested = " and ".join(f"{name} {old} to {new}" for name, (old, new) in TESTED.items())
        pins = " ".join(f'"{name}=={new}.*"' for name, (_, new) in TESTED.items())
        raise UsageError(
            f"tfdist cannot run on tensorflow {tf.__version__} with keras {keras.__version__}, "
            f"which lack {', '.join(missing)}. It is tested with {tested}. Upgrade tfdist, or run "
            f"`pip install {pins}`."
        )


def _missing(path: str, names: str) -> list[str]:
    dotted = path.replace(":", ".")
    try:
        owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError):
        return [f"`{dotted}`"]
    unseen = [name for name in names.split() if not hasattr(owner, name)]
    used = set(_names_in_methods(owner)) if unseen and isinstance(owner, type) else ()
    return [f"`{dotted}.{name}`" for name in unseen if name not in used]


def _names_in_methods(kind: type) -> Iterator[str]:
    """The attributes that a class's code reads or assigns, which include its instances' own."""
    for base in kind.__mro__:
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                yield from inspect.unwrap(function).__code__.co_names


check()
