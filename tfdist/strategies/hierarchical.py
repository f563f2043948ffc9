"""Data parallelism on two tiers."""

from collections.abc import Sequence

import keras

from tfdist import comm
from tfdist.comm import buckets
from tfdist.comm.meeting import require_same
from tfdist.compression import BiSparse, Compressor
from tfdist.compression.dense import Dense
from tfdist.errors import UsageError, require_count, require_non_negative
from tfdist.optimizers import channel, hierarchy
from tfdist.optimizers.wrapper import find
from tfdist.runtime import cluster
from tfdist.sharding.mesh import Hierarchy
from tfdist.strategies import arrangement
from tfdist.strategies.data_parallel import DataParallelStrategy
from tfdist.strategies.mesh import MeshStrategy

_MODES = ("sync", "async", "periodic")


class HierarchicalStrategy(DataParallelStrategy):
    """For groups of workers that are joined by slow links. Only a group's first worker uses them.

    Args:
        group_size: The workers in a group, which have consecutive ranks.
        mode: `sync` sums the gradients of every update over both tiers. Under `async` each group
            updates the global model at its own pace. Under `periodic` each worker trains alone,
            and the tiers average the weights from time to time.
        inside: The compressor inside a group.
        between: The compressor between groups. `async` takes only `Float16` and `BFloat16`.
        period: For `periodic`, the updates between a group's averages. The default is 20.
        global_period: For `periodic`, a group's averages between global ones. The default is 10.
        delay_compensation: For `async`, the factor of DC-ASGD's correction, such as 0.04.
        relay: Whether the first group takes the global mean, which then spreads from group to
            group along the links with the best measured throughput. Not for `async`.
        stages: As for `MeshStrategy`, like the remaining arguments. A group holds whole pipelines,
            and each stage of its first one talks to the same stage in the other groups.

    Example:

        strategy = tfdist.HierarchicalStrategy(group_size=4, between=compression.Float16())

    The modes are those of GeoMX, which docs/slow-links.md cites.
    """

    def __init__(
        self,
        group_size: int,
        mode: str = "sync",
        *,
        inside: Compressor | None = None,
        between: Compressor | None = None,
        period: int | None = None,
        global_period: int | None = None,
        delay_compensation: float = 0.0,
        relay: bool = False,
        stages: int = 1,
        micro_batches: int = 1,
        schedule: str = "1f1b",
        splits: Sequence[str] | None = None,
        chunks: int = 1,
        recompute: bool = False,
        transport: str = "auto",
        bucket_bytes: int = buckets.DEFAULT_BUCKET_BYTES,
        timeout: float = comm.DEFAULT_TIMEOUT,
    ) -> None:
        size = cluster.detect().size
        workers = arrangement.fitting(size, stages=stages).stages
        fits = ", ".join(map(str, arrangement.divisors(size, workers)))
        if size % require_count("group_size", group_size):
            raise UsageError(
                f"A group size of {group_size} does not divide the number of workers, {size}. Use "
                f"one of {fits}, or start a multiple of {group_size} workers."
            )
        if group_size % workers:
            raise UsageError(
                f"A group of {group_size} workers cannot hold whole pipelines of {stages} stages. "
                f"Use one of {fits} as `group_size`."
            )
        self._settings = _settings(mode, period, global_period, delay_compensation, relay)
        _check_compressors(mode, inside, between)
        self._settings |= {"inside": inside, "between": between}
        self._is_plain = mode == "sync" and inside is None and between is None
        self.mode = mode
        MeshStrategy.__init__(
            self,
            stages=stages,
            micro_batches=micro_batches,
            schedule=schedule,
            splits=splits,
            chunks=chunks,
            recompute=recompute,
            transport=transport,
            bucket_bytes=bucket_bytes,
            timeout=timeout,
        )
        options = f"{group_size=} {mode=} {relay=} {self._settings}"
        require_same(self.mesh.world, "the hierarchy's options", [options])
        self.mesh.hierarchy = Hierarchy(
            self.mesh.data, group_size // workers, bool(relay), self._is_plain
        )

    @property
    def bytes_sent_between_groups(self) -> int:
        """The part of `bytes_sent` that this worker has sent to other groups in training."""
        leaders = self.mesh.hierarchy.leaders if self.mesh.hierarchy else None
        return leaders.bytes_metered if leaders else 0

    def wrap(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """The optimizer with the state of this mode around it. `compile` calls this by itself."""
        kind = {"sync": hierarchy.FSA, "async": hierarchy.MixedSync, "periodic": hierarchy.HFA}
        if found := find(optimizer, hierarchy.Tiered):
            theirs = {name: getattr(found, name) for name in found.SETTINGS}
            if sorted(map(str, theirs.items())) != sorted(map(str, self._settings.items())):
                raise UsageError(
                    f"This optimizer was made for a hierarchy with {theirs}, but this one has "
                    f"{self._settings}. Compile with a new one; `load_model` takes `compile=False`."
                )
            return super().wrap(optimizer)
        optimizer = super().wrap(optimizer)
        if self._is_plain:
            return optimizer
        return super().wrap(kind[self.mode](optimizer, **self._settings))


def _settings(
    mode: str, period: int | None, global_period: int | None, delay_compensation: float, relay: bool
) -> dict[str, float | Compressor | None]:
    """The arguments of the mode's wrapper. Those of another mode are refused."""
    if mode not in _MODES:
        raise UsageError(f"`mode` must be one of {', '.join(_MODES)}, not {mode!r}.")
    for name, is_given, modes in (
        ("period", period is not None, ["periodic"]),
        ("global_period", global_period is not None, ["periodic"]),
        ("delay_compensation", delay_compensation != 0, ["async"]),
        ("relay", relay, ["sync", "periodic"]),
    ):
        if is_given and mode not in modes:
            raise UsageError(f"`{name}` is for mode {' or '.join(modes)}, not {mode}. Remove it.")
    if mode == "async":
        return {
            "delay_compensation": require_non_negative("delay_compensation", delay_compensation)
        }
    if mode == "sync":
        return {}
    return {
        "period": require_count("period", 20 if period is None else period),
        "global_period": require_count(
            "global_period", 10 if global_period is None else global_period
        ),
    }


def _check_compressors(mode: str, inside: Compressor | None, between: Compressor | None) -> None:
    given = [
        c for c in (channel.checked("inside", inside), channel.checked("between", between)) if c
    ]
    if isinstance(inside, BiSparse):
        raise UsageError(f"{type(inside).__name__} is for `between`. Inside a group, use TopK.")
    if mode == "async" and between and not isinstance(between, Dense):
        raise UsageError(
            f"Under async, `between` is Float16, BFloat16 or None, not {type(between).__name__}: "
            "the server answers with the changes of all other groups, which are dense."
        )
    with_momentum = sum(compressor.momentum > 0 for compressor in given)
    if with_momentum > (mode != "periodic"):
        raise UsageError(
            "A compressor's momentum acts on gradients, and once. So only one tier may have it, "
            "and none under periodic, which sends weights. Set `momentum=0`."
        )
