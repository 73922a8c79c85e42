from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from tensordict import is_tensor_collection
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers.utils import pin_memory_output

from .. import InvalidInputError, Table
from .._buffer_file import BufferFile, Existing
from .._paths import Source
from ._fields import to_tensordict
from ._parts import Storage, TableSampler, Writer


class ReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` that keeps its steps and priorities in the database at `path`.

    `dumps` and `state_dict` make a checkpoint and hold only its name. Loading restores it or, if
    `path` is another, starts that file as a copy of it. `"index"` holds step ids, so a priority
    that comes back after its step was evicted is skipped.

    capacity, table: the most steps to keep, and the table that has them.
    existing: "keep" or "clear" the steps that another run has recorded there. Without it they are
        an error. Imported steps are always kept.
    strategy: "uniform", "prioritized" or "shuffled", as for `Table.sampler`.
    alpha, beta, eps: for "prioritized"; by default 0.6, 0.4 and 1e-8.
    slice_len, slice_by, traj_key: batches of consecutive steps, flat as from `SliceSampler`. As
        there, uniform slices are by default uniform over episodes.
    seed: for the draws; by default it comes from PyTorch's generator.
    device: where batches go.
    keep_last: each save deletes all but that many of this run's newest saves.
    open_options: keywords for `replaydb.open`, such as `cache_bytes`.

    Other keywords, such as `batch_size`, `transform` and `priority_key`, go to TorchRL.
    """

    def __init__(
        self,
        path: Source,
        capacity: int | None = None,
        *,
        table: str | None = None,
        existing: Existing | None = None,
        strategy: Literal["uniform", "prioritized", "shuffled"] = "uniform",
        alpha: float | None = None,
        beta: float | None = None,
        eps: float | None = None,
        slice_len: int | None = None,
        slice_by: Literal["start", "episode"] | None = None,
        traj_key: str | tuple[str, ...] = ("collector", "traj_ids"),
        seed: int | None = None,
        device: torch.device | str | None = None,
        keep_last: int | None = None,
        open_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in ("sample_unit", "consume_after_n_samples", "dim_extend", "generator"):
            if options.get(name) is not None:
                raise InvalidInputError(f"a replaydb buffer does not take {name}")
        if slice_by is None and slice_len is not None and strategy == "uniform":
            slice_by = "episode"
        if slice_by is not None and slice_len is None:
            raise InvalidInputError("slice_by needs slice_len")
        sampling: dict[str, Any] = {"slice_length": slice_len, "slice_by": slice_by}
        sampling["strategy"] = strategy
        weighting = {"alpha": alpha, "beta": beta, "epsilon": eps}
        given = {name: float(value) for name, value in weighting.items() if value is not None}
        if strategy == "prioritized":
            sampling |= {"alpha": 0.6, "beta": 0.4, "epsilon": 1e-8} | given
        elif given:
            raise InvalidInputError("alpha, beta and eps need strategy='prioritized'")
        file = BufferFile(path, table, capacity, keep_last, open_options, existing)
        sampler = TableSampler(
            file, int(torch.randint(2**31, ()) if seed is None else seed), sampling
        )
        super().__init__(
            storage=Storage(file, sampler, None if device is None else torch.device(device)),
            sampler=sampler,
            writer=Writer((traj_key,) if isinstance(traj_key, str) else tuple(traj_key)),
            **{"collate_fn": _unchanged, **options},
        )

    @property
    def table(self) -> Table:
        """The table with the steps, to import into or to read."""
        file: BufferFile = self.storage.file
        return file.table

    def add(self, data: Any) -> Any:
        if self._sampler.is_prioritized:
            self._check_priorities(data)
        return super().add(data)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        # As in TorchRL, a buffer that is not prioritized takes any values under the priority key.
        has_priorities = self._sampler.is_prioritized and update_priority is not False
        if has_priorities:
            self._check_priorities(tensordicts)
        return super().extend(tensordicts, update_priority=has_priorities)

    def _check_priorities(self, data: Any) -> None:
        """TorchRL sets them only after it has stored the steps."""
        values = data.get(self.priority_key, None) if is_tensor_collection(data) else None
        if values is None or not values.numel():
            return
        priorities = values.reshape(data.batch_size.numel(), -1).amax(1).float()
        if not (priorities.isfinite() & (priorities >= 0)).all():
            raise InvalidInputError(
                f"{self.priority_key!r} has a value that is negative or not finite, so nothing was "
                "stored; give its absolute value"
            )

    def share(self, shared: bool = True) -> Any:
        """For a collector's processes, each of which then writes to the buffer's server."""
        if shared:
            self._storage.share()
        return super().share(shared)

    def __iter__(self) -> Iterator[Any]:
        """Batches without end or, if they are shuffled, for one round."""
        if not self._sampler.is_shuffled or self.batch_size is None:
            yield from super().__iter__()
            return
        # The last batch is meant to be smaller.
        self._warned_batch_size_conflict = True
        for left in range(self._sampler.steps_in_a_round(), 0, -self.batch_size):
            yield self.sample(min(left, self.batch_size))

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets the priority of each `data["index"]` to the largest value under `priority_key`."""
        priority = data.get(self.priority_key, None)
        if priority is not None and self._sampler.is_prioritized:
            self.update_priority(data.get("index"), priority)

    @pin_memory_output
    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        # One call picks and reads, so that no step is evicted in between.
        with self._replay_lock:
            batch = self._sampler.draw(batch_size).to_torch(self._storage.device)
        data = self._collate_fn(to_tensordict(batch, batch_size, self._storage.device))
        if self._sampler.slice_len is not None:
            _mark_slices(data, self._sampler.slice_len)
        if self._transform is not None and len(self._transform):
            data = self._transform(data)
        return data, {"index": batch.ids, **self._sampler.info(batch)}


def _unchanged(data: Any) -> Any:
    return data


def _mark_slices(data: Any, length: int) -> None:
    """Losses and recurrent modules find the edges of flat slices by these flags."""
    for name in ("done", "terminated", "truncated"):
        if ("next", name) not in data.keys(True):
            like = data.get(("next", "done"), torch.empty(len(data), 1, device=data.device))
            data.set(("next", name), torch.zeros_like(like, dtype=torch.bool))
    data.get(("next", "done"))[length - 1 :: length] = True
    data.get(("next", "truncated"))[length - 1 :: length] = True
    if "is_init" in data.keys():
        data.get("is_init")[::length] = True
