"""Records the frames for `cargo bench -- frames`: random play, preprocessed as for DQN.

pip install gymnasium ale-py opencv-python-headless
python benches/record_atari.py
"""

from pathlib import Path

import ale_py
import gymnasium
import numpy as np

GAMES = ["MsPacman", "Breakout", "Seaquest"]
STEPS = 50_000
FOLDER = Path(__file__).parent.parent / "target" / "tmp" / "atari"


def record(game: str) -> None:
    raw = gymnasium.make(f"ALE/{game}-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(raw)
    env.action_space.seed(0)
    frames = np.empty((STEPS, 84, 84), np.uint8)
    actions, rewards = np.empty(STEPS, np.int64), np.empty(STEPS, np.float32)
    terminals, timeouts = np.empty(STEPS, bool), np.empty(STEPS, bool)
    frame, _ = env.reset(seed=0)
    for t in range(STEPS):
        frames[t], actions[t] = frame, env.action_space.sample()
        frame, rewards[t], terminals[t], timeouts[t], _ = env.step(actions[t])
        if terminals[t] or timeouts[t]:
            frame, _ = env.reset()
    np.savez(
        FOLDER / game,
        observations=frames,
        actions=actions,
        rewards=rewards,
        terminals=terminals,
        timeouts=timeouts,
    )


if __name__ == "__main__":
    gymnasium.register_envs(ale_py)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in GAMES:
        record(name)
