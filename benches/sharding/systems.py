"""A prioritized buffer in several Ray actors: replaydb's, and each of RLlib's two."""

from collections import deque
from itertools import cycle
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import ray
from compare.measure import ALPHA, BETA, Array, Arrays

import replaydb.ray

CAPACITY, BATCH = 200_000, 512
PREFETCH = 16


class System(Protocol):
    def write(self, steps: Arrays, stream: int) -> None:
        """One episode, which the buffer has when this returns."""

    def learn(self) -> tuple[Array, Array]:
        """Draws a batch and sends its priorities. Returns its observations and rewards."""

    def close(self) -> None: ...


def _on(shard: int) -> dict[str, Any]:
    return {"resources": {f"node-{shard}": 1}}


class Replaydb:
    """A batch is from all shards. Unless `is_exact`, they are drawn ahead, and nobody waits for
    their priorities."""

    def __init__(self, shards: int, folder: Path, is_exact: bool) -> None:
        placed = [_on(shard) for shard in range(shards)]
        self._db = replaydb.ray.open(folder, shards=shards, actor_options=placed)
        self._table = self._db.table(capacity=CAPACITY)
        sampler = self._table.sampler(strategy="prioritized", alpha=ALPHA, beta=BETA)
        self._batches = sampler.batches(BATCH, prefetch=PREFETCH, exact=is_exact)
        self._options: dict[str, Any] = {"wait": is_exact}

    def write(self, steps: Arrays, stream: int) -> None:
        self._table.extend(steps, stream=stream)

    def learn(self) -> tuple[Array, Array]:
        batch = next(self._batches)
        self._table.update_priorities(batch.ids, 0.5 + np.random.random(BATCH), **self._options)
        return batch["observation"], batch["reward"]

    def close(self) -> None:
        self._db.close()


class _Timesteps:
    """That of RLlib's older stack, and of its Ape-X."""

    def __init__(self, capacity: int) -> None:
        from ray.rllib.utils.replay_buffers import PrioritizedReplayBuffer

        self._buffer = PrioritizedReplayBuffer(capacity, alpha=ALPHA)

    def add(self, steps: Arrays) -> None:
        from ray.rllib.policy.sample_batch import SampleBatch

        names = {"observation": "obs", "next_observation": "new_obs"}
        self._buffer.add(SampleBatch({names.get(k, f"{k}s"): v.copy() for k, v in steps.items()}))

    def sample(self, count: int) -> dict[str, Any]:
        batch = self._buffer.sample(count, beta=BETA)
        self._drawn = batch["batch_indexes"]
        return dict(batch)

    def update(self, priorities: Array) -> None:
        self._buffer.update_priorities(self._drawn, priorities)


class _Episodes:
    """That of its present stack. The actor makes arrays of a batch, which are cheaper to send."""

    def __init__(self, capacity: int) -> None:
        from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

        self._buffer = PrioritizedEpisodeReplayBuffer(capacity, alpha=ALPHA)

    def add(self, steps: Arrays) -> None:
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode

        episode = SingleAgentEpisode(
            observations=[*steps["observation"].copy(), steps["next_observation"][-1].copy()],
            actions=list(steps["action"].copy()),
            rewards=list(steps["reward"]),
            truncated=True,
            len_lookback_buffer=0,
        )
        self._buffer.add(episode)

    def sample(self, count: int) -> dict[str, Any]:
        drawn = self._buffer.sample(count, n_step=1, beta=BETA, gamma=1.0)
        return {
            "obs": np.stack([one.get_observations(0) for one in drawn]),
            "new_obs": np.stack([one.get_observations(-1) for one in drawn]),
            "actions": np.stack([one.get_actions(0) for one in drawn]),
            "rewards": np.array([one.get_rewards(0) for one in drawn], np.float32),
        }

    def update(self, priorities: Array) -> None:
        self._buffer.update_priorities(priorities)


class Rllib:
    """As in Ape-X, a batch is all from one actor and is drawn ahead, and nobody waits for its
    priorities."""

    def __init__(self, shards: int, has_episodes: bool) -> None:
        kind: Any = ray.remote(_Episodes if has_episodes else _Timesteps)
        actors = (
            kind.options(num_cpus=0, enable_task_events=False, **_on(shard))
            for shard in range(shards)
        )
        self._actors = [actor.remote(CAPACITY // shards) for actor in actors]
        self._turns = cycle(self._actors)
        self._ahead: deque[tuple[Any, Any]] = deque()

    def write(self, steps: Arrays, stream: int) -> None:
        ray.get(self._actors[stream % len(self._actors)].add.remote(steps))

    def learn(self) -> tuple[Array, Array]:
        # An update is of the actor's last batch, so each can have only one under way.
        while len(self._ahead) < len(self._actors):
            actor = next(self._turns)
            self._ahead.append((actor, actor.sample.remote(BATCH)))
        actor, drawing = self._ahead.popleft()
        batch = ray.get(drawing)
        actor.update.remote(0.5 + np.random.random(BATCH))
        return batch["obs"], batch["rewards"]

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
