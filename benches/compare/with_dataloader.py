"""PyTorch's `DataLoader` over a `ReplayDataset` with its default settings."""

import multiprocessing
import warnings
from itertools import islice
from pathlib import Path

from torch.utils.data import DataLoader

from replaydb.torch import ReplayDataset

from .measure import BATCH, PAGE, Rounds, ensure, process_figure
from .vectors import WIDE

# Handing a batch over costs more than drawing it, so large ones cover the table sooner.
_ROWS = 16 * BATCH
# With so many rows for each page, every worker meets 95% of the pages.
_ROWS_PER_PAGE = 3


def load(_: Path, source: str, workers: int, covering: int) -> Rounds:
    """Each round has new workers, which draw enough for a table of `covering` bytes."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dataset = ReplayDataset(Path(source, "db"), _ROWS)
    turns = 1 + _ROWS_PER_PAGE * covering // PAGE // _ROWS
    while True:
        batches = iter(DataLoader(dataset, batch_size=None, num_workers=workers))
        for batch in islice(batches, turns * workers):
            WIDE.check({name: values[:BATCH].numpy() for name, values in batch.items()})
        pids = [child.pid for child in multiprocessing.active_children() if child.pid]
        ensure(len(pids) == workers, "number of workers")
        figures: dict[str, float] = {
            figure: sum(1024 * process_figure("smaps_rollup", line, process=pid) for pid in pids)
            for figure, line in [("pss", "Pss"), ("private", "Pss_Anon")]
        }
        # Ends the workers, which would otherwise share pages with the next contestant's.
        del batches
        yield figures
