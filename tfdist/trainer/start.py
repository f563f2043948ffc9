"""Where a run starts from. It is settled before TensorFlow loads, so that errors come at once."""

import dataclasses
from pathlib import Path

from tfdist.checkpoint import file, folder
from tfdist.checkpoint.file import Checkpoint
from tfdist.errors import UsageError
from tfdist.flags import Config, saved
from tfdist.trainer.plan import Plan


@dataclasses.dataclass(frozen=True)
class Start:
    """A fresh start, a resume, or a new run from given weights.

    Attributes:
        seed: That of the order of the examples, if it is settled.
        checkpoint: Only the chief reads it.
    """

    seed: int | None
    path: Path | None = None
    checkpoint: Checkpoint | None = None
    notices: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, plan: Plan, is_chief: bool) -> "Start":
        seed, resumed = config.training.seed, config.sources.restore_path
        source = resumed or config.checkpoints.init_path
        if source is None:
            return cls(seed)
        path = Path(source).expanduser()
        if not is_chief:
            return cls(seed, path)
        if not path.is_dir():
            return cls(seed, folder.named(path), file.read(folder.named(path)))
        record = saved.record(path) if resumed else {}
        path, checkpoint, damaged = folder.latest(path)
        if resumed:
            _require_continuation(config, plan, record["total_batch_size"], checkpoint.iteration)
        return cls(record.get("data_seed") if seed is None else seed, path, checkpoint, (*damaged,))


def _require_continuation(config: Config, plan: Plan, batch: int, iteration: int) -> None:
    if plan.total_batch_size != batch:
        training = config.training
        raise UsageError(
            f"The run has a global batch of {batch}, and a resume must keep it, but "
            f"{config.workers.replicas} (replicas) x {training.batch_size} (batch size) x "
            f"{training.gradient_accumulation_count} (accumulation) is {plan.total_batch_size}. "
            "Change those, or start a new run from its weights with --init-path."
        )
    if iteration > plan.total_iterations:
        raise UsageError(
            f"The run has made {iteration:,} updates already, more than the "
            f"{plan.total_iterations:,} now asked for. Raise --epochs or --iterations."
        )
