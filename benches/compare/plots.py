"""The plots of the docs, on logarithmic axes."""

from pathlib import Path
from typing import TYPE_CHECKING

from .report import Panels, duration, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _short(count: int) -> str:
    scale, suffix = (10**6, "M") if count >= 10**6 else (1000, "k") if count >= 1000 else (1, "")
    return f"{count / scale:g}{suffix}"


def _figure(width: float, height: float) -> "Figure":
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: "Figure", path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nplotted in {path}")


def draw_leads(leads: dict[str, float], path: Path) -> None:
    figure = _figure(7, 0.8 + 0.27 * len(leads))
    axes, works = figure.subplots(), sorted(leads, key=leads.__getitem__)
    colours = ["C0" if leads[work] >= 1 else "C3" for work in works]
    bars = axes.barh(works, [leads[work] - 1 for work in works], left=1, color=colours)
    axes.bar_label(bars, [f"{number(leads[work])}x" for work in works], padding=3)
    axes.set(xscale="log", xlim=(0.3, 3 * max(leads.values())))
    axes.set_xlabel("How many times as fast replaydb is, from Python")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def draw(panels: Panels, across: str, path: Path) -> None:
    """Times, with a panel for each workload."""
    figure = _figure(2.4 * len(panels), 2.9)
    [row] = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for label, points in lines.items():
            style = "o-C0" if label == "replaydb" else "s--C7"
            axes.loglog(list(points), list(points.values()), style, label=label, markersize=4)
        places = list(lines["replaydb"])
        seconds = [value for points in lines.values() for value in points.values()]
        axes.set(title=title, xlabel=across, ylim=(min(seconds) / 3, max(seconds) * 10))
        axes.set_xticks(places, [_short(place) for place in places])
        axes.yaxis.set_major_formatter(lambda value, _: duration(value, "{:g}".format))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, loc="upper left")
    _save(figure, path)
