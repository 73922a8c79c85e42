"""A dataset and a replay buffer for LeRobot.

`python -m replaydb.lerobot` is `lerobot-train` for a replaydb file.
"""

from typing import TYPE_CHECKING

from lerobot.datasets.storage import register_dataset_reader

from . import _reader
from ._dataset import Dataset

if TYPE_CHECKING:
    from ._buffer import ReplayBuffer
else:

    def __getattr__(name: str) -> type:
        # It imports LeRobot's RL algorithms, which a loader's workers would wait for.
        if name != "ReplayBuffer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._buffer import ReplayBuffer

        return ReplayBuffer


__all__ = ["Dataset", "ReplayBuffer"]

register_dataset_reader("replaydb", _reader.__name__)
