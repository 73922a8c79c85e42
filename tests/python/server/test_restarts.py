"""Killing servers, clients and connections."""

import multiprocessing
import os
import random
import select
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from served import eventually

import replaydb

NO_TIMED_COMMITS = ("--commit-interval", 1000)


def step(t):
    return {"observation": t, "next_observation": t + 1}


def observations(table):
    return table.get(table.ids())["observation"].tolist()


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
@pytest.mark.parametrize("write_batch", [1, 4])
def test_a_crash_loses_nothing_of_a_client_that_lives_on(server, listen, write_batch):
    table = server.start(*NO_TIMED_COMMITS, listen=listen).connect(write_batch=write_batch).table()
    for t in range(30):
        table.add(step(t))
        if t == 9:
            table.database.commit()
        if t in (5, 15, 25):
            server.crash(*NO_TIMED_COMMITS, "--grace", 60)
    assert observations(table) == list(range(30))
    assert [episode.end for episode in table.episodes()] == [None]


def test_an_idle_client_resends_by_itself(server):
    server.start(*NO_TIMED_COMMITS).connect().table().add(step(0))
    server.crash()
    watched = server.connect().table()
    eventually(lambda: len(watched) == 1)


def test_sigterm_commits_and_ends_waits_and_ids_stay_good(server, cli):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table, waiting, drawn = db.table(), db.table("w", rate_limiter=replaydb.MinSize(1)), []
    first = table.add(step(0))
    waiter = threading.Thread(target=lambda: drawn.append(waiting.sampler().sample(1)))
    waiter.start()
    eventually(lambda: db.metrics()["tables"]["w"]["sample_waits"]["waiting"])
    assert server.stop() == 0
    assert cli.json("info")["tables"]["default"]["steps"] == 1
    assert not (cli.folder / "s").exists()
    server.start()
    assert table.update_priorities([first], 2.0) == 1
    waiting.add({"x": 7})
    waiter.join()
    assert drawn[0]["x"].tolist() == [7]


def test_a_call_gives_up_on_a_server_that_stays_away(server):
    with pytest.raises(ConnectionError, match="cannot reach"):
        server.connect()
    table = server.start().connect(timeout=0.2).table()
    server.stop()
    with pytest.raises(replaydb.DisconnectedError):
        table.add(step(0))
    server.start()
    table.add(step(5))
    assert observations(table) == [5]


class Relay:
    """Passes connections on to a server, and can lose a reply together with its connection."""

    def __init__(self, target, path, word=b"durable"):
        self.word = word
        self.listener, self.loses_a_reply = socket.socket(socket.AF_UNIX), False
        self.listener.bind(str(path))
        self.listener.listen()
        threading.Thread(target=self.run, args=[str(target)], daemon=True).start()

    def run(self, target):
        with suppress(OSError):
            while True:
                ends = [self.listener.accept()[0], target]
                threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, client, target):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(ConnectionError):
            server.connect(target)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if source is server and self.loses_a_reply and self.word in data:
                    self.loses_a_reply = False
                    return
                (server if source is client else client).sendall(data)

    def close(self):
        self.listener.close()


def test_a_write_whose_reply_is_lost_lands_once_and_returns_its_ids(server, cli):
    server.start()
    with closing(Relay(cli.folder / "s", cli.folder / "r")) as relay:
        with replaydb.connect(f"unix:{cli.folder / 'r'}") as db:
            table = db.table()
            for t in range(0, 6, 2):
                relay.loses_a_reply = True
                assert table.extend({"observation": [t, t + 1]}).tolist() == [t, t + 1]
                assert not relay.loses_a_reply
            assert observations(table) == list(range(6))


def test_a_refusal_whose_reply_is_lost_is_still_reported(server, cli):
    server.start()
    with closing(Relay(cli.folder / "s", cli.folder / "r")) as relay:
        with replaydb.connect(f"unix:{cli.folder / 'r'}", write_batch=10) as db:
            table = db.table(schema={"observation": ("uint8", ())})
            table.add({"observation": 0})
            relay.loses_a_reply = True
            with pytest.raises(replaydb.InvalidInputError, match="earlier write was refused"):
                for value in (999, 3):
                    table.add({"observation": value})
                db.commit()
            assert observations(table)[0] == 0 and not relay.loses_a_reply


@pytest.mark.parametrize("width", [1, 20_000])
def test_a_batch_of_a_queue_whose_reply_is_lost_comes_again(server, cli, width):
    steps = {"observation": np.arange(7)[:, None].repeat(width, 1)}
    server.start("--grace", 60).connect().table(max_times_sampled=1).extend(steps)
    with closing(Relay(cli.folder / "s", cli.folder / "r", b'"rows":2')) as relay:
        with replaydb.connect(f"unix:{cli.folder / 'r'}") as db:
            sampler = db.table().sampler(strategy="fifo")
            for t in range(0, 6, 2):
                relay.loses_a_reply = True
                assert sampler.sample(2)["observation"][:, -1].tolist() == [t, t + 1]
                assert not relay.loses_a_reply


def test_batches_drawn_ahead_from_a_queue_outlast_the_rewind_of_another_table(server):
    db = server.start().connect()
    db.table("other")
    db.checkpoint("c")
    queue = db.table(max_times_sampled=1)
    queue.extend({"observation": np.arange(20)})
    batches = queue.sampler(strategy="fifo").batches(1, exact=False)
    next(batches)
    eventually(lambda: len(queue) <= 17)
    db.restore()
    assert [next(batches)["observation"][0] for _ in range(5)] == [1, 2, 3, 4, 5]


def test_writers_outlast_stops_of_the_server(server):
    server.start()
    tables, is_over = [server.connect().table() for _ in range(4)], threading.Event()

    def write(table):
        count = 0
        while not is_over.is_set():
            count += table.add({"observation": 0}) is not None
        return count

    with ThreadPoolExecutor(4) as threads:
        counts = threads.map(write, tables)
        try:
            for _ in range(12):
                goal = len(tables[0]) + 8
                eventually(lambda goal=goal: len(tables[0]) >= goal)
                assert server.stop() == 0
                server.start()
        finally:
            is_over.set()
    assert sum(counts) == len(tables[0])


def test_a_crash_undoes_neither_a_clear_nor_the_draws_of_a_client_that_has_closed(server):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table = db.table(max_times_sampled=1)
    table.extend({"observation": [0, 1]})
    db.commit()
    table.clear()
    table.extend({"observation": [2, 3, 4]})
    server.crash(*NO_TIMED_COMMITS)
    db.commit()
    assert observations(table) == [2, 3, 4]
    with server.connect() as learner:
        learner.table().sampler(strategy="fifo").sample(2)
    server.crash()
    assert observations(table) == [4]


def test_a_restored_beta_outlasts_a_restart(server):
    db = server.start().connect()
    sampler = db.table().sampler("learner", strategy="prioritized", beta=0.4)
    db.checkpoint("c")
    sampler.beta = 0.9
    db.restore()
    server.stop()
    server.start()
    assert sampler.beta == 0.4


def test_a_client_sends_nothing_to_a_server_of_another_database(server, cli):
    table = server.start(*NO_TIMED_COMMITS).connect().table()
    table.add(step(0))
    server.stop(signal.SIGKILL)
    moved = cli.db.rename(cli.folder / "moved")
    other = server.start().connect()
    other.table()
    for call in [lambda: table.add(step(1)), lambda: table.database.checkpoint("c")]:
        with pytest.raises(replaydb.DisconnectedError, match="another database"):
            call()
    assert len(other.table()) == 0 and other.checkpoints() == []
    other.close()
    server.stop()
    moved.replace(cli.db)
    server.start()
    assert observations(table) == [0]


def test_a_restore_leaves_no_episode_open_whose_client_has_gone(server):
    db, actor = server.start().connect(), server.connect()
    db.table().add(step(0))
    actor.table().add(step(10))
    actor.checkpoint("c")
    actor.close()
    db.restore(keep_open=True)
    assert [episode.end for episode in db.table().episodes()] == [None, "cut"]


@pytest.mark.parametrize("how", ["restore", "another client's restore", "crash"])
@pytest.mark.parametrize("draws_again", [False, True])
def test_an_update_from_before_ids_were_rewound_is_refused(server, how, draws_again):
    db = server.start().connect()
    table = db.table(mutable=["x"])
    table.extend({"x": np.zeros(1000)})
    db.checkpoint("c")
    sampler = table.sampler(strategy="prioritized", seed=0)
    old = sampler.sample(16)
    if how == "crash":
        server.crash()
    else:
        (db if how == "restore" else server.connect()).restore("c")
    if draws_again:
        assert sampler.sample(16).ids.tolist() != old.ids.tolist()
    for _ in range(2):
        with pytest.raises(replaydb.StaleIdsError, match="restore or a crash"):
            table.update_priorities(old.ids, 1e6)
    table.get(old.ids)
    with pytest.raises(replaydb.StaleIdsError):
        table.update(old.ids[:8], {"x": np.ones(8)})
    new = sampler.sample(16)
    assert np.allclose(new.probabilities, 1e-3) and not new["x"].any()
    assert table.update_priorities(new.ids, 2.0) == 16


def test_writes_that_a_restore_has_undone_are_not_sent_again(server):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table = db.table()
    db.checkpoint("empty")
    table.add(step(0))
    server.connect().restore("empty")
    server.crash()
    table.add(step(7))
    assert observations(table) == [7]


def act(address, actor, acknowledged):
    """Writes numbered steps for ever, and says how many its commits have covered."""
    while True:
        with suppress(replaydb.DisconnectedError):
            db = replaydb.connect(address, write_batch=[1, 8][actor % 2], timeout=600)
            break
        time.sleep(0.02)
    table = db.table()
    for t in range(10**9):
        table.add({**step(actor * 10**9 + t), "noise": np.full(50, t, np.int32)})
        time.sleep(0.004)
        if t % 20 == 19:
            db.commit()
            acknowledged[actor] = t + 1


def start_actor(server, actor, acknowledged):
    process = multiprocessing.get_context("fork").Process(
        target=act, args=(server.address, actor, acknowledged), daemon=True
    )
    process.start()
    return process


@pytest.mark.parametrize("restarts", [False, True])
def test_the_episode_of_a_vanished_actor_is_cut(server, restarts):
    table = server.start("--grace", 0.2).connect().table()
    acknowledged = multiprocessing.RawArray("q", 1)
    actor = start_actor(server, 0, acknowledged)
    eventually(lambda: acknowledged[0])
    assert [episode.end for episode in table.episodes()] == [None]
    if restarts:
        server.stop(signal.SIGKILL)
    actor.kill()
    if restarts:
        server.start("--grace", 0.2)
    eventually(lambda: [episode.end for episode in table.episodes()] == ["cut"])


def test_fifty_kills_among_sixteen_actors_lose_no_acknowledged_step_and_repeat_none(server, cli):
    chance, kills = random.Random(0), int(os.environ.get("REPLAYDB_SERVER_KILLS", 50))
    acknowledged = multiprocessing.RawArray("q", 16 + kills)
    server.start("--commit-interval", 0.05)
    actors = {actor: start_actor(server, actor, acknowledged) for actor in range(16)}
    try:
        for kill in range(kills):
            # So that every kill comes while steps are being acknowledged.
            eventually(lambda before=sum(acknowledged): sum(acknowledged) > before)  # noqa: B008
            time.sleep(chance.uniform(0, 0.1))
            server.stop(signal.SIGKILL)
            actors.pop(chance.choice(list(actors))).kill()
            server.start("--commit-interval", 0.05)
            actors[16 + kill] = start_actor(server, 16 + kill, acknowledged)
        before = list(acknowledged)
        eventually(lambda: all(acknowledged[actor] > before[actor] for actor in actors))
    finally:
        for process in actors.values():
            process.kill()
            process.join()
        server.stop(signal.SIGKILL)

    cli.run("verify")
    with replaydb.open(cli.db, readonly=True) as db:
        stored = db.table().get(db.table().ids())
    actor_of, t = np.divmod(stored["observation"], 10**9)
    assert (stored["noise"] == t[:, None]).all()
    assert (stored["next_observation"] == stored["observation"] + 1).all()
    for actor, count in enumerate(acknowledged):
        own = t[actor_of == actor]
        assert own.tolist() == list(range(len(own))) and len(own) >= count


def test_the_server_commits_what_many_clients_keep_before_any_one_has_much(server):
    server.start(*NO_TIMED_COMMITS)
    tables = [server.connect().table() for _ in range(8)]
    for table in tables * 5:
        table.add({"x": np.zeros(1 << 20, np.uint8)})
    with replaydb.open(server.cli.db, readonly=True) as follower:
        eventually(lambda: len(follower.table()) >= 32)
