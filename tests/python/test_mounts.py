"""File systems that have no locks or cannot sync a folder, as Lustre and mounted buckets may."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")

LACKS = {
    "ENOSYS": (errno.ENOSYS, 0),
    "ENOLCK": (errno.ENOLCK, 0),
    "no folder sync": (0, errno.EINVAL),
    "neither": (errno.EOPNOTSUPP, errno.ENOSYS),
}
READ_AND_ATTACH = """
import replaydb
with replaydb.open("mount/run.replay", readonly=True) as db:
    print(db.table().get([3])["action"].item(), len(db.table().sampler().sample(2)["action"]))
with replaydb.open("local.replay") as db:
    print(db.attach("mount/run.replay", name="demos").get([4])["action"].item())
    db.backup("mount/local.replay")
"""


@pytest.fixture(scope="module", params=LACKS.values(), ids=LACKS)
def library(request, tmp_path_factory):
    built = tmp_path_factory.mktemp("library") / "poor_mount.so"
    errors = [f"-DLOCK_ERROR={request.param[0]}", f"-DSYNC_ERROR={request.param[1]}"]
    source = Path(__file__).with_name("poor_mount.c")
    subprocess.run(["cc", "-shared", "-fPIC", *errors, source, "-o", built, "-ldl"], check=True)
    return built


def add_episode(path):
    with replaydb.open(path) as db:
        steps = {"observation": np.zeros((5, 2), "f4"), "action": np.arange(5.0)}
        db.table().extend(steps | {"reward": np.ones(5, "f4"), "terminated": np.arange(5) == 4})


@pytest.fixture
def mount(cli, library, monkeypatch):
    """It has a database, and is such a file system to every process that the test starts."""
    folder = cli.folder / "mount"
    folder.mkdir()
    add_episode(cli.db)
    shutil.copy(cli.db, folder / "run.replay")
    monkeypatch.setenv("LD_PRELOAD", str(library))
    return folder


def steps_in(path):
    with replaydb.open(path, readonly=True) as db:
        return len(db.table())


def test_a_database_there_is_read_and_attached(cli, mount):
    printed = subprocess.check_output([sys.executable, "-c", READ_AND_ATTACH], cwd=cli.folder)
    assert printed.split() == [b"3.0", b"2", b"4.0"]
    cli.run("import", mount / "run.replay")
    assert steps_in(cli.db) == 10
    cli.db = mount / "run.replay"
    cli.run("verify")
    cli.run("backup", "back.replay")
    assert steps_in(cli.folder / "back.replay") == 5


def test_a_backup_goes_there_again_and_again(cli, mount):
    (mount / ".copy.replay.partial").write_text("what a killed backup left")
    for steps in (5, 10):
        cli.run("backup", mount / "copy.replay")
        assert steps_in(mount / "copy.replay") == steps
        add_episode(cli.db)
    assert "--force" in cli.error("backup", mount / "run.replay")
    cli.run("backup", mount / "run.replay", "--force")
    assert steps_in(mount / "run.replay") == 15
    assert sorted(os.listdir(mount)) == ["copy.replay", "run.replay"]


def test_exports_and_a_salvage_go_there(cli, mount):
    cli.run("salvage", mount / "saved.replay")
    cli.run("export", mount / "steps.npz")
    cli.run("export", mount / "steps", "--format", "minari")
    assert sorted(os.listdir(mount)) == ["run.replay", "saved.replay", "steps", "steps.npz"]
    assert steps_in(mount / "saved.replay") == 5
    assert np.load(mount / "steps.npz")["actions"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["run.replay", "new.replay", "empty.replay"])
def test_a_writer_is_sent_to_a_local_disk(cli, mount, name):
    (mount / "empty.replay").touch()
    before = {path: path.read_bytes() for path in mount.iterdir()}
    source, cli.db = cli.db, mount / name
    message = cli.error("import", source)
    assert name in message and "use a local disk" in message
    assert {path: path.read_bytes() for path in mount.iterdir()} == before
