"""Paths of databases that are opened later, perhaps from another folder."""

import os
from contextlib import suppress
from pathlib import Path

from . import MissingFileError, open


def absolute(path: str | os.PathLike[str]) -> Path:
    if not os.path.exists(path):
        # This refuses a server's address, which an absolute path would hide.
        with suppress(MissingFileError):
            open(path, readonly=True)
    return Path(path).absolute()
