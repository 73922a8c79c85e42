"""An embedded, transactional, on-disk replay database for reinforcement learning.

Start with `replaydb.open`. The modules `replaydb.gymnasium`, `replaydb.torch`, `replaydb.sb3` and
`replaydb.torchrl` connect it to those frameworks, and are imported by name.
"""

from . import _lifetime, _native
from ._batch import Batch
from ._errors import (
    ClosedError,
    CorruptError,
    Error,
    InvalidInputError,
    LockedError,
    MissingFileError,
    NotFoundError,
    NothingToSampleError,
    OutOfMemoryError,
    ReadOnlyError,
    SampleTimeoutError,
    StorageError,
)
from ._native import Batches, Database, Mix, Sampler, Table, mix, open
from ._records import (
    Checkpoint,
    Episode,
    ExportSummary,
    Field,
    ImportedSource,
    ImportSummary,
    Statistics,
)

__version__ = _native.VERSION
__all__ = [
    "Batch",
    "Batches",
    "Checkpoint",
    "ClosedError",
    "CorruptError",
    "Database",
    "Episode",
    "Error",
    "ExportSummary",
    "Field",
    "ImportSummary",
    "ImportedSource",
    "InvalidInputError",
    "LockedError",
    "MissingFileError",
    "Mix",
    "NotFoundError",
    "NothingToSampleError",
    "OutOfMemoryError",
    "ReadOnlyError",
    "SampleTimeoutError",
    "Sampler",
    "Statistics",
    "StorageError",
    "Table",
    "mix",
    "open",
]

_lifetime.install_hooks()
