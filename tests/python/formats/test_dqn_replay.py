"""Checkpoints that Dopamine's ring buffer wrote."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
import seeded
from expected import (
    FIXTURES,
    Episode,
    assert_holds,
    copy_of,
    cut_off,
    either_interface,
    imported,
    joined,
    opened,
    refused,
)


def played():
    return [Episode(len(e["reward"]), "terminated", e) for e in seeded.dopamine()]


def in_the_wrapped_ring():
    """Of 59 rows the last 40 remain, which begin 6 steps into the second episode."""
    _, second, third, fourth, last = played()
    return [second.between(6, 12, "terminated"), third, fourth, replace(last, end="cut")]


def checkpoint(cli, number):
    folder = copy_of(cli, "dopamine") / "run"
    for path in folder.glob(f"*.{1 - number}.gz"):
        path.unlink()
    return folder


def overwrite(path, change):
    with gzip.open(path) as file:
        values = change(np.load(file))
    with gzip.open(path, "wb") as file:
        np.save(file, values)


def put(path, rows, new):
    def change(values):
        values[rows] = new
        return values

    overwrite(path, change)


def test_a_ring_that_is_not_full_loses_only_its_padding(cli):
    summary = imported(cli, checkpoint(cli, 0))
    assert (summary["format"], summary["steps"]) == ("dqn-replay", 20)
    assert_holds(cli, played()[:3])


def test_a_wrapped_ring_is_read_from_its_oldest_row(cli):
    cli.run("import", checkpoint(cli, 1))
    assert_holds(cli, in_the_wrapped_ring())


@pytest.mark.parametrize("shift", [0, 6, 7, 8, 9, 10])
def test_a_ring_can_wrap_anywhere_in_the_padding(cli, shift):
    folder = checkpoint(cli, 1)
    for path in folder.glob("$store$*"):
        overwrite(path, lambda values: np.roll(values, -19 - shift, axis=0))
    put(folder / "add_count_ckpt.1.gz", (), 80 - shift)
    cli.run("import", folder)
    assert_holds(cli, in_the_wrapped_ring())


@pytest.mark.parametrize("more", [6, 7, 8, 9])
def test_the_oldest_padding_may_be_partly_overwritten(cli, more):
    folder = checkpoint(cli, 1)
    _, third, fourth, last = in_the_wrapped_ring()
    added = {name: values[:more] for name, values in last.fields.items()}
    for name, values in (added | {"terminal": 0}).items():
        put(folder / f"$store$_{name}_ckpt.1.gz", slice(19, 19 + more), values)
    put(folder / "add_count_ckpt.1.gz", (), 59 + more)
    cli.run("import", folder)
    fields = {name: np.concatenate([last.fields[name], added[name]]) for name in added}
    assert_holds(cli, [third, fourth, Episode(last.length + more, "cut", fields)])


def test_a_blank_frame_within_an_episode_is_experience(cli):
    folder, episodes = checkpoint(cli, 0), played()[:3]
    for name, values in episodes[1].fields.items():
        values[4] = 0
        put(folder / f"$store$_{name}_ckpt.0.gz", 17, 0)
    cli.run("import", folder)
    assert_holds(cli, episodes)


def test_episodes_that_ended_without_a_terminal_are_not_joined(cli):
    """The JAX agents mark a step limit only by the padding, and in a pickle."""
    cli.run("import", FIXTURES / "dopamine" / "timeouts")
    with opened(cli) as table:
        assert [episode.length for episode in table.episodes()] == [7, 12, 1]
        steps = table.get(table.ids())
    assert not steps["terminated"].any()
    np.testing.assert_array_equal(steps["observation"], joined(played()[:3], "observation"))


def test_the_rows_that_checkpoints_share_are_taken_once(cli):
    """The later checkpoint is named first, as a shell puts 10 before 2."""
    files = sorted((FIXTURES / "dopamine" / "run").glob("*observation*"), reverse=True)
    cli.run("import", *files)
    assert_holds(cli, played()[:3] + in_the_wrapped_ring()[2:])


def test_one_file_stands_for_its_checkpoint(cli):
    cli.run("import", FIXTURES / "dopamine" / "run" / "$store$_observation_ckpt.1.gz")
    assert_holds(cli, in_the_wrapped_ring())


@either_interface
def test_terminal_can_mean_truncated(cli, load):
    load(cli, checkpoint(cli, 0), done="truncated")
    assert_holds(cli, [replace(episode, end="truncated") for episode in played()[:3]])


def test_stacks_are_the_ones_that_dopamine_samples(cli):
    folder = checkpoint(cli, 0)
    cli.run("import", folder)
    with gzip.open(folder / "$store$_observation_ckpt.0.gz") as file:
        ring = np.load(file)
    with opened(cli) as table:
        batch = table.sampler(frame_stack=4, frame_pad="zero", seed=0).sample(200)
    rows = np.flatnonzero(ring.any(axis=(1, 2)))[batch.ids]
    np.testing.assert_array_equal(batch["observation"], ring[rows[:, None] + np.arange(-3, 1)])


@pytest.mark.parametrize("name", ["_observation_ckpt", "_terminal_ckpt", "add_count_ckpt"])
@pytest.mark.parametrize("damage", [cut_off, lambda path: path.unlink()], ids=["cut", "missing"])
def test_a_cut_off_or_missing_file_is_refused(cli, name, damage):
    folder = checkpoint(cli, 1)
    with refused(cli, folder, name):
        damage(next(folder.glob(f"*{name}.1.gz")))


@pytest.mark.parametrize(
    ("name", "change"),
    [("_reward_ckpt", lambda values: values[:-1]), ("add_count_ckpt", lambda _: np.array(-4))],
)
def test_an_inconsistent_file_is_refused(cli, name, change):
    folder = checkpoint(cli, 1)
    with refused(cli, folder, name):
        overwrite(next(folder.glob(f"*{name}.1.gz")), change)
