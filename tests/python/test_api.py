"""Each call and option of the Python package reaches the library, and its errors fit."""

import inspect
import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from itertools import islice

import numpy as np
import pytest
from conftest import ROOT, embedded_only
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose, assert_array_equal
from reference import read

import replaydb

pytestmark = pytest.mark.also_served


def episode(first, length, flag="truncated"):
    time = np.arange(first, first + length)
    flags = {flag: time == time[-1]} if flag else {}
    return {"observation": time, "next_observation": time + 1, "reward": [1] * length, **flags}


def transitions(table):
    batch = table.get(table.ids())
    return sorted(zip(batch["observation"], batch["next_observation"], strict=True))


def test_the_stubs_match_the_native_module_and_everything_has_a_docstring(tmp_path):
    (tmp_path / "allowed").write_text("replaydb._native.Table.sampler")
    # Reading PyTorch's types would take most of a minute, and the stubs name none of them.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    command = ["-m", "mypy.stubtest", "replaydb._native", "--allowlist", tmp_path / "allowed"]
    command += ["--ignore-unused-allowlist", "--mypy-config-file", tmp_path / "mypy.ini"]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    public = [getattr(replaydb, name) for name in replaydb.__all__]
    for native in [replaydb.Database, replaydb.Table, replaydb.Sampler, replaydb.Mix]:
        public += [member for name, member in vars(native).items() if not name.startswith("_")]
    assert [item for item in public if not inspect.getdoc(item)] == []


def test_checkpoints_and_resuming(tmp_path):
    def start():
        db = replaydb.open(
            tmp_path / "run.replay", commit_interval=None, cache_bytes=1e6, threads=1
        )
        table = db.table("online", capacity=1e2)
        return db, table, table.sampler("learner", strategy="prioritized", seed=1)

    db, table, sampler = start()
    with db:
        assert db.resume() is None
        table.extend(episode(0, 50, None), priorities=np.arange(50))
        sampler.beta = 0.7
        db.checkpoint("a", memoryview(b"first"))
        db.checkpoint("b", state=b"second", keep_last=2)
        expected = [sampler.sample(8) for _ in range(3)]
        table.extend(episode(50, 5))
    with pytest.raises(replaydb.ClosedError):
        len(table)

    db, table, sampler = start()
    assert db.resume(keep_open=True) == b"second"
    assert (sampler.beta, db.epoch, table.episodes()[0].end) == (0.7, 1, None)
    for batch, again in zip(expected, sampler.batches(8, prefetch=3), strict=False):
        np.testing.assert_equal([dict(batch), batch.weights], [dict(again), again.weights])
    db.undo_restore()
    assert len(table) == 55
    assert db.restore("a", tables=[]) == b"first" and len(table) == 55
    assert db.restore() == b"second" and table.episodes()[0].end == "cut"
    db.delete_checkpoint("a")
    [checkpoint] = db.checkpoints()
    assert (checkpoint.name, checkpoint.state_bytes) == ("b", 6)
    assert abs(checkpoint.created - datetime.now(timezone.utc)) < timedelta(hours=1)
    assert [(t.name, t.capacity, t.database) for t in db.tables()] == [("online", 100, db)]


def test_episodes_and_their_attributes(table):
    attributes = {"seed": np.uint64(2**64 - 1), "task": "é", "won": True, "x": 0.5, "raw": b"\0"}
    table.extend(episode(0, 2, "terminated"), stream=3)
    table.end_episode(3, attributes=attributes)
    table.extend(episode(10, 3, None), stream=np.int64(4))
    assert table.discard_episode(4) == 3
    table.extend(episode(20, 1))
    assert table.episodes() == [
        replaydb.Episode(0, 2, 2, "terminated", attributes),
        replaydb.Episode(2, 1, 1, "truncated", {}),
    ]
    assert table.episodes()[0].attributes["won"] is True
    assert (len(table), table.num_episodes, table.ids().tolist()) == (3, 2, [0, 1, 5])
    np.testing.assert_equal(dict(table.episode(2, fields="observation")), {"observation": [20]})
    table.clear()
    assert len(table) == 0 and table.add({"observation": 0, "reward": 0}) == 6


def test_table_settings_apply_and_are_kept_when_left_out(db):
    db.table(on_discontinuity="split", default_priority="largest_live")
    table = db.table()
    table.extend({"observation": [0, 5], "next_observation": [1, 6]}, priorities=0.25)
    table.add({"observation": 6, "next_observation": 7})
    assert table.num_episodes == 2
    assert_allclose(table.sampler(strategy="prioritized").sample(50).probabilities, 1 / 3)


def test_sampler_options(table):
    table.extend(episode(1, 3), priorities=[1, 4, 16])
    table.extend(episode(11, 9), priorities=4)

    def at(id, **options):
        batch = table.sampler(seed=0, **options).sample(300)
        row = batch.ids.tolist().index(id)
        extras = {"weight": batch.weights, "chance": batch.probabilities}
        return {name: values[row].tolist() for name, values in (batch | extras).items()}

    assert at(2, strategy="prioritized", alpha=0.5, beta=1, epsilon=0)["weight"] == 0.25
    assert at(2, strategy="prioritized", alpha=1, beta=1, epsilon=2)["weight"] == pytest.approx(
        1 / 6
    )
    assert at(1, n_step=3, gamma=0.5).items() >= {"reward": 1.5, "discount": 0.25}.items()
    unsummed = at(1, n_step=3, sum_rewards=False)
    assert (unsummed["reward"], unsummed["reward_mask"]) == ([1, 1, 0], [True, True, False])
    assert unsummed["discount"] == pytest.approx(0.99**2)
    assert at(1, frame_stack=3)["observation"] == [1, 1, 2]
    assert at(1, frame_stack=3, frame_pad="zero")["observation"] == [0, 1, 2]
    assert at(0, slice_length=3)["chance"] == 1 / 8
    assert at(0, slice_length=3, slice_by="episode")["chance"] == 1 / 2
    assert list(table.sampler(fields=["reward"]).sample(1)) == ["reward"]
    assert sorted(table.sampler(strategy="shuffled").sample(12).ids) == list(range(12))
    assert [table.sampler(slice_length=n).num_eligible for n in (3, 10)] == [8, 0]


def test_a_mix_interleaves_and_routes_priorities(db):
    demos, online = db.table("demos"), db.table("online")
    demos.extend(episode(0, 2))
    online.extend(episode(100, 2))
    samplers = [table.sampler(strategy="prioritized", epsilon=0) for table in (demos, online)]
    both = replaydb.mix({samplers[0]: 0.25, samplers[1]: 0.75})
    assert both.update_priorities([demos.ids()[0], online.ids()[1]], [0, 0]) == 2
    for batch in [both.sample(8), *islice(both.batches(8, exact=False), 2)]:
        assert batch.source.sum() == 6
        assert_array_equal(batch["observation"], np.where(batch.source, 100, 1))


def test_hindsight_calls_the_reward_function_once_a_batch(table):
    position = np.arange(7.0)[:, None].repeat(2, 1)
    goals = {"at": position, "goal": np.full((7, 2), -1.0)}
    before, after = ({k: v[part] for k, v in goals.items()} for part in (slice(6), slice(1, 7)))
    steps = {"observation": before, "next_observation": after, "action": np.arange(6)}
    table.extend(steps | {"reward": [9] * 6})
    calls = []

    def compute_reward(achieved, desired, rows):
        calls.append(len(achieved))
        return (achieved - desired).sum(1) + 100 * rows["action"]

    options = {"hindsight": "final", "goal_fields": ("observation/at", "observation/goal")}
    sampler = table.sampler(compute_reward=compute_reward, hindsight_share=0.5, seed=0, **options)
    batch = next(sampler.batches(400))
    assert calls == [batch.relabelled.sum()] and 150 < calls[0] < 250
    assert_array_equal(batch["observation/goal"][:, 0], np.where(batch.relabelled, 6, -1))
    expected = 2 * (batch["action"] + 1 - 6) + 100 * batch["action"]
    assert_array_equal(batch["reward"], np.where(batch.relabelled, expected, 9))
    with pytest.raises(ZeroDivisionError):
        table.sampler(compute_reward=lambda *_: 1 / 0, **options).sample(50)


@pytest.mark.parametrize("mode", ["next_step", AutoresetMode.NEXT_STEP])
def test_the_filler_after_an_end_is_dropped_even_across_a_restore(db, table, mode):
    seen = np.array([[0, 1, 2, 100, 101], [10, 11, 12, 13, 14]]).T

    def step(t):
        rows = {"observation": seen[t], "next_observation": seen[t + 1], "terminated": [t == 1, 0]}
        return table.add_vector(rows, autoreset=mode).tolist()

    assert [step(0), step(1)] == [[0, 1], [2, 3]]
    db.checkpoint("at the end")
    for _ in range(2):
        assert [step(2), step(3)] == [[4], [5, 6]]
        assert transitions(table) == [(0, 1), (1, 2), *((t, t + 1) for t in (10, 11, 12, 13, 100))]
        db.restore(keep_open=True)
    table.end_episode(0)
    table.end_episode(1)
    assert step(3) == [4, 5], "after a reset there is no filler"


def test_a_vector_write_is_all_or_nothing(table):
    def write(observations, terminated=(False, False), **options):
        rows = {"observation": observations, "next_observation": np.add(observations, 1)}
        return table.add_vector(rows | {"terminated": terminated}, autoreset="next_step", **options)

    write([0, 10], first_stream=5)
    with pytest.raises(replaydb.InvalidInputError, match="row 1 .* stream 6"):
        write([1, 99], first_stream=5)
    for options in [{"where": [True]}, {"where": [0, 1]}, {"priorities": [1, np.nan]}]:
        with pytest.raises(replaydb.InvalidInputError):
            write([1, 11], first_stream=5, **options)
    assert write([1, 99], [True, False], first_stream=5, where=[True, False]).tolist() == [2]
    with pytest.raises(replaydb.InvalidInputError, match="not the filler"):
        write([50, 11], [True, False], first_stream=5)
    assert transitions(table) == [(0, 1), (1, 2), (10, 11)]


@pytest.mark.embedded_only
def test_importing(table, datasets):
    source = datasets / "cartpole.hdf5"
    assert table.import_dataset(source, dry_run=True).steps == 7525 and len(table) == 0
    summary = table.import_dataset(str(source), format="d4rl", threads=1)
    assert (summary.steps, summary.episodes, summary.fields) == (7525, 30, table.schema)
    assert (summary.sources[0].path, summary.sources[0].skipped) == (source, False)
    assert_array_equal(
        table.get(table.ids())["next_observation"], read(source)["next_observations"]
    )
    with pytest.warns(UserWarning, match="already in the table"):
        assert table.import_dataset(source).steps == 0
    assert table.import_dataset(source, again=True).steps == 7525


@pytest.mark.parametrize(
    ("call", "built_in", "cause"),
    [
        ("replaydb.open('nowhere.replay', readonly=True)", FileNotFoundError, "nowhere.replay"),
        ("replaydb.open(__file__, readonly=True)", ValueError, "not a replaydb database"),
        embedded_only("replaydb.open(db.path, commit_interval=-1)", ValueError, "commit_interval"),
        embedded_only(
            "replaydb.open(db.path, readonly=True).table().clear()", OSError, "read-only"
        ),
        embedded_only("table.import_dataset('nowhere.hdf5')", FileNotFoundError, "nowhere.hdf5"),
        ("db.table(capacity=5)", ValueError, "no capacity"),
        ("db.table('other', capacity=-1)", ValueError, "capacity"),
        ("db.table('other', capacity=1.5)", ValueError, "capacity"),
        ("db.table('other', schema={'x': 'quaternion'})", ValueError, '"x"'),
        ("db.restore('missing')", LookupError, "missing"),
        ("db.checkpoint('a', 'text')", ValueError, "state"),
        ("table.add([1, 2])", ValueError, "mapping"),
        ("table.add({1: 2})", ValueError, "name is text"),
        ("table.add({'reward': 0}, stream=-1)", ValueError, "stream"),
        ("table.add_vector({'reward': [0]}, autoreset=True)", ValueError, "next_step"),
        ("table.end_episode(attributes={'a': []})", ValueError, '"a"'),
        ("table.get([7])", LookupError, "id 7"),
        ("table.get([0, -1])", ValueError, "position 1 is negative"),
        ("table.get([0.0])", ValueError, "float64"),
        ("table.update_priorities([0, 0], [1, np.nan])", ValueError, "priority 1 is NaN"),
        ("table.update_priorities([0, 0], [1])", ValueError, "1 priorities for 2"),
        ("table.sampler(strategy='best')", ValueError, "prioritized"),
        ("table.sampler(gamma=0.9)", ValueError, "n_step"),
        ("table.sampler(compute_reward=max)", ValueError, "hindsight"),
        ("table.sampler(slice_length=2).sample(1)", ValueError, "the longest has 1"),
        ("table.sampler(slice_length=2).sample(1, timeout=0.12)", TimeoutError, "longest has 1"),
        embedded_only("table.sampler().sample(10**12)", ValueError, "limits"),
        ("replaydb.mix({table: 1})", ValueError, "sampler"),
    ],
)
def test_errors_name_their_cause_and_are_also_built_in_ones(db, table, call, built_in, cause):
    table.add({"reward": 1})
    db.commit()
    with pytest.raises(built_in, match=re.escape(cause)) as raised:
        eval(call)
    assert isinstance(raised.value, replaydb.Error)


def test_a_misspelt_sampler_option_is_refused(table):
    with pytest.raises(TypeError, match="nstep"):
        table.sampler(nstep=3)


@pytest.mark.embedded_only
def test_backups_from_the_writer_and_from_the_command_beside_it(cli, db, tmp_path):
    table = db.table(mutable=["reward"])
    table.extend(episode(0, 3))
    db.checkpoint("three", b"state")
    table.extend(episode(10, 2))
    table.update([0], {"reward": [7]})
    db.backup(tmp_path / "now.replay")
    db.backup(tmp_path / "then.replay", checkpoint="three")
    assert cli.json("backup", "now-too.replay")["checkpoints"] == 1
    assert "1 checkpoint" in cli.run("backup", "then-too.replay", "--checkpoint", "three").stdout
    for name, rewards in [("now", [7, 1, 1, 1, 1]), ("then", [1, 1, 1])]:
        for path in [f"{name}.replay", f"{name}-too.replay"]:
            with replaydb.open(tmp_path / path) as copy:
                assert copy.table().get(copy.table().ids())["reward"].tolist() == rewards
                assert copy.resume() == b"state"
