"""Observers play CartPole for a learner, which directs them with `torch.distributed.rpc`. Only
weights travel that way: the steps go to a server, and the learner samples them from there. Run it
again, and it goes on from its last checkpoint.

    replaydb serve run.replay --listen 127.0.0.1:7700 &
    python examples/rpc.py 127.0.0.1:7700
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from agent import BATCH_SIZE, ENVIRONMENT, GAMMA, N_STEP, Agent
from torch.distributed import rpc

import replaydb

OBSERVERS = 2
# Between new weights, over all observers.
ROUND_STEPS = 250
LEARNING_STARTS = 500
TARGET_RETURN = 490


class Observer:
    """Lives in an observer's process. Its connection has streams of its own."""

    def __init__(self, address: str, seed: list[int]) -> None:
        self.db = replaydb.connect(address, write_batch=64)
        self.table = self.db.table("online")
        self.agent, self.random = Agent(0), np.random.default_rng(seed)
        self.env = gymnasium.make(ENVIRONMENT)
        self.observation = self.env.reset(seed=int(self.random.integers(10**9)))[0]

    def play(self, weights: dict[str, torch.Tensor], step: int) -> None:
        self.agent.network.load_state_dict(weights)
        for _ in range(ROUND_STEPS // OBSERVERS):
            action = self.agent.explore(self.observation, step, self.random)
            next_observation, reward, terminated, truncated, _ = self.env.step(action)
            self.table.add(
                {
                    "observation": self.observation,
                    "action": action,
                    "reward": reward,
                    "next_observation": next_observation,
                    "terminated": terminated,
                    "truncated": truncated,
                }
            )
            self.observation = self.env.reset()[0] if terminated or truncated else next_observation
        # The learner's next checkpoint must have the steps that were held back, too.
        self.db.commit()

    def close(self) -> None:
        self.db.close()


def learn(address: str, agent: Agent, seed: int, steps: int) -> None:
    with replaydb.connect(address) as db:
        table = db.table("online", capacity=50_000)
        sampler = table.sampler(
            "learner", strategy="prioritized", n_step=N_STEP, gamma=GAMMA, seed=seed
        )
        step, is_trained = 0, False
        if (saved := db.resume()) is not None:
            step, is_trained = json.loads(agent.load(saved))
            print(f"resumed at step {step}, with {len(table)} in the table", flush=True)

        observers: list[Any] = [
            rpc.remote(f"observer{number}", Observer, (address, [seed, number, step]))
            for number in range(OBSERVERS)
        ]
        while step < steps and not is_trained:
            # A copy, since it is sent while the learner goes on.
            weights = {name: value.clone() for name, value in agent.network.state_dict().items()}
            playing = [observer.rpc_async().play(weights, step) for observer in observers]
            sampler.beta = min(1.0, 0.4 + step / 50_000)
            for _ in range(ROUND_STEPS if step >= LEARNING_STARTS else 0):
                batch = sampler.sample(BATCH_SIZE)
                table.update_priorities(batch.ids, agent.learn(batch))
            torch.futures.wait_all(playing)
            step += ROUND_STEPS
            if step % 1000 == 0:
                is_trained = agent.is_trained(step, TARGET_RETURN)
            db.checkpoint(f"step-{step}", agent.save(json.dumps([step, is_trained])), keep_last=3)
        for observer in observers:
            observer.rpc_sync().close()


def join(name: str, rank: int, meeting: Path) -> None:
    # A file, since the usual TCP rendezvous listens on every interface.
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, init_method=meeting.as_uri())
    rpc.init_rpc(  # type: ignore[no-untyped-call]
        name, rank=rank, world_size=1 + OBSERVERS, rpc_backend_options=options
    )


def observe(number: int, meeting: Path) -> None:
    def exit_with_learner() -> None:
        if learner := multiprocessing.parent_process():
            learner.join()
            os._exit(1)

    # An observer that outlived a killed learner would wait for it for ever.
    threading.Thread(target=exit_with_learner, daemon=True).start()
    join(f"observer{number}", 1 + number, meeting)
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="of `replaydb serve`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="the most to train for")
    arguments = parser.parse_args()
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")

    agent = Agent(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "meeting")
        # Forking, before there are threads or connections, saves importing PyTorch again.
        start = multiprocessing.get_context("fork").Process
        observers = [
            start(target=observe, args=(n, meeting), daemon=True) for n in range(OBSERVERS)
        ]
        for observer in observers:
            observer.start()
        join("learner", 0, meeting)
        learn(arguments.address, agent, arguments.seed, arguments.steps)
        rpc.shutdown()
        for observer in observers:
            observer.join()
    agent.report()


if __name__ == "__main__":
    main()
