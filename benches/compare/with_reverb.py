"""Reverb, in an environment of its own. It keeps the steps in memory, and saves nothing."""

from pathlib import Path
from typing import Any

import numpy as np
import reverb

from .measure import BATCH, Arrays, Rounds, ensure, once
from .vectors import TRANSITIONS, loading_order

_IN_FLIGHT = 1000


def _write_structured(client: Any, rows: list[Arrays]) -> None:
    """The fastest of its three writers, which makes the items in C++."""
    patterns = reverb.structured_writer
    reference = patterns.create_reference_step(dict.fromkeys(rows[0]))
    config = patterns.create_config({name: reference[name][-1] for name in rows[0]}, "steps")
    writer = client.structured_writer([config])
    for number, row in enumerate(rows):
        writer.append(row)
        if number % _IN_FLIGHT == 0:
            writer.flush(_IN_FLIGHT // 2)
    writer.flush()


def _write_trajectories(client: Any, rows: list[Arrays]) -> None:
    """Makes each item from Python."""
    with client.trajectory_writer(num_keep_alive_refs=100) as writer:
        for name in rows[0]:
            writer.configure((name,), num_keep_alive_refs=100, max_chunk_length=100)
        for number, row in enumerate(rows):
            writer.append(row)
            writer.create_item("steps", 1.0, {name: writer.history[name][-1] for name in row})
            if number % _IN_FLIGHT == 0:
                writer.flush(_IN_FLIGHT // 2)


def load(_: Path, steps: int, shuffled: bool, structured: bool) -> Rounds:
    arrays = TRANSITIONS.at(loading_order(steps, shuffled))
    names = sorted(arrays)
    rows = [dict(zip(names, row, strict=True)) for row in zip(*map(arrays.get, names), strict=True)]
    selectors, write = reverb.selectors, _write_structured if structured else _write_trajectories
    table = reverb.Table(
        "steps", selectors.Uniform(), selectors.Fifo(), steps, reverb.rate_limiters.MinSize(1)
    )
    server = reverb.Server([table])
    client = server.localhost_client()
    try:
        while True:
            client.reset("steps")
            seconds = once(lambda: write(client, rows))
            ensure(client.server_info()["steps"].current_size == steps, "number of items")
            items: Any = client.sample("steps", BATCH, emit_timesteps=False)
            columns = zip(*(item.data for item in items), strict=True)
            TRANSITIONS.check(dict(zip(names, map(np.stack, columns), strict=True)))
            yield seconds
    finally:
        server.stop()
