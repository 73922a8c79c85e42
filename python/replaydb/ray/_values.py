"""Arguments that must be taken apart before a shard sees them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidInputError
from .._ragged import Ragged


def whole(name: str, value: Any, least: int = 0) -> int:
    """A count. `1e6` is accepted, as it is by an embedded database."""
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise InvalidInputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return number


def portable(value: Any) -> Any:
    """Tensors become arrays, so that a shard needs no GPU, and PyTorch only for bfloat16."""
    if isinstance(value, Ragged):
        return value._map(portable, portable)
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.clone() if str(tensor.dtype) == "torch.bfloat16" else tensor.numpy()


def to_array(name: str, value: Any) -> NDArray[Any]:
    value = portable(value)
    try:
        return np.asarray(value.float() if hasattr(value, "detach") else value)
    except ValueError as cause:
        raise InvalidInputError(f"{name}: {cause}") from None


def to_priorities(given: Any, count: int) -> NDArray[np.float32]:
    """Checked here, so that one bad value refuses the call on every shard."""
    values = to_array("priorities", given)
    if values.dtype.kind not in "fuib":
        raise InvalidInputError(f"priorities cannot be {values.dtype}")
    if values.ndim and values.size != count:
        raise InvalidInputError(f"there are {values.size} priorities for {count} steps")
    with np.errstate(over="ignore"):
        priorities = np.broadcast_to(values.ravel(), count).astype(np.float32)
    if (bad := np.flatnonzero(~np.isfinite(priorities) | (priorities < 0))).size:
        raise InvalidInputError(
            f"the priority at position {bad[0]} is {priorities[bad[0]]}; "
            "it must be finite and not negative"
        )
    return priorities


def map_fields(fields: Any, change: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
    """Portable values, each passed through `change`, in mappings nested as the given ones."""
    if not isinstance(fields, Mapping):
        raise InvalidInputError(f"steps must be a mapping of fields, not {type(fields).__name__}")
    return {
        name: map_fields(value, change) if isinstance(value, Mapping) else change(portable(value))
        for name, value in fields.items()
    }


def count_rows(fields: Mapping[str, Any]) -> int:
    lengths = set()

    def note(value: Any) -> None:
        has_rows = isinstance(value, list | tuple | Ragged) or getattr(value, "ndim", 0) > 0
        lengths.add(len(value) if has_rows else -1)

    map_fields(fields, note)
    if len(lengths) != 1 or -1 in lengths:
        raise InvalidInputError("there must be fields, each with a leading axis of the same length")
    return lengths.pop()


def take_rows(fields: Mapping[str, Any], rows: slice) -> dict[str, Any]:
    return map_fields(fields, lambda value: value[rows])


def take_positions(
    fields: Mapping[str, Any], shape: tuple[int, ...], positions: NDArray[np.intp]
) -> dict[str, Any]:
    """The values at flat `positions`, of fields whose leading axes are `shape`."""

    def take(value: Any) -> Any:
        array = value if hasattr(value, "shape") else to_array("values", value)
        if tuple(array.shape[: len(shape)]) != shape:
            raise InvalidInputError(f"values of shape {array.shape} do not fit ids of {shape}")
        return array.reshape(-1, *array.shape[len(shape) :])[positions]

    return map_fields(fields, take)
