"""LeRobot's writer and loader."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import datasets
import numpy as np
from compare.measure import Arrays
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from .cases import ACTION, FPS, OBSERVATION, Case

_ID = "local/seeded"
_COLUMNS = {"observation": "observation.state", "action": "action", "reward": "next.reward"}


def write(case: Case, folder: Path) -> None:
    features: dict[str, dict[str, object]] = {
        column: {"dtype": "float32", "shape": (size,), "names": None}
        for column, size in zip(_COLUMNS.values(), [OBSERVATION, ACTION, 1], strict=True)
    }
    dataset = LeRobotDataset.create(_ID, FPS, features, root=folder)
    for episode in case.play():
        for row in range(case.length):
            frame = {_COLUMNS[name]: np.atleast_1d(values[row]) for name, values in episode.items()}
            dataset.add_frame({**frame, "task": "move"})
        dataset.save_episode()
    dataset.finalize()


def reset(loader: str) -> None:
    """A first load converts the Parquet files into an Arrow cache, which later ones map."""
    if loader != "load_again":
        shutil.rmtree(datasets.config.HF_DATASETS_CACHE, ignore_errors=True)


def load(_: Case, folder: Path) -> Iterator[Arrays]:
    """Whole columns: indexing the dataset by frame is far slower."""
    columns = LeRobotDataset(_ID, root=folder).hf_dataset.with_format("numpy")[:]
    yield {**columns, "reward": columns["next.reward"]}


load_again = load


def load_arrow(_: Case, folder: Path) -> Iterator[Arrays]:
    """Less usual, but avoids the NumPy format's work on each row."""
    table = LeRobotDataset(_ID, root=folder).hf_dataset.with_format("arrow")[:]
    columns = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if hasattr(column, "values"):
            columns[name] = column.values.to_numpy().reshape(len(column), -1)
        else:
            columns[name] = column.to_numpy()
    yield {**columns, "reward": columns["next.reward"]}
