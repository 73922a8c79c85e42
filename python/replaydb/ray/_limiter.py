"""The rate limiter of a whole table.

One on each shard would deadlock, since batches go where the mass is and writes where their streams
are. So the first shard counts for all.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidInputError, TimedOutError
from .._limiters import MinSize, SampleToInsertRatio
from ._link import Link
from ._shard import MIN_SIZE, RATIO
from ._values import whole

# Waits are made of short calls, so that those of a caller that has gone do not linger.
_LONGEST_CALL = 1.0


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise InvalidInputError(f"timeout must be 0 seconds or more, not {timeout}")
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


@dataclass(frozen=True)
class Limiter:
    table: str
    min_size: int
    """0 if the table has no limiter."""
    has_ratio: bool

    def admit(self, link: Link, count: int, deadline: Deadline, *, is_write: bool) -> None:
        while self.has_ratio and count:
            try:
                link.ask(0, "admit", self.table, is_write, count, min(deadline.left, _LONGEST_CALL))
                return
            except TimedOutError:
                if not deadline.left:
                    raise


def check_limiter(given: Any, capacity: int | None) -> None:
    if given is None:
        return
    if not isinstance(given, MinSize | SampleToInsertRatio):
        raise InvalidInputError(
            f"a sharded table takes MinSize or SampleToInsertRatio, not {given!r}: "
            "the steps of different shards have no order for a queue or a stack"
        )
    if whole("min_size_to_sample", given.min_size_to_sample, least=1) > (capacity or math.inf):
        raise InvalidInputError(f"{given!r} needs more steps than the capacity of {capacity}")


def open_limiter(
    link: Link,
    table: str,
    given: MinSize | SampleToInsertRatio | None,
    names: list[str],
    is_new: bool,
) -> Limiter:
    """`names` are those of the first shard's tables."""
    stored = next((kind for kind in (MIN_SIZE, RATIO) if kind + table in names), None)
    if given is None:
        min_size = link.ask(0, "make_table", stored + table, {}) if stored else 0
        return Limiter(table, min_size, stored == RATIO)
    kind = MIN_SIZE if isinstance(given, MinSize) else RATIO
    if kind != stored and (stored or not is_new):
        raise InvalidInputError(f"table {table!r} was created with another limiter than {given!r}")
    options = {"capacity": given.min_size_to_sample, "rate_limiter": given}
    return Limiter(table, link.ask(0, "make_table", kind + table, options), kind == RATIO)
