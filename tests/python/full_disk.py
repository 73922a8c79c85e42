"""Fills the disk under a writer, and makes room again. `test_recovery.py` runs it."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb

program, kind = sys.argv[1:]
cause = {"limit": "File too large", "disk": "No space left on device"}[kind]


def set_full(is_full):
    if kind == "limit":
        size = os.path.getsize("full.replay") if is_full else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    elif is_full:
        Path("ballast").write_bytes(bytes(55_000_000))
    else:
        os.remove("ballast")


def rows(first):
    return {"x": np.random.default_rng(first).integers(0, 256, (100, 10_000), np.uint8)}


def command(name, *words):
    return subprocess.run([program, name, "full.replay", *words], capture_output=True, text=True)


def assert_whole(table, steps):
    assert len(table) == steps > 0
    for first in range(0, steps, 100):
        assert (table.get(range(first, first + 100))["x"] == rows(first)["x"]).all()


db = replaydb.open("full.replay", cache_bytes=0, commit_interval=0.01)
table = db.table()
table.extend(rows(0))
db.checkpoint("early", b"state")
set_full(True)
with pytest.raises(OSError, match=f"full.replay: cannot write: {cause}"):
    for first in range(100, 100_000, 100):
        table.extend(rows(first))
with pytest.raises(replaydb.StorageError, match=cause):
    db.checkpoint("late")

assert_whole(table, first)
assert table.sampler().sample(10)["x"].shape == (10, 10_000)
with replaydb.open("full.replay", readonly=True) as reader:
    assert_whole(reader.table(), len(reader.table()))
assert command("verify").returncode == command("info").returncode == 0
assert "another process" in command("checkpoint", "create", "c").stderr
if kind == "disk":
    assert cause in command("backup", "copy").stderr

set_full(False)
table.extend(rows(first))
db.close()
assert_whole(replaydb.open("full.replay").table(), first + 100)
assert os.listdir() == ["full.replay"]
