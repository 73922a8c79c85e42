"""What Stable-Baselines3 does not tell a buffer, and only the calls that lead to it can show."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl


def model_being_set_up() -> OffPolicyAlgorithm | None:
    return _variable(OffPolicyAlgorithm._setup_model, "self")  # type: ignore[no-any-return]


def are_settings_from_a_saved_model() -> bool:
    """Whether a model is being loaded, with the `replay_buffer_kwargs` that it was saved with."""
    keywords = _variable(BaseAlgorithm.load, "kwargs")
    replaced = _variable(BaseAlgorithm.load, "custom_objects") or {}
    return keywords is not None and "replay_buffer_kwargs" not in {*keywords, *replaced}


def model_loading_a_buffer() -> OffPolicyAlgorithm | None:
    return _variable(OffPolicyAlgorithm.load_replay_buffer, "self")  # type: ignore[no-any-return]


def file_being_saved() -> Any:
    return _variable(save_to_pkl, "file")


def path_being_loaded() -> Path | None:
    return path_of(_variable(load_from_pkl, "file"))


def path_of(file: Any) -> Path | None:
    name = getattr(file, "name", None)
    return Path(name).absolute() if isinstance(name, str) and Path(name).is_file() else None


def _variable(function: Callable[..., Any], name: str) -> Any:
    """In the innermost call of `function` that is under way."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame and frame.f_locals.get(name)
