"""Which node each shard runs on: the one that has its file, if it has been made.

Ray restarts an actor on any node that fits, so each one's options must name just one.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    GetTimeoutError,
    NodeDiedError,
    TaskUnschedulableError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._errors import DisconnectedError, InvalidInputError, MissingFileError

_PLACING_OPTIONS = {"accelerator_type", "label_selector", "resources", "scheduling_strategy"}
# Ray would wait for ever for a node with room.
PATIENCE_SECONDS = 60.0


class _Sighting(NamedTuple):
    inode: int
    size: int
    modified: float

    def is_same_file(self, other: "_Sighting") -> bool:
        """A shared file system may number it differently on each node, or it may be in use."""
        is_in_use = self.inode == other.inode and abs(self.modified - other.modified) < 60
        return is_in_use or self[1:] == other[1:]


def _sight(file: Path) -> _Sighting | None:
    try:
        found = file.stat()
    except OSError:
        return None
    return _Sighting(found.st_ino, found.st_size, found.st_mtime)


def _look(files: list[Path]) -> tuple[str, list[_Sighting | None]]:
    return ray.get_runtime_context().get_node_id(), [_sight(file) for file in files]


def _pinned_to(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def await_start(future: Any, shard: int, file: Path) -> Any:
    try:
        return ray.get(future, timeout=PATIENCE_SECONDS)
    except (GetTimeoutError, ActorUnschedulableError, TaskUnschedulableError) as cause:
        raise DisconnectedError(
            f"{file}: no node that is up has room for shard {shard}; start its node, or change "
            "its actor_options"
        ) from cause


def missing(shard: int, file: Path, remedy: str = "put the file back") -> MissingFileError:
    return MissingFileError(
        f"{file}: shard {shard} is on no node that is up; start its node, or {remedy}"
    )


class Placement:
    """What the nodes that are up have of `files`."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._look: Any = ray.remote(num_cpus=0)(_look)
        known: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
        self._nodes = {node["NodeID"]: node for node in known if node["Alive"]}
        looks = [self._look.options(**_pinned_to(n)).remote(files) for n in sorted(self._nodes)]
        seen = []
        for look in looks:
            # Ray takes a node that has just died for alive, for up to half a minute.
            with contextlib.suppress(NodeDiedError, TaskUnschedulableError):
                seen.append(ray.get(look))
        self._nodes = {node: self._nodes[node] for node, _ in seen}
        self._holders = [
            {node: has[shard] for node, has in seen if has[shard]} for shard in range(len(files))
        ]

    def is_found(self, shard: int) -> bool:
        return bool(self._holders[shard])

    def options(self, shard: int, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**given, **_pinned_to(self._node(shard, given))}

    def _node(self, shard: int, given: Mapping[str, Any]) -> str:
        file, holders = self._files[shard], self._holders[shard]
        if hasattr(given.get("scheduling_strategy"), "placement_group"):
            raise InvalidInputError("a placement group could move a shard away from its file")
        placing = {name: given[name] for name in _PLACING_OPTIONS.intersection(given)}
        if placing.keys() - {"resources"} or (placing and not holders):
            # One that stays pending is left so: `ray.cancel` can abort the process.
            fitting = [await_start(self._look.options(**placing).remote([]), shard, file)[0]]
        else:
            wanted = placing.get("resources") or {}
            fitting = [node for node in sorted(self._nodes) if self._has(node, wanted)]
        if holders:
            fitting = [node for node in fitting if node in holders]
        if not fitting:
            raise MissingFileError(
                f"{file}: shard {shard} is on {self._names(list(holders))}, but its actor_options "
                "choose no such node; change them, or move the file"
            )
        if holders and not all(holders[node].is_same_file(holders[fitting[0]]) for node in fitting):
            raise InvalidInputError(
                f"{file}: there are different files for shard {shard} on {self._names(fitting)}; "
                "choose the node in its actor_options, or move the wrong one away"
            )
        return str(fitting[shard % len(fitting)])

    def _has(self, node: str, resources: Mapping[str, float]) -> bool:
        has = self._nodes[node]["Resources"]
        return all(has.get(name, 0) >= amount for name, amount in resources.items())

    def _names(self, nodes: list[str]) -> str:
        return " and ".join(f"{self._nodes[n]['NodeManagerHostname']} ({n[:8]})" for n in nodes)


def _signpost(file: Path) -> Path:
    return file.with_name(f"{file.name}.elsewhere")


def leave_signposts(files: list[Path]) -> None:
    """If all shards are on other nodes, only these tell a database that is down from a new one."""
    for file in files:
        with contextlib.suppress(OSError):
            if not file.exists() and not _signpost(file).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                _signpost(file).write_text("This shard's file is on another node.\n")


def check_signposts(files: list[Path]) -> None:
    for shard, file in enumerate(files):
        if _sight(_signpost(file)):
            raise missing(shard, file, f"for a new database delete {_signpost(file)} and its like")
