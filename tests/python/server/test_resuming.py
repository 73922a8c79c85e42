"""Through a server, `resume` rewinds only what the learner itself wrote."""

import json
import os
import signal
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight
from served import eventually

import replaydb

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


def step(t, **flags):
    return {"observation": t, "next_observation": t + 1, **flags}


def row(t, terminated=False):
    return {name: [value] for name, value in step(t, terminated=terminated).items()}


def observations(table):
    return table.get(table.ids())["observation"].tolist() if len(table) else []


def outlines(table):
    return [(episode.length, episode.end) for episode in table.episodes()]


def live(server, work, end):
    """Runs `work` on the connection of a process that then ends in that way."""
    watcher = server.connect()
    clients = watcher.metrics()["server"]["clients"]
    if (child := os.fork()) == 0:
        try:
            work(db := replaydb.connect(server.address))
            db.close() if end == "closed" else db.commit()
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    eventually(lambda: watcher.metrics()["server"]["clients"] <= clients)
    if end == "killed with the server":
        server.crash("--grace", 60)


ENDS = pytest.mark.parametrize("end", ["killed", "closed", "killed with the server"])


@contextmanager
def left_alone(table):
    with pytest.warns(replaydb.ResumeWarning, match=f'table "{table}".*left as it is') as caught:
        yield
    assert len(caught) == 1


@ENDS
@pytest.mark.parametrize("write_batch", [1, 8])
def test_actors_keep_their_steps_and_episodes_and_the_learner_gets_its_own_back(
    server, end, write_batch
):
    actors = [server.start("--grace", 60).connect(write_batch=write_batch), server.connect()]
    plain, vector = (actor.table("online") for actor in actors)
    plain.add(step(0, terminated=False))
    vector.add_vector(row(100), autoreset="next_step")

    def learn(db):
        sampler, own = db.table("online").sampler("learner", seed=0), db.table("own")
        assert db.resume() is None
        own.add(step(0))
        sampler.sample(8)
        db.checkpoint("step-1", b"state")
        own.add(step(1))
        db.table("online").update_priorities(sampler.sample(8).ids, 2.0)

    live(server, learn, end)
    plain.add(step(1, terminated=False))
    vector.add_vector(row(101, terminated=True), autoreset="next_step")
    actors[0].commit()
    plain.add(step(2, terminated=False))
    learner = server.connect()
    with left_alone("online"):
        assert learner.resume() == b"state"
    assert outlines(learner.table("own")) == [(1, "cut")]

    plain.add(step(3, terminated=False))
    for t in [102, 200]:
        vector.add_vector(row(t), autoreset="next_step")
    assert sorted(observations(plain)) == [0, 1, 2, 3, 100, 101, 200]
    assert outlines(plain) == [(4, None), (2, "terminated"), (1, None)]
    unbroken = plain.sampler(seed=0)
    unbroken.sample(8)
    resumed = learner.table("online").sampler("learner", seed=0)
    assert resumed.sample(8).ids.tolist() == unbroken.sample(8).ids.tolist()


@ENDS
def test_an_idle_actor_goes_on_in_a_table_whose_priorities_are_rewound(server, end):
    table = server.start("--grace", 60).connect().table()
    table.extend({"observation": [0, 1], "next_observation": [1, 2]})

    def learn(db):
        db.checkpoint("c", b"state")
        db.table().update_priorities([0], 100.0)

    live(server, learn, end)
    assert server.connect().resume() == b"state"
    table.add(step(2))
    assert outlines(table) == [(3, None)]
    assert np.allclose(table.sampler(strategy="prioritized").sample(9).probabilities, 1 / 3)


@pytest.mark.parametrize("act", ["end", "filler"])
def test_an_actors_call_that_adds_no_step_is_not_rewound_either(server, act):
    table, learner = server.start().connect().table(), server.connect()
    table.add_vector(row(0, terminated=act == "filler"), autoreset="next_step")
    learner.checkpoint("c", b"state")
    if act == "end":
        table.end_episode()
    else:
        table.add_vector(row(1), autoreset="next_step")
    with left_alone("default"):
        learner.resume()
    table.add_vector(row(50), autoreset="next_step")
    assert observations(table) == [0, 50] and table.num_episodes == 2


def test_steps_that_another_client_has_taken_from_a_queue_do_not_come_back(server):
    learner, queue = server.start().connect(), server.connect().table(max_times_sampled=1)
    queue.extend({"observation": [0, 1, 2]})
    learner.checkpoint("c", b"state")
    queue.sampler(strategy="fifo").sample(2)
    with left_alone("default"):
        learner.resume()
    assert observations(queue) == [2]


def test_the_steps_of_a_stock_client_stay(server):
    learner = server.start(listen="127.0.0.1:0").connect()
    table = learner.table()
    learner.checkpoint("c", b"state")
    call = flight.FlightDescriptor.for_command(json.dumps({"op": "extend", "table": "default"}))

    def write(t):
        steps = pa.record_batch(row(t))
        with flight.connect(server.address) as client:
            with client.do_put(call, steps.schema)[0] as writer:
                writer.write_batch(steps)

    write(0)
    with left_alone("default"):
        assert learner.resume() == b"state"
    write(1)
    assert outlines(table) == [(2, None)]


def test_the_steps_of_a_learner_that_is_still_there_stay(server):
    first = server.start().connect()
    table = first.table()
    first.checkpoint("c", b"state")
    table.add(step(0))
    with left_alone("default"):
        assert server.connect().resume() == b"state"
    table.add(step(1))
    assert outlines(table) == [(2, None)]


@ENDS
@pytest.mark.parametrize("keep_open", [False, True])
def test_a_learner_that_writes_goes_on_from_its_checkpoint(server, end, keep_open):
    def learn(db):
        table, vector = db.table(), db.table("vector")
        table.add(step(0))
        vector.add_vector(row(0, terminated=True), autoreset="next_step")
        db.checkpoint("c", b"state")
        table.add(step(1))

    live(server.start("--grace", 60), learn, end)
    db = server.connect()
    assert db.resume(keep_open=keep_open) == b"state"
    db.table().add(step(1))
    db.table("vector").add_vector(row(1), autoreset="next_step")
    assert outlines(db.table()) == ([(2, None)] if keep_open else [(1, "cut"), (1, None)])
    assert observations(db.table("vector")) == ([0] if keep_open else [0, 1])


@ENDS
def test_a_first_run_starts_over_only_if_it_has_died(server, end):
    def learn(db):
        table = db.table()
        assert db.resume() is None
        table.add(step(0))

    live(server.start(), learn, end)
    db = server.connect()
    if end == "closed":
        assert db.resume() is None
    else:
        with pytest.warns(replaydb.ResumeWarning, match="set-aside"):
            assert db.resume() is None
        assert len(db.table()) == 0
        db.restore("set-aside")
    assert observations(db.table()) == [0]


def test_a_first_run_that_raises_has_died_although_it_closes(server):
    with pytest.raises(KeyboardInterrupt), server.start().connect() as db:
        table = db.table()
        db.resume()
        table.add(step(0))
        raise KeyboardInterrupt
    db = server.connect()
    with pytest.warns(replaydb.ResumeWarning, match="set-aside"):
        assert (db.resume(), len(db.table())) == (None, 0)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_learner_that_only_reads_ends_its_first_run_by_closing(server, restarts):
    with server.start().connect() as db:
        db.resume()
        if restarts:
            server.crash()
    assert server.connect().checkpoints() == []


def test_an_import_between_two_servers_stays(server, cli):
    def learn(db):
        db.table()
        db.checkpoint("c", b"state")

    live(server.start(), learn, "killed")
    server.stop()
    x = np.zeros((3, 1))
    np.savez(cli.folder / "a.npz", observations=x, actions=x, rewards=x[:, 0], terminals=[0, 0, 1])
    cli.run("import", "a.npz")
    db = server.start().connect()
    with left_alone("default"):
        assert db.resume() == b"state"
    assert len(db.table()) == 3


def test_other_clients_checkpoints_and_restores_are_followed_as_the_commands_are(server):
    def learn(db):
        db.checkpoint("best", b"0")
        for t in [1, 2, 3]:
            db.table().add(step(t))
            db.checkpoint(f"step-{t}", b"%d" % t, keep_last=2)

    live(server.start(), learn, "killed")
    with server.connect() as tool:
        tool.checkpoint("before-cleanup")
        names = [checkpoint.name for checkpoint in tool.checkpoints()]
    assert names == ["best", "step-2", "step-3", "before-cleanup"]
    with server.connect() as db:
        assert db.resume() == b"3"
    with server.connect() as tool:
        tool.restore("step-2")
    db = server.connect()
    assert db.resume() == b"2" and observations(db.table()) == [1, 2]


def test_what_a_resume_set_aside_comes_back_after_a_second_one(server):
    def learn(db):
        table = db.table()
        db.checkpoint("c", b"state")
        table.add(step(0))

    live(server.start(), learn, "killed")
    live(server, lambda db: db.resume(), "killed")
    db = server.connect()
    db.resume()
    assert len(db.table()) == 0
    db.undo_restore()
    assert observations(db.table()) == [0]


@pytest.mark.parametrize("writes", [False, True])
def test_serving_a_stopped_run_cuts_its_episodes_only_at_the_first_write(server, cli, writes):
    with replaydb.open(cli.db) as db:
        db.table().add(step(0))
    with server.start().connect() as db:
        assert observations(db.table()) == [0]
        if writes:
            db.table("other").add(step(0))
    server.stop()
    with replaydb.open(cli.db, keep_open=True) as db:
        assert outlines(db.table()) == [(1, "cut" if writes else None)]


@pytest.mark.parametrize("undoes", [False, True])
def test_an_actor_that_knows_nothing_of_a_restore_stores_no_filler_and_joins_no_episodes(
    server, undoes
):
    db, table = server.start().connect(), server.connect().table()

    def act(observations, terminated):
        steps = {"observation": observations, "terminated": terminated}
        table.add_vector(steps, autoreset="next_step")

    db.checkpoint("empty")
    act([0, 10], [False, False])
    db.restore()
    act([1, 11], [True, False])
    db.undo_restore() if undoes else db.restore()
    act([-1, 12], [False, False])
    assert observations(table) == [0, 10] * undoes + [12]
    assert table.num_episodes == len(table)
