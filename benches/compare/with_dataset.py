"""`replaydb.lerobot.Dataset` in a `DataLoader`."""

from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from replaydb.lerobot import Dataset

from . import loading
from .cameras import SMALL, Cameras
from .measure import Rounds


def batches(
    _: Path, source: str, pixels: str, cache_bytes: int, is_jpeg: bool = False, **settings: Any
) -> Rounds:
    dataset = Dataset(Path(source, "db"), cache_bytes=cache_bytes, **loading.ACT)
    return loading.load(dataset, Cameras(pixels, is_small=is_jpeg, is_jpeg=is_jpeg), **settings)


def cached_batches(_: Path, source: str, pixels: str, cache_bytes: int, **settings: Any) -> Rounds:
    dataset = Dataset(Path(source, "db"), cache_bytes=cache_bytes, resize=SMALL, **loading.ACT)
    for _batch in DataLoader(dataset, batch_size=8):
        pass
    return loading.load(dataset, Cameras(pixels, is_small=True), **settings)
