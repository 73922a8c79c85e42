"""A Python ring in a Ray actor. Clients compress and decompress, so that the actor does not."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import lz4.block
import numpy as np
import ray
from compare.measure import Array, Arrays

from .isolation import ensure_ray_is_confined
from .items import Client

_NAMESPACE = "serving"


class Ring:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.count = capacity, 0
        self.items: list[tuple[int, bytes]] = []
        self.random = np.random.default_rng(0)

    def add(self, number: int, packed: bytes) -> None:
        slot = self.count % self.capacity
        self.items[slot : slot + 1] = [(number, packed)]
        self.count += 1

    def inserted(self) -> int:
        return self.count

    def sample(self, count: int) -> tuple[Array, Array, Array]:
        """As arrays, which the puller reads from the object store without copying."""
        slots = self.random.integers(len(self.items), size=count)
        numbers, packed = zip(*(self.items[slot] for slot in slots), strict=True)
        edges = np.cumsum([0, *map(len, packed)])
        return np.array(numbers), edges, np.frombuffer(b"".join(packed), np.uint8)


@dataclass
class Server:
    address: str
    pid: int
    rings: dict[str, Any]

    def inserted(self, table: str) -> int:
        return int(ray.get(self.rings[table].inserted.remote()))


@contextmanager
def serve(_: Path, capacities: dict[str, int]) -> Iterator[Server]:
    ensure_ray_is_confined()
    ray.init(
        address="local",
        namespace=_NAMESPACE,
        include_dashboard=False,
        object_store_memory=1 << 30,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(Path.home() / "ray"),
    )
    try:
        actor: Any = ray.remote(Ring)
        rings = {name: actor.options(name=name).remote(size) for name, size in capacities.items()}
        yield Server(ray.get_runtime_context().gcs_address, os.getpid(), rings)
    finally:
        ray.shutdown()


@cache
def _ring(address: str, table: str) -> Any:
    if not ray.is_initialized():
        ensure_ray_is_confined()
        ray.init(address, namespace=_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    return ray.get_actor(table)


class Writer:
    def __init__(self, client: Client) -> None:
        self._ring, self._client = _ring(client.address, client.table), client
        self._in_flight: deque[Any] = deque()

    def add(self, number: int) -> None:
        packed = lz4.block.compress(self._client.items.values(number))
        self._in_flight.append(self._ring.add.remote(number, packed))
        if len(self._in_flight) > self._client.batch:
            ray.get(self._in_flight.popleft())

    def close(self) -> None:
        ray.get(list(self._in_flight))


writer = Writer


def batches(client: Client) -> Generator[Arrays, None, None]:
    """The pullers are threads, since Ray and LZ4 both release the GIL."""
    ring = _ring(client.address, client.table)

    def pull() -> Arrays:
        numbers, edges, packed = ray.get(ring.sample.remote(client.batch))
        values = np.empty((client.batch, *client.items.shape), np.float32)
        for row, (start, end) in zip(values, pairwise(edges), strict=True):
            row.reshape(-1)[:] = np.frombuffer(lz4.block.decompress(packed[start:end]), np.float32)
        return {"number": numbers, "values": values}

    with ThreadPoolExecutor(client.streams) as pullers:
        pulls = {pullers.submit(pull) for _ in range(client.streams)}
        while True:
            done, pulls = wait(pulls, return_when=FIRST_COMPLETED)
            pulls |= {pullers.submit(pull) for _ in done}
            yield from (each.result() for each in done)
