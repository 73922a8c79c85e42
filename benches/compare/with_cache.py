"""replaydb with a cache that is a share of its file."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import replaydb

from .frames import DEPTH, STACKS, Frames
from .measure import (
    BATCH,
    PAGE,
    Array,
    Rounds,
    bytes_from_disk,
    disk_bytes,
    ensure,
    evict,
    flush,
    per_call,
)
from .vectors import WIDE
from .with_replaydb import check_stacks, write

# Drawing three times the steps meets 95% of them, and every page.
_WARM_UP_PASSES = 3
# A build that needs longer reads much more than a row at a time, and so is warm by then too.
_WARM_UP_SECONDS = 10
# So few rows are drawn from a cold file that hardly any shares a page with an earlier one.
_PAGES_PER_COLD_ROW = 50
_OPENS_PER_ROUND = 5
_ATTEMPTS = 3


def write_vectors(folder: Path, steps: int) -> Rounds:
    return write(folder, WIDE.blocks(steps))


def write_frames(folder: Path, steps: int, recording: str, noise: bool) -> Rounds:
    return write(folder, Frames(recording, noise).pieces(steps))


def _share(source: str, percent: int) -> int:
    return disk_bytes(Path(source)) * percent // 100


def _read_through(path: Path) -> Path:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass
    return path


def _in_page_cache(folder: Path, source: str, percent: int | None) -> replaydb.Table:
    """Without a share it is a reader. With one it is a writer, and so needs its own copy."""
    if percent is None:
        return replaydb.open(_read_through(Path(source, "db")), readonly=True).table()
    shutil.copyfile(Path(source, "db"), folder / "db")
    flush(folder)
    return replaydb.open(_read_through(folder / "db"), cache_bytes=_share(source, percent)).table()


def _warm_batches(
    table: replaydb.Table,
    sample: Callable[[], replaydb.Batch[Array]],
    check: Callable[[replaydb.Batch[Array]], object],
    batches_per_pass: int,
) -> Rounds:
    deadline = time.monotonic() + _WARM_UP_SECONDS
    for _ in range(_WARM_UP_PASSES * batches_per_pass):
        sample()
        if time.monotonic() > deadline:
            break
    while True:
        check(sample())
        # Some systems drop pages that lie idle during the others' turns.
        for _ in range(_ATTEMPTS):
            before = bytes_from_disk()
            seconds = per_call(sample)
            if is_warm := bytes_from_disk() - before < 1 << 20:
                break
            _read_through(Path(table.database.path))
        ensure(is_warm, "setup: the page cache has lost the file")
        yield seconds


def uniform(folder: Path, source: str, percent: int | None = None) -> Rounds:
    table = _in_page_cache(folder, source, percent)
    sampler = table.sampler(seed=0)
    yield from _warm_batches(table, lambda: sampler.sample(BATCH), WIDE.check, len(table) // BATCH)


def frames(folder: Path, source: str, percent: int, recording: str, noise: bool) -> Rounds:
    table, data = _in_page_cache(folder, source, percent), Frames(recording, noise)
    sampler = table.sampler(frame_stack=DEPTH)
    yield from _warm_batches(
        table,
        lambda: sampler.sample(STACKS),
        lambda batch: check_stacks(data, batch),
        len(table) // (STACKS * DEPTH),
    )


def cold_rows(_: Path, source: str, percent: int) -> Rounds:
    """Figures are for one row. The open and its first batch are not counted."""
    folder, cache_bytes = Path(source), _share(source, percent)
    batches = max(disk_bytes(folder) // PAGE // _PAGES_PER_COLD_ROW // BATCH, 1)
    rows = _OPENS_PER_ROUND * batches * BATCH

    def open_once() -> tuple[float, int]:
        evict(folder)
        with replaydb.open(folder / "db", readonly=True, cache_bytes=cache_bytes) as db:
            sampler = db.table().sampler()
            sampler.sample(BATCH)
            before, start = bytes_from_disk(), time.perf_counter()
            drawn = [sampler.sample(BATCH) for _ in range(batches)]
            seconds, read = time.perf_counter() - start, bytes_from_disk() - before
        for batch in drawn:
            WIDE.check(batch)
        return seconds, read

    while True:
        seconds, read = zip(*(open_once() for _ in range(_OPENS_PER_ROUND)), strict=True)
        ensure(sum(read) >= rows * WIDE.step_bytes, "setup: the file was cached")
        yield {"seconds": sum(seconds) / rows, "read": sum(read) / rows}
