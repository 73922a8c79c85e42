"""LeRobot's replay buffer, with its steps in a file."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.rl import buffer as original

from .. import InvalidInputError, Sampler, Table
from .._buffer_file import BufferFile, Existing
from .._paths import Source
from . import _steps, _transfer
from ._steps import CAMERA, State, Transition, is_picture, to_tensor

Augmentation = Callable[[torch.Tensor], torch.Tensor]
Images = Mapping[str, Literal["jpeg", "png"]]


class ReplayBuffer(original.ReplayBuffer):
    """`lerobot.rl.buffer.ReplayBuffer`, whose steps outlive the process.

    Steps are committed at the end of each episode, and every second. A next state is stored once
    where it equals the following state, whatever `optimize_memory` is. Batches have only the
    `state_keys`, if there are any.

    path, table: where the steps are.
    existing: "keep" or "clear" the steps that another run has recorded there. Without it they are
        an error.
    images: "png" or "jpeg" for some cameras, whose floats are then rounded to 8 bits.
    seed: for the draws; by default it comes from PyTorch's generator.
    open_options: keywords for `replaydb.open`.
    """

    def __init__(
        self,
        capacity: int | None,
        device: str = "cuda:0",
        state_keys: Iterable[str] | None = None,
        image_augmentation_function: Augmentation | None = None,
        use_drq: bool = True,
        storage_device: str = "cpu",
        optimize_memory: bool = False,
        *,
        path: Source,
        table: str | None = None,
        existing: Existing | None = None,
        images: Images | None = None,
        seed: int | None = None,
        open_options: Mapping[str, Any] | None = None,
    ) -> None:
        # The base class is not set up, since all that it holds is storage.
        if capacity is not None and capacity < 1:
            raise InvalidInputError(f"capacity must be at least 1, not {capacity}")
        if torch.device(storage_device).type != "cpu":
            raise InvalidInputError("the steps are in a file; leave storage_device as 'cpu'")
        if not isinstance(images, Mapping | None) or any(
            not key.startswith(CAMERA) for key in images or {}
        ):
            raise InvalidInputError(
                f"images must map keys such as {CAMERA!r} to 'jpeg' or 'png', not {images!r}"
            )
        self.capacity, self.device, self.storage_device = capacity, device, storage_device
        self.state_keys = list(state_keys or [])
        self.use_drq, self.optimize_memory = use_drq, optimize_memory
        shift = functools.partial(original.random_shift, pad=4)
        if image_augmentation_function is None:
            image_augmentation_function = torch.compile(shift) if use_drq else shift
        self.image_augmentation_function = image_augmentation_function
        self._images = dict(images or {})
        self._file = BufferFile(path, table, capacity, None, open_options, existing)
        if self._images:
            self._file.images = {_steps.field_of(key): kind for key, kind in self._images.items()}
        self._seed = int(torch.randint(2**31, ())) if seed is None else seed
        self._sampler: Sampler | None = None
        self._lock = threading.RLock()

    @property
    def table(self) -> Table:
        """Where the steps are. `table.database.commit()` makes all of them durable."""
        with self._lock:
            return self._file.table

    def __len__(self) -> int:
        return len(self.table)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def initialized(self) -> bool:
        return len(self) > 0

    def add(
        self,
        state: State,
        action: torch.Tensor,
        reward: float,
        next_state: State | None,
        done: bool,
        truncated: bool,
        complementary_info: Mapping[str, torch.Tensor | float] | None = None,
    ) -> None:
        """`next_state` may be `None` with `optimize_memory`, if it is so in every step."""
        if next_state is None and not self.optimize_memory:
            raise InvalidInputError("next_state is needed, unless optimize_memory is set")
        given = Transition(state, action, reward, next_state, done, truncated, complementary_info)
        self._store(given)
        if done or truncated:
            self.table.database.commit()

    def _store(self, transition: Transition) -> None:
        with self._lock:
            table = self._file.claim()
            step = _steps.to_step(transition, table.schema, self._images)
            # Unlike `add`, this cuts the episode where a state is not the last next state.
            table.extend({name: np.asarray(value)[None] for name, value in step.items()})

    def sample(self, batch_size: int) -> dict[str, Any]:
        """As in LeRobot, a batch is no larger than the buffer, and all of it is float32."""
        with self._lock:
            table = self._file.claim()
            if not (size := len(table)):
                raise RuntimeError("the buffer is empty; add transitions before sampling")
            schema = table.schema or {}
            states, infos = self._chosen(_steps.states_in(schema)), _steps.infos_in(schema)
            if self._sampler is None:
                pairs = [prefix + name for name in states.values() for prefix in ("", "next_")]
                fields = [*pairs, "action", "reward", *infos.values()]
                self._sampler = table.sampler(seed=self._seed, fields=fields)
            steps = self._sampler.sample(min(batch_size, size))
            # A sampler would show the last step of a cut episode as truncated.
            steps.update(table.get(steps.ids, fields=["terminated", "truncated"]))

        def tensor(name: str, has_pictures: bool = False) -> torch.Tensor:
            return to_tensor(steps[name], self.device, has_pictures)

        state, next_state = {}, {}
        for key, name in states.items():
            pair = [tensor(own, is_picture(key, schema[name])) for own in (name, f"next_{name}")]
            if self.use_drq and key.startswith(CAMERA):
                pair = list(self.image_augmentation_function(torch.cat(pair)).chunk(2))
            state[key], next_state[key] = pair
        return {
            "state": state,
            "action": tensor("action"),
            "reward": tensor("reward"),
            "next_state": next_state,
            "done": tensor("terminated"),
            "truncated": tensor("truncated"),
            "complementary_info": {key: tensor(name) for key, name in infos.items()} or None,
        }

    def _chosen(self, states: dict[str, str]) -> dict[str, str]:
        if not states or not set(self.state_keys) <= set(states):
            raise InvalidInputError(
                f"state_keys are {self.state_keys}, but the steps have {list(states)}"
            )
        return {key: states[key] for key in self.state_keys or states}

    def get_iterator(
        self, batch_size: int, async_prefetch: bool = True, queue_size: int = 2
    ) -> Iterator[dict[str, Any]]:
        """Endless. With `async_prefetch` a thread draws ahead, and its errors are raised here."""
        while not async_prefetch:
            yield self.sample(batch_size)
        with ThreadPoolExecutor(1) as thread:
            ahead = deque(thread.submit(self.sample, batch_size) for _ in range(queue_size))
            while True:
                ahead.append(thread.submit(self.sample, batch_size))
                yield ahead.popleft().result()

    @classmethod
    def from_lerobot_dataset(
        cls,
        lerobot_dataset: LeRobotDataset,
        device: str = "cuda:0",
        state_keys: Iterable[str] | None = None,
        capacity: int | None = None,
        image_augmentation_function: Augmentation | None = None,
        use_drq: bool = True,
        storage_device: str = "cpu",
        optimize_memory: bool = False,
        **file_options: Any,
    ) -> "ReplayBuffer":
        """`file_options` are `path` and the keywords that follow it in the constructor."""
        if not (keys := list(state_keys or [])):
            raise InvalidInputError("state_keys must say which of the dataset's keys are the state")
        _transfer.check_dataset(lerobot_dataset, keys)
        if capacity is None:
            capacity = len(lerobot_dataset)
        elif capacity < len(lerobot_dataset):
            raise InvalidInputError(
                f"a capacity of {capacity} does not hold {len(lerobot_dataset)} frames; raise it"
            )
        settings = (image_augmentation_function, use_drq, storage_device, optimize_memory)
        buffer = cls(capacity, device, keys, *settings, **file_options)
        for transition in _transfer.transitions_of(lerobot_dataset, keys):
            buffer._store(transition)
        buffer.table.database.commit()
        return buffer

    def to_lerobot_dataset(
        self,
        repo_id: str,
        fps: int = 1,
        root: str | Path | None = None,
        task_name: str = "from_replay_buffer",
    ) -> LeRobotDataset:
        """An episode also ends where a next state is not the following step's state."""
        with self._lock:
            if not len(self):
                raise InvalidInputError("the buffer is empty, so it makes no dataset")
            return _transfer.write_dataset(self.table, repo_id, fps, root, task_name)
