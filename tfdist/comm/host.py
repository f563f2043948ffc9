"""Calls Python from a graph, and allocates arrays that TensorFlow takes without a copy."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist import internals

#: TensorFlow takes an array without copying it if it starts at a multiple of this.
ALIGNMENT = 64

#: An array's shape and dtype.
Spec: TypeAlias = tuple[Sequence[int], np.dtype]

#: Takes arrays. It returns one array, or a list of them.
HostFunction: TypeAlias = Callable[..., ArrayLike | Sequence[ArrayLike] | None]


class _Thread(threading.local):
    """Keeps a TensorFlow thread's Python state. Making it anew doubles the cost of a call."""

    is_pinned = False

    def pin(self) -> None:
        ctypes.pythonapi.PyGILState_Ensure()  # never released, so the thread's state stays
        self.is_pinned = True


_thread = _Thread()


@overload
def on_host(
    function: HostFunction, inputs: Sequence[tf.Tensor], dtypes: list[tf.DType]
) -> list[tf.Tensor]: ...
@overload
def on_host(function: HostFunction, inputs: Sequence[tf.Tensor], dtypes: tf.DType) -> tf.Tensor: ...
def on_host(
    function: HostFunction, inputs: Sequence[tf.Tensor], dtypes: tf.DType | list[tf.DType]
) -> tf.Tensor | list[tf.Tensor]:
    """Calls a function on arrays, eagerly or from a graph. `dtypes` describes what it returns."""
    if tf.executing_eagerly():
        arrays = function(*(tensor.numpy() for tensor in inputs))
        return tf.nest.map_structure(tf.convert_to_tensor, arrays, dtypes)

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        if not _thread.is_pinned:
            _thread.pin()
        results = function(*arrays)
        each = results if is_list and isinstance(results, list) else [results]
        return [np.asarray(result, order="C") for result in each]

    is_list = not isinstance(dtypes, tf.DType)
    results = internals.plain_call(call, inputs, tf.nest.flatten(dtypes), function.__name__)
    return tf.nest.pack_sequence_as(dtypes, tf.nest.flatten(results))


def filled_on_host(
    function: Callable[[list[np.ndarray], list[np.ndarray]], None],
    inputs: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Tensors of these `specs`, which `function(inputs, outputs)` fills. It must keep no array.

    `on_host` copies its inputs, and its results take fresh pages from the system. Here both are
    views of TensorFlow's own memory. The call costs more, so this suits large tensors.
    """

    def call(*tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        arrays = list(map(internals.as_array, tensors))
        function(arrays[: len(inputs)], arrays[len(inputs) :])
        return tensors[len(inputs) :]

    def allocate(spec: tf.TensorSpec) -> tf.Tensor:  # `Empty` lacks some dtypes
        width = [spec.dtype.size] if spec.dtype.size > 1 else []
        return tf.bitcast(tf.raw_ops.Empty(shape=[*spec.shape, *width], dtype=tf.uint8), spec.dtype)

    with tf.device("CPU:0"):
        if tf.executing_eagerly():
            return list(call(*map(tf.identity, inputs), *map(allocate, specs)))
        with tf.control_dependencies(inputs):
            tensors = [*inputs, *map(allocate, specs)]
        results = tf.py_function(call, tensors, [s.dtype for s in specs], function.__name__)
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return results


def empty(size: int) -> np.ndarray:
    """An aligned vector of `size` bytes."""
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room.data)) % ALIGNMENT  # beats .ctypes
    return room[start : start + size]


def empty_like(flat: np.ndarray) -> np.ndarray:
    return empty(flat.nbytes).view(flat.dtype)


def views(
    memory: np.ndarray | memoryview, specs: Sequence[Spec], start: int = 0
) -> list[np.ndarray]:
    """Lays arrays out in `memory`, one after another from byte `start`, each one aligned."""
    arrays = []
    for shape, dtype in specs:
        arrays.append(np.ndarray(shape, dtype, memory, start))
        start += padded(arrays[-1].nbytes)
    return arrays


def padded(size: int) -> int:
    """`size`, rounded up to a multiple of the alignment."""
    return size + -size % ALIGNMENT
