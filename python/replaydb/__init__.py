"""An embedded, transactional, on-disk replay database for reinforcement learning.

Start with `replaydb.open`, or `replaydb.connect` for a server. The modules `replaydb.gymnasium`,
`replaydb.torch`, `replaydb.sb3`, `replaydb.torchrl`, `replaydb.lerobot` and `replaydb.ray` connect
it to those frameworks, and are imported by name.
"""

from . import _decoder, _lifetime, _native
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
