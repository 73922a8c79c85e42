"""The three kinds of dump that d3rlpy has written."""

import h5py
import numpy as np
import pytest
import seeded
from expected import (
    FIXTURES,
    Episode,
    assert_holds,
    copy_of,
    cut_off,
    ending,
    imported,
    overwrite,
    refused,
)

VERSIONS = ["d3rlpy-2", "d3rlpy-1.1", "d3rlpy-1.0"]


def expected(version):
    episodes = []
    for e in seeded.d3rlpy():
        fields = {"observation": e["observations"], "action": e["actions"], "reward": e["rewards"]}
        if version == "d3rlpy-2":
            fields["reward"] = e["rewards"][:, None]
        if version == "d3rlpy-1.0":
            fields |= {"action": e["actions"][:-1], "reward": e["rewards"][1:]}
        episodes.append(Episode(len(fields["reward"]), ending(e["terminated"]), fields))
    return episodes


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version(cli, version):
    assert imported(cli, FIXTURES / version / "vectors.h5")["format"] == "d3rlpy"
    assert_holds(cli, expected(version))


def test_tuple_observations(cli):
    cli.run("import", FIXTURES / "d3rlpy-2" / "tuples.h5")
    wanted = [
        episode.without("observation").having(
            {"observation/0": source["observations"], "observation/1": source["pixels"]}
        )
        for episode, source in zip(expected("d3rlpy-2"), seeded.d3rlpy(), strict=True)
    ]
    assert_holds(cli, wanted[:2])


def test_terminals_on_the_last_two_rows_end_one_episode(cli):
    path = copy_of(cli, "d3rlpy-1.1") / "vectors.h5"
    with h5py.File(path, "a") as file:
        overwrite(file, "terminals", lambda flags: np.maximum(flags, np.roll(flags, -1)))
    cli.run("import", path)
    assert_holds(cli, expected("d3rlpy-1.1"))


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_rows_after_the_last_end_are_a_cut_episode(cli, version):
    path = copy_of(cli, version) / "vectors.h5"
    with h5py.File(path, "a") as file:
        file["terminals"][-1] = file["episode_terminals"][-1] = 0
    cli.run("import", path)
    *whole, last = expected(version)
    assert_holds(cli, [*whole, last.between(0, last.length, "cut")])


@pytest.mark.parametrize("version", VERSIONS)
def test_a_cut_off_file_is_refused(cli, version):
    path = copy_of(cli, version) / "vectors.h5"
    with refused(cli, path, path.name, "cut off"):
        cut_off(path)


@pytest.mark.parametrize(
    ("version", "name"),
    [("d3rlpy-2", "actions_10"), ("d3rlpy-1.1", "episode_terminals"), ("d3rlpy-1.0", "rewards")],
)
def test_a_short_array_is_refused(cli, version, name):
    path = copy_of(cli, version) / "vectors.h5"
    with refused(cli, path, path.name, name), h5py.File(path, "a") as file:
        overwrite(file, name, lambda values: values[:-1])


@pytest.mark.parametrize("name", ["observations_10", "rewards_4", "terminated_4"])
def test_a_missing_array_is_refused(cli, name):
    path = copy_of(cli, "d3rlpy-2") / "vectors.h5"
    with refused(cli, path, path.name, name), h5py.File(path, "a") as file:
        del file[name]
