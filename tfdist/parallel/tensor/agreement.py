"""Keeps what the workers of the `tensor` axis hold whole the same on all of them.

If their noise or their rows differed, they would add up terms of different sums.
"""

import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup, functional, packing
from tfdist.errors import MismatchError
from tfdist.internals import tracing
from tfdist.notices import Notices
from tfdist.sharding.digests import fingerprint

_OTHER_INPUTS = MismatchError(
    "The workers of the `tensor` axis gave `strategy.run` different inputs, but they compute the "
    "same rows together. Read batches through `strategy.experimental_distribute_dataset`."
)

_notices = Notices()
_draws: dict[str, bool] = {}


def share_seeds(group: ProcessGroup, traced: tf.Graph) -> None:
    """Gives all the first worker's state of each seed in a graph. One may have drawn alone."""
    seeds = [v for v in tracing.variables_of(traced).values() if internals.SEED_STATE in v.name]
    places = {id(outer): place for place, (outer, _) in enumerate(traced.captures)}
    if seeds := sorted(seeds, key=lambda seed: places.get(id(seed.handle), -1)):
        with group.uncounted(), group.on_cpu():
            states = packing.apply_as_bytes(group.broadcast, [s.read_value() for s in seeds])
        for seed, state in zip(seeds, states, strict=True):
            seed.assign(state, read_value=False)


def require_same_inputs(group: ProcessGroup, traced: tf.Graph) -> None:
    given = [x for x, _ in traced.captures if tf.is_symbolic_tensor(x) and x.shape.rank != 0]
    if numbers := [x for x in given if x.dtype not in (tf.resource, tf.variant)]:
        with group.uncounted(), group.on_cpu():
            mine = tf.concat(list(map(fingerprint, numbers)), 0)
            everyones = tf.reshape(group.allgather(mine), [group.size, -1])
            graph.require(tf.reduce_all(everyones == mine), _OTHER_INPUTS)


def with_same_noise(
    group: ProcessGroup, op: tf.Operation, outputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The outputs of an op's copy. If it draws from a state of its own, the first worker's."""
    if _is_noise(op):
        return list(map(functools.partial(functional.broadcast, group), outputs))
    if inner := next(_noise_inside(op), None):
        _notices.warn(
            f"The result differs from one device's: {inner.name!r} draws other numbers on each "
            "worker of the `tensor` axis, inside a branch or a loop. Use `keras.random` with a "
            "`SeedGenerator`."
        )
    return list(outputs)


def _is_noise(op: tf.Operation) -> bool:
    if op.type not in _draws:
        has_seed = any(attribute.name == "seed2" for attribute in op.op_def.attr)
        is_generator = op.type.startswith(("Rng", "Stateful")) and "Call" not in op.type
        _draws[op.type] = (has_seed or is_generator) and not op.type.startswith("Cudnn")
    return _draws[op.type] and not any(x.dtype in (tf.resource, tf.variant) for x in op.outputs)


def _noise_inside(op: tf.Operation) -> Iterator[tf.Operation]:
    if op.type in ("Case", "If", "StatefulPartitionedCall", "While"):
        for called in tracing.called_graphs(op):
            for inner in called.get_operations():
                yield from [inner] if _is_noise(inner) else _noise_inside(inner)
