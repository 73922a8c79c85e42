from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from ._errors import InvalidInputError


def entries_of(offsets: Any, rows: Any) -> Any:
    """Where the values of `rows` are, one row after another."""
    import numpy as np

    lengths = offsets[rows + 1] - offsets[rows]
    return np.arange(lengths.sum()) + np.repeat(offsets[rows + 1] - lengths.cumsum(), lengths)


class Ragged:
    """Rows of several lengths, end to end: row i is `values[offsets[i]:offsets[i + 1]]`.

    It is used as a list of arrays is. For slices or whole episodes of a ragged field, `values` is a
    `Ragged` itself, with a row for each step.
    """

    __slots__ = ("offsets", "values")

    values: Any
    offsets: Any
    """int64, from 0 to the length of `values`."""

    def __init__(self, values: Any, offsets: Any) -> None:
        import numpy as np

        values = (
            values if isinstance(values, Ragged) or hasattr(values, "shape") else np.asarray(values)
        )
        given = np.asarray(offsets)
        entries = len(values) if getattr(values, "ndim", 1) else -1
        is_list = given.ndim == 1 and given.size > 0 and given.dtype.kind in "iu"
        if not is_list or given[0] != 0 or given[-1] != entries or (given[1:] < given[:-1]).any():
            raise InvalidInputError(
                f"offsets must be whole numbers that rise from 0 to len(values), not {given}"
            )
        self.values, self.offsets = values, given.astype(np.int64)

    @classmethod
    def _unchecked(cls, values: Any, offsets: Any) -> Ragged:
        ragged = cls.__new__(cls)
        ragged.values, ragged.offsets = values, offsets
        return ragged

    @property
    def lengths(self) -> Any:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:end] for start, end in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        """A row, or a `Ragged` for a slice, a list of rows or a mask.

        A row, and a slice without a step, share its memory.
        """
        if isinstance(index, slice) and index.step in (None, 1):
            rows = range(len(self))[index]
            offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
            return self._unchecked(
                self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]
            )
        if isinstance(index, slice | list) or getattr(index, "ndim", 0) > 0:
            return self._chosen(index)
        row = range(len(self))[operator.index(index)]
        return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]

    def _chosen(self, index: Any) -> Ragged:
        import numpy as np

        offsets = np.array(self.offsets.tolist(), np.int64)
        rows = np.arange(len(self))[index.tolist() if hasattr(index, "tolist") else index]
        if rows.ndim != 1:
            raise InvalidInputError(f"rows are chosen along one axis, not {rows.ndim}")
        kept = np.concatenate([[0], np.cumsum(np.diff(offsets)[rows])])
        if not isinstance(self.offsets, np.ndarray):
            kept = self.offsets.new_tensor(kept)
        return self._unchecked(self.values[entries_of(offsets, rows)], kept)

    def __repr__(self) -> str:
        return f"<replaydb.Ragged {self._outline()}>"

    def _outline(self) -> str:
        sides, values = [len(self), None], self.values
        while isinstance(values, Ragged):
            sides, values = [*sides, None], values.values
        return f"{values.dtype}{[*sides, *values.shape[1:]]}"

    def padded(self, length: int | None = None, fill: Any = 0) -> tuple[Any, Any]:
        """One array, filled up to `length` or to the longest row, and a mask of what is real.

        A row that is longer than `length` is an error. If `values` is ragged too, `length` is for
        its rows, and the mask has an axis more.
        """
        if isinstance(self.values, Ragged):
            values, mask = self.values.padded(length, fill)
            return self._spread(values, None, fill)[0], self._spread(mask, None, False)[0]
        return self._spread(self.values, length, fill)

    def _spread(self, values: Any, length: int | None, fill: Any) -> tuple[Any, Any]:
        import numpy as np

        lengths = self.lengths
        longest = int(lengths.max()) if len(lengths) else 0
        length = longest if length is None else operator.index(length)
        if longest > length:
            row = int(lengths.argmax()) if len(lengths) else 0
            raise InvalidInputError(f"row {row} has the length {longest}, which is over {length}")
        shape = (len(lengths), length, *values.shape[1:])
        if isinstance(values, np.ndarray):
            mask = np.arange(length, dtype=np.int32) < lengths.astype(np.int32)[:, None]
            array = np.full(shape, fill, values.dtype)
        elif not hasattr(values, "new_full"):
            raise InvalidInputError("pad it before it goes to JAX, whose shapes must be fixed")
        else:
            import torch

            mask = (torch.arange(length, device=lengths.device) < lengths[:, None]).to(
                values.device
            )
            array = values.new_full(shape, fill)
        array[mask] = values
        return array, mask

    def _map(self, of_values: Callable[[Any], Any], of_offsets: Callable[[Any], Any]) -> Ragged:
        is_nested = isinstance(self.values, Ragged)
        values = self.values._map(of_values, of_offsets) if is_nested else of_values(self.values)
        return self._unchecked(values, of_offsets(self.offsets))

    def pin_memory(self) -> Ragged:
        """For PyTorch's data loaders, which call it on one that holds tensors."""

        def pin(array: Any) -> Any:
            return array.pin_memory() if hasattr(array, "pin_memory") else array

        return self._map(pin, pin)

    def _flattened(self) -> tuple[list[int], Any, list[int]]:
        """For a write: the axes that count its steps, their values, and their offsets."""
        leading, rows = [len(self)], self
        while isinstance(rows.values, Ragged):
            sides = set(rows.lengths.tolist())
            if len(sides) > 1:
                raise InvalidInputError("it varies in length twice over; give its values")
            leading, rows = [*leading, max(sides, default=0)], rows.values
        return leading, rows.values, rows.offsets.tolist()
