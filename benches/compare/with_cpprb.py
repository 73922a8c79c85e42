"""cpprb. Vectors keep their next observations, which samples faster than `next_of` does."""

from itertools import cycle
from pathlib import Path
from typing import Any

import cpprb
import numpy as np

from .frames import DEPTH, SHAPE, STACKS, Frames
from .measure import ALPHA, BATCH, BETA, Rounds, per_call
from .vectors import FAVOUR, check_favoured, priority_batches, sized_for


def _filled(kind: Any, steps: int, **options: float) -> Any:
    data = sized_for(steps)
    first = data.between(0, 1).items()
    fields = {name: {"shape": one.shape[1:] or 1, "dtype": one.dtype} for name, one in first}
    buffer = kind(steps, fields, **options)
    for block in data.blocks(steps):
        buffer.add(**block)
    return buffer


def uniform(_: Path, steps: int) -> Rounds:
    buffer = _filled(cpprb.ReplayBuffer, steps)
    while True:
        sized_for(steps).check(buffer.sample(BATCH))
        yield per_call(lambda: buffer.sample(BATCH))


def prioritized(_: Path, steps: int) -> Rounds:
    buffer = _filled(cpprb.PrioritizedReplayBuffer, steps, alpha=ALPHA)
    data, priorities = sized_for(steps), cycle(priority_batches())

    def learn() -> None:
        buffer.update_priorities(buffer.sample(BATCH, beta=BETA)["indexes"], next(priorities))

    while True:
        seconds = per_call(learn)
        favoured = buffer.sample(BATCH, beta=BETA)
        ids = favoured["indexes"].copy()
        buffer.update_priorities(ids, np.full(BATCH, FAVOUR, np.float32))
        batch = buffer.sample(BATCH, beta=BETA)
        check_favoured(data.check(batch), batch["weights"], data.check(favoured))
        buffer.update_priorities(ids, next(priorities))
        yield seconds


def add(_: Path, steps: int) -> Rounds:
    buffer, data = _filled(cpprb.ReplayBuffer, steps), sized_for(steps)
    episodes = data.single_steps(steps)

    def add_all() -> None:
        for step in episodes:
            buffer.add(**step)

    while True:
        seconds = per_call(add_all, 0.5) / len(episodes)
        newest = (buffer.get_next_index() + np.arange(-BATCH, 0)) % steps
        data.check_newest(buffer._encode_sample(newest), episodes[-1])
        yield seconds


def frames(_: Path, steps: int, recording: str, noise: bool = False) -> Rounds:
    """Each frame is held once. Stacks run on across episodes, which spares cpprb their edges."""
    fields = {
        "obs": {"shape": (*SHAPE, DEPTH), "dtype": np.uint8},
        "action": {"dtype": np.int64},
        "reward": {},
        "terminated": {"dtype": np.bool_},
    }
    buffer = cpprb.ReplayBuffer(steps, fields, next_of="obs", stack_compress="obs")
    data, held = Frames(recording, noise), None
    for piece in data.pieces(steps):
        if held is not None:
            piece = {name: np.concatenate([held[name], piece[name]]) for name in piece}
        held = {name: values[-DEPTH:] for name, values in piece.items()}
        stacks = np.lib.stride_tricks.sliding_window_view(piece.pop("observation"), DEPTH, axis=0)
        others = {name: values[DEPTH - 1 : -1] for name, values in piece.items()}
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], **others)
    while True:
        batch = buffer.sample(STACKS)
        stacks, following = (np.moveaxis(batch[name], -1, 1) for name in ("obs", "next_obs"))
        data.check(stacks, following, batch["reward"])
        yield per_call(lambda: buffer.sample(STACKS))
