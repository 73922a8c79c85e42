"""What an import from a URL must give: the same as one of the files themselves."""

import h5py
import numpy as np
from conftest import Command
from expected import by_command, contents

HUB = "hf://datasets/lab/demos"


def assert_as_local(cli, *sources, **options):
    local = Command(cli.folder)
    local.db = cli.folder / "local.replay"
    by_command(local, *sources, **options)

    def described(command):
        episodes, steps = contents(command)
        return [
            (e.length, e.end, e.attributes | {"source_fingerprint": 0}) for e in episodes
        ], steps

    np.testing.assert_equal(described(cli), described(local))
    local.db.unlink()
    assert not leftovers(cli)


def leftovers(cli):
    return list((cli.folder / "temporary").iterdir())


def steps(rows, seed=0, width=1024):
    """Episodes of 100 steps, whose observations do not compress."""
    random = np.random.default_rng(seed)
    return {
        "observations": random.integers(0, 256, (rows, width), np.uint8),
        "actions": random.integers(0, 4, rows),
        "rewards": random.random(rows, np.float32),
        "terminals": np.arange(rows) % 100 == 99,
    }


def write(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path
