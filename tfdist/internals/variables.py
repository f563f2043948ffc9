"""Variables whose value comes later, is on another worker, or is read without a copy."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.ops.resource_variable_ops import (
    BaseResourceVariable,
    ResourceVariable,
    UninitializedVariable,
)

from tfdist.errors import UsageError
from tfdist.overrides import override
from tfdist.types import Variable

#: The method with which a Keras variable gets its first value from an initializer.
INITIALIZE = "_initialize_with_initializer"

_tracing_only = contextvars.ContextVar("tracing_only", default=False)


def name_after(variable: keras.Variable, other: Variable) -> None:
    variable._name, variable._path = other.name, getattr(other, "path", other.name)


def replace_value(variable: keras.Variable, value: tf.Tensor) -> None:
    """Assigns a value of any shape. An empty one frees the variable's memory."""
    shapeless = tf.raw_ops.PlaceholderWithDefault(input=value, shape=None)
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=shapeless)


def unseen_variable(
    value: object, dtype: tf.DType | None, shape: Sequence[int | None] | None = None
) -> tf.Variable:
    """A variable that no strategy sees, nor a `tf.function`, which would trace itself again."""
    return ResourceVariable(value, trainable=False, dtype=dtype, shape=shape)


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """What is traced in here never runs, so it may use variables that have no value."""
    token = _tracing_only.set(True)
    try:
        yield
    finally:
        _tracing_only.reset(token)


def is_never_run() -> bool:
    """Whether the caller is under `tracing_only`, or Keras is only looking for shapes."""
    return _tracing_only.get() or in_symbolic_scope()


def stored(variable: Variable) -> tf.Variable:
    """The TensorFlow variable that holds a Keras variable's value. It is never cast."""
    if not isinstance(variable, keras.Variable):
        return variable
    return variable.value if variable._value is None else variable._value


class _Valueless(BaseResourceVariable):
    """Eager ops would read the handle of a `ResourceVariable` without asking it."""

    def _distributed_container(self) -> tf.Variable:
        """Without this, an optimizer asks for the handle only to tell variables apart."""
        return self


class Pending(_Valueless):
    """A variable that takes no memory until it is first used, and is then an ordinary one."""

    @classmethod
    def create(cls, initial_value: Callable[[], tf.Tensor], **options: object) -> "Pending":
        """Takes the arguments of `tf.Variable`."""
        with tf.init_scope():
            variable = UninitializedVariable(**options)
        variable.__class__, variable._compute = cls, initial_value
        return variable

    @property
    def handle(self) -> tf.Tensor:
        if not is_never_run():
            self.fill()
        return self._handle

    def fill(self) -> None:
        self.__class__ = ResourceVariable
        with tf.init_scope():
            self.assign(self.__dict__.pop("_compute")())


class Absent(_Valueless):
    """A variable whose value is on another worker. Writing does nothing, and reading fails.

    Attributes:
        is_sharded: Whether it is traced as a `ShardedVariable` is, which has no sparse read.
    """

    is_sharded = False

    @classmethod
    def empty(cls, variable: tf.Variable, where: str) -> None:
        """Turns a variable into one of these, and frees its memory."""
        with tf.init_scope():
            nothing = tf.zeros([0], variable.dtype)
            tf.raw_ops.AssignVariableOp(resource=variable._handle, value=nothing)
        variable.__class__, variable._where = cls, where
        variable.is_sharded |= "store" in vars(variable)
        for name in ("_compute", "store"):  # of a pending variable, and of a sharded one
            vars(variable).pop(name, None)

    @property
    def handle(self) -> tf.Tensor:
        if is_never_run():
            return self._handle
        raise UsageError(
            f"Variable {self.name!r} of shape {self.shape} is on {self._where}, not on this "
            "worker. Call the model's `predict`, `get_weights` or `save`, on every worker."
        )

    def assign(self, *args: object, **kwargs: object) -> tf.Variable:
        return super().assign(*args, **kwargs) if _tracing_only.get() else self

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        if self.is_sharded:
            return tf.gather(self.value(), indices, name=name)
        return super().sparse_read(indices, name)

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} shape={self.shape} on {self._where}>"


class Unallocated(_Valueless):
    """A variable that never has a value. Writing does nothing, and an eager read gives zeros."""

    @classmethod
    def initialize(cls, variable: keras.Variable) -> None:
        defer(variable, keras.initializers.Zeros())
        variable._value.__class__ = cls

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if tf.executing_eagerly():
            return tf.zeros(self.shape, self.dtype)
        return super()._read_variable_op(no_copy)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.value(), indices, name=name)

    def assign(self, *args: object, **kwargs: object) -> tf.Variable:
        return self


@contextlib.contextmanager
def reading_from(variable: tf.Variable, fetch: Callable[[], tf.Tensor | None]) -> Iterator[None]:
    """In here an eager read of `variable` gives what `fetch` returns, unless that is None."""
    kind = variable.__class__
    with override(variable, "_fetch", fetch):
        variable.__class__ = _fetching(BaseResourceVariable if kind is ResourceVariable else kind)
        try:
            yield
        finally:
            variable.__class__ = kind


@functools.cache
def _fetching(base: type[tf.Variable]) -> type[tf.Variable]:
    def read(self: tf.Variable, no_copy: bool = False) -> tf.Tensor:
        value = self._fetch() if tf.executing_eagerly() else None
        return base._read_variable_op(self, no_copy) if value is None else value

    return type(base.__name__, (base,), {"_read_variable_op": read})


def defer(variable: keras.Variable, initializer: keras.Initializer) -> None:
    """Initializes a Keras variable with a `Pending` one."""
    shape, dtype = variable._shape, variable._dtype
    variable._value = Pending.create(
        lambda: initializer(shape, dtype=dtype),
        shape=shape,
        dtype=dtype,
        name=variable.name,
        trainable=variable.trainable,
        distribute_strategy=tf.distribute.get_strategy(),
    )


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """Shares a CPU tensor's memory. A variable that it was read from moves on its next change."""
    return np.asarray(tensor._numpy())


@contextlib.contextmanager
def with_handles(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """In here variables that a `StatelessScope` has left without a value can be traced."""
    empty = [variable for variable in variables if variable._value is None]
    for variable in empty:
        defer(variable, keras.initializers.Zeros())
    try:
        yield
    finally:
        for variable in empty:
            variable._value = None


def is_absent(variable: Variable) -> bool:
    return isinstance(variable._value if isinstance(variable, keras.Variable) else variable, Absent)
