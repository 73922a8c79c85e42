import atexit
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from served import Server

import replaydb

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()

# LeRobot and its libraries read these once, and would otherwise use the user's own folders.
HUB_HOME = Path(tempfile.mkdtemp(prefix="replaydb-lerobot-"))
atexit.register(shutil.rmtree, HUB_HOME, ignore_errors=True)
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HOME=str(HUB_HOME / "hf"),
    HF_LEROBOT_HOME=str(HUB_HOME / "lerobot"),
    HF_DATASETS_CACHE=str(HUB_HOME / "datasets"),
    SVT_LOG="1",
)


def embedded_only(*case):
    """A case that is left out where its test is `also_served`."""
    return pytest.param(*case, marks=pytest.mark.embedded_only)


class Command:
    """`replaydb`, in a folder of its own, on the database `test.replay`."""

    def __init__(self, folder):
        self.folder = folder
        self.db = folder / "test.replay"

    def line(self, name, *arguments):
        return [TARGET / "debug" / "replaydb", name, self.db, *map(str, arguments)]

    def run(self, *arguments, status=0):
        done = subprocess.run(
            self.line(*arguments), cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def error(self, *arguments):
        done = self.run(*arguments, status=1)
        assert done.stdout == ""
        return done.stderr

    def sample(self, *arguments):
        self.run("sample", "--out", "batch.npz", *arguments)
        with np.load(self.folder / "batch.npz") as batch:
            return dict(batch)


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def datasets():
    return ROOT / "datasets"


def pytest_generate_tests(metafunc):
    if "db" in metafunc.fixturenames and metafunc.definition.get_closest_marker("also_served"):
        metafunc.parametrize("db", ["embedded", "served"], indirect=True)


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        is_served = hasattr(item, "callspec") and item.callspec.params.get("db") == "served"
        return is_served and item.get_closest_marker("embedded_only")

    items[:] = [item for item in items if not is_left_out(item)]


def pytest_configure(config):
    config.addinivalue_line("markers", "also_served: runs again with `db` on a server")
    config.addinivalue_line("markers", "embedded_only: not so, since it names a file or is slow")


@pytest.fixture
def db(request, tmp_path):
    if getattr(request, "param", None) == "served":
        yield request.getfixturevalue("server").start().connect()
    else:
        with replaydb.open(tmp_path / "test.replay", commit_interval=None) as database:
            yield database


@pytest.fixture
def table(db):
    return db.table()


@pytest.fixture
def server(cli):
    """Not started yet."""
    with closing(Server(cli)) as server:
        yield server
