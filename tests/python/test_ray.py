"""`replaydb.ray` on a cluster of two nodes.

Ray must be kept from the network, so the one test runs the `check_` functions in a process that is.
For some of them only, set PYTEST_ADDOPTS="-k 'cluster or NAME'".
"""

import os
import pickle
import re
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import ray_cluster
from conftest import ROOT

import replaydb

NODES = ["first", "second", "second"]
NAMES = (f"table-{number}" for number in count())


def test_on_a_cluster():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-o", "python_functions=check_"]
    assert ray_cluster.run([*command, "-p", "no:cacheprovider"], timeout=900) == 0


@pytest.fixture(scope="module")
def cluster():
    global ray
    with ray_cluster.two_nodes() as started:
        import ray

        import replaydb.ray  # noqa: F401

        yield started


@pytest.fixture(scope="module")
def db(cluster, tmp_path_factory):
    """Three shards, which all checks share since each takes a second to start."""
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


def check_streams_and_ids_find_their_shards(db):
    nodes = [on_shard(db, n, lambda _: ray.get_runtime_context().get_node_id()) for n in range(3)]
    assert nodes[0] != nodes[1] == nodes[2]
    table = db.table("routed", capacity=100, mutable=["x"])
    write = ray.remote(lambda table, stream: table.add({"x": stream}, stream=stream))
    ids = np.array([ray.get(write.remote(table, stream)) for stream in range(7)], np.uint64)
    assert (ids >> np.uint64(52)).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert (len(table), table.num_episodes, db.table("routed").capacity) == (7, 7, 100)
    assert table.get(ids[::-1])["x"].tolist() == [6, 5, 4, 3, 2, 1, 0]
    assert table.get([])["x"].shape == (0,)
    assert table.update(ids[1:].reshape(2, 3), {"x": [[11, 12, 13], [14, 15, 16]]}) == 6
    assert table.get(ids)["x"].tolist() == [0, 11, 12, 13, 14, 15, 16]

    assert table.discard_episode(4) == 1
    assert table.update_priorities(ids, np.arange(7)) == 6
    with pytest.raises(replaydb.InvalidInputError, match="position 1"):
        table.update_priorities(ids[:2], [50, np.nan])
    with pytest.raises(replaydb.InvalidInputError, match="not of this table"):
        table.update_priorities([3 << 52], [1])
    batch = table.sampler(strategy="prioritized", alpha=1, epsilon=0, seed=0).sample(200)
    np.testing.assert_allclose(batch.probabilities, (batch["x"] - 10) / 17)

    table.end_episode(5)
    table.add({"x": 0}, stream=5)
    assert table.num_episodes == 7
    fill(table, [50, 50, 50])
    assert len(table) == db.metrics()["tables"]["routed"]["steps"] == 100
    with pytest.raises(replaydb.InvalidInputError, match="shard 2: .*y"):
        table.add({"y": 0}, stream=2)


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
def check_vector_writes_and_slices_match_an_embedded_table(table, tmp_path, autoreset):
    random, ended = np.random.default_rng(0), np.zeros(7, bool)
    with replaydb.open(tmp_path / "one.replay") as embedded:
        one = embedded.table()
        for step in range(10):
            ended = (random.random(7) < 0.3) & ~ended
            steps = {"a": {"x": step * 7 + np.arange(7)}, "terminated": ended}
            options = {"autoreset": autoreset, "where": random.random(7) < 0.9, "first_stream": 2}
            ids, own = table.add_vector(steps, **options), one.add_vector(steps, **options)
            assert table.get(ids)["a/x"].tolist() == one.get(own)["a/x"].tolist()
        assert table.num_episodes == one.num_episodes
        slices = {"slice_length": 3, "pad": True, "seed": 0}
        batch, expected = table.sampler(**slices).sample(1000), one.sampler(**slices).sample(1000)
    known = [set(map(tuple, np.where(b.mask, b["a/x"], -1))) for b in (batch, expected)]
    assert known[0] == known[1]
    assert (table.get(batch.step_ids[batch.mask])["a/x"] == batch["a/x"][batch.mask]).all()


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


def check_what_cannot_be_right_is_refused(db, table):
    for call, reason in [
        (lambda: table.sampler(strategy="max_heap"), "no order"),
        (lambda: table.sampler(episodes=[0]), "episodes"),
        (lambda: db.table("no", rate_limiter=replaydb.Queue(5)), "no order"),
        (lambda: db.table("no", max_times_sampled=1), "max_times_sampled"),
        (lambda: db.table("no", capacity=2), "from 3 up"),
        (lambda: db.table(table.name, rate_limiter=replaydb.MinSize(1)), "another limiter"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=reason):
            call()
    ids = [table.add({"x": 1}), table.add({"x": 0.5}, stream=1)]
    with pytest.raises(replaydb.InvalidInputError, match="field 'x'"):
        table.get(ids)


def check_an_import_is_spread_and_not_repeated(db, table, tmp_path):
    sizes, paths = [60, 10, 50, 20, 30, 5], [tmp_path / f"{number}.npz" for number in range(7)]
    for path, x in zip(paths, np.split(np.arange(176.0), np.cumsum(sizes)), strict=True):
        x = x[:, None].astype(np.float64 if path == paths[6] else np.float32)
        np.savez(path, observations=x, actions=x, rewards=x[:, 0], terminals=x[:, 0] == x[-1])
    assert table.import_dataset(*paths[:5], dry_run=True).steps == 170 and len(table) == 0
    with pytest.raises(replaydb.InvalidInputError, match="6.npz"):
        table.import_dataset(paths[0], paths[6])
    summary = table.import_dataset(*paths[:5])
    assert [source.steps for source in summary.sources] == sizes[:5]
    assert np.bincount((table.ids() >> np.uint64(52)).astype(int)).tolist() == [60, 60, 50]
    with pytest.warns(UserWarning, match="skipped"):
        summary = table.import_dataset(*paths[5::-1])
    assert [source.skipped for source in summary.sources] == [False] + [True] * 5
    assert sorted(table.get(table.ids())["reward"]) == list(range(175))


def check_a_half_made_checkpoint_does_not_count(db, table, monkeypatch):
    assert db.resume() is None and db.resume() is None
    fill(table, [1, 1, 1])
    db.checkpoint("a", b"old")
    db.checkpoint("b", b"whole")
    table.add({"x": 3})
    call = db._link.call

    def stop_before_the_last_shard(method, calls, **options):
        if calls[0][:1] != ("checkpoint",):
            return call(method, calls, **options)
        call(method, {shard: calls[shard] for shard in (0, 1)})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(db._link, "call", stop_before_the_last_shard)
        for name in "bc":
            with pytest.raises(KeyboardInterrupt):
                db.checkpoint(name, b"half", keep_last=1)
    assert [one.name for one in db.checkpoints()] == ["initial", "a", "b"]
    with pytest.raises(replaydb.NotFoundError):
        db.restore("c")
    assert db.resume() == b"whole" and stored(table) == [0, 1, 2]
    db.checkpoint("a", b"newer", keep_last=2)
    assert [(one.name, one.state_bytes) for one in db.checkpoints()] == [("b", 5), ("a", 5)]
    assert [len(listed) for listed in db._link.ask_all("checkpoints")] == [2, 2, 2]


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

    db.commit()
    on_shard(db, 1, die_after_the_next_write)
    with pytest.raises(replaydb.DisconnectedError, match="may have landed"):
        table.add({"x": 0}, stream=1)
    table.add({"x": 1}, stream=1)
    assert stored(table) == [0, 1]


def check_the_manual_and_reopening(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [snippet] = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.S)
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


def check_the_example_resumes(cluster, tmp_path, monkeypatch, capsys):
    # In this process, since loading PyTorch takes longer than the run.
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(ray, "init", lambda **_: None)

    def run(updates):
        options = ["--actors=1", f"--updates={updates}", "--checkpoint-every=60"]
        monkeypatch.setattr(sys, "argv", ["apex.py", str(tmp_path), *options])
        runpy.run_path(str(ROOT / "examples" / "apex.py"), run_name="__main__")
        return capsys.readouterr().out

    assert "resumed" not in run(60)
    printed = run(120)
    assert int(re.search(r"resumed at update 60 with (\d+) steps", printed)[1]) >= 1000
    assert "step 120" in printed and "step 60" not in printed
