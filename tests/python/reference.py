"""D4RL's layout in plain NumPy: writing it, reading it, and what samples from it must be."""

import h5py
import numpy as np

OURS = {"observations": "observation", "actions": "action", "rewards": "reward"}
NOT_STORED = ["terminals", "timeouts", "next_observations"]


def make(rows=300, shape=(5,), dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    states = (random.random((rows + 1, *shape)) * 100).astype(dtype)
    time = np.arange(1, rows + 1)
    arrays = {
        "observations": states[:-1],
        "actions": random.integers(0, 9, rows),
        "rewards": random.random(rows, np.float32),
        "terminals": time % 70 == 0,
        "timeouts": time % 100 == 0,
        "next_observations": states[1:].copy(),
    }
    arrays["next_observations"][arrays["terminals"] | arrays["timeouts"]] += 1
    return arrays


def write_hdf5(path, arrays, file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **(options if np.ndim(array) else {}))
    return path


def read(path):
    if path.suffix == ".npz":
        return dict(np.load(path))
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {
            name: file[name][()]
            for name in names
            if isinstance(file[name], h5py.Dataset) and not name.startswith("metadata")
        }


def transitions(arrays):
    """Every row as a batch must have it, which rows end episodes, and which are transitions."""
    observations = arrays["observations"]
    rows = len(observations)
    terminated = arrays["terminals"].reshape(rows) != 0
    truncated = arrays.get("timeouts", np.zeros(rows)).reshape(rows) != 0
    following = np.roll(observations, -1, axis=0)
    is_last = terminated | truncated | (np.arange(rows) == rows - 1)
    if "next_observations" in arrays:
        is_last |= (arrays["next_observations"] != following).reshape(rows, -1).any(1)
        following, can_be_drawn = arrays["next_observations"], np.full(rows, True)
    else:
        following[is_last] = observations[is_last]
        can_be_drawn = ~is_last | terminated
    expected = {OURS.get(k, k): v for k, v in arrays.items() if k not in NOT_STORED}
    expected["next_observation"] = following
    expected["terminated"] = terminated
    expected["truncated"] = truncated | (is_last & ~terminated)
    return expected, is_last, can_be_drawn


def assert_rows(batch, expected, rows):
    assert set(batch) - {"ids", "step_ids", "weights", "probabilities"} == set(expected)
    for name, column in expected.items():
        wanted = column[rows].astype(column.dtype.newbyteorder("="))
        np.testing.assert_array_equal(batch[name], wanted, err_msg=name, strict=True)


def assert_table_holds(cli, arrays):
    expected, is_last, can_be_drawn = transitions(arrays)
    table = cli.json("info")["tables"]["default"]
    assert (table["steps"], table["episodes"]) == (len(is_last), is_last.sum())

    draws = min(20 * len(is_last), 200_000_000 // arrays["observations"][:1].nbytes // 4)
    batch = cli.sample("--batch-size", draws, "--seed", 0)
    assert_rows(batch, expected, batch["ids"])
    assert can_be_drawn[batch["ids"]].all()
    if draws == 20 * len(is_last):
        assert len(set(batch["ids"])) == can_be_drawn.sum()

    slices = cli.sample("--slice-length", 5, "--seed", 0, "--batch-size", 64)
    rows = slices["ids"][:, None] + np.arange(5, dtype=np.uint64)
    np.testing.assert_array_equal(slices["step_ids"], rows)
    assert not is_last[rows[:, :-1]].any()
    if "next_observations" not in arrays:
        del expected["next_observation"]
    assert_rows(slices, expected, rows)
