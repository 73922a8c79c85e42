"""One database over several machines: each shard is an embedded database in a Ray actor.

Start with `replaydb.ray.open`. Its databases, tables and samplers have the embedded calls, and
can be passed to Ray's tasks and actors.
"""

from ._database import Database
from ._open import open
from ._sampler import Batches, Sampler
from ._table import Table

__all__ = ["Batches", "Database", "Sampler", "Table", "open"]
