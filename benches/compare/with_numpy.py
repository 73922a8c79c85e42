"""The buffer that people write themselves: an array for each field."""

from pathlib import Path

import numpy as np

from .measure import BATCH, Arrays, Rounds, per_call
from .vectors import BLOCK, sized_for


def uniform(_: Path, steps: int) -> Rounds:
    data, random = sized_for(steps), np.random.default_rng(0)
    first = data.between(0, 1)
    arrays = {name: np.empty((steps, *one.shape[1:]), one.dtype) for name, one in first.items()}
    for start, block in zip(range(0, steps, BLOCK), data.blocks(steps), strict=True):
        for name, values in block.items():
            arrays[name][start : start + BLOCK] = values

    def sample() -> Arrays:
        rows = random.integers(steps, size=BATCH)
        return {name: array.take(rows, axis=0) for name, array in arrays.items()}

    while True:
        data.check(sample())
        yield per_call(sample)
