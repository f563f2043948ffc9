"""Creates variables and places them, so that all workers start with the chief's values."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist import internals, micro_batch
from tfdist.comm import ProcessGroup, functional
from tfdist.comm.meeting import meet, require_same
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.sharding import slots
from tfdist.sharding.digests import checksum
from tfdist.sharding.layout import OnStages, layout_of, mark_on_stages
from tfdist.sharding.mesh import Mesh
from tfdist.types import Variable


def create(mesh: Mesh, stock: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates an ordinary variable from the arguments of `tf.Variable`."""
    weight, is_local = options.pop("colocate_with", None), options.pop("is_local", False)
    if weight is not None:
        slots.tie(slot := stock(**options), weight)
        return slot
    # Like slots, counters and metrics start the same by construction. Keras makes some of them
    # when it saves, which one worker may do alone.
    if (
        mesh.world.size == 1
        or is_local
        or options.get("synchronization") == tf.VariableSynchronization.ON_READ
        or options.get("aggregation") == tf.VariableAggregation.ONLY_FIRST_REPLICA
    ):
        return stock(**options)
    initial = options["initial_value"]
    if tf.is_symbolic_tensor(initial):
        raise UsageError(
            "A variable's initial value is computed inside a `tf.function`, so the workers cannot "
            "be made to start equal. Create it beforehand, or pass a function for the value."
        )
    with tf.init_scope():
        value = tf.convert_to_tensor(
            initial() if callable(initial) else initial, options.get("dtype")
        )
        topic, facts = "the creation of a variable", [describe(value)]
        everyone = meet(mesh.world, topic, [facts, checksum(value)])
        if any(theirs[0] != facts for theirs in everyone):
            require_same(mesh.world, topic, facts)
        if any(theirs != everyone[0] for theirs in everyone):  # constants and seeds need no message
            value = functional.broadcast(mesh.world, value)
        value = for_rank(options.get("name"), value, mesh.batch.rank)
        return stock(**{**options, "initial_value": value})


def created_locally() -> contextlib.AbstractContextManager[None]:
    """In a strategy's scope, the variables that are made in here may differ between workers."""
    return tf.variable_creator_scope(lambda stock, **options: stock(**options, is_local=True))


def describe(value: Variable | tf.Tensor) -> str:
    return f"a {tf.as_dtype(value.dtype).name} variable of shape {tuple(value.shape)}"


def for_rank(name: str | None, value: tf.Tensor, rank: int) -> tf.Tensor:
    """The value that a variable has on replica `rank`, given the first's. Only seeds differ."""
    if not (name or "").startswith(internals.SEED_STATE):
        return value
    return value + tf.constant([1_000_003 * rank, 0], value.dtype)


def equalize_strays(mesh: Mesh, variables: Sequence[Variable]) -> None:
    """Gives the chief's value, once, to each of the variables that was made outside the scope."""
    if mesh.world.size == 1 or micro_batch.current():  # `fit` has compared all when it started
        return
    for variable in map(stored, variables):
        if internals.claim_for_scope(variable) and not layout_of(variable).stages:
            with tf.init_scope():
                variable.assign(functional.broadcast(mesh.world, tf.convert_to_tensor(variable)))


def can_defer(variable: keras.Variable, initializer: keras.Initializer) -> bool:
    """Whether this is a weight whose initial value is the same whenever it is computed."""
    is_stock = type(initializer).__module__.partition(".")[0] == "keras"
    return variable.trainable and is_stock and isinstance(getattr(initializer, "seed", 0), int)


def place_weights(mesh: Mesh, wanted: Sequence[tuple[keras.Variable, tuple[int, ...]]]) -> None:
    """Leaves each weight on its stages alone, with one value on all of them. This is collective."""
    for weight, stages in wanted:
        if (present := layout_of(weight).stages) and present != stages:
            raise UsageError(
                f"Weight {weight.path!r} is on stages {list(present)} for another model, but this "
                f"one needs it on {list(stages)}. Give `splits` that cut both models at the same "
                "layers."
            )
    fresh = [(weight.value, stages) for weight, stages in wanted if not layout_of(weight).stages]
    if not fresh:
        return
    deferred = [isinstance(variable, internals.Pending) for variable, _ in fresh]
    # What the chief has computed or loaded already holds for all, as without a pipeline.
    deferred = mesh.world.all_gather_object("the placement of weights", deferred)[0]
    for (variable, stages), is_deferred in zip(fresh, deferred, strict=True):
        root = stages[0] if is_deferred else 0
        is_alone = stages == (root,) and mesh.world.size == mesh.stages.size
        value = (
            None if is_alone or layout_of(variable).sharded else _from(mesh.world, root, variable)
        )
        slots.settle(variable, OnStages(mesh.stages, stages))
        if value is not None:
            variable.assign(value)


def place_slots(mesh: Mesh, optimizer: keras.Optimizer) -> None:
    """Places a plain optimizer's variables: the slots that are not placed yet, and the scalars."""
    slots.tie_by_tracing(optimizer)
    known = internals.known_variables(optimizer)  # under Shard, stand-ins for the weights
    weights = [each if (weight := slots.weight_of(each)) is None else weight for each in known]
    training = tuple(sorted({s for weight in weights for s in layout_of(weight).stages or ()}))
    for variable in optimizer.variables:
        if slots.weight_of(variable) is not None:
            slots.follow(variable)
        elif 0 < len(training) < mesh.stages.size:  # a frozen stage lets them go stale
            mark_on_stages(variable, OnStages(mesh.stages, training))


def _from(group: ProcessGroup, root: int, variable: tf.Variable) -> tf.Tensor:
    """The root's value, in the host's memory."""
    mine = variable.read_value() if group.rank == root else None
    with tf.device("CPU:0"):
        mine = tf.zeros(variable.shape, variable.dtype) if mine is None else mine
        return tf.identity(group.broadcast(mine, root))
