"""What the frameworks' buffers share: one table, whose saves are checkpoints."""

import os
import time
import uuid
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from . import InvalidInputError, MissingFileError, Sampler, Table, open


class BufferFile:
    """A table that is opened on first use, so that loading a model only to run it takes no lock."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str,
        capacity: int | None,
        keep_last: int | None,
        open_options: Mapping[str, Any] | None,
    ) -> None:
        if keep_last is not None and keep_last < 1:
            raise InvalidInputError(f"keep_last must be at least 1, not {keep_last}")
        self._given_path, self.path = os.fspath(path), Path(path).absolute()
        self.name, self.capacity, self._keep_last = name, capacity, keep_last
        self._open_options = dict(open_options or {})

    @property
    def _is_readonly(self) -> bool:
        return bool(self._open_options.get("readonly"))

    @cached_property
    def table(self) -> Table:
        if not self._is_readonly:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        database = open(self.path, **self._open_options)
        exists = any(table.name == self.name for table in database.tables())
        table = database.table(self.name, capacity=None if exists else self.capacity)
        if self.capacity not in (None, table.capacity):
            warnings.warn(
                f"{self.path}: table {self.name!r} keeps its capacity of {table.capacity}; for one "
                f"of {self.capacity}, choose another path or table",
                stacklevel=1,
            )
        # Frameworks reset their environments without telling the buffer.
        return table._splitting()

    def sampler(self, seed: int, options: Mapping[str, Any]) -> Sampler:
        """The seed is in the name, so that a run with another can use the same file."""
        name = None if self._is_readonly else f"buffer-{seed}"
        return self.table.sampler(name, seed=seed, **options)

    def save(self, state: bytes = b"") -> str:
        """Makes a checkpoint, and returns its name, which no other file has."""
        database, prefix = self.table.database, f"{self.name}@buffer"
        name = f"{prefix}:{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        database.checkpoint(name, state)
        if self._keep_last is not None:
            ours = [c.name for c in database.checkpoints() if c.name.rpartition(":")[0] == prefix]
            for old in ours[: -self._keep_last]:
                database.delete_checkpoint(old)
        return name

    def load(self, checkpoint: str, keep_open: bool) -> bytes:
        return self.table.database.restore(checkpoint, tables=[self.name], keep_open=keep_open)

    def relocate(self, checkpoint: str) -> None:
        """Prefers the path as it was given, so that a run's folder can be moved or copied."""
        here = Path(self._given_path).absolute()
        if here != self.path and here.exists():
            with open(here, readonly=True) as database:
                if any(saved.name == checkpoint for saved in database.checkpoints()):
                    self.path = here
        if not self.path.exists():
            raise MissingFileError(f"{self.path}: the saved buffer's database is missing")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "table"}
