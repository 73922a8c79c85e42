"""`replaydb serve` as a client on another machine gets it, with no shared memory."""

from functools import partial

from . import with_replaydb

serve = partial(with_replaydb.serve, options=["--max-shared-bytes", "0"])
writer, batches = with_replaydb.writer, with_replaydb.batches
