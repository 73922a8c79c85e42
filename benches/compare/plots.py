"""Times on logarithmic axes, a panel for each workload."""

from pathlib import Path

from .report import Panels, duration


def _short(count: int) -> str:
    scale, suffix = (10**6, "M") if count >= 10**6 else (1000, "k") if count >= 1000 else (1, "")
    return f"{count / scale:g}{suffix}"


def draw(panels: Panels, across: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(2.4 * len(panels), 2.9), layout="constrained")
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
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nplotted in {path}")
