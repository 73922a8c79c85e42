"""DQN on CartPole, with half of each batch from a dataset and half from its own steps.

python examples/mixed.py mixed.replay datasets/cartpole.hdf5
"""

import argparse

import gymnasium
import numpy as np
from agent import BATCH_SIZE, ENVIRONMENT, GAMMA, N_STEP, Agent

import replaydb
from replaydb.gymnasium import Recorder

# The dataset may have more, and the two halves must agree.
FIELDS = ["observation", "action", "reward", "discount", "next_observation"]
TARGET_RETURN = 490


def train(demos: replaydb.Table, online: replaydb.Table, seed: int, steps: int) -> Agent:
    agent, random = Agent(seed), np.random.default_rng(seed)
    both = replaydb.mix(
        {
            table.sampler(n_step=N_STEP, gamma=GAMMA, fields=FIELDS, seed=2 * seed + number): 0.5
            for number, table in enumerate([demos, online])
        }
    )
    env = Recorder(gymnasium.make(ENVIRONMENT), online)
    observation = env.reset(seed=seed)[0]
    for step in range(1, steps + 1):
        observation, _, terminated, truncated, _ = env.step(
            agent.explore(observation, step, random)
        )
        if terminated or truncated:
            observation = env.reset()[0]
        agent.learn(both.sample(BATCH_SIZE))
        if step % 500 == 0 and agent.is_trained(step, TARGET_RETURN):
            break
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    parser.add_argument("dataset")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=50_000, help="the most to train for")
    arguments = parser.parse_args()
    with replaydb.open(arguments.db) as db:
        db.table("demos").import_dataset(arguments.dataset)
        online = db.table("online", capacity=50_000)
        train(db.table("demos"), online, arguments.seed, arguments.steps).report()
