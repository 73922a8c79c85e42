"""`replaydb serve` with its defaults, which commit to disk every second."""

import json
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compare.measure import Arrays, ensure

import replaydb

from .items import Client


@dataclass
class Server:
    address: str
    pid: int
    db: replaydb.Database

    def inserted(self, table: str) -> int:
        return int(self.db.metrics()["tables"][table]["inserted"])


@contextmanager
def serve(
    folder: Path, capacities: dict[str, int], options: Sequence[str] = ()
) -> Iterator[Server]:
    command = [sys.executable, "-m", "replaydb", "serve", str(folder / "db")]
    command += ["--listen", "127.0.0.1:0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = json.loads(process.stdout.readline())["address"]
            with replaydb.connect(address) as db:
                for name, capacity in capacities.items():
                    db.table(name, capacity=capacity)
                yield Server(address, process.pid, db)
        finally:
            process.terminate()
    ensure(process.returncode == 0, "exit status of the server")


class Writer:
    def __init__(self, client: Client) -> None:
        self._db = replaydb.connect(client.address, write_batch=client.batch)
        self._table, self._items = self._db.table(client.table), client.items

    def add(self, number: int) -> None:
        self._table.add({"number": number, "values": self._items.values(number)})

    def close(self) -> None:
        self._db.close()


writer = Writer


def batches(client: Client) -> Generator[Arrays, None, None]:
    with replaydb.connect(client.address) as db:
        yield from db.table(client.table).sampler().batches(client.batch, exact=False)
