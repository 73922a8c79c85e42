"""Importing a dataset of which the table has a part adds only the rest."""

import shutil

import h5py
import numpy as np
import pytest
import seeded
import tfrecord
from expected import FIXTURES, all_steps, assert_mentions, contents, imported, opened
from test_robomimic import demos
from test_robomimic import write as write_robomimic

import replaydb

LENGTH = 4


def arrays(episodes, steps=None):
    """Each episode has values of its own."""
    values = (100.0 * np.array(episodes)[:, None] + np.arange(LENGTH)).ravel()[:steps]
    return {
        "observations": values,
        "next_observations": values + 1,
        "actions": -values,
        "rewards": np.ones_like(values),
        "terminals": np.arange(len(values)) % LENGTH == LENGTH - 1,
    }


def write(path, columns):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".csv":
        rows = np.column_stack(list(columns.values()))
        np.savetxt(path, rows, "%.1f", ",", header=",".join(columns), comments="")
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return path


def assert_has(cli, episodes):
    steps, wanted = contents(cli)[1], arrays(episodes)
    for name in ["observation", "next_observation", "action"]:
        np.testing.assert_array_equal(steps[name], wanted[f"{name}s"])
    np.testing.assert_array_equal(steps["terminated"], wanted["terminals"])


def stored(table):
    """All but where it came from."""
    episodes = [
        (e.length, e.end, {k: v for k, v in e.attributes.items() if not k.startswith("source")})
        for e in table.episodes()
    ]
    return episodes, all_steps(table)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fixture", ["rlds-control", "rlds-robot", "lerobot-v3", "d3rlpy-2/tuples.h5", "dopamine/run"]
)
def test_a_limit_may_be_raised_in_any_format(db, fixture):
    whole, parts = db.table("whole"), db.table("parts")
    total = whole.import_dataset(FIXTURES / fixture).episodes
    limits = [1, 1, 2, 1, None, None, 2]
    added = [parts.import_dataset(FIXTURES / fixture, max_episodes=n).episodes for n in limits]
    assert added == [1, 0, 1, 0, total - 2, 0, 0]
    np.testing.assert_equal(stored(parts), stored(whole))


def test_the_summary_and_a_dry_run_count_what_is_added(cli):
    path = write(cli.folder / "data.hdf5", arrays(range(30)))
    cli.run("import", path, "--max-episodes", 10)
    assert imported(cli, path, "--dry-run")["steps"] == 20 * LENGTH
    summary = imported(cli, path)
    assert (summary["episodes"], summary["steps"], summary["warnings"]) == (20, 20 * LENGTH, [])
    assert_mentions(summary["notes"], "40 of its steps", "--again")
    assert_has(cli, range(30))
    assert imported(cli, path, "--again", "--max-episodes", 3)["episodes"] == 3


def test_a_limit_counts_the_files_that_the_table_has(cli):
    for number in range(1, 6):
        write(cli.folder / f"files/{number}.npz", arrays([2 * number, 2 * number + 1]))
    added = [cli.json("import", "files", "--max-episodes", n)["episodes"] for n in [3, 3, 5, 2]]
    assert added == [3, 0, 2, 0]
    write(cli.folder / "files/0.npz", arrays([0, 1]))
    assert cli.json("import", "files", "--max-episodes", 8)["episodes"] == 3
    assert cli.json("import", "files")["episodes"] == 4
    assert_has(cli, [2, 3, 4, 5, 6, 0, 1, 7, 8, 9, 10, 11])


@pytest.mark.parametrize(
    "names", ["a.hdf5 a.hdf5 a.hdf5", "a.csv a.csv a.csv", "1.npz 2.npz 3.npz"]
)
def test_a_file_may_grow_even_within_an_episode(cli, names):
    for name, steps in zip(names.split(), [8, 14, 20], strict=True):
        summary = imported(cli, write(cli.folder / name, arrays(range(5), steps)))
        assert summary["warnings"] == []
    assert_has(cli, range(5))
    assert [episode.length for episode in contents(cli)[0]] == [4, 4, 4, 2, 2, 4]
    assert imported(cli, write(cli.folder / name, arrays(range(5), 17)))["skipped"]


@pytest.mark.parametrize("capacity", [8, 10])
def test_what_a_ring_has_evicted_does_not_come_back_to_push_out_newer_steps(db, tmp_path, capacity):
    table = db.table(capacity=capacity)
    for episodes in (6, 7):
        table.import_dataset(write(tmp_path / "a.npz", arrays(range(episodes))))
    newest = arrays(range(7))["observations"][-capacity:]
    np.testing.assert_array_equal(table.get(table.ids())["observation"], newest)


def test_a_changed_dataset_adds_what_is_new_and_says_what_is_stale(cli):
    cli.run("import", write(cli.folder / "data.npz", arrays(range(6))))
    summary = imported(cli, write(cli.folder / "data.npz", arrays([7, 4, 0, 1, 8, 3, 5])))
    assert_mentions(summary["warnings"], "4 steps .* not in it")
    assert_has(cli, [0, 1, 2, 3, 4, 5, 7, 8])

    flagged = arrays(range(6))
    flagged["timeouts"], flagged["terminals"] = flagged["terminals"], np.zeros(24, bool)
    assert imported(cli, write(cli.folder / "data.npz", flagged))["episodes"] == 6


def test_runs_whose_episodes_are_equal_by_chance_are_imported_whole(cli):
    random, runs = np.random.RandomState(0), []
    for seed in range(3):
        runs.append([0, *random.choice(3, 20, p=[0.8, 0.1, 0.1]), 5])
        cli.run("import", write(cli.folder / f"seed-{seed}/log.csv", arrays(runs[-1])))
    cli.run("import", write(cli.folder / "seed-2/log.csv", arrays([*runs[2], 0, 0])))
    assert_has(cli, [*runs[0], *runs[1], *runs[2], 0, 0])


def test_casts_updates_and_priorities_do_not_hide_an_episode(db, tmp_path):
    table = db.table(mutable=["reward"])
    path = write(tmp_path / "data.npz", arrays(range(5)) | {"weight": np.arange(20.0) + 1})
    table.import_dataset(path, priority="weight", max_episodes=2, cast={"action": "float32"})
    table.update(table.ids(), {"reward": np.zeros(8)})
    assert table.import_dataset(path, priority="weight").episodes == 3
    batch = table.sampler(strategy="prioritized", alpha=1.0, seed=0).sample(64)
    weights = np.searchsorted(table.ids(), batch.ids) + 1
    np.testing.assert_allclose(batch.probabilities, weights / 210, rtol=1e-5)


def test_splits_and_shards_that_overlap(cli):
    source = FIXTURES / "rlds-control"
    for part in [[max(source.glob("*/*train*"))], [source], [source, "--split", "all"]]:
        cli.run("import", *part)
    episodes = [*seeded.rlds_control("train"), *seeded.rlds_control("eval")]
    with opened(cli) as table:
        found = sorted(episode.attributes["episode_id"] for episode in table.episodes())
    assert found == sorted(episode["episode_id"] for episode in episodes)

    path = write_robomimic(cli, demos())
    masks = [["--split", "valid"], [], ["--split", "train"]]
    added = [imported(cli, path, "--table", "demos", *mask) for mask in masks]
    assert [0 if one["skipped"] else one["episodes"] for one in added] == [1, 2, 0]


def test_a_folder_may_grow(cli):
    episodes = seeded.rlds_control("train")
    for count in [2, 5]:
        tfrecord.write_rlds(cli.folder / "own", episodes[:count][::-1])
        cli.run("import", "own", "--table", "rlds")
    for count in [2, 5]:
        with replaydb.open(cli.folder / "writer.replay") as db:
            table = db.table(str(count))
            table.import_dataset(write(cli.folder / "data.npz", arrays(range(count))))
            shutil.rmtree(cli.folder / "own-v0", ignore_errors=True)
            table.export(cli.folder / "own-v0", format="minari")
        cli.run("import", "own-v0")
    assert_has(cli, range(5))
    assert cli.json("info")["tables"]["rlds"]["episodes"] == 5
