"""Shards that die, and nodes that lose their files or are lost."""

import os
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
import ray_cluster
from conftest import ROOT
from shards import NODES, fill, kill, on_shard, stored

import replaydb
import replaydb.ray

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


def check_a_killed_shard_comes_back_and_restores(db, table):
    fill(table, [4, 3, 2])
    sampler = table.sampler("learner", strategy="prioritized", seed=0)
    db.checkpoint("before", b"state")
    expected = sampler.sample(64)
    table.add({"x": 9})
    db.commit()
    bystander = pickle.loads(pickle.dumps(db))
    table.add({"x": 10})
    table.add({"x": 11}, stream=1)
    node = on_shard(db, 0, lambda _: ray.get_runtime_context().get_node_id())
    kill(db, 0)

    with pytest.raises(replaydb.StaleIdsError, match=r"\[0\]"):
        table.update_priorities(expected.ids, 5)
    with pytest.raises(replaydb.StaleIdsError):
        table.update_priorities(expected.ids, 5)
    bystander.commit()
    with pytest.raises(replaydb.DisconnectedError, match=r"shards \[0\]"):
        db.checkpoint("after")
    db.commit()
    assert sorted(stored(table)) == [*range(10), 11]
    assert on_shard(db, 0, lambda _: ray.get_runtime_context().get_node_id()) == node

    assert db.restore() == b"state" and stored(table) == list(range(9))
    batch = sampler.sample(64)
    assert (batch.ids == expected.ids).all() and table.update_priorities(batch.ids, 2) == 64


def check_a_write_is_not_sent_again_after_a_death(db, table):
    def die_after_the_next_write(shard):
        write = shard.on_table

        def on_table(*arguments):
            write(*arguments)
            shard.on_database("commit")
            os.kill(os.getpid(), signal.SIGKILL)

        shard.on_table = on_table

    db.table(table.name, schema={"x": ("int64", ())})
    db.commit()
    on_shard(db, 1, die_after_the_next_write)
    with pytest.raises(replaydb.DisconnectedError, match="may have landed"):
        table.add({"x": 0}, stream=1)
    table.add({"x": 1}, stream=1)
    assert stored(table) == [0, 1]


def check_the_manual_and_reopening(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [snippet, *_] = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.S)
    names = {}
    exec(snippet, names)
    with pytest.raises(replaydb.ClosedError):
        len(names["table"])
    first, second = (tmp_path / "run.shards" / f"shard-{n}.replay" for n in range(2))
    for paths, error, reason in [
        ([first], replaydb.InvalidInputError, "is shard 0 of 2"),
        ([second, first], replaydb.InvalidInputError, "is shard 1 of 2"),
        ([first, tmp_path / "gone.replay"], replaydb.MissingFileError, "gone.replay"),
    ]:
        with pytest.raises(error, match=reason):
            replaydb.ray.open(paths)
    assert not (tmp_path / "gone.replay").exists()


def check_a_shard_starts_only_where_its_own_file_is(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, first, second = (
        ray_cluster.OWN_DISK / "run",
        *({"resources": {n: 1}} for n in NODES[:2]),
    )
    here, there = (Path.home() / node / "run" for node in NODES[:2])
    with replaydb.ray.open(folder, shards=2, actor_options=[second, second]) as db:
        fill(db.table(), [1, 1])

    def refused(error, reason, **options):
        with pytest.raises(error, match=reason):
            replaydb.ray.open(folder, shards=2, **options)

    refused(replaydb.MissingFileError, "shard 0 is on .* no such node", actor_options=first)
    away = there.rename(there.with_name("down"))
    refused(replaydb.MissingFileError, "shard 0 is on no node that is up")
    assert not here.exists() and not there.exists()
    away.rename(there)
    here.mkdir()
    (here / "shard-0.replay").write_bytes(b"another run's")
    refused(replaydb.InvalidInputError, "different files for shard 0")
    (here / "shard-0.replay").unlink()
    (there / "shard-1.replay").rename(here / "gone")
    down = {"resources": {"third": 1}}
    refused(replaydb.MissingFileError, "shard 1 is on no node", actor_options=[second, down])
    (here / "gone").rename(here / "shard-1.replay")
    with replaydb.ray.open(folder, shards=2) as db:
        assert stored(db.table()) == [0, 1]

    monkeypatch.setattr(replaydb.ray._placement, "PATIENCE_SECONDS", 0.1)
    for options in [down, {"num_cpus": 10_000}]:
        with pytest.raises(replaydb.DisconnectedError, match="room for shard 0"):
            replaydb.ray.open(tmp_path / "new", shards=1, actor_options=options)


def check_a_lost_node_loses_no_committed_step(cluster, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    disk, folder = Path.home() / "third", ray_cluster.OWN_DISK / "lost"
    disk.mkdir()

    def start_node():
        with monkeypatch.context() as patch:
            patch.chdir(disk)
            return cluster.add_node(resources={"third": 100})

    def train(db, start, stop):
        table = db.table("online")
        sampler = table.sampler("learner", strategy="prioritized", seed=0)
        for turn in range(start, stop):
            table.extend({"reward": turn * 10.0 + np.arange(10)}, stream=turn % 2)
            batch = sampler.sample(16)
            table.update_priorities(batch.ids, 1 + batch["reward"])
        return table

    node, placed = start_node(), [{"resources": {name: 1}} for name in ("first", "third")]
    options = {"shards": 2, "actor_options": placed, "commit_interval": None}
    with pytest.raises(replaydb.DisconnectedError, match="shard 1"):
        with replaydb.ray.open(folder, **options) as db:
            train(db, 0, 6)
            db.commit()
            train(db, 6, 8)
            cluster.remove_node(node, allow_graceful=False)
            # Ray still takes the node for alive.
            with ThreadPoolExecutor() as pool:
                opening = pool.submit(replaydb.ray.open, folder, shards=2, readonly=True)
                train(db, 8, 10)
    with pytest.raises(replaydb.MissingFileError, match="shard 1 is on no node that is up"):
        opening.result()
    start_node()
    with replaydb.ray.open(folder, shards=2) as db:
        table = train(db, 10, 12)
        turns, counts = np.unique(table.get(table.ids())["reward"] // 10, return_counts=True)
    # The first node has committed its later steps at the close, and may have got turn 8.
    assert ({*turns.tolist()} - {8}, set(counts)) == ({0, 1, 2, 3, 4, 5, 6, 10, 11}, {10})
