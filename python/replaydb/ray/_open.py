"""Starts each shard on the node that has its file, and checks that the files belong together."""

import atexit
import contextlib
import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from .. import _native
from .._errors import Error, InvalidInputError, StorageError
from .._lifetime import uncaught_exception
from ._database import Database
from ._ids import MAX_SHARDS
from ._link import Link
from ._placement import Placement, await_start, check_signposts, leave_signposts, missing
from ._shard import Shard
from ._values import whole

_Path = str | os.PathLike[str]
_Options = Mapping[str, Any]

# Recording each call for Ray's dashboard adds to its cost.
_USUAL_OPTIONS = {"num_cpus": 0, "enable_task_events": False}
_FIXED_OPTIONS = {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": 8}
# Each side that waits for a limiter has threads of its own, so that it holds up no others.
_WAITING_THREADS = 32


def open(
    paths: _Path | Sequence[_Path],
    *,
    shards: int | None = None,
    actor_options: _Options | Sequence[_Options] | None = None,
    readonly: bool = False,
    cache_bytes: float | None = None,
    commit_interval: float | None = 1.0,
    threads: int | None = None,
    keep_open: bool = False,
) -> Database:
    """Opens or creates a database of several files, each in a Ray actor.

    `paths` is a folder for so many `shards`, or each shard's file. A shard runs on a node that has
    its file, and new ones are dealt out over the nodes. `actor_options`, for all shards or for
    each, are Ray's, and can choose the node instead. The other options are those of
    `replaydb.open`, and apply to each shard.
    """
    files = _files(paths, shards)
    if actor_options is None or isinstance(actor_options, Mapping):
        actor_options = [actor_options or {}] * len(files)
    if len(actor_options) != len(files):
        raise InvalidInputError(
            f"there are {len(actor_options)} actor_options for {len(files)} shards"
        )
    if fixed := sorted({name for given in actor_options for name in given} & set(_FIXED_OPTIONS)):
        raise InvalidInputError(f"actor_options cannot set {fixed}, which replaydb relies on")
    if not ray.is_initialized():
        raise InvalidInputError("call ray.init before replaydb.ray.open")
    options = {
        "readonly": readonly,
        "cache_bytes": cache_bytes,
        "commit_interval": commit_interval,
        "threads": threads,
        "keep_open": keep_open,
    }
    sides = dict.fromkeys(["writers", "samplers"], _WAITING_THREADS)
    groups: dict[str, Any] = {"concurrency_groups": sides}
    actor: Any = ray.remote(**groups)(Shard)
    link, placement = Link([], []), Placement(files)
    started: dict[int, Any] = {}
    found: dict[int, tuple[str | None, bool]] = {}

    def start(shards: list[int]) -> None:
        for shard in shards:
            settings = placement.options(shard, actor_options[shard]) | _FIXED_OPTIONS
            started[shard] = actor.options(**_USUAL_OPTIONS | settings).remote(
                files[shard], options
            )
        for shard in shards:
            ready = started[shard].__ray_ready__.options(max_task_retries=1).remote()
            await_start(ready, shard, files[shard])
            link.actors[shard] = started[shard]
        replies = link.call("identify", dict.fromkeys(shards, ()))
        found.update({shard: reply.value for shard, reply in replies.items()})

    link.actors = [None] * len(files)
    absent = [shard for shard in range(len(files)) if not placement.is_found(shard)]
    try:
        # Those that exist say whether the others may be made.
        start([shard for shard in range(len(files)) if shard not in absent])
        identities = _identities(files, found)
        if not found:
            check_signposts(files)
        start(absent)
        replies = link.call("mark", {shard: (one,) for shard, one in enumerate(identities)})
    except BaseException as error:
        if isinstance(error, Error):
            # Frees the files now, so that a corrected call finds them unlocked.
            with contextlib.suppress(Error):
                link.call("close", {n: () for n, one in enumerate(link.actors) if one is not None})
        for one in started.values():
            ray.kill(one)
        raise
    if not readonly:
        leave_signposts(files)
    link = Link(link.actors, [reply.epoch for reply in replies.values()])
    _close_at_exit(link)
    return Database(link, is_owner=True)


def _close_at_exit(link: Link) -> None:
    """Otherwise the end of a script would lose its last writes, and count as the run's death."""
    held, started_in = weakref.ref(link), _job()

    def close() -> None:
        if (link := held()) is not None and ray.is_initialized() and _job() == started_in:
            Database(link, is_owner=True).__exit__(None, uncaught_exception(), None)

    atexit.register(close)


def _job() -> tuple[int, str]:
    return os.getpid(), ray.get_runtime_context().get_worker_id()


def _files(paths: _Path | Sequence[_Path], shards: int | None) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for path in listed:
        _refuse_address(os.fspath(path))
    if shards is None and isinstance(paths, str | os.PathLike):
        raise InvalidInputError("a folder needs the number of shards")
    count = whole("shards", len(listed) if shards is None else shards, least=1)
    if count > MAX_SHARDS:
        raise InvalidInputError(f"{count} shards are over the limit of {MAX_SHARDS}")
    if isinstance(paths, str | os.PathLike):
        listed = [Path(paths, f"shard-{shard}.replay") for shard in range(count)]
    files = [Path(path).absolute() for path in listed]
    if not len(set(files)) == len(files) == count:
        raise InvalidInputError(f"{count} shards need as many different paths, not {listed}")
    return files


def _refuse_address(path: str) -> None:
    if "://" in path:
        raise InvalidInputError(
            f"{path}: it is an address, not a path; a cluster's goes to `ray.init`, and a server's "
            "to `replaydb.connect`"
        )
    if not os.path.exists(path):
        # The library knows an address when it is given one, and to read it makes no file.
        with contextlib.suppress(StorageError):
            _native.open(path, readonly=True)


def _identities(files: list[Path], found: Mapping[int, tuple[str | None, bool]]) -> list[str]:
    """What each file must say that it is. One may say nothing only if the database is unused."""
    marks = [mark for mark, _ in found.values() if mark is not None]
    database = marks[0].split()[-1] if marks else uuid.uuid4().hex
    identities = [f"{shard} of {len(files)} in {database}" for shard in range(len(files))]
    for shard, (mark, has_tables) in found.items():
        if mark is None and has_tables:
            raise InvalidInputError(f"{files[shard]}: it is a database of its own, not a shard")
        if mark not in (None, identities[shard]):
            raise InvalidInputError(
                f"{files[shard]}: it is shard {mark}, but was given as {identities[shard]}"
            )
    if any(has_tables for _, has_tables in found.values()):
        for shard, file in enumerate(files):
            if shard not in found or found[shard][0] is None:
                raise missing(shard, file)
    return identities
