"""Reads a run's CSV files back."""

import csv
import dataclasses
import io
from pathlib import Path
from typing import Any, TypeVar

from tfdist.errors import UsageError
from tfdist.trainer.reports.rows import TABLES, CostRow, TrainingRow, ValidationRow

Row = TypeVar("Row", TrainingRow, ValidationRow, CostRow)


def read(folder: Path, kind: type[Row]) -> list[Row]:
    """The rows of one kind. A last row that a crash has cut short is left out."""
    path = folder / TABLES[kind]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    lines = list(csv.DictReader(io.StringIO(text)))
    rows = []
    for number, line in enumerate(lines, start=2):
        try:
            rows.append(
                kind(**{f.name: _cell(line[f.name], f.type) for f in dataclasses.fields(kind)})
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            if line is not lines[-1] or text.endswith("\n"):
                raise UsageError(
                    f"Line {number} of {path} is not as tfdist wrote it ({error!r}). Mend it, or "
                    "move the file away."
                ) from None
    return rows


def _cell(text: str, kind: Any) -> Any:
    return text if kind is str else kind(float(text))
