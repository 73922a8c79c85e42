"""replaydb, with its default settings unless the workload names others."""

import os
import signal
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count, cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import replaydb

from .frames import COLD_BATCHES, DEPTH, STACKS, Frames
from .measure import (
    ALPHA,
    BATCH,
    BETA,
    Array,
    Arrays,
    Rounds,
    disk_bytes,
    ensure,
    fresh_files,
    mapped_bytes,
    once,
    once_cold,
    per_call,
    process_figure,
)
from .vectors import (
    BLOCK,
    FAVOUR,
    TRANSITIONS,
    WIDE,
    Slices,
    Vectors,
    check_favoured,
    loading_order,
    priority_batches,
    sized_for,
)

SMALL_CACHE = 32 << 20


def filled(folder: Path, steps: int, blocks: Iterable[Arrays], **options: Any) -> replaydb.Table:
    """A full ring."""
    table = replaydb.open(folder / "db", **options).table(capacity=steps)
    for block in blocks:
        table.extend(block)
    table.database.commit()
    return table


def write(folder: Path, blocks: Iterable[Arrays]) -> Rounds:
    """Leaves a closed file, for `Track.prepared`."""
    with replaydb.open(folder / "db", cache_bytes=SMALL_CACHE) as db:
        for block in blocks:
            db.table().extend(block)
    yield {}


def learner(table: replaydb.Table) -> replaydb.Sampler:
    return table.sampler("learner", strategy="prioritized", alpha=ALPHA, beta=BETA, seed=0)


def train(sampler: replaydb.Sampler, steps: int, head: int) -> None:
    """1,000 new steps and 100 priority batches."""
    sampler.table.extend(sized_for(steps).between(head, head + 1000))
    for priorities in priority_batches(head):
        sampler.table.update_priorities(sampler.sample(BATCH).ids, priorities)


def uniform(folder: Path, steps: int, cache_bytes: int | None = None) -> Rounds:
    data = sized_for(steps)
    sampler = filled(folder, steps, data.blocks(steps), cache_bytes=cache_bytes).sampler(seed=0)
    while True:
        data.check(sampler.sample(BATCH))
        yield per_call(lambda: sampler.sample(BATCH))


def prioritized(folder: Path, steps: int) -> Rounds:
    data, priorities = sized_for(steps), cycle(priority_batches())
    table = filled(folder, steps, data.blocks(steps))
    sampler = learner(table)

    def learn() -> None:
        table.update_priorities(sampler.sample(BATCH).ids, next(priorities))

    while True:
        # Long enough to include a background commit.
        seconds = per_call(learn, 1.0)
        favoured = sampler.sample(BATCH)
        table.update_priorities(favoured.ids, FAVOUR)
        batch = sampler.sample(BATCH)
        check_favoured(data.check(batch), batch.weights, data.check(favoured))
        table.update_priorities(favoured.ids, next(priorities))
        table.database.commit()
        yield seconds


def slices(folder: Path, steps: int) -> Rounds:
    table = filled(folder, steps, (Slices.between(t, t + BLOCK) for t in range(0, steps, BLOCK)))
    sampler, extensions = table.sampler(slice_length=Slices.LENGTH), cycle(Slices.extensions(steps))

    def work() -> None:
        table.extend(next(extensions))
        for _ in range(Slices.BATCHES):
            sampler.sample(Slices.COUNT)

    while True:
        seconds = per_call(work, 1.0)
        Slices.check_extended(lambda: sampler.sample(Slices.COUNT), steps)
        table.database.commit()
        yield seconds


def add(folder: Path, steps: int) -> Rounds:
    data = sized_for(steps)
    table, episodes = filled(folder, steps, data.blocks(steps)), data.single_steps(steps)

    def add_all() -> None:
        for step in episodes:
            table.add(step)

    while True:
        seconds = per_call(add_all, 1.0) / len(episodes)
        table.database.commit()
        data.check_newest(table.get(table.ids()[-BATCH:]), episodes[-1])
        yield seconds


def _fill_fresh_files(
    folder: Path, fill: Callable[[Path], None], data: Vectors, steps: int
) -> Rounds:
    """Creating and closing the file count too."""
    for path in fresh_files(folder):
        seconds = once(partial(fill, path))
        with replaydb.open(path, readonly=True, cache_bytes=0) as db:
            ensure(len(db.table()) == steps, "number of steps")
            data.check(db.table().sampler().sample(BATCH))
        yield seconds


def importing(folder: Path, source: str, steps: int, threads: int) -> Rounds:
    def fill(path: Path) -> None:
        with replaydb.open(path, threads=threads) as db:
            db.table().import_dataset(source)

    yield from _fill_fresh_files(folder, fill, WIDE, steps)


def load(folder: Path, steps: int, shuffled: bool) -> Rounds:
    arrays = TRANSITIONS.at(loading_order(steps, shuffled))

    def fill(path: Path) -> None:
        with replaydb.open(path) as db:
            db.table(on_discontinuity="split").extend(arrays)

    yield from _fill_fresh_files(folder, fill, TRANSITIONS, steps)


def check_stacks(data: Frames, batch: replaydb.Batch[Array]) -> None:
    data.check(batch["observation"], batch["next_observation"], batch["reward"])


def frames(folder: Path, steps: int, recording: str, cache_bytes: int | None = None) -> Rounds:
    data, read = Frames(recording), 0
    table = filled(folder, steps, data.pieces(steps), cache_bytes=cache_bytes)
    sampler = table.sampler(frame_stack=DEPTH)
    while True:
        check_stacks(data, sampler.sample(STACKS))
        before = process_figure("io", "rchar")
        seconds = per_call(lambda: sampler.sample(STACKS))
        read += process_figure("io", "rchar") - before
        in_use = min(mapped_bytes(folder) + read, disk_bytes(folder))
        yield {"seconds": seconds, "file in use": in_use}


def cold_frames(folder: Path, steps: int, recording: str) -> Rounds:
    data, last = Frames(recording), []
    filled(folder, steps, data.pieces(steps), cache_bytes=SMALL_CACHE).database.close()

    def work() -> None:
        with replaydb.open(folder / "db", cache_bytes=SMALL_CACHE) as db:
            sampler = db.table().sampler(frame_stack=DEPTH)
            for _ in range(COLD_BATCHES - 1):
                sampler.sample(STACKS)
            last.append(sampler.sample(STACKS))

    while True:
        seconds = once_cold(folder, work, disk_bytes(folder) / 10)
        check_stacks(data, last.pop())
        yield seconds


def trained(folder: Path, steps: int) -> tuple[replaydb.Sampler, int]:
    """A ring that has been through 50 checkpoints, and its head.

    It has no timed commits, which would do part of a checkpoint's work before it is measured.
    """
    sampler = learner(filled(folder, steps, sized_for(steps).blocks(steps), commit_interval=None))
    for head in range(steps, steps + 50_000, 1000):
        train(sampler, steps, head)
        sampler.table.database.checkpoint(str(head), keep_last=3)
    return sampler, steps + 50_000


def checkpoint(folder: Path, steps: int) -> Rounds:
    sampler, start = trained(folder, steps)
    db = sampler.table.database
    for head in count(start, 1000):
        train(sampler, steps, head)
        seconds = once(lambda: db.checkpoint("latest", keep_last=3))
        if head == start:
            expected = sampler.sample(BATCH)
            db.restore(keep_open=True)
            ensure(np.array_equal(sampler.sample(BATCH).ids, expected.ids), "batch after a restore")
        sized_for(steps).check(sampler.sample(BATCH))
        yield seconds


def _train_until_killed(folder: Path, steps: int) -> None:
    """Leaves the file ahead of its checkpoint, and notes the batch that follows that."""
    db = replaydb.open(folder / "db")
    sampler = learner(db.table())
    train(sampler, steps, 2 * steps)
    db.checkpoint("latest", keep_last=3)
    np.save(folder / "following.npy", sampler.sample(BATCH).ids)
    train(sampler, steps, 2 * steps + 1000)
    db.commit()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(folder: Path, steps: int) -> Rounds:
    trained(folder, steps)[0].table.database.close()
    kept: list[Any] = []

    def work() -> None:
        db = replaydb.open(folder / "db")
        sampler = learner(db.table())
        db.resume()
        kept[:] = db, sampler.sample(BATCH)

    while True:
        killed = get_context("spawn").Process(target=_train_until_killed, args=(folder, steps))
        killed.start()
        killed.join()
        ensure(killed.exitcode == -signal.SIGKILL, "end of the killed run")
        seconds = once(work)
        db, batch = kept
        db.close()
        sized_for(steps).check(batch)
        ensure(np.array_equal(batch.ids, np.load(folder / "following.npy")), "batch after a resume")
        yield seconds
