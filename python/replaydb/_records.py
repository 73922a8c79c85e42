"""What the listing calls return."""

from collections import UserList
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import _native
from ._errors import NotFoundError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Field(NamedTuple):
    """The type and shape of one step's value."""

    dtype: str
    """NumPy's name for it, or "bfloat16", "bytes" or "text"."""
    shape: tuple[Any, ...]
    """Whole numbers, but the first is `None` if the field is ragged."""


@dataclass(frozen=True)
class Checkpoint:
    """One entry of `Database.checkpoints`."""

    name: str
    created: datetime
    state_bytes: int
    """The length of the trainer's bytes."""
    origin: InitVar[tuple[Any, str] | None] = None

    def __post_init__(self, origin: tuple[Any, str] | None) -> None:
        vars(self)["_origin"] = origin

    def __getstate__(self) -> dict[str, Any]:
        """A connection cannot go to another process."""
        origin = vars(self)["_origin"]
        return {**vars(self), "_origin": origin if origin and isinstance(origin[0], Path) else None}

    @property
    def state(self) -> bytes:
        """The trainer's bytes, which are read now. Nothing is rewound."""
        if (origin := vars(self)["_origin"]) is None:
            raise NotFoundError(f"checkpoint {self.name!r} has no database; list it again")
        return _native.checkpoint_state(*origin)


@dataclass(frozen=True)
class Episode:
    """One entry of `Table.episodes`."""

    id: int
    length: int
    """How many of its steps are live."""
    total_reward: float | None
    """Its return: the sum of their rewards. `None` unless the table's `reward` is one number."""
    end: Literal["terminated", "truncated", "cut"] | None
    """`None` while it is open."""
    attributes: dict[str, bool | int | float | str | bytes] = field(hash=False)
    clipped: bool = False
    """Whether any of its steps has been removed."""


class Episodes(UserList[Episode]):
    """The list from `Table.episodes`. pyarrow, pandas, Polars and DuckDB read it as a table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return _native.episode_stream(self.data)


class NonFinite(NamedTuple):
    """How many of a field's elements are NaN or infinite, and the first episode that has one."""

    nans: int
    infinities: int
    first_episode: int


@dataclass(frozen=True, eq=False)
class Statistics:
    """One field of `Table.statistics`, as float64 arrays of its shape.

    An element that is ever NaN has NaN in all; if infinite, it may in the first two.
    """

    mean: "NDArray[np.float64]"
    std: "NDArray[np.float64]"
    """With the count as its divisor, as from `numpy.std`."""
    min: "NDArray[np.float64]"
    max: "NDArray[np.float64]"
    count: int
    quantiles: "dict[float, NDArray[np.float64]]"
    """For each share that was asked for, as from `numpy.quantile`."""


@dataclass(frozen=True)
class ImportedSource:
    """One dataset of an import. A dry run finds no episodes, and for some formats guesses steps."""

    path: Path | str
    """A URL is a text, without any password or query."""
    format: str
    skipped: bool
    """Whether the table already had it."""
    steps: int
    episodes: int
    splits: int
    """How often an episode was cut because a next observation was not the following row's."""
    cuts: int
    """How many other episodes ended with neither flag, and so read as truncated."""
    mapping: dict[str, str]
    """The source's name for each field."""
    casts: list[str]
    left_out: list[str]
    notes: list[str]
    """How what is ambiguous was read."""
    warnings: list[str]


@dataclass(frozen=True)
class ImportSummary:
    """What `Table.import_dataset` did, or would do."""

    steps: int
    episodes: int
    evicted_steps: int
    """Steps, old or new, that the table's capacity pushed out."""
    fields: dict[str, Field]
    sources: list[ImportedSource]
    non_finite: dict[str, NonFinite] = field(default_factory=dict)
    """By field, for the new steps. A dry run finds none."""


@dataclass(frozen=True)
class ExportSummary:
    """What `Table.export` wrote."""

    format: str
    steps: int
    episodes: int
    notes: list[str]
    """What was filled in, renamed or left out."""


@dataclass(frozen=True)
class Damage:
    """Damage to one table, to one checkpoint, or to the file around them."""

    checkpoint: str | None
    table: str | None
    causes: list[str]
    steps: list[range]
    """The ids of the steps that cannot be read in full."""
    episodes: list[range]
    """The ids of their episodes, as far as those are known. `salvage` leaves them out."""
    lost_steps: int


@dataclass(frozen=True)
class Findings:
    """What `verify` or `salvage` has found. The counts are of what is intact."""

    damage: list[Damage]
    steps: int
    episodes: int
    checkpoints: list[str]

    def __bool__(self) -> bool:
        """Whether the file is sound."""
        return not self.damage
