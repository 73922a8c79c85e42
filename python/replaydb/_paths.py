"""Where a table is, for opening it later, perhaps from another folder or process."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import Database, InvalidInputError, MissingFileError, Table, _native, connect, open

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


def committed_place(source: Source, table: str | None) -> tuple[str | os.PathLike[str], str]:
    """The file and the table's name, for other processes to open. A `Table` is committed first."""
    name = table_name(source, table)
    if not isinstance(source, Table):
        return source, name
    source.database.commit()
    return source.database.path, name
