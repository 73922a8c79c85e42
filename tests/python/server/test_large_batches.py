"""Batches that come through shared memory, or through the socket in many pieces."""

import itertools
import multiprocessing
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import eventually

import replaydb

FRAMES = np.random.default_rng(0).random((61, 64, 64), np.float32)
ROUTES = {"shared": 256 << 20, "partly shared": 700_000, "socket": 0}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")


def fill(table):
    t = np.arange(60)
    steps = {"reward": t * 1.0, "observation": FRAMES[:-1], "next_observation": FRAMES[1:]}
    table.extend(
        {**steps, "seen": FRAMES[1:] > 0.5, "task": list(map(str, t)), "truncated": t % 6 == 5}
    )
    return table


def shared_bytes(db):
    return db.metrics()["server"]["shared_bytes"]


def drawn(db):
    first, second = fill(db.table("first")), fill(db.table("second"))
    samplers = [
        first.sampler(seed=1),
        # These must zero what an earlier batch has left in a block.
        first.sampler(seed=2, frame_stack=4, frame_pad="zero"),
        first.sampler(seed=3, slice_length=8, pad=True),
        first.sampler(seed=4, windows={"observation": [-3, 3]}, window_pad="zero"),
        replaydb.mix({first.sampler(seed=5): 1, second.sampler(seed=6): 1}),
    ]
    return [sampler.sample(size) for size in (32, 32, 1, 8) for sampler in samplers]


@on_linux
@pytest.mark.parametrize("limit", ROUTES.values(), ids=ROUTES)
def test_they_equal_an_opened_database_s_and_stay_as_they_are(server, tmp_path, limit):
    db = server.start("--max-shared-bytes", limit).connect()
    with replaydb.open(tmp_path / "own") as own:
        for batch, expected in zip(drawn(db), drawn(own), strict=True):
            assert list(batch) == list(expected) and np.array_equal(batch.ids, expected.ids)
            for name in batch:
                assert batch[name].dtype == expected[name].dtype
                assert np.array_equal(batch[name], expected[name]), name
    assert shared_bytes(db) <= limit and (shared_bytes(db) > 0) == (limit > 0)


def relabelled(db):
    def compute_reward(achieved, desired, rows):
        return (achieved - desired).sum(axis=(1, 2)) + rows["reward"] + 10_000

    goals = {"achieved_goal": FRAMES, "desired_goal": -FRAMES}
    before, after = ({k: v[part] for k, v in goals.items()} for part in (slice(60), slice(1, 61)))
    t, table = np.arange(60), db.table()
    steps = {"observation": before, "next_observation": after, "reward": t * 1.0}
    table.extend(steps | {"truncated": t % 6 == 5})

    def sampler(seed, **options):
        return table.sampler(
            seed=seed, hindsight="future", compute_reward=compute_reward, **options
        )

    samplers = [
        sampler(1, n_step=3, frame_stack=2),
        sampler(2, windows={"observation": [-1, 0], "reward": [0, 1]}),
        replaydb.mix({sampler(3, n_step=2): 1, sampler(4, n_step=3, gamma=0.5): 1}),
    ]
    drawn_ahead = next(sampler(5, n_step=2).batches(32, prefetch=1, exact=False))
    return [drawn_ahead, *(each.sample(32) for each in samplers * 2)]


@on_linux
@pytest.mark.parametrize("limit", [ROUTES["shared"], ROUTES["socket"]])
def test_relabelled_rows_get_the_rewards_that_an_opened_database_gives(server, tmp_path, limit):
    db = server.start("--max-shared-bytes", limit).connect()
    with replaydb.open(tmp_path / "own") as own:
        for batch, expected in zip(relabelled(db), relabelled(own), strict=True):
            assert batch["reward"].max() > 1000, "no stored reward is so large"
            np.testing.assert_equal(dict(batch), dict(expected))
    assert (shared_bytes(db) > 0) == (limit > 0)


@on_linux
def test_blocks_are_used_again_and_never_by_two_at_once(server):
    db = server.start().connect()
    fill(db.table())

    def learn(connection):
        sampler = connection.table().sampler(fields=["observation"])
        for batch in itertools.islice(sampler.batches(64, exact=False), 150):
            assert np.array_equal(batch["observation"], FRAMES[batch.ids])

    with ThreadPoolExecutor() as threads:
        list(threads.map(learn, [db, db, server.connect(), server.connect()]))
    # Each of the four holds a batch, has two under way, and may have two to give back.
    assert 0 < shared_bytes(db) <= 20 << 20


@on_linux
def test_what_is_written_to_a_batch_stays_in_it(server):
    sampler = fill(server.start().connect().table()).sampler()
    for _ in range(5):
        batch = sampler.sample(16)
        assert np.array_equal(batch["observation"], FRAMES[batch.ids])
        batch["observation"][::2] = 7
        sampler.sample(16)
        assert (batch["observation"][::2] == 7).all()


@on_linux
def test_a_batch_outlasts_its_server_and_a_forked_child_keeps_its_own(server):
    sampler = fill(server.start().connect().table()).sampler()
    batch, context = sampler.sample(16), multiprocessing.get_context("fork")
    held, has_drawn_more = [batch["observation"], FRAMES[batch.ids]], context.Event()

    def compare_later():
        has_drawn_more.wait(60)
        sys.exit(not np.array_equal(*held))

    child = context.Process(target=compare_later)
    child.start()
    held.clear()
    for _ in range(5):
        batch = sampler.sample(16)
    has_drawn_more.set()
    child.join()
    server.crash()
    assert child.exitcode == 0 and np.array_equal(batch["observation"], FRAMES[batch.ids])


@on_linux
def test_a_queue_loses_no_step_to_a_client_that_cannot_open_its_blocks(server):
    table = fill(server.start().connect().table(max_times_sampled=1))
    sampler, limits = table.sampler(strategy="fifo"), resource.getrlimit(resource.RLIMIT_NOFILE)
    batches = [sampler.sample(5)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        batches += [sampler.sample(5) for _ in range(3)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    batches.append(sampler.sample(5))
    for name, expected in {"observation": FRAMES[:25], "next_observation": FRAMES[1:26]}.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), expected)
    assert len(table) == 35


@pytest.mark.parametrize("prefetch", [1, 2, 5])
def test_prefetching_keeps_a_queue_s_order_and_draws_no_further_ahead(server, prefetch):
    table = fill(server.start().connect().table(max_times_sampled=1))
    batches = table.sampler(strategy="fifo").batches(5, prefetch=prefetch, exact=False)
    for first in range(0, 30, 5):
        assert np.array_equal(next(batches)["observation"], FRAMES[first : first + 5])
    eventually(lambda: len(table) <= 30 - 5 * prefetch)
    # A further draw would have had time by then.
    time.sleep(0.3)
    assert len(table) == 30 - 5 * prefetch


@on_linux
def test_a_client_shares_memory_with_the_next_server_too(server):
    db = server.start().connect()
    batches = fill(db.table()).sampler().batches(16, exact=False)
    for how in (signal.SIGKILL, signal.SIGTERM):
        next(batches)
        server.stop(how)
        server.start()
        for batch in itertools.islice(batches, 5):
            assert np.array_equal(batch["observation"], FRAMES[batch["reward"].astype(int)])
        assert shared_bytes(db) > 0
