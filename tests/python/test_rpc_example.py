"""`examples/rpc.py` trains through the server, and resumes. `REPLAYDB_FULL=1` trains to the end."""

import os
import re
import subprocess
import sys

from conftest import ROOT

import replaydb


def train(server, steps):
    """Returns what it printed. The server is started anew for each run, on the same file."""
    address = server.start(listen="127.0.0.1:0").address
    command = [sys.executable, ROOT / "examples" / "rpc.py", address, "--steps", str(steps)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    server.stop()
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_observers_feed_a_learner_that_resumes(cli, server):
    assert "resumed" not in train(server, 500)
    assert "resumed at step 500, with 500 in the table" in train(server, 750)
    with replaydb.open(cli.db, readonly=True) as db:
        assert len(db.table("online")) == 750
        assert [each.name for each in db.checkpoints()] == ["step-250", "step-500", "step-750"]
        # Nearly uniform, since steps that came after the last update share the largest priority.
        batch = db.table("online").sampler(strategy="prioritized", alpha=0.01, seed=0).sample(256)
        assert len(set(batch.weights)) > 64, "the learner's priorities did not arrive"
    if os.environ.get("REPLAYDB_FULL"):
        assert float(re.search(r"mean return (.*)", train(server, 100_000))[1]) >= 400
