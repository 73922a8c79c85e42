"""Vectors in D4RL's layout, with gzip and the chunks that h5py chooses."""

from pathlib import Path

import h5py
import numpy as np

from .measure import BATCH, Arrays, Rounds, flush, once
from .vectors import WIDE, loading_order

_KEYS = {
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_observation": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def write(folder: Path, steps: int, shuffled: bool = False) -> str:
    path = folder / ("shuffled.hdf5" if shuffled else "ordered.hdf5")
    with h5py.File(path, "w") as file:
        for name, values in WIDE.at(loading_order(steps, shuffled)).items():
            file.create_dataset(_KEYS[name], data=values, compression="gzip")
    flush(folder)
    return str(path)


def reading(_: Path, source: str, steps: int) -> Rounds:
    arrays: Arrays = {}

    def read() -> None:
        with h5py.File(source) as file:
            arrays.update({name: file[key][:] for name, key in _KEYS.items()})

    while True:
        arrays.clear()
        seconds = once(read)
        rows = np.random.default_rng().integers(steps, size=BATCH)
        WIDE.check({name: values[rows] for name, values in arrays.items()})
        yield seconds
