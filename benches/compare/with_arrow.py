"""pyarrow, reading a Parquet file that it has written with its defaults."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .measure import BATCH, Array, Rounds, ensure, once
from .vectors import WIDE


def _column(values: Array) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def check_read(read: pa.Table, steps: int) -> None:
    ensure(read.num_rows == steps, "number of steps")
    numbers = np.random.default_rng(0).choice(steps, BATCH, replace=False)
    some = read.take(numbers)
    like = WIDE.at(numbers)
    found = {name: np.array(some[name].to_pylist(), like[name].dtype) for name in like}
    ensure(np.array_equal(WIDE.check(found), numbers), "order")


def read_parquet(folder: Path, steps: int) -> Rounds:
    parts = [pa.table({name: _column(v) for name, v in b.items()}) for b in WIDE.blocks(steps)]
    pq.write_table(pa.concat_tables(parts), folder / "steps.parquet")
    del parts
    kept: list[pa.Table] = []
    while True:
        seconds = once(lambda: kept.append(pq.read_table(folder / "steps.parquet")))
        check_read(kept.pop(), steps)
        yield seconds
