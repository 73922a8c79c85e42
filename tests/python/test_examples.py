"""The examples learn, and the DQN resumes exactly. `REPLAYDB_FULL=1` trains it to the end."""

import json
import os
import random
import re
import subprocess
import sys
import time

import pytest
from conftest import ROOT

import replaydb

IS_FULL = bool(os.environ.get("REPLAYDB_FULL"))


def start(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def finish(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    mean, weights = re.search(r"mean return (.*)\nweights (\w+)", printed).groups()
    return float(mean), weights, printed


def test_dqn_ends_with_the_same_weights_after_kills(tmp_path):
    options = ["--checkpoint-every", 70] + ([] if IS_FULL else ["--steps", 4000])
    uninterrupted = start("dqn.py", tmp_path / "whole.replay", *options)
    delays = random.Random(0)
    for _ in range(8 if IS_FULL else 2):
        with start("dqn.py", tmp_path / "killed.replay", *options) as process:
            assert any(line.startswith("step") for line in process.stdout)
            time.sleep(delays.uniform(0.1, 0.3))
            process.kill()
    mean, weights, printed = finish(start("dqn.py", tmp_path / "killed.replay", *options))
    assert "resumed at step" in printed
    assert (mean, weights) == finish(uninterrupted)[:2]
    assert mean >= (400 if IS_FULL else 80)


@pytest.mark.parametrize(("name", "steps"), [("offline.py", 2000), ("mixed.py", 2000)])
def test_training_with_a_dataset(tmp_path, datasets, name, steps):
    process = start(name, tmp_path / "run.replay", datasets / "cartpole.hdf5", "--steps", steps)
    assert finish(process)[0] >= 150


def test_no_group_of_rollouts_is_lost_or_trained_on_twice_after_kills(tmp_path):
    def finished(path):
        with start("rollouts.py", path) as process:
            *_, counts, chance, weights = process.stdout
        with replaydb.open(path, readonly=True) as db:
            progress, waiting = json.loads(db.checkpoints()[-1].state), db.table("groups")
            prompts = waiting.get(waiting.ids())["prompt"].tolist()
        return progress, prompts, float(chance.split()[-1]), counts, weights

    delays = random.Random(0)
    for _ in range(5):
        with start("rollouts.py", tmp_path / "killed.replay") as process:
            assert next(process.stdout).startswith("version")
            time.sleep(delays.uniform(0, 0.02))
            process.kill()
    progress, waiting, chance, *_ = killed = finished(tmp_path / "killed.replay")
    assert killed == finished(tmp_path / "whole.replay")
    assert len(set(progress["trained"])) == len(progress["trained"]) == 400
    assert progress["expired"] > 0 and not set(waiting) & set(progress["trained"])
    assert 400 + progress["expired"] + len(waiting) / 6 == progress["prompts"]
    assert chance > 0.5
