"""Runs contestants in turns, each in its own process and folder."""

import json
import os
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .measure import private_bytes, wake_memory

BENCHES = Path(__file__).parent.parent
FRAMEWORKS, NEED_FRAMEWORKS = BENCHES.parent / "target" / "frameworks", ("dreamer", "jax")
# With glibc's defaults, the peers' frame batches spend nine tenths of their time in page faults.
_FOR_PEERS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# The modules whose work another build can do beside this one.
_REPLAYDB = (
    "replaydb",
    "cache",
    "dataloader",
    "growth",
    "video",
    "dataset",
    "recording",
    "editing",
)
# Seconds between looks at a contestant's memory. They are rarer while its time counts.
_WATCH_WARM_UP, _WATCH_TIMED = 0.004, 0.025

Figures = dict[str, float]


class BenchmarkError(Exception):
    pass


def offline(home: Path) -> dict[str, str]:
    """An environment that keeps the loaders of datasets off the network, and in `home`."""
    caches = {"HF_HOME": "", "HF_DATASETS_CACHE": "datasets", "HF_LEROBOT_HOME": "lerobot"}
    switches = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_GCE_CHECK": "true"}
    return switches | {name: str(home / "huggingface" / part) for name, part in caches.items()}


class Contestant:
    """`work` is "module.function", where `with_module.py` has the function."""

    def __init__(self, label: str, work: str, **settings: Any) -> None:
        self.label, self.settings = label, settings
        self.module, self.function = work.split(".")


@dataclass(frozen=True)
class Result:
    label: str
    figures: Figures
    """The median of each over the rounds; of private memory and disk, the largest."""

    def __getitem__(self, figure: str) -> float:
        return self.figures[figure]


@dataclass(frozen=True)
class Prepared:
    """Files that several contestants use. As a setting, it arrives as the path of their folder."""

    folders: dict[Path | None, Path]
    """Each build has written its own, since their formats may differ."""
    figures: Figures
    """Of this build's writing."""

    @property
    def disk(self) -> float:
        return self.figures["disk"]


class _Worker:
    """Linux keeps no peak of private memory, so it is sampled from here, free of the GIL."""

    def __init__(self, label: str, process: "subprocess.Popen[str]") -> None:
        self._label, self._process = label, process
        self._peak, self._interval = 0, _WATCH_WARM_UP

    def run_round(self) -> Figures:
        process, has_replied = self._process, False
        assert process.stdin and process.stdout
        wake_memory()
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b"\n")
        while not has_replied:
            has_replied = bool(select.select([process.stdout], [], [], self._interval)[0])
            self._peak = max(self._peak, private_bytes(process.pid))
        self._interval = _WATCH_TIMED
        if not (reply := process.stdout.readline()):
            raise BenchmarkError(f"{self._label} stopped with status {process.wait()}")
        figures: Figures = json.loads(reply)
        figures["memory"] = self._peak - figures.pop("memory after imports")
        return figures


@dataclass(frozen=True)
class Track:
    home: Path
    """For recordings, Reverb's environment and the contestants' files."""
    rounds: int
    steps: int
    """What stands for a million steps."""
    other_build: Path | None = None
    """A folder with another replaydb, which takes its turns beside this one."""

    def race(
        self,
        *contestants: Contestant,
        rounds: int | None = None,
        by: str = "seconds",
        fresh: bool = False,
    ) -> list[Result]:
        """One round warms up, and is not counted.

        The builds are compared `by` a figure. If `fresh`, each round has new processes.
        """
        twins = [each for each in contestants if self.other_build and each.module in _REPLAYDB]
        field = [*contestants, *twins]
        builds = [None] * len(contestants) + [self.other_build] * len(twins)
        with ExitStack() as stack:
            runners = [
                stack.enter_context(self._runner(each, build, fresh))
                for each, build in zip(field, builds, strict=True)
            ]
            rounds = 1 + (self.rounds if rounds is None else rounds)
            turns = [[run_round() for run_round in runners] for _ in range(rounds)]
        results = list(map(_summarise, field, zip(*(turns[1:] or turns), strict=True)))
        for twin, theirs in zip(twins, results[len(contestants) :], strict=True):
            ratio = results[contestants.index(twin)][by] / theirs[by]
            print(f"    {twin.label + ' / the other build':<56}{ratio:>8.2f}")
        return results[: len(contestants)]

    @contextmanager
    def prepared(self, work: str, **settings: Any) -> Iterator[Prepared]:
        """What one round of `work` leaves in its folder. It is deleted afterwards."""
        writer = Contestant(f"preparing {work}", work, **settings)
        with ExitStack() as stack:
            builds = dict.fromkeys([None, self.other_build])
            folders = {build: stack.enter_context(self.scratch()) for build in builds}
            written = [self._run_once(writer, build, folder) for build, folder in folders.items()]
            yield Prepared(folders, written[0])

    @contextmanager
    def _runner(
        self, contestant: Contestant, build: Path | None, fresh: bool
    ) -> Iterator[Callable[[], Figures]]:
        with self.scratch() as folder:
            if fresh:
                yield lambda: self._run_once(contestant, build, folder)
            else:
                with self._start(contestant, build, folder) as worker:
                    yield worker.run_round

    def _run_once(self, contestant: Contestant, build: Path | None, folder: Path) -> Figures:
        with self._start(contestant, build, folder) as worker:
            return worker.run_round()

    @contextmanager
    def _start(self, contestant: Contestant, build: Path | None, folder: Path) -> Iterator[_Worker]:
        python, environment, log = sys.executable, os.environ | offline(self.home), None
        if build:
            environment["PYTHONPATH"] = f"{build}{os.pathsep}{BENCHES}"
        if contestant.module == "reverb":
            # Its writers warn thousands of times a second.
            python, log = self._reverb_python(), (self.home / "reverb.log").open("w")
            environment |= {"PYTHONPATH": str(BENCHES), "TF_CPP_MIN_LOG_LEVEL": "3"}
        if contestant.module in NEED_FRAMEWORKS:
            paths = f"{environment['PYTHONPATH']}{os.pathsep}{FRAMEWORKS}"
            environment |= {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"}
        if contestant.module not in (*_REPLAYDB, "bounds"):
            environment |= _FOR_PEERS
        settings = json.dumps(contestant.settings, default=lambda files: str(files.folders[build]))
        work = [contestant.module, contestant.function, str(folder), settings]
        with (
            log or nullcontext(),
            subprocess.Popen(
                [python, "-m", "compare.worker", *work],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            ) as process,
        ):
            yield _Worker(contestant.label, process)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        # Not in the system's temporary folder, which may be in memory.
        with tempfile.TemporaryDirectory(dir=self.home) as folder:
            yield Path(folder)

    def kept(self, name: str, work: str, **settings: Any) -> str:
        """What one round of `work` leaves in its folder, unless an earlier run has left it."""
        path = self.home / "recordings" / name
        if not path.exists():
            print(f"writing {path}", file=sys.stderr)
            path.parent.mkdir(exist_ok=True)
            with self.scratch() as scratch:
                (partial := scratch / name).mkdir()
                self._run_once(Contestant(f"writing {name}", work, **settings), None, partial)
                partial.rename(path)
        return str(path)

    def recording(self, game: str) -> str:
        """Of a tenth of the steps."""
        steps = self.steps // 10
        return self.kept(f"{game}-{steps}", "ale.record", game=game, steps=steps)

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


def _summarise(contestant: Contestant, rounds: tuple[Figures, ...]) -> Result:
    def summary(name: str) -> float:
        values = [figures[name] for figures in rounds]
        return max(values) if name in ("memory", "disk") else statistics.median(values)

    return Result(contestant.label, {name: summary(name) for name in rounds[0]})
