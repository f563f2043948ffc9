"""Takes a model's training state, and puts it back. All workers make each call together."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.checkpoint.file import Checkpoint
from tfdist.collectives import moves
from tfdist.collectives.state import for_rank


def capture(model: keras.Model, iteration: int) -> Checkpoint:
    store: dict[str, Any] = {}
    model.optimizer.save_own_variables(store)
    state = {f"optimizer/{key}": np.asarray(value) for key, value in store.items()}
    strategy = model.distribute_strategy
    for index, seed in enumerate(_seeds(model)):
        with strategy.stages.uncounted():  # only the stage that draws from it counts it up
            value = moves.reduce(strategy.stages, tf.convert_to_tensor(seed), "max")
        state[f"seed/{index}"] = for_rank(seed.name, value, -strategy.replicas.rank).numpy()
    return Checkpoint(iteration, [w.path for w in model.weights], model.get_weights(), state)


def restore_weights(model: keras.Model, checkpoint: Checkpoint, subject: str) -> None:
    """`subject` names the checkpoint in errors."""
    weights = model.weights
    checkpoint.require_fit([w.path for w in weights], [tuple(w.shape) for w in weights], subject)
    model.set_weights(checkpoint.weights)


def restore(model: keras.Model, checkpoint: Checkpoint, subject: str) -> None:
    restore_weights(model, checkpoint, subject)
    strategy, optimizer = model.distribute_strategy, model.optimizer
    with strategy.scope():
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        optimizer.load_own_variables(_section(checkpoint, "optimizer/"))
    saved = _section(checkpoint, "seed/").values()
    for seed, value in zip(_seeds(model), saved, strict=False):
        seed.assign(for_rank(seed.name, tf.constant(value), strategy.replicas.rank))


def from_chief(strategy: Any, checkpoint: Checkpoint | None) -> Checkpoint:
    """The chief's checkpoint on every worker, so that only the chief needs the disk."""
    among, outline = strategy.transport, None
    arrays = [*checkpoint.weights, *checkpoint.state.values()] if checkpoint else []
    if checkpoint:
        specs = [(array.shape, array.dtype.name) for array in arrays]
        outline = checkpoint.iteration, checkpoint.names, list(checkpoint.state), specs
    iteration, names, keys, specs = among.share("the reading of a checkpoint", outline)[0]
    arrays = arrays or [np.zeros(shape, dtype) for shape, dtype in specs]
    with among.uncounted():
        arrays = [np.asarray(moves.broadcast(among, tf.constant(array))) for array in arrays]
    state = dict(zip(keys, arrays[len(names) :], strict=True))
    return Checkpoint(iteration, names, arrays[: len(names)], state)


def _seeds(model: keras.Model) -> list[Any]:
    return [variable for variable in model.variables if variable.name == internals.SEED_STATE]


def _section(checkpoint: Checkpoint, prefix: str) -> dict[str, np.ndarray]:
    found = checkpoint.state.items()
    return {key.removeprefix(prefix): value for key, value in found if key.startswith(prefix)}
