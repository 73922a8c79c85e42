"""A buffer's saves: checkpoints whose names say whose they are, and which file points to them."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import Database, MissingFileError, NotFoundError, _native, open

_ROTATED = "rotated"


@dataclass(frozen=True)
class Save:
    """What a saved buffer holds."""

    checkpoint: str
    # The database's absolute path, and the way to it from the folder that the save was written to.
    path: Path
    relative_path: str | None

    @property
    def table(self) -> str:
        return self.checkpoint.rpartition("@buffer:")[0]

    def beside(self, pointer: Path | None) -> Path | None:
        """The database that came along with the file `pointer`, if their folder has moved."""
        if pointer is None:
            return None
        # A save of format 1 does not say the way, which is usually short.
        tails = (self.path.name, Path(self.path.parent.name, self.path.name))
        usual = [Path(up, tail) for up in (".", "..", "../..") for tail in tails]
        ways = usual if self.relative_path is None else [Path(self.relative_path)]
        paths = (Path(os.path.normpath(pointer.resolve().parent / way)) for way in ways)
        return next(filter(self.is_in, paths), None)

    def is_in(self, path: Path) -> bool:
        if not path.is_file() or not path.stat().st_size:
            return False
        with open(path, readonly=True) as database:
            return has_checkpoint(database, self.checkpoint)

    def find(self, pointer: Path | None) -> Path:
        """A database that has it."""
        if found := self.beside(pointer) or self.is_in(self.path) and self.path:
            return found
        if not self.path.exists():
            raise MissingFileError(
                f"{self.path}: the saved buffer's database is missing; give the buffer the path "
                "that it has been moved to"
            )
        raise NotFoundError(
            f"{self.path} no longer has the save {self.checkpoint!r}: the file that it was written "
            "to has been saved over, or keep_last has deleted it; load a later one"
        )


def has_checkpoint(database: Database, name: str) -> bool:
    return any(checkpoint.name == name for checkpoint in database.checkpoints())


def new_run() -> str:
    return f"run={uuid.uuid4().hex[:8]}"


def run_of(checkpoint: str) -> str:
    return next((tag for tag in _tags(checkpoint) if tag.startswith("run=")), new_run())


def new_name(table: str, run: str, is_rotated: bool, destination: Path | None) -> str:
    """No other file has it."""
    tags = [f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}", run]
    tags += [_ROTATED] if is_rotated else []
    if destination is not None:
        # A save that was renamed or moved away leaves a new file here, and is not overwritten.
        identity = (destination.stat().st_ino, _native.file_birth(destination))
        place = os.fsencode(f"{identity} {destination.resolve()}")
        tags.append(f"to={hashlib.sha256(place).hexdigest()[:12]}")
    return f"{table}@buffer:{','.join(tags)}"


def delete_beyond(database: Database, newest: str, keep_last: int) -> None:
    """Of the saves that the same run made with `keep_last`."""
    for name in _saves_with(database, newest, [run_of(newest), _ROTATED])[:-keep_last]:
        database.delete_checkpoint(name)


def delete_overwritten(database: Database, newest: str, pointer: Path) -> None:
    """Deletes the earlier saves to the same place, if `pointer` names `newest` and is durable."""
    stamp, *tags = _tags(newest)
    if stamp.encode() not in pointer.read_bytes():
        return
    _native.sync(pointer)
    _native.sync(pointer.parent)
    saves = _saves_with(database, newest, tags[-1:])
    for name in saves[: saves.index(newest)] if newest in saves else []:
        database.delete_checkpoint(name)


def _saves_with(database: Database, sibling: str, tags: Iterable[str]) -> list[str]:
    """Those of the same table as `sibling`, oldest first."""
    prefix, wanted = sibling.rpartition(":")[0], set(tags)
    names = [checkpoint.name for checkpoint in database.checkpoints()]
    return [n for n in names if n.rpartition(":")[0] == prefix and wanted <= set(_tags(n))]


def _tags(checkpoint: str) -> list[str]:
    return checkpoint.rpartition(":")[2].split(",")
