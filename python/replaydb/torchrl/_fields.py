"""Between TensorDict keys and field names. The names alone say how to go back.

| Key | Field |
|---|---|
| `("a", "b")` | `a/b` |
| `("next", "a")`, if it is like the root's `"a"` | `next_a`, which is stored once |
| `("next", "reward")`, if it is one number | `reward` |
| any other `("next", "a")` | `next/a` |
| a root key whose name would mean something else | `root/...` |
| the further batch axes of a nested `"a"` | the shape of `_batch/a`, which has no elements |

An import can have both `a` and `a/b`, which a TensorDict cannot. `a/b` is then the one key `"a/b"`.

TorchRL's flags are stored as they are, and the table's own are derived from them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from numpy import asarray
from numpy.typing import NDArray
from tensordict import NonTensorStack, TensorDict, is_leaf_nontensor

from .. import Batch, InvalidInputError

Key = tuple[str, ...]

_FLAGS = ("done", "terminated", "truncated")
# It is its own next value, so the table cuts an episode wherever it changes.
_TRAJECTORY = "_trajectory"
_BATCH = "_batch"
_RESERVED = ("reward", "terminated", "truncated", "root", _TRAJECTORY, _BATCH)


def to_fields(data: Any, traj_key: Key) -> dict[str, Any]:
    """The leaves of `data` by field name, with its batch axes."""
    values: dict[Key, Any] = {}
    for key, value in data.items(True, True, is_leaf=is_leaf_nontensor):
        key = key if isinstance(key, tuple) else (key,)
        if any("/" in part for part in key):
            raise InvalidInputError(f"the key {key} has a '/', which separates nested keys")
        if key != ("index",):
            values[key] = value if torch.is_tensor(value) else asarray(value.tolist(), object)

    roots = [key for key in values if key[0] != "next"]
    paired = {
        key
        for key in roots
        if _is_alike(values[key], values.get(("next", *key))) and key[0] not in _FLAGS
        if not _is_reserved(key[0])
    }
    # The table takes every observation for one that has a next value.
    unpaired_observations = {key for key in roots if key[0] == "observation"} - paired
    fields = {}
    for key, value in values.items():
        name = "/".join(key)
        if key == ("next", "reward") and tuple(value.shape) == (*data.batch_size, 1):
            name, value = "reward", value[..., 0]
        elif key[0] == "next" and key[1:] in paired:
            name = "next_" + "/".join(key[1:])
        elif key in unpaired_observations or _is_reserved(key[0]):
            name = f"root/{name}"
        fields[name] = value

    fields.update(_batch_axes(data, _BATCH))
    if traj_key in values:
        fields[_TRAJECTORY] = fields[f"next_{_TRAJECTORY}"] = values[traj_key]
    done, terminated, truncated = (_any(values.get(("next", f)), data.batch_size) for f in _FLAGS)
    fields["terminated"], fields["truncated"] = terminated, truncated | (done & ~terminated)
    return fields


def _batch_axes(data: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    for key, inner in data.items():
        if not is_leaf_nontensor(type(inner)):
            if inner.ndim > data.ndim:
                yield f"{name}/{key}", torch.empty(*inner.batch_size, 0, dtype=torch.bool)
            yield from _batch_axes(inner, f"{name}/{key}")


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("next_")


def _is_alike(value: Any, other: Any) -> bool:
    return other is not None and (value.dtype, value.shape) == (other.dtype, other.shape)


def _any(flags: Any, shape: torch.Size) -> NDArray[Any]:
    if flags is None:
        return torch.zeros(shape, dtype=torch.bool).numpy()
    array: NDArray[Any] = flags.numpy(force=True)
    return asarray(array.any(axis=tuple(range(len(shape), array.ndim))))


def to_tensordict(batch: Batch[Any], rows: int, device: torch.device | None) -> Any:
    """From a batch of tensors with one leading axis."""
    values: dict[Key, Any] = {}
    batch_sizes = {}
    for name, value in batch.items():
        key = tuple(name.split("/"))
        if name in ("terminated", "truncated", _TRAJECTORY, f"next_{_TRAJECTORY}"):
            continue
        if key[0] == _BATCH:
            batch_sizes[key[1:]] = value.shape[:-1]
            continue
        if name == "reward":
            key, value = ("next", "reward"), value.unsqueeze(-1) if value.ndim == 1 else value
        elif key[0] == "root":
            key = key[1:]
        elif name.startswith("next_"):
            key = ("next", key[0].removeprefix("next_"), *key[1:])
        values[key] = value if torch.is_tensor(value) else NonTensorStack.from_list(value.tolist())
    is_imported = all(("next", flag) not in values for flag in _FLAGS)
    if is_imported and any(name.split("/")[0] == "observation" for name in batch):
        terminated, truncated = batch["terminated"][:, None], batch["truncated"][:, None]
        flags = zip(_FLAGS, (terminated | truncated, terminated, truncated), strict=True)
        values.update((("next", name), value) for name, value in flags)
    values = {_beside_leaves(key, values): value for key, value in values.items()}
    data = TensorDict(values, batch_size=[rows], device=device)
    for key, batch_size in batch_sizes.items():
        if key in data.keys(True):
            data.get(key).batch_size = batch_size
    return data


def _beside_leaves(key: Key, leaves: dict[Key, Any]) -> Key:
    """Joins the parts of `key` from the first on that is itself a leaf."""
    for depth in range(1, len(key)):
        if key[:depth] in leaves:
            return (*key[: depth - 1], "/".join(key[depth - 1 :]))
    return key
