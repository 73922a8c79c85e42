"""What the cameras show: a textured scene that moves, with sensor noise."""

import numpy as np

from .measure import Array

HEIGHT, WIDTH = 480, 640
_TRAVEL = 160
_NOISE = 3.0
# For each size of detail in pixels, its contrast in levels.
_DETAILS = {160: 40, 40: 22, 10: 12, 4: 7}


class Scene:
    """Frames are windows on a picture and on a stretch of noise, so they cost one addition."""

    def __init__(self, camera: int) -> None:
        random, shape = np.random.default_rng(camera), (HEIGHT + _TRAVEL, WIDTH + _TRAVEL)
        picture = np.full((*shape, 3), 128.0)
        for size, contrast in _DETAILS.items():
            grid = (shape[0] // size, shape[1] // size)
            patches = random.normal(size=(*grid, 1)) + 0.4 * random.normal(size=(*grid, 3))
            picture += contrast * patches.repeat(size, axis=0).repeat(size, axis=1)
        noise = random.normal(0, _NOISE, 4 * HEIGHT * WIDTH * 3).round().clip(-16, 16)
        self._camera, self._picture = camera, picture.clip(16, 239).astype(np.uint8)
        # A negative value wraps around, and so subtracts.
        self._noise = noise.astype(np.int8).view(np.uint8)

    def frame(self, number: int) -> Array:
        top, left = (_TRAVEL / 2 * (1 + np.sin(number / np.array([47, 31])))).astype(int)
        view = self._picture[top : top + HEIGHT, left : left + WIDTH]
        start = np.random.default_rng([self._camera, number]).integers(len(self._noise) - view.size)
        frame: Array = view + self._noise[start : start + view.size].reshape(view.shape)
        return frame
