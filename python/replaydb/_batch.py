from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Array = TypeVar("Array")

_FOR_THE_TABLE = ("ids", "step_ids")
_FOR_THE_LOSS = ("weights", "probabilities", "mask", "source", "relabelled")


class Batch(dict[str, Array]):
    """Arrays by field name, whose leading axis is the sample.

    They are C-contiguous and writable, and later calls never change them. Text and bytes come as
    object arrays, and bfloat16 as its bits, in uint16.
    """

    ids: Array
    """Each sample's step id; of a slice, its first step's."""
    weights: Array
    """Importance weights: all 1 unless the sampler is prioritized, and empty if not sampled."""
    probabilities: Array
    """The chance of each sample in one draw; empty if not sampled."""
    step_ids: Array | None = None
    """For slices, the id of every step. Padding repeats the last real step's."""
    mask: Array | None = None
    """For padded slices, whether each step is real."""
    source: Array | None = None
    """For a mix, the position in it of the sampler that drew each sample."""
    relabelled: Array | None = None
    """With hindsight, whether each sample has a new goal."""
    _bfloat16: tuple[str, ...] = ()

    def to_torch(
        self: Batch[NDArray[Any]], device: torch.device | str | int | None = None
    ) -> Batch[torch.Tensor]:
        """The same batch as tensors, which on the CPU share its memory.

        Copies to a CUDA device go through pinned memory, and do not block. Ids stay on the CPU, as
        int64, since they only go back to the table. Text and bytes stay object arrays.
        """
        import torch

        target = torch.device("cpu" if device is None else device)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if target.type == "cuda":
                return tensor.pin_memory().to(target, non_blocking=True)
            return tensor if device is None else tensor.to(target)

        tensors: Batch[Any] = Batch()
        for name, array in self.items():
            if name in self._bfloat16:
                tensors[name] = move(torch.from_numpy(array.view("int16")).view(torch.bfloat16))
            else:
                tensors[name] = array if array.dtype.hasobject else move(torch.from_numpy(array))
        for name in _FOR_THE_TABLE:
            if (ids := getattr(self, name)) is not None:
                setattr(tensors, name, torch.from_numpy(ids.view("int64")))
        for name in _FOR_THE_LOSS:
            if (values := getattr(self, name)) is not None:
                # Apple's GPUs have no float64.
                narrow = target.type == "mps" and name == "probabilities"
                tensor = torch.from_numpy(values)
                setattr(tensors, name, move(tensor.float() if narrow else tensor))
        return tensors
