"""What contestants share.

A contestant is a generator in one of the `with_*` modules. It sets itself up in an empty folder,
and then for each round does the work, checks the result, and yields how long the work took.
"""

import gc
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
# Seconds, or several figures by name.
Rounds = Iterator[float | dict[str, float]]

BATCH = 256
ALPHA, BETA = 0.6, 0.4
PAGE = 4096
_WOKEN_BYTES = 512 << 20


class WrongResultError(Exception):
    pass


def ensure(condition: Any, what: str) -> None:
    if not condition:
        raise WrongResultError(f"wrong {what}")


def once(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def per_call(work: Callable[[], object], seconds: float = 0.25) -> float:
    """The mean time of as many calls as fit in `seconds`."""
    calls, burst, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(burst):
            work()
        calls += burst
        burst = 1 + calls // 16
    return elapsed / calls


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in files(folder))


def flush(folder: Path, *, evict: bool = False) -> None:
    """Writes a folder's files out, so that the next contestant does not wait behind them."""
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fresh_files(folder: Path) -> Iterator[Path]:
    """One path, whose file is removed before each turn."""
    while True:
        (folder / "db").unlink(missing_ok=True)
        # Otherwise the next sync would also wait for the removal.
        os.sync()
        yield folder / "db"


def wake_memory() -> None:
    """Uses and frees memory, which the next contestant then gets.

    A virtual machine may hand free pages back to its host, and take a hundred times as long to get
    them again. Who met such pages would depend on the order of the turns.
    """
    # Otherwise it would push files out of the page cache.
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE") > 4 * _WOKEN_BYTES:
        np.ones(_WOKEN_BYTES, np.uint8)


def process_figure(file: str, *names: str, process: int | str = "self") -> int:
    """The sum of the named lines of a file in /proc."""
    lines = Path("/proc", str(process), file).read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.partition(":")[0] in names)


def private_bytes(process: int | str = "self") -> int:
    """Resident memory without the pages of mapped files, which are shared and can be reclaimed."""
    return 1024 * process_figure("status", "RssAnon", "RssShmem", process=process)


def mapped_bytes(folder: Path) -> int:
    """The resident pages of a folder's files that this process has mapped."""
    pattern = rf" {re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def bytes_from_disk() -> int:
    return process_figure("io", "read_bytes")


def evict(folder: Path) -> None:
    gc.collect()
    ensure(not mapped_bytes(folder), "setup: a mapped file cannot leave the page cache")
    flush(folder, evict=True)


def once_cold(folder: Path, work: Callable[[], object], least_read: float) -> float:
    """Times work on files that are not in the page cache, which on tmpfs they always are."""
    evict(folder)
    before = bytes_from_disk()
    seconds = once(work)
    ensure(bytes_from_disk() - before >= least_read, "setup: the files were cached")
    return seconds
