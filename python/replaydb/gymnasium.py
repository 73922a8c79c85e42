"""Wrappers that write every step of a Gymnasium environment to a table.

Values are stored in their spaces' dtypes, and rewards as float32. A Dict space gives fields such
as `observation/position`, and a Tuple space `observation/0`.
"""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset

from . import InvalidInputError, Table
from ._spaces import Fields, Flattener, check_was_reset, step_of

__all__ = ["Recorder", "VectorRecorder"]

_FINAL_KEYS = ("final_obs", "final_observation")


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the step after an end only resets."""
    return isinstance(env, Autoreset) or (
        isinstance(env, gymnasium.Wrapper) and _has_autoreset(env.env)
    )


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records one environment on `stream`. A reset in the middle of an episode cuts it."""

    def __init__(self, env: gymnasium.Env[Any, Any], table: Table, *, stream: int = 0) -> None:
        super().__init__(env)
        self._table, self._stream = table, stream
        self._flatten_observation = Flattener("observation", env.observation_space)
        self._flatten_action = Flattener("action", env.action_space)
        self._observation: Fields = {}
        self._autoresets, self._is_filler_due = _has_autoreset(env), False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._table.end_episode(self._stream)
        self._observation, self._is_filler_due = self._flatten_observation(observation), False
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        check_was_reset(bool(self._observation))
        taken = self._flatten_action(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self._observation = self._observation, self._flatten_observation(observation)
        is_real = not self._is_filler_due
        self._is_filler_due = self._autoresets and (terminated or truncated)
        if is_real:
            step = step_of(before, taken, self._observation, reward, terminated, truncated)
            self._table.add(step, stream=self._stream)
        return observation, reward, terminated, truncated, info


class VectorRecorder(VectorWrapper):
    """Records a vector environment under any autoreset mode, on the streams from `first_stream`."""

    def __init__(
        self, env: VectorEnv[Any, Any, Any], table: Table, *, first_stream: int = 0
    ) -> None:
        super().__init__(env)
        self._table, self._first_stream = table, first_stream
        self._flatten_observation = Flattener("observation", env.single_observation_space)
        self._flatten_action = Flattener("action", env.single_action_space)
        # The attribute comes first, since environments of one class can share their metadata.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._observation: Fields = {}
        self._has_ended = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first, because the environment takes it out of the options.
        is_reset = np.array((options or {}).get("reset_mask", [True] * self.num_envs))
        observation, info = self.env.reset(seed=seed, options=options)
        for index in np.flatnonzero(is_reset):
            self._table.end_episode(self._first_stream + index)
        self._has_ended[is_reset] = False
        self._observation = self._flatten_observation(observation)
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        check_was_reset(bool(self._observation))
        taken = self._flatten_action(actions)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        before, self._observation = self._observation, self._flatten_observation(observation)
        is_real, self._has_ended = ~self._has_ended, np.logical_or(terminated, truncated)
        after = self._observation
        if self._mode == AutoresetMode.SAME_STEP and self._has_ended.any():
            after = self._with_final_observations(info)
        elif self._mode == AutoresetMode.NEXT_STEP and any(key in info for key in _FINAL_KEYS):
            raise InvalidInputError(
                "the info has a final observation, so the environment resets in the same step, but "
                "it does not say so; set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
            )
        # Fillers are tracked here and not by the table, which a restore can rewind.
        self._table.add_vector(
            step_of(before, taken, after, reward, terminated, truncated),
            autoreset="disabled",
            where=None if self._mode == AutoresetMode.SAME_STEP else is_real,
            first_stream=self._first_stream,
        )
        return observation, reward, terminated, truncated, info

    def _with_final_observations(self, info: dict[str, Any]) -> Fields:
        if "final_obs" not in info:
            raise InvalidInputError(
                "under same-step autoreset, an end needs info['final_obs']; "
                "record inside any wrapper that changes the info"
            )
        after = {name: values.copy() for name, values in self._observation.items()}
        for index in np.flatnonzero(self._has_ended):
            for name, value in self._flatten_observation(info["final_obs"][index]).items():
                after[name][index] = value[()]
        return after
