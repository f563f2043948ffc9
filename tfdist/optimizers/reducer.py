"""The base class of the wrappers that own the exchange."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup
from tfdist.comm.meeting import require_everyone
from tfdist.comm.scaling import sum_dtype
from tfdist.compression import Compressor
from tfdist.errors import UsageError
from tfdist.optimizers import storage
from tfdist.optimizers.gradients import Gradients
from tfdist.optimizers.update import Proceed
from tfdist.optimizers.wrapper import Wrapper
from tfdist.sharding import layout, mesh, slots
from tfdist.sharding.variables import equalize_strays


class GradientReducer(Wrapper):
    """A wrapper that decides what the replicas send each other. A subclass writes `exchange`.

    Its state is either shared, and so saved once, or each replica's own. The latter is saved for
    all replicas, and starts anew if their number changes. In a pipeline, each stage exchanges its
    own variables with the same stage of the other replicas.
    """

    #: Whether it can work under `HierarchicalStrategy`.
    FITS_HIERARCHY = False

    def __init__(self, inner: keras.Optimizer | str, name: str | None, **options: object) -> None:
        super().__init__(inner, name, **options)
        self._own: list[keras.Variable] = []
        self.keep_untracked(_first_values=[])

    @property
    def group(self) -> ProcessGroup:
        """The replicas. Until a strategy is joined, this worker alone."""
        return self.mesh.data

    def exchange(self, gradients: Gradients, proceed: Proceed) -> None:
        """Takes this worker's gradients for one update, and proceeds with those to apply."""
        raise NotImplementedError

    def stage_exchange(self, gradients: Gradients, proceed: Proceed) -> None:
        if (self.keeps_workers_apart or tf.distribute.has_strategy()) and not mesh.current():
            raise UsageError(
                f"{type(self).__name__} needs one of tfdist's strategies, which may have a single "
                "worker. Build and compile the model inside `with strategy.scope():`."
            )
        self.join()
        self.exchange(gradients, proceed)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.join()

    def join(self) -> None:
        here, kind = mesh.current(), type(self).__name__
        if here and here.hierarchy and not self.FITS_HIERARCHY:
            raise UsageError(
                f"{kind} and HierarchicalStrategy would both own the exchange. Remove {kind}: the "
                "strategy takes compressors as `inside` and `between`, and local steps as a `mode`."
            )
        super().join()
        if here and self.built:
            equalize_strays(here, internals.known_variables(self))

    def add_own(
        self, name: str, value: float | np.ndarray, dtype: str, shape: Sequence[int] = ()
    ) -> keras.Variable:
        """A variable that starts at `value`, and then differs between replicas."""
        variable = self.add_state(name, value, dtype, shape)
        layout.mark_per_replica(variable)
        self._own.append(variable)
        self._first_values.append(value)
        return variable

    def add_slots(
        self, name: str, weights: Sequence[keras.Variable], own: bool
    ) -> list[keras.Variable]:
        """Zeros in the shape of each weight and on its stages, in at least float32."""
        add, made = self.add_own if own else self.add_state, []
        for index, weight in enumerate(weights):
            made.append(add(f"{name}_{index}", 0, sum_dtype(weight.dtype).name, weight.shape))
            slots.tie(made[-1], weight)
        return made

    def require_no_momentum(self, whose: str) -> None:
        inner = self.inner_optimizer
        if any(getattr(inner, name, 0) for name in ("momentum", "beta_1")):
            raise UsageError(
                f"The momentum of {whose} takes the place of the optimizer's, but "
                f"{type(inner).__name__} has its own. Use plain SGD, or set `momentum=0`."
            )

    @property
    def arrangement(self) -> list[int]:
        """What must be the same for a replica's own state to be loaded."""
        return [self.group.size]

    def require_everyone(self, purpose: str) -> None:
        """Outside a graph, waits for the other workers, so that a lone caller gets an error."""
        if tf.executing_eagerly():
            reason = f"Under {type(self).__name__} each worker has state of its own"
            require_everyone(self.mesh.world, purpose, reason)

    def before_saving(self) -> bool:
        if not (self.built and self._own):
            return False
        self.require_everyone("saving")
        return True

    def _shared(self) -> list[keras.Variable]:
        own = set(map(id, self._own))
        return [variable for variable in self._state if id(variable) not in own]

    def export_state(self) -> storage.Section:
        return {"workers": np.asarray(self.group.size), **storage.numbered(self._shared())}

    def import_state(self, state: storage.Saved) -> None:
        self.join()
        del state["workers"]  # it keeps the section from being empty
        storage.assign(self._shared(), state, type(self).__name__)
        for variable, value in zip(self._own, self._first_values, strict=True):
            variable.assign(np.broadcast_to(value, variable.shape))

    def export_own(self) -> storage.Section:
        return storage.numbered(self._own)

    def import_own(self, state: storage.Saved) -> None:
        storage.assign(self._own, state, type(self).__name__)

    def get_config(self) -> dict[str, Any]:
        return {
            name: keras.saving.serialize_keras_object(v) if isinstance(v, Compressor) else v
            for name, v in super().get_config().items()
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> Self:
        compressors = {
            name: keras.saving.deserialize_keras_object(copy.deepcopy(value), custom_objects)
            for name, value in config.items()
            if name != "inner" and isinstance(value, dict)
        }
        return super().from_config(config | compressors, custom_objects)
