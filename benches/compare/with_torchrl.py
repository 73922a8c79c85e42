"""TorchRL's plain `ReplayBuffer` over tensor dictionaries, which is its fastest."""

import gc
import logging
from collections.abc import Iterable, Iterator
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
)

from .frames import COLD_BATCHES, DEPTH, FRAME_BYTES, STACKS, Frames
from .measure import ALPHA, BATCH, BETA, Arrays, Rounds, flush, once, once_cold, per_call
from .vectors import BLOCK, FAVOUR, Slices, check_favoured, priority_batches, sized_for

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensors(arrays: Arrays) -> Any:
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    return TensorDict(tensors, batch_size=[len(arrays["reward"])])


def _buffer(steps: int, blocks: Iterable[Arrays], sampler: Any = None) -> Any:
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps), sampler=sampler, batch_size=BATCH)
    for block in blocks:
        buffer.extend(_tensors(block))
    return buffer


def _prioritized(steps: int, filled: int) -> Any:
    return _buffer(steps, sized_for(steps).blocks(filled), PrioritizedSampler(steps, ALPHA, BETA))


def _priorities(seed: int = 0) -> Iterator[torch.Tensor]:
    return cycle(map(torch.from_numpy, priority_batches(seed)))


def _learn(buffer: Any, priorities: Iterator[torch.Tensor]) -> None:
    buffer.update_priority(buffer.sample(return_info=True)[1]["index"], next(priorities))


def uniform(_: Path, steps: int) -> Rounds:
    buffer = _buffer(steps, sized_for(steps).blocks(steps))
    while True:
        sized_for(steps).check(buffer.sample())
        yield per_call(buffer.sample)


def prioritized(_: Path, steps: int) -> Rounds:
    buffer, data, priorities = _prioritized(steps, steps), sized_for(steps), _priorities()
    while True:
        seconds = per_call(lambda: _learn(buffer, priorities))
        favoured, chosen = buffer.sample(return_info=True)
        buffer.update_priority(chosen["index"], torch.full([BATCH], FAVOUR))
        batch, info = buffer.sample(return_info=True)
        check_favoured(data.check(batch), info["priority_weight"], data.check(favoured))
        buffer.update_priority(chosen["index"], next(priorities))
        yield seconds


def slices(_: Path, steps: int) -> Rounds:
    sampler = SliceSampler(
        slice_len=Slices.LENGTH, end_key="terminated", truncated_key=None, cache_values=True
    )
    blocks = (Slices.between(t, t + BLOCK) for t in range(0, steps, BLOCK))
    buffer = _buffer(steps, blocks, sampler)
    extensions = cycle([_tensors(arrays) for arrays in Slices.extensions(steps)])

    def work() -> None:
        buffer.extend(next(extensions))
        for _ in range(Slices.BATCHES):
            buffer.sample()

    while True:
        seconds = per_call(work)
        Slices.check_extended(buffer.sample, steps)
        yield seconds


def add(_: Path, steps: int) -> Rounds:
    data = sized_for(steps)
    buffer = _buffer(steps, data.blocks(steps))
    episodes = _tensors(data.between(steps, steps + data.episode)).unbind(0)

    def add_all() -> None:
        for step in episodes:
            buffer.add(step)

    while True:
        seconds = per_call(add_all) / len(episodes)
        newest = (buffer.write_count + torch.arange(-BATCH, 0)) % steps
        data.check_newest(buffer[newest], episodes[-1])
        yield seconds


def cold_frames(folder: Path, steps: int, recording: str) -> Rounds:
    """Each frame is held once. A stack and its next frame are five rows, of any episodes."""
    data = Frames(recording)
    buffer = ReplayBuffer(storage=LazyMemmapStorage(steps, scratch_dir=folder))
    for piece in data.pieces(steps):
        buffer.extend(_tensors(piece))
    del buffer
    last: list[Any] = []

    def work() -> None:
        mapped = TensorDict.load_memmap(folder)
        for _ in range(COLD_BATCHES):
            rows = torch.randint(DEPTH - 1, steps - 1, [STACKS])
            windows = mapped["observation"][rows[:, None] + torch.arange(1 - DEPTH, 2)]
            last[:] = windows[:, :-1], windows[:, 1:], mapped.exclude("observation")[rows]["reward"]

    while True:
        seconds = once_cold(
            folder, work, min(steps, COLD_BATCHES * STACKS * DEPTH) * FRAME_BYTES / 2
        )
        data.check(*last)
        yield seconds


def _train(buffer: Any, steps: int, head: int) -> None:
    buffer.extend(_tensors(sized_for(steps).between(head, head + 1000)))
    priorities = _priorities(head)
    for _ in range(100):
        _learn(buffer, priorities)


def _loaded(folder: Path, steps: int) -> Any:
    buffer = _prioritized(steps, 0)
    buffer.loads(folder)
    return buffer


def checkpoint(folder: Path, steps: int) -> Rounds:
    buffer = _prioritized(steps, steps)
    for head in count(steps, 1000):
        _train(buffer, steps, head)
        seconds = once(lambda: buffer.dumps(folder))
        flush(folder)
        if head == steps:
            sized_for(steps).check(_loaded(folder, steps).sample())
        yield seconds


def resume(folder: Path, steps: int) -> Rounds:
    buffer = _prioritized(steps, steps)
    _train(buffer, steps, steps)
    buffer.dumps(folder)
    flush(folder)
    del buffer
    kept: list[Any] = []
    while True:
        kept.clear()
        gc.collect()
        seconds = once(lambda: kept.extend([loaded := _loaded(folder, steps), loaded.sample()]))
        sized_for(steps).check(kept[1])
        yield seconds
