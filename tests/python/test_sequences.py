"""Slices, windows, mutable fields and statistics against plain NumPy, on episodes of 1 to 500
steps from three streams, across the ring's wrap and after a restore."""

import re

import numpy as np
import pytest
import torch
from conftest import embedded_only
from numpy.testing import assert_allclose, assert_array_equal

import replaydb

pytestmark = pytest.mark.also_served

CAPACITY = 2500
STREAMS = 3


class Reference:
    """Every step ever written, as arrays by id."""

    def __init__(self, db):
        self.table = db.table(capacity=CAPACITY, mutable=["state"])
        random, rows = np.random.default_rng(0), 1500
        lengths = [[*random.choice([1, 1, 2, 5, 40], 50), 500, 1, 499, 500] for _ in range(STREAMS)]
        local = np.stack([np.repeat(np.arange(len(each)), each)[:rows] for each in lengths], 1)
        is_first = np.diff(local, axis=0, prepend=-1) > 0
        self.is_first = is_first.ravel()
        begun = (self.is_first.cumsum() - 1).reshape(rows, STREAMS)
        self.episode = np.maximum.accumulate(np.where(is_first, begun, 0)).ravel()
        self.fields = {
            "observation/camera": random.integers(0, 256, (rows * STREAMS, 16, 16, 3), np.uint8),
            "observation/joints": random.normal(1e6, 1, (rows * STREAMS, 3)),
            "action": random.random((rows * STREAMS, 2), np.float32),
            "reward": random.integers(-9, 9, rows * STREAMS, np.int16),
            "state": np.zeros((rows * STREAMS, 200), np.float32),
            "terminated": (np.diff(local, axis=0, append=local[-1:]) > 0).ravel(),
        }
        self.head = 0

    def write(self, rows):
        for _ in range(rows):
            steps = {k: v[self.head : self.head + STREAMS] for k, v in self.fields.items()}
            self.table.add_vector(steps, autoreset="disabled")
            self.head += STREAMS

    @property
    def live(self):
        return np.arange(max(0, self.head - CAPACITY), self.head)


@pytest.fixture(params=[embedded_only("filling"), embedded_only("wrapped"), "restored"])
def reference(request, db):
    reference = Reference(db)
    # Samplers that exist from the start follow each write, and later ones index the table anew.
    reference.early = reference.table.sampler(slice_length=64, across_episodes=True)
    reference.write(64)
    reference.early.sample(1)
    reference.write(600 if request.param == "filling" else 1100)
    if request.param == "restored":
        db.checkpoint("here")
        head = reference.head
        reference.write(300)
        reference.table.update(reference.live, {"state": np.ones((CAPACITY, 200))})
        db.restore(keep_open=True)
        reference.head = head
    return reference


def one_round(table, **options):
    sampler = table.sampler(strategy="shuffled", **options)
    return sampler.sample(sampler.num_eligible)


def test_slices_across_episodes(reference):
    starts = reference.live[: -63 * STREAMS]
    assert reference.early.num_eligible == len(starts)
    fields = ["observation/joints", "is_first", "terminated"]
    whole = one_round(reference.table, slice_length=64, across_episodes=True, fields=fields)
    assert_array_equal(np.sort(whole.ids), starts)
    for batch in [whole, reference.early.sample(50)]:
        steps = batch.ids.astype(int)[:, None] + STREAMS * np.arange(64)
        assert_array_equal(batch.step_ids, steps)
        assert_array_equal(batch["is_first"], reference.is_first[steps])
        for name in batch.keys() & reference.fields.keys():
            assert_array_equal(batch[name], reference.fields[name][steps])


@pytest.mark.parametrize("length", [1, 6, 500])
@pytest.mark.embedded_only
def test_slices_within_chosen_episodes(reference, length):
    live, episode = reference.live, reference.episode
    chosen = np.unique(episode[live])[1:]
    starts = live[: len(live) - (length - 1) * STREAMS]
    starts = starts[episode[starts] == episode[starts + (length - 1) * STREAMS]]
    starts = starts[np.isin(episode[starts], chosen)]
    sampler = reference.table.sampler(
        slice_length=length, episodes=chosen, fields=["action"], strategy="shuffled"
    )
    assert sampler.num_eligible == len(starts)
    if len(starts):
        batch = sampler.sample(len(starts))
        assert_array_equal(np.sort(batch.ids), starts)
        steps = batch.ids.astype(int)[:, None] + STREAMS * np.arange(length)
        assert_array_equal(batch["action"], reference.fields["action"][steps])


@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_windows(reference, pad):
    windows = {"observation": [-1, 0], "observation/joints": [3, -600, 3], "action": range(-2, 100)}
    batch = one_round(reference.table, windows=windows, window_pad=pad)
    live, ids = reference.live, batch.ids.astype(int)
    # An episode's steps are every third, so its neighbours in time are a fixed number of ids away.
    earliest, latest = live - 600 * STREAMS, live + 99 * STREAMS
    begun = np.flatnonzero(reference.is_first)[reference.episode[live]]
    ended = np.flatnonzero(reference.fields["terminated"][: reference.head])
    has_ended = np.isin(reference.episode[live], reference.episode[ended])
    is_known = (np.maximum(earliest, begun) >= live[0]) & (has_ended | (latest < reference.head))
    assert_array_equal(np.sort(ids), live[is_known])
    assert 0 < is_known.sum() < len(live)
    same = reference.episode[live] == reference.episode[ids, None]
    first, last = live[same.argmax(1), None], live[::-1][same[:, ::-1].argmax(1), None]
    for name, window in [
        ("observation/camera", "observation"),
        *[(n, n) for n in list(windows)[1:]],
    ]:
        wanted = ids[:, None] + STREAMS * np.array(windows[window])
        is_real = (first <= wanted) & (wanted <= last)
        expected = reference.fields[name][wanted.clip(first, last)]
        expected[~is_real & (pad == "zero")] = 0
        assert_array_equal(batch[name], expected, strict=True)
        assert_array_equal(batch.masks[window], is_real, strict=True)
    assert_array_equal(batch["reward"], reference.fields["reward"][ids])
    assert not [name for name in batch if name.startswith("next_")]
    assert batch.to_torch().masks["action"].dtype == torch.bool


@pytest.mark.embedded_only
def test_state_that_is_written_back(reference, db):
    table, expected, random = reference.table, reference.fields["state"], np.random.default_rng(1)
    sampler = table.sampler(slice_length=64, across_episodes=True, fields=["state"], seed=0)
    for _ in range(30):
        batch = sampler.sample(16)
        assert_array_equal(batch["state"], expected[batch.step_ids])
        fresh = random.random((16, 64, 200), np.float32)
        assert table.update(batch.step_ids, {"state": torch.from_numpy(fresh)}) == 1024
        for ids, states in zip(batch.step_ids, fresh, strict=True):
            expected[ids] = states
        reference.write(2)
    db.close()
    table = replaydb.open(db.path).table(mutable=())
    stored = table.get(table.ids())
    for name, values in reference.fields.items():
        assert_array_equal(stored[name], values[reference.live])


def test_returns_and_statistics(reference):
    live, episodes = reference.live, reference.table.episodes()
    rewards = np.bincount(reference.episode[live], reference.fields["reward"][live])
    assert [e.id for e in episodes] == np.unique(reference.episode[live]).tolist()
    assert [e.total_reward for e in episodes] == [rewards[e.id] for e in episodes]
    first_steps = np.unique(reference.episode, return_index=True)[1]
    assert [e.clipped for e in episodes] == [first_steps[e.id] < live[0] for e in episodes]
    some = live[np.isin(reference.episode[live], [e.id for e in episodes[::2]])]
    everything = reference.table.statistics()
    observations = reference.table.statistics(["observation"], episodes=episodes[::2])
    assert (len(everything), len(observations)) == (5, 2)
    for found, steps in [(everything, live), (observations, some)]:
        for name, statistics in found.items():
            values = reference.fields[name][steps].astype(float)
            assert statistics.count == len(steps)
            for kind in ["mean", "std", "min", "max"]:
                expected = np.asarray(getattr(values, kind)(0))
                assert_allclose(getattr(statistics, kind), expected, 1e-9, 1e-12, strict=True)


def test_statistics_show_nans_and_skip_text(table):
    table.extend({"x": [[1, 1], [np.nan, 3], [0, 2]], "task": ["a", "b", "c"]})
    [(name, found)] = table.statistics().items()
    assert name == "x" and table.episodes()[0].total_reward is None
    assert_array_equal([found.mean, found.min, found.max], [[np.nan, 2], [np.nan, 1], [np.nan, 3]])


def test_padding_and_evicted_ids_are_not_written(db):
    table = db.table(capacity=2, mutable="label")
    table.extend({"label": ["gone", "a", "b"], "terminated": [0, 0, 1]})
    batch = table.sampler(slice_length=4, pad=True).sample(1)
    assert table.update(batch.step_ids, {"label": [["x", "y", "padding", "padding"]]}) == 2
    assert table.update(batch.step_ids.T[2:], {"label": [["padding"]] * 2}) == 0
    assert table.update_priorities(batch.step_ids, 1) == 2
    assert table.update([0, 1, 1], {"label": ["late", "earlier", "later"]}) == 2
    assert table.get([1, 2])["label"].tolist() == ["later", "y"]
    assert table.update(2, {"label": "one"}) == 1 and table.get(2)["label"].tolist() == ["one"]


def test_a_mistyped_mutable_field_can_be_corrected(db):
    db.table(mutable=["stat"])
    table = db.table(mutable=["state"])
    assert table.update(table.add({"state": 0}), {"state": 1}) == 1


def test_a_stored_is_first_is_kept_and_completed(table):
    table.extend({"is_first": np.float32([0, 0, 1, 0, 0]), "truncated": [0, 0, 0, 1, 0]})
    batch = table.sampler(slice_length=5, across_episodes=True).sample(1)
    assert_array_equal(batch["is_first"], np.float32([[1, 0, 1, 0, 1]]), strict=True)


def test_a_mix_keeps_each_rows_masks(db):
    tables = [db.table("short"), db.table("long")]
    tables[0].extend({"action": [1], "terminated": [True]})
    tables[1].extend({"action": np.arange(10**5)})
    both = replaydb.mix({table.sampler(windows={"action": [0, 1]}, seed=0): 1 for table in tables})
    batch = both.sample(6)
    assert_array_equal(batch.masks["action"][:, 1], batch.source)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("table.update([0], {'action': [1]})", 'not mutable, only ["state"]'),
        ("table.update([0], {'state': [[1, 2]], 'action': [1]})", "not mutable"),
        ("table.update([0, 1], {'state': [[1, 2]]})", "the ids have [2]"),
        ("table.update([0], {'state': [[1, 2, 3]]})", "the table's is [2]"),
        ("table.update([2**40], {'state': [[1, 2]]})", "not of this table"),
        ("db.table(mutable=['action'])", 'mutable is ["state"]'),
        ("db.table('new', mutable=['typo']).add({'state': 0})", '"typo"'),
        ("db.table('new', mutable=['observation'], schema=table.schema)", "next value"),
        embedded_only(
            "db.table('new', mutable=['state']).import_dataset(datasets / 'cartpole.hdf5')",
            '"state"',
        ),
        ("table.sampler(across_episodes=True)", "without slice_length"),
        ("table.sampler(across_episodes=True, slice_length=2, pad=True)", "excludes pad"),
        ("table.sampler(across_episodes=True, slice_length=3).sample(1)", "no stream has 3"),
        ("table.sampler(windows={'actoin': [0]})", '"actoin"'),
        ("table.sampler(windows={'action': []})", "1 to"),
        ("table.sampler(windows={'action': range(10**15)})", "1 to"),
        ("table.sampler(windows={'action': [0.1]})", "whole offsets"),
        ("table.sampler(stride=2)", "without slice_length"),
        ("table.sampler(slice_length=1, stride=0)", "stride must be from 1"),
        ("table.sampler(episodes=[7])", "no episode 7"),
        ("table.sampler(episodes=[True])", "not a mask"),
        ("table.sampler(episodes=torch.tensor([False]))", "not a mask"),
        ("table.sampler(episodes=[]).sample(1)", "none of the chosen"),
        ("table.statistics(['task'])", "no statistics"),
        ("table.statistics(episodes=[])", "no live steps"),
    ],
)
def test_mistakes_are_named_and_change_nothing(db, datasets, call, cause):
    table = db.table(mutable=["state"])
    table.extend(
        {"observation": [0, 1], "action": [0, 0], "state": [[0.0] * 2] * 2, "task": ["", ""]}
    )
    with pytest.raises(replaydb.Error, match=re.escape(cause)):
        eval(call)
    assert not table.get([0, 1])["state"].any()
