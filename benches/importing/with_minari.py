"""Minari's writer and loader."""

from collections.abc import Iterator
from pathlib import Path

import minari
import numpy as np
from compare.measure import Arrays
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from .cases import ACTION, OBSERVATION, Case


def write(case: Case, folder: Path) -> None:
    folder.mkdir()
    spaces = Box(-np.inf, np.inf, (OBSERVATION,)), Box(-np.inf, np.inf, (ACTION,))
    container = case.name.removeprefix("minari-")
    storage = MinariStorage.new(folder / "data", *spaces, data_format=container)
    storage.update_metadata({"dataset_id": "seeded-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        EpisodeBuffer(
            observations=episode["observation"],
            actions=episode["action"],
            rewards=episode["reward"].tolist(),
            terminations=[False] * case.length,
            truncations=[False] * (case.length - 1) + [True],
            infos={},
        )
        for episode in case.play()
    )


def load(_: Case, folder: Path) -> Iterator[Arrays]:
    for episode in minari.MinariDataset(folder / "data").iterate_episodes():
        yield {"observation": episode.observations, "reward": episode.rewards}
