"""Recorded frames, repeated up to any length. No system here shares bytes between the repeats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .measure import Array, Arrays, ensure

GAMES = ["MsPacman", "Breakout", "Seaquest"]
SHAPE = (84, 84)
FRAME_BYTES = SHAPE[0] * SHAPE[1]
DEPTH, STACKS = 4, 32
COLD_BATCHES = 200
# Frames are read from the recording in pieces, which then add little to a contestant's memory.
_PIECE = 250


class Frames:
    """A step's reward is its number. With `noise`, each pixel is off by up to 8, as a camera's."""

    def __init__(self, recording: str, noise: bool = False) -> None:
        self._path, self._noise = Path(recording, "frames.npy"), noise
        self._ends: Array = np.load(Path(recording, "ends.npy"))

    def _at(self, numbers: Array) -> Array:
        frames: Array = np.load(self._path, mmap_mode="r")[numbers % len(self._ends)]
        for frame, number in zip(frames, numbers, strict=True) if self._noise else ():
            frame += np.random.default_rng(number).integers(0, 9, SHAPE, np.uint8)
        return frames

    def pieces(self, steps: int) -> Iterator[Arrays]:
        for start in range(0, steps, _PIECE):
            numbers = np.arange(start, min(start + _PIECE, steps))
            yield {
                "observation": self._at(numbers),
                "action": numbers % 4,
                "reward": numbers.astype(np.float32),
                "terminated": self._ends[numbers % len(self._ends)],
            }

    def check(self, stacks: Any, next_stacks: Any, rewards: Any) -> None:
        """Systems pad stacks differently, so those at an episode's edge are left out."""
        numbers = np.asarray(rewards).reshape(-1).astype(np.int64)
        ensure(len(numbers) == STACKS and len(np.unique(numbers)) > STACKS // 2, "number of stacks")
        checked = 0
        for number, stack, next_stack in zip(numbers, stacks, next_stacks, strict=True):
            window = np.arange(number + 1 - DEPTH, number + 2)
            if window[0] >= 0 and not self._ends[window[:-1] % len(self._ends)].any():
                frames = self._at(window)
                ensure(np.array_equal(stack, frames[:-1]), "stack")
                ensure(np.array_equal(next_stack, frames[1:]), "next stack")
                checked += 1
        ensure(checked > STACKS // 2, "number of whole stacks")
