"""All options of one run, with their defaults worked out."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from tfdist.errors import UsageError
from tfdist.flags.data import Data
from tfdist.flags.logs import Logs
from tfdist.flags.model import Model
from tfdist.flags.optimiser import Optimiser
from tfdist.flags.option import Computed, Option, options_of, spelt
from tfdist.flags.schedule import Schedule
from tfdist.flags.training import Training
from tfdist.flags.workers import Workers


@dataclasses.dataclass(frozen=True)
class Config:
    """The options by topic.

    Attributes:
        notices: What the user should know about how their command line was read.
    """

    data: Data
    model: Model
    training: Training
    optimiser: Optimiser
    schedule: Schedule
    workers: Workers
    logs: Logs
    notices: tuple[str, ...] = ()

    def values(self) -> dict[str, Any]:
        """Every option's value, by name."""
        topics = (dataclasses.asdict(getattr(self, name)) for name in TOPICS)
        return {name: value for topic in topics for name, value in topic.items()}


TOPICS: dict[str, Any] = {
    name: topic
    for name, topic in typing.get_type_hints(Config).items()
    if dataclasses.is_dataclass(topic)
}
OPTIONS: dict[str, Option] = {
    name: option for topic in TOPICS.values() for name, option in options_of(topic).items()
}


def resolve(typed: Mapping[str, Any]) -> Config:
    """Fills in the defaults around the options that the user gave."""
    values = _Values(typed)
    notices = []
    if "dataset" not in typed and "data_dir" not in typed:
        notices.append(
            "No data set was named, so this run uses the embedded digits; see --dataset."
        )
    for name in typed:
        when = OPTIONS[name].when
        if when and not when.holds(values):
            if when.strict:
                raise UsageError(
                    f"{spelt(name)} applies only {when.case}. Remove it, or change that."
                )
            notices.append(f"{spelt(name)} has no effect: it applies only {when.case}.")
    topics = {
        name: topic(**{option: values[option] for option in options_of(topic)})
        for name, topic in TOPICS.items()
    }
    return Config(**topics, notices=tuple(notices))


class _Values(Mapping[str, Any]):
    """Works out a default when it is asked for. `typed_<name>` is there only if that was given."""

    def __init__(self, typed: Mapping[str, Any]) -> None:
        self._known = {**typed, **{f"typed_{name}": value for name, value in typed.items()}}

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            default = OPTIONS[name].default
            self._known[name] = default.value(self) if isinstance(default, Computed) else default
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(OPTIONS)

    def __len__(self) -> int:
        return len(OPTIONS)
