"""Stable-Baselines3's DQN: on Breakout with the settings of its own zoo, and with hindsight."""

from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack

import replaydb.sb3

from .frames import DEPTH, STACKS
from .measure import Rounds, ensure, flush, once

STEPS_PER_ROUND = 1000


def train(folder: Path, capacity: int, with_replaydb: bool) -> Rounds:
    """Random play fills the buffer. Then each round trains, and saves the buffer."""
    gymnasium.register_envs(ale_py)
    # Its own buffer at its smallest, which holds each stack once and not twice.
    buffer: dict[str, Any] = {
        "optimize_memory_usage": True,
        "replay_buffer_kwargs": {"handle_timeout_termination": False},
    }
    if with_replaydb:
        options = {"path": folder / "db", "frame_stack": DEPTH, "keep_last": 1}
        buffer = {"replay_buffer_class": replaydb.sb3.ReplayBuffer, "replay_buffer_kwargs": options}
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), DEPTH)
    model = DQN("CnnPolicy", env, buffer_size=capacity, learning_starts=capacity, seed=0, **buffer)
    model.set_logger(Logger(None, []))
    filling = once(lambda: model.learn(capacity)) / capacity
    assert model.replay_buffer is not None
    while True:
        seconds = once(lambda: model.learn(STEPS_PER_ROUND, reset_num_timesteps=False))
        saving = once(lambda: model.save_replay_buffer(folder / "buffer.pkl"))
        flush(folder)
        batch = model.replay_buffer.sample(STACKS)
        shifts = batch.observations[:, 1:] == batch.next_observations[:, :-1]
        goes_on = batch.dones[:, 0] == 0
        ensure(torch.all(shifts[goes_on]) and batch.observations.any(), "stacks")
        yield {"seconds": seconds / STEPS_PER_ROUND, "filling": filling, "saving": saving}


def hindsight(folder: Path, capacity: int, with_replaydb: bool) -> Rounds:
    torch.set_num_threads(1)
    model = DQN(
        "MultiInputPolicy",
        BitFlippingEnv(15),
        buffer_size=capacity,
        learning_starts=capacity,
        batch_size=256,
        replay_buffer_class=replaydb.sb3.HerReplayBuffer if with_replaydb else HerReplayBuffer,
        replay_buffer_kwargs={"path": folder / "db"} if with_replaydb else {},
        seed=0,
    )
    model.set_logger(Logger(None, []))
    model.learn(capacity)
    assert model.replay_buffer is not None
    while True:
        seconds = once(lambda: model.learn(STEPS_PER_ROUND, reset_num_timesteps=False))
        batch: Any = model.replay_buffer.sample(256)
        goals = batch.next_observations
        is_reached = (goals["achieved_goal"] == goals["desired_goal"]).all(1)
        ensure(is_reached.any() and torch.equal(batch.rewards[:, 0] == 0, is_reached), "rewards")
        yield seconds / STEPS_PER_ROUND
