"""Hindsight, other numbers of environments, and buffers that SB3 itself has filled."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import stable_baselines3
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from test_sb3 import as_dict, distinct, model_with, rows, short

import replaydb
from replaydb.sb3 import HerReplayBuffer, ReplayBuffer, adopt


def small():
    return {
        "buffer_size": 200,
        "learning_starts": 60,
        "seed": 0,
        "policy_kwargs": {"net_arch": [8]},
    }


def flipping(n_envs=2, **options):
    return make_vec_env(lambda: BitFlippingEnv(5, max_steps=4, **options), n_envs, seed=0)


def with_hindsight(env, kind, algorithm=DQN, **options):
    buffer = {"replay_buffer_class": kind, "replay_buffer_kwargs": options}
    return algorithm("MultiInputPolicy", env, **buffer, **small())


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_samples_have_the_distribution_of_sb3s_own(tmp_path, strategy, is_normalized):
    env = flipping(continuous=is_normalized)
    env, algorithm = (VecNormalize(env, norm_obs=False), SAC) if is_normalized else (env, DQN)
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": 3}
    model = with_hindsight(env, stable_baselines3.HerReplayBuffer, algorithm, **options)
    own = model.learn(22).replay_buffer
    assert (own.ep_length[: own.pos] == 0).any(), "an episode should be open"
    ours = with_hindsight(env, HerReplayBuffer, algorithm, path=tmp_path / "a", **options)
    for row in range(own.pos):
        seen = [
            {k: v[row] for k, v in o.items()} for o in (own.observations, own.next_observations)
        ]
        infos = [{"TimeLimit.truncated": timeout} for timeout in own.timeouts[row]]
        ours.replay_buffer.add(*seen, own.actions[row], own.rewards[row], own.dones[row], infos)
    normalizer = env if is_normalized else None
    found, wanted = (Counter(rows(b.sample(8000, normalizer))) for b in (ours.replay_buffer, own))
    assert found.keys() == wanted.keys()
    assert all(abs(found[row] - count) < 4.5 * np.sqrt(2 * count) for row, count in wanted.items())


def test_a_killed_run_resumes_with_more_environments(tmp_path):
    script = f"""if True:
        import os, sys
        sys.path[:0] = {sys.path!r}
        from test_sb3_hindsight import *
        model = with_hindsight(flipping(), HerReplayBuffer, path="run.replay").learn(80)
        model.save("model"), model.save_replay_buffer("buffer")
        model.learn(40).replay_buffer.table.database.commit()
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    assert (tmp_path / "buffer.pkl").stat().st_size < 10_000
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        model = DQN.load("model", env=flipping(4))
        model.load_replay_buffer("buffer")
    buffer = model.replay_buffer
    assert (type(buffer), buffer.n_envs, len(buffer.table)) == (HerReplayBuffer, 4, 80)
    model.learn(160, reset_num_timesteps=False)
    assert (len(buffer.table), buffer.size(), buffer.full) == (200, 50, True)


def test_stacks_go_on_with_fewer_environments(tmp_path):
    def stacked(n_envs):
        return VecFrameStack(short("CartPole-v1", n_envs=n_envs), 3)

    model = model_with(DQN, stacked(3), tmp_path / "a", {"frame_stack": 3}, buffer_size=300)
    model.learn(72).save_replay_buffer(tmp_path / "buffer")
    model.save(tmp_path / "model")
    before, model = distinct(model.replay_buffer), DQN.load(tmp_path / "model", env=stacked(2))
    model.load_replay_buffer(tmp_path / "buffer")
    after = distinct(model.learn(16, reset_num_timesteps=False).replay_buffer)
    assert before < after and len(after) == 88


@pytest.mark.parametrize(
    "options, said",
    [
        ({"copy_info_dict": True}, "infos are not stored"),
        ({"goal_selection_strategy": "past"}, "'future', 'final' or 'episode'"),
        ({"frame_stack": 2}, "leave frame_stack out"),
    ],
)
def test_wrong_settings(tmp_path, options, said):
    with pytest.raises(ValueError, match=said):
        with_hindsight(flipping(), HerReplayBuffer, path=tmp_path / "a", **options)


SOURCES = {
    "full ring": (lambda: short("CartPole-v1"), {"buffer_size": 60}),
    "dict": (lambda: short("CartPole-v1", as_dict), {}),
    "n-step": (lambda: short("FrozenLake-v1"), {"n_steps": 3}),
    "shared observations": (
        lambda: short("CartPole-v1"),
        {
            "buffer_size": 60,
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
    ),
}


@pytest.mark.parametrize("case", SOURCES)
def test_a_buffer_of_sb3s_moves_with_one_call(tmp_path, case):
    make_env, settings = SOURCES[case]
    policy = "MultiInputPolicy" if case == "dict" else "MlpPolicy"
    model = DQN(policy, make_env(), **small() | settings).learn(84)
    wanted = distinct(model.replay_buffer)
    assert adopt(model, tmp_path / "run.replay") is model.replay_buffer
    assert distinct(model.replay_buffer) == wanted
    model.learn(12, reset_num_timesteps=False).save(tmp_path / "model")
    assert isinstance(DQN.load(tmp_path / "model").replay_buffer, ReplayBuffer)


def test_hindsight_moves_too_and_a_path_in_use_is_refused(tmp_path):
    def trained():
        options = {"goal_selection_strategy": "final"}
        return with_hindsight(flipping(), stable_baselines3.HerReplayBuffer, **options).learn(80)

    model = trained()
    buffer = adopt(model, tmp_path / "run.replay")
    assert (type(buffer), buffer.goal_selection_strategy.name) == (HerReplayBuffer, "FINAL")
    model.learn(8, reset_num_timesteps=False)
    other = trained()
    with pytest.raises(replaydb.InvalidInputError, match="another run recorded"):
        adopt(other, tmp_path / "run.replay")
    assert type(other.replay_buffer) is stable_baselines3.HerReplayBuffer
    assert len(buffer.table) == 88


def test_loading_sb3s_pickle_leaves_the_run_on_disk(tmp_path):
    old = DQN("MlpPolicy", short("CartPole-v1", n_envs=2), **small()).learn(48)
    old.save_replay_buffer(tmp_path / "old")
    model = model_with(DQN, short("CartPole-v1"), tmp_path / "run.replay", {})
    ours = model.replay_buffer
    model.load_replay_buffer(tmp_path / "old")
    assert model.replay_buffer is ours and distinct(ours) == distinct(old.replay_buffer)
    with pytest.raises(replaydb.InvalidInputError, match="48 steps already"):
        model.load_replay_buffer(tmp_path / "old")
    assert model.learn(12).replay_buffer is ours and len(ours.table) == 60
    old.load_replay_buffer(tmp_path / "old")
    assert type(old.replay_buffer) is stable_baselines3.common.buffers.ReplayBuffer
