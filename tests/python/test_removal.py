"""Where removers and queues meet imports, exports, attributes and other threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb

pytestmark = pytest.mark.also_served


def queue(db, size, **options):
    return db.table(rate_limiter=replaydb.Queue(size), max_times_sampled=1, **options)


def save_steps(path, count, width=1):
    observations = np.random.default_rng(count).random((count, width), np.float32)
    ends = np.arange(count) % 10 == 9
    np.savez(
        path,
        observations=observations,
        actions=np.zeros(count),
        rewards=np.zeros(count),
        terminals=ends,
    )
    return path


@pytest.mark.embedded_only
def test_an_export_has_the_observation_of_a_removed_step_as_a_final_one(db, tmp_path):
    table, t = db.table(capacity=4, remover="min_heap"), np.arange(5.0)
    steps = {"observation": t, "action": t, "reward": t, "terminated": t == 4}
    table.extend(steps, priorities=[1, 1, 0, 1, 1])
    table.export(tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["observations"].tolist() == [0, 1, 3, 4]
        assert saved["next_observations"].tolist() == [1, 2, 4, 4]


@pytest.mark.embedded_only
def test_an_import_that_overflows_a_queue_leaves_it_its_size(db, tmp_path):
    table = queue(db, 100, capacity=100)
    table.import_dataset(save_steps(tmp_path / "steps.npz", 500))
    drawn = table.sampler(strategy="fifo", fields=["observation", "action", "reward"]).sample(100)
    assert len(table.extend(dict(drawn), timeout=0)) == 100


@pytest.mark.embedded_only
def test_imports_free_what_the_remover_takes(db, tmp_path):
    table = db.table(capacity=1000, remover="lifo")
    for count in range(5000, 5050, 10):
        table.import_dataset(save_steps(tmp_path / f"{count}.npz", count, 250))
    db.compact()
    assert db.path.stat().st_blocks * 512 < 5_000_000


@pytest.mark.embedded_only
def test_a_small_table_of_large_steps_keeps_few_holes(db):
    table, random = db.table(capacity=5, remover="lifo"), np.random.default_rng(0)
    for _ in range(100):
        table.add({"x": random.integers(256, size=1 << 20, dtype=np.uint8), "terminated": True})
    db.compact()
    assert db.path.stat().st_blocks * 512 < 40 << 20


def test_attributes_for_an_episode_that_has_been_taken_are_skipped(db):
    table = queue(db, 10)
    with pytest.raises(replaydb.NotFoundError):
        table.end_episode(attributes={"seed": 1})
    table.extend({"reward": [0.0, 1.0], "terminated": [False, True]})
    table.sampler(strategy="fifo").sample(2)
    table.end_episode(attributes={"seed": 1})
    table.add({"reward": 0.0})
    assert [episode.attributes for episode in table.episodes()] == [{}]


def test_a_batch_is_refused_if_only_a_waiting_write_could_complete_it(db):
    table, rows = queue(db, 43), {"observation": np.zeros(8)}
    for _ in range(5):
        table.add_vector(rows, autoreset="disabled")
    with ThreadPoolExecutor() as threads:
        threads.submit(table.add_vector, rows, autoreset="disabled", timeout=30)
        with pytest.raises(replaydb.InvalidInputError, match="admits no write"):
            table.sampler(strategy="fifo").sample(35, timeout=20)
        table.sampler(strategy="fifo").sample(8)


@pytest.mark.embedded_only
def test_discarding_beside_a_learner_strands_no_step_in_a_queue(db):
    table, steps = queue(db, 64), {"x": np.zeros((4, 20_000), np.uint8)}
    sampler = table.sampler(strategy="fifo")

    def act():
        for _ in range(5000):
            table.extend(steps, stream=0, timeout=10)
            table.extend(steps, stream=1, timeout=10)
            table.discard_episode(0)

    with ThreadPoolExecutor() as threads:
        actor = threads.submit(act)
        while not actor.done():
            with contextlib.suppress(replaydb.TimedOutError):
                sampler.sample(2, timeout=0.01)
    actor.result()
    while len(table):
        sampler.sample(1, timeout=0)
    assert len(table.extend({"x": np.zeros((64, 20_000), np.uint8)}, timeout=0)) == 64


def test_settings_that_are_left_out_are_kept_and_info_shows_them(cli):
    with replaydb.open(cli.db) as db:
        queue(db, 10, capacity=10, remover="prioritized", remover_alpha=0.5)
        db.table(remover="prioritized")
        with pytest.raises(replaydb.InvalidInputError, match="0.5"):
            db.table(remover="prioritized", remover_alpha=1.0)
    shown = cli.json("info")["tables"]["default"]
    assert shown["remover"] == {"prioritized": {"alpha": 0.5}}
    assert (shown["rate_limiter"], shown["max_times_sampled"]) == ("Queue(10)", 1)
    assert "rate limiter Queue(10)" in cli.run("info").stdout
