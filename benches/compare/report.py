"""Prints results as they come, and keeps count of the targets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .race import Result

# By panel and then by line, the seconds at each place.
Panels = dict[str, dict[str, dict[int, float]]]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float, digits: Callable[[float], str] = number) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{digits(seconds * scale)} {unit}"


def size(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count else "-"


@dataclass
class Report:
    met: int = 0
    missed: list[str] = field(default_factory=list)
    panels_by_cache: Panels = field(default_factory=dict)
    """Gathered over several rows, for one plot."""
    leads: dict[str, float] = field(default_factory=dict)
    """How many times as fast replaydb is, for the plot in the README."""
    _title: str = ""

    def heading(self, title: str) -> None:
        self._title = title
        print(f"\n{title}", flush=True)

    def note(self, text: str) -> None:
        print(f"  {text}", flush=True)

    def unmeasured(self, reason: str) -> None:
        """Counts as a miss, and lets the other rows run."""
        self.note(f"not measured: {reason}")
        self.missed.append(f"{self._title}: not measured")

    def results(self, *results: Result) -> None:
        for result in results:
            time = duration(result["seconds"]) if "seconds" in result.figures else ""
            memory, disk = size(result["memory"]), size(result["disk"])
            self.note(f"{result.label:<38}{time:>10}   private {memory:>12}   disk {disk:>12}")

    def ratio(
        self, what: str, value: float, *, least: float | None = None, most: float | None = None
    ) -> None:
        line = f"    {what:<56}{number(value):>8}"
        if least is not None or most is not None:
            is_met = (least is None or value >= least) and (most is None or value <= most)
            target = f"at most {most:g}" if least is None else f"at least {least:g}"
            line += f"   {target:<14}{'met' if is_met else 'MISSED'}"
            self.met += is_met
            self.missed += [] if is_met else [f"{self._title}: {what}"]
        print(line, flush=True)

    def times(
        self, a: Result, b: Result, *, least: float | None = None, most: float | None = None
    ) -> None:
        self.ratio(f"{a.label} / {b.label}", a["seconds"] / b["seconds"], least=least, most=most)

    def lead(self, work: str, peer: Result, ours: Result) -> None:
        """Of several games, the least counts."""
        name, lead = f"{work} ({peer.label})", peer["seconds"] / ours["seconds"]
        self.leads[name] = min(lead, self.leads.get(name, lead))

    def summary(self) -> None:
        if total := self.met + len(self.missed):
            print(f"\n{self.met} of {total} targets met", *self.missed, sep="\n  missed: ")
