"""Sets finished runs side by side, as a table and as a picture."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tfdist.errors import UsageError
from tfdist.flags import saved
from tfdist.trainer.reports import tables
from tfdist.trainer.reports.rows import CostRow, ValidationRow

_COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#a6761d", "#666666")
_MARKERS = "os^Dv"
_LABELS = {
    "epoch": "epochs",
    "val_loss": "held-out loss",
    "val_acc": "held-out accuracy (%)",
    "bytes": "bytes sent, all workers",
    "seconds": "seconds of training",
}
_PANELS = (
    ("epoch", "val_loss"),
    ("epoch", "val_acc"),
    ("epoch", "bytes"),
    ("bytes", "val_acc"),
    ("seconds", "val_acc"),
)


@dataclasses.dataclass(frozen=True)
class Curve:
    """A run's scores and costs at each of its validations."""

    name: str
    points: list[dict[str, float]]

    @classmethod
    def of(cls, name: str, run: Path) -> "Curve":
        saved.record(run)
        scores = {row.iteration: row for row in reversed(tables.read(run, ValidationRow))}
        points = [
            vars(scores[cost.iteration])
            | vars(cost)
            | {"bytes": cost.bytes_inside_groups + cost.bytes_between_groups}
            for cost in tables.read(run, CostRow)
            if cost.iteration in scores  # the first of an iteration: averages come after it
        ]
        if not points:
            raise UsageError(f"{run} has no validation during training. Run it with --validation.")
        return cls(name, points)


def table(curves: Sequence[Curve], target: float | None) -> str:
    """Markdown. With a `target` accuracy, also what it took to reach that."""
    header = ["", "Accuracy, %", "Loss", "MB inside groups", "MB between", "Gradients", "Seconds"]
    if target is not None:
        header += [f"MB to {target:g} %", f"Seconds to {target:g} %"]
    rows = [header, ["---", *["---:"] * (len(header) - 1)], *(_row(c, target) for c in curves)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in rows
    )


def _row(curve: Curve, target: float | None) -> list[str]:
    last = curve.points[-1]
    row = [
        curve.name.replace("|", "\\|"),
        f"{last['val_acc']:.2f}",
        f"{last['val_loss']:.3f}",
        f"{last['bytes_inside_groups'] / 1e6:,.1f}",
        f"{last['bytes_between_groups'] / 1e6:,.1f}",
        f"{last['gradient_evaluations']:,}",
        f"{last['seconds']:,.1f}",
    ]
    if target is None:
        return row
    first = next((point for point in curve.points if point["val_acc"] >= target), None)
    costs = [f"{first['bytes'] / 1e6:,.1f}", f"{first['seconds']:,.1f}"] if first else ["never"] * 2
    return row + costs


def draw(curves: Sequence[Curve], path: Path) -> None:
    from matplotlib.figure import Figure  # it takes a second to load

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    *panels, corner = figure.subplots(2, 3).flat
    for axes, (across, up) in zip(panels, _PANELS, strict=True):
        for index, curve in enumerate(curves):
            x, y = ([point[key] for point in curve.points] for key in (across, up))
            marker = _MARKERS[index % len(_MARKERS)] if len(x) <= 30 else None
            # Hollow markers of different sizes, since methods often send the same bytes.
            style = {"marker": marker, "markersize": 4 + index % 3 * 2, "markerfacecolor": "none"}
            axes.plot(x, y, color=_COLOURS[index % len(_COLOURS)], **style)
        axes.set(xlabel=_LABELS[across], ylabel=_LABELS[up])
        axes.set(xscale=_scale(curves, across), yscale=_scale(curves, up))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    corner.axis("off")
    names = [curve.name.replace("$", "\\$") for curve in curves]
    corner.legend(panels[0].lines, names, loc="center", frameon=False, fontsize=11)
    figure.savefig(path, dpi=100)


def _scale(curves: Sequence[Curve], key: str) -> str:
    values = [point[key] for curve in curves for point in curve.points]
    return "log" if key in ("val_loss", "bytes") and min(values) > 0 else "linear"
