"""Runs contestants in turns, each in its own process and folder."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).parent.parent
# With glibc's defaults, the peers' frame batches spend nine tenths of their time in page faults.
_FOR_PEERS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class BenchmarkError(Exception):
    pass


class Contestant:
    """`work` is "module.function", where `with_module.py` has the function."""

    def __init__(self, label: str, work: str, **settings: Any) -> None:
        self.label, self.settings = label, settings
        self.module, self.function = work.split(".")


@dataclass(frozen=True)
class Result:
    label: str
    figures: dict[str, float]
    """The median of each over the rounds; of memory and disk, the largest."""

    def __getitem__(self, figure: str) -> float:
        return self.figures[figure]


@dataclass(frozen=True)
class Track:
    home: Path
    """For recordings, Reverb's environment and the contestants' files."""
    rounds: int
    steps: int
    """What stands for a million steps."""
    other_build: Path | None = None
    """A folder with another replaydb, which takes its turns beside this one."""

    def race(self, *contestants: Contestant, rounds: int | None = None) -> list[Result]:
        """One round warms up, and is not counted."""
        twins = [each for each in contestants if self.other_build and each.module == "replaydb"]
        field = [*contestants, *twins]
        builds = [None] * len(contestants) + [self.other_build] * len(twins)
        with ExitStack() as stack:
            workers = [stack.enter_context(each) for each in map(self._start, field, builds)]
            rounds = 1 + (self.rounds if rounds is None else rounds)
            turns = [list(map(_run_round, field, workers)) for _ in range(rounds)]
        results = list(map(_summarise, field, zip(*(turns[1:] or turns), strict=True)))
        for twin, theirs in zip(twins, results[len(contestants) :], strict=True):
            ratio = results[contestants.index(twin)]["seconds"] / theirs["seconds"]
            print(f"    {twin.label + ' / the other build':<56}{ratio:>8.2f}")
        return results[: len(contestants)]

    @contextmanager
    def _start(
        self, contestant: Contestant, build: Path | None
    ) -> Iterator["subprocess.Popen[str]"]:
        python, environment = sys.executable, dict(os.environ)
        if build:
            environment["PYTHONPATH"] = f"{build}{os.pathsep}{BENCHES}"
        if contestant.module == "reverb":
            python = self._reverb_python()
            environment |= {"PYTHONPATH": str(BENCHES), "TF_CPP_MIN_LOG_LEVEL": "3"}
        if contestant.module not in ("replaydb", "bounds"):
            environment |= _FOR_PEERS
        with self.scratch() as folder:
            work = [contestant.module, contestant.function, folder, json.dumps(contestant.settings)]
            with subprocess.Popen(
                [python, "-m", "compare.worker", *map(str, work)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                text=True,
            ) as worker:
                yield worker

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        # Not in the system's temporary folder, which may be in memory.
        with tempfile.TemporaryDirectory(dir=self.home) as folder:
            yield Path(folder)

    def recording(self, game: str) -> str:
        """Records a tenth of the steps, unless an earlier run has."""
        steps = self.steps // 10
        path = self.home / "recordings" / f"{game}-{steps}"
        if not (path / "ends.npy").exists():
            print(f"recording {steps:,} frames of {game}", file=sys.stderr)
            command = [sys.executable, "-m", "compare.record", game, str(steps), str(path)]
            subprocess.run(command, check=True)
        return str(path)

    def _reverb_python(self) -> str:
        wanted, folder = BENCHES / "requirements-reverb.txt", self.home / "reverb"
        python, installed = str(folder / "bin" / "python"), folder / "installed.txt"
        if not installed.exists() or installed.read_text() != wanted.read_text():
            base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
            if base is None:
                raise BenchmarkError("Reverb needs Python 3.11; put python3.11 on the PATH")
            print("installing Reverb", file=sys.stderr)
            subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
            install = ["install", "--quiet", "--disable-pip-version-check", "-r", str(wanted)]
            subprocess.run([python, "-m", "pip", *install], check=True)
            shutil.copy(wanted, installed)
        return python


def _run_round(contestant: Contestant, worker: "subprocess.Popen[str]") -> dict[str, float]:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        os.write(worker.stdin.fileno(), b"\n")
    if not (reply := worker.stdout.readline()):
        raise BenchmarkError(f"{contestant.label} stopped with status {worker.wait()}")
    figures: dict[str, float] = json.loads(reply)
    return figures


def _summarise(contestant: Contestant, rounds: tuple[dict[str, float], ...]) -> Result:
    def summary(name: str) -> float:
        values = [figures[name] for figures in rounds]
        return max(values) if name in ("memory", "disk") else statistics.median(values)

    return Result(contestant.label, {name: summary(name) for name in rounds[0]})
