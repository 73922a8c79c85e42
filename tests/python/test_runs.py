"""A call removes only what it names, or what the caller's own run wrote."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import warnings

import pytest

import replaydb

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")

DEMONSTRATION_STEPS = 7525


def write(table, first, count):
    times = range(first, first + count)
    table.extend({"observation": list(times), "next_observation": [t + 1 for t in times]})


def times(table):
    return table.get(table.ids())["observation"].tolist() if len(table) else []


def names(db):
    return [checkpoint.name for checkpoint in db.checkpoints()]


def killed_after(path, code):
    """Runs `code` with `db` and `table`, commits, and is killed."""
    script = (
        "import os, sys, replaydb\nfrom test_runs import write\n"
        "db = replaydb.open(sys.argv[1])\ntable = db.table()\n"
        f"{textwrap.dedent(code)}\ndb.commit()\nos.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], cwd=os.path.dirname(__file__))
    assert done.returncode == -signal.SIGKILL


@pytest.fixture
def two_checkpoints(cli):
    """Of 3 and 6 steps, and then 2 steps more."""
    with replaydb.open(cli.db) as db:
        table = db.table()
        db.resume()
        for step in (100, 200):
            write(table, len(table), 3)
            db.checkpoint(f"step-{step}", str(step).encode())
        write(table, 6, 2)
    return cli.db


def test_resume_keeps_what_the_command_imported_and_rewinds_the_rest(cli, datasets):
    with replaydb.open(cli.db) as db:
        online, demos = db.table("online"), db.table("demos")
        db.resume()
        write(online, 0, 3)
        db.checkpoint("step-3", b"3")
        write(online, 3, 2)
    cli.run("import", datasets / "cartpole.hdf5", "--table", "demos")

    for _ in range(2):
        with replaydb.open(cli.db) as db:
            with pytest.warns(replaydb.ResumeWarning, match='"demos".*"step-3".*not go on exactly'):
                assert db.resume() == b"3"
            online, demos = db.tables()
            assert (times(online), len(demos)) == ([0, 1, 2], DEMONSTRATION_STEPS)
            write(online, 3, 2)
    with replaydb.open(cli.db) as db:
        db.checkpoint("step-5", b"5")
        db.table("demos").clear()
        assert (db.resume(), len(db.table("demos"))) == (b"5", DEMONSTRATION_STEPS)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: write(table, 50, 1),
        lambda table: table.update_priorities([0], [9.0]),
        lambda table: table.end_episode(attributes={"grade": "good"}),
        lambda table: table.clear(),
        lambda table: (table.database.checkpoint("before-cleanup"), write(table, 50, 1)),
    ],
)
def test_resume_leaves_a_table_that_another_script_has_changed(two_checkpoints, change):
    with replaydb.open(two_checkpoints) as db:
        change(db.table())
        changed = times(db.table())
    with replaydb.open(two_checkpoints) as db, pytest.warns(replaydb.ResumeWarning):
        assert (db.resume(), times(db.table())) == (b"200", changed)


def test_a_table_that_is_left_still_gets_its_samplers_and_takes_the_replayed_steps(cli):
    with replaydb.open(cli.db) as db:
        table = db.table()
        sampler = table.sampler("learner", seed=0)
        write(table, 0, 50)
        db.checkpoint("step-50", b"50")
        write(table, 50, 2)
        expected = sampler.sample(20).ids.tolist()
    with replaydb.open(cli.db, keep_open=True) as db:
        db.table().update_priorities([0], [2.0])
    with replaydb.open(cli.db) as db, pytest.warns(replaydb.ResumeWarning):
        table = db.table()
        db.resume(keep_open=True)
        assert table.sampler("learner").sample(20).ids.tolist() == expected
        write(table, 50, 2)
        assert [episode.length for episode in table.episodes()] == [52, 2]


def test_what_a_trainer_does_before_it_resumes_is_rewound_unless_it_imports(cli, datasets):
    with replaydb.open(cli.db) as db:
        db.table("online"), db.table("demos")
        db.checkpoint("step-0", b"0")
    with replaydb.open(cli.db) as db:
        online, demos = db.tables()
        write(online, 0, 3)
        demos.import_dataset(datasets / "cartpole.hdf5")
        with pytest.warns(replaydb.ResumeWarning, match='"demos"'):
            db.resume()
        assert (len(online), len(demos)) == (0, DEMONSTRATION_STEPS)


def test_a_script_that_imports_at_every_start_loses_no_step_of_its_ring(cli, datasets):
    with replaydb.open(cli.db) as db:
        table = db.table(capacity=10)
        table.import_dataset(datasets / "cartpole.hdf5", max_episodes=1)
        db.resume()
        own = dict(table.get(table.ids()))
        table.extend(own | {"reward": [7] * 10})
        db.checkpoint("step-10", b"10")
    with replaydb.open(cli.db) as db:
        table = db.table()
        table.import_dataset(datasets / "cartpole.hdf5", max_episodes=1)
        with pytest.warns(replaydb.ResumeWarning, match="import after resume"):
            db.resume()
        assert table.get(table.ids())["reward"].tolist() == [7] * 10


@pytest.mark.parametrize(
    ("code", "is_death"),
    [
        ("with db: raise KeyboardInterrupt", True),
        ("raise RuntimeError", True),
        ("with db: sys.exit(0)", False),
    ],
)
def test_a_first_run_that_raises_has_died(cli, code, is_death):
    script = "import sys, replaydb; db = replaydb.open(sys.argv[1]); table = db.table()\n"
    script += f"db.resume(); table.add({{'x': 1}})\n{code}"
    subprocess.run([sys.executable, "-c", script, cli.db], capture_output=True)
    with replaydb.open(cli.db) as db, warnings.catch_warnings(action="ignore"):
        assert (db.resume(), len(db.table())) == (None, 0 if is_death else 1)
        assert ("set-aside" in names(db)) == is_death


def test_a_bare_checkpoint_does_not_cost_a_script_without_any_its_steps(cli):
    with replaydb.open(cli.db) as db:
        db.table()
        db.checkpoint("before-cleanup")
    for run in range(3):
        with replaydb.open(cli.db) as db, warnings.catch_warnings(action="ignore"):
            db.resume()
            assert len(db.table()) == 4 * run
            write(db.table(), 0, 4)


def test_a_checkpoint_without_a_state_keeps_that_of_its_time(cli):
    for step, name in [(1, "safe"), (2, "later")]:
        with replaydb.open(cli.db) as db:
            write(db.table(), 0, 1)
            db.checkpoint(f"step-{step}", str(step).encode(), keep_last=1)
        cli.run("checkpoint", "create", name)
    cli.run("backup", "copy.replay", "--checkpoint", "safe")
    cli.run("checkpoint", "restore", "safe")
    for path in (cli.db, cli.folder / "copy.replay"):
        with replaydb.open(path) as db:
            assert (db.resume(), len(db.table())) == (b"1", 1)


@pytest.mark.parametrize("keep_open", [False, True])
def test_a_run_that_closes_without_a_checkpoint_keeps_its_steps(cli, keep_open):
    for run in range(3):
        with replaydb.open(cli.db) as db:
            table = db.table()
            assert (db.resume(keep_open=keep_open), len(table)) == (None, 4 * run)
            write(table, 0, 4)


def test_a_run_that_dies_before_its_first_checkpoint_starts_over_and_its_steps_are_kept(cli):
    with replaydb.open(cli.db) as db:
        write(db.table(), 90, 2)
    killed_after(cli.db, "db.resume(); write(table, 0, 4)")
    killed_after(cli.db, "db.resume(); write(table, 10, 1)")
    with replaydb.open(cli.db) as db:
        with pytest.warns(replaydb.ResumeWarning, match='"set-aside-2"'):
            assert (db.resume(), times(db.table())) == (None, [90, 91])
        for step in range(3):
            db.checkpoint(f"step-{step}", b"state", keep_last=1)
        assert names(db) == ["set-aside", "set-aside-2", "step-2"]
    cli.run("checkpoint", "restore", "set-aside")
    with replaydb.open(cli.db) as db:
        assert (db.resume(), times(db.table())) == (None, [90, 91, 0, 1, 2, 3])


def test_a_table_that_the_run_made_too_late_keeps_its_steps_and_is_named(cli, datasets):
    killed_after(cli.db, "db.resume(); write(db.table('late'), 0, 4)")
    cli.run("import", datasets / "cartpole.hdf5", "--table", "demos")
    with replaydb.open(cli.db) as db, pytest.warns(replaydb.ResumeWarning) as notices:
        assert (db.resume(), len(db.table("late"))) == (None, 4)
    assert ['"late": it was made after' in str(notice.message) for notice in notices] == [True]


def test_what_a_resume_displaced_outlasts_one_that_displaces_nothing(two_checkpoints):
    killed_after(two_checkpoints, "db.resume(); table.sampler('learner').sample(1)")
    with replaydb.open(two_checkpoints) as db:
        assert (db.resume(), len(db.table())) == (b"200", 6)
        db.undo_restore()
        assert times(db.table()) == list(range(8))
    with replaydb.open(two_checkpoints) as db, pytest.warns(replaydb.ResumeWarning):
        assert (db.resume(), len(db.table())) == (b"200", 8)


def test_restoring_twice_can_be_undone_once(cli, two_checkpoints):
    for action in [("restore", "step-100"), ("restore", "step-100"), ("undo",)]:
        cli.run("checkpoint", *action)
    with replaydb.open(two_checkpoints) as db:
        assert len(db.table()) == 8
        assert (db.resume(), len(db.table())) == (b"200", 6)


def test_a_checkpoint_without_the_trainers_state_is_not_resumed_from(cli, two_checkpoints):
    with replaydb.open(two_checkpoints) as db:
        db.checkpoint("best")
    cli.run("checkpoint", "create", "before-cleanup")
    listed = cli.json("checkpoint", "list")["checkpoints"]
    assert [one["name"] for one in listed if one["is_resume_point"]] == ["step-200"]
    with replaydb.open(two_checkpoints) as db:
        assert (db.resume(), len(db.table())) == (b"200", 6)


def test_the_commands_checkpoint_does_not_make_a_first_run_a_later_one(cli, datasets):
    cli.run("import", datasets / "cartpole.hdf5")
    cli.run("checkpoint", "create", "initial")
    with replaydb.open(cli.db) as db:
        assert (db.resume(), names(db)) == (None, ["initial", "initial-2"])
        db.checkpoint("step-1", b"1")
    cli.run("checkpoint", "create", "later")
    with replaydb.open(cli.db) as db:
        assert db.restore() == b"1"


def test_the_run_goes_on_from_the_checkpoint_that_its_user_restored(cli, two_checkpoints):
    cli.run("checkpoint", "restore", "step-100")
    killed_after(two_checkpoints, "assert db.resume() == b'100'; write(table, 70, 1)")
    cli.run("backup", "copy.replay")
    for path in (two_checkpoints, cli.folder / "copy.replay"):
        with replaydb.open(path) as db:
            assert (db.resume(), times(db.table())) == (b"100", [0, 1, 2])


def test_restoring_the_commands_checkpoint_gives_its_steps_and_the_state_of_that_time(
    cli, two_checkpoints
):
    cli.run("checkpoint", "create", "before-cleanup")
    with replaydb.open(two_checkpoints) as db:
        db.table().clear()
        db.checkpoint("step-300", b"300")
    cli.run("checkpoint", "restore", "before-cleanup")
    with replaydb.open(two_checkpoints) as db, pytest.warns(replaydb.ResumeWarning):
        assert (db.resume(), len(db.table())) == (b"200", 8)


def test_deleting_the_last_checkpoint_resumes_from_the_one_before(cli, two_checkpoints):
    cli.run("checkpoint", "delete", "step-200")
    with replaydb.open(two_checkpoints) as db:
        assert (db.resume(), len(db.table())) == (b"100", 3)
        db.delete_checkpoint("step-100")
        assert (db.resume(), len(db.table())) == (None, 3)


def test_keep_last_deletes_only_checkpoints_that_the_same_hand_made_with_it(cli):
    with replaydb.open(cli.db) as db:
        db.resume()
        db.checkpoint("best", b"weights")
        for step in range(3):
            db.checkpoint(f"step-{step}", b"state", keep_last=2)
    for name in ("monday", "tuesday"):
        cli.run("checkpoint", "create", name, "--keep-last", 1)
    with replaydb.open(cli.db) as db:
        assert names(db) == ["best", "step-1", "step-2", "tuesday"]
        db.checkpoint("stateless", keep_last=1)
        assert names(db) == ["best", "step-2", "tuesday", "stateless"]


def test_looking_at_a_stopped_run_changes_nothing(two_checkpoints):
    with replaydb.open(two_checkpoints) as db:
        table = db.table()
        table.sampler(), table.statistics(), db.commit()
        assert (times(table), table.episodes()[0].end) == (list(range(8)), None)
    with replaydb.open(two_checkpoints, keep_open=True) as db:
        write(db.table(), 8, 1)
        assert [episode.length for episode in db.table().episodes()] == [9]


@pytest.mark.parametrize("use", [lambda t: write(t, 8, 1), lambda t: t.sampler().sample(1)])
def test_the_first_write_or_batch_cuts_open_episodes_and_the_run_still_resumes(
    two_checkpoints, use
):
    with replaydb.open(two_checkpoints) as db:
        use(db.table())
        assert db.table().episodes()[0].end == "cut"
        has_written = len(db.table()) > 8
    with replaydb.open(two_checkpoints) as db, warnings.catch_warnings():
        warnings.simplefilter("ignore" if has_written else "error")
        db.resume(keep_open=True)
        write(db.table(), 6, 1)
        assert [e.length for e in db.table().episodes()] == ([8, 1, 1] if has_written else [7])


def test_a_backup_replaces_only_an_earlier_one_of_the_same_database(tmp_path):
    def back_up(source, steps, **options):
        with replaydb.open(tmp_path / source) as db:
            write(db.table(), 0, steps)
            db.backup(tmp_path / "shared", **options)

    def steps_backed_up():
        with replaydb.open(tmp_path / "shared") as db:
            return len(db.table())

    back_up("run", 1), steps_backed_up(), back_up("run", 1)
    for _ in range(2):
        shutil.copy(tmp_path / "shared", tmp_path / "run")
        shutil.copy(tmp_path / "shared", tmp_path / "branch")
        back_up("run", 1)
    for other in ("branch", "another run"):
        with pytest.raises(replaydb.InvalidInputError, match="shared.*overwrite=True"):
            back_up(other, 10)
    assert steps_backed_up() == 4

    with replaydb.open(tmp_path / "shared") as db:
        write(db.table(), 0, 1)
    with pytest.raises(replaydb.InvalidInputError, match="overwrite=True"):
        back_up("run", 1)
    back_up("another run", 1, overwrite=True)
    assert steps_backed_up() == 11


def test_two_copies_of_one_file_do_not_replace_each_others_backups(tmp_path):
    replaydb.open(tmp_path / "template").close()
    first, second = (replaydb.open(shutil.copy(tmp_path / "template", tmp_path / n)) for n in "ab")
    for db, other in [(first, second), (second, first)]:
        write(db.table(), 0, 1)
        db.backup(tmp_path / "shared", overwrite=True)
        write(other.table("other"), 0, 1) if db is first else None
        with pytest.raises(replaydb.InvalidInputError, match="overwrite=True"):
            other.backup(tmp_path / "shared")


@pytest.mark.parametrize("address", ["127.0.0.1:7470", "unix:run.socket", "grpc+tls://host:1"])
def test_an_address_is_not_taken_for_a_file(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(replaydb.InvalidInputError, match="connect"):
        replaydb.open(address)
    assert os.listdir() == []
    replaydb.open("./run:1").close()
    replaydb.open("run:1").close()


def test_a_pipe_is_refused_wherever_a_database_is_meant(cli, db):
    pipe = cli.folder / "pipe"
    os.mkfifo(pipe)
    read_only = lambda path: replaydb.open(path, readonly=True)  # noqa: E731
    for call in (replaydb.open, read_only, db.attach, db.backup):
        with pytest.raises(replaydb.InvalidInputError, match="pipe.*not a regular file"):
            call(pipe)
    assert "not a regular file" in cli.error("salvage", pipe)
    cli.db = pipe
    for command in [("info",), ("verify",), ("compact",), ("backup", "out"), ("salvage", "out")]:
        assert "not a regular file" in cli.error(*command)
    assert pipe.is_fifo()


def test_a_second_open_is_refused_settings_that_it_would_not_get(cli):
    with replaydb.open(cli.db, cache_bytes=1 << 20):
        replaydb.open(cli.db).close()
        replaydb.open(cli.db, cache_bytes=1 << 20).close()
        for options in [{"cache_bytes": 1 << 21}, {"commit_interval": None}, {"threads": 1}]:
            with pytest.raises(replaydb.InvalidInputError, match=next(iter(options))):
                replaydb.open(cli.db, **options)
