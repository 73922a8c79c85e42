"""What the frameworks' buffers share: one table, which one buffer at a time records in."""

import copy
import gc
import os
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from . import (
    ClosedError,
    Database,
    InvalidInputError,
    NotFoundError,
    ResumeWarning,
    Sampler,
    Table,
    _saves,
    open,
)
from ._paths import Source, absolute, address_of, connect_to, connection_of, table_name
from ._saves import Save

Existing = Literal["keep", "clear"]

# By the file's real path and the table's name.
_holders: "weakref.WeakValueDictionary[tuple[Path, str], BufferFile]" = (
    weakref.WeakValueDictionary()
)
_served: "weakref.WeakSet[BufferFile]" = weakref.WeakSet()
_SETTINGS = ("_given_path", "path", "address", "name", "capacity", "_keep_last", "_open_options")
_CONNECT_OPTIONS = ("token", "ca_file", "timeout")


class BufferFile:
    """A table that is opened on first use, so that loading a model only to run it takes no lock."""

    images: Mapping[str, Literal["jpeg", "png"]] | None = None
    address: str | None = None
    """A server's. `path` is then only a name."""
    _has_callers_database = False

    def __init__(
        self,
        source: Source,
        name: str | None,
        capacity: int | None,
        keep_last: int | None,
        open_options: Mapping[str, Any] | None,
        existing: Existing | None,
    ) -> None:
        if keep_last is not None and keep_last < 1:
            raise InvalidInputError(f"keep_last must be at least 1, not {keep_last}")
        if existing not in ("keep", "clear", None):
            raise InvalidInputError(f"existing must be 'keep' or 'clear', not {existing!r}")
        self.name, self.capacity, self._keep_last = table_name(source, name), capacity, keep_last
        self.address, self._open_options = address_of(source), dict(open_options or {})
        if self.address is not None:
            if others := self._open_options.keys() - {*_CONNECT_OPTIONS}:
                raise InvalidInputError(
                    f"for a server, open_options can have {_CONNECT_OPTIONS}, not {others.pop()!r}"
                )
            # It has a connection of its own, and so its own streams.
            self._open_options = connection_of(source) | self._open_options
            self._given_path, self.path = self.address, Path(self.address)
        elif isinstance(source, Table):
            if open_options:
                raise InvalidInputError(
                    "open_options are for a path, and the table is open already"
                )
            self.database, self.path = source.database, source.database.path
            self._given_path, self._has_callers_database = os.fspath(self.path), True
            self._open_options = {"readonly": True} if self.database._is_read_only else {}
        else:
            self._given_path, self.path = os.fspath(source), absolute(source)
        self._start(existing)

    def _start(self, existing: Existing | None) -> None:
        self._existing, self._run = existing, _saves.new_run()
        self._own_saves: set[str] = set()
        self._others_steps, self._is_claimed, self._is_displaced = 0, False, False
        if self.address is not None:
            _served.add(self)

    def join(self) -> None:
        """Makes this a copy of a served buffer, which records beside it from another process."""
        self._start("keep")
        self.capacity = None
        for name in ("database", "table"):
            self.__dict__.pop(name, None)

    def without_token(self) -> "BufferFile":
        """A copy of the settings that can be saved."""
        other = copy.copy(self)
        other._open_options = {k: v for k, v in self._open_options.items() if k != "token"}
        return other

    def keywords(self) -> dict[str, Any]:
        """Those of an adapter that say where it is."""
        options = self._open_options or None
        return {"path": self._given_path, "table": self.name, "open_options": options}

    @property
    def is_readonly(self) -> bool:
        return bool(self._open_options.get("readonly"))

    @property
    def place(self) -> str:
        return f"{self.address or self.path}: table {self.name!r}"

    @cached_property
    def database(self) -> Database:
        if self.address is not None:
            return connect_to(self.address, self._open_options)
        if not self.is_readonly:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return open(self.path, **self._open_options)

    @cached_property
    def table(self) -> Table:
        """To read or to import into."""
        table = self._open_table()
        recorded = 0 if self.is_readonly else table._recorded_steps()
        if recorded and self._existing == "clear":
            if recorded != len(table):
                raise InvalidInputError(
                    f"{self.place} also has imported steps, which existing='clear' would remove; "
                    "import them into a new path, or pass existing='keep' and empty the buffer"
                )
            self._take_over()
            table.clear()
        self._others_steps = recorded if self._existing is None else 0
        return table

    def _open_table(self) -> Table:
        exists = any(table.name == self.name for table in self.database.tables())
        capacity = None if exists else self.capacity
        table = self.database.table(self.name, capacity=capacity, images=self.images)
        if self.capacity not in (None, table.capacity) and not self._may_resize(table):
            warnings.warn(
                f"{self.place} keeps its capacity of {table.capacity}; for one of "
                f"{self.capacity}, choose another path or table",
                stacklevel=1,
            )
        # Frameworks reset their environments without telling the buffer.
        return table._splitting()

    def _may_resize(self, table: Table) -> bool:
        # An import has no capacity, and a model always gives one, which would evict the dataset.
        is_dataset = table.capacity is None and table._recorded_steps() < len(table)
        return not (self.is_readonly or is_dataset)

    def _fit(self, table: Table, sharer: "BufferFile | None" = None) -> None:
        """Gives the table this buffer's capacity. Merely looking at a table does not."""
        if self.capacity in (None, table.capacity) or not self._may_resize(table):
            return
        if sharer:
            raise InvalidInputError(
                f"{self.place} has another buffer, with a capacity of {table.capacity}; give this "
                f"one the same, and not {self.capacity}, or a path of its own"
            )
        if evicted := table.resize(self.capacity):
            warnings.warn(
                f"{self.place} now holds at most {self.capacity}, which evicted {evicted} steps",
                stacklevel=1,
            )

    def claim(self) -> Table:
        """The table, to record in or to train on. Fails if that would mix two runs."""
        if self._is_claimed:
            return self.table
        self._check_not_displaced()
        table, other = self.table, self._other_holder()
        if self._existing is None and (self._others_steps or other):
            whose = f"{self._others_steps} steps that another run recorded"
            raise InvalidInputError(
                f"{self.place} has {whose if self._others_steps else 'another buffer'}; choose "
                "another path, load a save of that run, or pass existing='keep' to train on its "
                "steps too, or existing='clear' to remove them"
            )
        sharer = other if self._existing == "keep" else None
        self._fit(table, sharer)
        if not (self.is_readonly or sharer):
            self._take_over()
        self._is_claimed = True
        return table

    def _check_not_displaced(self) -> None:
        if self._is_displaced:
            raise InvalidInputError(
                f"{self.place} has since been loaded or cleared by another buffer; to use both, "
                "give each its own path"
            )

    def _other_holder(self) -> "BufferFile | None":
        key = (self.path.resolve(), self.name)
        if self.is_readonly or _holders.get(key, self) is self:
            return None
        # A model that has been dropped lives on in its own reference cycles.
        gc.collect()
        holder = _holders.get(key)
        with suppress(ClosedError):
            return holder if holder and holder.database.tables() else None
        return None

    def _take_over(self) -> None:
        key = (self.path.resolve(), self.name)
        if (holder := _holders.get(key, self)) is not self:
            holder._is_claimed, holder._is_displaced = False, True
        _holders[key], self._others_steps, self._is_displaced = self, 0, False

    def clear(self) -> None:
        self._check_not_displaced()
        self.table.clear()
        self._take_over()

    def sampler(self, seed: int, options: Mapping[str, Any]) -> Sampler:
        """The seed is in the name, so that a run with another can use the same file."""
        name = None if self.is_readonly else f"buffer-{seed}"
        return self.table.sampler(name, seed=seed, **options)

    def save(self, state: bytes, destination: Path | None) -> str:
        """Makes a checkpoint and returns its name. `destination` is what will hold that name."""
        database = self.claim().database
        name = _saves.new_name(self.name, self._run, self._keep_last is not None, destination)
        database._checkpoint_outside_run(name, state)
        self._own_saves.add(name)
        if self._keep_last is not None:
            _saves.delete_beyond(database, name, self._keep_last)
        return name

    def load(
        self, save: Save, pointer: Path | None, keep_open: bool, side_tables: tuple[str, ...] = ()
    ) -> bytes:
        """Goes on from `save`, which the file `pointer` held, in this buffer's own database."""
        if save.table != self.name:
            raise InvalidInputError(
                f"the save is of table {save.table!r}, but this buffer's is {self.name!r}; pass "
                f"table={save.table!r}, with a path of its own"
            )
        # The buffer that made a save is taken to be done once that save is loaded.
        if (other := self._other_holder()) and save.checkpoint not in other._own_saves:
            raise InvalidInputError(
                f"{self.place} is in use by another buffer, which loading would rewind; give this "
                "one a path of its own, or delete the other first"
            )
        is_there = self.address is not None or self.path.exists()
        if not (is_there and _saves.has_checkpoint(self.database, save.checkpoint)):
            if self.address is not None:
                raise NotFoundError(
                    f"{self.address} does not have the save {save.checkpoint!r}; serve the file "
                    "that it was made in, or load a later one"
                )
            self._start_as_copy(save.find(pointer), save.checkpoint)
        table = self._open_table()
        tables = [self.name, *side_tables]
        if self.database._has_others_imports_since(save.checkpoint, self.name):
            tables = []
            warnings.warn(
                f"{self.place} has been imported into since the save, so it is left as it is and "
                "the run does not go on exactly; for the save alone, load it at a new path",
                ResumeWarning,
                stacklevel=1,
            )
        state = self.database.restore(save.checkpoint, tables=tables, keep_open=keep_open)
        self.table, self._run = table, _saves.run_of(save.checkpoint)
        self._take_over()
        self._fit(table)
        return state

    def _start_as_copy(self, source: Path, checkpoint: str) -> None:
        if self._has_callers_database:
            raise InvalidInputError(
                f"{self.path} is open, so it cannot start as a copy of the save in {source}; give "
                "the buffer a new path in place of the table, or a table of that file"
            )
        if self.path.exists():
            if self.database.checkpoints() or any(map(len, self.database.tables())):
                raise InvalidInputError(
                    f"{self.path} has steps or saves of its own, and the save is from {source}; "
                    "give the buffer a new path, which starts as a copy of that save"
                )
            self.database.close()
            for name in ("database", "table"):
                self.__dict__.pop(name, None)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(source, readonly=True) as original:
            original.backup(self.path, checkpoint=checkpoint, overwrite=True)

    def moved_to(self, path: Path) -> "BufferFile":
        options = {} if self.address else self._open_options
        return BufferFile(path, self.name, self.capacity, self._keep_last, options, self._existing)

    def way_from(self, pointer: Path | None) -> str | None:
        """From the folder of a file that holds a save's name to the database."""
        if pointer is None or self.address is not None:
            return None
        return os.path.relpath(self.path.resolve(), pointer.resolve().parent)

    def as_given_here(self) -> Path:
        """What the path that it was given means in the present folder."""
        return Path(self._given_path).absolute()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start(None)


def _join_served() -> None:
    for file in list(_served):
        if file._is_claimed:
            file.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_join_served)
