"""Completions of a language model: tokens and their log-probabilities, of 16 to 512 each."""

from collections.abc import Mapping

import numpy as np

from .measure import Array, ensure

Rows = dict[str, list[Array]]


def sequences(count: int) -> Rows:
    random = np.random.default_rng(0)
    lengths = random.integers(16, 513, count)
    return {
        "tokens": [random.integers(0, 150_000, length, np.int32) for length in lengths],
        "log_probabilities": [-random.random(length, np.float32) for length in lengths],
    }


def check_padded(rows: Rows, numbers: Array, padded: Mapping[str, tuple[Array, Array]]) -> None:
    for name, (array, mask) in padded.items():
        wanted = [rows[name][number] for number in numbers]
        ensure(mask.sum(axis=1).tolist() == list(map(len, wanted)), f"lengths of {name}")
        ensure(array[mask].tobytes() == np.concatenate(wanted).tobytes(), name)
