"""Writes and imports, and what is refused."""

import numpy as np
import pytest
import ray
from shards import dataset, fill, on_shard

import replaydb
import replaydb.ray

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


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


def check_the_rest_of_a_source_goes_to_the_shard_that_has_a_part(table, tmp_path):
    first, second = dataset(tmp_path / "a.npz", 10), dataset(tmp_path / "b.npz", 2, first=10)
    table.import_dataset(first, max_episodes=2)
    table.import_dataset(first, second)
    assert sorted(table.get(table.ids())["action"]) == list(range(12))
    with pytest.raises(replaydb.InvalidInputError, match="one at a time"):
        table.import_dataset(first, second, max_episodes=100)
