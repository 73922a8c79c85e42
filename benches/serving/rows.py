"""What is measured, and the tables that are printed."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from compare.race import Track
from compare.report import duration, number

from .team import Figures, Load, Team, medians, start_team

PAYLOADS = {"400B": 400, "4kB": 4000, "40kB": 40_000, "400kB": 400_000}
CLIENTS = (1, 8, 64)
_ACTOR_RATE = 300
_TARGETS = {"Ray": 10, "Reverb": 2}


@dataclass(frozen=True)
class Bench:
    track: Track
    ours: Team
    socket: Team
    reverb: Team
    scale: float
    """Of the tables' sizes and the rounds' lengths."""

    def scaled(self, items: int) -> int:
        return max(16, round(items * self.scale))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def actors_and_learner(bench: Bench, rounds: int) -> bool:
    """Returns whether the targets are met."""

    def run(team: Team, streams: int) -> Figures:
        actors = Load("write", "steps", 2, (0, 1), {"batch": 32, "rate": _ACTOR_RATE})
        learner = Load("read", "steps", 1, (2,), {"batch": 64, "streams": streams})
        pushed, [pulled] = team.measure(2.5 * bench.scale, actors, learner).by_client
        return {"samples": pulled, "slower": min(pushed), "faster": max(pushed)}

    with ExitStack() as stack:
        ray, capacity = stack.enter_context(start_team("ray", bench.track)), bench.scaled(5000)
        for team in (bench.ours, bench.socket, ray, bench.reverb):
            stack.enter_context(team.serving([2, 4, 56, 56], {"steps": capacity}))
            team.fill("steps", capacity, 32)
        contestants = {
            "replaydb": partial(run, bench.ours, 1),
            "replaydb, socket only": partial(run, bench.socket, 1),
            "Ray actor, LZ4, 4 pullers": partial(run, ray, 4),
            "Reverb, `tf.data`, 1 stream": partial(run, bench.reverb, 1),
            "Reverb, `tf.data`, 4 streams": partial(run, bench.reverb, 4),
        }
        results = medians(rounds, contestants)

    rates = {label: figures["samples"] for label, figures in results.items()}
    print_head("System", "Samples/s", f"Each actor's items/s, of {_ACTOR_RATE}")
    for label, figures in results.items():
        actors = f"{number(figures['slower'])}, {number(figures['faster'])}"
        print_row(label, number(rates[label]), actors)
    print_head("replaydb over the best of", "Ratio", "Target", "Result")
    verdicts = []
    for peer, target in _TARGETS.items():
        ratio = _over(rates["replaydb"], max(rates[label] for label in rates if peer in label))
        verdicts.append(ratio >= target)
        print_row(peer, f"{number(ratio)}x", f"{target}x", "met" if verdicts[-1] else "MISSED")
    return all(verdicts)


def _over(top: float, bottom: float) -> float:
    """A round that is scaled down can be too short for anything to happen."""
    return top / bottom if bottom else math.inf


def _cell(bench: Bench, team: Team, load: Load) -> Figures:
    rates = team.measure(bench.scale, load)
    rate = rates.inserted if load.work == "write" else sum(rates.by_client[0])
    return {"rate": rate, "cpu": _over(rates.server_cpu, rate)}


def _matrix_rows(bench: Bench, name: str, rounds: int) -> None:
    size = PAYLOADS[name]
    # Writers have a ring of their own, so that readers find both systems equally full. It takes
    # longer to turn over than replaydb does to commit, so all that is written reaches the disk.
    capacities = {
        "written": bench.scaled(min(1_000_000, 800_000_000 // size)),
        "read": bench.scaled(min(10_000, 400_000_000 // size)),
    }
    # What 64 clients have under way must be little beside what passes in a round.
    held, batch = (min(most, 1_600_000 // size) for most in (1024, 64))
    with ExitStack() as stack:
        for team in (bench.ours, bench.socket, bench.reverb):
            stack.enter_context(team.serving([size // 4], capacities))
            team.fill("read", capacities["read"], held)

        def compare(load: Load, theirs: Load, teams: dict[str, Team]) -> None:
            turns = {label: partial(_cell, bench, team, load) for label, team in teams.items()}
            results = medians(rounds, turns | {"peer": partial(_cell, bench, bench.reverb, theirs)})
            for label in teams:
                rates = [results[side]["rate"] for side in (label, "peer")]
                costs = [duration(results[side]["cpu"]) for side in (label, "peer")]
                ratio, megabytes = f"{number(_over(*rates))}x", number(rates[0] * size / 1e6)
                figures = [*map(number, rates), ratio, megabytes, *costs]
                print_row(name, label, str(load.clients), *figures)

        for clients in CLIENTS:
            load = Load("write", "written", clients, (0, 1), {"batch": held})
            # Reverb gains from many items in flight in all, beyond which it only has a backlog.
            in_flight = min(held, 1024 // clients)
            compare(load, replace(load, settings={"batch": in_flight}), {"Insert": bench.ours})
        for clients in CLIENTS if size == min(PAYLOADS.values()) else ():
            # A writer of Reverb's always sends in the background, and has nothing like this.
            load = Load("write", "written", clients, (0, 1), {"batch": 1})
            alone = medians(rounds, {"ours": partial(_cell, bench, bench.ours, load)})["ours"]
            rate, cost = alone["rate"], duration(alone["cpu"])
            figures = [number(rate), "", "", number(rate * size / 1e6), cost, ""]
            print_row(name, "Insert, unbatched", str(clients), *figures)
        for clients in CLIENTS:
            load = Load("read", "read", clients, (0, 1), {"batch": batch})
            label = f"Sample, {batch} a batch"
            compare(load, load, {label: bench.ours, f"{label}, socket only": bench.socket})


def matrix(bench: Bench, payloads: list[str], rounds: int) -> None:
    rates = ["replaydb, steps/s", "Reverb", "Ratio", "replaydb, MB/s"]
    print_head("Payload", "Work", "Clients", *rates, "Its server's CPU a step", "Reverb's")
    for name in payloads:
        _matrix_rows(bench, name, rounds)
