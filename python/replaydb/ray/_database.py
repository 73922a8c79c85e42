import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import ray

from .._errors import Error, InvalidInputError, ResumeWarning
from .._lifetime import is_failure
from .._limiters import MinSize, SampleToInsertRatio
from .._records import Checkpoint
from ._checkpoints import Checkpoints, check_name
from ._limiter import check_limiter, open_limiter
from ._link import Link
from ._shard import OWN_PREFIX, RATIO
from ._table import Table
from ._values import whole


class Database:
    """The shards of one database, from `replaydb.ray.open`.

    It can be pickled, as can its tables and samplers. Each copy is a handle of its own, whose
    `commit` answers for its own writes. The shards live until the original is closed, or the
    process that opened them ends.
    """

    def __init__(self, link: Link, is_owner: bool = False) -> None:
        self._link, self._is_owner = link, is_owner

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self._link,)

    @property
    def shards(self) -> int:
        """How many there are."""
        return len(self._link)

    def table(
        self,
        name: str = "default",
        *,
        capacity: float | None = None,
        schema: Mapping[str, Any] | None = None,
        mutable: Iterable[str] | None = None,
        images: Mapping[str, Literal["jpeg", "png"]] | None = None,
        on_discontinuity: Literal["error", "split"] | None = None,
        default_priority: Literal["largest_seen", "largest_live"] | None = None,
        remover: str | None = None,
        remover_alpha: float | None = None,
        rate_limiter: MinSize | SampleToInsertRatio | None = None,
        max_times_sampled: None = None,
    ) -> Table:
        """Gets a table, or creates it on every shard.

        `capacity` is divided evenly among the shards, and the `remover` works within each. The
        `rate_limiter` is that of the whole table.
        """
        link = self._link
        if name.startswith(OWN_PREFIX):
            raise InvalidInputError(f"table names that start with {OWN_PREFIX!r} are reserved")
        if max_times_sampled is not None:
            raise InvalidInputError(
                "a sharded table cannot have max_times_sampled: a batch that failed on one shard "
                "would have used up the steps of the others"
            )
        steps = None if capacity is None else whole("capacity", capacity, least=len(link))
        check_limiter(rate_limiter, steps)
        options = {
            "schema": schema,
            "mutable": mutable if mutable is None or isinstance(mutable, str) else list(mutable),
            "images": images,
            "on_discontinuity": on_discontinuity,
            "default_priority": default_priority,
            "remover": remover,
            "remover_alpha": remover_alpha,
        }
        names = link.ask_all("table_names")
        exists = [name in listed for listed in names]
        is_bare = steps is None and all(value is None for value in options.values())
        if is_bare and any(exists) and not all(exists):
            if any(
                link.ask(n, "attribute", name, "capacity") for n, has in enumerate(exists) if has
            ):
                raise InvalidInputError(f"only some shards have table {name!r}; give its settings")

        # The limiter comes first, so that no handle can get the table without it.
        limiter = open_limiter(link, name, rate_limiter, names[0], is_new=not any(exists))
        link.ask(0, "make_dice", name)
        calls = {}
        for shard in range(len(link)):
            share = None if steps is None else len(range(shard, steps, len(link)))
            calls[shard] = (name, options | {"capacity": share})
        shares = [reply.value for reply in link.call("make_table", calls).values()]
        return Table(link, name, None if None in shares else sum(shares), limiter)

    def tables(self) -> list[Table]:
        """Every table, oldest first."""
        names = self._link.ask(0, "table_names")
        return [self.table(name) for name in names if not name.startswith(OWN_PREFIX)]

    def metrics(self) -> dict[str, Any]:
        """Those of an embedded database, summed; and under "shards", each one's own."""
        return _merge_metrics(self._link.ask_all("on_database", "metrics"))

    def commit(self) -> None:
        """Makes every shard durable.

        Raises `DisconnectedError`, once, if a shard has restarted or been restored by another
        handle while it had writes that this handle had not committed.
        """
        self._link.commit()

    def close(self) -> None:
        """Commits. The handle that `open` returned also stops the shards; a copy does not."""
        link = self._link
        if link.is_closed:
            return
        try:
            try:
                link.commit()
            finally:
                if self._is_owner:
                    link.ask_all("close")
        finally:
            link.is_closed = True
            for actor in link.actors if self._is_owner else []:
                ray.kill(actor)

    def checkpoint(self, name: str, state: Any = b"", *, keep_last: int | None = None) -> None:
        """Commits, and keeps every shard's state under `name` with the trainer's own bytes.

        An older checkpoint of that name is deleted, as are all but the newest `keep_last` of those
        that were made with `keep_last`, but only once every shard has the new one.
        """
        keep_last = None if keep_last is None else whole("keep_last", keep_last, least=1)
        name, state = check_name(name), memoryview(state).tobytes()
        self._link.commit()
        Checkpoints(self._link).create(name, state, keep_last)

    def checkpoints(self) -> list[Checkpoint]:
        """Those that every shard has, oldest first."""
        return Checkpoints(self._link).listed()

    def delete_checkpoint(self, name: str) -> None:
        """Deletes a checkpoint, and frees what only it held."""
        Checkpoints(self._link).delete(check_name(name))

    def restore(
        self,
        name: str | None = None,
        *,
        tables: Iterable[str] | None = None,
        keep_open: bool = False,
    ) -> bytes:
        """Puts every shard back as it was at a checkpoint, and returns the trainer's bytes."""
        chosen = None if tables is None else (tables,) if isinstance(tables, str) else tuple(tables)
        return Checkpoints(self._link).restore(name, chosen, keep_open)

    def resume(self, *, keep_open: bool = False) -> bytes | None:
        """As `replaydb.Database.resume`. The run is this database with all its copies, and each
        shard leaves alone its part of a table that anyone else has changed in its file."""
        state, notices = Checkpoints(self._link).resume(keep_open)
        for notice in notices:
            warnings.warn(notice, ResumeWarning, stacklevel=2)
        return state

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, _kind: object, exception: object, _traceback: object) -> None:
        if is_failure(exception) and self._is_owner and not self._link.is_closed:
            # Whatever stops this stops the close too, which reports it.
            with suppress(Error):
                self._link.ask_all("on_database", "_abandon_run")
        self.close()

    def __repr__(self) -> str:
        return f"<replaydb.ray.Database of {self.shards} shards{', closed' * self._link.is_closed}>"


def _merge_metrics(shards: list[dict[str, Any]]) -> dict[str, Any]:
    for metrics in shards:
        stored = metrics["tables"]
        tables = {name: one for name, one in stored.items() if not name.startswith(OWN_PREFIX)}
        for name, table in tables.items():
            if counts := stored.get(RATIO + name):
                table |= {side: counts[side] for side in ("insert_waits", "sample_waits")}
        metrics["tables"] = tables
    return {**_sum(shards), "shards": shards}


def _sum(parts: list[Any]) -> Any:
    if not isinstance(parts[0], dict):
        return None if parts[0] is None else sum(parts)
    return {key: _sum([part[key] for part in parts if key in part]) for key in parts[0]}
