"""A process of one system. It holds a server or some clients, and obeys lines of JSON."""

import importlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from compare.measure import ensure

from .items import Client, Items, Server, System

# Far apart, and not a multiple of the number of different items.
_NUMBERS_PER_CLIENT = 1_000_000_007


def cpu_seconds(pid: int) -> float:
    """In user space and in the kernel, of all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@lru_cache(maxsize=1)
def _items(*shape: int) -> Items:
    return Items(list(shape))


class Worker:
    def __init__(self, system: System) -> None:
        self._system, self.resources = system, ExitStack()
        self._server: Server
        self._stopping = threading.Event()
        self._counts: dict[int, int] = {}
        self._clients: list[Future[None]] = []

    def serve(self, folder: str, capacities: dict[str, int]) -> str:
        self._server = self.resources.enter_context(self._system.serve(Path(folder), capacities))
        return self._server.address

    def stop_serving(self) -> None:
        self.resources.close()

    def server_totals(self, table: str) -> tuple[float, list[float]]:
        totals = [self._server.inserted(table), cpu_seconds(self._server.pid)]
        return time.monotonic(), totals

    def start(self, work: str, numbers: list[int], shape: list[int], **settings: Any) -> None:
        """Starts a thread for each client, and returns when all are connected and under way."""
        limits = {name: settings.pop(name) for name in ("rate", "most") if name in settings}
        self._stopping.clear()
        self._counts = dict.fromkeys(numbers, 0)
        # Otherwise the first would keep the last from connecting.
        ready, threads = threading.Barrier(len(numbers)), ThreadPoolExecutor(len(numbers))

        def run(client: Client) -> None:
            try:
                steps = self._write(client, **limits) if work == "write" else self._read(client)
                with closing(steps):
                    self._counts[client.number] = next(steps)
                    ready.wait()
                    for count in steps:
                        self._counts[client.number] += count
            except BaseException:
                ready.abort()
                raise

        clients = [Client(number=n, items=_items(*shape), **settings) for n in numbers]
        self._clients = [threads.submit(run, client) for client in clients]
        threads.shutdown(wait=False)
        while not all(self._counts.values()):
            if ready.broken:
                self.stop()
            time.sleep(0.005)

    def client_totals(self) -> tuple[float, list[int]]:
        return time.monotonic(), list(self._counts.values())

    def wait(self) -> int:
        """Until the clients have finished. Returns how many items they wrote or read."""
        errors = [error for client in self._clients if (error := client.exception())]
        self._clients = []
        if errors:
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
        return sum(self._counts.values())

    def stop(self) -> int:
        self._stopping.set()
        return self.wait()

    def _write(
        self, client: Client, rate: float | None = None, most: float = math.inf
    ) -> Generator[int, None, None]:
        first, count = client.number * _NUMBERS_PER_CLIENT, 0
        with closing(self._system.writer(client)) as writer:
            due = time.monotonic()
            while count < most and not self._stopping.is_set():
                writer.add(first + count)
                count += 1
                yield 1
                if rate:
                    # It makes up for a short delay, as an actor with a queue would.
                    now = time.monotonic()
                    due = max(due + 1 / rate, now - 0.1)
                    time.sleep(max(0, due - now))

    def _read(self, client: Client) -> Generator[int, None, None]:
        """Reads every byte. It checks the first batch and the last, neither of which is timed."""
        with closing(self._system.batches(client)) as batches:
            batch = next(batches)
            client.items.check(batch, client.batch)
            while not self._stopping.is_set():
                yield len(batch["values"])
                batch = next(batches)
                ensure(batch["values"].max() < 1, "values")
            client.items.check(batch, client.batch)
            ensure(client.batch < 16 or len(set(batch["number"])) > 1, "draws: all are the same")


def main(name: str) -> None:
    # Libraries print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(cast(System, importlib.import_module(f".with_{name}", __package__)))
    with worker.resources:
        try:
            for line in sys.stdin:
                method, arguments = json.loads(line)
                print(json.dumps(getattr(worker, method)(**arguments)), file=replies, flush=True)
        finally:
            worker.stop()


if __name__ == "__main__":
    main(sys.argv[1])
