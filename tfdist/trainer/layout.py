"""How the options spread the model over the workers."""

from typing import Any

import keras

import tfdist
from tfdist import models
from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.flags.model import FAMILIES
from tfdist.strategies import MeshStrategy
from tfdist.trainer import exchange

_SCHEDULES = {
    "Grouped": "gpipe",
    "Interleaved": "1f1b",
    "Sequential": "sequential",
    "virtual_stages": "interleaved",
}


class Layout:
    """The pieces of the model, and the order of their work.

    Attributes:
        is_cut: Whether the model runs in pieces at all.
        splits: The layers that start a piece, or None to balance the pieces by cost.
        problem: What is wrong with the number of splits, if anything.
    """

    def __init__(self, config: Config) -> None:
        options = self._options = config.pipeline
        self._config, self._workers = config, config.workers
        self.recomputes = options.enable_recomputation
        self.stages = options.shards
        self.micro_batches = config.training.gradient_accumulation_count if options.pipeline else 1
        name = options.pipeline_schedule if options.pipeline else "Sequential"
        self.schedule = _SCHEDULES.get(name, name)
        given = options.pipeline_splits
        is_automatic = [split.lower() for split in given] in ([], ["auto"])
        self.splits = None if is_automatic else [split.replace("/", "_") for split in given]
        self.is_cut = options.pipeline or (self.recomputes and bool(self.splits))
        if self.splits:
            self.pieces = len(self.splits) + 1
        elif self.stages == 1:
            self.pieces = 4 if config.model.model in FAMILIES else 2
        else:
            self.pieces = self.stages * (2 if self.schedule == "interleaved" else 1)
        self.problem = self._problem()

    def strategy(self) -> MeshStrategy:
        link: dict[str, Any] = {
            "transport": self._workers.transport,
            "bucket_bytes": self._workers.max_cross_replica_buffer_size,
            "timeout": self._workers.timeout,
            "recompute": self.recomputes,
        }
        cuts: dict[str, Any] = {
            "stages": self.stages,
            "micro_batches": self.micro_batches,
            "schedule": self.schedule,
            "splits": self.splits,
            "chunks": self.pieces // self.stages,
        }
        options = link | cuts if self.is_cut else link
        if self._config.hierarchy.group_size:
            return exchange.hierarchy(self._config, **options)
        axes: dict[str, Any] = {"fsdp": self._workers.fsdp, "tensor": self._workers.tensor_parallel}
        if max(axes.values()) > 1:
            if self._workers.min_replicas and axes["fsdp"] == self._workers.replicas > 1:
                axes["fsdp"] = -1  # all that there are
            return MeshStrategy(min_shard_size=self._workers.min_shard_size, **(axes | options))
        if self.is_cut:
            return tfdist.PipelineStrategy(*cuts.values(), **link)
        return tfdist.DataParallelStrategy(**link)

    def check(self, network: keras.Model) -> None:
        """Refuses splits that do not fit, and lists those that would."""
        units = models.units(network)
        names = [unit.replace("/", "_") for unit in units]
        problem, splits = self.problem, self.splits or []
        if unknown := [i for i, split in enumerate(splits) if split not in names[1:]]:
            problem = f"No piece can start at {self._options.pipeline_splits[unknown[0]]}."
        elif splits != sorted(set(splits), key=names.index):
            problem = "--pipeline-splits must be in network order, each once."
        if problem:
            raise UsageError(f"{problem} The splits are auto, or of: {' '.join(units[1:])}")

    def _problem(self) -> str | None:
        stages, splits = self.stages, self.pieces - 1
        if self._options.pipeline and not self._options.pipeline_splits:
            return "--pipeline needs --pipeline-splits."
        if self.schedule == "interleaved" and self.micro_batches % stages:
            return (
                f"With virtual_stages, --gradient-accumulation-count must be a multiple of the "
                f"{stages} shards, not {self.micro_batches}."
            )
        if self.schedule == "interleaved" and self.pieces % stages:
            return (
                f"With virtual_stages, {stages} shards take {2 * stages - 1}, {3 * stages - 1} or "
                f"more --pipeline-splits, not {splits}."
            )
        if self.schedule != "interleaved" and stages not in (1, self.pieces):
            return f"--shards {stages} takes {stages - 1} --pipeline-splits, not {splits}."
        return None
