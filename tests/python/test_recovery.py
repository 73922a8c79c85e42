"""`verify`, `salvage`, `compact` and `backup` as commands, and a real full disk."""

import fcntl
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb

LENGTH = 100


def episode(number, width=1000):
    rows = np.random.default_rng(number).integers(0, 256, (LENGTH + 1, width), np.uint8)
    ends = np.arange(LENGTH) == LENGTH - 1
    return {"observation": rows[:-1], "next_observation": rows[1:], "terminated": ends}


def fill(path, episodes, width=1000, first=0, **settings):
    with replaydb.open(path, commit_interval=None) as db:
        table = db.table(**settings)
        for number in range(first, episodes):
            table.extend(episode(number, width), priorities=np.full(LENGTH, number + 1.0))
            table.end_episode(attributes={"seed": number})
        db.checkpoint("last", b"weights")


def flip(path, value):
    """Every copy, since free space may hold older ones."""
    content = path.read_bytes()
    assert value.tobytes() in content
    path.write_bytes(content.replace(value.tobytes(), bytes([value[0] ^ 1]) + value[1:].tobytes()))


def assert_has(path, numbers, width=1000):
    with replaydb.open(path, readonly=True) as db:
        table = db.table()
        assert [(e.id, e.attributes["seed"]) for e in table.episodes()] == [(n, n) for n in numbers]
        for number in numbers:
            steps = table.episode(number)
            assert steps.ids[0] == number * LENGTH
            for name, values in episode(number, width).items():
                assert np.array_equal(steps[name], values), (number, name)


def test_a_sound_file_verifies_beside_its_writer(cli):
    fill(cli.db, 5)
    with replaydb.open(cli.db):
        assert "ok; 500 steps in 5 episodes, and 1 checkpoint" in cli.run("verify").stdout
        assert cli.json("verify")["ok"]


def test_damage_is_named_and_salvage_keeps_the_other_episodes(cli):
    fill(cli.db, 10)
    flip(cli.db, episode(3)["observation"][50])
    before = cli.db.read_bytes()

    done = cli.run("verify", status=1)
    assert 'test.replay: table "default": fields ["observation"]' in done.stderr
    assert "damaged steps: 350\n  lost episodes: 3\n  lost in all: 100 steps" in done.stdout
    report = json.loads(cli.run("verify", "--json", status=1).stdout)
    places = [(d["checkpoint"], d["table"], d["steps"], d["episodes"]) for d in report["damage"]]
    assert places == [(name, "default", [[350, 351]], [[3, 4]]) for name in (None, "last")]

    assert cli.json("salvage", "saved.replay") == report
    assert cli.db.read_bytes() == before
    kept = [n for n in range(10) if n != 3]
    assert_has(cli.folder / "saved.replay", kept)
    with replaydb.open(cli.folder / "saved.replay") as db:
        assert db.resume() == b"weights"
        batch = db.table().sampler(strategy="prioritized", alpha=1, epsilon=0).sample(1000)
    total = LENGTH * sum(n + 1 for n in kept)
    np.testing.assert_allclose(batch.probabilities, (batch.ids // LENGTH + 1) / total)
    assert "exists" in cli.error("salvage", "saved.replay")


def test_the_final_values_of_long_episodes_survive_in_a_second_copy(cli):
    fill(cli.db, 10, width=20)
    final, content = episode(3, 20)["next_observation"][-1].tobytes(), cli.db.read_bytes()
    cli.db.write_bytes(content.replace(final, bytes(20), 1))
    assert_has(cli.db, range(10), width=20)
    assert "one of the two copies" in cli.run("verify", status=1).stdout


def test_salvage_finds_everything_without_the_files_header(cli):
    fill(cli.db, 10)
    with cli.db.open("r+b") as file:
        file.write(bytes(4096))
    assert "header is damaged" in cli.run("verify", status=1).stderr
    cli.run("salvage", "saved.replay")
    assert_has(cli.folder / "saved.replay", range(10))


def test_a_salvaged_dataset_is_not_taken_for_the_one_that_a_run_attached(cli):
    fill(cli.db, 4)
    with replaydb.open(cli.folder / "run.replay") as run:
        run.attach(cli.db)
        flip(cli.db, episode(1)["observation"][50])
        cli.run("salvage", "saved.replay")
        with pytest.raises(replaydb.InvalidInputError, match="has changed"):
            run.attach(cli.folder / "saved.replay")


@pytest.mark.parametrize("command", [["verify"], ["salvage", "out"], ["compact"]])
def test_what_is_no_database_is_refused_and_nothing_is_left(cli, command):
    assert "No such file" in cli.error(*command)
    cli.db.write_text("some notes\n" * 1000)
    assert "not a replaydb database" in cli.error(*command)
    assert [path.name for path in cli.folder.iterdir()] == ["test.replay"]


@pytest.fixture
def stuck_file(cli):
    """A lease on it makes anyone else's open wait."""
    if sys.platform != "linux":
        pytest.skip("needs leases and /proc")
    fill(cli.db, 1)
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with cli.db.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    signal.signal(signal.SIGIO, handler)


def test_a_check_that_hangs_still_answers(cli, stuck_file):
    done = cli.run("verify", "--patience", 1, "--json", status=1)
    assert "made no progress for 1 s" in done.stderr
    assert json.loads(done.stdout)["finished"] is False


def test_a_check_that_aborts_still_answers(cli, stuck_file):
    # The package's command, which has to start Python again.
    line = [sys.executable, "-m", "replaydb", "verify", cli.db]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, cwd=cli.folder) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while not (child := children.read_text()):
            assert process.poll() is None
        os.kill(int(child), signal.SIGKILL)
        message = process.stderr.read()
    assert process.returncode == 1 and "did not finish" in message and "SIGKILL" in message


def test_the_packages_command_salvages(cli):
    fill(cli.db, 2)
    script = Path(sys.executable).with_name("replaydb")
    subprocess.run([script, "salvage", cli.db, cli.folder / "saved"], check=True)
    assert_has(cli.folder / "saved", range(2))


def test_compact_frees_space_and_cuts_no_episode(cli):
    fill(cli.db, 100)
    with replaydb.open(cli.db) as db:
        db.table().clear()
        db.table().add({"observation": episode(0)["observation"][0]})
        db.delete_checkpoint("last")
        assert "another process" in cli.error("compact")
    before = cli.db.stat().st_blocks * 512
    report = cli.json("compact")
    assert report["disk_bytes"] == cli.db.stat().st_blocks * 512 < min(before, 300_000)
    assert cli.db.stat().st_size < 300_000
    with replaydb.open(cli.db, keep_open=True) as db:
        db.compact()
        assert [(e.length, e.end) for e in db.table().episodes()] == [(1, None)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """160 MB of live steps, after as much free space."""
    path = tmp_path_factory.mktemp("large") / "large.replay"
    fill(path, 40, width=40_000, capacity=40 * LENGTH)
    fill(path, 80, width=40_000, first=40)
    return path


def stop_midway(cli, arguments, activity, sent):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        cli.line(*arguments), cwd=cli.folder, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(activity + rb"[^%]* \d+%", shown):
            shown += os.read(screen, 4096)
        process.send_signal(sent)
        # The terminal ends once a supervised child has gone too.
        with pytest.raises(OSError):
            while True:
                os.read(screen, 4096)
    os.close(screen)
    return process.returncode


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(
    ("arguments", "activity"),
    [
        (["backup", "out"], b"copying"),
        (["salvage", "out"], b"salvaging"),
        (["verify"], b"checking"),
        (["compact"], b"moving"),
    ],
)
def test_each_shows_progress_and_can_be_stopped(cli, large, arguments, activity, sent):
    shutil.copy(large, cli.db)
    # On a fast machine it may have finished.
    if stop_midway(cli, arguments, activity, sent) != 0:
        (cli.folder / "out").unlink(missing_ok=True)
        cli.run(*arguments)
    names = {"test.replay", *arguments[1:]}
    assert {path.name for path in cli.folder.iterdir()} == names
    for name in names:
        assert_has(cli.folder / name, range(40, 80), width=40_000)


def fill_up(cli, kind):
    return [sys.executable, Path(__file__).with_name("full_disk.py"), cli.line("")[0], kind]


def test_a_file_that_cannot_grow_is_an_error_and_work_goes_on_once_it_can(cli):
    subprocess.run(fill_up(cli, "limit"), cwd=cli.folder, check=True)


def test_a_full_disk_is_an_error_and_work_goes_on_once_there_is_room(cli):
    def on_a_small_disk(*words):
        mount = 'mount -t tmpfs -o size=60m tmpfs "$0" && cd "$0" && exec "$@"'
        return subprocess.run(["unshare", "-rm", "sh", "-c", mount, cli.folder, *words]).returncode

    if not shutil.which("unshare") or on_a_small_disk("true") != 0:
        pytest.skip("needs a mount namespace of its own")
    assert on_a_small_disk(*fill_up(cli, "disk")) == 0


def test_lack_of_memory_is_not_taken_for_damage(cli):
    with replaydb.open(cli.db) as db:
        db.table().extend({"x": np.zeros((2, 100_000_000), np.uint8)})
    for megabytes in (200, 300, 400):

        def cap(size=megabytes << 20):
            resource.setrlimit(resource.RLIMIT_AS, (size, size))

        done = subprocess.run(cli.line("verify"), preexec_fn=cap, capture_output=True, text=True)
        assert "damaged" not in done.stdout + done.stderr


def test_a_backup_follows_a_link_keeps_permissions_and_replaces_a_damaged_one_if_forced(cli):
    fill(cli.db, 3)
    cli.db.chmod(0o600)
    cli.run("backup", "far")
    os.truncate(cli.folder / "far", 100_000)
    (cli.folder / "link").symlink_to("far")
    assert "--force" in cli.error("backup", "link")
    cli.run("backup", "link", "--force")
    assert_has(cli.folder / "far", range(3))
    assert (cli.folder / "far").stat().st_mode & 0o777 == 0o600
