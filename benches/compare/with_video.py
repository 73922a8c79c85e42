"""replaydb's import of the dataset with cameras, and its sampler."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import replaydb

from .cameras import CAMERAS, CHUNK, SMALL, SMALL_STEP_BYTES, Batch, Cameras
from .measure import Rounds, ensure, fresh_files, once

_RESIZE = {"observation/images": SMALL}
_ACT: dict[str, Any] = {"windows": {"action": range(CHUNK)}, "channels_first": True}
_AT_ONCE = 8


def _draw(sampler: replaydb.Sampler, size: int, count: int) -> Iterator[Batch]:
    for _ in range(count):
        batch = sampler.sample(size)
        frames = [batch[f"observation/images/{camera}"] for camera in CAMERAS]
        yield Batch(frames, batch["observation/state"], batch["action"], batch.masks["action"])


def import_dataset(
    folder: Path, source: str, pixels: str, cache_bytes: int | None = None, is_jpeg: bool = False
) -> Rounds:
    data = Cameras(pixels, is_small=is_jpeg, is_jpeg=is_jpeg)
    options: dict[str, Any] = {"resize": SMALL, "jpeg_quality": 90} if is_jpeg else {}

    def work(path: Path) -> None:
        with replaydb.open(path, cache_bytes=cache_bytes) as db:
            db.table().import_dataset(source, **options)

    for path in fresh_files(folder):
        seconds = once(partial(work, path))
        with replaydb.open(path, readonly=True, cache_bytes=0) as db:
            table = db.table()
            ensure(len(table) == data.steps, "number of steps")
            # One at a time, so that the memory is the import's.
            for batch in _draw(table.sampler(**_ACT), 1, _AT_ONCE):
                data.check(batch)
            episodes = table.num_episodes
        yield {"seconds": seconds, "episodes": episodes}


def batches(
    _: Path, source: str, pixels: str, samples: int, cache_bytes: int | None, is_jpeg: bool = False
) -> Rounds:
    """Each size of batch finds the file just opened, and so nothing decoded."""
    data, opened = Cameras(pixels, is_small=is_jpeg, is_jpeg=is_jpeg), ExitStack()

    def draw(size: int, count: int) -> Iterator[Batch]:
        opened.close()
        db = replaydb.open(Path(source, "db"), readonly=True, cache_bytes=cache_bytes)
        return _draw(opened.enter_context(db).table().sampler(**_ACT), size, count)

    with opened:
        while True:
            yield data.time(draw, samples)


def cached_batches(_: Path, source: str, pixels: str, samples: int, cache_bytes: int) -> Rounds:
    data = Cameras(pixels, is_small=True)
    with replaydb.open(Path(source, "db"), readonly=True, cache_bytes=cache_bytes) as db:
        table = db.table()
        ids = table.ids()
        for start in range(0, len(ids), _AT_ONCE):
            table.get(ids[start : start + _AT_ONCE], resize=_RESIZE, channels_first=True)
        is_cached = db.metrics()["cache_bytes"] >= data.steps * SMALL_STEP_BYTES
        ensure(is_cached, "setup: the cache lacks frames")
        draw = partial(_draw, table.sampler(resize=_RESIZE, **_ACT))
        while True:
            yield data.time(draw, samples)
