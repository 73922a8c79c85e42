"""replaydb's edits, scans, copies and ragged batches."""

import shutil
import statistics
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import replaydb

from .measure import BATCH, Rounds, ensure, flush, fresh_files, once, per_call
from .sequences import check_padded, sequences
from .vectors import WIDE
from .with_arrow import check_read
from .with_replaydb import write

_EDITS_PER_ROUND = 5


def write_vectors(folder: Path, steps: int) -> Rounds:
    return write(folder, WIDE.blocks(steps))


def _fill_cache(sampler: Any) -> None:
    """A batch starts a thread that loads the rest, and an edit would compete with that."""
    busy = 1.0
    while busy > 0.01:
        sampler.sample(BATCH)
        start = time.process_time()
        time.sleep(0.1)
        busy = time.process_time() - start


def edit(folder: Path, source: str, call: str) -> Rounds:
    """Of a table in use, which has a capacity. Each edit ends with a sync."""
    shutil.copyfile(Path(source, "db"), folder / "db")
    flush(folder)
    with replaydb.open(folder / "db", commit_interval=None) as db:
        table, turns = db.table(), count()
        steps, sampler = len(table), table.sampler(seed=0)
        table.resize(steps)
        _fill_cache(sampler)
        # From all over the table, and never one twice.
        episodes = np.random.default_rng(0).permutation(table.num_episodes)

        def remove() -> None:
            ensure(table.remove_episodes(episodes[next(turns) :][:1]) <= 1, "number of episodes")

        edits = {
            "remove_episodes": remove,
            "resize": lambda: table.resize(2 * steps + next(turns)),
            "add_field": lambda: table.add_field(f"added-{next(turns)}", np.float32(0.5)),
        }
        while True:
            seconds = statistics.median(once(edits[call]) for _ in range(_EDITS_PER_ROUND))
            WIDE.check(sampler.sample(BATCH))
            has_changed = len(table) < steps or table.capacity != steps
            ensure(has_changed or "added-0" in (table.schema or {}), "table: nothing has changed")
            yield seconds


def scan(_: Path, source: str, steps: int) -> Rounds:
    def read() -> None:
        with replaydb.open(Path(source, "db"), readonly=True) as db:
            kept[:] = [pa.table(db.table())]

    kept: list[pa.Table] = []
    while True:
        seconds = once(read)
        check_read(kept.pop(), steps)
        yield seconds


def copy(folder: Path, source: str, steps: int) -> Rounds:
    def work() -> None:
        with replaydb.open(Path(source, "db"), readonly=True) as old, replaydb.open(path) as new:
            new.table().copy_from(old.table())

    for path in fresh_files(folder):
        seconds = once(work)
        with replaydb.open(path, readonly=True) as db:
            ensure(len(db.table()) == steps, "number of steps")
            WIDE.check(db.table().sampler().sample(BATCH))
        yield seconds


def ragged(folder: Path, steps: int, is_padded: bool) -> Rounds:
    rows = sequences(steps)
    schema = {name: (values[0].dtype, (None,)) for name, values in rows.items()}
    with replaydb.open(folder / "db") as db:
        db.table(schema=schema).extend({**rows, "terminated": np.ones(steps, bool)})
        db.commit()
        sampler = db.table().sampler(seed=0, fields=list(rows))

        def work() -> object:
            batch: Any = sampler.sample(BATCH)
            return [batch[name].padded() for name in rows] if is_padded else batch

        while True:
            seconds = per_call(work)
            batch: Any = sampler.sample(BATCH)
            check_padded(rows, batch.ids, {name: batch[name].padded() for name in rows})
            yield seconds
