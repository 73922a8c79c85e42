"""`replaydb.ray` on a cluster of two nodes.

Ray must be kept from the network, so the one test runs the `check_` functions in a process that is.
For some of them only, set PYTEST_ADDOPTS="-k 'cluster or NAME'".
"""

import importlib
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import ray_cluster
from conftest import ROOT
from numcodecs import Zstd
from served import eventually

import replaydb

NODES = ["first", "second", "second"]
NAMES = (f"table-{number}" for number in count())

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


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


def check_ragged_rows_are_joined_across_shards(db):
    table = db.table("ragged", schema={"x": ("int64", (None,)), "n": ("int64", ())})
    rows = replaydb.Ragged(np.repeat(np.arange(7), np.arange(7)), np.cumsum([0, *range(7)]))
    for _ in range(2):
        table.add_vector({"x": rows, "n": np.arange(7)}, autoreset="disabled")
    batch = table.get(table.ids()[::-1])
    assert [row.tolist() for row in batch["x"]] == [[n] * n for n in batch["n"]]
    batch = table.sampler(slice_length=2).sample(50)
    assert [[row.tolist() for row in pair] for pair in batch["x"]] == [
        [[n] * n] * 2 for n in batch["n"][:, 0]
    ]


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
        (lambda: table.sampler(whole_episodes=True), "whole"),
        (lambda: db.table("no", rate_limiter=replaydb.Queue(5)), "no order"),
        (lambda: db.table("no", max_times_sampled=1), "max_times_sampled"),
        (lambda: table.sampler(alpha=0.7), 'strategy="prioritized"'),
        (lambda: table.sampler("named", beta=0.5), 'strategy="prioritized"'),
        (lambda: setattr(table.sampler(), "beta", 0.5), 'strategy="prioritized"'),
        (lambda: table.sampler(gamma=0.9), "n_step"),
        (lambda: table.add({"x": 0, "done": True}, stream=1), "terminated"),
        (lambda: replaydb.ray.open("127.0.0.1:7470", shards=2), "connect"),
        (lambda: replaydb.ray.open(["a", "unix:b"]), "connect"),
        (lambda: replaydb.ray.open("ray://head:10001"), "ray.init"),
        (lambda: db.table("no", capacity=2), "from 3 up"),
        (lambda: db.table(table.name, rate_limiter=replaydb.MinSize(1)), "another limiter"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=reason):
            call()


def check_the_first_write_sets_the_schema_of_every_shard(db, table):
    db.checkpoint("empty")
    for first, dtype in [(np.float32(1), np.float32), (np.float64(1), np.float64)]:
        db.restore()
        assert len(table.extend({"x": []})) == 0
        table.add({"x": first}, stream=1)
        with pytest.raises(replaydb.InvalidInputError, match="y"):
            table.add({"y": 0.5})
        table.add_vector({"x": [2, 3, 4]}, autoreset="disabled")
        steps = table.get(table.ids())["x"]
        assert steps.dtype == dtype and sorted(steps) == [1, 2, 3, 4]


def check_copies_of_a_seeded_sampler_do_not_repeat_each_other(table):
    fill(table, [50, 50, 50])

    def draws():
        sampler = table.sampler(seed=0)
        sent = pickle.dumps(sampler)
        copies = [sampler, pickle.loads(sent), pickle.loads(sent)]
        return [tuple(copy.sample(20).ids) for copy in copies]

    assert len(set(draws())) == 3 and draws() == draws()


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


def dataset(path, steps, first=0):
    x = first + np.arange(steps)
    np.savez(path, observations=x, next_observations=x + 1, actions=x, rewards=x, terminals=x % 2)
    return path


def check_the_rest_of_a_source_goes_to_the_shard_that_has_a_part(table, tmp_path):
    first, second = dataset(tmp_path / "a.npz", 10), dataset(tmp_path / "b.npz", 2, first=10)
    table.import_dataset(first, max_episodes=2)
    table.import_dataset(first, second)
    assert sorted(table.get(table.ids())["action"]) == list(range(12))
    with pytest.raises(replaydb.InvalidInputError, match="one at a time"):
        table.import_dataset(first, second, max_episodes=100)


def names(db):
    return [checkpoint.name for checkpoint in db.checkpoints()]


def check_resume_and_keep_last_leave_what_is_not_theirs(db, table):
    assert db.resume() is None
    db.checkpoint("best", b"0")
    db._link.ask(1, "on_database", "_checkpoint_outside_run", "2024 by hand", b"")
    for step in [1, 2, 3]:
        table.add({"x": step}, stream=step)
        db.checkpoint(f"step-{step}", b"%d" % step, keep_last=2)
    table.add({"x": 4})
    db.checkpoint("before-cleanup")
    assert names(db) == ["best", "step-2", "step-3", "before-cleanup"]
    assert db.resume() == b"3" and sorted(stored(table)) == [1, 2, 3]
    db.restore("step-2")
    assert db.resume() == b"2" and sorted(stored(table)) == [1, 2]
    db.checkpoint("stateless", keep_last=1)
    assert names(db) == ["best", "step-2", "before-cleanup", "stateless"]
    db._link.ask(1, "on_database", "delete_checkpoint", "2024 by hand")


def check_a_half_made_checkpoint_does_not_count(db, table, monkeypatch):
    assert db.resume() is None and db.resume() is None
    fill(table, [1, 1, 1])
    db.checkpoint("a", b"old")
    db.checkpoint("b", b"whole", keep_last=5)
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
    assert [len(listed) for listed, _ in db._link.ask_all("checkpoints")] == [2, 2, 2]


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


def die(db):
    db.commit()
    pids = [on_shard(db, shard, lambda _: os.getpid()) for shard in range(db.shards)]
    db._link.is_closed = True
    for actor in db._link.actors:
        ray.kill(actor)
    eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in pids))


def check_a_run_from_its_first_script_on(cluster, cli):
    script = f"""
import ray, replaydb.ray
ray.init({cluster.address!r})
db = replaydb.ray.open({str(cli.folder)!r}, shards=2, commit_interval=None)
table = db.table()
db.resume()
table.add({{"x": 0}})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    db = replaydb.ray.open(cli.folder, shards=2)
    assert db.resume() is None and stored(db.table()) == [0]
    db.table().add({"x": 9}, stream=1)
    with pytest.raises(KeyboardInterrupt), db:
        raise KeyboardInterrupt
    db = replaydb.ray.open(cli.folder, shards=2)
    with pytest.warns(replaydb.ResumeWarning, match='"set-aside"'):
        assert db.resume() is None and stored(db.table()) == [0]
    db.delete_checkpoint("set-aside")
    db.table().add({"x": 1}, stream=1)
    die(db)

    with replaydb.ray.open(cli.folder, shards=2) as db:
        with pytest.warns(replaydb.ResumeWarning, match='"set-aside"') as caught:
            assert db.resume() is None
        assert len(caught) == 1 and stored(db.table()) == [0]
        db.restore("set-aside")
        assert stored(db.table()) == [0, 1]
        db.table("demos")
        db.table().add({"x": 2})
        db.checkpoint("c", b"state", keep_last=1)
        assert names(db) == ["set-aside", "c"]
        db.table().add({"x": 3}, stream=1)
    cli.db = cli.folder / "shard-1.replay"
    cli.run("import", dataset(cli.folder / "a.npz", 4), "--table", "demos")
    cli.run("checkpoint", "create", "7")

    with replaydb.ray.open(cli.folder, shards=2) as db:
        with pytest.warns(replaydb.ResumeWarning, match='shard 1.*"demos".*checkpoint "c"'):
            assert db.resume(keep_open=True) == b"state"
        assert len(db.table("demos")) == 4 and stored(db.table()) == [0, 2, 1]
        episodes = db.table().num_episodes
        db.table().add({"x": 4})
        assert db.table().num_episodes == episodes


def open_old(name, folder):
    for shard in ["shard-0", "shard-1"]:
        packed = ROOT / "tests" / "fixtures" / "format-1-shards" / f"{name}-{shard}.zst"
        (folder / f"{shard}.replay").write_bytes(Zstd().decode(packed.read_bytes()))
    return replaydb.ray.open(folder, shards=2)


def check_a_run_of_format_1_that_was_killed(cluster, tmp_path):
    with open_old("killed", tmp_path) as db:
        with pytest.warns(replaydb.ResumeWarning, match='"set-aside"'):
            assert db.resume() == b"2"
        assert stored(db.table()) == [0, 1]
        db.checkpoint("new", b"new", keep_last=1)
        assert names(db) == ["step-2", "before-cleanup", "set-aside", "new"]
        db.restore("set-aside")
        assert stored(db.table()) == [0, 2, 1]


def check_a_run_of_format_1_that_closed_without_a_checkpoint(cluster, tmp_path):
    with open_old("closed", tmp_path) as db:
        with pytest.warns(replaydb.ResumeWarning, match="left as it is"):
            assert db.resume() is None
        db.table().add({"x": 2})
    for shard, steps in enumerate([2, 1]):
        with replaydb.open(tmp_path / f"shard-{shard}.replay") as file:
            assert len(file.table()) == steps and file.checkpoints() == []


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


def check_the_example_resumes(cluster, tmp_path, monkeypatch, capsys):
    # In this process, since loading PyTorch takes longer than the run.
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(ray, "init", lambda **_: None)
    # A lucky agent balances the pole at once, and then there would be nothing to go on with.
    agent = importlib.import_module("agent").Agent
    judge = agent.is_trained
    monkeypatch.setattr(agent, "is_trained", lambda self, step, _: judge(self, step, np.inf))

    def run(updates):
        options = ["--actors=1", f"--updates={updates}", "--checkpoint-every=60"]
        monkeypatch.setattr(sys, "argv", ["apex.py", str(tmp_path), *options])
        runpy.run_path(str(ROOT / "examples" / "apex.py"), run_name="__main__")
        return capsys.readouterr().out

    assert "resumed" not in run(60)
    printed = run(120)
    assert int(re.search(r"resumed at update 60 with (\d+) steps", printed)[1]) >= 1000
    assert "step 120" in printed and "step 60" not in printed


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
