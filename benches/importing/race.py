"""Runs a dataset's loaders and its imports in turns."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from compare.measure import disk_bytes, files, wake_memory
from compare.race import BenchmarkError

from .cases import Case
from .home import Home

THREADS = (1, 2)


@dataclass(frozen=True)
class Result:
    """Times are medians, in seconds."""

    loaders: dict[str, float]
    imports: dict[int, float]
    copy: float
    source_bytes: int
    database_bytes: int


def race(case: Case, home: Home, binary: Path, rounds: int) -> Result:
    source, database_bytes = home.dataset(case), 0
    loads: dict[str, list[float]] = {loader: [] for loader in case.loaders}
    imports: dict[int, list[float]] = {threads: [] for threads in THREADS}
    copies = []
    for path in files(source):
        path.read_bytes()
    with home.worker(case, "load", source) as worker, suppress(EOFError, BrokenPipeError):
        # Not counted, since libraries import more of themselves on first use.
        for loader in loads:
            _load(worker, loader)
        for _ in range(rounds):
            for loader, times in loads.items():
                times.append(_load(worker, loader))
            for threads, times in imports.items():
                seconds, database_bytes = _import(case, source, binary, threads, home.folder)
                times.append(seconds)
            copies.append(_copy(source, home.folder))
    return Result(
        {loader: statistics.median(times) for loader, times in loads.items()},
        {threads: statistics.median(times) for threads, times in imports.items()},
        statistics.median(copies),
        disk_bytes(source),
        database_bytes,
    )


def _load(worker: "subprocess.Popen[str]", loader: str) -> float:
    assert worker.stdin and worker.stdout
    wake_memory()
    os.write(worker.stdin.fileno(), f"{loader}\n".encode())
    if not (reply := worker.stdout.readline()):
        raise EOFError
    return float(reply)


def _copy(source: Path, disk: Path) -> float:
    """The floor: the source's bytes into one plain file, which is synced."""
    with tempfile.TemporaryFile(dir=disk, buffering=0) as copy:
        os.sync()
        wake_memory()
        start = time.perf_counter()
        for path in files(source):
            with path.open("rb", buffering=0) as original:
                shutil.copyfileobj(original, copy, 1 << 20)
        os.fsync(copy.fileno())
        return time.perf_counter() - start


def _import(case: Case, source: Path, binary: Path, threads: int, disk: Path) -> tuple[float, int]:
    """The time of the whole process, which ends with a durable commit, and the database's size."""
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        command = [binary, "import", Path(folder, "db"), source, "--threads", threads, "--json"]
        # Otherwise its commit would also wait for what others wrote or removed.
        os.sync()
        wake_memory()
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            raise BenchmarkError(f"the import of {case.name} failed: {done.stderr.strip()}")
        summary = json.loads(done.stdout)
        if (summary["episodes"], summary["steps"]) != (case.episodes, case.steps):
            raise BenchmarkError(f"the import of {case.name} gave wrong counts: {done.stdout}")
        return seconds, disk_bytes(Path(folder))
