"""Where the run's files go, and how often it reports."""

import dataclasses

from tfdist.flags.option import SWITCH, TEXT, Computed, Kind, When, only_if, option, unless, whole

_NAMED_BY_US = unless("logs_path", "no_logs")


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
        when=unless("no_logs"),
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
    log_all_instances: bool = option(
        SWITCH, False, "Each worker keeps logs too, in its folder rank-N.", when=unless("no_logs")
    )
    profile: bool = option(
        SWITCH,
        False,
        "Times the ops of 20 updates after the first 10. Prints each worker's time in input, "
        "compute, exchange and waiting, and writes trace.json for Perfetto. It limits "
        "--batches-per-step to about 10.",
    )
    mlperf_logging: bool = option(
        SWITCH,
        False,
        "Writes MLPerf's events to result_SEED.txt. It needs the extra `mlperf`.",
        when=unless("no_logs"),
    )
    mlperf_organisation: str = option(
        TEXT, "unnamed", "Who submits the result.", when=only_if("mlperf_logging")
    )
    mlperf_platform: str | None = option(
        TEXT,
        Computed("the number and kind of the devices", lambda _: None),
        "What the result was measured on.",
        when=only_if("mlperf_logging"),
    )
    wandb: bool = option(
        SWITCH,
        False,
        "Sends the options and every row to Weights & Biases. It needs the extra `wandb`.",
    )
    wandb_project: str = option(TEXT, "tf-cnn", "The project there.", when=only_if("wandb"))
