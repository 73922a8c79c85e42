"""Measurements without targets: how cost grows, and a whole training loop."""

from . import plots
from .frames import FRAME_BYTES
from .race import Contestant, Track
from .report import Report, duration, number
from .rows import entries
from .vectors import NARROW, WIDE, sized_for

_PEERS = {
    "uniform": "cpprb",
    "prioritized": "cpprb",
    "slices": "torchrl",
    "checkpoint": "torchrl",
    "resume": "torchrl",
}
_CACHED_PERCENTAGES = [100, 90, 50, 10, 1]
# Room for the unsealed rows and the final values.
_CACHE_MARGIN = 1.03


def scaling(track: Track, report: Report) -> None:
    panels: plots.Panels = {}
    for work, peer in _PEERS.items():
        for steps in (track.steps // 10, track.steps, track.steps * 10, track.steps * 100):
            narrow = ", of 16 bytes" * (sized_for(steps) is NARROW and work != "slices")
            report.heading(f"{work} at {steps:,} steps{narrow}")
            # TorchRL saves and loads its tree as a Python list, which at this size fits no memory.
            has_peer = steps <= 10_000_000 or work not in ("checkpoint", "resume")
            contestants = entries(work, "replaydb", *[peer] * has_peer, steps=steps)
            ours, *others = track.race(*contestants, rounds=min(track.rounds, 5))
            report.results(ours, *others)
            for other in others:
                report.times(other, ours)
            for result in (ours, *others):
                panels.setdefault(work, {}).setdefault(result.label, {})[steps] = result["seconds"]
    plots.draw(panels, "steps in the table", track.home / "scaling.svg")


def _decoded_bytes(track: Track, **frames: object) -> float:
    """What frames take in the cache: the memory with all of them there, less that with none."""
    caches = (Contestant("", "replaydb.frames", cache_bytes=size, **frames) for size in (2**40, 0))
    whole, none = track.race(*caches, rounds=0)
    return max(whole["memory"] - none["memory"], 0)


def cache(track: Track, report: Report) -> None:
    atari = {"steps": track.steps, "recording": track.recording("MsPacman")}
    noisy = {**atari, "steps": track.steps // 10, "noise": True}
    tables: list[tuple[str, str, dict[str, object], float]] = [
        ("vectors", "uniform", {"steps": track.steps}, track.steps * WIDE.step_bytes),
        ("Atari frames", "frames", atari, _decoded_bytes(track, **atari)),
        ("noisy frames", "frames", noisy, track.steps // 10 * FRAME_BYTES),
    ]
    panels: plots.Panels = {}
    for name, work, settings, size in tables:
        report.heading(f"{name}, which take {size / 2**20:,.0f} MiB in the cache")
        budgets = {p: int(size * _CACHE_MARGIN * p / 100) for p in _CACHED_PERCENTAGES}
        *ours, peer = track.race(
            *(
                Contestant(f"{percent}% cached", f"replaydb.{work}", cache_bytes=budget, **settings)
                for percent, budget in budgets.items()
            ),
            *entries(work, "cpprb", **settings),
        )
        report.results(*ours, peer)
        for result in ours:
            report.times(result, peer)
        panels[name] = {
            "replaydb": {p: result["seconds"] for p, result in zip(budgets, ours, strict=True)},
            "cpprb, all in memory": dict.fromkeys(budgets, peer["seconds"]),
        }
    plots.draw(panels, "% of the table in the cache", track.home / "cache.svg")


def training(track: Track, report: Report) -> None:
    capacity = track.steps // 10
    report.heading(f"Stable-Baselines3's DQN on Breakout, with a full buffer of {capacity:,} steps")
    ours, own = track.race(
        Contestant("replaydb", "sb3.train", capacity=capacity, with_replaydb=True),
        Contestant("its own buffer", "sb3.train", capacity=capacity, with_replaydb=False),
        rounds=min(track.rounds, 5),
    )
    report.results(ours, own)
    for figure, what in [("seconds", "training"), ("filling", "random play, measured once")]:
        rates = f"{number(1 / ours[figure])} / {number(1 / own[figure])}"
        report.ratio(f"steps/s of {what}: {rates}", own[figure] / ours[figure])
    saves = f"{duration(own['saving'])} / {duration(ours['saving'])}"
    report.ratio(f"a save, its own / replaydb's: {saves}", own["saving"] / ours["saving"])
    report.ratio("memory, its own / replaydb's", own["memory"] / ours["memory"])
