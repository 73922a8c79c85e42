"""Records frames of random play, preprocessed as for DQN."""

from pathlib import Path

import ale_py
import gymnasium
import numpy as np

from .measure import Rounds


def record(folder: Path, game: str, steps: int) -> Rounds:
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    env.action_space.seed(0)
    frames, ends = np.empty((steps, 84, 84), np.uint8), np.zeros(steps, bool)
    frame, _ = env.reset(seed=0)
    for t in range(steps):
        frames[t] = frame
        frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            ends[t] = True
            frame, _ = env.reset()
    ends[-1] = True
    np.save(folder / "frames.npy", frames)
    np.save(folder / "ends.npy", ends)
    yield {}
