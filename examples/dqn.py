"""Prioritized DQN on CartPole. Kill it at any moment and run it again: it goes on from its last
checkpoint, and ends with the same weights as a run that never stopped.

    python examples/dqn.py run.replay
"""

import argparse
import json
from dataclasses import asdict, dataclass, field

import gymnasium
import numpy as np
from agent import BATCH_SIZE, ENVIRONMENT, GAMMA, N_STEP, Agent

import replaydb

LEARNING_STARTS = 500
TARGET_RETURN = 490


@dataclass
class Progress:
    step: int = 0
    # An episode's seed and actions put any deterministic environment back where it was.
    episode: int = 0
    actions: list[int] = field(default_factory=list)
    is_trained: bool = False


def train(db: replaydb.Database, seed: int, steps: int, checkpoint_every: int) -> Agent:
    table = db.table("online", capacity=50_000)
    sampler = table.sampler(
        "learner", strategy="prioritized", n_step=N_STEP, gamma=GAMMA, seed=seed
    )
    agent, progress = Agent(seed), Progress(episode=seed << 20)
    if (saved := db.resume(keep_open=True)) is not None:
        progress = Progress(**json.loads(agent.load(saved)))
        print(f"resumed at step {progress.step}", flush=True)

    env = gymnasium.make(ENVIRONMENT)
    observation = env.reset(seed=progress.episode)[0]
    for action in progress.actions:
        observation = env.step(action)[0]

    while progress.step < steps and not progress.is_trained:
        random = np.random.default_rng([seed, progress.step])
        action = agent.explore(observation, progress.step, random)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        table.add(
            {
                "observation": observation,
                "action": action,
                "reward": reward,
                "next_observation": next_observation,
                "terminated": terminated,
                "truncated": truncated,
            }
        )
        observation = next_observation
        progress.step += 1
        progress.actions.append(action)
        if terminated or truncated:
            progress.episode, progress.actions = progress.episode + 1, []
            observation = env.reset(seed=progress.episode)[0]

        if progress.step >= LEARNING_STARTS:
            sampler.beta = min(1.0, 0.4 + progress.step / 50_000)
            batch = sampler.sample(BATCH_SIZE)
            table.update_priorities(batch.ids, agent.learn(batch))
        if progress.step % 1000 == 0:
            progress.is_trained = agent.is_trained(progress.step, TARGET_RETURN)
        if progress.step % checkpoint_every == 0:
            state = agent.save(json.dumps(asdict(progress)))
            db.checkpoint(f"step-{progress.step}", state, keep_last=3)
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="the most to train for")
    parser.add_argument("--checkpoint-every", type=int, default=500)
    arguments = parser.parse_args()
    with replaydb.open(arguments.db) as database:
        train(database, arguments.seed, arguments.steps, arguments.checkpoint_every).report()
