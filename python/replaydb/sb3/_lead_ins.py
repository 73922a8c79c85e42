"""Stacks that reach back to frames from before their episode's first recorded step.

Recording can begin in the middle of an episode, as after a load. The first few stacks are then kept
whole, in a small table beside the buffer's, and put in place of the padding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import Batch
from .._buffer_file import BufferFile


class LeadIns:
    def __init__(self, file: BufferFile) -> None:
        name = self.table_name = f"{file.name}@stacks"
        is_there = not file.is_readonly or any(t.name == name for t in file.database.tables())
        self._table = file.database.table(name) if is_there else None
        self._rows: dict[int, int] = {}
        if self._table is not None and len(self._table):
            kept = self._table.get(self._table.ids(), fields=["step"])
            self._rows = dict(zip(kept["step"].tolist(), kept.ids.tolist(), strict=True))

    def keep(self, step: int, stacks: Mapping[str, NDArray[Any]]) -> None:
        if self._table is not None:
            row = self._table.add({"step": np.uint64(step), "stack": stacks, "truncated": True})
            self._rows[step] = int(row or 0)

    def clear(self) -> None:
        if self._table is not None:
            self._table.clear()
        self._rows = {}

    def mend(self, batch: Batch[NDArray[Any]]) -> None:
        """Puts the real frames into a batch of stacks."""
        if self._table is None or not self._rows:
            return
        for row, step in enumerate(batch.ids.tolist()):
            if step not in self._rows:
                continue
            ahead = int(batch["reward_mask"][row].sum()) if "reward_mask" in batch else 1
            for field, (frames,) in self._table.get([self._rows[step]], fields=["stack"]).items():
                name = field.removeprefix("stack/")
                batch[name][row] = frames
                batch[f"next_{name}"][row, : len(frames[ahead:])] = frames[ahead:]
