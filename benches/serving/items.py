"""The items that are written, and what each `with_*` module offers for writing and reading them."""

import math
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from compare.measure import Array, Arrays, ensure

_POOL_BYTES = 32 << 20


class Items:
    """An item's random values follow from its number, so that any process can check them.

    They come round again only after more than any compressor looks back over.
    """

    def __init__(self, shape: list[int]) -> None:
        self.shape, self.bytes = tuple(shape), 4 * math.prod(shape)
        rows = _POOL_BYTES // self.bytes
        self._pool = np.random.default_rng(0).random((rows, *shape), np.float32)

    def values(self, number: int) -> Array:
        values: Array = self._pool[number % len(self._pool)]
        return values

    def check(self, batch: Arrays, count: int) -> None:
        numbers, values = batch["number"], batch["values"]
        ensure(numbers.shape == (count,) and values.dtype == np.float32, "kind of batch")
        ensure(np.array_equal(values, self._pool[numbers % len(self._pool)]), "values")


@dataclass(frozen=True)
class Client:
    address: str
    table: str
    items: Items
    number: int
    """Which of all processes' clients it is."""
    batch: int
    """Of a reader, the size of its batches. Of a writer, the most items that it may hold back."""
    streams: int = 1
    """How many requests a reader of a peer makes at a time."""


class Server(Protocol):
    address: str
    pid: int

    def inserted(self, table: str) -> int:
        """The items that have ever arrived."""


class Writer(Protocol):
    def add(self, number: int) -> None: ...

    def close(self) -> None:
        """Returns when the server has all that was added, and no more work to do on it."""


class System(Protocol):
    def serve(self, folder: Path, capacities: dict[str, int]) -> AbstractContextManager[Server]: ...

    def writer(self, client: Client) -> Writer: ...

    def batches(self, client: Client) -> Generator[Arrays, None, None]: ...
