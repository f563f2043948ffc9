"""The ways to arrange a number of workers along the axes of a mesh."""

from collections.abc import Iterator
from typing import NamedTuple

from tfdist.errors import UsageError, require_count

#: So many meshes are named when the one that was asked for does not fit.
_SUGGESTED = 4


class Sizes(NamedTuple):
    """The workers along each axis."""

    data: int = 1
    fsdp: int = 1
    stages: int = 1
    tensor: int = 1

    @property
    def arguments(self) -> dict[str, int]:
        """Those for `MeshStrategy` that differ from its defaults."""
        return {k: size for k, size in self._asdict().items() if size > 1 and k != "data"}


def all_of(workers: int) -> Iterator[Sizes]:
    for tensor in divisors(workers):
        for stages in divisors(workers // tensor):
            for fsdp in divisors(replicas := workers // tensor // stages):
                yield Sizes(replicas // fsdp, fsdp, stages, tensor)


def fitting(workers: int, fsdp: int = 1, stages: int = 1, tensor: int = 1) -> Sizes:
    """The mesh for `MeshStrategy`'s arguments. A single worker does the work of any mesh."""
    replica = require_count("stages", stages) * require_count("tensor", tensor)
    shards = 1 if fsdp == -1 else require_count("fsdp", fsdp)
    if workers == 1:
        return Sizes()
    if not workers % (replica * shards):
        shards = workers // replica if fsdp == -1 else fsdp
        return Sizes(workers // replica // shards, shards, stages, tensor)
    asked = Sizes(1, shards, stages, tensor).arguments
    product = " x ".join(f"{name}={size}" for name, size in asked.items())
    product += f" = {replica * shards}" * (len(asked) > 1)
    near = [each.arguments for each in all_of(workers) if each.arguments.keys() <= asked.keys()]
    near.sort(key=lambda each: sum(abs(each.get(name, 1) - asked[name]) for name in asked))
    calls = (", ".join(f"{k}={each.get(k, 1)}" for k in asked) for each in near[:_SUGGESTED])
    raise UsageError(
        f"{workers} workers cannot be divided into groups of {product}. These fit: "
        f"{'; '.join(calls)}. Or start a multiple of {replica * shards} workers."
    )


def divisors(count: int, step: int = 1) -> list[int]:
    return [n for n in range(step, count + 1, step) if count % n == 0]
