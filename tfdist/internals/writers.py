"""The private functions through which Keras saves models and weights."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import object_registration, saving_lib
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfdist.internals.variables import Absent
from tfdist.overrides import override

#: The function that writes the legacy HDF5 format.
LEGACY = "save_model_to_hdf5"

#: The functions in which `keras.saving.save_model` and `save_weights` end. Each takes a model and
#: a path first, and is looked up in its module at each call.
FUNCTIONS = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_h5_format, LEGACY),
)

#: The function that decides whether a `.keras` file's weights pass through memory all at once.
FITS_IN_MEMORY = (saving_lib, "is_memory_sufficient")


def discarding_weights() -> contextlib.AbstractContextManager[None]:
    """In here Keras reads each weight that it saves, in the usual order, and stores none."""

    def read(store: object, key: str, value: object) -> None:
        keras.ops.convert_to_numpy(value)

    return override(saving_lib.H5IOStore, "__setitem__", read)


@contextlib.contextmanager
def with_storage(variable: Absent, value: np.ndarray) -> Iterator[None]:
    """In here an absent variable is an ordinary one, since a graph needs its handle."""
    variable.__class__ = ResourceVariable
    try:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
        yield
    finally:
        Absent.empty(variable, variable._where)


@contextlib.contextmanager
def noting_custom_objects() -> Iterator[dict[str, object]]:
    """Yields the `custom_objects` that it takes to load what is saved in here."""
    found: dict[str, object] = {}
    stock = object_registration.get_registered_name

    def get_registered_name(thing: type) -> str:
        name: str = stock(thing)
        if getattr(thing, "__module__", "keras").partition(".")[0] not in ("keras", "builtins"):
            found[name] = thing
        return name

    with override(object_registration, "get_registered_name", get_registered_name):
        yield found
