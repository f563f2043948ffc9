"""Which worker updates which elements of which variable. It needs no TensorFlow."""

import itertools
from collections.abc import Sequence

#: A cut at a multiple of so many elements needs no copy. It is kept to where it costs no balance.
_GRAIN, _GRAIN_FROM = 16, 1 << 16
_SPREAD_FROM = 1 << 12


def partition(sizes: Sequence[int], divisible: Sequence[bool], workers: int) -> list[list[range]]:
    """For each variable, the run of its flat elements that each worker owns. Most are empty.

    Variables that must stay whole go to whoever has least, the largest first. The others then fill
    the workers up in turn, to shares as even as can be. If none must stay whole, each large one is
    spread over all workers, so that any bucket of variables uses all links alike. The runs of a
    variable are consecutive, in rank order.
    """
    lengths = [[0] * workers for _ in sizes]
    loads = [0] * workers
    whole = [index for index, may_split in enumerate(divisible) if not may_split]
    for index in sorted(whole, key=lambda index: -sizes[index]):
        owner = loads.index(min(loads))
        lengths[index][owner] = sizes[index]
        loads[owner] += sizes[index]
    spread = [0 if whole else _spread_length(size, workers) for size in sizes]
    loads = [load + sum(spread) for load in loads]
    level, owner = _level(loads, sum(sizes)), 0
    if level >= _GRAIN_FROM:
        level += -level % _GRAIN
    for index in (index for index, may_split in enumerate(divisible) if may_split):
        lengths[index] = [spread[index]] * workers
        rest = sizes[index] - workers * spread[index]
        while rest:
            while loads[owner] >= level:
                owner += 1
            taken = min(rest, level - loads[owner])
            lengths[index][owner] += taken
            loads[owner] += taken
            rest -= taken
    edges = (itertools.pairwise(itertools.accumulate(each, initial=0)) for each in lengths)
    return [[range(*pair) for pair in pairs] for pairs in edges]


def _spread_length(size: int, workers: int) -> int:
    """How many of a variable's elements each worker gets at least."""
    length = size // workers
    return length - length % _GRAIN if length >= _SPREAD_FROM else 0


def _level(loads: Sequence[int], total: int) -> int:
    """The least load up to which workers must be filled, for all elements to have an owner."""
    rest = sorted(loads)
    while len(rest) > 1 and rest[-1] * len(rest) > total:
        total -= rest.pop()
    return -(-total // len(rest))
