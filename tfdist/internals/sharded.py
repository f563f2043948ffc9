"""Variables that keep their whole shape, while a `Store` keeps their value in shards."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import keras
import tensorflow as tf
from keras.src.backend.common.variables import get_autocast_scope
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import (
    BaseResourceVariable,
    ResourceVariable,
    variable_accessed,
)

from tfdist.internals.variables import is_never_run, unseen_variable
from tfdist.types import Gradient

_shows_shards: contextvars.ContextVar[bool | None] = contextvars.ContextVar("shards", default=None)


class Store(Protocol):
    """Where the value of a `ShardedVariable` is.

    Attributes:
        shard: This worker's elements, flat.
        is_resident: Whether the variable's own handle has the whole value for now.
    """

    shard: tf.Variable
    is_resident: bool

    def read(self, dtype: tf.DType) -> tf.Tensor:
        """The whole value. This is collective."""

    def write(self, method: str, value: tf.Tensor) -> None:
        """Calls `assign`, `assign_add` or `assign_sub` of the shard with its part of `value`."""

    def note(self, value: tf.Tensor) -> None:
        """Records a whole value that the variable got while it was resident."""

    def resident(self) -> contextlib.AbstractContextManager[None]:
        """A context in which `is_resident` holds. This is collective."""


@contextlib.contextmanager
def showing_shards(enabled: bool = True) -> Iterator[None]:
    """In here each sharded variable is just its flat shard, in shape too, and sends nothing."""
    token = _shows_shards.set(enabled)
    try:
        yield
    finally:
        _shows_shards.reset(token)


def is_in_update() -> bool:
    """Whether the caller is inside any `showing_shards`, enabled or not."""
    return _shows_shards.get() is not None


class ShardedVariable(BaseResourceVariable):
    """Reading it gathers its value, and assigning to it keeps a slice.

    Its own handle is empty, and only tells gradient tapes which variable was read. It is no
    `ResourceVariable`, since eager ops read the handle of one of those without asking it.
    """

    store: Store

    @classmethod
    def convert(cls, variable: keras.Variable, store: Store) -> None:
        """Turns an ordinary variable into one of these, and frees its whole value."""
        stored = variable._value
        stored.__class__, stored.store = cls, store
        if not hasattr(variable, "has_had_shards"):
            variable.__class__ = _with_shards(variable.__class__)
        stored.set_whole(None)

    def restore(self) -> None:
        """Makes it an ordinary variable again, with what `set_whole` has given it."""
        self.__class__ = ResourceVariable
        del self.store

    def set_whole(self, value: tf.Tensor | None) -> None:
        """Gives the handle a value, or empties it."""
        value = nothing(self.dtype) if value is None else value
        tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)

    def get_whole(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self.dtype)

    def linked(
        self, value: tf.Tensor, backward: Callable[[Gradient], Gradient | None]
    ) -> tf.Tensor:
        """`value` as a read of this variable. Tapes pass its gradient through `backward`."""
        variable_accessed(self)
        with record.stop_recording():
            if tf.executing_eagerly():
                value = tf.identity(value)
            else:  # for `tf.gradients`, which differentiates a function that is called under a tape
                value, _ = tf.identity_n([value, self.get_whole()], "gathered")
                value.op._gradient_function = lambda _, dy, __: [None, tf.cast(dy, self.dtype)]
        record.record_operation(
            "Gathered",
            [value],
            [self._handle],
            backward_function=lambda dy: [backward(dy)],
            forward_function=lambda tangent: [tf.cast(tangent, value.dtype)],
        )
        return value

    @property
    def shard(self) -> tf.Variable:
        return self.store.shard

    @property
    def handle(self) -> tf.Tensor:
        return self.shard.handle if _shows_shards.get() else self._handle

    @property
    def shape(self) -> tf.TensorShape:
        return self.shard.shape if _shows_shards.get() else self._shape

    @property
    def acts_whole(self) -> bool:
        """Whether TensorFlow's own ops on the handle are right."""
        return self.store.is_resident or is_never_run()

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if _shows_shards.get():
            return self.shard._read_variable_op(no_copy)
        if self.acts_whole:
            return super()._read_variable_op(no_copy)
        return self.store.read(self.dtype)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.value(), indices, name=name)

    def _serialize_to_tensors(self) -> dict[str, object]:
        if self.acts_whole:
            return super()._serialize_to_tensors()
        return {"VARIABLE_VALUE": self.read_value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> tf.Operation | None:
        return self.assign(restored_tensors["VARIABLE_VALUE"], read_value=False)

    def __deepcopy__(self, memo: dict[object, object]) -> tf.Variable:
        with self.store.resident():
            return super().__deepcopy__(memo)

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} shape={self._shape} dtype={self.dtype.name}, sharded>"


def _change(name: str) -> Callable[..., object]:
    stock = getattr(BaseResourceVariable, name)

    @functools.wraps(stock)
    def method(self: ShardedVariable, *args: object, **kwargs: object) -> object:
        if _shows_shards.get():
            return getattr(self.shard, name)(*args, **kwargs)
        if self.acts_whole:
            return stock(self, *args, **kwargs)
        if name.startswith("assign"):
            given = args[0] if args else kwargs.get("value", kwargs.get("delta"))
            self.store.write(name, tf.convert_to_tensor(given, self.dtype))
        else:
            with self.store.resident():
                stock(self, *args, **kwargs)
                self.store.note(self.get_whole())
        return self if kwargs.get("read_value", True) else None

    return method


for _name in dir(BaseResourceVariable):
    if _name.startswith(("assign", "scatter_", "batch_scatter_", "_strided_slice_assign")):
        setattr(ShardedVariable, _name, _change(_name))


@functools.cache
def _with_shards(base: type[keras.Variable]) -> type[keras.Variable]:
    """The class of a Keras variable whose value is, or was, a `ShardedVariable`."""

    def shape(self: keras.Variable) -> tf.TensorShape:
        return self._value.shape

    def autocast(self: keras.Variable, value: object) -> object:
        """Gathers in the compute dtype, which halves the bytes under mixed precision."""
        is_plain = not isinstance(value, ShardedVariable) or value.acts_whole or is_in_update()
        if is_plain or (dtype := compute_dtype(self)) == value.dtype:  # type: ignore[attr-defined]
            return base._maybe_autocast(self, value)
        return value.store.read(dtype)  # type: ignore[attr-defined]

    def text(self: keras.Variable) -> str:
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}, sharded>"

    members = {"shape": property(shape), "_maybe_autocast": autocast, "__repr__": text}
    facts = {"has_had_shards": True, "__module__": base.__module__}
    return type(base.__name__, (base,), {**members, **facts})


def compute_dtype(variable: keras.Variable) -> tf.DType:
    """The dtype in which the layer that is being called would read `variable`."""
    scope, own = get_autocast_scope(), variable._value.dtype
    casts = scope and scope.dtype and variable._autocast and own.is_floating
    return tf.as_dtype(scope.dtype) if casts else own


def sharded_variable(variable: keras.Variable | tf.Variable) -> ShardedVariable | None:
    stored = variable._value if isinstance(variable, keras.Variable) else variable
    return stored if isinstance(stored, ShardedVariable) else None


def nothing(dtype: tf.DType) -> tf.Tensor:
    """An empty tensor whose shape Grappler cannot know. It would take that for its variable's."""
    if tf.executing_eagerly():
        return tf.zeros([0], dtype)
    return tf.fill(_empty_shape().read_value(), tf.zeros([], dtype))


@functools.cache
def _empty_shape() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU:0"):
        return unseen_variable([0], tf.int64, [None])


def is_taping() -> bool:
    """Whether a gradient tape records the ops that are made now."""
    return record.could_possibly_record()


without_taping = record.stop_recording
