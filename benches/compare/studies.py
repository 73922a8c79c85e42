"""Measurements beside the rows: how cost grows, and whole training loops."""

from . import plots
from .race import FRAMEWORKS, NEED_FRAMEWORKS, Contestant, Track
from .report import Panels, Report, duration, number
from .rows import entries
from .vectors import NARROW, sized_for

_PEERS = {
    "uniform": "cpprb",
    "prioritized": "cpprb",
    "slices": "torchrl",
    "checkpoint": "torchrl",
    "resume": "torchrl",
}


def scaling(track: Track, report: Report) -> None:
    panels: Panels = {}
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
    report.ratio("private memory, its own / replaydb's", own["memory"] / ours["memory"])


def trainers(track: Track, report: Report) -> None:
    def race(title: str, work: str, **settings: float) -> None:
        report.heading(title)
        if work.partition(".")[0] in NEED_FRAMEWORKS and not FRAMEWORKS.is_dir():
            report.unmeasured("scripts/test-frameworks has not installed JAX and DreamerV3")
            return
        ours, own = track.race(
            Contestant("replaydb", work, with_replaydb=True, **settings),
            Contestant("its own buffer", work, with_replaydb=False, **settings),
        )
        report.results(ours, own)
        report.times(own, ours, least=1)

    tenth = track.steps // 10
    race("A step of SB3's DQN with hindsight, on 15 bits", "sb3.hindsight", capacity=tenth // 5)
    race("A step of TorchRL's prioritized DQN, on CartPole", "torchrl_dqn.train", capacity=tenth)
    race("An update of a value function in JAX, on vectors", "jax.train", steps=track.steps)
    for seconds in (0.05, 0.0):
        title = f"An update of DreamerV3, with {1e3 * seconds:g} ms on a simulated accelerator"
        race(title, "dreamer.train", capacity=tenth // 2, device_seconds=seconds)
