"""Starts each shard on the node that has its file, and checks that the files belong together."""

import contextlib
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._errors import Error, InvalidInputError, MissingFileError
from ._database import Database
from ._ids import MAX_SHARDS
from ._link import Link
from ._shard import Shard
from ._values import whole

_Path = str | os.PathLike[str]
_Options = Mapping[str, Any]

_PLACING_OPTIONS = {"accelerator_type", "label_selector", "resources", "scheduling_strategy"}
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
    link = Link([], [])
    try:
        for file, placed in zip(files, _place(files, actor_options), strict=True):
            settings = {"num_cpus": 0} | placed | _FIXED_OPTIONS
            link.actors.append(actor.options(**settings).remote(file, options))
        identities = _identities(files, link.ask_all("identify"))
        replies = link.call("mark", {shard: (one,) for shard, one in enumerate(identities)})
    except BaseException as error:
        if isinstance(error, Error):
            # Frees the files now, so that a corrected call finds them unlocked.
            with contextlib.suppress(Error):
                link.ask_all("close")
        for started in link.actors:
            ray.kill(started)
        raise
    return Database(Link(link.actors, [reply.epoch for reply in replies.values()]), is_owner=True)


def _files(paths: _Path | Sequence[_Path], shards: int | None) -> list[Path]:
    is_folder = isinstance(paths, str | os.PathLike)
    if shards is None and is_folder:
        raise InvalidInputError("a folder needs the number of shards")
    listed = [] if isinstance(paths, str | os.PathLike) else list(paths)
    count = whole("shards", len(listed) if shards is None else shards, least=1)
    if count > MAX_SHARDS:
        raise InvalidInputError(f"{count} shards are over the limit of {MAX_SHARDS}")
    if isinstance(paths, str | os.PathLike):
        listed = [Path(paths, f"shard-{shard}.replay") for shard in range(count)]
    files = [Path(path).absolute() for path in listed]
    if not len(set(files)) == len(files) == count:
        raise InvalidInputError(f"{count} shards need as many different paths, not {listed}")
    return files


def _look(files: list[Path]) -> tuple[str, list[bool]]:
    return ray.get_runtime_context().get_node_id(), [file.exists() for file in files]


def _place(files: list[Path], actor_options: Sequence[_Options]) -> list[dict[str, Any]]:
    """Ray restarts an actor on any node that fits, so each one's options must name just one."""
    look: Any = ray.remote(num_cpus=0)(_look)
    nodes = []
    if any(_PLACING_OPTIONS.isdisjoint(given) for given in actor_options):
        alive = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
        nodes = ray.get([look.options(**_pinned_to(node)).remote(files) for node in alive])
    placed = []
    for shard, given in enumerate(actor_options):
        if hasattr(given.get("scheduling_strategy"), "placement_group"):
            raise InvalidInputError("a placement group could move a shard away from its file")
        if placing := {name: given[name] for name in _PLACING_OPTIONS.intersection(given)}:
            node = ray.get(look.options(**placing).remote([]))[0]
        else:
            fitting = [node for node, has in nodes if has[shard]] or [node for node, _ in nodes]
            node = fitting[shard % len(fitting)]
        placed.append({**given, **_pinned_to(node)})
    return placed


def _pinned_to(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _identities(files: list[Path], found: list[tuple[str | None, bool]]) -> list[str]:
    """What each file must say that it is. One may say nothing only if the database is unused."""
    marks = [mark for mark, _ in found if mark is not None]
    database = marks[0].split()[-1] if marks else uuid.uuid4().hex
    identities = [f"{shard} of {len(files)} in {database}" for shard in range(len(files))]
    for file, identity, (mark, has_tables) in zip(files, identities, found, strict=True):
        if mark is None and has_tables:
            raise InvalidInputError(f"{file}: it is a database of its own, not a shard")
        if mark not in (None, identity):
            raise InvalidInputError(f"{file}: it is shard {mark}, but was given as {identity}")
    if any(has_tables for _, has_tables in found):
        for file, (mark, _) in zip(files, found, strict=True):
            if mark is None:
                raise MissingFileError(f"{file}: this shard is missing, or is on another node")
    return identities
