"""Makes one batch of the shards' parts, and several of one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._batch import FOR_THE_LOSS, FOR_THE_TABLE, Batch
from .._errors import InvalidInputError
from .._ragged import Ragged, entries_of
from ._ids import with_shard

Arrays = Batch[NDArray[Any]]


def merge(parts: Mapping[int, Arrays], positions: NDArray[np.intp]) -> Arrays:
    """`positions` says where each row goes, for the parts' rows one after another."""
    _check_alike(parts)

    def join(arrays: list[Any]) -> Any:
        return _joined(arrays, positions)

    batches = list(parts.values())
    first = batches[0]
    merged: Arrays = Batch({name: join([batch[name] for batch in batches]) for name in first})
    for name in ("ids", "step_ids"):
        if getattr(first, name) is not None:
            ids = [with_shard(getattr(batch, name), shard) for shard, batch in parts.items()]
            setattr(merged, name, join(ids))
    for name in ("weights", "probabilities", "mask", "relabelled"):
        if getattr(first, name) is not None:
            setattr(merged, name, join([getattr(batch, name) for batch in batches]))
    if first.masks:
        merged.masks = {name: join([one.masks[name] for one in batches]) for name in first.masks}
    merged._bfloat16 = first._bfloat16
    return merged


def rows_of(batch: Arrays, rows: slice) -> Arrays:
    part: Arrays = Batch({name: array[rows] for name, array in batch.items()})
    for name in (*FOR_THE_TABLE, *FOR_THE_LOSS):
        if (array := getattr(batch, name)) is not None:
            setattr(part, name, array[rows])
    if batch.masks:
        part.masks = {name: mask[rows] for name, mask in batch.masks.items()}
    part._bfloat16 = batch._bfloat16
    return part


def _joined(arrays: list[Any], positions: NDArray[np.intp]) -> Any:
    if isinstance(arrays[0], Ragged):
        lengths = _joined([array.lengths for array in arrays], positions)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        places = entries_of(offsets, positions)
        return Ragged(_joined([array.values for array in arrays], places), offsets)
    joined = np.empty((len(positions), *arrays[0].shape[1:]), arrays[0].dtype)
    start = 0
    for array in arrays:
        joined[positions[start : start + len(array)]] = array
        start += len(array)
    return joined


def _row_shape(array: Any) -> tuple[int | None, ...]:
    return (None, *_row_shape(array.values)) if isinstance(array, Ragged) else array.shape[1:]


def _check_alike(parts: Mapping[int, Arrays]) -> None:
    layouts = {
        shard: {name: (array.dtype, _row_shape(array)) for name, array in batch.items()}
        for shard, batch in parts.items()
    }
    first, expected = next(iter(layouts.items()))
    for shard, layout in layouts.items():
        if layout != expected:
            name = min(name for name, _ in layout.items() ^ expected.items())
            raise InvalidInputError(
                f"field {name!r} is {expected.get(name, 'absent')} on shard {first} and "
                f"{layout.get(name, 'absent')} on shard {shard}; create the table with a schema"
            )
