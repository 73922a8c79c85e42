"""Ape-X on CartPole: Ray actors explore and write to a sharded table, and this process learns.
Run it again and it goes on from its last checkpoint.

    python examples/apex.py run.shards
"""

import argparse
import contextlib
import json
from typing import Any

import gymnasium
import numpy as np
import ray
from agent import BATCH_SIZE, ENVIRONMENT, GAMMA, N_STEP, Agent
from numpy.typing import NDArray

import replaydb
import replaydb.ray

ROLLOUT_STEPS = 50
UPDATES_BETWEEN_ROLLOUTS = 50
LEARNING_STARTS = 1000
TARGET_RETURN = 490

Weights = list[NDArray[np.float32]]


def q_values(weights: Weights, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """The agent's network in NumPy, so that an actor starts without loading PyTorch."""
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        inputs = np.maximum(inputs @ matrix.T + bias, 0)
    return inputs @ weights[-2].T + weights[-1]


def td_errors(weights: Weights, steps: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
    """Of consecutive steps of one episode, over up to `N_STEP` of them."""
    later = q_values(weights, steps["next_observation"]).max(1) * ~steps["terminated"]
    goals = steps["reward"] + GAMMA * later
    for _ in range(N_STEP - 1):
        goals[:-1] = steps["reward"][:-1] + GAMMA * goals[1:]
    taken = q_values(weights, steps["observation"])[np.arange(len(goals)), steps["action"]]
    errors: NDArray[np.float32] = np.abs(goals - taken)
    return errors


class Actor:
    def __init__(self, table: replaydb.ray.Table, stream: int, epsilon: float, seed: list[int]):
        self.table, self.stream, self.epsilon = table, stream, epsilon
        self.random = np.random.default_rng(seed)
        self.env = gymnasium.make(ENVIRONMENT)
        self.observation = self.env.reset(seed=int(self.random.integers(1 << 30)))[0]

    def roll_out(self, weights: Weights, count: int) -> None:
        rows = []
        for number in range(1, count + 1):
            if self.random.random() < self.epsilon:
                action = int(self.random.integers(2))
            else:
                action = int(q_values(weights, self.observation).argmax())
            next_observation, reward, terminated, truncated, _ = self.env.step(action)
            rows.append(
                {
                    "observation": self.observation,
                    "action": action,
                    "reward": np.float32(float(reward)),
                    "next_observation": next_observation,
                    "terminated": terminated,
                    "truncated": truncated,
                }
            )
            has_ended = terminated or truncated
            self.observation = self.env.reset()[0] if has_ended else next_observation
            if has_ended or number == count:
                steps = {name: np.array([row[name] for row in rows]) for name in rows[0]}
                # A shard that has died is back by then, and a few steps are not missed.
                with contextlib.suppress(replaydb.DisconnectedError):
                    self.table.extend(
                        steps, priorities=td_errors(weights, steps), stream=self.stream
                    )
                rows = []


def train(db: replaydb.ray.Database, arguments: argparse.Namespace) -> Agent:
    table = db.table("online", capacity=100_000)
    sampler = table.sampler(
        "learner", strategy="prioritized", n_step=N_STEP, gamma=GAMMA, seed=arguments.seed
    )
    agent, update, is_trained = Agent(arguments.seed), 0, False
    if (saved := db.resume()) is not None:
        update, is_trained = json.loads(agent.load(saved))
        print(f"resumed at update {update} with {len(table)} steps", flush=True)

    def weights() -> Weights:
        return [layer.detach().numpy().copy() for layer in agent.network.parameters()]

    remote: Any = ray.remote(num_cpus=0)(Actor)
    actors = [
        remote.remote(table, stream, epsilon, [arguments.seed, stream, update])
        for stream, epsilon in enumerate(np.geomspace(0.4, 0.02, arguments.actors))
    ]
    missing = max(0, LEARNING_STARTS - len(table)) // len(actors)
    rollouts = {actor.roll_out.remote(weights(), missing): actor for actor in actors}
    ray.get(list(rollouts))

    batches = sampler.batches(BATCH_SIZE, exact=False)
    while update < arguments.updates and not is_trained:
        if update % UPDATES_BETWEEN_ROLLOUTS == 0:
            # The learner never waits: an actor that is still busy keeps its older weights.
            for finished in ray.wait(list(rollouts), num_returns=len(rollouts), timeout=0)[0]:
                ray.get(finished)
                actor = rollouts.pop(finished)
                rollouts[actor.roll_out.remote(weights(), ROLLOUT_STEPS)] = actor
            sampler.beta = min(1.0, 0.4 + update / 50_000)
        batch = next(batches)
        with contextlib.suppress(replaydb.StaleIdsError):
            table.update_priorities(batch.ids, agent.learn(batch))
        update += 1
        if update % arguments.checkpoint_every == 0:
            is_trained = agent.is_trained(update, TARGET_RETURN)
            state = agent.save(json.dumps([update, is_trained]))
            # It says that a restarted shard has lost priorities. The next one will do.
            with contextlib.suppress(replaydb.DisconnectedError):
                db.checkpoint(f"update-{update}", state, keep_last=3)
    ray.get(list(rollouts))
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=50_000, help="the most to train for")
    parser.add_argument("--checkpoint-every", type=int, default=500)
    given = parser.parse_args()
    # It joins the cluster at RAY_ADDRESS, or else starts one on this machine.
    ray.init(include_dashboard=False)
    with replaydb.ray.open(given.folder, shards=given.shards) as database:
        train(database, given).report()
