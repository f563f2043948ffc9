"""The run directory: the saved options, the log and the CSV files of one run."""

import contextlib
import csv
import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import tfdist
from tfdist import files
from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags import Config, saved
from tfdist.runtime.launch import events
from tfdist.trainer.reports import tables
from tfdist.trainer.reports.reporter import Reporter
from tfdist.trainer.reports.rows import TABLES, CostRow, Row, TrainingRow, ValidationRow

_FILES = (saved.FIRST, "log.txt", *TABLES.values(), "model.keras", "history.png", "checkpoint")


class RunDirectory(Reporter):
    """Locks a folder against other jobs until it is closed, and writes each report at once.

    Args:
        resumed_at: The iteration that a resumed run goes on from. Later rows are dropped, since
            they will be written again.

    Attributes:
        validations: The validation rows from before a resume.
    """

    def __init__(
        self, path: Path, arguments: dict[str, object], resumed_at: int | None = None
    ) -> None:
        self.path = path
        with contextlib.ExitStack() as stack:
            stack.enter_context(files.holding(path, events.recall("attempt")))
            if resumed_at is None:
                _require_unused(path)
                (path / saved.RESUMED).unlink(missing_ok=True)
            is_first = resumed_at is None or not (path / saved.FIRST).exists()
            versions = {"format_version": saved.FORMAT, "tfdist_version": tfdist.__version__}
            self.write_json(saved.FIRST if is_first else saved.RESUMED, arguments | versions)
            last = -1 if resumed_at is None else resumed_at
            self._keep_rows(TrainingRow, last)
            self.validations = self._keep_rows(ValidationRow, last)
            self._keep_rows(CostRow, last)
            self._hold = stack.pop_all()

    @staticmethod
    def check(config: Config) -> None:
        """Refuses a place that cannot take a new run. It creates nothing."""
        logs = config.logs
        if logs.no_logs:
            return
        flag = "--logs-path" if logs.logs_path else "--log-dir"
        path = user_path(logs.logs_path or logs.log_dir).absolute()
        nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"{nearest} is not a folder that can be written. Change {flag}.")
        if logs.logs_path:
            _require_unused(path)

    def log(self, text: str) -> None:
        with files.writing(self.path / "log.txt"), _open(self.path / "log.txt", "a") as file:
            file.write(text + "\n")

    def training(self, row: TrainingRow) -> None:
        self._append(row)
        self.log(str(row))

    def validation(self, row: ValidationRow) -> None:
        self._append(row)
        self.log(str(row))

    def costs(self, row: CostRow) -> None:
        self._append(row)

    def close(self, failed: bool) -> None:
        self._hold.close()

    def write_json(self, name: str, value: object) -> None:
        with files.writing(self.path / name), files.replacing(self.path / name) as draft:
            draft.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")

    def _keep_rows(self, kind: type[tables.Row], last: int) -> list[tables.Row]:
        rows = [row for row in tables.read(self.path, kind) if row.iteration <= last]
        path = self.path / TABLES[kind]
        with files.writing(path), files.replacing(path) as draft, _open(draft, "w") as file:
            _write_rows(file, [[field.name for field in dataclasses.fields(kind)]])
            _write_rows(file, (vars(row).values() for row in rows))
        return rows

    def _append(self, row: Row) -> None:
        path = self.path / TABLES[type(row)]
        with files.writing(path), _open(path, "a") as file:
            _write_rows(file, [vars(row).values()])


def _require_unused(path: Path) -> None:
    """Refuses another run's folder, unless that was a `--dry-run` or `--compile-only`."""
    taken = [name for name in _FILES if os.path.lexists(path / name)]
    record = saved.record(path) if saved.FIRST in taken else {}
    if taken and not (record.get("dry_run") or record.get("compile_only")):
        raise UsageError(
            f"{path} holds the results of another run ({', '.join(taken)}). Give --logs-path a new "
            "folder, or resume that run with --restore-path."
        )


def _write_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a file's name, which a spreadsheet would take for a formula
    return f"{value:.8g}" if isinstance(value, float) else value


def _open(path: Path, mode: str) -> IO[str]:
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="")
