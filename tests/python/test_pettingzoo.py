"""The recorder, against the steps that PettingZoo's own loop sees."""

import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0

import replaydb
from replaydb.pettingzoo import Recorder


class Relay(ParallelEnv):
    """Agents join late, end early, come back, and one leaves without a flag."""

    metadata = {"name": "relay"}
    possible_agents = ["a", "b", "c"]
    LIVES = {"a": [(0, 6)], "b": [(0, 2), (3, 5)], "c": [(1, 4)]}

    def __init__(self, width_of_c=2):
        self.widths = {"a": 2, "b": 2, "c": width_of_c}
        self.seen = {name: spaces.Box(0, 99, (n,)) for name, n in self.widths.items()}
        self.moves = spaces.Discrete(5)

    def observation_space(self, agent):
        return self.seen[agent]

    def action_space(self, agent):
        return self.moves

    def observe(self, names):
        self.agents = [n for n, own in self.LIVES.items() if any(a <= self.t < b for a, b in own)]
        names = {*names, *self.agents}
        return {n: np.full(self.widths[n], self.t + ord(n) % 8 / 8, np.float32) for n in names}

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.observe([]), {name: {} for name in self.agents}

    def step(self, actions):
        self.t += 1
        seen = self.observe(actions)
        terminations = {n: n == "b" and n not in self.agents for n in seen}
        truncations = {n: n == "a" and n not in self.agents for n in seen}
        rewards = {name: float(self.t) for name in seen}
        return seen, rewards, terminations, truncations, {name: {} for name in seen}


def play(env, steps):
    """Each agent's transitions."""
    seen, random = defaultdict(list), np.random.default_rng(0)
    before, _ = env.reset(seed=0)
    for _ in range(steps):
        if not env.agents:
            before, _ = env.reset()
        actions = {name: random.integers(env.action_space(name).n) for name in env.agents}
        after, rewards, terminations, truncations, _ = env.step(actions)
        for name, action in actions.items():
            step = before[name], action, np.float32(rewards[name]), after[name]
            seen[name].append((*step, terminations[name], truncations[name]))
        before = after
    return seen


def stored(table, agent):
    rows = table.get(table.ids())
    keys = ["observation", "action", "reward", "next_observation", "terminated", "truncated"]
    return list(zip(*(rows[key][rows["agent"] == agent] for key in keys), strict=True))


@pytest.fixture
def db(tmp_path):
    with replaydb.open(tmp_path / "agents.replay") as db:
        yield db


def test_each_life_is_an_episode(db):
    table = db.table()
    seen = play(Recorder(Relay(), table), 12)
    for number, name in enumerate("abc"):
        np.testing.assert_equal(stored(table, number), seen[name])
    lives = [(6, "truncated"), (2, "terminated"), (3, "cut"), (2, "terminated")]
    assert [(episode.length, episode.end) for episode in table.episodes()] == lives * 2
    rows = table.get(table.ids())
    np.testing.assert_array_equal(rows["time"], rows["observation"][:, 0].astype(int))


def test_agents_of_several_kinds_need_a_table_each(db):
    with pytest.raises(ValueError, match="'a' and 'c' differ.*mapping"):
        Recorder(Relay(3), db.table())
    with pytest.raises(ValueError, match="no agent 'd'"):
        Recorder(Relay(3), {"d": db.table()})
    seen = play(Recorder(Relay(3), {"a": db.table("a"), "c": db.table("c")}), 8)
    np.testing.assert_equal(stored(db.table("c"), 2), seen["c"])
    assert len(db.table("a")) == len(seen["a"])


def test_agents_that_are_made_as_it_runs(db):
    env = Recorder(generated_agents_parallel_v0.parallel_env(), db.table)
    seen = play(env, 60)
    assert len(seen) > 5
    for name, steps in seen.items():
        table = db.table(name)
        np.testing.assert_equal(stored(table, table.get(table.ids()[:1])["agent"][0]), steps)


def test_it_passes_pettingzoos_own_check(db):
    class Flagged(Relay):
        LIVES = {"a": [(0, 6)], "b": [(0, 2)], "c": []}
        possible_agents = ["a", "b"]

    parallel_api_test(Recorder(Flagged(), db.table()), num_cycles=20)
    assert len(db.table()) == 16


def test_a_killed_run_goes_on_from_its_checkpoint(tmp_path):
    script = f"""if True:
        import os, sys
        sys.path[:0] = {sys.path!r}
        from test_pettingzoo import *
        db = replaydb.open("run.replay")
        env = Recorder(Relay(), db.table())
        is_first = db.resume() is None
        play(env, 4)
        db.checkpoint("played", b"state")
        if is_first:
            play(env, 5), db.commit(), os.kill(os.getpid(), 9)
    """
    codes = [subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode for _ in "12"]
    assert codes == [-9, 0]
    table = replaydb.open(tmp_path / "run.replay", readonly=True).table()
    np.testing.assert_equal(stored(table, 1), play(Relay(), 4)["b"] * 2)
