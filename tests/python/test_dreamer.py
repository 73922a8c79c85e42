"""What needs no Dreamer. `tests/frameworks` compares it with Dreamer's own replay."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb
from replaydb.dreamer import Replay


def step(worker, time):
    """Episodes of 7 steps. The second of each worker is abandoned, and the third terminates."""
    is_last = time % 7 == 6 and time != 13
    flags = {"is_first": time % 7 == 0, "is_last": is_last, "is_terminal": time == 20}
    values = {"image": np.full((2, 2), time, np.uint8), "reward": np.float32(time)}
    return flags | values | {"who": np.int32(worker), "dyn/deter": np.zeros(3, "f4"), "log/x": 1}


def feed(replay, times):
    for time in times:
        for worker in (0, 1):
            replay.add(step(worker, time), worker)
    return replay


def starts(data):
    return list(zip(data["who"][:, 0].tolist(), data["reward"][:, 0].tolist(), strict=True))


def test_fresh_sequences_come_first_and_states_are_written_back(tmp_path):
    replay = feed(Replay(4, 100, tmp_path, online=True), range(10))
    assert len(replay) == 14 and len(set(starts(replay.sample(200, "report")))) == 14
    data = replay.sample(6)
    assert starts(data)[:4] == [(0, 1), (1, 1), (0, 5), (1, 5)] and "log/x" not in data
    replay.update({"stepid": data["stepid"][:1, 1:], "dyn/deter": np.ones((1, 3, 3), "f4")})
    data = replay.sample(200)
    is_written = (data["who"] == 0) & np.isin(data["reward"], [2, 3, 4])
    np.testing.assert_array_equal(data["dyn/deter"].all(-1), is_written)


def test_a_killed_run_resumes_while_a_thread_waits_for_a_batch(tmp_path):
    script = f"""if True:
        import os, sys
        sys.path[:0] = {sys.path!r}
        from test_dreamer import *
        replay = feed(Replay(4, 30, "replay", online=True), range(18))
        print(json.dumps([replay.save(), starts(replay.sample(12))]), flush=True)
        feed(replay, range(18, 40)).table.database.commit()
        os.kill(os.getpid(), 9)
    """
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE)
    saved, following = json.loads(killed.stdout)
    with pytest.raises(replaydb.InvalidInputError, match="another run recorded"):
        feed(Replay(4, 30, tmp_path / "replay"), [0])
    replay = Replay(4, 30, tmp_path / "replay", online=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(replay.sample, 12)
        replay.load(saved)
        assert starts(waiting.result()) == [tuple(start) for start in following]
    data = feed(replay, range(21, 24)).sample(300)
    assert set(data["reward"].ravel()) == {*range(6, 18), 21, 22, 23}
    assert data["is_first"][data["reward"] == 21].all()
    for _ in range(4):
        replay.save()
    assert len(replay.table.database.checkpoints()) == 2


@pytest.mark.parametrize(
    "options, said",
    [({}, "a directory"), ({"directory": "gs://a"}, "local"), ({"selector": 1}, "fracs.uniform")],
)
def test_wrong_settings(options, said):
    with pytest.raises(ValueError, match=said):
        Replay(4, **({"path": "unused"} if "selector" in options else {}) | options)
