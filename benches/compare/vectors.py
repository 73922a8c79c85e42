"""Steps whose every value follows from their number, so that any batch can be checked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .measure import ALPHA, BATCH, BETA, Array, Arrays, ensure

BLOCK = 10_000
# A reward's bits are its step's number times this, which the inverse undoes.
_SCRAMBLER, _MODULUS = 0x2545F491, 1 << 30


def noise(numbers: Array, width: int, salt: int = 0) -> Array:
    """Floats from -1 to 1, which compress as little as a simulator's."""
    bits = numbers.astype(np.uint32)[:, None] * np.uint32(width) + np.arange(width, dtype=np.uint32)
    bits += np.uint32(salt * 0x9E3779B9 % 2**32)
    for factor in (0x7FEB352D, 0x846CA68B):
        bits ^= bits >> 16
        bits *= np.uint32(factor)
    floats: Array = (bits ^ bits >> 16).view(np.int32).astype(np.float32) / np.float32(2**31)
    return floats


def numbers_of(rewards: Any) -> Array:
    bits = np.asarray(rewards).reshape(-1).view(np.uint32).astype(np.int64)
    numbers: Array = bits * pow(_SCRAMBLER, -1, _MODULUS) % _MODULUS
    return numbers


def _rewards(numbers: Array) -> Array:
    bits: Array = (numbers * _SCRAMBLER % _MODULUS).astype(np.uint32)
    return bits.view(np.float32)


def ensure_same(batch: Mapping[str, Any], expected: Arrays) -> None:
    for name, values in expected.items():
        given = np.asarray(batch[name])
        ensure(given.dtype == values.dtype and given.tobytes() == values.tobytes(), name)


@dataclass(frozen=True)
class Vectors:
    observation: int = 17
    action: int = 6
    has_discount: bool = False
    episode: int = 1000

    @property
    def step_bytes(self) -> int:
        """Without the next observation and the flags."""
        return 4 * (self.observation + self.action + 1 + self.has_discount)

    def at(self, numbers: Array) -> Arrays:
        is_last = (numbers + 1) % self.episode == 0
        following = noise(numbers + 1, self.observation)
        following[is_last] = noise(numbers[is_last], self.observation, salt=1)
        steps = {
            "observation": noise(numbers, self.observation),
            "action": noise(numbers, self.action, salt=2),
            "reward": _rewards(numbers),
            "next_observation": following,
        }
        if self.has_discount:
            return {**steps, "discount": np.where(is_last, 0, 1).astype(np.float32)}
        return {**steps, "terminated": np.zeros_like(is_last), "truncated": is_last}

    def between(self, start: int, stop: int) -> Arrays:
        return self.at(np.arange(start, stop))

    def blocks(self, stop: int, start: int = 0) -> Iterator[Arrays]:
        return (self.between(t, min(t + BLOCK, stop)) for t in range(start, stop, BLOCK))

    def single_steps(self, start: int) -> list[dict[str, Any]]:
        """Whole episodes as an environment gives them: arrays, and Python's numbers."""
        steps = self.between(start, start + 5 * self.episode)
        columns = [list(v) if v.ndim > 1 else v.tolist() for v in steps.values()]
        return [dict(zip(steps, values, strict=True)) for values in zip(*columns, strict=True)]

    def check(self, batch: Mapping[str, Any], but: str = "") -> Array:
        """Returns the steps' numbers."""
        numbers = numbers_of(batch["reward"])
        ensure(len(numbers) == BATCH and len(np.unique(numbers)) > BATCH // 2, "number of steps")
        ensure_same(batch, {name: v for name, v in self.at(numbers).items() if name != but})
        return numbers

    def check_newest(self, batch: Mapping[str, Any], last_added: Mapping[str, Any]) -> None:
        last = numbers_of(np.float32(last_added["reward"]))
        ensure(np.array_equal(self.check(batch), last + np.arange(1 - BATCH, 1)), "newest steps")


WIDE = Vectors()
NARROW = Vectors(observation=2, action=1)
TRANSITIONS = Vectors(observation=11, action=3, has_discount=True)


def sized_for(steps: int) -> Vectors:
    return NARROW if steps > 10_000_000 else WIDE


def loading_order(steps: int, shuffled: bool) -> Array:
    return np.random.default_rng(0).permutation(steps) if shuffled else np.arange(steps)


def priority_batches(seed: int = 0) -> list[Array]:
    """A hundred, which are made ahead so that no contestant is timed on it."""
    return list(np.random.default_rng(seed).uniform(0.1, 2, (100, BATCH)).astype(np.float32))


def check_favoured(numbers: Array, weights: Any, favoured: Array) -> None:
    """Of a batch drawn after `favoured` steps got `FAVOUR`, among others of 0.1 to 2."""
    is_favoured = np.isin(numbers, favoured)
    ensure(is_favoured.mean() > 0.9, "share of steps with a high priority")
    most, least = ((FAVOUR / np.array([2, 0.1])) ** (-ALPHA * BETA)).tolist()
    chosen = np.asarray(weights).reshape(-1)[is_favoured]
    ensure(np.all((0.99 * least < chosen) & (chosen < 1.01 * most)), "weights")


FAVOUR = 1e13


class Slices:
    """Two floats a step, in episodes of 100."""

    EPISODE, LENGTH, COUNT, BATCHES, EXTENSION = 100, 16, 16, 20, 1000

    @classmethod
    def between(cls, start: int, stop: int) -> Arrays:
        return cls._at(np.arange(start, stop))

    @classmethod
    def extensions(cls, start: int) -> list[Arrays]:
        """So many that no chunk holds one twice."""
        starts = range(start, start + 50 * cls.EXTENSION, cls.EXTENSION)
        return [cls.between(t, t + cls.EXTENSION) for t in starts]

    @classmethod
    def check_extended(cls, sample: Callable[[], Mapping[str, Any]], first_added: int) -> None:
        """Draws until it meets a step that an extension has added."""
        for _ in range(100_000):
            cls.check(batch := sample())
            if numbers_of(batch["reward"]).max() >= first_added:
                return
        ensure(False, "extensions: none is drawn")

    @classmethod
    def _at(cls, numbers: Array) -> Arrays:
        is_last = (numbers + 1) % cls.EPISODE == 0
        return {
            "action": noise(numbers, 1)[:, 0],
            "reward": _rewards(numbers),
            "terminated": is_last,
        }

    @classmethod
    def check(cls, batch: Mapping[str, Any]) -> None:
        numbers = numbers_of(batch["reward"])
        ensure_same(batch, {"action": cls._at(numbers)["action"]})
        slices = numbers.reshape(cls.COUNT, cls.LENGTH)
        ensure(np.all(np.diff(slices) == 1), "order within a slice")
        ensure(np.all(slices[:, 0] // cls.EPISODE == slices[:, -1] // cls.EPISODE), "slice edges")
