"""From the values of Gymnasium's spaces to the fields of a step."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from . import InvalidInputError

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
Fields = dict[str, Any]


class Flattener:
    """Copies a value of a space, or a batch of them, into an array for each field."""

    def __init__(self, name: str, space: spaces.Space[Any]) -> None:
        leaves = list(_leaves(name, space, ()))
        self._leaves = [(name, keys, _dtype(leaf)) for name, keys, leaf in leaves]
        self.outline = {name: (_dtype(leaf), leaf.shape) for name, _, leaf in leaves}

    def __call__(self, value: Any) -> Fields:
        fields = {}
        for name, keys, dtype in self._leaves:
            leaf = value
            for key in keys:
                leaf = leaf[key]
            given = np.asarray(leaf, dtype=object if dtype.hasobject else None)
            # A copy, because environments reuse their arrays.
            fields[name] = given.astype(dtype)
            if given.dtype != dtype and dtype.kind != "f" and (fields[name] != given).any():
                raise InvalidInputError(f"field {name!r}: {given} does not fit its space's {dtype}")
        return fields


def _leaves(
    name: str, space: spaces.Space[Any], keys: tuple[Any, ...]
) -> Iterator[tuple[str, tuple[Any, ...], spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(f"{name}/{key}", inner, (*keys, key))
    elif isinstance(space, _LEAVES):
        yield name, keys, space
    else:
        raise InvalidInputError(f"{name!r} is a {type(space).__name__} space, with no fixed shape")


def _dtype(space: spaces.Space[Any]) -> np.dtype[Any]:
    return np.dtype(object if isinstance(space, spaces.Text) else space.dtype)


def step_of(
    before: Fields, action: Fields, after: Fields, reward: Any, terminated: Any, truncated: Any
) -> Fields:
    return {
        **before,
        **action,
        "reward": np.asarray(reward, np.float32),
        **{f"next_{name}": value for name, value in after.items()},
        "terminated": terminated,
        "truncated": truncated,
    }


def check_was_reset(was_reset: bool) -> None:
    if not was_reset:
        raise gymnasium.error.ResetNeeded("call reset on the recorder before step")
