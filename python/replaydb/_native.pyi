from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import Buffer, Self

from ._batch import Batch
from ._goals import Goal
from ._limiters import MinSize, Queue, SampleToInsertRatio, Stack
from ._records import (
    Checkpoint,
    Episode,
    Episodes,
    ExportSummary,
    Field,
    Findings,
    ImportSummary,
    Statistics,
)

__all__ = [
    "VERSION",
    "Batches",
    "Database",
    "Mix",
    "Sampler",
    "Scan",
    "Table",
    "checkpoint_state",
    "close_inherited_files",
    "connect",
    "default_cache_bytes",
    "episode_stream",
    "file_birth",
    "is_address",
    "look_for_ffmpeg_in",
    "mix",
    "open",
    "run_command",
    "salvage",
    "sync",
    "verify",
]

_Path: TypeAlias = str | PathLike[str]
_Count: TypeAlias = SupportsIndex | float
_Episodes: TypeAlias = Iterable[SupportsIndex | Episode]
_Order: TypeAlias = Literal["fifo", "lifo", "max_heap", "min_heap"]
_Size: TypeAlias = Sequence[SupportsIndex]
_Arrays: TypeAlias = Batch[NDArray[Any]]

VERSION: str

def open(
    path: _Path,
    *,
    readonly: bool = False,
    cache_bytes: _Count | None = None,
    commit_interval: float | None = 1.0,
    threads: int | None = None,
    keep_open: bool = False,
    checkpoint: str | None = None,
) -> Database: ...
def connect(
    address: str,
    *,
    token: str | None = None,
    ca_file: _Path | None = None,
    timeout: float = 30.0,
    write_batch: _Count | None = None,
) -> Database: ...
def mix(shares: Mapping[Sampler, float]) -> Mix: ...
def verify(path: _Path) -> Findings: ...
def salvage(path: _Path, out: _Path) -> Findings: ...
def run_command(program: list[str], words: list[str]) -> int: ...
def file_birth(path: _Path) -> int | None: ...
def sync(path: _Path) -> None: ...
def is_address(text: str) -> bool: ...
def default_cache_bytes() -> int: ...
def look_for_ffmpeg_in(folder: _Path) -> None: ...
def close_inherited_files() -> None: ...
def checkpoint_state(place: Path | Database, listed: str) -> bytes: ...
def episode_stream(entries: Sequence[Episode]) -> object: ...

@final
class Scan:
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...

@final
class Database:
    @property
    def path(self) -> Path: ...
    @property
    def address(self) -> str | None: ...
    @property
    def epoch(self) -> int: ...
    def table(
        self,
        name: str = "default",
        *,
        capacity: _Count | None = None,
        schema: Mapping[str, Any] | None = None,
        mutable: Iterable[str] | None = None,
        images: Mapping[str, Literal["jpeg", "png"]] | None = None,
        on_discontinuity: Literal["error", "split"] | None = None,
        default_priority: Literal["largest_seen", "largest_live"] | None = None,
        remover: Literal["uniform", "prioritized"] | _Order | None = None,
        remover_alpha: float | None = None,
        rate_limiter: MinSize | SampleToInsertRatio | Queue | Stack | None = None,
        max_times_sampled: _Count | None = None,
    ) -> Table: ...
    def attach(self, path: _Path, *, table: str = "default", name: str | None = None) -> Table: ...
    def tables(self) -> list[Table]: ...
    def rename_table(self, old: str, new: str) -> None: ...
    def delete_table(self, name: str) -> None: ...
    @property
    def _checkpoint(self) -> str | None: ...
    @property
    def _is_read_only(self) -> bool: ...
    @property
    def _connection(self) -> dict[str, Any] | None: ...
    def metrics(self) -> dict[str, Any]: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...
    def checkpoint(
        self, name: str, state: Buffer = b"", *, keep_last: int | None = None
    ) -> None: ...
    def checkpoints(self) -> list[Checkpoint]: ...
    def delete_checkpoint(self, name: str) -> None: ...
    def restore(
        self,
        name: str | None = None,
        *,
        tables: Iterable[str] | None = None,
        keep_open: bool = False,
    ) -> bytes: ...
    def _checkpoint_outside_run(self, name: str, state: bytes) -> None: ...
    def _resume_from(self, name: str | None, keep_open: bool) -> tuple[bytes | None, list[str]]: ...
    def _resume_point(self) -> str | None: ...
    def undo_restore(self) -> None: ...
    def resume(self, *, keep_open: bool = False) -> bytes | None: ...
    def report(self, path: _Path, *, table: str | None = None, overwrite: bool = False) -> None: ...
    def backup(
        self, path: _Path, *, checkpoint: str | None = None, overwrite: bool = False
    ) -> None: ...
    def compact(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, _kind: object, exception: object, _traceback: object, /) -> None: ...
    def _abandon_run(self) -> None: ...
    def _has_others_imports_since(self, checkpoint: str, table: str) -> bool: ...

@final
class Table:
    @property
    def database(self) -> Database: ...
    @property
    def name(self) -> str: ...
    @property
    def capacity(self) -> int | None: ...
    @property
    def source(self) -> Path | None: ...
    @property
    def schema(self) -> dict[str, Field] | None: ...
    @property
    def attributes(self) -> dict[str, Any]: ...
    @property
    def num_episodes(self) -> int: ...
    def __len__(self) -> int: ...
    def add(
        self,
        step: Mapping[str, Any],
        *,
        priority: SupportsFloat | None = None,
        stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> int: ...
    def extend(
        self,
        steps: Mapping[str, Any],
        *,
        priorities: ArrayLike | None = None,
        stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> NDArray[np.uint64]: ...
    def add_vector(
        self,
        steps: Mapping[str, Any],
        *,
        autoreset: Literal["next_step", "same_step", "disabled"] | Enum,
        priorities: ArrayLike | None = None,
        where: ArrayLike | None = None,
        first_stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> NDArray[np.uint64]: ...
    def end_episode(
        self, stream: SupportsIndex = 0, *, attributes: Mapping[str, Any] | None = None
    ) -> None: ...
    def discard_episode(self, stream: SupportsIndex = 0) -> int: ...
    def _recorded_steps(self) -> int: ...
    def _lerobot_meta(self, fps: float | None) -> list[tuple[str, bytes]]: ...
    def _splitting(self) -> Table: ...
    def clear(self) -> None: ...
    def remove(self, ids: ArrayLike) -> int: ...
    def remove_episodes(self, episodes: _Episodes) -> int: ...
    def set_attributes(
        self, episode: SupportsIndex | Episode | None, attributes: Mapping[str, Any]
    ) -> None: ...
    def resize(self, capacity: _Count | None) -> int: ...
    def set_rate_limiter(
        self, limiter: MinSize | SampleToInsertRatio | Queue | Stack | None
    ) -> None: ...
    def add_field(self, name: str, default: Any, *, mutable: bool = True) -> None: ...
    def drop_field(self, name: str) -> None: ...
    def make_mutable(self, name: str) -> None: ...
    def copy_from(
        self,
        source: Table,
        *,
        episodes: _Episodes | None = None,
        fields: Iterable[str] | None = None,
    ) -> int: ...
    def scan(
        self, *, fields: Iterable[str] | None = None, episodes: _Episodes | None = None
    ) -> Scan: ...
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...
    def priorities(self, ids: ArrayLike) -> NDArray[np.float32]: ...
    def locate(self, ids: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
    def import_dataset(
        self,
        *sources: _Path,
        format: str | None = None,
        threads: int | None = None,
        again: bool = False,
        dry_run: bool = False,
        fields: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        from_table: str | None = None,
        episodes: _Episodes | None = None,
        rename: Mapping[str, str] | None = None,
        cast: Mapping[str, DTypeLike] | None = None,
        priority: str | None = None,
        max_episodes: _Count | None = None,
        episode_column: str | None = None,
        step_limit: _Count | None = None,
        join: bool = False,
        axes: Literal["step", "episode,time", "env,time", "time,episode", "time,env"] | None = None,
        columns: Iterable[str] | None = None,
        split: Iterable[str] | None = None,
        last_row: Literal["final", "step"] | None = None,
        done: Literal["terminated", "truncated"] | None = None,
        realign: bool | None = None,
        follow_links: bool = False,
        decode_images: bool = False,
        jpeg_quality: int | None = None,
        resize: _Size | Mapping[str, _Size] | None = None,
    ) -> ImportSummary: ...
    def export(
        self,
        path: _Path,
        *,
        format: Literal["d4rl", "npz", "minari", "lerobot", "parquet"] | None = None,
        overwrite: bool = False,
        fps: float | None = None,
    ) -> ExportSummary: ...
    def ids(self) -> NDArray[np.uint64]: ...
    def get(
        self,
        ids: ArrayLike,
        *,
        fields: Iterable[str] | None = None,
        windows: Mapping[str, Iterable[SupportsIndex]] | None = None,
        window_pad: Literal["edge", "zero"] | None = None,
        resize: Mapping[str, _Size] | None = None,
        channels_first: bool | None = None,
    ) -> _Arrays: ...
    def episode(self, id: SupportsIndex, *, fields: Iterable[str] | None = None) -> _Arrays: ...
    def episodes(self) -> Episodes: ...
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int: ...
    def statistics(
        self,
        fields: Iterable[str] | None = None,
        *,
        episodes: _Episodes | None = None,
        quantiles: Sequence[float] | None = None,
        by_channel: bool = False,
    ) -> dict[str, Statistics]: ...
    def update(self, ids: ArrayLike, values: Mapping[str, Any]) -> int: ...
    def sampler(
        self,
        name: str | None = None,
        *,
        strategy: Literal["uniform", "prioritized", "shuffled"] | _Order = "uniform",
        seed: SupportsIndex | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        epsilon: float | None = None,
        slice_length: int | None = None,
        slice_by: Literal["start", "episode"] | None = None,
        stride: int | None = None,
        pad: bool = False,
        across_episodes: bool = False,
        whole_episodes: bool = False,
        windows: Mapping[str, Iterable[SupportsIndex]] | None = None,
        window_pad: Literal["edge", "zero"] | None = None,
        episodes: _Episodes | None = None,
        ended_only: bool = False,
        n_step: int | None = None,
        gamma: float | None = None,
        sum_rewards: bool | None = None,
        frame_stack: int | None = None,
        frame_pad: Literal["repeat", "zero"] | None = None,
        fields: Iterable[str] | None = None,
        resize: Mapping[str, _Size] | None = None,
        channels_first: bool = False,
        hindsight: Literal["future", "final", "episode"] | None = None,
        compute_reward: Callable[[NDArray[Any], NDArray[Any], _Arrays], ArrayLike] | None = None,
        hindsight_share: float | None = None,
        goal_fields: tuple[str, str] | None = None,
        goals: Mapping[str, Goal] | None = None,
    ) -> Sampler: ...

@final
class Sampler:
    beta: float
    @property
    def table(self) -> Table: ...
    @property
    def num_eligible(self) -> int: ...
    def _is_limited(self) -> bool: ...
    def _masses(self) -> tuple[int, float, float]: ...
    def sample(self, n: _Count, *, timeout: float | None = None) -> _Arrays: ...
    def batches(self, n: _Count, *, prefetch: int = 2, exact: bool = True) -> Batches: ...

@final
class Mix:
    def sample(self, n: _Count, *, timeout: float | None = None) -> _Arrays: ...
    def batches(self, n: _Count, *, prefetch: int = 2, exact: bool = True) -> Batches: ...
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int: ...

@final
class Batches:
    def __iter__(self) -> Self: ...
    def __next__(self) -> _Arrays: ...
