"""The table that a `meta` folder describes, as each process opens it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import get_worker_info

from .. import InvalidInputError, MissingFileError, NotFoundError, Table
from .._native import default_cache_bytes
from .._paths import Place

OWN_FILE = "meta/replaydb.json"
_IDS_FILE = "meta/replaydb.ids"
_STEPS_IN_FINGERPRINT = 256


class StepIds:
    """The step id of each frame, from runs of consecutive ids."""

    def __init__(self, folder: Path) -> None:
        firsts, lengths = np.fromfile(folder / _IDS_FILE, np.int64).reshape(-1, 2).T
        self._ends = lengths.cumsum()
        self._shifts = firsts - (self._ends - lengths)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def of(self, frames: ArrayLike) -> NDArray[np.uint64]:
        wanted = np.asarray(frames, np.int64)
        runs = 0 if len(self._ends) == 1 else self._ends.searchsorted(wanted, "right")
        ids: NDArray[np.int64] = wanted + self._shifts[runs]
        return ids.view(np.uint64)


def fingerprint(table: Table, ids: StepIds, fields: Sequence[str], cameras: Sequence[str]) -> str:
    """Of steps from all over the table. Ids do not suffice, since a restore or a new file reuses
    them."""
    digest = hashlib.sha256()
    for name in sorted(fields):
        count = 2 if name in cameras else _STEPS_IN_FINGERPRINT
        frames = np.unique(np.linspace(0, len(ids) - 1, count).round())
        values = table.get(ids.of(frames), fields=[name])[name]
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(json.dumps(values.tolist()).encode() if values.dtype == object else values)
    return digest.hexdigest()


class _Opened(NamedTuple):
    process: int
    table: Table
    checked_epoch: int | None


class Source:
    """Reads fields by frame number."""

    def __init__(
        self, folder: Path, cache_bytes: int | None, connection: Mapping[str, Any]
    ) -> None:
        own = json.loads((folder / OWN_FILE).read_bytes())
        self.fields: dict[str, str] = own["fields"]
        self._place, self._cameras = Place(own["path"], own["table"], connection), own["cameras"]
        self._place.check_cache(cache_bytes)
        self._resize, self._fingerprint = own["resize"], own["fingerprint"]
        self._folder, self._ids, self._cache_bytes = folder, StepIds(folder), cache_bytes
        self._opened: _Opened | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def check(self) -> bool:
        """Fails if the folder is out of date. Returns whether steps have their task as text."""
        table = self._table()
        try:
            if not np.isin(self._ids.of(np.arange(len(self._ids))), table.ids()).all():
                raise self._changed("steps have been removed")
            return (table.schema or {}).get("task") == ("text", ())
        finally:
            # A trainer's own process may never read a step.
            self._opened = None
            table.database.close()

    def read(self, frames: NDArray[np.int64], fields: Sequence[str]) -> dict[str, NDArray[Any]]:
        """With a row for each of `frames`, and the channels of cameras first."""
        table, ids = self._table(), self._ids.of(frames)
        cameras = [name for name in fields if name in self._cameras]
        others = [name for name in fields if name not in self._cameras]
        sizes = {name: self._resize[name] for name in cameras if name in self._resize}
        try:
            values = dict(table.get(ids, fields=others)) if others else {}
            if cameras:
                values |= table.get(ids, fields=cameras, resize=sizes or None, channels_first=True)
        except NotFoundError as cause:
            raise self._changed("steps have been removed") from cause
        # A restore may have come during the read.
        self._table()
        return values

    def _table(self) -> Table:
        if self._opened is None or self._opened.process != os.getpid():
            self._opened = _Opened(os.getpid(), self._open(), None)
        table = self._opened.table
        if (epoch := table.database.epoch) != self._opened.checked_epoch:
            self._compare(table)
            self._opened = self._opened._replace(checked_epoch=epoch)
        return table

    def _open(self) -> Table:
        budget = self._cache_bytes
        if (worker := get_worker_info()) is not None:
            budget = (default_cache_bytes() if budget is None else budget) // worker.num_workers
        try:
            return self._place.open(budget)
        except MissingFileError as cause:
            raise MissingFileError(
                f"{self._place.location}, which {self._folder} describes, does not exist; name the "
                "file where it is now, as with --dataset.root"
            ) from cause
        except NotFoundError as cause:
            raise self._changed("it no longer exists") from cause

    def _compare(self, table: Table) -> None:
        fields = list(self.fields.values())
        if not set(fields) <= set(table.schema or {}):
            raise self._changed("it has other fields")
        try:
            found = fingerprint(table, self._ids, fields, self._cameras)
        except NotFoundError as cause:
            raise self._changed("steps have been removed") from cause
        if found != self._fingerprint:
            raise self._changed("its steps have other values")

    def _changed(self, how: str) -> InvalidInputError:
        return InvalidInputError(
            f"{self._place.location}: table {self._place.table!r} has changed since {self._folder} "
            f"described it: {how}. To read it as it is now, make a new Dataset or give the file as "
            "--dataset.root"
        )
