"""A dataset for LeRobot. `python -m replaydb.lerobot` is `lerobot-train` for a replaydb file."""

from lerobot.datasets.storage import register_dataset_reader

from . import _reader
from ._dataset import Dataset

__all__ = ["Dataset"]

register_dataset_reader("replaydb", _reader.__name__)
