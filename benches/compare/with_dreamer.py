"""DreamerV3's loop at its default sizes, around a stand-in for the agent's accelerator."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import embodied
import numpy as np

from replaydb.dreamer import Replay

from .measure import Rounds, ensure, per_call

BATCH, LENGTH, ENVIRONMENTS, EPISODE = 16, 65, 16, 500
# At a train ratio of 32.
ADDS_PER_UPDATE = 32


def train(folder: Path, capacity: int, device_seconds: float, with_replaydb: bool) -> Rounds:
    """As Dreamer's agent does, it starts an update and then takes the result of the one before."""
    replay = (Replay if with_replaydb else embodied.replay.Replay)(LENGTH, capacity, str(folder))
    random, turns = np.random.default_rng(0), count()
    images = random.integers(0, 256, (64, 64, 64, 3), np.uint8)
    states = random.standard_normal((BATCH, LENGTH - 1, 2048), np.float32)
    busy_until = 0.0

    def act() -> None:
        time_step, worker = divmod(next(turns), ENVIRONMENTS)
        position = time_step % EPISODE
        flags = {
            "is_first": position == 0,
            "is_last": position == EPISODE - 1,
            "is_terminal": False,
        }
        values = {"image": images[position % 64], "reward": np.float32(position)}
        replay.add(flags | values | {"dyn/deter": states[0, position % 64]}, worker)

    for _ in range(capacity):
        act()
    thread = ThreadPoolExecutor(1)
    drawing = thread.submit(replay.sample, BATCH)

    def learn() -> None:
        nonlocal busy_until, drawing
        for _ in range(ADDS_PER_UPDATE):
            act()
        batch, drawing = drawing.result(), thread.submit(replay.sample, BATCH)
        ensure((batch["image"][0, 0] == images[int(batch["reward"][0, 0]) % 64]).all(), "image")
        time.sleep(max(0, busy_until - time.perf_counter()))
        busy_until = time.perf_counter() + device_seconds
        replay.update({"stepid": batch["stepid"][:, 1:], "dyn/deter": states})

    while True:
        yield per_call(learn, 1.0)
