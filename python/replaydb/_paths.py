"""Where a table is, for opening it later, perhaps from another folder or process."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import (
    Database,
    InvalidInputError,
    MissingFileError,
    NotFoundError,
    Table,
    _native,
    connect,
    open,
)

# A file, a server's address, or an open table of either.
Source = Table | str | os.PathLike[str]


def absolute(path: str | os.PathLike[str]) -> Path:
    if not os.path.exists(path):
        # This refuses a server's address, which an absolute path would hide.
        with suppress(MissingFileError):
            open(path, readonly=True)
    return Path(path).absolute()


def address_of(source: Source) -> str | None:
    """`None` for a file. A Unix socket gets its absolute path."""
    if isinstance(source, Table):
        address = source.database.address
    else:
        address = source if isinstance(source, str) and _native.is_address(source) else None
    if address and address.startswith("unix:") and not address.startswith("unix:/"):
        return f"unix:{Path(address.removeprefix('unix:')).absolute()}"
    return address


def connection_of(source: Source) -> dict[str, Any]:
    """The keywords that a server's table was reached with."""
    return (source.database._connection or {}) if isinstance(source, Table) else {}


def connect_to(address: str, options: Mapping[str, Any]) -> Database:
    """No save has a token, so the server's own variable may give it."""
    token = options.get("token") or os.environ.get("REPLAYDB_TOKEN") or None
    return connect(address, **{**options, "token": token})


def table_name(source: Source, table: str | None) -> str:
    if not isinstance(source, Table):
        return "default" if table is None else table
    if table not in (None, source.name):
        raise InvalidInputError(
            f"table={table!r} is for a path, and the source is the table {source.name!r}; "
            "leave it out"
        )
    return source.name


@dataclass(frozen=True)
class Place:
    """A table that any process can open for reading."""

    location: str
    """A file's absolute path, or a server's address."""
    table: str
    options: Mapping[str, Any]
    """For `open` or `connect`."""

    @classmethod
    def of(cls, source: Source, table: str | None) -> "Place":
        """A `Table` is committed first."""
        name, address = table_name(source, table), address_of(source)
        if not isinstance(source, Table):
            return cls(address or os.fspath(absolute(source)), name, {})
        database = source.database
        database.commit()
        if address is not None:
            return cls(address, name, connection_of(source))
        return cls(os.fspath(absolute(database.path)), name, {"checkpoint": database._checkpoint})

    @property
    def is_served(self) -> bool:
        return _native.is_address(self.location)

    def check_cache(self, cache_bytes: int | None) -> None:
        if cache_bytes is not None and self.is_served:
            raise InvalidInputError("cache_bytes is for a file; give it to `replaydb serve`")

    def open(self, cache_bytes: int | None = None) -> Table:
        if not self.is_served:
            database = open(self.location, readonly=True, cache_bytes=cache_bytes, **self.options)
            return database.table(self.table)
        # Asking by name would make a table of a misspelt one.
        tables = {table.name: table for table in connect_to(self.location, self.options).tables()}
        if self.table not in tables:
            raise NotFoundError(
                f"{self.location}: there is no table {self.table!r}, only {list(tables)}"
            )
        return tables[self.table]
