"""What XLA can compile, and whether Keras would let it."""

import functools

import keras
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit
from tensorflow.python.framework import kernels


def has_kernel(op: tf.Operation) -> bool:
    def allows(name: str, dtypes: set[int]) -> bool:
        given = op.get_attr(name)
        return all(d.as_datatype_enum in dtypes for d in tf.nest.flatten(given))

    return any(all(allows(*pair) for pair in each.items()) for each in _constraints(op.type))


def is_chosen_automatically(model: keras.Model) -> bool:
    """What `jit_compile="auto"` means without a strategy."""
    return bool(tf.config.get_visible_devices("GPU")) and model_supports_jit(model)


@functools.cache
def _constraints(op_type: str) -> list[dict[str, set[int]]]:
    """For each of XLA's kernels of an op, the dtypes that each attribute may have."""
    _register_kernels()
    device = "XLA_GPU_JIT" if tf.config.get_visible_devices("GPU") else "XLA_CPU_JIT"
    return [
        {each.name: set(each.allowed_values.list.type) for each in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type == device
    ]


@functools.cache
def _register_kernels() -> None:
    """TensorFlow does that when it first compiles something."""
    with tf.init_scope(), tf.device("CPU:0"):
        tf.function(lambda x: -x, jit_compile=True, autograph=False)(tf.zeros([]))
