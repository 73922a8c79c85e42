from collections.abc import Iterable, Mapping
from enum import Enum
from os import PathLike
from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._batch import Batch
from .._errors import InvalidInputError
from .._records import Field, ImportSummary
from ._ids import Ids, route, to_ids
from ._import import import_dataset
from ._limiter import Deadline, Limiter
from ._link import Calls, Link
from ._merge import merge
from ._sampler import Sampler
from ._shard import Lacks, Reply
from ._values import (
    count_rows,
    map_fields,
    portable,
    take_positions,
    take_rows,
    to_array,
    to_priorities,
    whole,
)


class Table:
    """One table over all shards, with the calls of `replaydb.Table`.

    Of n shards, stream s is on shard `s % n`. A write is sent once: if its shard is down or dies
    meanwhile, it raises `DisconnectedError` when the shard is back.
    """

    def __init__(self, link: Link, name: str, capacity: int | None, limiter: Limiter) -> None:
        self._link, self._limiter = link, limiter
        self.name, self.capacity = name, capacity

    @property
    def schema(self) -> dict[str, Field] | None:
        """Each field's dtype and shape, or `None` before the first write."""
        return next(filter(None, self._link.ask_all("attribute", self.name, "schema")), None)

    @property
    def num_episodes(self) -> int:
        """The number of episodes that have a live step."""
        return sum(self._link.ask_all("attribute", self.name, "num_episodes"))

    def __len__(self) -> int:
        return sum(self._link.ask_all("on_table", self.name, "__len__", (), {}))

    def add(
        self,
        step: Mapping[str, Any],
        *,
        priority: SupportsFloat | None = None,
        stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> int:
        """Writes one step and returns its id."""
        return int(
            self._add("add", map_fields(step), 1, stream, timeout, priority=portable(priority))[0]
        )

    def extend(
        self,
        steps: Mapping[str, Any],
        *,
        priorities: ArrayLike | None = None,
        stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> Ids:
        """Writes consecutive steps, all or none, and returns their ids."""
        steps = map_fields(steps)
        rows = count_rows(steps)
        checked = None if priorities is None else to_priorities(priorities, rows)
        if not rows:
            return np.zeros(0, np.uint64)
        return self._add("extend", steps, rows, stream, timeout, priorities=checked)

    def add_vector(
        self,
        steps: Mapping[str, Any],
        *,
        autoreset: str | Enum,
        priorities: ArrayLike | None = None,
        where: ArrayLike | None = None,
        first_stream: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> Ids:
        """Writes row i to stream `first_stream + i`, and returns the ids of the rows stored.

        If it raises, rows other than the one at fault may have been stored.
        """
        steps, first = map_fields(steps), whole("first_stream", first_stream)
        rows, shards = count_rows(steps), len(self._link)
        mode = autoreset.name.lower() if isinstance(autoreset, Enum) else autoreset
        per_row: dict[str, NDArray[Any]] = {}
        if priorities is not None:
            per_row["priorities"] = to_priorities(priorities, rows)
        if where is not None:
            mask = to_array("where", where)
            if mask.dtype != bool or mask.size != rows:
                raise InvalidInputError(f"where must be {rows} booleans, one for each row")
            per_row["where"] = mask.ravel()
        self._admit(int(per_row["where"].sum()) if "where" in per_row else rows, timeout)

        calls = {}
        for row in range(min(rows, shards)):
            stream, shard = divmod(first + row, shards)
            part = slice(row, None, shards)
            calls[shard] = (
                self.name,
                take_rows(steps, part),
                take_rows(per_row, part),
                stream,
                mode,
            )
        ids, is_stored = np.zeros(rows, np.uint64), np.zeros(rows, bool)
        for shard, reply in self._store("add_vector", calls, "extend", steps).items():
            stored, local_ids = reply.value
            positions = (shard - first) % shards + stored * shards
            ids[positions] = self._link.hand_over(shard, reply.epoch, local_ids)
            is_stored[positions] = True
        return ids[is_stored]

    def end_episode(
        self, stream: SupportsIndex = 0, *, attributes: Mapping[str, Any] | None = None
    ) -> None:
        """Cuts the stream's open episode, if it has one."""
        self._write("end_episode", (), stream, attributes=attributes)

    def discard_episode(self, stream: SupportsIndex = 0) -> int:
        """Removes the stream's open episode, if it has one, and returns how many steps that was."""
        return int(self._write("discard_episode", (), stream)[1].value)

    def import_dataset(self, *sources: str | PathLike[str], **options: Any) -> ImportSummary:
        """Spreads files or folders, which every shard must be able to read, over the shards.

        Each shard imports all of its sources or none. One that any shard already has is skipped.
        """
        return import_dataset(self._link, self.name, sources, options)

    def ids(self) -> Ids:
        """The ids of the live steps, shard by shard, and oldest first within each."""
        calls: Calls = dict.fromkeys(range(len(self._link)), (self.name, "ids", (), {}))
        replies = self._link.call("on_table", calls).items()
        return np.concatenate([self._link.hand_over(n, one.epoch, one.value) for n, one in replies])

    def get(
        self, ids: ArrayLike, *, fields: Iterable[str] | None = None, **options: Any
    ) -> Batch[NDArray[Any]]:
        """The stored fields of live steps, or only `fields`, with an embedded table's options."""
        given = to_ids(ids)
        if given.ndim > 1:
            raise InvalidInputError(f"ids must have one axis, not {given.ndim}")
        options["fields"] = fields if fields is None or isinstance(fields, str) else list(fields)
        routes = route(given, len(self._link))
        if not routes:
            schemas = self._link.ask_all("attribute", self.name, "schema")
            shard = next((shard for shard, schema in enumerate(schemas) if schema), 0)
            empty = self._link.ask(shard, "on_table", self.name, "get", (given,), options)
            return merge({shard: empty}, np.zeros(0, np.intp))
        calls = {shard: (self.name, "get", (part.ids,), options) for shard, part in routes.items()}
        parts = {shard: reply.value for shard, reply in self._link.call("on_table", calls).items()}
        return merge(parts, np.concatenate([part.positions for part in routes.values()]))

    def update(self, ids: ArrayLike, values: Mapping[str, Any]) -> int:
        """Overwrites mutable fields, and returns how many of the ids were live."""
        given = to_ids(ids)
        routes = route(given, len(self._link))
        parts = {
            n: (take_positions(values, given.shape, one.positions),) for n, one in routes.items()
        }
        return self._link.update("update", self.name, routes, parts)

    @overload
    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, wait: Literal[True] = True
    ) -> int: ...

    @overload
    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, wait: Literal[False]
    ) -> None: ...

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, wait: bool = True
    ) -> int | None:
        """Sends each priority to its id's shard, and returns how many of the ids were live.

        Ids from before their shard's crash or restore raise `StaleIdsError`. With `wait=False` it
        returns at once, and the priorities go before this handle's next call, or within a tenth
        of a second. The next `commit` raises if they were lost.
        """
        given = to_ids(ids)
        routes, values = route(given, len(self._link)), to_priorities(priorities, given.size)
        largest = float(values.max(initial=0))
        parts = {shard: (values[part.positions], largest) for shard, part in routes.items()}
        if wait:
            return self._link.update("update_priorities", self.name, routes, parts)
        self._link.hold_priorities(self.name, routes, parts)
        return None

    def sampler(self, name: str | None = None, **options: Any) -> Sampler:
        """Makes a "uniform" or "prioritized" sampler, with `replaydb.Table.sampler`'s options."""
        return Sampler(self._link, self._limiter, name, options)

    def _admit(self, rows: int, timeout: float | None) -> None:
        self._limiter.admit(self._link, rows, Deadline(timeout), is_write=True)

    def _add(
        self,
        method: str,
        steps: dict[str, Any],
        rows: int,
        stream: SupportsIndex,
        timeout: float | None,
        **options: Any,
    ) -> Ids:
        self._admit(rows, timeout)
        shard, reply = self._write(method, (steps,), stream, **options)
        return self._link.hand_over(shard, reply.epoch, np.array(reply.value, np.uint64, ndmin=1))

    def _write(
        self, method: str, arguments: tuple[Any, ...], stream: SupportsIndex, **options: Any
    ) -> tuple[int, Reply]:
        options["stream"], shard = divmod(whole("stream", stream), len(self._link))
        calls = {shard: (self.name, method, arguments, options)}
        return shard, self._store("on_table", calls, method, *arguments)[shard]

    def _store(self, call: str, calls: Calls, *write: Any) -> dict[int, Reply]:
        """`write` is a method and its steps, which set the schema if they are the table's first."""
        replies = self._link.call(call, calls, is_write=True, repeats=False)
        if unready := {n: calls[n] for n, one in replies.items() if one.value is Lacks.SCHEMA}:
            schema = self.schema or self._link.ask(0, "settle_schema", self.name, *write)
            self._link.call("make_table", dict.fromkeys(unready, (self.name, {"schema": schema})))
            replies |= self._store(call, unready, *write)
        return replies

    def __repr__(self) -> str:
        return f"<replaydb.ray.Table {self.name!r} of {len(self._link)} shards>"
