"""Gradient accumulation: one update, and one exchange, for several batches."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.comm.meeting import require_everyone
from tfdist.comm.scaling import sum_dtype
from tfdist.errors import UsageError, require_count
from tfdist.internals import sharded
from tfdist.optimizers import storage
from tfdist.optimizers.gradients import Gradients, touched_rows
from tfdist.optimizers.sums import GradientSums
from tfdist.optimizers.update import ToExchange
from tfdist.optimizers.wrapper import Wrapper, increment
from tfdist.sharding import slots
from tfdist.sharding.layout import mark_per_replica
from tfdist.types import Variable

#: No long exchange is under way in mid-window, so workers that wait this long wait for the caller.
_IDLE_SECONDS = 20.0


@keras.saving.register_keras_serializable("tfdist")
class Accumulate(Wrapper):
    """Updates once for each window of `steps` batches, as if they had been one batch.

    Sums are kept in float32. `iterations`, schedules, weight decay and EMA count updates. Under
    a tfdist strategy each batch counts by its rows or valid tokens, and a window that the end of
    the data cuts short is applied at its true weight.

        model.compile(Accumulate(keras.optimizers.Adam(), steps=4), loss)

    Args:
        inner: A Keras optimizer, or another wrapper.
        steps: The number of batches in a window.

    Attributes:
        micro_step: How many batches the open window holds, a variable.
    """

    SETTINGS = ("steps",)

    def __init__(
        self,
        inner: keras.Optimizer | str,
        steps: int,
        *,
        name: str | None = None,
        **options: object,
    ) -> None:
        super().__init__(inner, name, **options)
        self.steps = require_count("steps", steps)
        if self.gradient_accumulation_steps:
            raise UsageError(
                "The wrapped optimizer has `gradient_accumulation_steps` of its own. Remove it, "
                "and give Accumulate the whole number of steps."
            )
        self.micro_step = self.add_counter("micro_step")
        self._weight = self.add_state("weight", 0, "float32")
        mark_per_replica(self._weight)
        self._totals: list[keras.Variable] = []
        self._sums = GradientSums()
        self._is_sparse: dict[int, bool] = {}  # for each variable that has had a gradient
        self._has_run = False
        self._make_deltas([0])

    def build_state(self, variables: list[keras.Variable]) -> None:
        for index, weight in enumerate(variables if self.steps > 1 else ()):
            total = self.add_state(f"sum_{index}", 0, sum_dtype(weight.dtype).name, weight.shape)
            mark_per_replica(total)
            slots.tie(total, weight)
            self._totals.append(total)
            self._sums.totals[index] = total.value

    def stage_accumulate(self, gradients: Gradients, proceed: ToExchange) -> None:
        if self.steps == 1:
            return proceed(gradients)
        self.join()
        self._has_run = True
        dense: dict[int, tf.Tensor] = {}
        for variable, term in zip(gradients.variables, gradients.terms(), strict=True):
            index = internals.variable_index(self, variable)
            sparse = isinstance(term, tf.IndexedSlices)
            self._is_sparse[index] = sparse and self._is_sparse.get(index, True)
            if sparse:
                self._sums.add(index, term)
            else:
                dense[index] = dense[index] + term if index in dense else term
        dense = {index: term + self._sums.read(index) for index, term in dense.items()}
        # The last batch's sums leave during its backward pass, so they must not wait to be stored.
        is_due, known = increment(self.micro_step) >= self.steps, internals.known_variables(self)
        sent = sorted(index for index in dense if _is_trainable(known[index]))
        variables, values = [known[i] for i in sent], [dense[i] for i in sent]
        arriving = proceed.start(Gradients(variables, values, 1.0, 0.0, gradients.deltas), is_due)
        for index, total in dense.items():
            self._sums.totals[index].assign(total, read_value=False)
        self._weight.assign_add(gradients.weight)
        if gradients.deltas.shape != [0]:
            self._deltas_of(gradients.deltas.shape).assign_add(gradients.deltas)
        graph.when(is_due, lambda: proceed(dataclasses.replace(self._take(), arriving=arriving)))

    def flush(self, outermost: Wrapper) -> None:
        """Applies a window that is not full. Call it in the replica context."""

        def apply() -> None:
            with sharded.showing_shards():
                outermost.sequence().resume("stage_exchange", self._take())

        if self._has_run:
            graph.when(self.micro_step > 0, apply)

    def _take(self) -> Gradients:
        """Returns the window's sums, and opens an empty one."""
        known, used = internals.known_variables(self), sorted(self._is_sparse)
        indices = [index for index in used if _is_trainable(known[index])]
        values = [self._sums.read(index) for index in indices]
        if self.mesh.data.size > 1:
            pairs = zip(indices, values, strict=True)
            values = [touched_rows(v) if self._is_sparse[index] else v for index, v in pairs]
        weight, deltas = tf.convert_to_tensor(self._weight), tf.convert_to_tensor(self._deltas)
        self._sums.clear(used)
        for variable in (self.micro_step, self._weight):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        if deltas.shape != [0]:
            self._deltas.assign(tf.zeros_like(deltas))
        if tf.executing_eagerly():  # the next window may have gradients for other variables
            self._is_sparse.clear()
        return Gradients([known[index] for index in indices], values, 1.0, weight, deltas)

    def _deltas_of(self, shape: Sequence[int]) -> tf.Variable:
        """The sum of the buffer deltas. Its length depends on the model, unknown to `build`."""
        if self._deltas.shape != shape:
            self._make_deltas(shape)
        return self._deltas

    def _make_deltas(self, shape: Sequence[int]) -> None:
        # Out of sight of `tf.train.Checkpoint`, which could not restore it to another length.
        object.__setattr__(self, "_deltas", graph.scratch(lambda: tf.zeros(shape)))

    def before_saving(self) -> bool:
        if filled := int(self.micro_step.numpy()):
            reason = (
                f"The accumulation window holds {filled} of {self.steps} batches, spread over the "
                "workers"
            )
            require_everyone(self.mesh.data, "saving", reason, _IDLE_SECONDS)
        return False

    @property
    def summed_over(self) -> ProcessGroup | None:
        return self.mesh.data if self.micro_step.numpy() else None

    def saved_variables(self) -> storage.Section:
        window = np.asarray(self.micro_step.numpy()), self._weight, *self._totals
        # "cargo" is the key of the buffer deltas in saved files.
        return {"cargo": self._deltas, **storage.numbered(window)}

    def export_state(self) -> storage.Section:
        state = self.saved_variables()
        return state if state["0"] else {"cargo": state["cargo"], "0": state["0"]}

    def import_state(self, state: storage.Saved) -> None:
        self.join()
        if self.mesh.data.rank > 0:  # the first replica takes the sum of all
            state = {"0": state["0"], "cargo": np.zeros_like(state["cargo"])}
        self.import_own(state)

    def import_own(self, state: storage.Saved) -> None:
        deltas = state.pop("cargo")
        for variable in (self._weight, *self._totals):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        storage.assign([self.micro_step, self._weight, *self._totals], state, "Accumulate")
        deltas = deltas if deltas.size else np.zeros(self._deltas.shape, "float32")
        self._deltas_of(deltas.shape).assign(deltas)


def _is_trainable(variable: Variable) -> bool:
    return getattr(variable, "trainable", True)
