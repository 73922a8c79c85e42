"""TorchRL's DQN on CartPole, with its collector, its loss and prioritized replay."""

import logging
from pathlib import Path

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from replaydb.torchrl import ReplayBuffer

from .measure import ALPHA, BATCH, BETA, Rounds, ensure, per_call

STEPS_PER_TURN, UPDATES_PER_TURN = 32, 8

logging.getLogger("torchrl").setLevel(logging.WARNING)


def train(folder: Path, capacity: int, with_replaydb: bool) -> Rounds:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    env = GymEnv("CartPole-v1")
    policy = QValueActor(MLP(4, 2, num_cells=[120, 84]), spec=env.action_spec)
    loss = DQNLoss(policy, action_space=env.action_spec)
    targets, optimizer = SoftUpdate(loss, eps=0.99), torch.optim.Adam(loss.parameters())
    if with_replaydb:
        buffer = ReplayBuffer(folder / "db", capacity, strategy="prioritized", batch_size=BATCH)
    else:
        buffer = TensorDictPrioritizedReplayBuffer(
            alpha=ALPHA, beta=BETA, storage=LazyTensorStorage(capacity), batch_size=BATCH
        )
    turns = iter(Collector(env, policy, frames_per_batch=STEPS_PER_TURN))

    def learn() -> None:
        buffer.extend(next(turns))
        for _ in range(UPDATES_PER_TURN):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            targets.step()
            buffer.update_tensordict_priority(batch)

    first = next(turns)
    buffer.extend(torch.cat([first] * (capacity // STEPS_PER_TURN)))
    while True:
        seconds = per_call(learn, 1.0) / STEPS_PER_TURN
        ensure((buffer.sample()["next", "reward"] == 1).all(), "rewards")
        yield seconds
