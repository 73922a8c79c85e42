"""Records the bundled datasets from Gymnasium, in D4RL's layout.

pip install gymnasium pygame h5py
python datasets/record.py
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np
from numpy.typing import NDArray

HERE = Path(__file__).parent
EXPLORATION = 0.4

Array = NDArray[Any]
Env = gymnasium.Env[Array, int]


def balance(state: Array) -> int:
    """Pushes the cart towards the side that the pole is falling to."""
    return int(state[2] + 0.5 * state[3] > 0)


def swing_up(state: Array) -> int:
    """Turns the joint against the first link's motion, which feeds the swing."""
    return 0 if state[4] > 0 else 2


def the_state(env: Env, state: Array) -> Array:
    return state


def a_small_picture(env: Env, state: Array) -> Array:
    """The 500 x 500 rendering, cropped and averaged down to 64 x 64."""
    picture = np.asarray(env.render())[26:474, 26:474]
    return np.asarray(picture.reshape(64, 7, 64, 7, 3).mean(axis=(1, 3)), np.uint8)


def record(
    env: Env,
    policy: Callable[[Array], int],
    observe: Callable[[Env, Array], Array],
    episodes: int,
) -> dict[str, Array]:
    random = np.random.default_rng(0)
    env.action_space.seed(0)
    rows = []
    for seed in range(episodes):
        state, _ = env.reset(seed=seed)
        observation, done = observe(env, state), False
        while not done:
            explores = random.random() < EXPLORATION
            action = int(env.action_space.sample()) if explores else policy(state)
            state, reward, terminated, truncated, _ = env.step(action)
            following = observe(env, state)
            rows.append(
                {
                    "observations": observation,
                    "actions": np.int64(action),
                    "rewards": np.float32(float(reward)),
                    "terminals": terminated,
                    "timeouts": truncated,
                    "next_observations": following,
                }
            )
            observation, done = following, terminated or truncated
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def main() -> None:
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    vectors = record(gymnasium.make("CartPole-v1"), balance, the_state, episodes=30)
    with h5py.File(HERE / "cartpole.hdf5", "w") as file:
        for key, array in vectors.items():
            file.create_dataset(key, data=array, compression="gzip", track_times=False)

    acrobot = gymnasium.make("Acrobot-v1", render_mode="rgb_array")
    images = record(acrobot, swing_up, a_small_picture, episodes=8)
    np.savez_compressed(HERE / "acrobot-pixels.npz", allow_pickle=False, **images)


if __name__ == "__main__":
    main()
