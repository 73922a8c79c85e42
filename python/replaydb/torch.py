"""Batches for PyTorch's `DataLoader`."""

import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from . import Batch, InvalidInputError, Sampler, Table
from ._paths import Place, Source

__all__ = ["ReplayDataset"]

# Their counters stay under 32 KiB: PyTorch copies more on threads, which hangs in a forked process.
_MAX_WORKERS = 128
_RANKS_PER_MACHINE = 32


class _Rank(NamedTuple):
    number: int
    among: int


class ReplayDataset(IterableDataset[Batch[torch.Tensor]]):
    """Whole batches from a table, for `DataLoader(dataset, batch_size=None)`.

    `source` is a table, or the path or address of a database that has one named `table` or
    "default". Each worker connects to a server, or opens a file read-only and follows its commits.
    They share a file's steps through the system's page cache, and each has a cache of `cache_bytes`
    for what is stored compressed.

    An epoch has `batches` batches over all the workers of one rank, or no end. Each worker, epoch
    and rank has its own stream, which depends only on `seed`; with `strategy="shuffled"`, all the
    workers and ranks share an epoch's rounds. Epochs count up by themselves, and `set_epoch` sets
    the next after a restart. `rank` is by default that of `torch.distributed`.

    `timeout` is as for `Sampler.sample`, and the other options are those of `Table.sampler`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        table: str | None = None,
        batches: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        cache_bytes: int | None = None,
        timeout: float | None = None,
        **sampler_options: Any,
    ) -> None:
        if sampler_options.get("episodes") is not None:
            # Every epoch reads them again.
            sampler_options["episodes"] = list(sampler_options["episodes"])
        self._source = Place.of(source, table)
        self._source.check_cache(cache_bytes)
        if isinstance(source, Table):
            # Wrong options are reported here rather than in a worker.
            _sampler(source, sampler_options)
        self._batch_size, self._batches, self._timeout = batch_size, batches, timeout
        self._seed, self._rank, self._cache_bytes = seed, rank, cache_bytes
        self._sampler_options = sampler_options
        # A process that unpickled the dataset, and the rank of the one that pickled it.
        self._sender: tuple[int, _Rank] | None = None
        # Each worker of each rank counts its epochs here, where the count outlives it.
        self._epochs = torch.zeros(_RANKS_PER_MACHINE, _MAX_WORKERS, dtype=torch.int32)
        self._share_epochs()
        self._opened: tuple[int, Table] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that of `epoch`."""
        self._epochs[self._own_rank().number % _RANKS_PER_MACHINE] = epoch

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("the dataset has no end; give it a number of batches")
        return self._batches

    def __iter__(self) -> Iterator[Batch[torch.Tensor]]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if workers > _MAX_WORKERS:
            raise InvalidInputError(f"there are {workers} workers; the limit is {_MAX_WORKERS}")
        rank = self._own_rank()
        epochs = self._epochs[rank.number % _RANKS_PER_MACHINE]
        epoch = int(epochs[worker])
        epochs[worker] += 1
        if worker == 0:
            # A later loader may have more workers, which must agree on its epoch.
            epochs[workers:] = epoch + 1
        options, key = self._sampler_options, [rank.number, epoch, worker]
        if options.get("strategy") == "shuffled":
            options, key = options | {"_turns": self._turns(rank, worker, workers)}, [epoch]
        seed = np.random.SeedSequence(self._seed, spawn_key=key).generate_state(1, np.uint64)
        sampler = _sampler(self._table(), options | {"seed": int(seed[0])})
        turns = itertools.count() if self._batches is None else range(worker, len(self), workers)
        return (sampler.sample(self._batch_size, timeout=self._timeout).to_torch() for _ in turns)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None, "_sender": self._own_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _sender=(os.getpid(), state["_sender"]))
        self._share_epochs()

    def _share_epochs(self) -> None:
        self._epochs.share_memory_()  # type: ignore[no-untyped-call]

    def _turns(self, rank: _Rank, worker: int, workers: int) -> tuple[int, int]:
        """The worker's first batch among those of all ranks, and the distance to its next."""
        if self._batches is not None:
            return rank.number * self._batches + worker, workers
        if rank.number >= rank.among:
            raise InvalidInputError(
                f"rank {rank.number} cannot share endless shuffled rounds without knowing how many "
                "ranks there are; give `batches`, or set WORLD_SIZE on every rank"
            )
        return worker * rank.among + rank.number, workers * rank.among

    def _own_rank(self) -> _Rank:
        # A spawned worker is not in the process group, so it goes by its loader's rank.
        if get_worker_info() and self._sender and self._sender[0] == os.getpid():
            return self._sender[1]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return _Rank(rank if self._rank is None else self._rank, ranks)

    def _table(self) -> Table:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), self._source.open(self._cache_bytes)
        return self._opened[1]


def _sampler(table: Table, options: dict[str, Any]) -> Sampler:
    sampler = table.sampler(**options)
    if table.database.address is None and sampler._is_limited():
        raise InvalidInputError(
            f"table {table.name!r} has a rate limiter or max_times_sampled, which would not count "
            "what a ReplayDataset reads; serve it, or use table.sampler(...).batches(n)"
        )
    return sampler


def _collate(batches: list[Batch[Any]], **_: Any) -> Batch[Any]:
    """PyTorch would stack the fields, and keep only the first batch's ids and weights."""
    stacked: Batch[Any] = Batch(default_collate([dict(batch) for batch in batches]))
    for name in vars(batches[0]):
        if not name.startswith("_"):
            setattr(stacked, name, default_collate([getattr(batch, name) for batch in batches]))
    return stacked


default_collate_fn_map[Batch] = _collate
