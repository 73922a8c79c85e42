"""Draws over all shards as one table would.

A batch takes two rounds of calls: one for the shards' masses, and one for the rows that a
multinomial over them has given to each. All its randomness comes from 16 bytes, so that a sampler's
position is in one place.
"""

import math
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error, InvalidInputError, NothingToSampleError, TimedOutError
from ._ids import own_ids
from ._limiter import Deadline, Limiter
from ._link import Link
from ._merge import Arrays, merge, rows_of
from ._shard import Masses
from ._values import whole

_SEED_BYTES = 16
_POLL_SECONDS = 0.02


class _Drawn(NamedTuple):
    batch: Arrays
    epochs: dict[int, int]
    """Of each shard that it has steps of."""


class Sampler:
    """Draws from every shard, with the chances and weights that one table would give.

    Copies of a named sampler share its position and `beta`. A pickled copy of an unnamed one has
    draws of its own, which follow from the seed and from how many copies began before it.
    """

    def __init__(
        self, link: Link, limiter: Limiter, name: str | None, options: dict[str, Any]
    ) -> None:
        self._link, self._limiter, self._table, self._name = link, limiter, limiter.table, name
        self._options = _checked(options)
        seed = self._options.pop("seed", None)
        self._seed = None if seed is None else whole("seed", seed)
        self._random = None if seed is None else np.random.default_rng(self._seed)
        self._key = uuid.uuid4().hex
        self._beta = self._options.get("beta", 0.4)
        self._survey()
        if name is not None:
            self._roll(0)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_random": None}

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be set between batches."""
        return self._roll(0)[1]

    @beta.setter
    def beta(self, beta: float) -> None:
        if not 0 <= beta < math.inf:
            raise InvalidInputError(f"beta must be finite and not negative, not {beta}")
        if self._options.get("strategy") != "prioritized":
            raise InvalidInputError(
                'beta has no effect without strategy="prioritized"; give the sampler that too, or '
                "leave beta out"
            )
        if self._name is None:
            self._beta = beta
        else:
            self._roll(0, float(beta))

    @property
    def num_eligible(self) -> int:
        """How many steps it can draw now; when slicing by episode, how many episodes."""
        return sum(masses.eligible for masses in self._survey()[1])

    def sample(self, n: float, *, timeout: float | None = None) -> Arrays:
        """Draws `n` samples. If no step can be drawn it raises an error, after waiting for up to
        `timeout` seconds if that is given. With a rate limiter it always waits."""
        return self._hand_over(self._draw(whole("n", n, least=1), timeout))

    def batches(self, n: float, *, prefetch: int = 2, exact: bool = True) -> "Batches":
        """An endless iterator of batches of `n`.

        With `exact=False` a thread draws up to `prefetch` ahead, which gives up exact resume. It
        draws half of them at once, so a larger `prefetch` takes fewer calls.
        """
        return Batches(self, whole("n", n, least=1), 0 if exact else whole("prefetch", prefetch))

    def _roll(self, count: int, beta: float | None = None) -> tuple[list[int], float]:
        if self._name is None:
            return list(self._generator().bytes(count) if count else b""), self._beta
        start = {"seed": self._seed, "beta": self._beta}
        faces, beta = self._link.ask(0, "roll", self._table, self._name, start, count, beta)
        return faces, beta

    def _generator(self) -> np.random.Generator:
        if self._seed is None:
            return np.random.default_rng()
        if self._random is None:
            copy = self._link.ask(0, "number_copy", self._key)
            self._random = np.random.default_rng([self._seed, copy])
        return self._random

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        strategy = self._options.get("strategy", "uniform")
        return f"<replaydb.ray.Sampler{name}, {strategy}, of table {self._table!r}>"

    def _survey(self) -> tuple[int, list[Masses]]:
        shards = self._link.ask_all("survey", self._table, self._key, self._options)
        return sum(steps for steps, _ in shards), [masses for _, masses in shards]

    def _wait_for_steps(self, deadline: Deadline, may_wait: bool) -> list[Masses]:
        while True:
            steps, masses = self._survey()
            if steps < self._limiter.min_size:
                cause = f"it has {steps} steps, and its limiter needs {self._limiter.min_size}"
            elif not any(shard.eligible for shard in masses):
                cause = (
                    f"none of its {steps} steps fits the sampler"
                    if steps
                    else "it has no steps to sample"
                )
            else:
                return masses
            if not (may_wait and deadline.left):
                error = TimedOutError if may_wait else NothingToSampleError
                raise error(f"table {self._table!r}: {cause}")
            time.sleep(min(_POLL_SECONDS, deadline.left))

    def _draw(self, count: int, timeout: float | None) -> _Drawn:
        deadline, may_wait = Deadline(timeout), timeout is not None or self._limiter.min_size > 0
        masses = self._wait_for_steps(deadline, may_wait)
        if self._limiter.has_ratio:
            self._limiter.admit(self._link, count, deadline, is_write=False)
            masses = self._wait_for_steps(deadline, may_wait)
        entropy, beta = self._roll(_SEED_BYTES)
        random = np.random.default_rng(entropy)
        while (drawn := self._draw_from(masses, count, beta, random)) is None:
            masses = self._wait_for_steps(deadline, may_wait)
        return drawn

    def _draw_from(
        self, masses: list[Masses], count: int, beta: float, random: np.random.Generator
    ) -> _Drawn | None:
        """`None` if a shard no longer has anything that it was chosen for."""
        # With no mass anywhere, one table draws uniformly too.
        by_mass = any(shard.total > 0 for shard in masses)
        sizes = np.array([shard.total if by_mass else shard.eligible for shard in masses], float)
        shares = sizes / sizes.sum()
        # The multinomial gives any rounding error to its last entry, which must not be empty.
        chosen = np.flatnonzero(shares).tolist()
        counts, seeds = (
            random.multinomial(count, shares[chosen]),
            random.integers(1 << 63, size=len(chosen)),
        )
        calls = {
            shard: (self._table, self._options, int(seed), int(rows))
            for shard, seed, rows in zip(chosen, seeds, counts, strict=True)
            if rows
        }
        parts, epochs, masses = {}, {}, list(masses)
        for shard, reply in self._link.call("draw", calls).items():
            if reply.value is None or (reply.value[1].total > 0) != by_mass:
                return None
            part, masses[shard] = reply.value
            parts[shard], epochs[shard] = part, reply.epoch

        least = min((shard.least for shard in masses if shard.least > 0), default=0.0)
        for shard, part in parts.items():
            if by_mass:
                step_masses = part.probabilities * masses[shard].total
                part.weights = ((least / step_masses) ** beta).astype(np.float32)
            part.probabilities = part.probabilities * shares[shard]
        return _Drawn(merge(parts, random.permutation(count)), epochs)

    def _hand_over(self, drawn: _Drawn) -> Arrays:
        batch = drawn.batch
        ids = batch.ids if batch.step_ids is None else batch.step_ids
        for shard, epoch in drawn.epochs.items():
            self._link.hand_over(shard, epoch, own_ids(ids, shard))
        return batch


class Batches(Iterator[Arrays]):
    """An endless iterator of batches. An error does not end it."""

    def __init__(self, sampler: Sampler, count: int, depth: int) -> None:
        self._sampler, self._count, self._depth = sampler, count, depth
        # A limiter might never admit several at once.
        self._per_draw = 1 if sampler._limiter.has_ratio else max(1, depth // 2)
        self._thread = ThreadPoolExecutor(1, "replaydb-prefetch")
        # A draw, and which of its batches.
        self._ahead: deque[tuple[Future[_Drawn], int]] = deque()

    def __next__(self) -> Arrays:
        drawn = self._take() or self._sampler._draw(self._count, None)
        # The thread never waits for steps or the limiter, so it cannot keep the process alive.
        while len(self._ahead) + self._per_draw <= self._depth:
            future = self._thread.submit(self._sampler._draw, self._count * self._per_draw, 0)
            self._ahead.extend((future, place) for place in range(self._per_draw))
        return self._sampler._hand_over(drawn)

    def _take(self) -> _Drawn | None:
        while self._ahead:
            future, place = self._ahead.popleft()
            try:
                batch, epochs = future.result()
            except Error:
                # If the cause lasts, the caller's own draw meets it.
                continue
            if self._sampler._link.is_current(epochs.items()):
                start = place * self._count
                return _Drawn(rows_of(batch, slice(start, start + self._count)), epochs)
        return None


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
    if (strategy := options.get("strategy", "uniform")) not in ("uniform", "prioritized"):
        raise InvalidInputError(
            f'a sharded table is sampled "uniform" or "prioritized", not {strategy!r}: '
            "no order is kept among the steps of different shards"
        )
    if "episodes" in options or options.get("whole_episodes"):
        raise InvalidInputError(
            "a sharded sampler cannot choose episodes or draw whole ones, since each shard numbers "
            "its own; use slice_length, or one database behind a server"
        )
    # Iterators can be neither sent nor read twice.
    if not isinstance(options.get("fields", ""), str):
        options["fields"] = list(options["fields"])
    if isinstance(options.get("windows"), Mapping):
        options["windows"] = {name: list(offsets) for name, offsets in options["windows"].items()}
    return options
