"""The datasets that are measured, and their seeded values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from compare.measure import Array, Arrays

OBSERVATION, ACTION = 17, 6
FRAME = (240, 320, 3)
FPS = 30


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    owner: str
    """`with_<owner>.py` has `write`, and the loaders."""
    episodes: int
    length: int
    loaders: dict[str, str]
    """Each one's function and label."""
    cameras: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.episodes * self.length

    def rewards(self, episode: int) -> Array:
        return np.random.default_rng([episode, 0]).random(self.length, np.float32)

    def play(self) -> Iterator[Arrays]:
        """Observations and frames have a final row. The vectors do not compress."""
        for episode in range(self.episodes):
            random, rows = np.random.default_rng([episode, 1]), self.length + 1
            yield {
                "observation": random.standard_normal((rows, OBSERVATION), np.float32),
                "action": random.standard_normal((self.length, ACTION), np.float32),
                "reward": self.rewards(episode),
                **{camera: _pan(random, rows) for camera in self.cameras},
            }


def _pan(random: np.random.Generator, rows: int) -> Array:
    """A camera moves over a scene of shaded, grainy patches."""
    height, width, _ = FRAME
    patches = random.uniform(40, 215, (height // 40, (width + rows) // 40 + 1, 3))
    scene = patches.repeat(40, axis=0).repeat(40, axis=1)
    scene += 20 * np.sin(np.arange(scene.shape[1]) / 17)[:, None]
    scene += random.uniform(-6, 6, scene.shape[:2])[..., None]
    return np.stack([scene[:, row : row + width].astype(np.uint8) for row in range(rows)])


_MINARI = {"load": "`iterate_episodes`"}
CASES = [
    Case("minari-hdf5", "Minari, HDF5", "minari", 2000, 1000, _MINARI),
    Case("minari-arrow", "Minari, Arrow", "minari", 1500, 1000, _MINARI),
    Case("rlds", "RLDS, vectors", "rlds", 4000, 1000, {"load": "`as_dataset`, whole episodes"}),
    Case(
        "rlds-jpeg",
        "RLDS, two JPEG cameras",
        "rlds",
        100,
        100,
        {"load_pixels": "`as_dataset`, decoding", "load": "`as_dataset`, not decoding"},
        ("image", "wrist_image"),
    ),
    Case(
        "lerobot",
        "LeRobot v3, vectors",
        "lerobot",
        200,
        1000,
        {
            "load": "`hf_dataset` as NumPy",
            "load_again": "The same, from its Arrow cache",
            "load_arrow": "`hf_dataset` as Arrow, flattened by pyarrow",
        },
    ),
]
