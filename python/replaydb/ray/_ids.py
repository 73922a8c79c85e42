"""Which shard an id is of, and which of that shard's epochs."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidInputError
from ._values import to_array

Ids = NDArray[np.uint64]

MAX_SHARDS = 1 << 11
_SHARD_SHIFT = np.uint64(52)
_LOCAL_BITS = np.uint64((1 << 52) - 1)
_REMEMBERED_IDS = 1 << 16


class Route(NamedTuple):
    """One shard's part of some ids."""

    positions: NDArray[np.intp]
    ids: Ids
    """As the shard knows them."""


def with_shard(ids: Ids, shard: int) -> Ids:
    return ids | (np.uint64(shard) << _SHARD_SHIFT)


def own_ids(ids: Ids, shard: int) -> Ids:
    """Those that are of a shard, as it knows them."""
    own: Ids = ids[ids >> _SHARD_SHIFT == shard] & _LOCAL_BITS
    return own


def to_ids(given: Any) -> Ids:
    ids = to_array("ids", given)
    if ids.size and (ids.dtype.kind not in "ui" or ids.min() < 0):
        raise InvalidInputError("ids must be whole numbers that are not negative")
    return ids.astype(np.uint64)


def route(ids: Ids, shards: int) -> dict[int, Route]:
    ids = ids.ravel()
    owners = ids >> _SHARD_SHIFT
    if (strays := np.flatnonzero(owners >= shards)).size:
        raise InvalidInputError(f"id {ids[strays[0]]} at position {strays[0]} is not of this table")
    parts = {int(shard): np.flatnonzero(owners == shard) for shard in np.unique(owners)}
    return {shard: Route(part, ids[part] & _LOCAL_BITS) for shard, part in parts.items()}


class Ledger:
    """The ids that a shard has lately handed to a handle, since an id does not say its epoch."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self._recent: deque[Ids] = deque()
        self._recent_count = 0
        # Those of earlier epochs that have not been handed over again.
        self._stale: set[int] = set()
        self._count_in_epoch = 0

    def hand_over(self, epoch: int, ids: Ids) -> None:
        if not len(ids):
            return
        if epoch < self.epoch:
            self._stale.update(ids.tolist())
            return
        self.move_to(epoch)
        self.count(len(ids))
        if self._stale:
            self._stale.difference_update(ids.tolist())
        self._recent.append(ids[-_REMEMBERED_IDS:].copy())
        self._recent_count += len(self._recent[-1])
        while self._recent_count - len(self._recent[0]) >= _REMEMBERED_IDS:
            self._recent_count -= len(self._recent.popleft())

    def move_to(self, epoch: int) -> None:
        if epoch > self.epoch:
            if len(self._stale) > _REMEMBERED_IDS:
                self._stale.clear()
            for ids in self._recent:
                self._stale.update(ids.tolist())
            self._recent.clear()
            self.epoch, self._recent_count, self._count_in_epoch = epoch, 0, 0

    def count(self, used: int) -> None:
        """Stale ids are forgotten in the end, since another handle may pass on their new steps."""
        self._count_in_epoch += used
        if self._count_in_epoch > 4 * _REMEMBERED_IDS:
            self._stale.clear()

    def refuse(self, epoch: int, ids: Ids) -> None:
        """So that the same update is refused again, although the epoch has moved on."""
        self.move_to(epoch)
        self._stale.update(ids[:_REMEMBERED_IDS].tolist())

    def has_stale(self, ids: Ids) -> bool:
        return bool(self._stale) and not self._stale.isdisjoint(ids.tolist())
