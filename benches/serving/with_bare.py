"""The floor: a plain socket, with nothing gathered, checked or stored.

A writer waits for one byte after each item. A reader is sent the same batch again and again.
"""

import os
import socket
import socketserver
import struct
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from compare.measure import Arrays

from .items import Client

# Whether it is a reader, the items of a batch, and its bytes.
_OPENING = struct.Struct("?qq")


@dataclass
class Server:
    address: str
    pid: int
    counts: Counter[socket.socket]

    def inserted(self, table: str) -> int:
        return sum(list(self.counts.values()))


@contextmanager
def serve(folder: Path, capacities: dict[str, int]) -> Iterator[Server]:
    counts: Counter[socket.socket] = Counter()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            line = self.request
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            is_reader, items, size = _OPENING.unpack(line.recv(_OPENING.size, socket.MSG_WAITALL))
            batch = bytearray(size)
            with suppress(ConnectionError):
                while line.recv_into(batch, size, socket.MSG_WAITALL) == size:
                    while is_reader:
                        line.sendall(batch)
                    counts[line] += items
                    line.sendall(b".")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield Server(str(server.server_address[1]), os.getpid(), counts)
        finally:
            server.shutdown()


def _connect(client: Client, is_reader: bool, items: int) -> socket.socket:
    line = socket.create_connection(("127.0.0.1", int(client.address)))
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.sendall(_OPENING.pack(is_reader, items, items * client.items.bytes))
    return line


class Writer:
    def __init__(self, client: Client) -> None:
        self._line, self._items = _connect(client, False, 1), client.items

    def add(self, number: int) -> None:
        self._line.sendall(self._items.values(number).data)
        self._line.recv(1)

    def close(self) -> None:
        self._line.close()


writer = Writer


def batches(client: Client) -> Generator[Arrays, None, None]:
    numbers = np.arange(client.batch)
    values = np.stack([client.items.values(number) for number in range(client.batch)])
    with _connect(client, True, client.batch) as line:
        line.sendall(values.data)
        while line.recv_into(values.data.cast("B"), values.nbytes, socket.MSG_WAITALL):
            yield {"number": numbers, "values": values}
