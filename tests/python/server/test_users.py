"""A server on a machine with other users."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from conftest import Command
from served import Server

import replaydb

OTHER_USER = 54321

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# The interpreter and the modules may be where another user cannot read, so they are loaded first.
CHILD = """
import os, pickle, socket, sys
import encodings.idna, numpy, replaydb, replaydb._lifetime
{imports}
os.setgroups([]), os.setgid({user}), os.setuid({user})
address = sys.argv[1]
try:
    {call}
    outcome = None
except Exception as error:
    outcome = type(error).__name__, str(error)
sys.stdout.buffer.write(pickle.dumps(outcome))
"""


def as_other_user(call, address, imports=""):
    """The class and the text of what `call` raises, or `None`."""
    script = CHILD.format(user=OTHER_USER, call=call, imports=imports)
    done = subprocess.run([sys.executable, "-c", script, address], stdout=subprocess.PIPE)
    return pickle.loads(done.stdout)


@pytest.fixture
def server():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        with closing(Server(Command(Path(folder)))) as server:
            yield server


def start(server, listen, *arguments):
    server.start(*arguments, listen=listen)
    if listen is None:
        os.chmod(server.cli.folder / "s", 0o777)
    return server


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


IPV6 = pytest.param("[::1]:0", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0", IPV6])
def test_without_a_token_only_the_servers_own_user_is_served(server, listen):
    table = start(server, listen).connect().table()
    table.add({"x": 1})
    for token in [None, "guess"]:
        clear = f"replaydb.connect(address, token={token!r}).table().clear()"
        kind, text = as_other_user(clear, server.address)
        assert kind == "DeniedError" and "start it with a token" in text
    assert len(table) == 1


def test_a_stock_client_of_another_user_is_refused(server):
    table = start(server, "127.0.0.1:0").connect().table()
    table.add({"x": 1})
    call = '{"method": "clear", "arguments": null, "effect": "Change"}'
    body = f'{{"on": {{"Table": "default"}}, "call": {call}}}'.encode()
    clear = f"list(flight.connect(address).do_action(('plain', {body})))"
    kind, text = as_other_user(clear, server.address, "from pyarrow import flight")
    assert kind == "FlightUnauthenticatedError" and "start it with a token" in text
    assert len(table) == 1


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
def test_another_user_gets_in_with_the_token_and_gets_large_batches_whole(server, listen):
    table = start(server, listen, "--token", "sesame").connect(token="sesame").table()
    table.add({"x": [7] * 20_000})
    draw = "batch = replaydb.connect(address, token='sesame').table().sampler().sample(2)"
    assert as_other_user(f"{draw}; assert (batch['x'] == 7).all()", server.address) is None
    assert table.database.metrics()["server"]["shared_bytes"] == 0
    kind, text = as_other_user("replaydb.connect(address, token='sesam')", server.address)
    assert kind == "DeniedError" and "sesam" not in text


def test_a_socket_that_is_closed_to_a_user_says_how_to_open_it(server):
    server.start()
    os.chmod(server.cli.folder / "s", 0o700)
    kind, text = as_other_user("replaydb.connect(address)", server.address)
    assert kind == "DeniedError" and "chmod" in text


def listen_as_other_user(address):
    """A process that takes the address, and prints how many bytes its first connection brings."""
    if "unix" in address:
        family, place = "AF_UNIX", address.partition("://")[2]
    else:
        family, place = "AF_INET", ("127.0.0.1", int(address.rpartition(":")[2]))
    script = f"""
import encodings.idna, os, socket
os.setuid({OTHER_USER})
with socket.socket(socket.{family}) as listener:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind({place!r}), listener.listen(), print(flush=True)
    print(len(listener.accept()[0].recv(1 << 16)), flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", script], **pipes)
    process.stdout.readline()
    return process


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
@pytest.mark.parametrize("token", [None, "sesame"])
def test_nothing_is_sent_to_another_user_who_has_taken_the_address(server, listen, token):
    arguments = ["--token", token] if token else []
    table = start(server, listen, *arguments).connect(token=token, timeout=1).table()
    table.add({"x": 1})
    server.stop()
    process = listen_as_other_user(server.address)
    try:
        with pytest.raises(replaydb.DeniedError, match=f"that of user {OTHER_USER}"):
            table.add({"x": 2})
        assert process.stdout.readline() == "0\n"
    finally:
        process.communicate("\n")
    server.start(*arguments)
    assert len(table) == 1
