"""Draws over shards, against what one table would give."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from served import eventually
from shards import fill, kill

import replaydb
import replaydb.ray

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


def assert_frequencies(drawn, chances):
    counts, expected = np.bincount(drawn, minlength=len(chances)), chances * len(drawn)
    assert not counts[chances == 0].any()
    counts, expected = counts[chances > 0], expected[chances > 0]
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    # Wilson and Hilferty's normal form of chi-square; 3.3 is one in a thousand.
    variance = 2 / (9 * freedom)
    assert abs(((statistic / freedom) ** (1 / 3) - 1 + variance) / variance**0.5) < 3.3


def check_uniform_draws_over_unequal_shards(table):
    ids = fill(table, [300, 3, 30])
    sampler = table.sampler(seed=0)
    batches = [sampler.sample(1000) for _ in range(30)]
    assert_frequencies(np.concatenate([batch["x"] for batch in batches]), np.full(333, 1 / 333))
    # Any part of a batch is a fair sample too.
    assert_frequencies(sampler.sample(20_000)["x"][:5000], np.full(333, 1 / 333))
    batch = batches[0]
    assert (batch.ids == ids[batch["x"]]).all() and (batch.weights == 1).all()
    np.testing.assert_allclose(batch.probabilities, 1 / 333)
    assert batch["x"].flags.writeable and sampler.num_eligible == 333


def check_prioritized_draws_and_weights_over_unequal_shards(table):
    random = np.random.default_rng(0)
    priorities = np.r_[random.uniform(1, 2, 200), 300, 900, 0, random.uniform(0.2, 0.5, 20)]
    fill(table, [200, 3, 20], priorities)
    masses = priorities**0.7
    sampler = table.sampler(strategy="prioritized", alpha=0.7, beta=0.5, epsilon=0, seed=0)
    drawn = np.concatenate([sampler.sample(2000)["x"] for _ in range(20)])
    assert_frequencies(drawn, masses / masses.sum())
    sampler.beta = 0.9
    # The small batches mostly miss the shard that has the least mass.
    for batch in [sampler.sample(n) for n in [2000, 1, 1, 1, 2]]:
        own = masses[batch["x"]]
        np.testing.assert_allclose(batch.probabilities, own / masses.sum(), rtol=1e-5)
        np.testing.assert_allclose(
            batch.weights, (own / masses[masses > 0].min()) ** -0.9, rtol=1e-5
        )
        assert batch.weights.dtype == np.float32


def check_empty_shards_and_zero_masses(table):
    sampler = table.sampler(strategy="prioritized", alpha=1, beta=1, epsilon=0, seed=0)
    with pytest.raises(replaydb.NothingToSampleError):
        sampler.sample(1)
    with pytest.raises(replaydb.TimedOutError):
        sampler.sample(1, timeout=0)
    ids = fill(table, [0, 4, 16], np.zeros(20))
    batch = sampler.sample(2000)
    assert_frequencies(batch["x"], np.full(20, 1 / 20))
    assert (batch.weights == 1).all() and np.allclose(batch.probabilities, 1 / 20)
    table.update_priorities(ids[:2], [2, 6])
    batch = sampler.sample(100)
    assert set(batch["x"]) == {0, 1}
    np.testing.assert_allclose(batch.weights, np.array([1, 1 / 3])[batch["x"]], rtol=1e-6)


def check_new_steps_get_the_largest_priority_of_any_shard(table):
    ids = fill(table, [1, 1, 0])
    assert table.update_priorities(ids, [1000, 2]) == 2
    table.add({"x": 2}, stream=1)
    batch = table.sampler(strategy="prioritized", alpha=1, epsilon=0, seed=0).sample(50)
    np.testing.assert_allclose(batch.probabilities, np.array([1000, 2, 1000])[batch["x"]] / 2002)


def check_seeded_draws_repeat_and_named_ones_resume(db, table):
    fill(table, [50, 5, 20], np.linspace(1, 9, 75))
    first, second = table.sampler(seed=1), table.sampler(seed=1).batches(9, exact=False)
    assert all((first.sample(9).ids == next(second).ids).all() for _ in range(4))
    assert (table.sampler(seed=1).sample(9).ids != table.sampler(seed=2).sample(9).ids).any()

    def train(sampler):
        for _, batch in zip(range(3), sampler.batches(16), strict=False):
            table.update_priorities(batch.ids, batch["x"] % 7)
            yield batch.ids.tolist(), batch.weights.tolist(), table.add({"x": 99}, stream=1)

    sampler = table.sampler("learner", strategy="prioritized", seed=0)
    sampler.beta = 0.7
    earlier = list(train(sampler))
    db.checkpoint("middle")
    expected = list(train(sampler))
    sampler.beta = 1.0
    db.restore(keep_open=True)
    with pytest.raises(replaydb.StaleIdsError):
        table.update_priorities(expected[0][0], 1)
    assert (
        list(train(table.sampler("learner", strategy="prioritized", seed=0))) == expected != earlier
    )


def check_limiters_count_the_whole_table(db):
    table = db.table("least", rate_limiter=replaydb.MinSize(10))
    sampler = db.table("least").sampler()
    fill(table, [5, 4, 0])
    with pytest.raises(replaydb.TimedOutError, match="9 steps"):
        sampler.sample(1, timeout=0)
    table.add({"x": 0})
    sampler.sample(1)

    # Writes may be from 10 to 30 samples ahead.
    table = db.table("ratio", rate_limiter=replaydb.SampleToInsertRatio(2, 10, 10))
    sampler = db.table("ratio").sampler()
    fill(table, [2, 8, 5])
    with pytest.raises(replaydb.TimedOutError):
        table.add({"x": 0}, stream=2, timeout=0)
    with ThreadPoolExecutor(10) as threads:
        writes = [threads.submit(table.add, {"x": 0}, stream=n, timeout=60) for n in range(10)]
        while db.metrics()["tables"]["ratio"]["insert_waits"]["waiting"] < 10:
            assert not any(write.done() for write in writes)
        assert len(table) == 15
        sampler.sample(20)
        assert len({write.result() for write in writes}) == 10
    sampler.sample(20)
    with pytest.raises(replaydb.TimedOutError):
        sampler.sample(1, timeout=0)


def check_copies_of_a_seeded_sampler_do_not_repeat_each_other(table):
    fill(table, [50, 50, 50])

    def draws():
        sampler = table.sampler(seed=0)
        sent = pickle.dumps(sampler)
        copies = [sampler, pickle.loads(sent), pickle.loads(sent)]
        return [tuple(copy.sample(20).ids) for copy in copies]

    assert len(set(draws())) == 3 and draws() == draws()


def check_batches_that_are_drawn_together_are_each_fair(table):
    priorities = np.r_[np.linspace(1, 2, 30), 40, 9]
    ids = fill(table, [30, 2, 0], priorities)
    options = {"strategy": "prioritized", "alpha": 1, "epsilon": 0, "windows": {"x": [0, 1]}}
    table.end_episode(0), table.end_episode(1)
    batches = list(
        islice(table.sampler(seed=0, **options).batches(50, prefetch=16, exact=False), 200)
    )
    drawn, chances = (
        np.array([batch["x"][:, 0] for batch in batches]),
        priorities / priorities.sum(),
    )
    assert len(np.unique(drawn, axis=0)) == 200
    for place in (0, 7):
        assert_frequencies(drawn[place::8].ravel(), chances)
    for batch, x in zip(batches, drawn, strict=True):
        assert (batch.ids == ids[x]).all() and (
            batch.masks["x"][:, 1] != np.isin(x, [29, 31])
        ).all()
        np.testing.assert_allclose(batch.probabilities, chances[x], rtol=1e-5)


def check_priorities_that_nobody_waits_for_come_before_later_calls(db, table):
    ids = fill(table, [2, 2, 2])

    def chances(handle):
        batch = handle.sampler(strategy="prioritized", alpha=1, epsilon=0, seed=0).sample(300)
        return dict(zip(batch["x"].tolist(), batch.probabilities.round(3).tolist(), strict=True))

    assert table.update_priorities(ids, 0, wait=False) is None
    table.update_priorities(ids[[0, 5]], [1, 3], wait=False)
    assert chances(table) == {0: 0.25, 5: 0.75}
    table.update_priorities(ids[:1], 50, wait=False)
    table.update_priorities(ids[:1], 3)
    assert chances(table) == {0: 0.5, 5: 0.5}
    # This handle makes no further call.
    table.update_priorities(ids[:1], 0, wait=False)
    eventually(lambda: chances(pickle.loads(pickle.dumps(table))) == {5: 1})

    db.commit()
    kill(db, 2)
    table.update_priorities(ids, 1, wait=False)
    with pytest.raises(replaydb.DisconnectedError, match=r"shards \[2\]"):
        db.commit()
    db.commit()
