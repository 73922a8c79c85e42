"""Batches on a JAX device. A `replaydb.Batch` is a pytree without this module too."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import jax

from . import Batch, Mix, Sampler, _pytrees

__all__ = ["batches"]

_pytrees.register()


def batches(
    sampler: Sampler | Mix, n: int, *, device: Any = None, prefetch: int = 2, exact: bool = True
) -> Iterator[Batch[jax.Array]]:
    """`sampler.batches`, each as `batch.to_jax(device)` gives it. `device` may be a sharding.

    A thread draws `prefetch` batches ahead, and JAX copies each while earlier work still runs. With
    `exact=False` that many also wait on the device, and a resumed run skips those.
    """
    drawn = sampler.batches(n, prefetch=prefetch, exact=exact)
    return _ahead((batch.to_jax(device) for batch in drawn), 0 if exact else prefetch)


def _ahead(placed: Iterator[Batch[jax.Array]], count: int) -> Iterator[Batch[jax.Array]]:
    waiting: deque[Batch[jax.Array]] = deque()
    for batch in placed:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.popleft()
