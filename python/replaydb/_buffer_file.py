"""What the frameworks' buffers share: one table, whose saves are checkpoints."""

import os
import time
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from . import Table, open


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
        self.given_path, self.path = os.fspath(path), Path(path).absolute()
        self.name, self.capacity, self.keep_last = name, capacity, keep_last
        self.open_options = dict(open_options or {})

    @cached_property
    def table(self) -> Table:
        database = open(self.path, **self.open_options)
        # Frameworks reset their environments without telling the buffer.
        return database.table(self.name, capacity=self.capacity, on_discontinuity="split")

    def save(self, state: bytes = b"") -> str:
        """Makes a checkpoint, and returns its name, which no other file has."""
        name = f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self.table.database.checkpoint(name, state, keep_last=self.keep_last)
        return name

    def load(self, checkpoint: str) -> bytes:
        # Open episodes stay open: if their environments were reset, the next write splits them.
        return self.table.database.restore(checkpoint, tables=[self.name], keep_open=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "table"}
