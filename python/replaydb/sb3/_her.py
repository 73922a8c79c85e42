import weakref
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import her_replay_buffer as original
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from .. import InvalidInputError
from ._buffer import ReplayBuffer


class HerReplayBuffer(ReplayBuffer, original.HerReplayBuffer):
    """SB3's `HerReplayBuffer`, with the keywords of `replaydb.sb3.ReplayBuffer` too.

    Each sample is relabelled with a chance of `n_sampled_goal / (n_sampled_goal + 1)`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        env: VecEnv,
        *,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        keys = observation_space.keys() if isinstance(observation_space, spaces.Dict) else ()
        if not {"achieved_goal", "desired_goal"} <= set(keys):
            raise InvalidInputError(
                "hindsight needs a Dict observation with 'achieved_goal' and 'desired_goal'"
            )
        if copy_info_dict:
            raise InvalidInputError(
                "copy_info_dict is not offered, since infos are not stored; put what "
                "compute_reward needs into the achieved goal"
            )
        if options.get("frame_stack") is not None:
            raise InvalidInputError("leave frame_stack out: compute_reward takes goals whole")
        name = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).upper()
        if name not in GoalSelectionStrategy.__members__:
            raise InvalidInputError(
                "goal_selection_strategy must be 'future', 'final' or 'episode', not "
                f"{goal_selection_strategy!r}"
            )
        if n_sampled_goal < 0:
            raise InvalidInputError(f"n_sampled_goal must be 0 or more, not {n_sampled_goal}")
        super().__init__(buffer_size, observation_space, action_space, **options)
        self.env, self.goal_selection_strategy = env, GoalSelectionStrategy[name]
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)

    def _choice_of_steps(self) -> dict[str, Any]:
        # The collector cannot see through a sampler, and would never free the buffer.
        buffer = weakref.proxy(self)

        def compute_reward(achieved: NDArray[Any], desired: NDArray[Any], _: Any) -> Any:
            if buffer.env is None:
                raise InvalidInputError("the buffer has no environment; call its set_env")
            infos: list[dict[str, Any]] = [{} for _ in achieved]
            rewards = buffer.env.env_method("compute_reward", achieved, desired, infos, indices=[0])
            return np.ravel(rewards[0])

        return {
            "hindsight": self.goal_selection_strategy.name.lower(),
            "hindsight_share": self.her_ratio,
            "compute_reward": compute_reward,
            "ended_only": True,
        }

    def truncate_last_trajectory(self) -> None:
        """Cuts the open episodes. A load has done so already."""
        for env in range(0 if self._file.is_readonly else self.n_envs):
            self.table.end_episode(env)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}

    def _take_settings_of(self, own: Any) -> None:
        super()._take_settings_of(own)
        for name in ("goal_selection_strategy", "n_sampled_goal", "her_ratio"):
            setattr(self, name, getattr(own, name))
