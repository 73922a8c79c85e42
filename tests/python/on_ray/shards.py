"""What the checks share. It is loaded as a plugin, so that they all have one cluster."""

import os
import signal
from itertools import count

import numpy as np
import pytest
import ray
import ray_cluster

import replaydb
import replaydb.ray

NODES = ["first", "second", "second"]
NAMES = (f"table-{number}" for number in count())


@pytest.fixture(scope="session")
def cluster():
    with ray_cluster.two_nodes() as started:
        yield started


@pytest.fixture(scope="module")
def db(cluster, tmp_path_factory):
    """Three shards, which the checks of a file share since each takes a second to start."""
    placed = [{"resources": {node: 1}} for node in NODES]
    folder = tmp_path_factory.mktemp("shards")
    with replaydb.ray.open(folder, shards=3, actor_options=placed, commit_interval=None) as opened:
        yield opened


@pytest.fixture
def table(db):
    for checkpoint in db.checkpoints():
        db.delete_checkpoint(checkpoint.name)
    return db.table(next(NAMES))


def fill(table, sizes, priorities=None):
    """Numbers the steps in `x`, and returns their ids."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    ids = [
        table.extend(
            {"x": x}, stream=shard, priorities=None if priorities is None else priorities[x]
        )
        for shard, x in enumerate(parts)
        if len(x)
    ]
    return np.concatenate(ids)


def stored(table):
    return table.get(table.ids())["x"].tolist()


def on_shard(db, shard, function):
    return ray.get(
        db._link.actors[shard].__ray_call__.options(max_task_retries=-1).remote(function)
    )


def kill(db, shard):
    os.kill(on_shard(db, shard, lambda _: os.getpid()), signal.SIGKILL)


def dataset(path, steps, first=0):
    x = first + np.arange(steps)
    np.savez(path, observations=x, next_observations=x + 1, actions=x, rewards=x, terminals=x % 2)
    return path


def names(db):
    return [checkpoint.name for checkpoint in db.checkpoints()]
