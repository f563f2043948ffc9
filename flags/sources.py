"""Where options come from besides the command line."""

import dataclasses

from tfdist.flags.option import SWITCH, TEXT, Computed, option


@dataclasses.dataclass(frozen=True)
class Sources:
    """Configuration and resuming"""

    config: str | None = option(
        TEXT, None, "A named configuration. Flags on the command line win over it."
    )
    config_path: str | None = option(
        TEXT,
        Computed("the configurations that come with the package", lambda _: None),
        "The YAML file of configurations. If it has only one, --config may be left out.",
    )
    restore_path: str | None = option(
        TEXT,
        None,
        "A run directory to resume from its latest checkpoint. Options that are not given again "
        "are that run's.",
    )
    dry_run: bool = option(
        SWITCH,
        False,
        "Resolves the options, builds the model, writes arguments.json and prints the summary. "
        "It starts no worker and reads no records.",
    )
