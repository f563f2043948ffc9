"""All options of one run. The command line overrides `--config`, which overrides a resumed run."""

import dataclasses
import typing
from typing import Any

from tfdist.errors import UsageError
from tfdist.flags import checks, configfile, data, saved
from tfdist.flags.checkpoints import Checkpoints
from tfdist.flags.data import Data, Preprocessing
from tfdist.flags.device import Device, Ipu
from tfdist.flags.exchange import Algorithm, Compression, Groups
from tfdist.flags.logs import Logs
from tfdist.flags.model import EfficientNet, Model
from tfdist.flags.optimiser import Optimiser
from tfdist.flags.option import Option, Values, filled, options_of
from tfdist.flags.precision import Precision
from tfdist.flags.schedule import Schedule
from tfdist.flags.sources import Sources
from tfdist.flags.spelling import Spellings
from tfdist.flags.training import Training
from tfdist.flags.values import Resolved
from tfdist.flags.workers import Pipeline, Workers


@dataclasses.dataclass(frozen=True)
class Config:
    """The options by topic.

    Attributes:
        notices: What the user should know about how their options were read.
    """

    sources: Sources
    data: Data
    preprocessing: Preprocessing
    model: Model
    efficientnet: EfficientNet
    training: Training
    optimiser: Optimiser
    schedule: Schedule
    precision: Precision
    workers: Workers
    pipeline: Pipeline
    algorithm: Algorithm
    compression: Compression
    hierarchy: Groups
    checkpoints: Checkpoints
    logs: Logs
    device: Device
    ipu: Ipu
    notices: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The number of workers."""
        return self.workers.replicas * self.pipeline.shards * self.workers.tensor_parallel

    def values(self) -> dict[str, Any]:
        """Every option's value, by name."""
        topics = (dataclasses.asdict(getattr(self, name)) for name in TOPICS)
        return {name: value for topic in topics for name, value in topic.items()}

    def changed(self, *notices: str, **values: object) -> "Config":
        """A copy with more notices, and with other values for some options."""
        return _by_topic(self.values() | values, [*self.notices, *notices])


TOPICS: dict[str, type] = {
    name: topic for name, topic in typing.get_type_hints(Config).items() if name != "notices"
}
OPTIONS: dict[str, Option] = {
    name: option for topic in TOPICS.values() for name, option in options_of(topic).items()
}

#: On a resume, giving the first of a pair drops the saved value of the second, which would win.
_DISPLACES = (("epochs", "iterations"), ("base_learning_rate_exponent", "abs_learning_rate"))


def resolve(
    typed: Values,
    launched: int | None = None,
    run: Values | None = None,
    fixed: Values | None = None,
) -> Config:
    """Merges all sources of options, fills in the defaults, and validates the result.

    Args:
        typed: The options on the command line.
        launched: The number of workers, where a launcher has decided it.
        run: The saved options of a run, which apply unless they are given again.
        fixed: Values that the command forces, whatever was given.
    """
    spellings, notices = Spellings(OPTIONS), []
    given = dict(typed)
    if "config" in typed or "config_path" in typed:
        named = configfile.load(typed.get("config"), typed.get("config_path"), spellings)
        given = _over(named, given)
    fresh = dict(given)
    if run is not None:
        earlier = saved.options(run, spellings)
        for new, old in _DISPLACES:
            if new in given:
                earlier.pop(old, None)
        given = _over(earlier, given)
    given |= fixed or {}
    if launched is not None and not given.get("min_replicas"):
        given["replicas"] = _replicas(
            launched, given.get("shards", 1), given.get("tensor_parallel", 1)
        )
        if fresh.get("replicas", given["replicas"]) != given["replicas"]:
            notices.append(
                f"--replicas {fresh['replicas']} has no effect: the launcher started {launched} "
                "workers."
            )
    values = Resolved(OPTIONS, given, {"kind": _kind})
    if values["dataset"] == "digits" and "dataset" not in given:
        notices.append(
            "No data set was named, so this run uses the embedded digits; see --dataset."
        )
    if "epochs" in typed and "iterations" in given.keys() - typed.keys():
        notices.append("The configuration's iterations decide the length, and not --epochs.")
    notices += values.notices(fresh, typed)
    if problem := next(checks.problems(values), None):
        raise UsageError(problem)
    return _by_topic(values, notices)


def _by_topic(values: Values, notices: list[str]) -> Config:
    topics: dict[str, Any] = {name: filled(topic, values) for name, topic in TOPICS.items()}
    return Config(**topics, notices=tuple(notices))


def _over(lower: Values, upper: Values) -> dict[str, object]:
    displaced = {name for pair in checks.RIVALS if set(pair) & set(upper) for name in pair}
    return {name: value for name, value in lower.items() if name not in displaced} | dict(upper)


def _kind(values: Values) -> str:
    return data.describe(values, values.get("given_image_size")).kind


def _replicas(workers: int, shards: int, slices: int) -> int:
    if workers > 1 and workers % (shards * slices):
        given = {"--shards": shards, "--tensor-parallel": slices}
        product = " x ".join(f"{flag} {size}" for flag, size in given.items() if size > 1)
        raise UsageError(
            f"The launcher started {workers} workers, which is no multiple of {product}."
        )
    return max(1, workers // (shards * slices))
