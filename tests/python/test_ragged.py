"""Ragged fields and whole episodes, against plain lists of arrays."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

import replaydb
from replaydb import InvalidInputError, Ragged
from replaydb.torch import ReplayDataset

pytestmark = pytest.mark.also_served

SCHEMA = {"tokens": ("int32", (None,)), "points": ("float32", (None, 3)), "action": ("int64", ())}


def plain(values):
    return [plain(row) for row in values] if isinstance(values, Ragged | list) else values.tolist()


def record(db, lengths=(4, 1, 6, 3), **options):
    """Step i has the action i. Returns the table, and what was written."""
    chance, count = np.random.default_rng(0), sum(lengths)
    steps = {
        "tokens": [chance.integers(0, 999, n, np.int32) for n in chance.integers(0, 9, count)],
        "points": [chance.random((n, 3), np.float32) for n in chance.integers(0, 4, count)],
        "action": np.arange(count),
        "terminated": np.isin(np.arange(1, count + 1), np.cumsum(lengths)),
    }
    table = db.table(schema=SCHEMA, **options)
    table.extend(steps)
    return table, steps


def test_graphs_keep_their_sizes_as_next_observations_and_after_reopening(db):
    nodes = [np.arange(3 * n, dtype=np.float32).reshape(n, 3) + n for n in (2, 5, 0, 4)]
    table = db.table(schema={"observation": ("float32", (None, 3))})
    for at in range(3):
        pair = {"observation": nodes[at], "next_observation": nodes[at + 1]}
        table.add({**pair, "terminated": at == 2})
    db.commit()
    reopened = [] if db.address else [replaydb.open(db.path, readonly=True).table()]
    for one in (table, *reopened):
        batch = one.get([0, 1, 2])
        assert [row.shape for row in batch["observation"]] == [(2, 3), (5, 3), (0, 3)]
        assert plain(batch["observation"]) == plain(nodes[:3])
        assert plain(batch["next_observation"]) == plain(nodes[1:])
        assert one.schema["observation"] == ("float32", (None, 3))


def test_every_way_of_writing_stores_the_same(db):
    table, steps = record(db)
    rows = steps["tokens"]
    offsets = np.cumsum([0, *map(len, rows)])
    ways = {
        "ragged": Ragged(np.concatenate(rows), offsets),
        "lists": plain(rows),
        "tensors": [torch.from_numpy(row).long() for row in rows],
        "batch": table.get(table.ids()).to_torch()["tokens"],
    }
    for name, given in ways.items():
        other = db.table(name, schema={"tokens": SCHEMA["tokens"]})
        other.extend({"tokens": given})
        other.add_vector({"tokens": given}, autoreset="disabled", first_stream=1)
        other.extend({"tokens": np.ones((2, 3), np.int32)})
        other.add({"tokens": []})
        stored = other.get(other.ids())["tokens"]
        assert plain(stored) == [*plain(rows), *plain(rows), [1, 1, 1], [1, 1, 1], []], name
        assert (stored.dtype, stored.offsets.dtype) == (np.int32, np.int64)


@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        ({}, 0),
        ({"slice_length": 3}, [0, 1, 2]),
        ({"windows": {"tokens": [0, 1], "points": [0, 1]}}, [0, 1]),
    ],
)
def test_batches_agree_with_lists(db, options, offsets):
    table, steps = record(db)
    batch = table.sampler(seed=0, **options).sample(50)
    last = np.array([3] * 4 + [4] + [10] * 6 + [13] * 3)
    for name in ("tokens", "points"):
        rows = np.array([*plain(steps[name]), None], object)
        wanted = [rows[np.minimum(id + np.array(offsets), last[id])] for id in batch.ids.tolist()]
        assert plain(batch[name]) == [row.tolist() if offsets else row for row in wanted]


def test_the_padding_of_a_slice_has_empty_rows(db):
    table, steps = record(db)
    batch = table.sampler(slice_length=3, pad=True, episodes=[1]).sample(1)
    assert plain(batch["tokens"]) == [[steps["tokens"][4].tolist(), [], []]]


@pytest.mark.embedded_only
def test_long_rows_outlast_a_ring_a_small_cache_and_compaction(tmp_path):
    chance = np.random.default_rng(1)
    lengths = chance.choice([0, 1, 50, 700, 90_000], 900, p=[0.1, 0.2, 0.4, 0.28, 0.02])
    rows = [chance.integers(0, 2**31, n, np.int32) for n in lengths]
    with replaydb.open(tmp_path / "ring", cache_bytes=2**20) as db:
        table = db.table(schema={"tokens": SCHEMA["tokens"]}, capacity=500)
        for start in range(0, 900, 30):
            table.extend({"tokens": rows[start : start + 30], "truncated": np.arange(30) == 29})
        table.remove(range(500, 800, 2))
        db.compact()
    assert replaydb.verify(tmp_path / "ring")
    table = replaydb.open(tmp_path / "ring", readonly=True, cache_bytes=2**20).table()
    ids = chance.permutation(table.ids())
    assert len(ids) == 350
    for id, row in zip(ids, table.get(ids)["tokens"], strict=True):
        assert_array_equal(row, rows[id])


def test_a_wrong_shape_is_an_error_that_stores_nothing(db):
    fixed = db.table("fixed")
    fixed.add({"points": np.zeros((2, 3), np.float32)})
    db.commit()
    declared = r"""["']points["']: \(["']float32["'], \(None, 3\)\)"""
    with pytest.raises(InvalidInputError, match=declared):
        fixed.add({"points": np.zeros((5, 3), np.float32)})
    with pytest.raises(InvalidInputError, match="None"):
        db.table("new").extend({"tokens": [np.arange(2), np.arange(3)]})
    table = db.table(schema={"points": SCHEMA["points"]})
    for rows in ([np.zeros((2, 4))], [np.zeros((2, 3)), np.zeros(3)], [np.zeros((1, 3, 3))]):
        with pytest.raises(InvalidInputError, match="points"):
            table.extend({"points": rows})
    with pytest.raises(InvalidInputError, match="first"):
        db.table("second", schema={"points": ("float32", (3, None))})
    assert (len(fixed), len(table)) == (1, 0)


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 2, 1, 3], [0.0, 3.0], [[0, 3]]])
def test_offsets_must_cover_the_values(offsets):
    with pytest.raises(InvalidInputError, match="offsets"):
        Ragged(np.arange(3), offsets)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_ragged_is_used_as_a_list_is(convert):
    rows = [[1, 2], [], [3, 4, 5], [6]]
    ragged = Ragged(np.arange(1, 7), [0, 2, 2, 5, 6])._map(convert, convert)
    assert (len(ragged), ragged.lengths.tolist(), ragged[-2].tolist()) == (4, [2, 0, 3, 1], rows[2])
    for part in (slice(1, 3), slice(3, 1), slice(None, None, -1), slice(0, 9, 2)):
        assert plain(ragged[part]) == rows[part]
    assert plain(ragged[[3, -2, 3]]) == [[6], [3, 4, 5], [6]]
    assert plain(ragged[ragged.lengths < 2]) == [[], [6]]
    assert plain(pickle.loads(pickle.dumps(ragged))) == rows
    array, mask = ragged.padded(4, fill=-1)
    assert array.tolist() == [row + [-1] * (4 - len(row)) for row in rows]
    assert mask.tolist() == (array > 0).tolist()
    assert ragged.padded()[0].shape == (4, 3)
    with pytest.raises(InvalidInputError, match="row 2 has the length 3"):
        ragged.padded(2)
    with pytest.raises(IndexError):
        ragged[4]


def test_whole_episodes_are_those_that_have_ended_and_lost_nothing(db):
    table, steps = record(db)
    table.add({"tokens": [1], "points": np.zeros((0, 3)), "action": 14})
    table.remove([12])
    batch = table.sampler(whole_episodes=True, seed=0).sample(900)
    ids = {0: range(4), 1: range(4, 5), 2: range(5, 11)}
    wanted = [list(ids[episode]) for episode in batch.episodes.tolist()]
    assert plain(batch["action"]) == plain(batch.step_ids) == wanted
    assert batch.ids.tolist() == [row[0] for row in wanted]
    assert plain(batch["points"]) == [[steps["points"][i].tolist() for i in row] for row in wanted]
    # By episode, and not by step.
    assert np.abs(np.bincount(batch.episodes) - 300).max() < 60
    array, mask = batch.to_torch()["tokens"].padded(8)
    assert array.shape == mask.shape == (900, 6, 8)
    assert array[mask].tolist() == batch["tokens"].values.values.tolist()


def test_max_times_sampled_consumes_an_episode_whole(db):
    table, _ = record(db, max_times_sampled=1)
    sampler = table.sampler(whole_episodes=True, strategy="fifo")
    assert (sampler.sample(2).episodes.tolist(), len(table)) == ([0, 1], 9)
    with pytest.raises(replaydb.Error):
        sampler.sample(3, timeout=0)
    assert (plain(sampler.sample(2)["action"]), len(table)) == ([[*range(5, 11)], [11, 12, 13]], 0)


def test_a_mix_joins_whole_episodes(db):
    table, _ = record(db)
    parts = {table.sampler(whole_episodes=True, episodes=[episode]): 1 for episode in (1, 3)}
    batch = replaydb.mix(parts).sample(6)
    assert plain(batch["action"]) == [[[4], [11, 12, 13]][source] for source in batch.source]
    assert batch["tokens"].lengths.tolist() == batch["action"].lengths.tolist()


def test_statistics_are_over_the_ragged_axis(db):
    table, steps = record(db)
    found, points = table.statistics(["points"])["points"], np.concatenate(steps["points"])
    np.testing.assert_allclose([found.mean, found.std], [points.mean(0), points.std(0)], 1e-5)


def test_arrow_has_lists(db):
    table, steps = record(db)
    read = pa.table(table)
    assert all(read[name].to_pylist() == plain(steps[name]) for name in ("tokens", "points"))


@pytest.mark.embedded_only
def test_parquet_has_lists_and_other_formats_say_that_they_cannot(db, tmp_path):
    table, steps = record(db)
    table.export(tmp_path / "steps.parquet")
    read, again = pq.read_table(tmp_path / "steps.parquet"), db.table("again")
    again.import_dataset(tmp_path / "steps.parquet")
    for name in ("tokens", "points"):
        assert read[name].to_pylist() == plain(again.get(again.ids())[name]) == plain(steps[name])
    with pytest.raises(replaydb.Error, match="(?i)parquet"):
        table.export(tmp_path / "steps.npz")
    assert not (tmp_path / "steps.npz").exists()


@pytest.mark.embedded_only
def test_a_loaders_worker_hands_ragged_batches_over(db):
    table, steps = record(db)
    [batch] = DataLoader(ReplayDataset(table, 9, batches=1), batch_size=None, num_workers=1)
    assert isinstance(batch["tokens"].values, torch.Tensor)
    assert plain(batch["tokens"]) == [steps["tokens"][id].tolist() for id in batch.ids]
