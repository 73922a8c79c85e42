"""The actor: one embedded database.

Everything that must survive a restart is in the file, so calls name their table and bring their
sampler's options. What the shards need beyond the user's tables is kept in tables of their own.
"""

import tempfile
import threading
import uuid
import warnings
from collections import Counter, OrderedDict
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from .. import _native
from .._batch import Batch
from .._errors import Error, MissingFileError, NothingToSampleError
from .._records import Checkpoint
from ._ids import Ids
from ._values import count_rows, take_rows

OWN_PREFIX = "replaydb.ray/"
_IDENTITY = OWN_PREFIX + "shard "
# On the first shard, beside each table: its limiter's counts, and its named samplers' positions.
MIN_SIZE, RATIO, DICE = (f"{OWN_PREFIX}{kind}/" for kind in ("min size", "ratio", "samplers"))
_KEPT_SAMPLERS = 32


class Reply(NamedTuple):
    value: Any
    error: Exception | None
    """Returned, since Ray would wrap it in a class of its own if it were raised."""
    life: str
    """Differs after each restart."""
    epoch: int


class Masses(NamedTuple):
    eligible: int
    total: float
    least: float


class Resumed(NamedTuple):
    state: bytes | None
    notices: list[str]
    has_set_aside: bool


class Lacks(Enum):
    """In place of a write's result. A shard stores nothing until it has the others' schema."""

    SCHEMA = "schema"


class Shard:
    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self._path, self._options = path, options
        with warnings.catch_warnings(record=True):
            # Ray warns of a deprecated call that it makes itself.
            self._is_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._life, self._epoch = uuid.uuid4().hex, 0
        self._opened: _native.Database | None = None
        # Keeps a draw with its masses, and ids with their epoch. No limiter is awaited under it.
        self._lock = threading.RLock()
        self._tables: dict[str, _native.Table] = {}
        self._samplers: OrderedDict[str, _native.Sampler] = OrderedDict()
        self._shared_priority: dict[str, float] = {}
        self._with_schema: set[str] = set()
        self._copies: Counter[str] = Counter()
        # An import's warnings are in its summary, and are given again where it was called.
        warnings.filterwarnings("ignore", module=__name__)

    def call(self, request: tuple[str, bool, tuple[Any, ...]]) -> Reply:
        """It has one argument, since Ray serialises each by itself."""
        method, is_exclusive, arguments = request
        if is_exclusive:
            with self._lock:
                return self.call((method, False, arguments))
        try:
            return Reply(getattr(self, method)(*arguments), None, self._life, self._epoch)
        except (Error, TypeError) as error:
            return Reply(None, error, self._life, self._epoch)

    @property
    def _db(self) -> _native.Database:
        if self._opened is None:
            with self._lock:
                self._opened = self._opened or self._open()
        return self._opened

    def _open(self) -> _native.Database:
        if self._is_restarted:
            if not self._path.exists():
                raise MissingFileError(f"{self._path}: it has gone since the shard was started")
            # The episodes that were open have lost their latest steps.
            self._options["keep_open"] = False
        db = _native.open(self._path, **self._options)
        self._epoch = db.epoch
        return db

    def _table(self, name: str) -> _native.Table:
        if name not in self._tables:
            self._tables[name] = self._db.table(name)
        return self._tables[name]

    def identify(self) -> tuple[str | None, bool]:
        """What the file says that it is, and whether it has any other table."""
        names = self.table_names() if self._path.exists() else []
        marks = [name.removeprefix(_IDENTITY) for name in names if name.startswith(_IDENTITY)]
        return (marks[0] if marks else None), len(names) > len(marks)

    def mark(self, identity: str) -> None:
        """It is kept as an empty table's name, which no restore changes."""
        if not self._options["readonly"]:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as cause:
                raise MissingFileError(f"{self._path}: cannot make its folder: {cause}") from None
        self.make_table(_IDENTITY + identity, {})

    def table_names(self) -> list[str]:
        return [table.name for table in self._db.tables()]

    def make_table(self, name: str, options: dict[str, Any]) -> int | None:
        """Returns its capacity. It is committed, so that a restart finds its settings."""
        is_new = name not in self.table_names()
        table = self._db.table(name, **options)
        if is_new:
            self._db.commit()
        return table.capacity

    def make_dice(self, name: str) -> None:
        with self._lock:
            if is_new := len(dice := self._table(DICE + name)) == 0:
                dice.extend({"face": np.arange(256, dtype=np.uint8)})
        if is_new:
            self._db.commit()

    def on_database(self, method: str, *arguments: Any) -> Any:
        return getattr(self._db, method)(*arguments)

    def on_table(self, name: str, method: str, arguments: Any, options: dict[str, Any]) -> Any:
        if method in ("add", "extend") and self._lacks_schema(name):
            return Lacks.SCHEMA
        return getattr(self._table(name), method)(*arguments, **options)

    def _lacks_schema(self, name: str) -> bool:
        if name not in self._with_schema and (
            self._options["readonly"] or self._table(name).schema
        ):
            self._with_schema.add(name)
        return name not in self._with_schema

    def settle_schema(self, name: str, method: str, steps: dict[str, Any]) -> Any:
        """The table's schema, which is that of these steps if it has none yet."""
        if self._table(name).schema is None:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "scratch")
                with _native.open(path, commit_interval=None) as scratch:
                    table = scratch.table(name, on_discontinuity="split")
                    try:
                        getattr(table, method)(steps)
                    except Error as error:
                        raise type(error)(str(error).removeprefix(f"{path}: ")) from None
                    self._db.table(name, schema=table.schema)
        return self._table(name).schema

    def attribute(self, name: str, attribute: str) -> Any:
        return getattr(self._table(name), attribute)

    def add_vector(
        self, name: str, steps: dict[str, Any], per_row: dict[str, Any], first: int, mode: str
    ) -> tuple[NDArray[np.intp], Ids] | Lacks:
        """The rows that were stored, and their ids."""
        if self._lacks_schema(name):
            return Lacks.SCHEMA
        table, rows = self._table(name), count_rows(steps)
        options: dict[str, Any] = {"autoreset": mode}
        if mode != "next_step":
            ids = table.add_vector(steps, first_stream=first, **options, **per_row)
            return np.flatnonzero(per_row.get("where", np.ones(rows))), ids
        # Only a call for each row shows which were fillers.
        parts = []
        for row in range(rows):
            one = slice(row, row + 1)
            options |= take_rows(per_row, one)
            parts.append(
                table.add_vector(take_rows(steps, one), first_stream=first + row, **options)
            )
        return np.flatnonzero([len(part) for part in parts]), np.concatenate(parts)

    def update(self, name: str, epoch: int, ids: Ids, values: dict[str, Any]) -> int | None:
        """`None` if the ids are of another epoch."""
        table = self._table(name)
        return table.update(ids, values) if epoch == self._epoch else None

    def update_priorities(
        self, name: str, epoch: int, ids: Ids, priorities: NDArray[np.float32], largest: float
    ) -> int | None:
        """As `update`. `largest` is that of the whole call, on whichever shard."""
        table = self._table(name)
        if epoch != self._epoch:
            return None
        if largest <= self._shared_priority.get(name, 0):
            return table.update_priorities(ids, priorities)
        # Of two priorities for a step the later holds, but the table has then seen both.
        both = np.concatenate([np.full_like(priorities, largest), priorities])
        if live := table.update_priorities(np.tile(ids, 2), both) // 2:
            self._shared_priority[name] = largest
        return live

    def update_each(self, priority_updates: list[tuple[Any, ...]]) -> None:
        for arguments in priority_updates:
            self.update_priorities(*arguments)

    def import_dataset(self, name: str, sources: list[str], options: dict[str, Any]) -> Any:
        summary = self._table(name).import_dataset(*sources, **options)
        if not options["dry_run"]:
            self._db.commit()
        return summary

    def survey(self, name: str, key: str, options: dict[str, Any]) -> tuple[int, Masses]:
        """The table's length and a sampler's masses. Keeping the sampler keeps its index."""
        table = self._table(name)
        self._samplers[key] = self._samplers.get(key) or table.sampler(**options)
        self._samplers.move_to_end(key)
        if len(self._samplers) > _KEPT_SAMPLERS:
            self._samplers.popitem(last=False)
        return len(table), Masses(*self._samplers[key]._masses())

    def draw(
        self, name: str, options: dict[str, Any], seed: int, count: int
    ) -> tuple[Batch[Any], Masses] | None:
        """A batch and the masses that it was drawn from, or `None` if the steps have just gone."""
        while True:
            sampler = self._table(name).sampler(seed=seed, **options)
            masses = sampler._masses()
            try:
                batch = sampler.sample(count)
            except NothingToSampleError:
                return None
            # An import publishes its steps without the lock.
            if sampler._masses() == masses:
                return batch, Masses(*masses)

    def roll(
        self, name: str, sampler: str, start: dict[str, Any], count: int, beta: float | None
    ) -> tuple[list[int], float]:
        """Random bytes from a named sampler, whose position commits and checkpoints save."""
        dice = self._table(DICE + name).sampler(sampler, strategy="prioritized", **start)
        if beta is not None:
            dice.beta = beta
        return (dice.sample(count)["face"].tolist() if count else []), dice.beta

    def number_copy(self, sampler: str) -> int:
        """A number that no other copy of an unnamed sampler gets."""
        self._copies[sampler] += 1
        return uuid.uuid4().int if self._is_restarted else self._copies[sampler]

    def admit(self, name: str, is_write: bool, count: int, timeout: float) -> None:
        """Waits for the limiter, which is that of a table with one empty step for each real one."""
        counts = self._table(RATIO + name)
        if is_write:
            counts.extend({"step": np.zeros(count, bool)}, timeout=timeout)
        else:
            counts.sampler().sample(count, timeout=timeout)

    def checkpoints(self) -> tuple[list[Checkpoint], str | None]:
        """Also the name of the one that this shard would resume from."""
        return self._db.checkpoints(), self._db._resume_point()

    def delete_checkpoint(self, name: str) -> None:
        if any(name == checkpoint.name for checkpoint in self._db.checkpoints()):
            self._db.delete_checkpoint(name)

    def restore(self, name: str, tables: list[str] | None, keep_open: bool) -> bytes:
        if tables is not None:
            own = {prefix + table for prefix in (RATIO, DICE) for table in tables}
            tables = tables + sorted(own.intersection(self.table_names()))
        try:
            return self._db.restore(name, tables=tables, keep_open=keep_open)
        finally:
            self._note_rewind()

    def begin_run(self) -> None:
        # Another program's checkpoint of this one file is nothing to go back to.
        if self.checkpoints()[1] is None:
            self._db.resume()

    def resume(self, name: str, keep_open: bool) -> Resumed:
        """What this sets aside, the caller has already kept on all shards."""
        db = self._db
        before = {checkpoint.name for checkpoint in db.checkpoints()}
        try:
            state, notices = db._resume_from(name, keep_open)
        finally:
            self._note_rewind()
        made = {checkpoint.name for checkpoint in db.checkpoints()} - before
        for own in made:
            db.delete_checkpoint(own)
            notices = [notice for notice in notices if f'checkpoint "{own}"' not in notice]
        return Resumed(state, notices, bool(made))

    def _note_rewind(self) -> None:
        self._epoch = self._db.epoch
        self._shared_priority.clear()
        self._with_schema.clear()

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
