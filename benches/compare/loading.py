"""A `DataLoader` over any dataset that gives LeRobot's items."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .cameras import CHUNK, FPS, KEYS, Batch, Cameras
from .measure import Rounds

ACT: dict[str, Any] = {
    "delta_timestamps": {"action": [step / FPS for step in range(CHUNK)]},
    "return_uint8": True,
}


def load(
    dataset: Any, data: Cameras, samples: int, workers: int, threads: int, context: str = "fork"
) -> Rounds:
    """The workers last from round to round, and so keep their decoders."""
    # LeRobot imports it even where it is not used.
    warnings.filterwarnings("ignore", "lancedb fork support")
    torch.set_num_threads(threads)
    random = np.random.default_rng(0)
    indices: list[list[int]] = []
    loader = DataLoader(
        dataset,
        batch_sampler=indices,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context=context if workers else None,
    )

    def draw(size: int, count: int) -> Iterator[Batch]:
        indices[:] = random.integers(data.steps, size=(count, size)).tolist()
        for batch in loader:
            states, actions = batch["observation.state"].numpy(), batch["action"].numpy()
            frames = [batch[key].numpy() for key in KEYS]
            yield Batch(frames, states, actions, ~batch["action_is_pad"].numpy())

    while True:
        yield data.time(draw, samples)
