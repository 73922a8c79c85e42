"""Records frames of random play, preprocessed as for DQN: `record.py GAME STEPS OUT.npz`."""

import sys
from pathlib import Path

import ale_py
import gymnasium
import numpy as np


def record(game: str, steps: int, path: Path) -> None:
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
    path.mkdir(parents=True, exist_ok=True)
    np.save(path / "frames.npy", frames)
    # Written last, since it marks the recording as whole.
    np.save(path / "ends.npy", ends)


if __name__ == "__main__":
    record(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
