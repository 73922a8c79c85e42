"""replaydb's opens and commits in very large files. A first table's ids are its steps' numbers."""

import statistics
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import replaydb

from .measure import BATCH, Rounds, ensure, once_cold, per_call, process_figure
from .synthetic import EPISODE, Bytes, NoiseFrames
from .with_replaydb import write

_OPENS_PER_ROUND = 5


def write_noise(folder: Path, steps: int) -> Rounds:
    data, starts = NoiseFrames(), range(0, steps, EPISODE)
    return write(folder, (data.at(np.arange(t, min(t + EPISODE, steps))) for t in starts))


def write_bytes(folder: Path, steps: int) -> Rounds:
    block = Bytes().at(np.arange(Bytes.PERIOD))
    return write(folder, [block] * (steps // Bytes.PERIOD))


def cold_open(_: Path, source: str) -> Rounds:
    data = NoiseFrames()

    def open_once() -> float:
        tables: list[replaydb.Table] = []

        def work() -> None:
            tables.append(replaydb.open(Path(source, "db")).table())
            ensure(len(tables[0]), "number of steps")

        seconds = once_cold(Path(source), work, least_read=1)
        with tables[0].database:
            batch = tables[0].sampler().sample(8)
            data.check(batch, batch.ids.astype(np.int64))
        return seconds

    while True:
        yield statistics.median(open_once() for _ in range(_OPENS_PER_ROUND))


def first_batch(_: Path, source: str, steps: int) -> Rounds:
    """The table stays open, so that its memory is seen."""
    kept: list[Any] = []

    def work() -> None:
        table = replaydb.open(Path(source, "db")).table()
        kept[:] = table, table.sampler().sample(BATCH)

    seconds = once_cold(Path(source), work, least_read=1)
    table, batch = kept
    ensure(len(table) == steps and batch.ids.max() > steps / 2, "number of steps")
    Bytes().check(batch, batch.ids.astype(np.int64))
    with table.database:
        yield seconds


def _add(table: replaydb.Table, data: NoiseFrames, number: int, stream: int = 0) -> int:
    one_step = data.at(np.array([number]))
    return table.add({name: values[0] for name, values in one_step.items()}, stream=stream)


def _commits(table: replaydb.Table, first: int, data: NoiseFrames) -> Rounds:
    """Means, so that work which only some commits do counts too."""
    numbers, ids = count(first), []

    def commit_a_step() -> None:
        ids.append(_add(table, data, next(numbers)))
        table.database.commit()

    while True:
        earlier, before = len(ids), process_figure("io", "wchar")
        seconds = per_call(commit_a_step, 0.5)
        written = (process_figure("io", "wchar") - before) / (len(ids) - earlier)
        data.check(table.get(ids[earlier:]), first + np.arange(earlier, len(ids)))
        yield {"seconds": seconds, "written": written}


def commit_to_table(_: Path, source: str) -> Rounds:
    with replaydb.open(Path(source, "db"), commit_interval=None) as db:
        yield from _commits(db.table(), len(db.table()), NoiseFrames())


def commit_to_many(folder: Path, streams: int = 1, tables: int = 1) -> Rounds:
    """Each stream of each table is in an episode, and so holds a next observation of its own."""
    # Even steps never end an episode.
    data, numbers = NoiseFrames(EPISODE + 2 * streams * tables, has_next=True), count(0, 2)
    with replaydb.open(folder / "db", commit_interval=None) as db:
        for table in map(db.table, map(str, range(tables))):
            for stream in range(streams):
                _add(table, data, next(numbers), stream)
        db.commit()
        yield from _commits(db.table("0"), 1, data)
