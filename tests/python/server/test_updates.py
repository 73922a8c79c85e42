"""Updates by id, across restores and crashes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import eventually

import replaydb

NO_TIMED_COMMITS = ("--commit-interval", 1000)
UPDATES = [
    pytest.param(lambda table, ids: table.update_priorities(ids, 5.0), id="update_priorities"),
    pytest.param(lambda table, ids: table.update(ids, {"x": np.ones(len(ids))}), id="update"),
]


def filled(server):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table = db.table(mutable=["x"])
    ids = table.extend({"x": np.zeros(10)})
    db.checkpoint("c")
    return db, table, ids


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("call", ["commit", "checkpoint", "close"])
def test_an_update_that_a_crash_has_lost_is_reported_once(server, update, call):
    db, table, ids = filled(server)
    bystander = server.connect()
    update(table, ids)
    server.crash(*NO_TIMED_COMMITS)
    bystander.commit()
    assert update(table, table.ids()) == 10
    with pytest.raises(replaydb.DisconnectedError, match="lost this client's last updates"):
        getattr(db, call)(*["later"] * (call == "checkpoint"))
    db.close()
    assert len(bystander.checkpoints()) == 1 + (call == "checkpoint")


@pytest.mark.parametrize("how", ["another's commit", "a stop"])
def test_an_update_that_has_outlasted_the_server_is_not_reported(server, how):
    db, table, ids = filled(server)
    table.update(ids, {"x": np.ones(10)})
    if how == "a stop":
        server.stop()
        server.start()
    else:
        server.connect().commit()
        server.crash()
    db.checkpoint("later", b"state")
    assert table.get(ids)["x"].all()
    server.cli.run("verify")


def test_a_lost_update_of_an_attached_table_is_reported(server, cli):
    with replaydb.open(cli.folder / "source") as source:
        source.table().extend({"x": [1, 2]})
    with replaydb.open(cli.db) as run:
        run.attach(cli.folder / "source")
    db = server.start(*NO_TIMED_COMMITS).connect()
    db.table().update_priorities([0], 5.0)
    server.crash()
    with pytest.raises(replaydb.DisconnectedError, match="lost"):
        db.commit()


@pytest.mark.parametrize("update", UPDATES)
def test_a_refused_update_is_reported_by_the_next_commit_too(server, update):
    db, table, ids = filled(server)
    db.restore()
    with pytest.raises(replaydb.StaleIdsError, match="from `ids`"):
        update(table, ids)
    db.checkpoint("a trainer that has dropped the batch goes on")
    with pytest.raises(replaydb.StaleIdsError, match="all else is committed"):
        db.commit()
    db.commit()


WAYS_TO_GET_IDS = {
    "add": lambda table: [table.add({"x": 0.0})],
    "extend": lambda table: table.extend({"x": np.zeros(5)}),
    "add_vector": lambda table: table.add_vector({"x": np.zeros(3)}, autoreset="disabled"),
    "ids": lambda table: table.ids(),
    "episode": lambda table: table.episode(0).ids,
    "sample": lambda table: table.sampler().sample(8).ids,
    "slices": lambda table: table.sampler(slice_length=12, pad=True).sample(2).step_ids.ravel(),
    "batches": lambda table: next(table.sampler().batches(8, exact=False)).ids,
    "mix": lambda table: replaydb.mix({table.sampler(): 1}).sample(8).ids,
}


def test_fresh_ids_work_for_their_client_and_for_one_that_it_passes_them_to(server):
    db, table, _ = filled(server)
    updater = server.connect().table()
    for way, get in WAYS_TO_GET_IDS.items():
        table.extend({"x": np.zeros(20)})
        updater.update_priorities(table.ids(), 1.0)
        db.restore()
        ids = np.array(get(table), np.uint64)
        live = np.isin(ids, np.arange(30)).sum()
        assert updater.update_priorities(ids, 2.0) == live, way
        assert table.update_priorities(ids, 2.0) == live, way
    db.commit()


def test_ids_that_another_client_has_drawn_since_work_if_they_are_the_same_steps(server):
    db, table, ids = filled(server)
    db.restore()
    assert table.update_priorities(server.connect().table().ids(), 2.0) == len(ids)


def test_batches_drawn_ahead_of_a_restore_are_not_handed_over_after_it(server):
    db, table, _ = filled(server)
    batches = table.sampler().batches(4, exact=False)
    next(batches)
    eventually(lambda: db.metrics()["tables"]["default"]["sampled"] >= 12)
    db.restore()
    assert table.update_priorities(next(batches).ids, 2.0) == 4


def test_a_batch_that_was_awaited_through_a_restore_has_fresh_ids(server):
    db = server.start().connect()
    table, other = db.table(rate_limiter=replaydb.MinSize(2)), server.connect()
    db.checkpoint("empty")
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(table.sampler().sample, 4)
        eventually(lambda: other.metrics()["tables"]["default"]["sample_waits"]["waiting"])
        other.restore()
        table.extend({"x": [1, 2]})
    assert table.update_priorities(batch.result().ids, 2.0) == 4


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("how", ["restore", "crash"])
def test_stale_ids_do_not_hit_the_steps_that_have_taken_their_place(server, update, how):
    db, table, _ = filled(server)
    with server.connect() as actor:
        actor.table().extend({"x": np.zeros(5)})
        stale = table.ids()[10:]
        if how == "crash":
            server.crash()
        else:
            db.restore()
            assert actor.table().extend({"x": np.zeros(5)}).tolist() == stale.tolist()
        assert len(actor.table().ids()) == 15
    for ids in [stale, stale[::-1]]:
        with pytest.raises(replaydb.StaleIdsError):
            update(table, ids)
    batch = table.sampler(strategy="prioritized").sample(100)
    assert not batch["x"].any() and np.allclose(batch.probabilities, 1 / 15)


def test_a_client_that_is_given_its_ids_has_every_stale_batch_refused(server):
    db, table, ids = filled(server)
    updater = server.connect().table()
    db.restore()
    for stale in [ids[:5], ids[:5], ids[5:]]:
        with pytest.raises(replaydb.StaleIdsError):
            updater.update_priorities(stale, 2.0)
    assert updater.update_priorities(table.sampler().sample(4).ids, 2.0) == 4


def test_ids_from_a_trainers_own_state_work_after_it_has_resumed(server):
    db, _, ids = filled(server)
    db.close()
    db = server.connect()
    db.resume()
    assert db.table().update_priorities(ids, 2.0) == 10
