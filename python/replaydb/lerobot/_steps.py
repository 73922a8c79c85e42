"""How LeRobot's transitions are stored as steps, under the names that an import gives."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import Field, InvalidInputError

State = Mapping[str, torch.Tensor]
INFO = "complementary_info."
CAMERA = "observation.image"
_STATE, _VERBATIM = "observation/", "observation/@"


class Transition(NamedTuple):
    state: State
    action: torch.Tensor
    reward: float
    next_state: State | None
    done: bool
    truncated: bool
    complementary_info: Mapping[str, torch.Tensor | float] | None


def field_of(key: str) -> str:
    name = key.replace(".", "/")
    return name if _key_of(name) == key and name.startswith(_STATE) else _VERBATIM + key


def _key_of(name: str) -> str:
    return name.removeprefix(_VERBATIM) if name.startswith(_VERBATIM) else name.replace("/", ".")


def states_in(schema: Mapping[str, Field]) -> dict[str, str]:
    """The field of each key."""
    return {_key_of(name): name for name in schema if name.startswith(_STATE)}


def infos_in(schema: Mapping[str, Field]) -> dict[str, str]:
    return {name.removeprefix(INFO): name for name in schema if name.startswith(INFO)}


def is_picture(key: str, field: Field) -> bool:
    """Whether it holds 8-bit pixels with their channels last, which stand for floats up to 1."""
    has_pixels = field.dtype == "uint8" and len(field.shape) == 3 and field.shape[2] in (1, 3)
    return has_pixels and key.startswith(CAMERA)


def to_step(
    given: Transition, schema: Mapping[str, Field] | None, images: Collection[str]
) -> dict[str, Any]:
    """The first step decides the keys, as in LeRobot's buffer."""
    info = given.complementary_info or {}
    states = states_in(schema) if schema else {key: field_of(key) for key in given.state}
    infos = infos_in(schema) if schema else {key: INFO + key for key in info}
    if extra := [*given.state.keys() - states.keys(), *info.keys() - infos.keys()]:
        warnings.warn(f"{sorted(extra)} are not stored: the first step lacked them", stacklevel=4)
    step: dict[str, Any] = {}
    for prefix, state in (("", given.state), ("next_", given.next_state)):
        for key, name in states.items() if state is not None else ():
            if state is None or key not in state:
                raise InvalidInputError(f"{prefix}state has no {key!r}; every step needs it")
            if key not in images and schema and is_picture(key, schema[name]):
                raise InvalidInputError(
                    f"the table keeps {key!r} as 8-bit images; to add to it, name that in images="
                )
            step[prefix + name] = (_pixels if key in images else _exact)(key, state[key])
    step |= {"action": _floats(given.action), "reward": np.float32(float(given.reward))}
    step |= {"terminated": bool(given.done), "truncated": bool(given.truncated)}
    for key, name in infos.items():
        absent = torch.zeros(1, *schema[name].shape) if schema and key not in info else None
        step[name] = _floats(info.get(key, absent))
    return step


def _floats(value: Any) -> NDArray[Any]:
    return torch.as_tensor(value, dtype=torch.float32).squeeze(0).numpy(force=True)


def _exact(key: str, value: torch.Tensor) -> NDArray[Any]:
    """LeRobot keeps everything as float32. Bytes are kept as they are, and widened in batches."""
    if value.dtype == torch.uint8:
        array = value.squeeze(0).numpy(force=True)
        if key.startswith(CAMERA) and not is_picture(key, Field("uint8", array.shape)):
            return array
    return _floats(value)


def _pixels(key: str, value: torch.Tensor) -> NDArray[np.uint8]:
    frame = _floats(value if value.ndim == 4 else value[None])
    if not (value.is_floating_point() and frame.ndim == 3 and len(frame) in (1, 3)):
        raise InvalidInputError(
            f"images= needs {key!r} as floats with 1 or 3 channels first, not "
            f"{value.dtype}{list(value.shape)}; convert it, or leave it out of images="
        )
    levels: NDArray[np.float32] = np.rint(frame.transpose(1, 2, 0) * 255)
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise InvalidInputError(
            f"images= needs {key!r} from 0 to 1, not from {frame.min()} to {frame.max()}; scale "
            "it, or leave it out of images="
        )
    return levels.astype(np.uint8, order="C")


def to_tensor(values: NDArray[Any], device: str, has_pictures: bool = False) -> torch.Tensor:
    """Bytes go to the device before they are widened."""
    tensor = torch.from_numpy(values).to(device)
    if has_pictures:
        return tensor.permute(0, 3, 1, 2).contiguous().float().div_(255)
    return tensor.float()
