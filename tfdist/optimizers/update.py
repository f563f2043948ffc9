"""The one sequence that every update follows, whatever the wrappers and their nesting.

    unscale -> accumulate -> exchange -> guard -> update

Under `fsdp` and `tensor` it runs on shards, from their sum over `fsdp` on; see `fully_sharded`.

Each stage has one owner: the wrapper that overrides it, or else `Stages` itself. Only the last may
have several, each of which surrounds the next. Clipping and weight decay belong to the innermost
Keras optimizer, which sees the whole, finite gradient.
It gets that in each variable's dtype, or in float32 if it sets `takes_wide_gradients`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import keras
import tensorflow as tf

from tfdist import internals, micro_batch
from tfdist.comm import ProcessGroup, overlap
from tfdist.comm.scaling import times
from tfdist.errors import UsageError
from tfdist.internals import sharded, tracing
from tfdist.optimizers import compiled, fully_sharded
from tfdist.optimizers.gradients import Arriving, Gradients, aligned, dense
from tfdist.optimizers.tiers import sum_over_replicas
from tfdist.overrides import override
from tfdist.sharding import mesh
from tfdist.types import Condition, Gradient, Variable

Proceed = Callable[[Gradients], None]


class ToExchange(Protocol):
    """How the stage before the exchange proceeds."""

    def __call__(self, gradients: Gradients) -> None: ...

    def start(self, gradients: Gradients, is_due: Condition) -> Arriving | None:
        """See `Stages.start_exchange`."""


STAGES = ("stage_unscale", "stage_accumulate", "stage_exchange", "stage_guard", "stage_update")


class Stages:
    """The stages as they are without any wrapper. Each hands on by calling `proceed`, or not."""

    #: Whether each worker makes updates of its own, so that all of the optimizer's state differs.
    keeps_workers_apart = False

    #: Whether it leaves the exchange to another wrapper that overrides it too.
    yields_exchange = False

    def stage_unscale(self, gradients: Gradients, proceed: Proceed) -> None:
        """Undoes whatever `scale_loss` did."""
        proceed(gradients)

    def stage_accumulate(self, gradients: Gradients, proceed: ToExchange) -> None:
        """Proceeds once for each update, with the sum of its micro-batches."""
        proceed(gradients)

    def stage_exchange(self, gradients: Gradients, proceed: Proceed) -> None:
        """Sums over the workers that share this update."""
        here = mesh.current()
        proceed(sum_over_replicas(here, gradients) if here else gradients)

    def start_exchange(self, gradients: Gradients, is_due: Condition) -> Arriving | None:
        """Sends dense gradients during the backward pass, if `is_due` and if that gains anything.

        `stage_exchange` then gets the result as `Gradients.arriving`, in a branch on `is_due`. Such
        a branch begins only when the pass has ended. An owner of the exchange that does not
        override this too is not started early.
        """
        here = mesh.current()
        if not here or here.hierarchy or not overlap.is_possible(here.data):
            return None
        return gradients.start_sum(here.data, here.bucket_bytes, is_due)

    def stage_guard(self, gradients: Gradients, proceed: Proceed) -> None:
        """Decides whether to update. All workers hold the same sum, and so decide the same.

        An owner counts what it skips in a variable `skipped_steps`. The step then undoes the
        metrics of those updates.
        """
        proceed(gradients)

    def stage_update(self, gradients: Gradients, proceed: Proceed) -> None:
        """Proceeds to change the weights. A periodic exchange belongs after that."""
        proceed(gradients)

    def owns(self, stage: str) -> bool:
        return getattr(type(self), stage) is not getattr(Stages, stage)

    def claims(self, stage: str) -> bool:
        """Whether no other wrapper may own `stage` too."""
        is_shared = stage == "stage_update" or (stage == "stage_exchange" and self.yields_exchange)
        return self.owns(stage) and not is_shared


class Update:
    """The sequence for one optimizer.

    Args:
        wrappers: The wrappers around `optimizer`, in any order.
        optimizer: A plain Keras optimizer.
        apply: Its stock `apply`, where the method has been hooked.
    """

    def __init__(
        self,
        wrappers: Sequence[Stages],
        optimizer: keras.Optimizer,
        apply: Callable[..., object] | None = None,
    ) -> None:
        self.wrappers = wrappers
        self._optimizer = optimizer
        self._apply = apply or optimizer.apply

    def run(self, values: Sequence[Gradient | None], variables: Sequence[Variable]) -> None:
        """Takes one replica's gradients for one batch. Call it in a replica context."""
        strategy, context = tf.distribute.get_strategy(), tf.distribute.get_replica_context()
        if context is None:
            raise UsageError("Apply gradients inside `strategy.run`, not directly in the scope.")
        if len(values) != len(variables):
            raise UsageError(f"There are {len(values)} gradients for {len(variables)} variables.")
        variables = [v for v, value in zip(variables, values, strict=True) if value is not None]
        values = [_as_gradient(value) for value in values if value is not None]
        if not values and not (self._unaligned_replicas() or _has_shards()):
            raise UsageError("No gradients provided for any variable.")

        if here := micro_batch.current():
            values, factor, weight, is_exchanged = here.weigh(values, variables)
            with here.updating(self.wrappers[0] if self.wrappers else self._optimizer):
                deltas = here.deltas.collect() if here.deltas else tf.zeros([0])
                return self.start(
                    Gradients(variables, values, factor, weight, deltas, None, is_exchanged)
                )
        if mesh.current() or not tf.distribute.has_strategy():
            return self.start(_weighted(variables, values))

        # Stock strategies cannot communicate inside a conditional. Sum first, then decide once.
        def decide(_: tf.distribute.Strategy, totals: Sequence[tf.Tensor]) -> None:
            totals = strategy.experimental_local_results(totals)[0]
            self.start(_weighted(variables, list(totals)))

        values = [dense(times(g, 1.0), v) for g, v in zip(values, variables, strict=True)]
        context.merge_call(decide, args=(context.all_reduce("sum", values),))

    def start(self, gradients: Gradients, are_slices: bool = False) -> None:
        """Runs the whole sequence. A stage of a pipeline may bring no variable to it."""
        if (here := mesh.current()) and here.has_shards:
            if tf.executing_eagerly():
                gradients = self._aligned(here.fsdp, gradients)
            gradients = fully_sharded.sum_over_group(here, gradients, are_slices)
        with sharded.showing_shards():
            self.resume(STAGES[0], gradients)

    def resume(self, stage: str, gradients: Gradients) -> None:
        """Runs the sequence from `stage` on."""
        later = STAGES[STAGES.index(stage) + 1 :]
        if not later:
            return self._update([each for each in self.wrappers if each.owns(stage)], gradients)
        if stage == "stage_exchange" and (replicas := self._unaligned_replicas()):
            gradients = self._aligned(replicas, gradients)
        getattr(self.owner(stage), stage)(gradients, _Rest(self, later[0]))

    def owner(self, stage: str) -> Stages:
        owners = [wrapper for wrapper in self.wrappers if wrapper.owns(stage)]
        return max(owners, key=lambda wrapper: wrapper.claims(stage), default=Stages())

    def _update(self, owners: Sequence[Stages], gradients: Gradients) -> None:
        if not owners:
            return self._change_weights(gradients)
        owners[0].stage_update(gradients, lambda total: self._update(owners[1:], total))

    def _unaligned_replicas(self) -> ProcessGroup | None:
        """The replicas, if they may bring gradients for different variables to an exchange."""
        here = mesh.current()
        is_apart = any(wrapper.keeps_workers_apart for wrapper in self.wrappers)
        is_shared = here and here.data.size > 1 and not is_apart
        return here.data if here and is_shared and tf.executing_eagerly() else None

    def _aligned(self, group: ProcessGroup, gradients: Gradients) -> Gradients:
        """Gradients for the same variables on all replicas, in the order of the optimizer's."""
        owner = self.wrappers[0] if self.wrappers else self._optimizer
        known, values = internals.known_variables(owner), {}
        for variable, value in zip(gradients.variables, gradients.values, strict=True):
            values[internals.variable_index(owner, variable)] = value
        agreed = aligned(group, [values.get(index) for index in range(len(known))], known)
        pairs = [pair for pair in zip(known, agreed, strict=True) if pair[1] is not None]
        if not pairs:
            raise UsageError("No gradients provided for any variable.")
        variables, found = map(list, zip(*pairs, strict=True))
        return dataclasses.replace(gradients, variables=variables, values=found)

    def _change_weights(self, gradients: Gradients) -> None:
        if members := getattr(self._optimizer, "optimizers", None):  # a MultiOptimizer's
            for member in members:
                own = gradients.only(internals.known_variables(member))
                if own.variables or (own.is_partial and member.built):
                    internals.move_optimizer(member, tf.distribute.get_strategy())
                    _change_weights(member, member.apply, own)
            self._optimizer.iterations.assign_add(1)
        else:
            _change_weights(self._optimizer, self._apply, gradients)
        if (here := micro_batch.current()) and here.deltas:
            here.deltas.apply(gradients.deltas)


@dataclasses.dataclass(frozen=True)
class _Rest:
    """The sequence from one stage on."""

    update: Update
    stage: str

    def __call__(self, gradients: Gradients) -> None:
        self.update.resume(self.stage, gradients)

    def start(self, gradients: Gradients, is_due: Condition) -> Arriving | None:
        owner = self.update.owner(self.stage)
        is_its_own = owner.owns("start_exchange") == owner.owns("stage_exchange")
        return owner.start_exchange(gradients, is_due) if is_its_own else None


def _change_weights(
    optimizer: keras.Optimizer, apply: Callable[..., object], gradients: Gradients
) -> None:
    strategy, variables = tf.distribute.get_strategy(), gradients.variables

    def step(values: list[tf.Tensor], factor: tf.Tensor) -> None:
        terms = [times(value, factor) for value in values]
        if not getattr(optimizer, "takes_wide_gradients", False):
            terms = [tf.cast(term, v.dtype) for term, v in zip(terms, variables, strict=True)]
        if on_shards:
            apply(terms, variables)
        else:
            fully_sharded.apply_to_whole_variables(optimizer, apply, terms, variables)

    def step_by_shape(values: list[tf.Tensor], factor: tf.Tensor) -> None:
        with compiled.by_shape(optimizer, factor):
            apply(values, variables)

    values = [dense(times(g, 1.0), v) for g, v in zip(gradients.values, variables, strict=True)]
    factor = tf.math.divide_no_nan(
        tf.cast(gradients.factor, tf.float32), tf.cast(gradients.weight, tf.float32)
    )
    here = mesh.current()
    on_shards = not _has_shards() or fully_sharded.can_update_shards(optimizer, variables)
    compiles = bool(here) and on_shards and compiled.gains_from_xla(optimizer, variables)
    by_shape = compiles and compiled.gains_from_sharing(optimizer, variables)
    clips_here = gradients.is_partial or by_shape
    if clips_here and optimizer.global_clipnorm:
        factor *= _clipping(optimizer, gradients, values, factor)
    if here and _has_shards() and optimizer.clipnorm and variables:
        terms = [times(value, factor) for value in values]
        values = fully_sharded.clipped_by_norm(optimizer, variables, terms, here)
        factor = tf.ones([])
    if not variables:
        variables = _placeholder(optimizer)
        values = [tf.zeros(variable.shape) for variable in variables]
    if not variables:
        optimizer.iterations.assign_add(1)
    elif here:
        if by_shape:
            step = step_by_shape
        elif compiles:
            step = internals.own_function(tracing.without_tracebacks()(step), jit_compile=True)
        # Outside the replica context, Keras does not sum the gradients again.
        with _on_part_of_the_weights(optimizer) if clips_here else contextlib.nullcontext():
            tf.distribute.get_replica_context().merge_call(lambda _: step(values, factor))
    elif tf.distribute.has_strategy():
        with internals.without_all_reduce(optimizer):
            strategy.extended.call_for_each_replica(lambda: step(values, factor))
    else:
        step(values, factor)


def _placeholder(optimizer: keras.Optimizer) -> list[Variable]:
    """For a stage without gradients, a weight of another stage, whose update does nothing here.

    Keras then still does what it does once for each update, such as moving the averages of EMA.
    """
    if not (optimizer.use_ema or compiled.is_from_keras(optimizer)):
        return []
    known = internals.known_variables(optimizer)
    absent = [v for v in known if internals.is_absent(v) and v.constraint is None]
    return sorted(absent, key=lambda variable: variable.shape.num_elements())[:1]


def _clipping(
    optimizer: keras.Optimizer, gradients: Gradients, values: list[tf.Tensor], factor: tf.Tensor
) -> tf.Tensor:
    """What `global_clipnorm` multiplies by. Keras would see only this worker's gradients."""
    limit = optimizer.global_clipnorm * (optimizer.loss_scale_factor or 1)
    norm = tf.sqrt(2 * gradients.total([tf.nn.l2_loss(times(v, factor)) for v in values]))
    return limit / tf.maximum(norm, limit) + (norm - norm)  # as in Keras, inf gives NaN


@contextlib.contextmanager
def _on_part_of_the_weights(optimizer: keras.Optimizer) -> Iterator[None]:
    """Switches off the steps of Keras's update that would need all variables."""
    with (
        override(optimizer, "global_clipnorm", None),
        override(optimizer, "clipnorm", None if _has_shards() else optimizer.clipnorm),
        internals.without_absent_averages(optimizer),
    ):
        yield


def _has_shards() -> bool:
    return (here := mesh.current()) is not None and here.has_shards


def _weighted(variables: Sequence[Variable], values: Sequence[Gradient]) -> Gradients:
    """In a user's own loop replicas add up and batches are averaged: a batch weighs 1 in all."""
    weight = 1 / here.batch.size if (here := mesh.current()) else 1.0
    return Gradients(list(variables), list(values), 1.0, weight, tf.zeros([0]))


def _as_gradient(value: Gradient) -> Gradient:
    return value if isinstance(value, tf.IndexedSlices) else tf.convert_to_tensor(value)
