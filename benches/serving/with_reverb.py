"""Reverb, in an environment of its own. It keeps the items in memory, and saves nothing."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from compare.measure import Arrays

from .items import Client

_FIELDS = ("number", "values")


@dataclass
class Server:
    address: str
    pid: int
    tables: dict[str, Any]

    def inserted(self, table: str) -> int:
        return int(self.tables[table].info.rate_limiter_info.insert_stats.completed)


@contextmanager
def serve(folder: Path, capacities: dict[str, int]) -> Iterator[Server]:
    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize
    tables = {
        name: reverb.Table(name, selectors.Uniform(), selectors.Fifo(), capacity, limiter(1))
        for name, capacity in capacities.items()
    }
    checkpointer = reverb.checkpointers.DefaultCheckpointer(str(folder))
    server = reverb.Server(list(tables.values()), checkpointer=checkpointer)
    try:
        yield Server(str(server.port), os.getpid(), tables)
    finally:
        server.stop()


def _address(client: Client) -> str:
    # A process's gRPC channels to one address share a connection. All of these are loopback.
    return f"127.0.0.{1 + client.number}:{client.address}"


class Writer:
    """The fastest of its three writers, which makes the items in C++."""

    def __init__(self, client: Client) -> None:
        patterns = reverb.structured_writer
        step = patterns.create_reference_step(dict.fromkeys(_FIELDS))
        config = patterns.create_config({name: step[name][-1] for name in _FIELDS}, client.table)
        self._writer = reverb.Client(_address(client)).structured_writer([config])
        self._items, self._in_flight = client.items, client.batch

    def add(self, number: int) -> None:
        self._writer.append({"number": np.int64(number), "values": self._items.values(number)})
        # It sends in the background, and nothing else bounds its queue.
        if number % self._in_flight == 0:
            self._writer.flush(self._in_flight)

    def close(self) -> None:
        self._writer.flush()


writer = Writer


@cache
def _dataset(address: str, table: str, shape: tuple[int, ...], batch: int, streams: int) -> Any:
    def stream(_: object) -> Any:
        return reverb.TrajectoryDataset(
            address,
            table,
            shapes={"number": tf.TensorShape([]), "values": tf.TensorShape(shape)},
            dtypes={"number": tf.int64, "values": tf.float32},
            max_in_flight_samples_per_worker=2 * batch,
            num_workers_per_iterator=1,
        ).batch(batch, drop_remainder=True)

    if streams == 1:
        # These find nothing to improve here, and would slow the start of every round.
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.autotune.enabled = False
        return stream(None).prefetch(2).with_options(options)
    # As Acme reads.
    together = {"cycle_length": streams, "num_parallel_calls": streams, "deterministic": False}
    return tf.data.Dataset.range(streams).interleave(stream, **together).prefetch(2)


def batches(client: Client) -> Generator[Arrays, None, None]:
    shape = client.items.shape
    for sample in _dataset(_address(client), client.table, shape, client.batch, client.streams):
        # Unlike `numpy()`, this does not copy.
        yield {name: np.asarray(memoryview(tensor)) for name, tensor in sample.data.items()}
