"""Priority propagation (Jayarajan et al., 2019): new weights return during the next forward pass.

Under `Shard` an update ends with an all-gather of the weights. Where bytes can move in the
background, a training step leaves it to the next one. That starts it slice by slice, first layers
first, and each layer waits for its own slice only. Whatever else reads the weights calls
`finish_update` first.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import overlap
from tfdist.engine.dataflow import variables
from tfdist.engine.traced import TracedMicroBatch, TraceFeedback
from tfdist.internals import tracing
from tfdist.notices import Notices
from tfdist.optimizers.shard import shards_of
from tfdist.optimizers.shards import Arrival, Shards
from tfdist.optimizers.wrapper import wrappers
from tfdist.overrides import override


@contextlib.contextmanager
def deferring(
    optimizer: keras.Optimizer | None, feedback: TraceFeedback, traced: Sequence[TracedMicroBatch]
) -> Iterator[None]:
    """The context in which a training step is traced. Afterwards it is the last of `traced`."""
    shards = shards_of(optimizer)
    is_last = sum(wrapper.owns("stage_update") for wrapper in wrappers(optimizer)) == 1
    if not (shards and is_last and overlap.is_possible(shards.group)):
        yield
        return
    with tf.name_scope(variables.ARRIVAL_SCOPE):
        arrivals = shards.receive()
    start = tf.compat.v1.get_default_graph().num_operations()
    with override(shards, "defers", not feedback.needs_new_weights):
        yield
    step = internals.ops_since(traced[-1].flow.graph, start)
    if not feedback.needs_new_weights and _needs_new_weights(traced[-1], step, shards):
        feedback.needs_new_weights = True
        feedback.version += 1
    _wait_late(arrivals, step)


def finish_update(model: keras.Model) -> None:
    """Gives this worker the weights that the latest step has left on their way. Collective."""
    if shards := shards_of(getattr(model, "optimizer", None)):
        shards.catch_up()


@contextlib.contextmanager
def telling(model: keras.Model) -> Iterator[None]:
    """Warns if an exception leaves an update unfinished. The other workers may never finish it."""
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if (shards := shards_of(getattr(model, "optimizer", None))) and shards.is_behind:
            Notices().warn(
                "Training ended before all of the latest update had reached the weights. Call "
                "`model.get_weights()` on every worker before you read or assign one directly."
            )
        raise


def may_be_behind(model: keras.Model) -> bool:
    shards = shards_of(getattr(model, "optimizer", None))
    return shards is not None and shards.has_deferred


def _needs_new_weights(
    part: TracedMicroBatch, step: Sequence[tf.Operation], shards: Shards
) -> bool:
    """Whether a step may use the weights after its update, or in Python, where no op shows it."""
    if len(part.optimizers) != 1 or part.first_update is None:
        return True
    handles = {id(part.flow.graph.capture(variable.handle)) for variable in shards.variables}
    return any(
        "PyFunc" in op.type
        or (tracing.position(op) > part.first_update and any(id(x) in handles for x in op.inputs))
        for op in step
        if not variables.is_update(op)
    )


def _wait_late(arrivals: Sequence[Arrival], step: Sequence[tf.Operation]) -> None:
    """Makes the wait for a slice follow the last computation that can do without it.

    A wait blocks its thread, and TensorFlow would otherwise run all of them first.
    """
    own, free = set(step), _independent(step)
    positions = list(map(tracing.position, free))
    first_uses = [
        min(
            (tracing.position(op) for x in handles for op in x.consumers() if op in own),
            default=1 << 62,
        )
        for _, handles in arrivals
    ]
    # The waits are in a chain, so each must also precede the uses of all later slices.
    bounds = list(itertools.accumulate(reversed(first_uses), min))[::-1]
    for (wait, _), bound in zip(arrivals, bounds, strict=True):
        if count := bisect.bisect_left(positions, bound):
            internals.run_after(wait, free[count - 1])


def _independent(step: Sequence[tf.Operation]) -> list[tf.Operation]:
    """The ops on activations that wait for no collective, and so cannot close a cycle."""
    free, bound = [], set[tf.Operation]()
    for op in step:
        is_ordered = internals.is_stateful(op) and op.type not in tracing.VARIABLE_OPS
        is_rewired = any(tracing.position(x.op) > tracing.position(op) for x in op.inputs)
        if is_ordered or is_rewired or op.control_inputs or any(x.op in bound for x in op.inputs):
            bound |= {op, *(x.op for x in op.inputs if x.dtype == tf.resource)}
        elif op.inputs and op.outputs and _is_activation(op.outputs[0]):
            free.append(op)
    return free


def _is_activation(tensor: tf.Tensor) -> bool:
    """It has rows, whose number is hidden while a step is traced."""
    return tensor.dtype.is_floating and not tensor.shape.is_fully_defined()
