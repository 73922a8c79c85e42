"""The server as pyarrow's own Flight client sees it, and its guards."""

import contextlib
import json
import subprocess
import time

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight
from served import eventually

import replaydb

FRAMES = np.random.default_rng(0).random((41, 3, 64, 64), np.float32)


def command(op, **arguments):
    return json.dumps({"op": op, **arguments}).encode()


def stock_client(server):
    # On a Unix socket gRPC would send the path as the host's name, which HTTP/2 does not allow.
    authority = [("grpc.default_authority", "localhost")] if "unix" in server.address else []
    return flight.connect(server.address, generic_options=authority)


def sample(client, size, options=None, **arguments):
    ticket = command("sample", table="default", batch_size=size, **arguments)
    return client.do_get(flight.Ticket(ticket), options)


def put(client, call, *batches):
    writer, replies = client.do_put(flight.FlightDescriptor.for_command(call), batches[0].schema)
    with writer:
        for batch in batches:
            writer.write_batch(batch)
        writer.done_writing()
        return json.loads(replies.read().to_pybytes())["result"]


def act(client, name):
    [result] = client.do_action(flight.Action(name, b""))
    return json.loads(result.body.to_pybytes())


def filled(server, **options):
    table = server.connect(**options).table()
    for t in range(40):
        step = {"observation": FRAMES[t], "next_observation": FRAMES[t + 1]}
        table.add({**step, "task": f"t{t}", "terminated": t == 39})
    return table


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
def test_a_stock_client_reads_a_batch(server, listen):
    table = filled(server.start(listen=listen))
    with stock_client(server) as client:
        batch = sample(client, 64).read_all().combine_chunks()
        assert act(client, "tables")["result"][0]["steps"] == 40
        assert act(client, "metrics")["result"]["server"]["clients"] == 1
    ids = batch["_id"].to_numpy()
    assert len(ids) == 64 and batch.schema.field("observation").type.shape == [3, 64, 64]
    assert np.array_equal(batch["observation"].chunk(0).to_numpy_ndarray(), FRAMES[ids])
    assert np.array_equal(batch["next_observation"].chunk(0).to_numpy_ndarray(), FRAMES[ids + 1])
    assert batch["task"].to_pylist() == [f"t{t}" for t in ids]
    assert batch["terminated"].to_pylist() == (ids == 39).tolist()
    assert len(table) == 40


def test_a_stock_client_writes_steps_and_priorities(server):
    table = server.start().connect().table()
    steps = pa.record_batch(
        {
            "frame": pa.FixedShapeTensorArray.from_numpy_ndarray(FRAMES[:5]),
            "task": ["a", "", "é", "b", "c"],
            "terminated": [False, True, False, False, True],
            "p": [0.0, 0, 1, 0, 0],
        }
    )
    with stock_client(server) as client:
        call = command("extend", table="default", priorities="p")
        assert put(client, call, steps[:3], steps[3:3], steps[3:]) == [0, 5]
        update = pa.record_batch({"_id": [2, 4], "_priority": [0.0, 5.0]})
        assert put(client, command("update_priorities", table="default", epoch=0), update) == 2
        options = {"strategy": "prioritized", "epsilon": 0, "fields": ["task"]}
        ticket = command("sample", table="default", batch_size=3, options=options)
        assert client.do_get(flight.Ticket(ticket)).read_all()["task"].to_pylist() == ["c"] * 3
    stored = table.get(table.ids())
    assert np.array_equal(stored["frame"], FRAMES[:5])
    assert stored["task"].tolist() == steps["task"].to_pylist()
    assert [episode.length for episode in table.episodes()] == [2, 3]


def test_a_write_that_is_cancelled_half_way_leaves_nothing(server):
    table, steps = server.start().connect().table(), pa.record_batch({"reward": [1.0, 2.0]})
    extend = command("extend", table="default")
    with stock_client(server) as client:
        for _ in range(20):
            writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(extend))
            writer.begin(steps.schema)
            writer.write_batch(steps)
            act(client, "tables")
            reader.cancel()
            with contextlib.suppress(flight.FlightCancelledError):
                writer.close()
        assert put(client, extend, steps) == [0, 2]
    assert len(table) == 2


def test_wrong_requests_are_refused_while_another_client_goes_on(server, cli):
    table = filled(server.start("--max-request-bytes", 300_000, "--max-reply-bytes", 10**7))
    sampler, extend = table.sampler(), command("extend", table="default")
    as_a_client = {"is_local": True, "returned": [7]}
    large = pa.record_batch({"observation": pa.FixedShapeTensorArray.from_numpy_ndarray(FRAMES)})
    with stock_client(server) as client:

        def get(ticket):
            return lambda: client.do_get(flight.Ticket(ticket)).read_all()

        refusals = [
            (get(b"\xff\x00"), "malformed"),
            (get(b"[" * 100_000), "malformed"),
            (get(command("sample", table="default")), "batch_size"),
            (get(command("sample", table="none", batch_size=1)), "no table"),
            (get(command("sample", table="default", batch_size=10**15)), "limit"),
            (get(command("sample", table="default", batch_size=200)), "limit is 10000000"),
            (get(command("backup", path=str(cli.folder / "copy"))), "unknown variant"),
            (get(command("draw", samplers=[], batch_size=1, **as_a_client)), "no sampler"),
            (get(b" " * 400_000), "too large"),
            (lambda: put(client, extend, large), "too large"),
            (lambda: put(client, extend, *[large[:2]] * 10), "at most 300000"),
            (lambda: put(client, extend, pa.record_batch({"task": ["a", None]})), "nulls"),
            (lambda: put(client, extend, pa.record_batch({"task": [[1], [2, 3]]})), "shape is"),
            (lambda: table.extend({"observation": FRAMES}), "limit is 300000"),
            (lambda: sampler.sample(200), "limit is 10000000"),
        ]
        for call, words in refusals:
            with pytest.raises((pa.ArrowException, replaydb.InvalidInputError), match=words):
                call()
            batch = sampler.sample(2)
            assert np.array_equal(batch["observation"], FRAMES[batch.ids]) and len(table) == 40


def test_a_tiny_request_with_very_many_empty_rows_is_refused_by_its_shape(server):
    table = server.start().connect(write_batch=1000).table()
    many = 1 << 26
    nothing = pa.FixedSizeListArray.from_buffers(
        pa.list_(pa.float32(), 0), many, [None], children=[pa.array([], pa.float32())]
    )
    empty = pa.record_batch({"x": nothing})
    extend, before = command("extend", table="default"), server.resident_bytes()
    with stock_client(server) as client:
        for call in [
            lambda: table.extend({"x": np.zeros((many, 0))}),
            lambda: table.extend({"x": np.zeros((1 << 13, 1 << 13, 0), object)}),
            lambda: put(client, extend, empty),
            lambda: put(client, extend, *[empty[: 1 << 19]] * 128),
            lambda: put(client, extend, empty.select([])),
            lambda: put(client, command("get", table="default"), empty.rename_columns(["_id"])),
        ]:
            with pytest.raises((pa.ArrowInvalid, replaydb.InvalidInputError), match="rows|limit"):
                call()
        assert len(table) == 0
        table.add({"x": np.zeros(0)})
        with pytest.raises(pa.ArrowInvalid, match="limit"):
            sample(client, many).read_all()
        with pytest.raises(replaydb.InvalidInputError, match="server's limit"):
            table.sampler(slice_length=1 << 7, pad=True, fields=["x"]).sample(1 << 20)
    wide = table.database.table("wide", schema={"x": ("uint8", [many])})
    with pytest.raises(replaydb.InvalidInputError, match="limit"):
        wide.statistics()
    assert server.resident_bytes() - before < 100 << 20


def test_held_back_writes_of_empty_rows_never_add_up_to_a_refusal(server):
    table = server.start().connect(write_batch=1000).table()
    for _ in range(12):
        table.add({"x": np.zeros((100_000, 0))})
    assert len(table) == 12


def test_a_token_is_needed_for_every_call(server):
    table = filled(server.start("--token", "sesame", listen="127.0.0.1:0"), token="sesame")
    for token in [None, "sesam", "sesame!"]:
        with pytest.raises(replaydb.DeniedError, match="token"):
            server.connect(token=token)
    with stock_client(server) as client:
        for call in [lambda: sample(client, 1).read_all(), lambda: act(client, "metrics")]:
            with pytest.raises(flight.FlightUnauthenticatedError):
                call()
        options = flight.FlightCallOptions(headers=[(b"authorization", b"Bearer sesame")])
        assert len(sample(client, 3, options).read_all()) == 3
    assert len(table) == 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--listen", "0.0.0.0:0"], "needs a token"),
        (["--listen", "[::]:0"], "needs a token"),
        (["--listen", "127.0.0.1:0", "--token", ""], "not empty"),
        (["--listen", "localhost"], "is not HOST:PORT"),
        (["--listen", "grpc+tls://127.0.0.1:0"], "needs a certificate"),
        (["--listen", "127.0.0.1:0", "--tls-cert", "none.pem", "--tls-key", "k"], "none.pem"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused_before_the_file_is_made(cli, arguments, words):
    assert words in cli.error("serve", *arguments)
    assert not cli.db.exists()


def test_a_second_server_takes_neither_the_socket_nor_the_file(server, cli):
    table = server.start().connect().table()
    assert "in use" in cli.error("serve", "--listen", server.address)
    assert "writing" in cli.error("serve", "--listen", "unix:other")
    assert len(table) == len(server.connect().table()) == 0


def certificate(folder, name):
    files = [folder / f"{name}.pem", folder / f"{name}.key"]
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    words = [*line.split(), *extensions.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(words, check=True, capture_output=True)
    return files


def test_tls_serves_only_those_who_trust_the_certificate(server, cli):
    (own, key), (other, _) = certificate(cli.folder, "own"), certificate(cli.folder, "other")
    options = ["--tls-cert", own, "--tls-key", key, "--max-shared-bytes", 0]
    filled(server.start(*options, listen="127.0.0.1:0"), ca_file=own)
    with flight.connect(server.address, tls_root_certs=own.read_bytes()) as client:
        assert len(sample(client, 2).read_all()) == 2
    table = server.connect(ca_file=own).table()
    for _ in range(2):
        batch = table.sampler(fields=["observation"]).sample(100)
        assert np.array_equal(batch["observation"], FRAMES[batch.ids])
        # Long enough for the server to put the line aside.
        time.sleep(0.2)
    with pytest.raises(replaydb.DisconnectedError, match="certificate"):
        server.connect(ca_file=other)
    with pytest.raises(replaydb.DisconnectedError):
        replaydb.connect(server.address.replace("+tls", ""))
    with pytest.raises(replaydb.InvalidInputError, match="leave out ca_file"):
        replaydb.connect(f"unix:{cli.folder / 's'}", ca_file=own)


def test_clients_that_do_not_read_take_bounded_memory_and_block_nobody(server):
    table = filled(server.start("--max-reply-bytes", 100 << 20))
    before, ticket = server.resident_bytes(), command("sample", table="default", batch_size=400)
    with stock_client(server) as client:
        # Each reply has 39 MB.
        descriptor = flight.FlightDescriptor.for_command(ticket)
        calls = [client.do_exchange(descriptor) for _ in range(30)]
        for writer, _ in calls:
            writer.done_writing()
        eventually(lambda: table.database.metrics()["server"]["reply_bytes"] > 70_000_000)
        for _ in range(200):
            batch = table.sampler().sample(4)
            assert table.update_priorities(batch.ids, 1.0) == 4
        assert server.resident_bytes() - before < 250 << 20
        for _, reader in calls:
            reader.cancel()
    eventually(lambda: table.database.metrics()["server"]["reply_bytes"] == 0)
    assert len(table.sampler().sample(400).ids) == 400
