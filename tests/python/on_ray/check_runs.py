"""Checkpoints and resuming."""

import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
from conftest import ROOT
from numcodecs import Zstd
from served import eventually
from shards import dataset, fill, names, on_shard, stored

import replaydb
import replaydb.ray

pytestmark = pytest.mark.filterwarnings("error::replaydb.ResumeWarning")


def check_resume_and_keep_last_leave_what_is_not_theirs(db, table):
    assert db.resume() is None
    db.checkpoint("best", b"0")
    db._link.ask(1, "on_database", "_checkpoint_outside_run", "2024 by hand", b"")
    for step in [1, 2, 3]:
        table.add({"x": step}, stream=step)
        db.checkpoint(f"step-{step}", b"%d" % step, keep_last=2)
    table.add({"x": 4})
    db.checkpoint("before-cleanup")
    assert names(db) == ["best", "step-2", "step-3", "before-cleanup"]
    assert db.resume() == b"3" and sorted(stored(table)) == [1, 2, 3]
    db.restore("step-2")
    assert db.resume() == b"2" and sorted(stored(table)) == [1, 2]
    db.checkpoint("stateless", keep_last=1)
    assert names(db) == ["best", "step-2", "before-cleanup", "stateless"]
    db._link.ask(1, "on_database", "delete_checkpoint", "2024 by hand")


def check_a_half_made_checkpoint_does_not_count(db, table, monkeypatch):
    assert db.resume() is None and db.resume() is None
    fill(table, [1, 1, 1])
    db.checkpoint("a", b"old")
    db.checkpoint("b", b"whole", keep_last=5)
    table.add({"x": 3})
    call = db._link.call

    def stop_before_the_last_shard(method, calls, **options):
        if calls[0][:1] != ("checkpoint",):
            return call(method, calls, **options)
        call(method, {shard: calls[shard] for shard in (0, 1)})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(db._link, "call", stop_before_the_last_shard)
        for name in "bc":
            with pytest.raises(KeyboardInterrupt):
                db.checkpoint(name, b"half", keep_last=1)
    assert [one.name for one in db.checkpoints()] == ["initial", "a", "b"]
    with pytest.raises(replaydb.NotFoundError):
        db.restore("c")
    assert db.resume() == b"whole" and stored(table) == [0, 1, 2]
    db.checkpoint("a", b"newer", keep_last=2)
    assert [(one.name, one.state_bytes) for one in db.checkpoints()] == [("b", 5), ("a", 5)]
    assert [len(listed) for listed, _ in db._link.ask_all("checkpoints")] == [2, 2, 2]


def die(db):
    db.commit()
    pids = [on_shard(db, shard, lambda _: os.getpid()) for shard in range(db.shards)]
    db._link.is_closed = True
    for actor in db._link.actors:
        ray.kill(actor)
    eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in pids))


def check_a_run_from_its_first_script_on(cluster, cli):
    script = f"""
import ray, replaydb.ray
ray.init({cluster.address!r})
db = replaydb.ray.open({str(cli.folder)!r}, shards=2, commit_interval=None)
table = db.table()
db.resume()
table.add({{"x": 0}})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    db = replaydb.ray.open(cli.folder, shards=2)
    assert db.resume() is None and stored(db.table()) == [0]
    db.table().add({"x": 9}, stream=1)
    with pytest.raises(KeyboardInterrupt), db:
        raise KeyboardInterrupt
    db = replaydb.ray.open(cli.folder, shards=2)
    with pytest.warns(replaydb.ResumeWarning, match='"set-aside"'):
        assert db.resume() is None and stored(db.table()) == [0]
    db.delete_checkpoint("set-aside")
    db.table().add({"x": 1}, stream=1)
    die(db)

    with replaydb.ray.open(cli.folder, shards=2) as db:
        with pytest.warns(replaydb.ResumeWarning, match='"set-aside"') as caught:
            assert db.resume() is None
        assert len(caught) == 1 and stored(db.table()) == [0]
        db.restore("set-aside")
        assert stored(db.table()) == [0, 1]
        db.table("demos")
        db.table().add({"x": 2})
        db.checkpoint("c", b"state", keep_last=1)
        assert names(db) == ["set-aside", "c"]
        db.table().add({"x": 3}, stream=1)
    cli.db = cli.folder / "shard-1.replay"
    cli.run("import", dataset(cli.folder / "a.npz", 4), "--table", "demos")
    cli.run("checkpoint", "create", "7")

    with replaydb.ray.open(cli.folder, shards=2) as db:
        with pytest.warns(replaydb.ResumeWarning, match='shard 1.*"demos".*checkpoint "c"'):
            assert db.resume(keep_open=True) == b"state"
        assert len(db.table("demos")) == 4 and stored(db.table()) == [0, 2, 1]
        episodes = db.table().num_episodes
        db.table().add({"x": 4})
        assert db.table().num_episodes == episodes


def open_old(name, folder):
    for shard in ["shard-0", "shard-1"]:
        packed = ROOT / "tests" / "fixtures" / "format-1-shards" / f"{name}-{shard}.zst"
        (folder / f"{shard}.replay").write_bytes(Zstd().decode(packed.read_bytes()))
    return replaydb.ray.open(folder, shards=2)


def check_a_run_of_format_1_that_was_killed(cluster, tmp_path):
    with open_old("killed", tmp_path) as db:
        with pytest.warns(replaydb.ResumeWarning, match='"set-aside"'):
            assert db.resume() == b"2"
        assert stored(db.table()) == [0, 1]
        db.checkpoint("new", b"new", keep_last=1)
        assert names(db) == ["step-2", "before-cleanup", "set-aside", "new"]
        db.restore("set-aside")
        assert stored(db.table()) == [0, 2, 1]


def check_a_run_of_format_1_that_closed_without_a_checkpoint(cluster, tmp_path):
    with open_old("closed", tmp_path) as db:
        with pytest.warns(replaydb.ResumeWarning, match="left as it is"):
            assert db.resume() is None
        db.table().add({"x": 2})
    for shard, steps in enumerate([2, 1]):
        with replaydb.open(tmp_path / f"shard-{shard}.replay") as file:
            assert len(file.table()) == steps and file.checkpoints() == []


def check_the_example_resumes(cluster, tmp_path, monkeypatch, capsys):
    # In this process, since loading PyTorch takes longer than the run.
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(ray, "init", lambda **_: None)
    # A lucky agent balances the pole at once, and then there would be nothing to go on with.
    agent = importlib.import_module("agent").Agent
    judge = agent.is_trained
    monkeypatch.setattr(agent, "is_trained", lambda self, step, _: judge(self, step, np.inf))

    def run(updates):
        options = ["--actors=1", f"--updates={updates}", "--checkpoint-every=60"]
        monkeypatch.setattr(sys, "argv", ["apex.py", str(tmp_path), *options])
        runpy.run_path(str(ROOT / "examples" / "apex.py"), run_name="__main__")
        return capsys.readouterr().out

    assert "resumed" not in run(60)
    printed = run(120)
    assert int(re.search(r"resumed at update 60 with (\d+) steps", printed)[1]) >= 1000
    assert "step 120" in printed and "step 60" not in printed
