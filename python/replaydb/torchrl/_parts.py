"""The storage, writer and sampler that TorchRL expects a buffer to have. An index is a step id."""

import ctypes
import json
import multiprocessing
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.data.replay_buffers import samplers, storages, writers

from .. import Batch, InvalidInputError, MissingFileError, Sampler, Table, _native
from .._buffer_file import BufferFile
from .._saves import Save, delete_overwritten
from ._fields import Key, to_fields, to_tensordict

_POINTER = "replaydb.json"
_ONE_WRITER = (
    "only one process can write to a file, so its buffer cannot be shared or pickled; give it the "
    "address of `replaydb serve`, or iterate over the collector and extend the buffer"
)


class Storage(storages.Storage):
    """Saves and loads everything, since one checkpoint has the priorities and samplers too."""

    def __init__(
        self, file: BufferFile, sampler: "TableSampler", device: torch.device | None
    ) -> None:
        super().__init__(2**32 - 2 if file.capacity is None else file.capacity)
        self.file, self.device, self._sampler = file, device, sampler
        self._count: Any = ctypes.c_int64(-1)
        self._count_lock: Any = nullcontext()

    @property
    def write_count(self) -> int:
        """Until it is first needed, the table's length stands for it."""
        return len(self) if self._count.value < 0 else int(self._count.value)

    def claim(self) -> Table:
        table = self.file.claim()
        if self._count.value < 0:
            self._count.value = len(table)
        return table

    def share(self) -> None:
        if self.file.address is None:
            raise InvalidInputError(_ONE_WRITER)
        self.claim()
        if isinstance(self._count_lock, nullcontext):
            self._count = multiprocessing.get_context("spawn").Value("q", self._count.value)
            self._count_lock = self._count.get_lock()

    def __len__(self) -> int:
        return len(self.file.table)

    def note_change(self, *, written: int = 0, write_count: int | None = None) -> None:
        with self._count_lock:
            self._count.value = self._count.value + written if write_count is None else write_count
        self._bump_mutation_revision()

    def get(self, index: Any) -> Any:
        """An int or a slice counts from the oldest step. An array holds ids.

        Negative numbers count from the newest step in both.
        """
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        table = self.file.table
        is_position = isinstance(index, Integral | slice) or np.asarray(index).dtype == bool
        ids = np.asarray(table.ids()[index] if is_position else index)
        if (ids < 0).any():
            ids = np.where(ids < 0, table.ids().view(np.int64)[np.minimum(ids, 0)], ids)
        data = to_tensordict(table.get(ids.ravel()).to_torch(self.device), ids.size, self.device)
        data.set("index", torch.from_numpy(ids.astype(np.int64).ravel()))
        return data[0] if ids.ndim == 0 else data.reshape(ids.shape)

    def __iter__(self) -> Iterator[Any]:
        return (self.get(np.asarray(step)) for step in self.file.table.ids())

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise InvalidInputError("steps cannot be overwritten; use add or extend")

    def contains(self, item: Any) -> Any:
        return torch.from_numpy(
            np.asarray(np.isin(np.asarray(item), self.file.table.ids().view(np.int64)))
        )

    def _empty(self) -> None:
        self.file.clear()
        self.note_change()

    def state_dict(self) -> dict[str, Any]:
        return self._save(None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load(state_dict, None)

    def dumps(self, path: Path) -> None:
        Path(path).mkdir(exist_ok=True)
        pointer, draft = Path(path, _POINTER), Path(path, f"{_POINTER}.tmp")
        saved = self._save(Path(path))
        saved["relative_path"] = self.file.way_from(pointer)
        # By rename, so that a kill leaves the old pointer or the new one.
        draft.write_text(json.dumps(saved))
        _native.sync(draft)
        draft.replace(pointer)
        delete_overwritten(self.file.database, saved["checkpoint"], pointer)

    def loads(self, path: Path) -> None:
        pointer = Path(path, _POINTER)
        if not pointer.is_file():
            raise MissingFileError(f"{pointer} is missing; name a folder that dumps has written")
        self._load(json.loads(pointer.read_bytes()), pointer)

    def _save(self, destination: Path | None) -> dict[str, Any]:
        state = {"write_count": self.write_count, "sampler": self._sampler.settings()}
        checkpoint = self.file.save(json.dumps(state).encode(), destination)
        return {"path": str(self.file.path), "checkpoint": checkpoint}

    def _load(self, saved: dict[str, Any], pointer: Path | None) -> None:
        save = Save(saved["checkpoint"], Path(saved["path"]), saved.get("relative_path"))
        # A collector may be restored too. If it is not, its next write splits the episodes.
        state = json.loads(self.file.load(save, pointer, keep_open=True))
        self._sampler.take_up(state["sampler"])
        self.note_change(write_count=-1 if state["write_count"] is None else state["write_count"])

    def __getstate__(self) -> dict[str, Any]:
        if self.file.address is None:
            raise InvalidInputError(_ONE_WRITER)
        self.claim()
        state: dict[str, Any] = super().__getstate__()
        # Only a child process can share the count.
        if get_spawning_popen() is None:
            state |= {"_count": ctypes.c_int64(self._count.value), "_count_lock": nullcontext()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.file.join()


class _SavedByTheStorage:
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The storage's checkpoint has it."""

    def dumps(self, path: Path) -> None:
        """The storage's checkpoint has it."""

    def loads(self, path: Path) -> None:
        """The storage's checkpoint has it."""


class Writer(_SavedByTheStorage, writers.Writer):
    _storage: Storage

    def __init__(self, traj_key: Key) -> None:
        super().__init__()
        self._traj_key = traj_key

    @property
    def _write_count(self) -> int:
        return self._storage.write_count

    def add(self, data: Any) -> torch.Tensor:
        """One step of one environment, or of each of a batch of them."""
        fields = to_fields(data.reshape(-1), self._traj_key)
        ids = self._storage.claim().add_vector(fields, autoreset="disabled")
        return self._written(ids).reshape(data.batch_size)

    def extend(self, data: Any) -> torch.Tensor:
        """The last batch axis is time, and any before it are environments."""
        if not data.ndim:
            raise InvalidInputError("extend needs a batch axis; use add for one step")
        table = self._storage.claim()
        streams = data.batch_size[:-1].numel()
        fields = to_fields(data.reshape(streams, data.batch_size[-1]), self._traj_key)
        ids = [
            table.extend({name: values[stream] for name, values in fields.items()}, stream=stream)
            for stream in range(streams)
        ]
        return self._written(np.array(ids, np.uint64)).reshape(data.batch_size)

    def _written(self, ids: NDArray[np.uint64]) -> torch.Tensor:
        self._storage.note_change(written=ids.size)
        return torch.from_numpy(ids.view(np.int64))

    def _empty(self, empty_write_count: bool = True) -> None:
        self._storage.note_change(write_count=0 if empty_write_count else self._write_count)


class TableSampler(_SavedByTheStorage, samplers.Sampler):
    reduction = "max"

    def __init__(self, file: BufferFile, seed: int, options: dict[str, Any]) -> None:
        self._file, self._seed, self._options = file, seed, options
        self.slice_len: int | None = options["slice_length"]
        self.is_prioritized: bool = options["strategy"] == "prioritized"
        self.is_shuffled: bool = options["strategy"] == "shuffled"

    @cached_property
    def _sampler(self) -> Sampler:
        return self._file.sampler(self._seed, self._options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_sampler"}

    def settings(self) -> dict[str, Any]:
        """The seed names the saved position, which a buffer with another must take up."""
        return {"seed": self._seed} | {name: self._options.get(name) for name in ("alpha", "beta")}

    def take_up(self, settings: dict[str, Any]) -> None:
        self._seed = settings["seed"]
        if self.is_prioritized and settings["alpha"] is not None:
            self._options.update(alpha=settings["alpha"], beta=settings["beta"])
        self.__dict__.pop("_sampler", None)

    @property
    def alpha(self) -> float:
        return float(self._options.get("alpha", 0))

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self._options["alpha"] = float(alpha)
        self.__dict__.pop("_sampler", None)

    @property
    def beta(self) -> float:
        return self._sampler.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._sampler.beta = float(beta)

    def draw(self, batch_size: int) -> Batch[NDArray[Any]]:
        """`batch_size` steps with one leading axis, slice after slice."""
        self._file.claim()
        if self.slice_len is None:
            return self._sampler.sample(batch_size)
        if batch_size % self.slice_len:
            raise InvalidInputError(
                f"a batch of {batch_size} steps does not divide into slices of {self.slice_len}"
            )
        batch = self._sampler.sample(batch_size // self.slice_len)
        for name, values in batch.items():
            batch[name] = values.reshape(batch_size, *values.shape[2:])
        batch.ids = np.asarray(batch.step_ids).ravel()
        batch.weights = batch.weights.repeat(self.slice_len)
        return batch

    def info(self, batch: Batch[torch.Tensor]) -> dict[str, Any]:
        return {"priority_weight": batch.weights} if self.is_prioritized else {}

    def sample(self, storage: Storage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        batch = self.draw(batch_size).to_torch()
        return batch.ids, self.info(batch)

    def steps_in_a_round(self) -> int:
        return self._sampler.num_eligible * (self.slice_len or 1)

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return self.steps_in_a_round()

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        index, priority = torch.as_tensor(index), torch.as_tensor(priority)
        if priority.numel() > index.numel():
            priority = priority.reshape(index.numel(), -1).amax(1)
        self._file.table.update_priorities(index, priority.squeeze())

    def _empty(self) -> None:
        """Emptying the table has dropped the priorities."""
