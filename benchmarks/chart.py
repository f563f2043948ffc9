"""Draws each job's speed against the best peer's, with a panel for each network."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(results: dict[str, dict[str, float]], ours: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (title, speeds) in zip(panels, results.items(), strict=True):
        names, best = list(speeds)[::-1], max(x for name, x in speeds.items() if name != ours)
        shares = [speeds[name] / best for name in names]
        colours = ["#d95f02" if name == ours else "#9aa5b1" for name in names]
        bars = axes.barh([name.replace("`", "") for name in names], shares, color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title.replace("`", ""), xlim=(0, 1.3 * max(shares)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("updates a second on two CPU cores, against the best peer", size="medium")
    figure.savefig(path, dpi=110)
