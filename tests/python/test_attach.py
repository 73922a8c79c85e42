"""Runs that share one dataset."""

import hashlib
import os
import random
import select
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

import replaydb
from replaydb.torch import ReplayDataset

RUN = """
import hashlib, sys
import numpy as np
import replaydb

dataset, path, seed = sys.argv[1:]
with replaydb.open(path, commit_interval=0.05) as db:
    table = db.attach(dataset)
    sampler = table.sampler("learner", strategy="prioritized", n_step=3, seed=int(seed))
    saved = db.resume()
    done, digest = (int(saved[32:]), saved[:32]) if saved else (0, b"")
    for step in range(done + 1, 1501):
        batch = sampler.sample(256)
        drawn = [batch.ids, batch.weights, *batch.values()]
        digest = hashlib.sha256(digest + b"".join(array.tobytes() for array in drawn)).digest()
        table.update_priorities(batch.ids, np.random.default_rng(step).random(256))
        if step % 50 == 0:
            db.checkpoint(f"step-{step}", digest + str(step).encode(), keep_last=2)
            print(step, flush=True)
print(done, digest.hex())
"""


def create(path, steps=100, seed=0):
    values = np.random.default_rng(seed).random((steps, 8), np.float32)
    with replaydb.open(path) as db:
        flags = np.arange(1, steps + 1) % 50 == 0
        db.table().extend({"observation": values, "reward": values[:, 0], "terminated": flags})
    return path


@pytest.fixture
def dataset(tmp_path):
    return create(tmp_path / "dataset.replay")


def test_eight_runs_are_killed_and_each_resumes_exactly_from_a_small_file(tmp_path):
    steps = 200_000
    dataset = create(tmp_path / "dataset.replay", steps)
    before = hashlib.sha256(dataset.read_bytes()).digest()

    def start_all(name):
        arguments = [[dataset, tmp_path / f"{name}-{seed}", str(seed)] for seed in range(8)]
        command = [sys.executable, "-c", RUN]
        return [subprocess.Popen(command + a, stdout=subprocess.PIPE, text=True) for a in arguments]

    def finish(runs):
        return [run.communicate()[0].splitlines()[-1].split() for run in runs]

    delays = random.Random(0)
    for _ in range(2):
        waiting = start_all("killed")
        while waiting:
            for run in select.select([run.stdout for run in waiting], [], [])[0]:
                [run] = [each for each in waiting if each.stdout is run]
                time.sleep(delays.uniform(0, 0.02))
                run.kill()
                run.communicate()
                waiting.remove(run)
    resumed, whole = finish(start_all("killed")), finish(start_all("whole"))
    assert all(0 < int(done) < 1500 for done, _ in resumed)
    assert [digest for _, digest in resumed] == [digest for _, digest in whole]
    assert len({digest for _, digest in whole}) == 8
    assert max(path.stat().st_size for path in tmp_path.glob("*-?")) < 32 * steps + 2**20
    assert hashlib.sha256(dataset.read_bytes()).digest() == before


def drawn(db):
    sampler = db.table("demos").sampler(strategy="prioritized", epsilon=0)
    return set(sampler.sample(100).ids.tolist())


def run_with_one_priority(path, dataset):
    with replaydb.open(path) as db:
        table = db.attach(dataset, name="demos")
        table.update_priorities(table.ids(), np.arange(100) == 7)
        db.checkpoint("only 7")
        table.update_priorities([8], [1])
    return path


def test_a_missing_source_is_named_loses_nothing_and_can_be_attached_again(cli, tmp_path, dataset):
    run_with_one_priority(cli.db, dataset)
    assert cli.json("info")["tables"]["demos"]["source"] == str(dataset)
    moved = dataset.rename(tmp_path / "moved.replay")
    assert "dataset.replay" in cli.json("info")["tables"]["demos"]["error"]
    with replaydb.open(cli.db) as db:
        for use in [drawn, lambda db: db.table("demos").update_priorities([0], [1])]:
            with pytest.raises(FileNotFoundError, match="its source .*dataset.replay"):
                use(db)
        db.table("online").add({"reward": 1})
        db.checkpoint("while it was missing")
    follower = replaydb.open(cli.db, readonly=True)
    with replaydb.open(cli.db) as db:
        assert db.attach(moved, name="demos").source == moved
        assert drawn(db) == drawn(follower) == {7, 8}
        db.restore("only 7")
        assert drawn(db) == {7}
    with replaydb.open(cli.db) as db:
        assert drawn(db) == {7} and db.table("demos").source == moved


def test_a_copy_can_take_the_place_of_a_source_in_use(db, tmp_path, dataset):
    table = db.attach(dataset, name="demos")
    table.update_priorities(table.ids(), np.arange(100) == 7)
    db.attach(shutil.copy(dataset, tmp_path / "local.replay"), name="demos")
    with replaydb.open(dataset) as original:
        original.table().clear()
    assert len(table) == 100 and drawn(db) == {7}


@pytest.mark.parametrize(
    "change",
    [
        "table.remove([99])",
        "table.drop_field('reward')",
        "table.clear()",
    ],
)
def test_a_changed_source_is_an_error_at_once_and_later_until_it_is_restored(
    tmp_path, dataset, change
):
    run = run_with_one_priority(tmp_path / "run.replay", dataset)
    with replaydb.open(run) as db, replaydb.open(dataset) as source:
        table = source.table()
        table.update_priorities([0], [5])
        table.sampler("its own").sample(1)
        source.checkpoint("before")
        assert len(db.table("demos")) == 100
        eval(change)
        source.commit()
        with pytest.raises(replaydb.Error, match="dataset.replay.*changed"):
            len(db.table("demos"))
    with replaydb.open(run) as db:
        for use in [drawn, lambda db: db.attach(dataset, name="demos")]:
            with pytest.raises(replaydb.Error, match="dataset.replay.*changed"):
                use(db)
    with replaydb.open(dataset) as source:
        source.restore()
    assert drawn(replaydb.open(run)) == {7, 8}


def test_a_source_grows_and_each_run_keeps_the_steps_that_it_attached(tmp_path):
    def record(table, count):
        seen = np.arange(len(table), len(table) + count)
        table.extend({"observation": seen, "next_observation": seen + 1})
        table.database.commit()

    def assert_holds(table, count):
        batch = table.sampler(seed=0).sample(500)
        assert set(batch["observation"]) == set(range(count))
        assert_array_equal(batch["next_observation"], batch["observation"] + 1)
        assert_array_equal(batch["truncated"], batch["observation"] == count - 1)

    runs = {}
    for _ in range(3):
        with replaydb.open(tmp_path / "source", keep_open=True) as source:
            for _ in range(2):
                record(source.table(), 3)
                count = len(source.table())
                runs[count] = replaydb.open(tmp_path / f"run-{count}")
                runs[count].attach(source.path)
                for count, run in runs.items():
                    assert_holds(run.table(), count)
    for count, run in runs.items():
        run.close()
        with replaydb.open(run.path) as again:
            assert_holds(again.attach(tmp_path / "source"), count)


def test_other_values_of_the_same_shape_are_a_change_but_the_same_import_is_not(
    tmp_path, dataset, datasets
):
    run = run_with_one_priority(tmp_path / "run.replay", dataset)
    os.replace(create(tmp_path / "other.replay", seed=1), dataset)
    with pytest.raises(replaydb.Error, match="changed"):
        drawn(replaydb.open(run))

    db = replaydb.open(tmp_path / "second.replay")
    for threads in [1, 2]:
        with replaydb.open(tmp_path / f"import-{threads}.replay") as imported:
            imported.table().import_dataset(datasets / "cartpole.hdf5", threads=threads)
        assert len(db.attach(imported.path)) == 7525


def test_a_recording_is_attached_whole_and_can_be_opened_again(db, tmp_path):
    with replaydb.open(tmp_path / "recording.replay", commit_interval=None) as recording:
        steps = recording.table()
        with pytest.raises(replaydb.Error, match="no steps"):
            db.attach(recording.path)
        steps.extend({"observation": [0, 1], "next_observation": [1, 2]})
        table = db.attach(recording.path)
    db.checkpoint("attached")
    for _ in range(2):
        batch = table.sampler().sample(50)
        assert_array_equal(batch["truncated"], batch["next_observation"] == 2)
        assert batch["truncated"].any() and table.episodes()[0].end == "cut"
        replaydb.open(recording.path).close()
        db.restore()


def test_a_source_that_is_rebuilt_in_place_asks_to_be_attached_again(db, tmp_path, datasets):
    def build():
        with replaydb.open(tmp_path / "built.replay") as built:
            table = built.table()
            built.restore("empty") if built.checkpoints() else built.checkpoint("empty")
            table.import_dataset(datasets / "cartpole.hdf5")
        return built.path

    table = db.attach(build())
    path = build()
    with pytest.raises(replaydb.Error, match="built.replay.*attach it again"):
        len(table)
    db.attach(path)
    assert len(table.get(table.ids()).ids) == 7525


def test_a_reader_can_say_where_the_source_has_gone(tmp_path, dataset):
    run = run_with_one_priority(tmp_path / "run.replay", dataset)
    with replaydb.open(run, readonly=True) as reader:
        assert len(reader.attach(dataset, name="demos")) == 100
        with pytest.raises(replaydb.ReadOnlyError):
            reader.attach(dataset, name="new")
    moved = dataset.rename(tmp_path / "moved.replay")
    with replaydb.open(run, readonly=True) as reader:
        reader.attach(moved, name="demos")
        assert drawn(reader) == {7, 8}


def test_attached_steps_are_read_only_and_mix_with_a_runs_own(db, dataset, datasets):
    online, demos = db.table("online"), db.attach(dataset)
    steps = demos.get(demos.ids()[:50])
    for write in [
        lambda: demos.extend(steps),
        lambda: demos.update(steps.ids, {"reward": steps["reward"]}),
        lambda: demos.import_dataset(datasets / "cartpole.hdf5"),
        demos.clear,
        demos.end_episode,
        demos.discard_episode,
    ]:
        with pytest.raises(replaydb.ReadOnlyError, match="dataset.replay"):
            write()
    online.extend(steps)
    both = replaydb.mix({online.sampler(): 1, demos.sampler(): 1})
    assert both.update_priorities(both.sample(10).ids, 2) == 10
    batch = next(iter(DataLoader(ReplayDataset(demos, 5), batch_size=None, num_workers=1)))
    assert_array_equal(batch["observation"], demos.get(batch.ids)["observation"])


def test_what_cannot_be_attached_is_named_and_adds_no_table(db, tmp_path, dataset):
    db.table("own")
    run = run_with_one_priority(tmp_path / "run.replay", dataset)
    for path, options, cause in [
        ("nowhere.replay", {}, "nowhere.replay"),
        (__file__, {}, "not a replaydb database"),
        (dataset, {"table": "typo"}, 'only \\["default"\\]'),
        (dataset, {"name": "own"}, "another name"),
        (db.path, {"table": "own", "name": "twin"}, "its own file"),
        (run, {"table": "demos"}, "attach .*dataset.replay"),
    ]:
        with pytest.raises(replaydb.Error, match=cause):
            db.attach(path, **options)
    assert [table.name for table in db.tables()] == ["own"]
