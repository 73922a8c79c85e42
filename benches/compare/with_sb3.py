"""Stable-Baselines3's DQN on Breakout, with the Atari settings of its own zoo."""

from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack

from replaydb.sb3 import ReplayBuffer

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
        buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options}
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
