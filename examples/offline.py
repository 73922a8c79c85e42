"""Conservative Q-learning on CartPole from an imported dataset, with no steps of its own.

python examples/offline.py offline.replay datasets/cartpole.hdf5
"""

import argparse
from itertools import islice

from agent import BATCH_SIZE, GAMMA, N_STEP, Agent

import replaydb


def train(table: replaydb.Table, seed: int, steps: int) -> Agent:
    agent = Agent(seed)
    sampler = table.sampler(strategy="shuffled", n_step=N_STEP, gamma=GAMMA, seed=seed)
    for batch in islice(sampler.batches(BATCH_SIZE), steps):
        agent.learn(batch, caution=1.0)
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    parser.add_argument("dataset")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    with replaydb.open(arguments.db) as db:
        demos = db.table("demos")
        demos.import_dataset(arguments.dataset)
        print(f"{len(demos)} steps in {demos.num_episodes} episodes")
        train(demos, arguments.seed, arguments.steps).report()
