"""Gives all workers the chief's model when work on it starts, and refuses models that differ."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup, functional
from tfdist.comm.meeting import meet, require_same
from tfdist.internals import sharded
from tfdist.keras_compat import layers, replicated
from tfdist.notices import Notices
from tfdist.optimizers.wrapper import wrappers
from tfdist.sharding import shards
from tfdist.sharding.layout import held, layout_of
from tfdist.sharding.mesh import Mesh
from tfdist.sharding.variables import describe, for_rank

__all__ = ["require_same", "separate_noise", "synchronize"]


def separate_noise(mesh: Mesh) -> None:
    """Makes unseeded `keras.random` differ by replica, if it was first used outside the scope."""
    state = internals.global_seed_state()
    stored = None if state is None else state.value  # a tensor while Keras only builds
    if isinstance(stored, tf.Variable) and internals.claim_for_scope(stored):
        with tf.init_scope():
            stored.assign(for_rank(internals.SEED_STATE, stored, mesh.batch.rank))


def synchronize(mesh: Mesh, model: keras.Model, notices: Notices | None = None) -> None:
    """Gives a model and its optimizer the chief's state, if they do not have it already.

    They may not: the model was built outside the scope, or only the chief has loaded weights.
    `notices` is told of constants that differ.
    """
    if mesh.world.size == 1:
        return
    optimizer = getattr(model, "optimizer", None)
    topic = f"the start of work on model {type(model).__name__}"
    layers.require_same_order(mesh.world, topic, model)
    seeds = [variable for variable in model.variables if variable.name == internals.SEED_STATE]
    variables = [*replicated.weights(model), *seeds, *replicated.optimizer_state(model)]
    facts = [f"steps_per_execution={model.steps_per_execution}"]
    facts += [
        f"{type(wrapper).__name__}({name}={getattr(wrapper, name)})"
        for wrapper in wrappers(optimizer)
        for name in wrapper.SETTINGS
    ]
    facts += _settings(getattr(optimizer, "inner_optimizer", optimizer))
    facts += [
        f"{describe(v)}, {'trainable' if v.trainable else 'not trainable'}" for v in variables
    ]
    require_same(mesh.world, topic, facts)
    whole = [variable for variable in variables if not layout_of(variable).sharded]
    _equalize(mesh.batch, held(whole), mesh.batch.rank)
    # The stages of a replica all have what is not a weight or a slot, such as seeds and counters.
    _equalize(mesh.stages, [v for v in whole if not layout_of(v).stages], 0)
    noise = [state for state in [internals.global_seed_state()] if state is not None]
    if mesh.tensor.size > 1 and all(meet(mesh.tensor, topic, bool(noise))):
        whole += noise
    _equalize(mesh.tensor, held(whole), 0)
    if stores := shards.stores_of(variables):
        for group in (mesh.fsdp, mesh.tensor):
            shards.require_same_writes(group, stores, topic)
        with sharded.showing_shards():
            _equalize(mesh.data, [store.variable for store in stores], 0)
    layers.equalize(mesh.world, model, notices)


def _equalize(group: ProcessGroup, variables: Sequence[keras.Variable], replica: int) -> None:
    if group.size == 1:
        return

    def as_on_chief(variable: keras.Variable) -> tf.Tensor:
        value = for_rank(variable.name, tf.convert_to_tensor(variable), -replica)
        # A worker may have drawn more than another.
        return value[0] if variable.name == internals.SEED_STATE else value

    mine = replicated.fingerprints([as_on_chief(variable) for variable in variables])
    everyone = meet(group, "the comparison of weights", mine.numpy().tolist())
    for variable, checksums in zip(variables, zip(*everyone, strict=True), strict=True):
        if len(set(checksums)) > 1:
            value = functional.broadcast(group, tf.convert_to_tensor(variable))
            variable.assign(for_rank(variable.name, value, replica))


def _settings(optimizer: keras.Optimizer | None) -> list[str]:
    """A plain optimizer's numbers and switches. Its rate, a variable, gets the chief's value."""
    given = sorted(vars(optimizer).items()) if optimizer else []
    return [
        f"{type(optimizer).__name__}({name}={value})"
        for name, value in given
        if isinstance(value, int | float | None) and not name.startswith("_") and name != "built"
    ]
