"""The values of `rate_limiter`, with Reverb's names and arguments. `Database.table` checks them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MinSize:
    """Batches wait while the table has fewer steps. Writes never wait."""

    min_size_to_sample: int


@dataclass(frozen=True)
class SampleToInsertRatio:
    """Once the table has its minimum size, each further step is sampled so often on average."""

    samples_per_insert: float
    min_size_to_sample: int
    error_buffer: float | tuple[float, float]
    """How far `inserted * samples_per_insert - sampled` may move from what it is at the minimum
    size; or its least and greatest values."""


@dataclass(frozen=True)
class Queue:
    """One sample for each step written, with writes at most `size` ahead.

    For a queue, also set `max_times_sampled=1` and sample with `strategy="fifo"`. A last step
    that none of its samplers can draw then leaves when its episode ends.
    """

    size: int


@dataclass(frozen=True)
class Stack:
    """As `Queue`, for sampling with `strategy="lifo"`."""

    size: int
