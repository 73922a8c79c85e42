"""An embedded, transactional, on-disk replay database for reinforcement learning.

Start with `replaydb.open`, or `replaydb.connect` for a server. The modules `replaydb.gymnasium`,
`replaydb.pettingzoo`, `replaydb.torch`, `replaydb.jax`, `replaydb.sb3`, `replaydb.torchrl`,
`replaydb.dreamer`, `replaydb.lerobot` and `replaydb.ray` connect it to those frameworks, and are
imported by name.
"""

from . import _decoder, _lifetime, _native, _pytrees
from ._batch import Batch
from ._errors import (
    ClosedError,
    CorruptError,
    DeniedError,
    DisconnectedError,
    Error,
    InvalidInputError,
    LockedError,
    MissingFileError,
    NotFoundError,
    NothingToSampleError,
    OutOfMemoryError,
    ReadOnlyError,
    ResumeWarning,
    StaleIdsError,
    StorageError,
    TimedOutError,
)
from ._goals import Goal
from ._limiters import MinSize, Queue, SampleToInsertRatio, Stack
from ._native import (
    Batches,
    Database,
    Mix,
    Sampler,
    Scan,
    Table,
    connect,
    mix,
    open,
    salvage,
    verify,
)
from ._ragged import Ragged
from ._records import (
    Checkpoint,
    Damage,
    Episode,
    Episodes,
    ExportSummary,
    Field,
    Findings,
    ImportedSource,
    ImportSummary,
    NonFinite,
    Statistics,
)

__version__ = _native.VERSION
__all__ = [
    "Batch",
    "Batches",
    "Checkpoint",
    "ClosedError",
    "CorruptError",
    "Damage",
    "Database",
    "DeniedError",
    "DisconnectedError",
    "Episode",
    "Episodes",
    "Error",
    "ExportSummary",
    "Field",
    "Findings",
    "Goal",
    "ImportSummary",
    "ImportedSource",
    "InvalidInputError",
    "LockedError",
    "MinSize",
    "MissingFileError",
    "Mix",
    "NonFinite",
    "NotFoundError",
    "NothingToSampleError",
    "OutOfMemoryError",
    "Queue",
    "Ragged",
    "ReadOnlyError",
    "ResumeWarning",
    "SampleToInsertRatio",
    "Sampler",
    "Scan",
    "Stack",
    "StaleIdsError",
    "Statistics",
    "StorageError",
    "Table",
    "TimedOutError",
    "connect",
    "mix",
    "open",
    "salvage",
    "verify",
]

_lifetime.install_hooks()
_decoder.offer_libraries()
_pytrees.register_once_jax_is_imported()
