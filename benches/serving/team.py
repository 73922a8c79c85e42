"""One system's processes, which stay alive between rounds, and the measuring of a round."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compare.measure import wake_memory
from compare.race import _FOR_PEERS, BENCHES, BenchmarkError, Track

Figures = dict[str, float]
# For queues to reach the lengths that they will keep.
_SETTLING_SECONDS = 0.2


class Process:
    """Calls the methods of `worker.Worker`."""

    def __init__(self, name: str, process: "subprocess.Popen[str]", log: Path) -> None:
        self._name, self._process, self._log = name, process, log

    def send(self, method: str, **arguments: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{json.dumps([method, arguments])}\n".encode())

    def receive(self) -> Any:
        assert self._process.stdout
        if not (reply := self._process.stdout.readline()):
            status = self._process.wait()
            raise BenchmarkError(f"{self._name} stopped with status {status}; see {self._log}")
        return json.loads(reply)

    def call(self, method: str, **arguments: Any) -> Any:
        self.send(method, **arguments)
        return self.receive()


@dataclass(frozen=True)
class Load:
    """Clients that write to one table or read it, as threads in some of a team's processes."""

    work: str
    table: str
    clients: int
    processes: tuple[int, ...]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Rates:
    """Each is per second."""

    inserted: float
    """As the server counted them, so without those that are still on their way."""
    server_cpu: float
    by_client: list[list[float]]
    """For each load."""


class Team:
    def __init__(self, name: str, track: Track, host: Process, others: list[Process]) -> None:
        self.name, self._track, self._host, self._others = name, track, host, others
        self._place: dict[str, Any] = {}

    @contextmanager
    def serving(self, shape: list[int], capacities: dict[str, int]) -> Iterator[None]:
        with self._track.scratch() as folder:
            address = self._host.call("serve", folder=str(folder), capacities=capacities)
            self._place = {"address": address, "shape": shape}
            yield
            self._host.call("stop_serving")

    def fill(self, table: str, count: int, batch: int) -> None:
        load = Load("write", table, 2, (0, 1), {"batch": batch, "most": count // 2})
        with self._running([load], "wait"):
            pass

    def measure(self, seconds: float, *loads: Load) -> Rates:
        """Over a time in which all clients are at work, so neither starting nor stopping counts."""
        wake_memory()
        with self._running(loads, "stop") as groups:
            time.sleep(_SETTLING_SECONDS)
            processes = [process for group in groups for process in group]
            before = self._totals(loads[0].table, processes)
            time.sleep(seconds)
            after = self._totals(loads[0].table, processes)
        rates = (
            [(new - old) / (end - start) for old, new in zip(first, last, strict=True)]
            for (start, first), (end, last) in zip(before, after, strict=True)
        )
        inserted, server_cpu = next(rates)
        by_client = [[rate for _ in group for rate in next(rates)] for group in groups]
        return Rates(inserted, server_cpu, by_client)

    def _totals(self, table: str, processes: list[Process]) -> list[tuple[float, list[float]]]:
        self._host.send("server_totals", table=table)
        for process in processes:
            process.send("client_totals")
        return [process.receive() for process in [self._host, *processes]]

    def _inserted(self, table: str) -> int:
        return int(self._host.call("server_totals", table=table)[1][0])

    @contextmanager
    def _running(self, loads: Sequence[Load], ending: str) -> Iterator[list[list[Process]]]:
        """All loads are on one table, which must get each item that is written exactly once."""
        expected, first = self._inserted(loads[0].table), 0
        groups = [[self._others[n] for n in load.processes[: load.clients]] for load in loads]
        processes = [process for group in groups for process in group]
        for load, group in zip(loads, groups, strict=True):
            settings = {"work": load.work, "table": load.table, **self._place, **load.settings}
            for offset, process in enumerate(group):
                numbers = range(first + offset, first + load.clients, len(group))
                process.send("start", numbers=list(numbers), **settings)
            first += load.clients
        for process in processes:
            process.receive()
        yield groups
        for process in processes:
            process.send(ending)
        for load, group in zip(loads, groups, strict=True):
            count = sum(process.receive() for process in group)
            expected += count if load.work == "write" else 0
        if (inserted := self._inserted(loads[0].table)) != expected:
            raise BenchmarkError(f"{self.name} has had {inserted} items, not {expected}")


@contextmanager
def start_team(name: str, track: Track) -> Iterator[Team]:
    """A process for the server, and three for clients."""
    with ExitStack() as stack:
        python, environment = sys.executable, dict(os.environ)
        if name == "reverb":
            environment |= _FOR_PEERS | {"PYTHONPATH": str(BENCHES.resolve())}
            python, environment["TF_CPP_MIN_LOG_LEVEL"] = track._reverb_python(), "3"
        log = track.home / f"serving-{name}.log"
        messages = stack.enter_context(log.open("w"))

        def start() -> Process:
            process = subprocess.Popen(
                [python, "-m", "serving.worker", name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=messages,
                env=environment,
                text=True,
            )
            return Process(name, stack.enter_context(process), log)

        yield Team(name, track, start(), [start() for _ in range(3)])


def medians(rounds: int, contestants: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """The contestants take turns."""
    turns = [{label: run() for label, run in contestants.items()} for _ in range(rounds)]
    return {
        label: {name: statistics.median(turn[label][name] for turn in turns) for name in figures}
        for label, figures in turns[0].items()
    }
