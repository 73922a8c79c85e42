"""Goals, against the distribution that OGBench's GCDataset draws from, worked out exactly."""

import itertools

import numpy as np
import pytest
from served import Server

import replaydb
from replaydb import Goal

LENGTHS = [1, 2, 7, 12]
STARTS = np.cumsum([0, *LENGTHS[:-1]])
STEPS = sum(LENGTHS)
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
LAST = (STARTS + LENGTHS - 1)[EPISODE]
VALUE = Goal(current=0.2, future=0.5, random=0.3, gamma=0.8)
ACTOR = Goal(future=1)


def fill(table):
    """A step's observation is its number. The episodes are interleaved."""
    for time, (stream, length) in itertools.product(range(max(LENGTHS)), enumerate(LENGTHS)):
        if time < length:
            number, is_last = STARTS[stream] + time, time == length - 1
            step = {"observation": number, "next_observation": -1 if is_last else number + 1}
            step |= {"pose": {"x": 2 * number, "y": [number] * 2}, "reward": 1.0}
            table.add(step | {"truncated": is_last}, stream=stream)
    return table


@pytest.fixture
def table(tmp_path):
    with replaydb.open(tmp_path / "goals.replay") as db:
        yield fill(db.table())


def chances(goal):
    """Of each goal, in a row for each step."""
    future = np.zeros((STEPS, STEPS))
    for step, last in enumerate(LAST):
        if goal.gamma is None:
            distances = (np.arange(10_000) + 0.5) / 10_000
            goals = np.round(min(step + 1, last) * distances + last * (1 - distances)).astype(int)
            weights = np.full(len(goals), 1 / len(goals))
        else:
            offsets = np.arange(1, 500)
            goals = np.minimum(step + offsets, last)
            weights = (1 - goal.gamma) * goal.gamma ** (offsets - 1)
        np.add.at(future[step], goals, weights)
    return goal.current * np.eye(STEPS) + goal.future * future + goal.random / STEPS


@pytest.mark.parametrize("strategy", ["uniform", "prioritized"])
def test_goals_have_ogbenchs_distribution(table, strategy):
    goals = {"value": VALUE, "actor": ACTOR, "near": Goal(future=1, gamma=0)}
    # Random goals do not follow the priorities.
    table.update_priorities(table.ids(), 1 + np.arange(STEPS) % 3)
    batch = table.sampler(strategy=strategy, seed=0, goals=goals).sample(400_000)
    for name, goal in goals.items():
        counts = np.zeros((STEPS, STEPS))
        np.add.at(counts, (batch["observation"], batch[name]), 1)
        expected = chances(goal) * counts.sum(1, keepdims=True)
        assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1e-6).all(), name
        np.testing.assert_array_equal(batch.masks[name], batch[name] == batch["observation"])


def test_two_goals_are_independent(table):
    goals = dict.fromkeys("ab", Goal(random=1))
    batch = table.sampler(seed=0, goals=goals).sample(20_000)
    assert abs(np.mean(batch["a"] == batch["b"]) - 1 / STEPS) < 0.01


def test_a_group_of_fields_comes_from_one_step(table):
    goals = {"aim": Goal(random=1, field="pose")}
    batch = table.sampler(seed=0, fields=["reward"], goals=goals).sample(100)
    assert list(batch) == ["reward", "aim/x", "aim/y"] and list(batch.masks) == ["aim"]
    np.testing.assert_array_equal(batch["aim/x"], batch["aim/y"].sum(1))


def test_goals_with_slices_stacks_and_returns(table):
    options = {"slice_length": 3, "pad": True, "frame_stack": 2, "n_step": 2}
    batch = table.sampler(seed=0, goals={"aim": ACTOR, "any": VALUE}, **options).sample(3000)
    assert batch["aim"].shape == (3000, 3, 2) and not batch.mask.all()
    assert not batch["any"][~batch.mask].any() and not batch.masks["any"][~batch.mask].any()
    own, aim = batch["observation"][batch.mask][:, 1], batch["aim"][batch.mask][:, 1]
    assert ((np.minimum(own + 1, LAST[own]) <= aim) & (aim <= LAST[own])).all()
    earlier, newest = batch["any"][batch.mask].T
    np.testing.assert_array_equal(earlier, np.maximum(newest - 1, STARTS[EPISODE[newest]]))
    assert set(newest) == set(range(STEPS))


def test_no_goal_comes_from_another_episode_or_across_a_removed_step(table):
    [removed] = table.ids()[table.get(table.ids())["observation"] == 15]
    table.remove([removed])
    goals = {"aim": ACTOR, "any": Goal(random=1)}
    batch = table.sampler(seed=0, episodes=[3], goals=goals).sample(5000)
    assert batch["aim"][batch["observation"] < 15].max() == 14
    assert set(batch["any"]) == set(batch["observation"]) <= set(range(10, STEPS)) - {15}


def test_a_resumed_run_and_a_server_give_the_same_goals(table, cli):
    def draw(table):
        return dict(table.sampler("learner", seed=3, goals={"value": VALUE}).sample(64))

    first = draw(table)
    table.database.checkpoint("drawn")
    second = draw(table)
    table.database.restore("drawn")
    np.testing.assert_equal(draw(table), second)
    assert (first["value"] != second["value"]).any()
    server = Server(cli).start()
    try:
        np.testing.assert_equal(draw(fill(server.connect().table())), first)
    finally:
        server.close()


@pytest.mark.parametrize(
    "options, said",
    [
        ({"goals": {"g": Goal(future=0.5)}}, "add up to 1"),
        ({"goals": {"g": Goal(current=2, future=-1)}}, "add up to 1"),
        ({"goals": {"g": Goal(future=1, gamma=1.5)}}, "from 0 to 1"),
        ({"goals": {"g": Goal(random=1, gamma=0.9)}}, "no effect"),
        ({"goals": {"g": Goal(future=1, field="state")}}, 'no field "state"'),
        ({"goals": {"pose": ACTOR}}, 'has "pose/x" already'),
        ({"goals": {"g": {"future": 1}}}, "replaydb.Goal"),
        ({"goals": {"g": ACTOR}, "hindsight": "future"}, "exclude hindsight"),
    ],
)
def test_wrong_goals_are_refused(table, options, said):
    with pytest.raises(ValueError, match=said):
        table.sampler(**options)


def test_ended_only_waits_for_an_episodes_end(table):
    table.clear()
    sampler = table.sampler(ended_only=True, seed=0)
    for stream in (0, 1):
        step = {"observation": stream, "next_observation": stream, "reward": 0.0}
        table.add(step | {"pose": {"x": 0, "y": [0, 0]}}, stream=stream)
    with pytest.raises(replaydb.NothingToSampleError, match="no episode has ended"):
        sampler.sample(1)
    table.end_episode(1)
    assert set(sampler.sample(50)["observation"]) == {1}
