"""The small double DQN that the Python examples train on CartPole."""

import copy
import hashlib
import io
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from replaydb import Batch

ENVIRONMENT = "CartPole-v1"
GAMMA = 0.99
N_STEP = 3
BATCH_SIZE = 128
TARGET_RATE = 0.01


class Agent:
    def __init__(self, seed: int) -> None:
        # One thread is faster at this size, and sums in the same order on every run.
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.network = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=1e-3, fused=True)

    def act(self, observation: NDArray[Any]) -> int:
        with torch.no_grad():
            return int(self.network(torch.from_numpy(observation)).argmax())

    def explore(self, observation: NDArray[Any], step: int, random: np.random.Generator) -> int:
        if random.random() < max(0.05, 1 - step / 3000):
            return int(random.integers(2))
        return self.act(observation)

    def learn(self, arrays: Batch[NDArray[Any]], caution: float = 0.0) -> torch.Tensor:
        """One step on a batch of n-step transitions. Returns the absolute TD errors.

        `caution` pushes down the values of actions that the data did not take, as in CQL.
        """
        batch = arrays.to_torch()
        values = self.network(batch["observation"])
        taken = values.gather(1, batch["action"].long()[:, None])[:, 0]
        with torch.no_grad():
            best = self.network(batch["next_observation"]).argmax(1, keepdim=True)
            later = self.target(batch["next_observation"]).gather(1, best)[:, 0]
            goal = batch["reward"] + batch["discount"] * later
        losses = nn.functional.smooth_l1_loss(taken, goal, reduction="none")
        if caution:
            losses = losses + caution * (values.logsumexp(1) - taken)
        self.optimizer.zero_grad()
        torch.autograd.backward((batch.weights * losses).mean())
        self.optimizer.step()
        for slow, fast in zip(self.target.parameters(), self.network.parameters(), strict=True):
            slow.lerp_(fast.detach(), TARGET_RATE)
        errors: torch.Tensor = (taken.detach() - goal).abs()
        return errors

    def mean_return(self, seeds: range) -> float:
        env, total = gymnasium.make(ENVIRONMENT), 0.0
        for seed in seeds:
            observation, has_ended = env.reset(seed=seed)[0], False
            while not has_ended:
                observation, reward, terminated, truncated, _ = env.step(self.act(observation))
                total, has_ended = total + float(reward), terminated or truncated
        return total / len(seeds)

    def report(self) -> None:
        """Prints the return on episodes that training never saw, and a hash of the weights."""
        weights = nn.utils.parameters_to_vector(self.network.parameters()).detach().numpy()
        print(f"mean return {self.mean_return(range(10**9, 10**9 + 20)):.1f}")
        print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")

    def is_trained(self, step: int, target: float) -> bool:
        mean = self.mean_return(range(2 * 10**9, 2 * 10**9 + 10))
        print(f"step {step}: {mean:.1f}", flush=True)
        return mean >= target

    def save(self, progress: str) -> bytes:
        """The networks, the optimizer and `progress`, as an NPZ file."""
        arrays: dict[str, Any] = {"progress": progress}
        for name, tensor in self._networks().state_dict().items():
            arrays[name] = tensor.numpy()
        for number, moments in self.optimizer.state_dict()["state"].items():
            arrays |= {f"adam.{number}.{name}": tensor.numpy() for name, tensor in moments.items()}
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    def load(self, saved: bytes) -> str:
        """Returns the `progress` that was saved."""
        arrays, networks = np.load(io.BytesIO(saved)), self._networks()
        networks.load_state_dict(
            {name: torch.tensor(arrays[name]) for name in networks.state_dict()}
        )
        optimizer = self.optimizer.state_dict()
        for _, number, name in (key.split(".") for key in arrays if key.startswith("adam.")):
            moment = torch.tensor(arrays[f"adam.{number}.{name}"])
            optimizer["state"].setdefault(int(number), {})[name] = moment
        self.optimizer.load_state_dict(optimizer)
        return str(arrays["progress"])

    def _networks(self) -> nn.Module:
        return nn.ModuleDict({"network": self.network, "target": self.target})
