"""Reverb, in an environment of its own. It keeps the steps in memory, and saves nothing."""

from pathlib import Path
from typing import Any

import numpy as np
import reverb

from .measure import BATCH, Rounds, ensure, once
from .vectors import TRANSITIONS, loading_order


def load(_: Path, steps: int, shuffled: bool) -> Rounds:
    """The structured writer makes its items in C++, which beats the other two writers."""
    arrays = TRANSITIONS.at(loading_order(steps, shuffled))
    names = sorted(arrays)
    rows = [dict(zip(names, row, strict=True)) for row in zip(*map(arrays.get, names), strict=True)]
    selectors, patterns = reverb.selectors, reverb.structured_writer
    table = reverb.Table(
        "steps", selectors.Uniform(), selectors.Fifo(), steps, reverb.rate_limiters.MinSize(1)
    )
    server = reverb.Server([table])
    client = server.localhost_client()
    reference = patterns.create_reference_step(dict.fromkeys(names))
    config = patterns.create_config({name: reference[name][-1] for name in names}, "steps")

    def write() -> None:
        writer = client.structured_writer([config])
        for number, row in enumerate(rows):
            writer.append(row)
            if number % 1000 == 0:
                writer.flush(block_until_num_items=500)
        writer.flush()

    try:
        while True:
            client.reset("steps")
            seconds = once(write)
            ensure(client.server_info()["steps"].current_size == steps, "number of items")
            items: Any = client.sample("steps", BATCH, emit_timesteps=False)
            columns = zip(*(item.data for item in items), strict=True)
            TRANSITIONS.check(dict(zip(names, map(np.stack, columns), strict=True)))
            yield seconds
    finally:
        server.stop()
