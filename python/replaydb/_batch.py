from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ._errors import InvalidInputError
from ._ragged import Ragged

if TYPE_CHECKING:
    import jax
    import torch

Array = TypeVar("Array")

FOR_THE_TABLE = ("ids", "step_ids", "episodes")
FOR_THE_LOSS = ("weights", "probabilities", "mask", "source", "relabelled")


def _outline(array: Any, is_bfloat16: bool = False) -> str:
    """A batch is a dict, so its user may have put anything into it."""
    if isinstance(array, Ragged):
        return array._outline()
    if not (hasattr(array, "dtype") and isinstance(getattr(array, "shape", None), tuple)):
        return type(array).__name__
    return f"{'bfloat16' if is_bfloat16 else array.dtype}{list(array.shape)}"


class _Ids:
    """Stands in for a batch's ids once JAX has them, as pairs of uint32."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name, self._dtype = name, "int64" if name == "episodes" else "uint64"

    def __get__(self, batch: Batch[Any] | None, _: type | None = None) -> Any:
        halves = None if batch is None else batch._id_halves.get(self._name)
        return None if halves is None else self._joined(halves)

    def _joined(self, halves: Any) -> Any:
        import numpy as np

        if isinstance(halves, Ragged):
            return halves._map(self._joined, lambda offsets: np.asarray(offsets, np.int64))
        return np.array(halves, np.uint32, order="C").view(self._dtype)[..., 0]


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for name, array in flat.items():
        first, _, rest = name.partition("/")
        if rest and first not in flat:
            groups.setdefault(first, {})[rest] = array
        else:
            groups[name] = array
    return {name: own if name in flat else _group(own) for name, own in groups.items()}


def _group(flat: Mapping[str, Any]) -> dict[str, Any] | tuple[Any, ...]:
    members = _nested(flat)
    places = [str(place) for place in range(len(members))]
    return tuple(members[place] for place in places) if members.keys() == {*places} else members


class Batch(dict[str, Array]):
    """Arrays by field name, whose leading axis is the sample.

    They are C-contiguous and writable, and later calls never change them. Text and bytes come as
    object arrays, and bfloat16 as that of `ml_dtypes`, or without that package as its bits, in
    uint16. A ragged field comes as a `Ragged`, and so does every array of whole episodes.

    It is a JAX pytree. Its ids go through JAX whole, and can be read outside a traced function.
    """

    ids: Array = cast(Any, _Ids())
    """Each sample's step id; of a slice or a whole episode, its first step's."""
    weights: Array
    """Importance weights: all 1 unless the sampler is prioritized, and empty if not sampled."""
    probabilities: Array
    """The chance of each sample in one draw; empty if not sampled."""
    step_ids: Array | None = cast(Any, _Ids())
    """For slices and whole episodes, the id of every step. Padding has one that is never live."""
    episodes: Array | None = cast(Any, _Ids())
    """For whole episodes, each one's id."""
    mask: Array | None = None
    """For padded slices, whether each step is real."""
    masks: Mapping[str, Array] = MappingProxyType({})
    """For each window, by its name, whether each of its steps is real; for each goal, whether it
    is the step itself."""
    source: Array | None = None
    """For a mix, the position in it of the sampler that drew each sample."""
    relabelled: Array | None = None
    """With hindsight, whether each sample has a new goal."""
    _bfloat16: tuple[str, ...] = ()
    _id_halves: Mapping[str, Any] = MappingProxyType({})

    def __repr__(self) -> str:
        arrays = [
            f"{name!r}: {_outline(array, name in self._bfloat16)}" for name, array in self.items()
        ]
        extras = [
            f"{name}={_outline(array)}"
            for name in (*FOR_THE_TABLE, *FOR_THE_LOSS)
            if (array := self._id_halves.get(name, vars(self).get(name))) is not None
        ]
        extras += [f"masks[{name!r}]={_outline(mask)}" for name, mask in self.masks.items()]
        return f"<replaydb.Batch {', '.join(['{' + ', '.join(arrays) + '}', *extras])}>"

    def copy(self) -> Batch[Array]:
        """A batch with the same arrays and attributes."""
        return copy.copy(self)

    def nested(self) -> Batch[Any]:
        """The same batch, with fields such as `observation/image` in dicts again.

        Members that are named 0, 1 and so on make a tuple. A name that is also another's start, as
        `action` is of `action/x`, leaves both as they are.
        """
        batch: Batch[Any] = Batch(_nested(self))
        vars(batch).update(vars(self))
        return batch

    def to_jax(self, device: Any = None) -> Batch[jax.Array]:
        """The same batch on a JAX device or sharding. Text and bytes stay object arrays.

        Unless JAX is set to 64 bits, floats are rounded to 32, and an integer that does not fit is
        an error.
        """
        import jax
        import numpy as np

        from . import _pytrees

        def is_placed(path: Any, array: Any) -> bool:
            if not isinstance(array, np.ndarray):
                return True
            if array.dtype.kind in "iu" and array.size:
                held = jax.dtypes.canonicalize_dtype(array.dtype)
                if held != array.dtype and (array.astype(held) != array).any():
                    raise InvalidInputError(
                        f"batch{jax.tree_util.keystr(path)} does not fit {held}; leave it out with "
                        "fields, or set jax_enable_x64"
                    )
            return not array.dtype.hasobject

        _pytrees.register()
        leaves, outline = jax.tree_util.tree_flatten_with_path(self)
        arrays = [array for _, array in leaves]
        numbers = [number for number, leaf in enumerate(leaves) if is_placed(*leaf)]
        placed = jax.device_put([arrays[number] for number in numbers], device)
        for number, array in zip(numbers, placed, strict=True):
            arrays[number] = array
        return cast("Batch[jax.Array]", outline.unflatten(arrays))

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

        def convert_all(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: convert_all(f"{name}/{key}", own) for key, own in value.items()}
            if isinstance(value, tuple):
                return tuple(convert_all(f"{name}/{key}", own) for key, own in enumerate(value))
            return convert(value, name in self._bfloat16)

        def keep_on_cpu(ids: Any) -> Any:
            if isinstance(ids, Ragged):
                return ids._map(keep_on_cpu, keep_on_cpu)
            return ids if isinstance(ids, torch.Tensor) else torch.from_numpy(ids.view("int64"))

        tensors: Batch[Any] = Batch()
        for name, array in self.items():
            tensors[name] = convert_all(name, array)
        for name in FOR_THE_TABLE:
            if (ids := getattr(self, name)) is not None:
                setattr(tensors, name, keep_on_cpu(ids))
        for name in FOR_THE_LOSS:
            if (values := getattr(self, name)) is not None:
                # Apple's GPUs have no float64.
                if name == "probabilities" and target is not None and target.type == "mps":
                    values = torch.as_tensor(values).float()
                setattr(tensors, name, move(values))
        if self.masks:
            tensors.masks = {name: convert(mask) for name, mask in self.masks.items()}
        return tensors
