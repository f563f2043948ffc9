"""The folder that holds one run's results, and never another's."""

import contextlib
import csv
import dataclasses
import json
import os
import secrets
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfdist
from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.flags.logs import Logs
from tfdist.trainer.rows import TrainingRow, ValidationRow

#: The version of the directory's layout, kept in `arguments.json`.
FORMAT = 1

_TABLES = {TrainingRow: "training.csv", ValidationRow: "validation.csv"}
_FILES = ("arguments.json", "log.txt", *_TABLES.values(), "model.keras", "history.png")


class RunDirectory:
    """Claims a folder, and writes each report through to it at once."""

    def __init__(self, config: Config, arguments: dict[str, Any]) -> None:
        self.check(config.logs)
        self.path = Path(config.logs.logs_path or config.logs.log_dir).expanduser()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if config.logs.logs_path is None:
                self.path = _new_folder(self.path, _run_name(config))
            # Of two runs that start at once, only one can create this file.
            with open(self.path / "arguments.json", "x", encoding="utf-8") as file:
                record = {
                    **arguments,
                    "format_version": FORMAT,
                    "tfdist_version": tfdist.__version__,
                }
                file.write(json.dumps(record, indent=2, sort_keys=True) + "\n")
        for kind, name in _TABLES.items():
            self._append_row(name, [field.name for field in dataclasses.fields(kind)])

    @staticmethod
    def check(logs: Logs) -> None:
        """Refuses a place that cannot take the run. It creates nothing."""
        if logs.no_logs:
            return
        flag = "--logs-path" if logs.logs_path else "--log-dir"
        path = Path(logs.logs_path or logs.log_dir).expanduser().absolute()
        nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"{nearest} is not a folder that can be written. Change {flag}.")
        taken = [name for name in _FILES if os.path.lexists(path / name)]
        if logs.logs_path and taken:
            raise UsageError(
                f"{path} holds the results of another run ({', '.join(taken)}). Give {flag} a new "
                "folder, or move those away."
            )

    def log(self, text: str) -> None:
        with self._writing(), self._open("log.txt") as file:
            file.write(text + "\n")

    def training(self, row: TrainingRow) -> None:
        self._report(row)

    def validation(self, row: ValidationRow) -> None:
        self._report(row)

    def write_results(self, model: Any) -> None:
        from tfdist.trainer import plot  # matplotlib takes a second to load

        with self._writing():
            draft = self.path / ".model.keras"
            model.save(draft)
            draft.replace(self.path / "model.keras")
            plot.history(self.path)

    def _report(self, row: TrainingRow | ValidationRow) -> None:
        cells = vars(row).values()
        self._append_row(
            _TABLES[type(row)], [f"{c:.8g}" if isinstance(c, float) else c for c in cells]
        )
        self.log(str(row))

    def _append_row(self, name: str, cells: list[Any]) -> None:
        with self._writing(), self._open(name) as file:
            csv.writer(file, lineterminator="\n").writerow(cells)

    def _open(self, name: str) -> Any:
        return open(self.path / name, "a", encoding="utf-8", errors="backslashreplace", newline="")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise UsageError(f"Cannot write {where}: {error.strerror or error}.") from None


def _run_name(config: Config) -> str:
    model, training, replicas = config.model, config.training, config.workers.replicas
    accumulation = training.gradient_accumulation_count
    batch = f"bs{training.batch_size}"
    batch += f"x{replicas}r" * (replicas > 1) + f"x{accumulation}a" * (accumulation > 1)
    network = (
        [f"RN{model.model_size}", batch, "BN"] if model.model == "resnet" else [model.model, batch]
    )
    parts = [*network, model.precision, config.logs.name_suffix, f"v{tfdist.__version__}"]
    return "_".join(part for part in parts if part)


def _new_folder(parent: Path, name: str) -> Path:
    for _ in range(1000):
        tail = "".join(secrets.choice(string.ascii_uppercase + string.digits) for _ in range(3))
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{name}_{tail}").mkdir()
            return folder
    raise UsageError(f"{parent} has no free name left for {name}. Change --log-dir.")
