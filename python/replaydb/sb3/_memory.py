"""Reading the arrays of Stable-Baselines3's own buffers."""

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common import buffers


def steps_of(source: buffers.ReplayBuffer) -> Iterator[tuple[Any, ...]]:
    """The arguments of each `add` whose step it still has, oldest first."""
    size, is_shared = source.buffer_size, source.optimize_memory_usage
    # With shared observations, the oldest has been overwritten by the newest's next.
    first = source.pos - size + is_shared if source.full else 0
    for row in (position % size for position in range(first, source.pos)):
        if is_shared:
            following = _row(source.observations, (row + 1) % size)
        else:
            following = _row(source.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        rest = source.actions[row], source.rewards[row], source.dones[row], infos
        yield _row(source.observations, row), following, *rest


def _row(arrays: Any, row: int) -> Any:
    is_dict = isinstance(arrays, dict)
    return {key: array[row] for key, array in arrays.items()} if is_dict else arrays[row]
