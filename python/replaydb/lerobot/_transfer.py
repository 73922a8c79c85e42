"""Between a buffer's table and a `LeRobotDataset`, without holding either in memory."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.rl.buffer import guess_feature_info
from numpy.typing import NDArray

from .. import InvalidInputError, Table
from ._steps import INFO, Transition, infos_in, is_picture, states_in

_REWARD, _DONE = "next.reward", "next.done"
_FRAMES_AT_ONCE = 32


def check_dataset(dataset: LeRobotDataset, state_keys: Sequence[str]) -> None:
    if missing := [key for key in [*state_keys, "action", _REWARD] if key not in dataset.features]:
        raise InvalidInputError(f"the dataset has no {missing}; it has {list(dataset.features)}")


def transitions_of(dataset: LeRobotDataset, state_keys: Sequence[str]) -> Iterator[Transition]:
    """A dataset has no state after an episode's last frame, so that frame's own stands for it."""
    everything = range(len(dataset))
    blocks = (
        everything[start : start + _FRAMES_AT_ONCE] for start in everything[::_FRAMES_AT_ONCE]
    )
    frames = itertools.chain.from_iterable(map(dataset.__getitems__, blocks))
    for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame is not None
        if following is not None and following["episode_index"] != frame["episode_index"]:
            following = None
        done = bool(frame.get(_DONE, following is None))
        after = frame if done or following is None else following
        state, next_state = ({key: own[key][None] for key in state_keys} for own in (frame, after))
        info = {key.removeprefix(INFO): frame[key][None] for key in frame if key.startswith(INFO)}
        action, reward = frame["action"][None], frame[_REWARD].item()
        yield Transition(state, action, reward, next_state, done, False, info)


def write_dataset(
    table: Table, repo_id: str, fps: int, root: str | Path | None, task: str
) -> LeRobotDataset:
    schema = table.schema or {}
    fields = {"action": "action", _REWARD: "reward", _DONE: "terminated"} | states_in(schema)
    fields |= {name: name for name in infos_in(schema).values()}

    def frames(ids: NDArray[np.uint64]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(ids), _FRAMES_AT_ONCE):
            steps = table.get(ids[start : start + _FRAMES_AT_ONCE], fields=fields.values())
            for row in range(len(steps.ids)):
                yield {key: convert(key, steps[name][row]) for key, name in fields.items()}

    def convert(key: str, value: NDArray[Any]) -> NDArray[Any]:
        if key != _DONE and is_picture(key, schema[fields[key]]):
            return value.transpose(2, 0, 1)
        is_kept = key == _DONE or value.dtype == np.uint8 and _is_image(value, key)
        return np.atleast_1d(value if is_kept else value.astype(np.float32))

    first = next(frames(table.ids()[:1]))
    features = {key: guess_feature_info(value, key) for key, value in first.items()}
    features[_DONE]["dtype"] = "bool"
    dataset = LeRobotDataset.create(repo_id, fps, features, root=root, image_writer_threads=3)
    try:
        for episode in table.episodes():
            for frame in frames(table.episode(episode.id, fields=["reward"]).ids):
                dataset.add_frame(frame | {"task": task})
            dataset.save_episode()
    finally:
        dataset.finalize()
    return dataset


def _is_image(value: NDArray[Any], key: str) -> bool:
    return bool(guess_feature_info(value, key)["dtype"] == "image")
