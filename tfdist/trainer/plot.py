"""Draws `history.png` from a run's CSV files."""

import csv
from pathlib import Path

from matplotlib.figure import Figure

_TRAINING, _HELD_OUT = "#1f77b4", "#d95f02"


def history(folder: Path) -> None:
    training, validation = _columns(folder / "training.csv"), _columns(folder / "validation.csv")
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(folder.resolve().name.encode("ascii", "replace").decode(), parse_math=False)
    panels = (
        ("Loss", "loss_batch", "val_loss"),
        ("Top-1 accuracy (%)", "train_acc_batch", "val_acc"),
        ("Learning rate", "lr", None),
        ("Images a second", "img_per_sec", None),
    )
    for axes, (title, trained, held_out) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        dots = "." if len(training["epoch"]) < 50 else ""
        axes.plot(
            training["epoch"], training[trained], f"{dots}-", color=_TRAINING, label="training"
        )
        if held_out and validation["epoch"]:
            axes.plot(
                validation["epoch"], validation[held_out], ".-", color=_HELD_OUT, label="held out"
            )
            axes.legend(frameon=False)
        if held_out != "val_acc":
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.set(title=title, xlabel="epoch", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "history.png", dpi=110)


def _columns(path: Path) -> dict[str, list[float]]:
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    numeric = [(index, name) for index, name in enumerate(header) if name != "name"]
    return {name: [float(row[index]) for row in rows] for index, name in numeric}
