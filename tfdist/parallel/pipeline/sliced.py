"""Partitions a pipeline's recording over the `tensor` axis, before it is cut into subgraphs.

So activations stay in slices on their way to the backward pass, or to the next stage.
"""

from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm import ProcessGroup
from tfdist.parallel.pipeline.recording import Recording
from tfdist.parallel.pipeline.subgraphs import Key, has_effect, tensors_in
from tfdist.parallel.tensor import agreement
from tfdist.parallel.tensor.partition import Replay
from tfdist.parallel.tensor.placement import Placements
from tfdist.parallel.tensor.program import Program
from tfdist.sharding import shards
from tfdist.sharding.layout import layout_of
from tfdist.sharding.slicing import Sliced


def partitioned(
    old: Recording,
    results: Mapping[Key, object],
    weights: Sequence[keras.Variable],
    group: ProcessGroup,
) -> tuple[Recording, dict[Key, object], list[keras.Variable]]:
    """A recording on slices, its results, and the weights that it still reads whole.

    Those are the ones that are not sliced, or that a loop reads, or that the model assigns.
    """
    agreement.share_seeds(group, old.graph)
    new, whole = Recording(old.last + 1, []), []
    values = {id(ref.deref()): outer for ref, outer in old.captured().items()}
    values[id(old.index)] = new.index
    reads: dict[tf.Operation, Sliced] = {}
    for weight in weights:
        sliced, users = layout_of(weight).sliced, old.users(weight)
        if sliced and all(op.type == "ReadVariableOp" for op in users):
            reads |= dict.fromkeys(users, sliced)
            values[id(old.handle(weight))] = _slice_of(weight, new)
        else:
            whole.append(weight)
    wanted = tensors_in(list(results.values()))
    program = Program(filter(has_effect, old.assignment), wanted)
    replay = Replay(Placements(program, group, reads), values)
    with new.graph.as_default():
        internals.keep_alive(old.graph)
        made = dict(zip(map(id, wanted), replay.run(), strict=True))
    for op, causes in replay.causes():
        owners = (old.assignment.get(cause) for cause in causes if op.type != "Const")
        if op.type != "Placeholder":
            new.assignment[op] = next(filter(None, owners), None)
    new.passed_back = [values[id(x)] for x in old.passed_back if id(x) in values]

    def renewed(x: object) -> object:
        return made[id(x)] if tf.is_symbolic_tensor(x) else x

    renew = {
        k: tf.nest.map_structure(renewed, v, expand_composites=True) for k, v in results.items()
    }
    return new, renew, whole


def _slice_of(weight: keras.Variable, recording: Recording) -> tf.Tensor:
    """It is gathered over `fsdp` once for all micro-batches. Other stages only record its uses."""
    if store := shards.store_of(weight):
        return store.join_slices([(store, store.shard.value())]).wait()[0]
    with recording.graph.as_default():
        return tf.compat.v1.placeholder(weight.dtype, layout_of(weight).slice_shape)
