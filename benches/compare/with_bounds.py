"""The work under which replaydb's memory, disk and latency are held to their bounds."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle
from pathlib import Path

import numpy as np

import replaydb

from .measure import BATCH, Rounds, disk_bytes, ensure, once, private_bytes
from .vectors import WIDE, priority_batches
from .with_replaydb import SMALL_CACHE, learner, trained

STREAMS = 250


def import_and_train(folder: Path, source: str, steps: int, copies: int) -> Rounds:
    with replaydb.open(folder / "db", cache_bytes=SMALL_CACHE) as db:
        table = db.table()
        table.import_dataset(*[source] * copies, again=True)
        ensure(len(table) == steps * copies, "number of steps")
        imported = disk_bytes(folder)
        sampler = learner(table)
        for turn, priorities in zip(range(300), cycle(priority_batches())):
            batch = sampler.sample(BATCH)
            # A shuffled step is cut off from the next, and so reads as truncated.
            WIDE.check(batch, but="truncated")
            table.update_priorities(batch.ids, priorities)
            if turn % 100 == 50:
                db.checkpoint("latest")
            elif turn % 100 == 75:
                db.restore()
        yield {"imported": imported, "episodes": table.num_episodes}


def ring(folder: Path, steps: int) -> Rounds:
    """A prioritized ring on many streams, with a commit every twentieth of a turn."""
    with replaydb.open(folder / "db", cache_bytes=SMALL_CACHE, commit_interval=None) as db:
        table, firsts = db.table(capacity=steps), np.arange(STREAMS) * 1_000_000
        sampler, priorities, sizes = learner(table), cycle(priority_batches()), []
        calls = steps // 20 // STREAMS
        for twentieth in range(20 * 20):
            times = np.arange(twentieth * calls, (twentieth + 1) * calls)
            for now in times:
                table.add_vector(WIDE.at(firsts + now), autoreset="same_step")
            batch = sampler.sample(BATCH)
            table.update_priorities(batch.ids, next(priorities))
            db.commit()
            sizes.append((disk_bytes(folder), private_bytes()))
        WIDE.check(batch)
        early, late = np.max(sizes[:200], axis=0), np.max(sizes[200:], axis=0)
        disk, memory = (late / early).tolist()
        yield {"disk growth": disk, "memory growth": memory, "episodes": table.num_episodes}


def latency(folder: Path, steps: int, saving: str) -> Rounds:
    """The 99th percentile of a prioritized batch, with and without another thread saving."""
    sampler, start = trained(folder, steps)
    table, db, heads = sampler.table, sampler.table.database, count(start, 10_000)
    save: Callable[[], None] = db.commit
    if saving == "checkpoint":
        save = lambda: db.checkpoint("latest", keep_last=3)  # noqa: E731
    with ThreadPoolExecutor(1) as saver:
        while True:
            idle, busy, end = [], [], time.monotonic() + 0.5
            while time.monotonic() < end:
                head = next(heads)
                table.extend(WIDE.between(head, head + 10_000))
                for priorities in priority_batches(head):
                    table.update_priorities(sampler.sample(BATCH).ids, priorities)
                idle += [once(lambda: sampler.sample(BATCH)) for _ in range(200)]
                saved = saver.submit(save)
                busy.append(once(lambda: sampler.sample(BATCH)))
                while not saved.done():
                    busy.append(once(lambda: sampler.sample(BATCH)))
                saved.result()
            WIDE.check(sampler.sample(BATCH))
            yield {
                "seconds": float(np.quantile(busy, 0.99)),
                "idle": float(np.quantile(idle, 0.99)),
            }
