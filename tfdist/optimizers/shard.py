"""The optimizer's state, split over the replicas (ZeRO-1)."""

import dataclasses
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, buckets, overlap
from tfdist.comm.scaling import sum_dtype, times
from tfdist.errors import UsageError
from tfdist.optimizers import fully_sharded, storage
from tfdist.optimizers.gradients import Arriving, Gradients, dense
from tfdist.optimizers.local import LocalMethod
from tfdist.optimizers.reducer import GradientReducer
from tfdist.optimizers.shards import Shards
from tfdist.optimizers.update import Proceed, Stages
from tfdist.optimizers.wrapper import Wrapper, find, members
from tfdist.sharding.layout import held, layout_of
from tfdist.sharding.variables import created_locally
from tfdist.types import Condition, Variable


@keras.saving.register_keras_serializable("tfdist")
class Shard(GradientReducer):
    """Each of W replicas keeps and updates 1/W of the state (Rajbhandari et al., 2020).

        model.compile(Shard(keras.optimizers.Adam()), loss)

    Each gradient is summed on its owner alone, which sends the new weights to the others. The
    weights are those of the plain optimizer, and the bytes those of one all-reduce. Saving and
    loading are collective, and the state is stored whole, so it loads on any layout.

    An element-wise update may be cut anywhere, and its shares are even. Under any other (LARS,
    Lamb, `clipnorm`, a constraint) each variable has one owner, so the largest bounds the saving.
    An optimizer of your own says that it is element-wise with `is_element_wise = True`.

    Beside `Compress` or in a hierarchy, that exchange sums the whole gradient, and only the update
    is sharded. In a hierarchy the shards stay within each group. Under `fsdp` the state is sharded
    already, and this wrapper does nothing.

    Args:
        inner: A Keras optimizer that is not built yet, or another wrapper around one.
    """

    FITS_HIERARCHY = True
    yields_exchange = True

    def __init__(
        self, inner: keras.Optimizer | str, *, name: str | None = None, **options: object
    ) -> None:
        super().__init__(inner, name, **options)
        if self.inner_optimizer.built:
            raise UsageError("The optimizer has its whole state already. Give Shard a new one.")
        for member in members(self.inner_optimizer):
            if isinstance(member, Wrapper):
                raise UsageError(
                    f"Put {type(member).__name__} around the MultiOptimizer, not in it."
                )
            if member.gradient_accumulation_steps and not hasattr(
                self.inner_optimizer, "optimizers"
            ):
                raise UsageError("Shard takes no `gradient_accumulation_steps`. Use Accumulate.")
        self.keep_untracked(_shards=None, _built_for=1)

    def check_beside(self, other: Wrapper) -> None:
        if isinstance(other, Shard):
            raise UsageError("Shard cannot wrap an optimizer that has Shard already. Keep one.")
        if isinstance(other, LocalMethod) and not other.UPDATES_IN_GROUPS:
            raise UsageError(
                f"Under {type(other).__name__} each replica has slots of its own, so Shard has no "
                "copies to save. Keep one of them."
            )

    @property
    def group(self) -> ProcessGroup:
        """The replicas that share the state. In a hierarchy each group has all of it."""
        return self.mesh.hierarchy.group if self.mesh.hierarchy else self.mesh.data

    def connect(self) -> None:
        if self.built and self._built_for != (1 if self.mesh.has_shards else self.group.size):
            raise UsageError(
                f"This Shard was built for {self._built_for} replicas, not {self.group.size}. "
                "Build it, or load its model, inside `with strategy.scope():`."
            )

    def prepare(self, variables: list[keras.Variable]) -> None:
        inner, group = self.inner_optimizer, self.group
        if self._shards or group.size == 1 or self.mesh.has_shards or not variables:
            return
        if self.mesh.stages.size > 1 and not all(layout_of(v).stages for v in variables):
            raise UsageError(
                "Shard must know which stage has each weight. Compile the model before you build "
                "its optimizer."
            )
        is_stock = all(map(fully_sharded.is_stock_element_wise, members(inner)))
        with tf.init_scope(), self.mesh.data.uncounted():
            for variable in () if is_stock else held(variables):  # its state may start from them
                variable.assign(self.mesh.data.broadcast(tf.convert_to_tensor(variable)))
        divisible = [self._is_element_wise(variable) for variable in variables]
        shards = Shards(variables, divisible, group, self.mesh.bucket_bytes)
        for each in (inner, *members(inner)):
            internals.move_optimizer(each, tf.distribute.get_strategy())
        for each in members(inner):
            internals.share_decay(each, zip(shards.stand_ins, variables, strict=True))
        with keras.name_scope(inner.name, caller=inner), created_locally():
            inner.build(shards.stand_ins)
        shards.mark_slots(inner.variables)
        if not is_stock:
            shards.mark_untied(members(inner))
        self.keep_untracked(_shards=shards, _built_for=group.size)

    def _is_element_wise(self, variable: keras.Variable) -> bool:
        return variable.constraint is None and all(
            fully_sharded.is_element_wise(each) and not each.clipnorm
            for each in members(self.inner_optimizer)
        )

    def exchange(self, gradients: Gradients, proceed: Proceed) -> None:
        if not self._shards or self.mesh.hierarchy:
            return Stages.stage_exchange(self, gradients, proceed)
        early = gradients.arriving
        late = gradients.without(early.variables) if early else gradients
        sums = self._shards.sum(self._dense(late), gradients.factor)
        weight, deltas = buckets.fused(
            [tf.cast(gradients.weight, tf.float32), gradients.deltas], self.group.allreduce
        )
        mine = (early.work.wait() if early else {}) | sums.wait()
        total = dataclasses.replace(gradients, factor=1.0, weight=weight, deltas=deltas)
        proceed(self._for_stand_ins(total, dict(sorted(mine.items()))))

    def start_exchange(self, gradients: Gradients, is_due: Condition) -> Arriving | None:
        if not self._shards or self.mesh.hierarchy:
            return Stages.start_exchange(self, gradients, is_due)
        if not overlap.is_possible(self.group):
            return None
        return Arriving(gradients.variables, self._shards.sum(self._dense(gradients), 1.0, is_due))

    def stage_update(self, gradients: Gradients, proceed: Proceed) -> None:
        if not (shards := self._shards):
            return proceed(gradients)
        if self.clipnorm and any(map(shards.is_split, range(len(shards.variables)))):
            raise UsageError("Set `clipnorm` before Shard is built: it has split the variables.")
        if not gradients.shards:  # another exchange has given every replica the whole sum
            gradients = self._for_stand_ins(gradients, shards.cut(self._dense(gradients)))
        with shards.changing():
            proceed(gradients)

    def _dense(self, gradients: Gradients) -> dict[int, tf.Tensor]:
        pairs = zip(gradients.variables, gradients.values, strict=True)
        return {internals.variable_index(self, v): dense(times(g, 1.0), v) for v, g in pairs}

    def _for_stand_ins(self, whole: Gradients, mine: dict[int, tf.Tensor]) -> Gradients:
        """`whole`, with this worker's shards of the gradients in place of its values."""
        stand_ins = self._shards.stand_ins
        given = [internals.variable_index(self, variable) for variable in whole.variables]
        for each in members(self.inner_optimizer):
            known = set(map(id, internals.known_variables(each)))
            own = [index for index in given if id(stand_ins[index]) in known]
            if own and mine.keys().isdisjoint(own):  # it must step, for its counters and averages
                empty = stand_ins[own[0]]
                mine[own[0]] = tf.zeros(empty.shape, sum_dtype(empty.dtype))
        variables, values = [stand_ins[index] for index in mine], list(mine.values())
        return Gradients(variables, values, whole.factor, whole.weight, whole.deltas, self.group)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if not self._shards:
            super().finalize_variable_values(var_list)
        elif any(each.use_ema for each in members(self.inner_optimizer)):
            with self._shards.changing():
                super().finalize_variable_values(self._shards.stand_ins)

    def export_state(self) -> storage.Section:
        return {}


def shards_of(optimizer: keras.Optimizer | None) -> Shards | None:
    """This worker's shards, if the optimizer has `Shard` and that has split its state."""
    shard = find(optimizer, Shard)
    return shard._shards if shard else None
