"""The connections of replaydb's own clients, with the messages written out by hand."""

import json
import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import Command
from served import Server, eventually

import replaydb

EXTEND = {"op": "extend", "table": "default"}


def message(call, outline=None, columns=b""):
    parts = [json.dumps(call).encode(), json.dumps(outline).encode() if outline else b"", columns]
    return struct.pack("<4Q", 0, *map(len, parts)) + b"".join(parts)


def reply(line):
    """Whether it is a failure, and its JSON."""
    is_failure, size, *rest = struct.unpack("<4Q", line.read(32))
    return bool(is_failure), json.loads(line.read(size + sum(rest))[:size])


def send(line, data):
    line.write(data), line.flush()
    return line


def dial(server, **changes):
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(str(server.cli.folder / "s"))
        line = end.makefile("rwb")
    greeting = {"version": 2, "client": 7, "token": None, "is_watch": False} | changes
    assert send(line, b"replaydb" + message(greeting)).read(8) == b"replaydb"
    return line, reply(line)


def column(dtype, *shape, name="x"):
    return {"name": name, "dtype": dtype, "shape": shape, "is_literal": False, "is_extra": False}


def sizes(*counts):
    return np.array(counts, "<u8").tobytes()


def test_a_wrong_message_is_refused_with_its_cause_and_the_line_goes_on(server):
    table = server.start("--max-request-bytes", 100_000).connect().table()
    before, (line, _) = server.resident_bytes(), dial(server)
    wrong = [
        ([2, [column("int32")]], bytes(7), "ends too soon"),
        ([2, [column("int32")]], bytes(9), "longer than its columns"),
        ([1 << 40, [column("int32", 1 << 40)]], bytes(8), "ends too soon"),
        ([1 << 30, [column("bytes")]], bytes(8), "ends too soon"),
        ([1, [column("bytes")]], sizes(1 << 35), "ends too soon"),
        ([1, [column("text")]], sizes(1) + b"\xff", "UTF-8"),
        ([1, [column("int32", None)]], sizes(3) + bytes(3), "does not fit its shape"),
        ([1, [column("int32", None, None)]], sizes(0), "only one level"),
        ([1, [column("int32", *[1] * 40)]], bytes(4), "axes"),
        ([1 << 40, []], b"", "no column"),
        ([1, [column("uint8", 200_000)]], bytes(200_000), "limit is 100000"),
        ("rows", b"", "outline is malformed"),
    ]
    with line:
        for outline, columns, words in wrong:
            is_failure, failure = reply(send(line, message(EXTEND, outline, columns)))
            assert is_failure and words in str(failure)
        good = message(EXTEND, [2, [column("int32")]], np.array([5, 6], "<i4").tobytes())
        assert reply(send(line, good))[1]["result"] == [0, 2]
        send(line, good[:-1])
    assert table.get(table.ids())["x"].tolist() == [5, 6]
    assert server.resident_bytes() - before < 100 << 20


@pytest.mark.parametrize(
    ("changes", "words"), [({}, "token"), ({"token": "sesame", "version": 3}, "same version")]
)
def test_a_line_that_is_refused_gets_no_call(server, changes, words):
    server.start("--token", "sesame")
    line, (is_failure, failure) = dial(server, **changes)
    with line:
        assert is_failure and words in str(failure) and line.read() == b""


def test_a_port_of_something_else_is_named_as_that():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        connecting = threads.submit(replaydb.connect, f"127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as end:
            end.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(replaydb.Error, match="does not speak protocol"):
                connecting.result(60)


def test_idle_clients_take_no_thread_of_the_server(server):
    def threads():
        return len(os.listdir(f"/proc/{server.process.pid}/task"))

    first = server.start().connect()
    before, clients = threads(), []
    for _ in range(30):
        clients.append(server.connect())
        time.sleep(0.05)
    eventually(lambda: first.metrics()["server"]["clients"] == 31)
    assert threads() - before < 20 and all(len(db.table()) == 0 for db in clients)


def test_a_frozen_server_is_given_up_while_one_that_only_waits_is_not(server, tmp_path_factory):
    frozen = Server(Command(tmp_path_factory.mktemp("frozen")))
    try:
        lost = frozen.start().connect(timeout=0).table()
        table = server.start().connect(timeout=0).table(rate_limiter=replaydb.MinSize(1))
        waiting = ThreadPoolExecutor().submit(table.sampler().sample, 1, timeout=120)
        frozen.process.send_signal(signal.SIGSTOP)
        # Its threads run on until each has met the signal.
        os.waitid(os.P_PID, frozen.process.pid, os.WSTOPPED)
        with pytest.raises(replaydb.DisconnectedError, match="does not answer"):
            len(lost)
        threading.Timer(2, table.add, [{"x": 3}]).start()
        assert waiting.result(60)["x"] == [3]
    finally:
        frozen.process.send_signal(signal.SIGCONT)
        frozen.close()
