"""Q-learning on vectors in JAX, which has no buffer of its own. Most of its users index NumPy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import replaydb

from .measure import BATCH, Arrays, Rounds, ensure, per_call
from .vectors import WIDE


def _value(layers: list[Any], observation: Any) -> Any:
    for layer in layers[:-1]:
        observation = jax.nn.relu(observation @ layer)
    return (observation @ layers[-1])[:, 0]


def _loss(layers: list[Any], batch: Any) -> Any:
    later = jax.lax.stop_gradient(_value(layers, batch["next_observation"]))
    target = jax.numpy.tanh(batch["reward"]) + 0.99 * later * ~batch["terminated"]
    return ((_value(layers, batch["observation"]) - target) ** 2).mean()


def _improved(layers: list[Any], batch: Any) -> list[Any]:
    slopes = jax.grad(_loss)(layers, batch)
    return [layer - 1e-4 * slope for layer, slope in zip(layers, slopes, strict=True)]


def _from_numpy(steps: Arrays) -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    while True:
        rows = random.integers(len(steps["reward"]), size=BATCH)
        yield {name: values[rows] for name, values in steps.items()}


def train(folder: Path, steps: int, with_replaydb: bool) -> Rounds:
    values, random = WIDE.at(np.arange(steps)), np.random.default_rng(0)
    batches: Iterator[Any] = _from_numpy(values)
    if with_replaydb:
        table = replaydb.open(folder / "db").table()
        table.extend(values)
        batches = table.sampler().batches(BATCH)
    shapes = [(17, 256), (256, 256), (256, 1)]
    layers = [0.05 * random.standard_normal(shape, np.float32) for shape in shapes]
    improved = jax.jit(_improved)

    def learn() -> None:
        layers[:] = jax.block_until_ready(improved(layers, next(batches)))

    while True:
        seconds = per_call(learn, 1.0)
        WIDE.check(next(batches))
        ensure(np.isfinite(layers[0]).all(), "weights")
        yield seconds
