"""Real models feed our buffer and their own with the same steps, and the samples must agree."""

import copy
import os
import pickle
import shutil

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from reference import make, write_hdf5
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import replaydb
from replaydb.sb3 import ReplayBuffer

gymnasium.register_envs(ale_py)
torch.set_num_threads(1)
N_STEP = {"n_steps": 4, "gamma": 0.9}


def short(name, wrapper=None, n_envs=3, steps=12):
    def make_one():
        env = gymnasium.make(name, max_episode_steps=steps)
        return wrapper(env) if wrapper else env

    return make_vec_env(make_one, n_envs, seed=0)


def as_dict(env):
    space = spaces.Dict({"state": env.observation_space, "a/side": spaces.Discrete(2)})
    return TransformObservation(env, lambda o: {"state": o, "a/side": int(o[0] > 0)}, space)


def as_image(env):
    space = spaces.Box(0, 255, (42, 40, 3), np.uint8)
    return TransformObservation(env, lambda frame: frame[::5, ::4], space)


def as_float64(env):
    return gymnasium.wrappers.TransformAction(env, np.float32, spaces.Box(-2, 2, (1,), np.float64))


def clipping(env):
    return VecNormalize(env, clip_reward=0.7)


CASES = {
    "timeouts": (DQN, lambda: short("CartPole-v1"), {}),
    "timeouts as ends": (DQN, lambda: short("CartPole-v1"), {"handle_timeout_termination": False}),
    "one environment": (DQN, lambda: short("CartPole-v1", n_envs=1), {}),
    "discrete observations": (DQN, lambda: short("FrozenLake-v1"), {}),
    "float64 actions": (TD3, lambda: short("Pendulum-v1", as_float64), {}),
    "dict": (DQN, lambda: short("CartPole-v1", as_dict), {}),
    "normalized": (SAC, lambda: clipping(short("Pendulum-v1")), {}),
    "normalized dict": (
        DQN,
        lambda: VecNormalize(short("CartPole-v1", as_dict), norm_obs_keys=["state"]),
        {},
    ),
    "n-step": (DQN, lambda: short("CartPole-v1"), N_STEP),
    "normalized n-step": (SAC, lambda: clipping(short("Pendulum-v1")), N_STEP),
    "stacked vectors": (DQN, lambda: VecFrameStack(short("CartPole-v1"), 3), {"frame_stack": 3}),
    "stacked images, n-step": (
        DQN,
        lambda: VecFrameStack(short("ALE/Breakout-v5", as_image, 2), 4),
        {"frame_stack": 4, **N_STEP},
    ),
    "stacked by gymnasium": (
        DQN,
        lambda: short("CartPole-v1", lambda env: FrameStackObservation(env, 3)),
        {"frame_stack": 3, "channels_order": "first", "frame_pad": "repeat"},
    ),
}


def model_with(algorithm, env, path, options, **settings):
    is_dict = isinstance(env.observation_space, spaces.Dict)
    usual = {"buffer_size": 90, "batch_size": 8, "learning_starts": 60, "seed": 0, "gamma": 0.9}
    settings = usual | settings
    return algorithm(
        "MultiInputPolicy" if is_dict else "MlpPolicy",
        env,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"path": path, **options},
        **{"policy_kwargs": {"net_arch": [8]}} | settings,
    )


def rows(samples):
    """Each sample as the types, shapes and bytes of its parts."""
    parts = []
    for part in samples:
        parts += part.values() if isinstance(part, dict) else [part] * (part is not None)
    return [
        tuple((part.dtype, part.shape[1:], part[row].numpy().tobytes()) for part in parts)
        for row in range(len(samples.rewards))
    ]


def distinct(buffer, env=None):
    return {row for _ in range(4) for row in rows(buffer.sample(500, env))}


@pytest.mark.parametrize("case", CASES)
def test_samples_equal_those_of_the_models_own_buffer(tmp_path, monkeypatch, case):
    algorithm, make_env, options = CASES[case]
    # Around the ring and more, unless that would take the oldest frames from some stacks.
    size = 120 if "frame_stack" in options else 90
    model = model_with(algorithm, make_env(), tmp_path / "run.replay", options, buffer_size=size)
    ours, add = model.replay_buffer, ReplayBuffer.add
    kind = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
    kind = buffers.DictReplayBuffer if isinstance(model.observation_space, spaces.Dict) else kind
    shared = {k: v for k, v in options.items() if k in ["handle_timeout_termination", *N_STEP]}
    theirs = kind(size, model.observation_space, model.action_space, n_envs=model.n_envs, **shared)
    monkeypatch.setattr(ReplayBuffer, "add", lambda *step: (add(*step), theirs.add(*step[1:])))
    model.learn(120)

    env = model.get_vec_normalize_env()
    assert type(ours.sample(1)) is type(theirs.sample(1))
    assert distinct(ours, env) == distinct(theirs, env)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    if "frame_stack" in options:
        frame = ours.table.schema["observation"].shape
        assert np.prod(frame) * options["frame_stack"] == np.prod(model.observation_space.shape)


@pytest.mark.parametrize(
    ("algorithm", "name"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1")]
)
def test_saving_and_loading_is_a_checkpoint_and_a_restore(tmp_path, monkeypatch, algorithm, name):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    model = model_with(algorithm, short(name), "run.replay", {"keep_last": 2}).learn(84)
    model.save("model")
    model.replay_buffer.table.database.checkpoint("the user's own")
    for saved in ["first", "second", "buffer"]:
        model.save_replay_buffer(saved)
    assert os.path.getsize("buffer.pkl") < 3000
    assert len(model.replay_buffer.table.database.checkpoints()) == 3
    following = rows(model.replay_buffer.sample(50))
    model.learn(150)

    def load():
        loaded = algorithm.load("model", short(name))
        loaded.load_replay_buffer("buffer")
        assert loaded.replay_buffer.size() == 28
        assert rows(loaded.replay_buffer.sample(50)) == following
        loaded.learn(12, reset_num_timesteps=False)
        assert max(episode.length for episode in loaded.replay_buffer.table.episodes()) <= 12
        return loaded.replay_buffer.table.database

    load().commit()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    assert load().path == tmp_path / "copy" / "run.replay"
    os.remove("run.replay")
    replaydb.open("run.replay").close()
    assert load().path == tmp_path / "copy" / "run.replay"
    with pytest.raises(replaydb.InvalidInputError, match="copy its file"):
        copy.deepcopy(model.replay_buffer)


def test_an_episode_does_not_run_on_after_a_load_even_from_the_same_observation(tmp_path):
    space = spaces.Discrete(1)
    buffer = ReplayBuffer(100, space, space, path=tmp_path / "logs" / "run.replay")
    for step in range(10):
        buffer = pickle.loads(pickle.dumps(buffer)) if step == 3 else buffer
        buffer.add([0], [0], [0], [0], [step == 9], [{}])
    assert [episode.length for episode in buffer.table.episodes()] == [3, 7]


def test_a_model_that_is_loaded_only_to_run_opens_no_file(tmp_path):
    model_with(DQN, short("CartPole-v1"), tmp_path / "run.replay", {}).save(tmp_path / "model")
    DQN.load(tmp_path / "model").predict(np.zeros(4))
    assert os.listdir(tmp_path) == ["model.zip"]


def test_an_imported_table_is_trained_on_until_a_reset(cli, tmp_path):
    arrays = make(rows=300, shape=(3,), dtype=np.float64) | {"actions": np.zeros((300, 1))}
    cli.run("import", write_hdf5(tmp_path / "data", arrays))
    model = model_with(SAC, short("Pendulum-v1"), cli.db, {})
    with pytest.warns(UserWarning, match="keeps its capacity of None"):
        assert model.replay_buffer.size() == 100
    assert model.learn(90).replay_buffer.size() == 130
    model.replay_buffer.reset()
    assert model.learn(12).replay_buffer.size() == 4


@pytest.mark.parametrize(
    ("depth", "options", "cause"),
    [
        (4, {"frame_stack": 3}, "does not hold 3 frames"),
        (4, {"frame_stack": 8}, "moves on by one"),
        (4, {"frame_stack": 4, "frame_pad": "repeat"}, "not padded"),
        (1, {"n_steps": 3, "gamma": 0.5}, "gamma=0.5, but the model has 0.9"),
        (4, {"frame_pad": "repeat"}, "need frame_stack"),
        (1, {"existing": "drop"}, "'keep' or 'clear'"),
    ],
)
def test_settings_that_would_give_wrong_samples_are_refused(tmp_path, depth, options, cause):
    with pytest.raises(replaydb.InvalidInputError, match=cause):
        env = VecFrameStack(short("CartPole-v1"), depth)
        model_with(DQN, env, tmp_path / "run.replay", options).learn(60)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_the_models_own_n_steps_and_gamma_take_effect(tmp_path, monkeypatch):
    model = model_with(DQN, short("CartPole-v1"), tmp_path / "a", {}, n_steps=3, gamma=0.8)
    spaces_, add = (model.observation_space, model.action_space), ReplayBuffer.add
    theirs = buffers.NStepReplayBuffer(90, *spaces_, n_envs=3, n_steps=3, gamma=0.8)
    monkeypatch.setattr(ReplayBuffer, "add", lambda *step: (add(*step), theirs.add(*step[1:])))
    assert distinct(model.learn(60).replay_buffer) == distinct(theirs)
    with pytest.raises(replaydb.InvalidInputError, match="n_steps=2, but the model has 3"):
        model_with(DQN, short("CartPole-v1"), tmp_path / "b", {"n_steps": 2}, n_steps=3)


@pytest.mark.parametrize("n_steps", [1, 2])
@pytest.mark.parametrize("interruption", ["load", "reset"])
def test_stacks_are_those_given_when_recording_begins_within_an_episode(
    tmp_path, interruption, n_steps
):
    stacked, actions = spaces.Box(0, 99, (4,), np.float32), spaces.Discrete(2)
    options = {"frame_stack": 4, "n_steps": n_steps, "gamma": 0.5}
    buffer = ReplayBuffer(100, stacked, actions, path=tmp_path / "run.replay", **options)
    frames = np.r_[0, 0, 0, 1:14]
    for t in range(12):
        if t == 6 and interruption == "load":
            buffer = pickle.loads(pickle.dumps(buffer))
        elif t == 6:
            buffer.reset()
        buffer.add([frames[t : t + 4]], [frames[t + 1 : t + 5]], [0], [0], [t == 11], [{}])

    first = 0 if interruption == "load" else 6
    ends = {t: min(t + n_steps, 6 if t < 6 else 12) for t in range(first, 12)}
    expected = {(*frames[t : t + 4], *frames[end : end + 4]) for t, end in ends.items()}
    for _ in range(2):
        batch = buffer.sample(300)
        both = torch.cat([batch.observations, batch.next_observations], 1)
        assert set(map(tuple, both.tolist())) == expected
        buffer = pickle.loads(pickle.dumps(buffer))


def test_a_saved_buffer_whose_file_is_gone_says_so(tmp_path):
    model = model_with(DQN, short("CartPole-v1"), tmp_path / "run.replay", {})
    saved = pickle.dumps(model.replay_buffer)
    os.remove(tmp_path / "run.replay")
    with pytest.raises(FileNotFoundError, match="run.replay"):
        pickle.loads(saved)


def test_dqn_learns_cartpole(tmp_path):
    settings = {"buffer_size": 10_000, "batch_size": 128, "learning_rate": 2e-3, "train_freq": 1}
    settings |= {"target_update_interval": 100, "policy_kwargs": {"net_arch": [64, 64]}}
    env = make_vec_env("CartPole-v1", 2, seed=0)
    model = model_with(DQN, env, tmp_path / "run.replay", {"n_steps": 3}, gamma=0.99, **settings)
    returns = [
        evaluate_policy(model.learn(1500, reset_num_timesteps=False), env, 6)[0] for _ in range(3)
    ]
    assert max(returns) > 100
