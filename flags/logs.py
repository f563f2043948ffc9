"""Where the run's files go, and how often it reports."""

import dataclasses

from tfdist.flags.option import SWITCH, TEXT, Computed, Kind, When, option, whole

_NAMED_BY_US = When(
    "without --logs-path and --no-logs", lambda v: not v["logs_path"] and not v["no_logs"]
)


def _file_name(text: str) -> str:
    if "/" in text or not text.isprintable() or not 0 < len(text.encode()) <= 128:
        raise ValueError(text)
    return text


@dataclasses.dataclass(frozen=True)
class Logs:
    """Logs"""

    log_dir: str = option(
        TEXT, "./logs/", "The folder in which a new run directory is made.", when=_NAMED_BY_US
    )
    name_suffix: str | None = option(
        Kind("up to 128 bytes of text without a slash", _file_name),
        None,
        "Text to add to the run directory's name.",
        when=_NAMED_BY_US,
    )
    logs_path: str | None = option(
        TEXT,
        None,
        "The run directory itself. One that holds another run is refused.",
        when=When("without --no-logs", lambda v: not v["no_logs"]),
    )
    no_logs: bool = option(SWITCH, False, "Makes no run directory, and so saves nothing.")
    logs_per_epoch: int = option(
        whole(1),
        Computed("1 on digits, else 16", lambda v: 1 if v["dataset"] == "digits" else 16),
        "The progress lines, and rows of training.csv, in each epoch.",
        when=When("without --iterations", lambda v: v["iterations"] is None),
    )
    log_freq: int = option(
        whole(1),
        500,
        "The updates between progress lines.",
        when=When("with --iterations", lambda v: v["iterations"] is not None),
    )
