"""Makes one batch of the shards' parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._batch import Batch
from .._errors import InvalidInputError
from ._ids import with_shard

Arrays = Batch[NDArray[Any]]


def merge(parts: Mapping[int, Arrays], positions: NDArray[np.intp]) -> Arrays:
    """`positions` says where each row goes, for the parts' rows one after another."""
    _check_alike(parts)

    def join(arrays: list[Any]) -> NDArray[Any]:
        rows = sum(map(len, arrays))
        joined = np.empty((rows, *arrays[0].shape[1:]), arrays[0].dtype)
        start = 0
        for array in arrays:
            joined[positions[start : start + len(array)]] = array
            start += len(array)
        return joined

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


def _check_alike(parts: Mapping[int, Arrays]) -> None:
    layouts = {
        shard: {name: (array.dtype, array.shape[1:]) for name, array in batch.items()}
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
