"""Partitions a model into pieces: at named layers, or so that their costs are balanced."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from tfdist.errors import UsageError, require_count
from tfdist.parallel import examples
from tfdist.parallel.pipeline.network import Call, Network, network_of
from tfdist.types import Nest

#: How far the costliest piece may exceed the optimum, in exchange for less traffic between stages.
_SLACK = 1.02


class Piece(NamedTuple):
    """Consecutive layers of a model.

    Attributes:
        layers: Their names, in order.
        weights: The number of values in their weights, trainable or not.
        share: Their share of the model's cost, which is counted from its traced ops.
    """

    layers: tuple[str, ...]
    weights: int
    share: float


def partition(
    model: keras.Model, pieces: int, splits: Sequence[str] | None = None, *, inputs: Nest = None
) -> list[Piece]:
    """The pieces into which `PipelineStrategy` splits a model. It needs no strategy or worker.

    Args:
        model: A Sequential, functional or subclassed model. Nested models are split too.
        pieces: Their number, `stages * chunks`.
        splits: For each piece but the first, the layer that starts it. `None` balances the cost.
        inputs: A batch of the model's inputs, or their specs. Only shapes and dtypes are read. A
            model that is not built needs them, and gets built.

    Examples:
        >>> model = keras.Sequential([keras.Input([8]), *(keras.layers.Dense(8) for _ in range(4))])
        >>> [len(piece.layers) for piece in partition(model, 2)]
        [2, 2]
    """
    network = network_of(model) if inputs is None else Network(model, [examples.specs_of(inputs)])
    calls = network.calls
    owners, total = assign(calls, pieces, splits), sum(call.cost for call in calls)

    def describe(piece: int) -> Piece:
        own = [call for call, owner in zip(calls, owners, strict=True) if owner == piece]
        names = [call.layer for call in own if call.layer]
        sizes = {id(w): math.prod(w.shape) for call in own for w in call.weights}
        cost = sum(call.cost for call in own)
        return Piece(tuple(dict.fromkeys(names)), sum(sizes.values()), cost / (total or 1))

    return [describe(piece) for piece in range(pieces)]


def check_splits(pieces: int, splits: Sequence[str] | None, choices: str = "") -> None:
    if splits is None:
        return
    if isinstance(splits, str) or not all(isinstance(name, str) for name in splits):
        raise UsageError(f"`splits` must be a list of layer names, or None, not {splits!r}.")
    if len(splits) != pieces - 1:
        raise UsageError(
            f"{pieces} pieces need {pieces - 1} splits, but there are {len(splits)}: "
            f"{list(splits)}. Name the first layer of each piece but the first, or give None to "
            f"balance them. {choices}".strip()
        )


def assign(calls: Sequence[Call], pieces: int, splits: Sequence[str] | None) -> list[int]:
    """The piece of each call."""
    pieces = require_count("pieces", pieces)
    valid = [
        call.names[-1] for at, call in enumerate(calls) if call.names and _leaves_some(calls, at)
    ]
    choices = f"A piece can start at these layers, in this order: {', '.join(valid) or 'none'}."
    check_splits(pieces, splits, choices)
    if splits is None and pieces == 1:
        starts = []
    elif splits is None:
        starts = _balanced(calls, pieces, choices)
    else:
        starts = [_position(calls, name, choices) for name in splits]
    owners = [0] * len(calls)
    for piece, start in enumerate(starts, start=1):
        for position in (*range(start, len(calls)), *_side_branches(calls, start)):
            owners[position] = piece
    for before, start in itertools.pairwise(starts):
        if start < before:
            first, second = (calls[at].names[-1] for at in (start, before))
            raise UsageError(
                f"The splits are out of order: {first!r} comes before {second!r}. {choices}"
            )
    for piece in sorted(set(range(pieces - 1)) - set(owners)):
        name = calls[starts[piece]].names[-1]
        raise UsageError(
            f"Piece {piece} would be empty: nothing is left before {name!r}. {choices}"
        )
    return owners


def _position(calls: Sequence[Call], name: str, choices: str) -> int:
    found = [position for position, call in enumerate(calls) if name in call.names]
    if not found:
        raise UsageError(f"The model has no layer {name!r} to split at. {choices}")
    if len(found) > 1:
        raise UsageError(
            f"{len(found)} layers of the model are named {name!r}. Rename one, or split at "
            f"another. {choices}"
        )
    return found[0]


def _side_branches(calls: Sequence[Call], start: int) -> set[int]:
    """The earlier calls that branch off where `start` does, as a residual block's shortcut may."""
    fork = calls[start].sources
    earlier = range(max(min(fork, default=start), 0), start)
    feeding = set(fork)
    for position in reversed(earlier):
        if position in feeding:
            feeding |= calls[position].sources
    branches: set[int] = set()
    for position in earlier:
        if position not in feeding and calls[position].sources & (fork | branches):
            branches.add(position)
    return branches


def _leaves_some(calls: Sequence[Call], start: int) -> bool:
    return len(_side_branches(calls, start)) < start


def _within_shared_state(calls: Sequence[Call]) -> set[int]:
    """The cuts that would separate two calls that change one variable, as of a shared dropout."""
    first: dict[int, int] = {}
    return {
        cut
        for at, call in enumerate(calls)
        for variable in call.changed
        for cut in range(first.setdefault(variable, at) + 1, at + 1)
    }


def _balanced(calls: Sequence[Call], pieces: int, choices: str) -> list[int]:
    """The starts that minimise the cost of the costliest piece, and then the traffic."""
    inner = [at for at in range(1, len(calls)) if calls[at].names and not _side_branches(calls, at)]
    if len(inner) < pieces - 1:
        raise UsageError(
            f"The model can be cut into at most {len(inner) + 1} pieces, not {pieces}, or one "
            f"would be empty. A cut is at a layer that is called outside any `tf.cond` or "
            f"`tf.while_loop`. {choices}"
        )
    if len(safe := sorted(set(inner) - _within_shared_state(calls))) >= pieces - 1:
        inner = safe
    before = [0, *itertools.accumulate(call.cost for call in calls)]
    last_use = {value: at for at, call in enumerate(calls) for value in call.inputs}
    traffic = {
        cut: sum(value.size for value, at in last_use.items() if 0 <= value.source < cut <= at)
        for cut in (*inner, len(calls))
    }

    def best(
        cost: Callable[[int, int], float], combine: Callable[[float, float], float]
    ) -> tuple[float, list[int]]:
        reached: dict[int, tuple[float, list[int]]] = {0: (0, [])}
        for _ in range(pieces):
            reached = {
                end: min(
                    (combine(so_far, cost(start, end)), [*cuts, end])
                    for start, (so_far, cuts) in reached.items()
                    if start < end
                )
                for end in traffic
                if end > min(reached)
            }
        return reached[len(calls)]

    limit = _SLACK * best(lambda start, end: before[end] - before[start], max)[0]
    _, ends = best(
        lambda start, end: traffic[end] if before[end] - before[start] <= limit else math.inf,
        operator.add,
    )
    return ends[:-1]
