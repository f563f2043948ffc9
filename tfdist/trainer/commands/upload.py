"""`python -m tfdist.upload`."""

from collections.abc import Sequence

from tfdist import flags
from tfdist.files import user_path
from tfdist.flags import saved
from tfdist.flags.commands import Upload
from tfdist.trainer.commands import shell
from tfdist.trainer.reports import Reporters, extras, tables
from tfdist.trainer.reports.rows import TrainingRow, ValidationRow


@shell.command
def main(argv: Sequence[str]) -> int:
    options, _ = flags.parse_only(argv, Upload)
    run = user_path(options.base_folder)
    arguments = saved.record(run)
    rows: list[TrainingRow | ValidationRow] = [*tables.read(run, TrainingRow)]
    rows += tables.read(run, ValidationRow)
    extras.require("wandb", "tfdist.upload")
    from tfdist.trainer.reports.wandb import WeightsAndBiases

    with Reporters() as reporters:
        reporters.add(service := WeightsAndBiases(options.project, options.name, arguments, run))
        for row in sorted(rows, key=lambda row: (row.iteration < 0, row.iteration)):
            service.training(row)
        if (run / "log.txt").exists():
            service.attach(run / "log.txt")
    print(f"Sent {len(rows):,} rows of {run} as {options.name}.")
    return 0
