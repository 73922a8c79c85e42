"""A replay for DreamerV3, in the place of `embodied.replay.Replay`."""

import json
import threading
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import InvalidInputError, NotFoundError, Sampler, Table, TimedOutError
from ._buffer_file import BufferFile, Existing
from ._paths import Source
from ._saves import Save

__all__ = ["Replay"]

_Arrays = dict[str, NDArray[Any]]
_FLAGS = ("terminated", "truncated")
# The agent declares this size for a `stepid`. Ours has a step's id, and then zeros.
_STEPID_BYTES = 20


@dataclass
class _Worker:
    stream: int
    recent: deque[int]
    steps: int = 0
    has_ended: bool = False


class Replay:
    """Sequences of `length` steps, which run across the episodes of one worker.

    length, online, name, seed: as for Dreamer's own. `capacity` counts steps.
    directory: the folder for the file `dreamer.replay`. Or `path` is a file, a server's address or
        an open table.
    table: the table's name there.
    existing: "keep" or "clear" the steps that another run has recorded there. Without it they are
        an error, unless a save is loaded.
    keep_last: each save deletes all but that many of this run's newest saves.
    open_options: keywords for `replaydb.open`, such as `cache_bytes`.

    `chunksize` and `save_wait` make no difference, since a save is durable when it returns.
    """

    def __init__(
        self,
        length: int,
        capacity: int | None = None,
        directory: Any = None,
        chunksize: int = 1024,
        online: bool = False,
        selector: Any = None,
        save_wait: bool = False,
        name: str = "unnamed",
        seed: int = 0,
        *,
        path: Source | None = None,
        table: str | None = None,
        existing: Existing | None = None,
        keep_last: int | None = 2,
        open_options: Mapping[str, Any] | None = None,
    ) -> None:
        if path is None and (directory is None or "://" in str(directory)):
            raise InvalidInputError("give a directory or a path, on a local disk")
        if selector is not None:
            raise InvalidInputError("it draws uniformly; set replay.fracs.uniform to 1")
        if capacity is not None and capacity < length:
            raise InvalidInputError(f"a capacity of {capacity} holds no sequence of {length} steps")
        path = Path(str(directory), "dreamer.replay") if path is None else path
        self.length, self.capacity, self.online, self.name = length, capacity, online, name
        self._file = BufferFile(path, table, capacity, keep_last, open_options, existing)
        self._seed, self._lock = seed, threading.RLock()
        self._samplers: dict[bool, Sampler] = {}
        self._workers: dict[Hashable, _Worker] = {}
        self._fresh: deque[list[int]] = deque()
        self._mutable: set[str] = set()
        self._counts: Counter[str] = Counter()
        # Dreamer's threads ask for batches before it has loaded its checkpoint.
        self._has_begun = threading.Event()
        if existing == "keep":
            self._has_begun.set()

    @property
    def table(self) -> Table:
        """The table with the steps."""
        with self._lock:
            return self._file.table

    def __len__(self) -> int:
        """How many sequences can be drawn."""
        return self._sampler(is_training=True).num_eligible if self._has_begun.is_set() else 0

    def _sampler(self, is_training: bool) -> Sampler:
        if is_training not in self._samplers:
            with self._lock:
                self._file.claim()
                options = {"slice_length": self.length, "across_episodes": True}
                seed = 2 * self._seed + is_training
                self._samplers[is_training] = self._file.sampler(seed, options)
        return self._samplers[is_training]

    def add(self, step: Mapping[str, Any], worker: Hashable = 0) -> None:
        values = {key: value for key, value in step.items() if not key.startswith("log/")}
        if "is_first" not in values or any(flag in values for flag in _FLAGS):
            raise InvalidInputError(f"a step must have 'is_first', and no key of {_FLAGS}")
        is_last, is_terminal = bool(values.get("is_last")), bool(values.get("is_terminal"))
        values |= {"terminated": is_last and is_terminal, "truncated": is_last and not is_terminal}
        with self._lock:
            table = self._file.claim()
            if (own := self._workers.get(worker)) is None:
                own = _Worker(len(self._workers), deque(maxlen=self.length))
                self._workers[worker] = own
            if values["is_first"] and not own.has_ended:
                table.end_episode(own.stream)
            own.recent.append(table.add(values, stream=own.stream))
            if own.steps >= self.length - 1:
                self._counts["inserts"] += 1
                if self.online and own.steps % self.length == 0:
                    self._fresh.append(list(own.recent))
            own.steps, own.has_ended = own.steps + 1, is_last
            self._has_begun.set()

    def sample(self, batch: int, mode: Literal["train", "report", "eval"] = "train") -> _Arrays:
        """It waits until there is a sequence. Training first takes those that are fresh."""
        if mode not in ("train", "report", "eval"):
            raise InvalidInputError(f"mode must be 'train', 'report' or 'eval', not {mode!r}")
        self._has_begun.wait()
        sampler = self._sampler(mode == "train")
        parts = self._take_fresh(batch) if mode == "train" else []
        while (left := batch - sum(len(part["stepid"]) for part in parts)) or not parts:
            with suppress(TimedOutError):
                drawn = sampler.sample(left, timeout=60)
                parts.append({**drawn, "stepid": _to_stepid(np.asarray(drawn.step_ids))})
        self._counts["samples"] += batch if mode == "train" else 0
        keys = [key for key in parts[0] if key not in _FLAGS]
        data = {key: _joined([part[key] for part in parts]) for key in keys}
        data["is_first"][:, 0] = True
        if "is_last" in data:
            data["is_last"][:, :-1] |= data["is_first"][:, 1:]
        return data

    def _take_fresh(self, most: int) -> list[_Arrays]:
        parts: list[_Arrays] = []
        with suppress(IndexError):
            while len(parts) < most:
                ids = np.array([self._fresh.popleft()], np.uint64)
                # The ring may have evicted it.
                with suppress(NotFoundError):
                    rows = self.table.get(ids[0])
                    parts.append({key: rows[key][None] for key in rows})
                    parts[-1]["stepid"] = _to_stepid(ids)
        return parts

    def update(self, data: Mapping[str, Any]) -> None:
        """Writes values back to the steps of `data["stepid"]` that are still there."""
        values = {key: np.asarray(value) for key, value in data.items()}
        ids = np.ascontiguousarray(values.pop("stepid")[..., :8]).view(np.uint64)[..., 0]
        if "priority" in values:
            raise InvalidInputError("it draws uniformly, so it takes no 'priority'")
        table = self.table
        for key in values.keys() - self._mutable:
            table.make_mutable(key)
            self._mutable.add(key)
        if values:
            table.update(ids, values)
        self._counts["updates"] += ids.size

    def stats(self) -> dict[str, float]:
        """The counts are since the last call."""
        counts, self._counts = self._counts, Counter()
        inserts = counts["inserts"]
        return {
            "items": len(self),
            "streams": len(self._workers),
            "ram_gb": self.table.database.metrics()["cache_bytes"] / 2**30,
            **{name: counts[name] for name in ("inserts", "samples", "updates")},
            "replay_ratio": self.length * counts["samples"] / inserts if inserts else float("nan"),
        }

    def save(self) -> dict[str, str]:
        """Makes a checkpoint, and returns what `load` needs to find it."""
        with self._lock:
            checkpoint = self._file.save(json.dumps(list(self._fresh.copy())).encode(), None)
            self._has_begun.set()
        return {"path": str(self._file.path), "checkpoint": checkpoint}

    def load(self, data: Mapping[str, str] | None = None) -> None:
        """Goes on from a save. Open episodes are cut, since Dreamer resets its environments."""
        if data is None:
            raise InvalidInputError(
                "the checkpoint is of Dreamer's own replay, whose chunks are not read; start a new "
                "logdir, with run.from_checkpoint for the agent"
            )
        with self._lock:
            save = Save(data["checkpoint"], Path(data["path"]), None)
            fresh = json.loads(self._file.load(save, None, keep_open=False))
            self._fresh = deque(ids for ids in fresh if len(ids) == self.length and self.online)
            self._samplers, self._workers, self._mutable = {}, {}, set()
            self._has_begun.set()


def _to_stepid(ids: NDArray[np.uint64]) -> NDArray[np.uint8]:
    stepid = np.zeros((*ids.shape, _STEPID_BYTES), np.uint8)
    stepid[..., :8] = ids[..., None].view(np.uint8)
    return stepid


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
