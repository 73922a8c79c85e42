import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from .. import Batch, InvalidInputError, Sampler, Table
from .._buffer_file import BufferFile
from ._stacks import ChannelsOrder, FramePad, Stack

_Arrays = Batch[NDArray[Any]]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3 that keeps its steps in the database at `path`.

    Steps that the table already has are kept; `reset` removes them. `save_replay_buffer` makes a
    checkpoint and writes only its name, and `load_replay_buffer` restores it. These go in
    `replay_buffer_kwargs`:

    path, table: where the steps are.
    n_steps, gamma: n-step returns. The model does not pass on its own.
    frame_stack, channels_order, frame_pad: says that observations are stacks of that many frames,
        which are then stored once. The defaults suit `VecFrameStack`.
    keep_last: each save deletes all but that many of the table's newest saves.
    seed: for the draws; by default it comes from NumPy's generator, which the model seeds.
    open_options: keywords for `replaydb.open`, such as `cache_bytes`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str],
        table: str = "default",
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | None = None,
        channels_order: ChannelsOrder | None = None,
        frame_pad: FramePad = "zero",
        keep_last: int | None = None,
        seed: int | None = None,
        open_options: Mapping[str, Any] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidInputError(
                "leave optimize_memory_usage off: next observations are always stored once"
            )
        if n_steps != 1 and gamma is None:
            raise InvalidInputError("n_steps needs the model's gamma in replay_buffer_kwargs too")
        # The direct parent would allocate its arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self._file = BufferFile(path, table, self.buffer_size * n_envs, keep_last, open_options)
        self._seed = int(np.random.randint(2**31)) if seed is None else seed
        self._frame_stack, self._frame_pad = frame_stack, frame_pad
        # Each field's key in a Dict observation, and its space.
        self._parts: dict[str, tuple[str | None, spaces.Space[Any]]] = (
            {f"observation/{key}": (key, space) for key, space in observation_space.items()}
            if isinstance(observation_space, spaces.Dict)
            else {"observation": (None, observation_space)}
        )
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._stacks = {
            name: Stack(name, space, frame_stack, channels_order)
            for name, (_, space) in self._parts.items()
            if frame_stack is not None
        }
        self._was_done, self._is_fresh = np.zeros(n_envs, bool), True

    @property
    def table(self) -> Table:
        """The table with the steps, to import into or to read."""
        return self._file.table

    @cached_property
    def _sampler(self) -> Sampler:
        options: dict[str, Any] = {"frame_stack": self._frame_stack, "frame_pad": self._frame_pad}
        fields = ["observation", "next_observation", "action", "reward", "terminated"]
        if self.n_steps != 1:
            # VecNormalize clips each reward, so they can be summed only afterwards.
            options.update(n_step=self.n_steps, sum_rewards=False)
            fields.append("reward_mask")
        return self._file.sampler(self._seed, {"fields": fields, **options})

    def size(self) -> int:
        """The steps held for each environment."""
        return len(self.table) // self.n_envs

    def reset(self) -> None:
        """Removes every step. Checkpoints keep what they hold."""
        super().reset()
        self.table.clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        if self._is_fresh and (held := len(self.table)):
            warnings.warn(
                f"{self._file.path}: training also on the {held} steps that were already in table "
                f"{self._file.name!r}; replay_buffer.reset() removes them",
                stacklevel=1,
            )
        self._is_fresh = False
        done = np.asarray(done, bool).reshape(self.n_envs)
        truncated = np.zeros_like(done)
        if self.handle_timeout_termination:
            truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        steps = {}
        for name, (key, space) in self._parts.items():
            before, after = (
                self._rows(o if key is None else o[key], space) for o in (obs, next_obs)
            )
            if name in self._stacks:
                before, after = self._newest_frames(self._stacks[name], before, after, done)
            steps[name], steps[f"next_{name}"] = before, after
        steps["action"] = self._rows(action, self.action_space).astype(self._action_dtype)
        steps["reward"] = np.asarray(reward, np.float32).reshape(self.n_envs)
        steps["terminated"], steps["truncated"] = done & ~truncated, truncated
        self.table.add_vector(steps, autoreset="same_step")
        self._was_done = done.copy()
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _rows(self, values: Any, space: spaces.Space[Any]) -> NDArray[Any]:
        return np.asarray(values, space.dtype).reshape(self.n_envs, *space.shape or ())

    def _newest_frames(
        self, stack: Stack, before: NDArray[Any], after: NDArray[Any], done: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Checks first that the frames that are dropped can be put back."""
        before, after = stack.frames(before), stack.frames(after)
        for env in range(self.n_envs):
            if self._was_done[env]:
                stack.check_start(before[env], self._frame_pad)
            # Under VecNormalize a final observation is only close to what was seen.
            if not done[env]:
                stack.check_shifts(before[env], after[env])
        return before[:, -1], after[:, -1]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """`ReplayBufferSamples`, or `DictReplayBufferSamples` for Dict observations."""
        batch = self._sampler.sample(batch_size)
        rewards = batch["reward"].astype(np.float32, copy=False).reshape(batch_size, self.n_steps)
        rewards, discounts = self._normalize_reward(rewards, env), None
        if self.n_steps != 1 and self.gamma is not None:
            mask = batch["reward_mask"]
            factors = self.gamma ** np.arange(self.n_steps, dtype=np.float32)
            rewards = (rewards * factors * mask).sum(axis=1, keepdims=True)
            lengths = mask.sum(axis=1, keepdims=True).astype(np.float32)
            discounts = self._tensor((self.gamma**lengths).astype(np.float32))
        # An imported dataset may have other dtypes than the spaces.
        actions = batch["action"].astype(self._action_dtype, copy=False)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._observations(batch, "", env),
            actions=self._tensor(actions.reshape(batch_size, self.action_dim)),
            next_observations=self._observations(batch, "next_", env),
            dones=self._tensor(batch["terminated"].astype(np.float32)[:, None]),
            rewards=self._tensor(rewards.astype(np.float32, copy=False)),
            discounts=discounts,
        )

    def _observations(self, batch: _Arrays, prefix: str, env: VecNormalize | None) -> Any:
        parts: dict[Any, NDArray[Any]] = {}
        for name, (key, space) in self._parts.items():
            values = batch[prefix + name].astype(space.dtype, copy=False)
            values = self._stacks[name].join(values) if name in self._stacks else values
            parts[key] = values[:, None] if isinstance(space, spaces.Discrete) else values
        normalized = self._normalize_obs(parts.get(None, parts), env)
        if isinstance(normalized, dict):
            return {key: self._tensor(values) for key, values in normalized.items()}
        return self._tensor(normalized)

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        raise InvalidInputError("steps have ids and not positions; use sample, or table.get")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in self.__dict__.items() if name != "_sampler"}
        return {**state, "_checkpoint": self._file.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoint = state.pop("_checkpoint")
        self.__dict__.update(state)
        self._was_done, self._is_fresh = np.zeros(self.n_envs, bool), False
        self._file.relocate(checkpoint)
        # A loaded model resets its environments, perhaps to the very observations that they had.
        self._file.load(checkpoint, keep_open=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayBuffer":
        raise InvalidInputError("a copy would share the buffer's table; copy its file instead")
