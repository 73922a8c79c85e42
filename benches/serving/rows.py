"""What is measured, and the tables that are printed."""

import math
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from compare.race import Track
from compare.report import duration, number

from .team import Figures, Load, Team, medians

PAYLOADS = {"400 B": 400, "4 kB": 4000, "40 kB": 40_000, "400 kB": 400_000}
CLIENTS = (1, 8, 64)
_ACTOR_RATE = 300
# What 64 clients have under way must be little beside what passes in a round.
_MOST_BYTES_AT_ONCE = 1_600_000


@dataclass(frozen=True)
class Bench:
    track: Track
    ours: Team
    socket: Team
    reverb: Team
    bare: Team
    rounds: int
    scale: float
    """Of the tables' sizes and the rounds' lengths."""

    def scaled(self, items: int) -> int:
        return max(16, round(items * self.scale))


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_head(*columns: str) -> None:
    print()
    _print_row(*columns)
    print("|---" * len(columns) + "|")


def _over(top: float, bottom: float) -> float:
    """A round that is scaled down can be too short for anything to happen."""
    return top / bottom if bottom else math.inf


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def actors_and_learner(bench: Bench) -> bool:
    """Row 11. Each of these functions returns whether its targets are met."""

    def run(team: Team, streams: int) -> Figures:
        actors = Load("write", "steps", 2, (0, 1), {"batch": 32, "rate": _ACTOR_RATE})
        learner = Load("read", "steps", 1, (2,), {"batch": 64, "streams": streams})
        pushed, [pulled] = team.measure(2.5 * bench.scale, actors, learner).by_client
        return {"samples": pulled, "pushed": min(pushed)}

    with ExitStack() as stack:
        for team in (bench.ours, bench.socket, bench.bare, bench.reverb):
            stack.enter_context(team.serving([2, 4, 56, 56], {"steps": bench.scaled(5000)}))
            team.fill("steps", bench.scaled(5000), 32)
        contestants = {
            "replaydb, shared memory": partial(run, bench.ours, 1),
            "replaydb, socket": partial(run, bench.socket, 1),
            "A plain socket": partial(run, bench.bare, 1),
            "Reverb, 1 stream": partial(run, bench.reverb, 1),
            "Reverb, 4 streams": partial(run, bench.reverb, 4),
        }
        results = medians(bench.rounds, contestants)

    best = max(figures["samples"] for label, figures in results.items() if "Reverb" in label)
    targets, verdicts = {"replaydb, shared memory": 4, "replaydb, socket": 2}, []
    _print_head("System", "Samples/s", "The slower actor's items/s", "Over Reverb", "Target")
    for label, figures in results.items():
        ratio, target = _over(figures["samples"], best), targets.get(label, 0)
        verdicts.append(ratio >= target)
        verdict = f"{target}, {_verdict(verdicts[-1])}" if target else ""
        _print_row(label, *map(number, [figures["samples"], figures["pushed"], ratio]), verdict)
    return all(verdicts)


def _cell(bench: Bench, team: Team, load: Load) -> Figures:
    rates = team.measure(bench.scale, load)
    rate = rates.inserted if load.work == "write" else sum(rates.by_client[0])
    return {"rate": rate, "cpu": _over(rates.server_cpu, rate)}


def _plain_file(bench: Bench, path: Path, size: int) -> Figures:
    """Items a second that reach the disk, with a sync where a client of replaydb's commits."""
    piece, syncs = os.urandom(1 << 20), max(1, round(12 * bench.scale))
    with path.open("r+b", buffering=0) as file:
        start = time.perf_counter()
        for _ in range(syncs):
            file.writelines([piece] * 64)
            os.fdatasync(file.fileno())
        return {"rate": file.tell() / size / (time.perf_counter() - start)}


def _inserts_of(bench: Bench, name: str, batch: int) -> bool:
    size, verdicts = PAYLOADS[name], []
    # Large steps are written to the file long before so many have followed them.
    capacity = bench.scaled(min(200_000, 800_000_000 // size))
    with ExitStack() as stack:
        for team in (bench.ours, bench.reverb, bench.bare):
            stack.enter_context(team.serving([size // 4], {"written": capacity}))
        # Each has its memory and its file from the start, as for most of a run.
        for team in (bench.ours, bench.reverb) if batch > 1 else ():
            team.fill("written", 2 * capacity, batch)
        (plain := stack.enter_context(bench.track.scratch()) / "plain").touch()
        _plain_file(bench, plain, size)
        for clients in CLIENTS:
            load = Load("write", "written", clients, (0, 1), {"batch": batch})
            # Reverb's writers always send in the background. It gains from many items in flight
            # in all, beyond which it only has a backlog.
            in_flight = min(_MOST_BYTES_AT_ONCE // size, 1024 // clients)
            theirs = replace(load, settings={"batch": in_flight})
            contestants = [
                partial(_cell, bench, bench.ours, load),
                partial(_cell, bench, bench.reverb, theirs),
                partial(_cell, bench, bench.bare, load)
                if batch == 1
                else partial(_plain_file, bench, plain, size),
            ]
            labelled = dict(zip(("ours", "reverb", "floor"), contestants, strict=True))
            results = medians(bench.rounds, labelled)
            ours, reverb, floor = (figures["rate"] for figures in results.values())
            target = reverb if batch == 1 else min(reverb, 0.8 * floor)
            verdicts.append(ours >= target)
            rates = map(number, [ours, reverb, _over(ours, reverb), floor, _over(ours, floor)])
            cpu, verdict = duration(results["ours"]["cpu"]), _verdict(verdicts[-1])
            _print_row(name, str(batch), str(clients), *rates, cpu, verdict)
    return all(verdicts)


def inserts(bench: Bench) -> bool:
    """Row 11b. The floor of single calls is a plain socket, and of the others a plain file."""
    rates = ["Steps/s", "Reverb", "Over it", "The floor", "Over it"]
    _print_head("Step", "`write_batch`", "Clients", *rates, "Server's CPU a step", "Target")
    batched = [(name, min(1024, _MOST_BYTES_AT_ONCE // size)) for name, size in PAYLOADS.items()]
    return all([_inserts_of(bench, *case) for case in [("400 B", 1), *batched]])


def samples(bench: Bench) -> bool:
    """It has no target."""
    rates = ["Steps/s", "Over Reverb", "Socket only", "Over Reverb"]
    _print_head("Step", "Batch", "Clients", *rates, "Server's CPU a step, by socket")
    teams = {"ours": bench.ours, "socket": bench.socket, "reverb": bench.reverb}
    for name, size in PAYLOADS.items():
        count = bench.scaled(min(10_000, 400_000_000 // size))
        batch = min(64, _MOST_BYTES_AT_ONCE // size)
        with ExitStack() as stack:
            for team in teams.values():
                stack.enter_context(team.serving([size // 4], {"read": count}))
                team.fill("read", count, batch)
            for clients in CLIENTS:
                load = Load("read", "read", clients, (0, 1), {"batch": batch})
                turns = {label: partial(_cell, bench, team, load) for label, team in teams.items()}
                results = medians(bench.rounds, turns)
                ours, socket, reverb = (figures["rate"] for figures in results.values())
                figures = map(number, [ours, _over(ours, reverb), socket, _over(socket, reverb)])
                cpu = duration(results["socket"]["cpu"])
                _print_row(name, str(batch), str(clients), *figures, cpu)
    return True
