"""The base class that makes a wrapper a whole Keras optimizer."""

import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.errors import UsageError
from tfdist.optimizers import storage
from tfdist.optimizers.update import STAGES, Stages, Update
from tfdist.runtime import cluster
from tfdist.sharding import entries, mesh
from tfdist.sharding.arrays import Value
from tfdist.sharding.layout import layout_of, mark_per_replica
from tfdist.sharding.mesh import Mesh
from tfdist.types import Gradient, Scalar, Variable

#: Options of every Keras optimizer. The innermost one holds and applies them.
_OPTIONS = (
    "clipnorm",
    "clipvalue",
    "ema_momentum",
    "ema_overwrite_frequency",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "use_ema",
    "weight_decay",
)


class Wrapper(keras.optimizers.LossScaleOptimizer, Stages):
    """An optimizer around another. A subclass overrides the `Stages` that it owns.

    The Keras base class is there for `compile`, which puts a loss scale of its own around the
    optimizer of a `mixed_float16` model unless the outermost one is of that class. None of its
    behaviour is kept.

    Attributes:
        inner: The wrapped optimizer. Public attributes that a wrapper lacks are read from it.
        mesh: That of the strategy that it has joined. Before that, this worker alone.
    """

    #: The constructor's arguments, each kept in an attribute of the same name.
    SETTINGS: tuple[str, ...] = ()

    mesh: Mesh

    def __init__(
        self, inner: keras.Optimizer | str, name: str | None = None, **options: object
    ) -> None:
        kind = type(self).__name__
        if options:
            raise UsageError(
                f"{kind} has no argument {', '.join(map(repr, options))}. Learning rate, clipping, "
                "weight decay and EMA are set on the optimizer that it wraps."
            )
        inner = keras.optimizers.get(inner) if isinstance(inner, str) else inner
        self._check_nesting(inner)
        keras.Optimizer.__init__(self, learning_rate=0.0, name=name)
        for option in _OPTIONS:
            delattr(self, option)
        self.inner = inner
        self.keep_untracked(mesh=Mesh.alone())
        self._state: list[keras.Variable] = []
        self._restore_when_built: storage.Saved | None = None

    def _check_nesting(self, inner: keras.Optimizer) -> None:
        kind = type(self).__name__
        if not isinstance(inner, keras.Optimizer):
            raise UsageError(f"{kind} wraps a Keras optimizer, not {inner!r}.")
        if isinstance(inner, keras.optimizers.LossScaleOptimizer) and not isinstance(
            inner, Wrapper
        ):
            raise UsageError(
                f"{kind} cannot wrap Keras's LossScaleOptimizer. Use tfdist.optimizers.LossScale."
            )
        for other in wrappers(inner):
            if shared := [stage for stage in STAGES if self.claims(stage) and other.claims(stage)]:
                raise UsageError(
                    f"{kind} cannot wrap an optimizer that has {type(other).__name__} already: "
                    f"both would own the {shared[0].removeprefix('stage_')} stage of an update. "
                    "Keep one of them."
                )
            self.check_beside(other)
            other.check_beside(self)

    def check_beside(self, other: "Wrapper") -> None:
        """Refuses another wrapper of the same optimizer, if the two cannot work together."""

    @property
    def chain(self) -> list["Wrapper"]:
        """This wrapper and those inside it."""
        return wrappers(self)

    @property
    def inner_optimizer(self) -> keras.Optimizer:
        """The plain Keras optimizer at the centre. Keras's callbacks look for it by this name."""
        return wrappers(self)[-1].inner

    @property
    def learning_rate(self) -> keras.Variable | tf.Tensor:
        return self.inner.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        self.inner.learning_rate = value

    @property
    def iterations(self) -> keras.Variable:
        """The number of updates applied. The learning-rate schedule reads this one."""
        return self.inner.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self._state, *self.inner.variables]

    @property
    def local_variables(self) -> list[keras.Variable]:
        """The wrapper's own variables that differ between replicas."""
        return [variable for variable in self._state if layout_of(variable).is_per_replica]

    def keep_untracked(self, **attributes: object) -> None:
        """Sets attributes out of sight of Keras, which would take their variables for ours."""
        self.__dict__.update(attributes)

    def join(self) -> None:
        """Takes the mesh of the strategy in whose scope the caller is, if that is tfdist's."""
        here, before = mesh.current(), self.mesh
        if here and here is not before:
            self.keep_untracked(mesh=here)
            try:
                with tf.init_scope():
                    self.connect()
            except UsageError:
                self.keep_untracked(mesh=before)
                raise

    def connect(self) -> None:
        """Prepares for work on a new `mesh`."""

    def add_state(
        self, name: str, value: float | np.ndarray, dtype: str, shape: Sequence[int] = ()
    ) -> keras.Variable:
        """A saved variable that starts at `value` everywhere."""
        variable = self.add_variable(
            tuple(shape), keras.initializers.Constant(value), dtype, "only_first_replica", name=name
        )
        self._state.append(variable)
        return variable

    def add_counter(self, name: str) -> keras.Variable:
        """A saved int64 that conditions read."""
        with for_conditions():
            return self.add_state(name, 0, "int64")

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
            raise UsageError(f"{type(self).__name__} does not support float8 layers.")
        for optimizer in (self, self.inner):
            if tf.distribute.has_strategy():
                internals.move_optimizer(optimizer, tf.distribute.get_strategy())
        for wrapper in wrappers(self):
            wrapper.join()
            wrapper.prepare(variables)
        if not self.inner.built:
            with keras.name_scope(self.inner.name, caller=self.inner):
                self.inner.build(variables)
        self.build_state(variables)
        internals.register_variables(self, variables)
        self._mark_own_updates()
        if self._restore_when_built is not None:
            with tf.init_scope():
                storage.restore(self, self._restore_when_built)
            self._restore_when_built = None

    def _mark_own_updates(self) -> None:
        """Where each replica makes updates of its own, all state but the method's differs."""
        chain = wrappers(self)
        if any(wrapper.keeps_workers_apart for wrapper in chain):
            others = [v for each in chain if not each.keeps_workers_apart for v in each._state]
            for variable in (*others, *self.inner_optimizer.variables):
                mark_per_replica(variable)

    def prepare(self, variables: list[keras.Variable]) -> None:
        """Comes before the plain optimizer is built, and may build it on other variables."""

    def build_state(self, variables: list[keras.Variable]) -> None:
        """Creates whatever the wrapper keeps for each of the model's variables."""

    def scale_loss(self, loss: Scalar) -> tf.Tensor:
        return self.inner.scale_loss(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Gradient | None],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        if len(grads) == 0:
            return
        if not tf.distribute.has_strategy():
            self._warn_of_missing_scope()
        variables = variables_to_update(self, trainable_variables)
        self.sequence().run(grads, variables)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]]
    ) -> keras.Variable:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def sequence(self) -> Update:
        return Update(wrappers(self), self.inner_optimizer)

    def _warn_of_missing_scope(self) -> None:
        if cluster.detect().size > 1:
            warnings.warn(
                "This worker is training alone: its optimizer runs outside any strategy. Build "
                "and compile the model inside `with strategy.scope():`.",
                stacklevel=1,
            )
        # In a scope, `compile` adds the loss scale that is missing here.
        float16 = keras.config.dtype_policy().name == "mixed_float16"
        if float16 and not any(wrapper.owns("stage_unscale") for wrapper in wrappers(self)):
            warnings.warn(
                f"Keras adds no loss scale around {type(self).__name__}, so small float16 "
                "gradients will vanish. Wrap the optimizer in tfdist.optimizers.LossScale.",
                stacklevel=1,
            )

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        self.inner.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.inner.finalize_variable_values(var_list)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        if len(weights) != len(self.variables):
            raise UsageError(
                f"{type(self).__name__} has {len(self.variables)} variables, and was given "
                f"{len(weights)}. Call `build` on the model's trainable variables first."
            )
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)

    def export_state(self) -> storage.Section:
        """This wrapper's variables and values, by their keys in a saved file."""
        return storage.numbered(self._state)

    def saved_variables(self) -> storage.Section:
        """All that `export_state` may give, whatever the present state."""
        return self.export_state()

    def import_state(self, state: storage.Saved) -> None:
        storage.assign(self._state, state, type(self).__name__)

    @property
    def summed_over(self) -> ProcessGroup | None:
        """The replicas whose values of the variables in `export_state` are added up, if any."""
        return None

    def before_saving(self) -> bool:
        """Prepares the state, and says whether it must be saved for each replica."""
        return False

    def export_own(self) -> storage.Section:
        """What is saved for each replica, if the state is saved that way."""
        return self.export_state()

    def import_own(self, state: storage.Saved) -> None:
        self.import_state(state)

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        for key, value in entries.gather_each(storage.export(self), "saving"):
            store[key] = value

    def load_own_variables(self, store: Mapping[str, Value]) -> None:
        if self.built:
            storage.restore(self, storage.lazily(store))
        else:  # as after `compile` and `load_weights`; Keras's own optimizers drop their state
            self._restore_when_built = {k: np.asarray(store[k]) for k in store.keys()}  # noqa: SIM118

    def get_config(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self.SETTINGS}
        return {"name": self.name, "inner": keras.optimizers.serialize(self.inner), **settings}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> Self:
        inner = keras.saving.deserialize_keras_object(
            copy.deepcopy(config["inner"]), custom_objects
        )
        return cls(**{**config, "inner": inner})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "inner" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OPTIONS and "inner" in vars(self):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Keras saves every optimizer that it finds among the attributes. Ours saves its inner one.
        return [
            name for name in super().__dir__() if name not in ("chain", "inner", "inner_optimizer")
        ]


W = TypeVar("W", bound=Wrapper)


def wrappers(optimizer: keras.Optimizer | None) -> list[Wrapper]:
    """The wrappers that make up `optimizer`, outermost first."""
    return [optimizer, *wrappers(optimizer.inner)] if isinstance(optimizer, Wrapper) else []


def sequence_of(optimizer: keras.Optimizer) -> Update:
    return optimizer.sequence() if isinstance(optimizer, Wrapper) else Update([], optimizer)


def members(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers of a `MultiOptimizer`, or else the optimizer itself."""
    return list(getattr(optimizer, "optimizers", None) or [optimizer])


def find(optimizer: keras.Optimizer | None, kind: type[W]) -> W | None:
    return next((wrapper for wrapper in wrappers(optimizer) if isinstance(wrapper, kind)), None)


def guard_of(optimizer: keras.Optimizer) -> Wrapper | None:
    """The wrapper that may skip an update, if there is one."""
    return next((wrapper for wrapper in wrappers(optimizer) if wrapper.owns("stage_guard")), None)


def local_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those of an optimizer's variables that may differ between replicas."""
    if any(wrapper.keeps_workers_apart for wrapper in wrappers(optimizer)):
        return optimizer.variables
    return [variable for variable in optimizer.variables if not layout_of(variable).is_replicated]


def variables_to_update(
    optimizer: keras.Optimizer, given: Sequence[Variable] | None
) -> list[Variable]:
    """The variables of a call to `apply`. Builds the optimizer at its first call, as Keras does."""
    if given is None and not optimizer.built:
        raise UsageError("Pass the variables to `apply`, or call `optimizer.build` first.")
    if given is None:
        return internals.known_variables(optimizer)
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(given))
        optimizer.built = True
    return list(given)


@contextlib.contextmanager
def for_conditions() -> Iterator[None]:
    """Variables that are made in here are on the host, if there are several workers.

    Keras, or a loop of the user's, may compile one worker's whole step. XLA then needs all
    variables on its device.
    """
    is_shared = (here := mesh.current()) and here.world.size > 1
    with tf.init_scope(), graph.on_cpu() if is_shared else contextlib.nullcontext():
        yield


def increment(counter: keras.Variable) -> tf.Tensor:
    """Adds 1 where the counter is, and gives its new value. Keras would add on the GPU."""
    counter.value.assign_add(1)
    return tf.convert_to_tensor(counter)
