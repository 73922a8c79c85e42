import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from .. import Batch, ClosedError, Database, InvalidInputError, Sampler, Table
from .._buffer_file import BufferFile, Existing
from .._paths import Source
from .._saves import Save, delete_overwritten
from . import _callers
from ._lead_ins import LeadIns
from ._memory import steps_of
from ._stacks import ChannelsOrder, FramePad, Stack, equal

_Arrays = Batch[NDArray[Any]]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3 that keeps its steps in the database at `path`.

    `save_replay_buffer` makes a checkpoint and writes only its name. `load_replay_buffer` restores
    it or, if the model's `path` is another, starts that file as a copy of it. These go in
    `replay_buffer_kwargs`:

    path, table: a file or a server's address, and the table's name there; or an open table.
    existing: "keep" or "clear" the steps that another run has recorded there. Without it they are
        an error. Imported steps are always kept.
    n_steps, gamma: n-step returns; by default the model's.
    frame_stack, channels_order, frame_pad: says that observations are stacks of that many frames,
        which are then stored once. The defaults suit `VecFrameStack`.
    keep_last: each save deletes all but that many of this run's newest saves.
    seed: for the draws; by default it comes from NumPy's generator, which the model seeds.
    open_options: keywords for `replaydb.open`, such as `cache_bytes`, or for `replaydb.connect`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: Source,
        table: str | None = None,
        existing: Existing | None = None,
        n_steps: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        channels_order: ChannelsOrder | None = None,
        frame_pad: FramePad | None = None,
        keep_last: int | None = None,
        seed: int | None = None,
        open_options: Mapping[str, Any] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidInputError(
                "leave optimize_memory_usage off: next observations are always stored once"
            )
        if frame_stack is None and (channels_order or frame_pad):
            raise InvalidInputError("channels_order and frame_pad need frame_stack")
        # The direct parent would allocate its arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._is_path_from_a_saved_model = _callers.are_settings_from_a_saved_model()
        model = _callers.model_being_set_up()
        self._conflict = _conflict(model, n_steps, gamma)
        # A saved model must still load, if only to be run.
        if self._conflict and not self._is_path_from_a_saved_model:
            raise InvalidInputError(self._conflict)
        if model is not None and model.n_steps != 1:
            n_steps = model.n_steps
        self.n_steps, self.gamma = n_steps or 1, gamma if model is None else model.gamma
        if self._is_path_from_a_saved_model and existing == "clear":
            # That was meant for the run before, and would now remove the model's own steps.
            existing = None
        capacity = self.buffer_size * n_envs
        self._file = BufferFile(path, table, capacity, keep_last, open_options, existing)
        if model is not None and (isinstance(path, Table) or self._file.address):
            # The model saves these, and must have no open table or token among them.
            model.replay_buffer_kwargs = {
                **model.replay_buffer_kwargs,
                **self._file.without_token().keywords(),
            }
        self._seed = int(np.random.randint(2**31)) if seed is None else seed
        self._frame_stack = frame_stack
        self._frame_pad: FramePad = frame_pad or "zero"
        self._is_seed_given = seed is not None
        # Where the database was before its folder was copied or renamed.
        self._former_paths: list[Path] = []
        # Each field's key in a Dict observation, and its space.
        self._parts: dict[str, tuple[str | None, spaces.Space[Any]]] = (
            {f"observation/{key}": (key, space) for key, space in observation_space.items()}
            if isinstance(observation_space, spaces.Dict)
            else {"observation": (None, observation_space)}
        )
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._stacks = {
            name: Stack(name, space, frame_stack, channels_order)
            for name, (_, space) in self._parts.items()
            if frame_stack is not None
        }
        self._forget_environments()

    def _forget_environments(self) -> None:
        self._was_done = np.zeros(self.n_envs, bool)
        # The stacks that the environments go on from, and how many more reach back too far.
        self._last_stacks: dict[str, NDArray[Any]] = {}
        self._lead_ins_due = np.zeros(self.n_envs, int)

    @property
    def table(self) -> Table:
        """The table with the steps, to import into or to read."""
        return self._file.table

    @cached_property
    def _sampler(self) -> Sampler:
        if self._conflict:
            raise InvalidInputError(self._conflict)
        options = self._choice_of_steps()
        if self._stacks:
            options.update(frame_stack=self._frame_stack, frame_pad=self._frame_pad)
        fields = ["observation", "next_observation", "action", "reward", "terminated"]
        if self.n_steps != 1:
            # VecNormalize clips each reward, so they can be summed only afterwards.
            options.update(n_step=self.n_steps, sum_rewards=False)
            fields.append("reward_mask")
        return self._file.sampler(self._seed, {"fields": fields, **options})

    def _choice_of_steps(self) -> dict[str, Any]:
        """More options for the sampler."""
        return {}

    @cached_property
    def _lead_ins(self) -> LeadIns:
        return LeadIns(self._file)

    def size(self) -> int:
        """The steps held for each environment."""
        return len(self.table) // self.n_envs

    def reset(self) -> None:
        """Removes every step. Checkpoints keep what they hold."""
        super().reset()
        self._file.clear()
        self._forget_environments()
        if self._stacks:
            self._lead_ins.clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        table = self._file.claim()
        done = np.asarray(done, bool).reshape(self.n_envs)
        terminated = truncated = done
        if True in done.tolist():
            timeouts = [bool(info.get("TimeLimit.truncated")) for info in infos]
            truncated = done & timeouts & self.handle_timeout_termination
            terminated = done & ~truncated
        steps, stacks, next_stacks = {}, {}, {}
        for name, (key, space) in self._parts.items():
            before, after = (
                self._rows(o if key is None else o[key], space) for o in (obs, next_obs)
            )
            if name in self._stacks:
                stacks[name], next_stacks[name] = self._frames(name, before, after, done)
                before, after = stacks[name][:, -1], next_stacks[name][:, -1]
            steps[name], steps[f"next_{name}"] = before, after
        steps["action"] = np.asarray(self._rows(action, self.action_space), self._action_dtype)
        steps["reward"] = np.asarray(reward, np.float32).reshape(self.n_envs)
        steps["terminated"], steps["truncated"] = terminated, truncated
        if stacks:
            self._cut_where_restarted(stacks)
        ids = table.add_vector(steps, autoreset="same_step")
        if stacks:
            self._keep_lead_ins(np.asarray(ids), stacks, done)
            # Images are views with their channels last, and reordering those is slow.
            self._last_stacks = {name: frames.copy("K") for name, frames in next_stacks.items()}
        self._was_done = done.copy()
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _rows(self, values: Any, space: spaces.Space[Any]) -> NDArray[Any]:
        return np.asarray(values, space.dtype).reshape(self.n_envs, *space.shape or ())

    def _frames(
        self, name: str, before: NDArray[Any], after: NDArray[Any], done: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Checks that all but the newest frames can be dropped, and put back."""
        stack = self._stacks[name]
        before, after = stack.frames(before), stack.frames(after)
        for env in range(self.n_envs):
            if self._was_done[env]:
                stack.check_start(before[env], self._frame_pad)
            # Under VecNormalize a final observation is only close to what was seen.
            if not done[env]:
                stack.check_shifts(before[env], after[env])
        return before, after

    def _cut_where_restarted(self, stacks: dict[str, NDArray[Any]]) -> None:
        """Begins an episode for each environment that does not go on from its last stack."""
        for env in (~self._was_done).nonzero()[0].tolist():
            last = self._last_stacks
            if last and all(equal(frames[env], last[name][env]) for name, frames in stacks.items()):
                continue
            self.table.end_episode(env)
            is_start = all(
                self._stacks[name].is_padded(frames[env], self._frame_pad)
                for name, frames in stacks.items()
            )
            self._lead_ins_due[env] = 0 if is_start else (self._frame_stack or 1) - 1

    def _keep_lead_ins(
        self, ids: NDArray[Any], stacks: dict[str, NDArray[Any]], done: NDArray[Any]
    ) -> None:
        lead_ins = self._lead_ins
        for env in self._lead_ins_due.nonzero()[0]:
            lead_ins.keep(int(ids[env]), {name: frames[env] for name, frames in stacks.items()})
            self._lead_ins_due[env] = 0 if done[env] else self._lead_ins_due[env] - 1

    def _fill_from(self, source: buffers.ReplayBuffer) -> None:
        """Adds the steps of one of SB3's own buffers, which may have other environments."""
        table = self._file.claim()
        if recorded := table._recorded_steps():
            raise InvalidInputError(
                f"{self._file.place} has {recorded} steps already; to move another buffer's "
                "there, call reset() on this one first, or choose another path"
            )
        own_envs, self.n_envs = self.n_envs, source.n_envs
        try:
            self._forget_environments()
            for step in steps_of(source):
                self.add(*step)
            for env in range(source.n_envs):
                table.end_episode(env)
        except BaseException:
            table.remove(table.ids()[len(table) - table._recorded_steps() :])
            raise
        finally:
            self.n_envs = own_envs
            self._forget_environments()
            self._count_rows()
        table.database.commit()

    def _count_rows(self) -> None:
        self.full = self.size() >= self.buffer_size
        self.pos = 0 if self.full else self.size()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """`ReplayBufferSamples`, or `DictReplayBufferSamples` for Dict observations."""
        self._file.claim()
        batch = self._sampler.sample(batch_size)
        if self._stacks:
            self._lead_ins.mend(batch)
        rewards = batch["reward"].astype(np.float32, copy=False).reshape(batch_size, self.n_steps)
        rewards, discounts = self._normalize_reward(rewards, env), None
        if self.n_steps != 1 and self.gamma is not None:
            mask = batch["reward_mask"]
            factors = self.gamma ** np.arange(self.n_steps, dtype=np.float32)
            rewards = (rewards * factors * mask).sum(axis=1, keepdims=True)
            lengths = mask.sum(axis=1, keepdims=True).astype(np.float32)
            discounts = self._tensor((self.gamma**lengths).astype(np.float32))
        # An imported dataset may have other dtypes than the spaces.
        actions = batch["action"].astype(self._action_dtype, copy=False)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._observations(batch, "", env),
            actions=self._tensor(actions.reshape(batch_size, self.action_dim)),
            next_observations=self._observations(batch, "next_", env),
            dones=self._tensor(batch["terminated"].astype(np.float32)[:, None]),
            rewards=self._tensor(rewards.astype(np.float32, copy=False)),
            discounts=discounts,
        )

    def _observations(self, batch: _Arrays, prefix: str, env: VecNormalize | None) -> Any:
        parts: dict[Any, NDArray[Any]] = {}
        for name, (key, space) in self._parts.items():
            values = batch[prefix + name].astype(space.dtype, copy=False)
            values = self._stacks[name].join(values) if name in self._stacks else values
            parts[key] = values[:, None] if isinstance(space, spaces.Discrete) else values
        normalized = self._normalize_obs(parts.get(None, parts), env)
        if isinstance(normalized, dict):
            return {key: self._tensor(values) for key, values in normalized.items()}
        return self._tensor(normalized)

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        raise InvalidInputError("steps have ids and not positions; use sample, or table.get")

    def __getstate__(self) -> dict[str, Any]:
        file = _callers.file_being_saved()
        pointer = _callers.path_of(file)
        side_tables = (self._lead_ins.table_name,) if self._stacks else ()
        checkpoint = self._file.save(b"", pointer)
        if pointer is not None:
            # The file has the name once it has been closed, which is when it is let go of.
            arguments = (self._file.database, checkpoint, pointer)
            weakref.finalize(file, _delete_overwritten_if_possible, *arguments).atexit = False
        passing = ("_sampler", "_lead_ins", "_last_stacks")
        return {name: value for name, value in self.__dict__.items() if name not in passing} | {
            "_file": self._file.without_token(),
            "_checkpoint": checkpoint,
            "_relative_path": self._file.way_from(pointer),
            "_side_tables": side_tables,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved_file: BufferFile = state["_file"]
        checkpoint, relative_path = state.pop("_checkpoint"), state.pop("_relative_path", None)
        save = Save(checkpoint, saved_file.path, relative_path)
        side_tables = state.pop("_side_tables", ())
        self.__dict__.update({"_former_paths": []} | state, _conflict=None, _is_seed_given=False)
        self._is_path_from_a_saved_model = True
        model, pointer = _callers.model_loading_a_buffer(), _callers.path_being_loaded()
        if model is not None:
            self._take_settings_of(model.replay_buffer)
        elif save.is_in(here := saved_file.as_given_here()):
            self._file = saved_file.moved_to(here)

        # In a folder that was copied or renamed, the saved model still names the original.
        beside = save.beside(pointer) if self._is_path_from_a_saved_model else None
        named, former = self._file.path.resolve(), {save.path.resolve(), *self._former_paths}
        if beside and beside != named and named in former:
            self._former_paths = sorted(former)
            self._file = self._file.moved_to(beside)
            if model is not None:
                model.replay_buffer_kwargs = {**model.replay_buffer_kwargs, "path": str(beside)}
        # A loaded model resets its environments, perhaps to the very observations that they had.
        self._file.load(save, pointer, keep_open=False, side_tables=side_tables)
        self._forget_environments()
        if self._stacks and not side_tables:
            self._lead_ins.clear()
        if self._file.capacity not in (None, self.buffer_size * self.n_envs):
            self.buffer_size = max((self._file.capacity or 0) // self.n_envs, 1)
            self._count_rows()

    def _take_settings_of(self, own: Any) -> None:
        """`own` is the buffer that the model was made with, which this one replaces."""
        if not isinstance(own, ReplayBuffer):
            raise InvalidInputError(
                f"the save is in {self._file.path}, which training on it would change; make the "
                "model with replay_buffer_class=replaydb.sb3.ReplayBuffer and a path of its own"
            )
        if isinstance(own, HerReplayBuffer) != isinstance(self, HerReplayBuffer):
            raise InvalidInputError(
                f"the save is of a {type(self).__name__}; give the model that replay_buffer_class"
            )
        stacking = (self._frame_stack, self._frame_pad)
        if own._stacks and (own._frame_stack, own._frame_pad) != stacking:
            raise InvalidInputError(
                f"the save has frame_stack and frame_pad {stacking}; give the model the same"
            )
        taken = ["_file", "_is_path_from_a_saved_model", "_conflict", "n_steps", "gamma", "n_envs"]
        taken += ["_is_seed_given", "_seed"] if own._is_seed_given else []
        self.__dict__.update({name: own.__dict__[name] for name in taken})

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayBuffer":
        raise InvalidInputError("a copy would share the buffer's table; copy its file instead")


def _conflict(
    model: OffPolicyAlgorithm | None, n_steps: int | None, gamma: float | None
) -> str | None:
    """Why these settings cannot give the returns that the model expects."""
    if model is None:
        lacks_gamma = n_steps not in (None, 1) and gamma is None
        return "n_steps needs gamma, since no model is making this buffer" if lacks_gamma else None
    models_steps = None if model.n_steps == 1 else model.n_steps
    for name, given, own in [("n_steps", n_steps, models_steps), ("gamma", gamma, model.gamma)]:
        if None not in (given, own) and given != own:
            return (
                f"replay_buffer_kwargs has {name}={given}, but the model has {own}; leave it out "
                "there, and the model's is used"
            )
    return None


def _delete_overwritten_if_possible(database: Database, newest: str, pointer: Path) -> None:
    # Whoever passed an open file may have renamed it, or closed the database, before letting go.
    with suppress(ClosedError, FileNotFoundError):
        delete_overwritten(database, newest, pointer)
