from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ._ragged import Ragged

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array")

_FOR_THE_TABLE = ("ids", "step_ids", "episodes")
_FOR_THE_LOSS = ("weights", "probabilities", "mask", "source", "relabelled")


def _outline(array: Any, is_bfloat16: bool = False) -> str:
    """A batch is a dict, so its user may have put anything into it."""
    if isinstance(array, Ragged):
        return array._outline()
    if not (hasattr(array, "dtype") and isinstance(getattr(array, "shape", None), tuple)):
        return type(array).__name__
    return f"{'bfloat16' if is_bfloat16 else array.dtype}{list(array.shape)}"


class Batch(dict[str, Array]):
    """Arrays by field name, whose leading axis is the sample.

    They are C-contiguous and writable, and later calls never change them. Text and bytes come as
    object arrays, and bfloat16 as its bits, in uint16. A ragged field comes as a `Ragged`, and so
    does every array of whole episodes.
    """

    ids: Array
    """Each sample's step id; of a slice or a whole episode, its first step's."""
    weights: Array
    """Importance weights: all 1 unless the sampler is prioritized, and empty if not sampled."""
    probabilities: Array
    """The chance of each sample in one draw; empty if not sampled."""
    step_ids: Array | None = None
    """For slices and whole episodes, the id of every step. Padding has one that is never live."""
    episodes: Array | None = None
    """For whole episodes, each one's id."""
    mask: Array | None = None
    """For padded slices, whether each step is real."""
    masks: Mapping[str, Array] = MappingProxyType({})
    """For each window, by its name, whether each of its steps is real."""
    source: Array | None = None
    """For a mix, the position in it of the sampler that drew each sample."""
    relabelled: Array | None = None
    """With hindsight, whether each sample has a new goal."""
    _bfloat16: tuple[str, ...] = ()

    def __repr__(self) -> str:
        arrays = [
            f"{name!r}: {_outline(array, name in self._bfloat16)}" for name, array in self.items()
        ]
        extras = [
            f"{name}={_outline(array)}"
            for name in (*_FOR_THE_TABLE, *_FOR_THE_LOSS)
            if (array := getattr(self, name, None)) is not None
        ]
        extras += [f"masks[{name!r}]={_outline(mask)}" for name, mask in self.masks.items()]
        return f"<replaydb.Batch {', '.join(['{' + ', '.join(arrays) + '}', *extras])}>"

    def copy(self) -> Batch[Array]:
        """A batch with the same arrays and attributes."""
        return copy.copy(self)

    def to_torch(self, device: torch.device | str | int | None = None) -> Batch[torch.Tensor]:
        """The same batch, of arrays or tensors, as tensors. On the CPU they share its memory.

        Copies to a CUDA device go through pinned memory, and do not block. Ids stay on the CPU, as
        int64, since they only go back to the table. Text and bytes stay object arrays.
        """
        import torch

        target = None if device is None else torch.device(device)

        def move(values: Any) -> torch.Tensor:
            tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
            if target is None:
                return tensor
            if target.type == "cuda" and tensor.is_cpu:
                return tensor.pin_memory().to(target, non_blocking=True)
            return tensor.to(target)

        def convert(array: Any, is_bfloat16: bool = False) -> Any:
            if isinstance(array, Ragged):
                return array._map(lambda values: convert(values, is_bfloat16), move)
            if is_bfloat16:
                array = torch.from_numpy(array.view("int16")).view(torch.bfloat16)
            return array if getattr(array.dtype, "hasobject", False) else move(array)

        def keep_on_cpu(ids: Any) -> Any:
            if isinstance(ids, Ragged):
                return ids._map(keep_on_cpu, keep_on_cpu)
            return ids if isinstance(ids, torch.Tensor) else torch.from_numpy(ids.view("int64"))

        tensors: Batch[Any] = Batch()
        for name, array in self.items():
            tensors[name] = convert(array, name in self._bfloat16)
        for name in _FOR_THE_TABLE:
            if (ids := getattr(self, name)) is not None:
                setattr(tensors, name, keep_on_cpu(ids))
        for name in _FOR_THE_LOSS:
            if (values := getattr(self, name)) is not None:
                # Apple's GPUs have no float64.
                if name == "probabilities" and target is not None and target.type == "mps":
                    values = torch.as_tensor(values).float()
                setattr(tensors, name, move(values))
        if self.masks:
            tensors.masks = {name: convert(mask) for name, mask in self.masks.items()}
        return tensors
