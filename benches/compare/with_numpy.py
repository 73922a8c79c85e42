"""The buffer that people write themselves: an array for each field."""

import filecmp
import os
import shutil
from pathlib import Path

import numpy as np

from .measure import BATCH, Array, Arrays, Rounds, ensure, flush, fresh_files, once, per_call
from .sequences import check_padded, sequences
from .vectors import BLOCK, TRANSITIONS, loading_order, sized_for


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


def load(folder: Path, steps: int, shuffled: bool) -> Rounds:
    """The least that a durable load can do: the values that must be kept, as they lie in memory."""
    arrays = TRANSITIONS.at(loading_order(steps, shuffled))
    if not shuffled:
        del arrays["next_observation"]

    def write() -> None:
        with path.open("wb", buffering=0) as file:
            for values in arrays.values():
                values.tofile(file)
            os.fsync(file.fileno())

    for path in fresh_files(folder):
        seconds = once(write)
        ensure(path.stat().st_size == sum(values.nbytes for values in arrays.values()), "length")
        yield seconds


def copy_file(folder: Path, source: str) -> Rounds:
    def work() -> None:
        shutil.copyfile(Path(source, "db"), path)
        flush(folder)

    for path in fresh_files(folder):
        seconds = once(work)
        ensure(filecmp.cmp(Path(source, "db"), path, shallow=False), "copy")
        yield seconds


def padded_lists(_: Path, steps: int) -> Rounds:
    rows, random = sequences(steps), np.random.default_rng(0)

    def pad(chosen: list[Array]) -> tuple[Array, Array]:
        lengths = np.fromiter(map(len, chosen), np.int32, len(chosen))
        mask = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
        array = np.zeros(mask.shape, chosen[0].dtype)
        for row, values in zip(array, chosen, strict=True):
            row[: len(values)] = values
        return array, mask

    def draw() -> tuple[Array, dict[str, tuple[Array, Array]]]:
        numbers = random.integers(steps, size=BATCH)
        chosen = numbers.tolist()
        return numbers, {name: pad([own[n] for n in chosen]) for name, own in rows.items()}

    while True:
        seconds = per_call(draw)
        check_padded(rows, *draw())
        yield seconds
