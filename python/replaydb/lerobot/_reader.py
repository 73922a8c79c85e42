"""LeRobot's items, put together a batch at a time."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.datasets.dataset_metadata import LeRobotDatasetMetadata
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
from lerobot.datasets.utils import resolve_episode_indices
from numpy.typing import NDArray

from .. import InvalidInputError
from ._source import Source

Transform = Callable[[torch.Tensor], torch.Tensor]
Numbers = NDArray[np.int64]
_TASK, _TASK_INDEX, _DONE = "task", "task_index", "next.done"


class Reader(BaseDatasetReader):
    """LeRobot makes it, for a folder whose storage format is "replaydb"."""

    def __init__(
        self,
        *,
        meta: LeRobotDatasetMetadata,
        episodes: list[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Transform | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        storage_options: Mapping[str, str] | None = None,
        video_decoder_cache_size: int | None = None,
        **_for_the_hub: Any,
    ) -> None:
        options = dict(storage_options or {})
        cache_bytes = int(options.pop("cache_bytes")) if "cache_bytes" in options else None
        connection = json.loads(options.pop("connection", "{}"))
        if options or video_decoder_cache_size is not None:
            name = next(iter(options), "video_decoder_cache_size")
            raise InvalidInputError(f"{name} does not apply to replaydb; set cache_bytes instead")
        if depth_output_unit not in ("m", "mm"):
            raise InvalidInputError(f"depth_output_unit is 'm' or 'mm', not {depth_output_unit!r}")
        self._source = Source(meta.root, cache_bytes, connection)
        self._fields = dict(self._source.fields)
        if self._source.check():
            self._fields[_TASK_INDEX] = _TASK
        if _DONE in meta.features:
            self._fields.setdefault(_DONE, "terminated")
        self.set_image_transforms(image_transforms)
        self._fps, self._videos = meta.fps, set(meta.video_keys)
        self._colours = [key for key in meta.camera_keys if key not in meta.depth_keys]
        # As in LeRobot, return_uint8 is for videos alone.
        self._kept = self._videos.intersection(self._colours) if return_uint8 else set()
        self._divisors = dict.fromkeys(self._colours, 255)
        self._divisors |= dict.fromkeys(meta.depth_keys, 1000 if depth_output_unit == "m" else 1)
        self._keys_by_offsets = _group(meta, delta_timestamps or {}, tolerance_s)

        self._tasks = [str(text) for text in meta.tasks.index]
        self._task_indexes = {text: index for index, text in enumerate(self._tasks)}
        rows = meta.episodes.data
        self._starts: Numbers = np.array(rows["dataset_from_index"])
        self._ends: Numbers = np.array(rows["dataset_to_index"])
        firsts = [self._task_indexes[texts[0]] for texts in rows["tasks"].to_pylist()]
        self._episodes_tasks = np.array(firsts, np.int64)

        self.episodes: list[int] | None = resolve_episode_indices(episodes, meta.total_episodes)
        chosen = range(meta.total_episodes) if self.episodes is None else sorted({*self.episodes})
        self._chosen = np.array(chosen, np.int64)
        self._chosen_ends = (self._ends - self._starts)[self._chosen].cumsum()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k != "absolute_to_relative_idx"}

    @property
    def num_frames(self) -> int:
        return int(self._chosen_ends[-1]) if len(self._chosen) else 0

    @property
    def num_episodes(self) -> int:
        return len(self._chosen)

    @cached_property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        if self.episodes is None:
            return None
        frames, _ = self._locate(np.arange(self.num_frames))
        return {frame: index for index, frame in enumerate(frames.tolist())}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        frames, episodes = self._locate(self._checked(indices))
        columns = self._values(self._keys_by_offsets[None], frames, episodes)
        tasks = [self._tasks[index] for index in columns[_TASK_INDEX].tolist()]
        for offsets, keys in self._keys_by_offsets.items():
            if offsets is not None:
                columns |= self._windows(keys, offsets, frames, episodes)
        rows: dict[str, Sequence[Any]] = {
            key: values.tolist() if values.dtype == object else torch.from_numpy(values).unbind()
            for key, values in columns.items()
        }
        rows[_TASK] = tasks
        items = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        if self._image_transforms is not None:
            for item in items:
                item.update((key, self._image_transforms(item[key])) for key in self._colours)
        return items

    def _checked(self, indices: Sequence[int]) -> Numbers:
        given, count = np.fromiter(map(operator.index, indices), np.int64), self.num_frames
        if len(wrong := given[(given < -count) | (given >= count)]):
            raise IndexError(f"there is no frame {wrong[0]} in a dataset of {count}")
        return given % count

    def _locate(self, indices: Numbers) -> tuple[Numbers, Numbers]:
        """The frames' numbers in the whole table, and their episodes."""
        places = self._chosen_ends.searchsorted(indices, "right")
        episodes = self._chosen[places]
        return indices - self._chosen_ends[places] + self._ends[episodes], episodes

    def _windows(
        self, keys: list[str], offsets: tuple[int, ...], frames: Numbers, episodes: Numbers
    ) -> dict[str, NDArray[Any]]:
        wanted = frames[:, None] + offsets
        within = wanted.clip(self._starts[episodes, None], self._ends[episodes, None] - 1)
        columns = self._values(keys, within.ravel(), episodes.repeat(len(offsets)))
        for key in keys:
            # LeRobot drops the axis of a video's window of one.
            if len(offsets) > 1 or key not in self._videos:
                columns[key] = columns[key].reshape(*wanted.shape, *columns[key].shape[1:])
            columns[f"{key}_is_pad"] = wanted != within
        return columns

    def _values(
        self, keys: list[str], frames: Numbers, episodes: Numbers
    ) -> dict[str, NDArray[Any]]:
        stored = self._source.read(frames, [self._fields[k] for k in keys if k in self._fields])
        return {
            key: self._convert(key, stored[self._fields[key]])
            if key in self._fields
            else self._derive(key, frames, episodes)
            for key in keys
        }

    def _derive(self, key: str, frames: Numbers, episodes: Numbers) -> NDArray[Any]:
        if key == "index":
            return frames
        if key == "episode_index":
            return episodes
        if key == _TASK_INDEX:
            return self._episodes_tasks[episodes]
        positions = frames - self._starts[episodes]
        return positions if key == "frame_index" else (positions / self._fps).astype(np.float32)

    def _convert(self, key: str, values: NDArray[Any]) -> NDArray[Any]:
        if key in self._kept:
            return values
        if key in self._divisors:
            scaled: NDArray[Any] = np.divide(values, self._divisors[key], dtype=np.float32)
            return scaled
        if key == _TASK_INDEX:
            return np.array([self._task_indexes[text] for text in values], np.int64)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        # LeRobot makes its tensors from Python's numbers.
        kind = "f" if key == "timestamp" else values.dtype.kind
        dtype = {"f": np.float32, "i": np.int64, "u": np.int64}.get(kind, values.dtype)
        return values.astype(dtype, copy=False)


def _group(
    meta: LeRobotDatasetMetadata, delta_timestamps: dict[str, list[float]], tolerance_s: float
) -> dict[tuple[int, ...] | None, list[str]]:
    """The keys that have each window, or none."""
    numeric = [key for key, feature in meta.features.items() if feature["dtype"] != "string"]
    for key, seconds in delta_timestamps.items():
        if key not in numeric:
            raise InvalidInputError(f"delta_timestamps names {key!r}; choose from {numeric}")
        if not len(seconds):
            raise InvalidInputError(f"delta_timestamps has no times for {key!r}; leave it out")
    check_delta_timestamps(delta_timestamps, meta.fps, tolerance_s)
    # An item's task is that of its own frame, whatever the window.
    plain = [key for key in meta.features if key not in delta_timestamps or key == _TASK_INDEX]
    groups: dict[tuple[int, ...] | None, list[str]] = {None: plain}
    for key, offsets in get_delta_indices(delta_timestamps, meta.fps).items():
        groups.setdefault(tuple(offsets), []).append(key)
    return groups


DATASET_READER = Reader


def localize_root(_repo_id: str | None, root: str | Path, *_: Any, **__: Any) -> NoReturn:
    """LeRobot asks every storage format about a remote root."""
    raise FileNotFoundError(f"{root} is not a local replaydb file")
