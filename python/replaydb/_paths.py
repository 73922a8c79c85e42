"""Paths of databases that are opened later, perhaps from another folder."""

import os
from contextlib import suppress
from pathlib import Path

from . import InvalidInputError, MissingFileError, Table, open


def absolute(path: str | os.PathLike[str]) -> Path:
    if not os.path.exists(path):
        # This refuses a server's address, which an absolute path would hide.
        with suppress(MissingFileError):
            open(path, readonly=True)
    return Path(path).absolute()


def committed_place(
    source: Table | str | os.PathLike[str], table: str | None
) -> tuple[str | os.PathLike[str], str]:
    """The file and the table's name, for other processes to open. A `Table` is committed first."""
    if not isinstance(source, Table):
        return source, "default" if table is None else table
    if table not in (None, source.name):
        raise InvalidInputError(
            f"table={table!r} is for a path, and the source is the table {source.name!r}; "
            "leave it out"
        )
    source.database.commit()
    return source.database.path, source.name
