"""Steps that repeat one block of noise, so that a huge table is quick to write."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .frames import FRAME_BYTES, SHAPE
from .measure import Array, Arrays
from .vectors import ensure_same

EPISODE = 1000


def _ends(numbers: Array) -> Array:
    ends: Array = (numbers + 1) % EPISODE == 0
    return ends


class NoiseFrames:
    """A frame starts with its step's number, so no two are the same."""

    def __init__(self, period: int = EPISODE, has_next: bool = False) -> None:
        self._has_next = has_next
        self._block = np.random.default_rng(0).integers(0, 256, (period, FRAME_BYTES), np.uint8)

    def _frames(self, numbers: Array) -> Array:
        frames: Array = self._block[numbers % len(self._block)]
        frames.view(np.int64)[:, 0] = numbers
        return frames.reshape(-1, *SHAPE)

    def at(self, numbers: Array) -> Arrays:
        steps = {"observation": self._frames(numbers), "terminated": _ends(numbers)}
        return steps | ({"next_observation": self._frames(numbers + 1)} if self._has_next else {})

    def check(self, batch: Mapping[str, Any], numbers: Array) -> None:
        ensure_same(batch, self.at(numbers))


class Bytes:
    """One byte a step."""

    PERIOD = 1000 * EPISODE

    def __init__(self) -> None:
        self._block = np.random.default_rng(0).integers(0, 256, self.PERIOD, np.uint8)

    def at(self, numbers: Array) -> Arrays:
        return {"action": self._block[numbers % self.PERIOD], "terminated": _ends(numbers)}

    def check(self, batch: Mapping[str, Any], numbers: Array) -> None:
        ensure_same(batch, self.at(numbers))
