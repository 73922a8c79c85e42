"""Takes stacked observations apart, so that each frame is stored once, and joins them again."""

from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from .. import InvalidInputError

ChannelsOrder = Literal["first", "last"]
FramePad = Literal["zero", "repeat"]


class Stack:
    """How the frames of one observation lie along its first or last axis."""

    def __init__(
        self, name: str, space: spaces.Space[Any], depth: int, order: ChannelsOrder | None
    ) -> None:
        if order not in ("first", "last", None):
            raise InvalidInputError(f"channels_order must be 'first' or 'last', not {order!r}")
        if not isinstance(space, spaces.Box) or not space.shape:
            raise InvalidInputError(f"{name!r} is {space}, which cannot be a stack of frames")
        is_first = order == "first" or (
            order is None and is_image_space(space) and is_image_space_channels_first(space)
        )
        self._name, self._shape, self._depth = name, space.shape, depth
        self._axis = 1 if is_first else len(space.shape)
        side = space.shape[self._axis - 1]
        if depth < 1 or side % depth:
            raise InvalidInputError(
                f"{name!r} has shape {space.shape}, whose {'first' if is_first else 'last'} axis "
                f"does not hold {depth} frames; check frame_stack and channels_order"
            )
        self._split = (
            *space.shape[: self._axis - 1],
            depth,
            side // depth,
            *space.shape[self._axis :],
        )

    def frames(self, stacks: NDArray[Any]) -> NDArray[Any]:
        """A view of shape `(n, depth, ...)`, oldest first."""
        split = stacks.reshape(-1, *self._split)
        return split if self._axis == 1 else np.moveaxis(split, self._axis, 1)

    def join(self, frames: NDArray[Any]) -> NDArray[Any]:
        split = frames if self._axis == 1 else np.moveaxis(frames, 1, self._axis)
        return split.reshape(-1, *self._shape)

    def check_shifts(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        # With the frames along the last axis, NumPy takes five times as long to compare them.
        if before[1:].tobytes() != after[:-1].tobytes():
            raise InvalidInputError(
                f"{self._name!r} is not a stack of {self._depth} frames that moves on by one each "
                "step; check frame_stack and channels_order"
            )

    def is_padded(self, frames: NDArray[Any], pad: FramePad) -> bool:
        """Whether they can be the first stack of an episode."""
        padding = frames[-1] if pad == "repeat" else np.zeros_like(frames[-1])
        return all(equal(frame, padding) for frame in frames[:-1])

    def check_start(self, frames: NDArray[Any], pad: FramePad) -> None:
        if not self.is_padded(frames, pad):
            raise InvalidInputError(
                f"the first {self._name!r} of an episode is not padded as frame_pad={pad!r} says; "
                "VecFrameStack needs 'zero', and Gymnasium's FrameStackObservation 'repeat'"
            )


def equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
