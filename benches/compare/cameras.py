"""The steps of the dataset with two cameras, and the timing and checking of batches from it."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .measure import Array, ensure

FPS, JOINTS, EPISODE, CHUNK = 30, 14, 300, 100
CAMERAS = ("top", "wrist")
KEYS = tuple(f"observation.images.{camera}" for camera in CAMERAS)
SMALL = (224, 224)
SMALL_STEP_BYTES = len(CAMERAS) * 3 * SMALL[0] * SMALL[1]
BATCH_SIZES = (8, 64)
CORES = len(os.sched_getaffinity(0))
# The pixels that are checked, since whole frames take gigabytes. Odd, to meet all of each block.
LATTICE = np.s_[..., ::7, ::7]
# In levels: the most for a pixel of video, and for the mean of a JPEG frame.
_TOLERANCE, _JPEG_TOLERANCE = 2, 5


def joints(steps: int) -> tuple[Array, Array]:
    """States and actions. A state's first value is its step's number."""
    states, actions = np.random.default_rng(0).standard_normal((2, steps, JOINTS), np.float32)
    states[:, 0] = np.arange(steps)
    return states, actions


@dataclass(frozen=True)
class Batch:
    frames: list[Array]
    """Of each camera, with channels first."""
    states: Array
    actions: Array
    is_real: Array

    def read(self) -> None:
        for values in (*self.frames, self.states, self.actions, self.is_real):
            values.max()


class Cameras:
    """What the source holds. `pixels` is the folder that `with_dav1d.write_pixels` filled."""

    def __init__(self, pixels: str, *, is_small: bool = False, is_jpeg: bool = False) -> None:
        self._pixels = np.load(Path(pixels, "small.npy" if is_small else "full.npy"), mmap_mode="r")
        self._is_jpeg, self.steps = is_jpeg, self._pixels.shape[1]
        self._states, self._actions = joints(self.steps)

    def check_frame(self, frame: Array, camera: int, number: int) -> None:
        found, wanted = frame[LATTICE], self._pixels[camera, number]
        ensure((found.shape, found.dtype) == (wanted.shape, wanted.dtype), "shape of a frame")
        error = np.abs(found.astype(np.int16) - wanted)
        is_close = error.mean() <= _JPEG_TOLERANCE if self._is_jpeg else error.max() <= _TOLERANCE
        ensure(is_close, f"frame {number}, by {error.mean():.1f} levels and up to {error.max()}")

    def check(self, batch: Batch) -> None:
        numbers = batch.states[:, 0].astype(np.int64)
        ensure(np.array_equal(batch.states, self._states[numbers]), "states")
        window = numbers[:, None] + np.arange(CHUNK)
        last = np.minimum((numbers // EPISODE + 1) * EPISODE, self.steps)[:, None] - 1
        ensure(np.array_equal(batch.actions, self._actions[np.minimum(window, last)]), "actions")
        ensure(np.array_equal(batch.is_real, window <= last), "mask")
        ensure(len(batch.frames) == len(CAMERAS), "number of cameras")
        for camera, frames in enumerate(batch.frames):
            for frame, number in zip(frames, numbers, strict=True):
                self.check_frame(frame, camera, number)

    def time(self, draw: Callable[[int, int], Iterable[Batch]], samples: int) -> dict[str, float]:
        """The seconds of a sample, by the size of its batch.

        `draw(size, count)` gives the batches. It is timed from their start to their end, so that
        nothing is drawn ahead during another's turn.
        """
        return {str(size): self._time(draw, size, max(1, samples // size)) for size in BATCH_SIZES}

    def _time(self, draw: Callable[[int, int], Iterable[Batch]], size: int, count: int) -> float:
        batches, drawn, start = draw(size, count), 0, time.perf_counter()
        for batch in batches:
            batch.read()
            drawn += len(batch.states)
        seconds = time.perf_counter() - start
        ensure(drawn == size * count, "number of samples")
        self.check(batch)
        return seconds / drawn
