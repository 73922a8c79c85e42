"""Moving the steps of Stable-Baselines3's own buffers into a database."""

import functools
from typing import Any

from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from .. import InvalidInputError
from .._paths import Source
from ._buffer import ReplayBuffer
from ._her import HerReplayBuffer

_HINDSIGHT = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


def adopt(model: OffPolicyAlgorithm, path: Source, **options: Any) -> ReplayBuffer:
    """Moves the steps of the model's buffer to `path`, and has the model go on there.

    `options` are more of `ReplayBuffer`'s keywords. If it fails, the model keeps its buffer.
    """
    source = model.replay_buffer
    if not isinstance(source, buffers.ReplayBuffer) or isinstance(source, ReplayBuffer):
        raise InvalidInputError(f"adopt needs a model with one of SB3's own buffers, not {source}")
    settings = {"handle_timeout_termination": source.handle_timeout_termination}
    kind: type[ReplayBuffer] = ReplayBuffer
    passing: dict[str, Any] = {"gamma": model.gamma, "n_steps": getattr(source, "n_steps", None)}
    if isinstance(source, her.HerReplayBuffer):
        kind, passing["env"] = HerReplayBuffer, model.env
        settings |= {name: getattr(source, name) for name in _HINDSIGHT}
    options = {**settings, "path": path, **options}
    if passing["n_steps"] not in (None, model.n_steps):
        options.setdefault("n_steps", passing["n_steps"])
    size = max(model.buffer_size, source.buffer_size * source.n_envs)
    spaces = model.observation_space, model.action_space
    buffer = kind(size, *spaces, device=model.device, n_envs=model.n_envs, **passing | options)
    buffer._fill_from(source)
    model.replay_buffer, model.replay_buffer_class = buffer, kind
    model.replay_buffer_kwargs = options | buffer._file.without_token().keywords()
    model.buffer_size = size
    model.optimize_memory_usage = False
    return buffer


def keep_loaded_buffers_on_disk() -> None:
    """SB3 replaces a model's buffer by whatever it unpickles, and gives the old one no say."""
    load = OffPolicyAlgorithm.load_replay_buffer

    @functools.wraps(load)
    def load_replay_buffer(self: OffPolicyAlgorithm, *arguments: Any, **keywords: Any) -> None:
        own = self.replay_buffer
        load(self, *arguments, **keywords)
        loaded = self.replay_buffer
        if isinstance(own, ReplayBuffer) and loaded and not isinstance(loaded, ReplayBuffer):
            self.replay_buffer = own
            own._fill_from(loaded)

    OffPolicyAlgorithm.load_replay_buffer = load_replay_buffer  # type: ignore[method-assign]
