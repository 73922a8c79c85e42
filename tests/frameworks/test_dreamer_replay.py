"""The same steps go into Dreamer's own replay and into ours."""

import elements
import embodied
import numpy as np
import pytest
from test_dreamer import feed, starts

from replaydb.dreamer import Replay


def sequences(data):
    keys = sorted(data.keys() - {"stepid"})
    rows = range(len(data["stepid"]))
    return [tuple((k, data[k].dtype, data[k][row].tobytes()) for k in keys) for row in rows]


@pytest.mark.parametrize("length", [1, 4, 9])
def test_batches_equal_dreamers(tmp_path, length):
    kinds = [Replay, embodied.replay.Replay]
    both = [feed(k(length, 1000, tmp_path / k.__module__, online=True), range(25)) for k in kinds]
    assert len(both[0]) == len(both[1])
    fresh = len(both[1].queue)
    ours, own = batches = [replay.sample(fresh) for replay in both]
    assert sequences(ours) == sequences(own)
    assert (ours["stepid"].dtype, ours["stepid"].shape) == (np.uint8, own["stepid"].shape)
    states = np.random.default_rng(0).random((fresh, length, 3), np.float32)
    for replay, data in zip(both, batches, strict=True):
        replay.update({"stepid": data["stepid"], "dyn/deter": states})
    ours, own = (replay.sample(2000) for replay in both)
    assert set(sequences(ours)) == set(sequences(own))
    assert np.ptp(np.unique(starts(ours), axis=0, return_counts=True)[1]) < 50
    ours, own = (replay.stats() for replay in both)
    assert all(ours[key] == own[key] for key in own.keys() - {"chunks", "ram_gb"})


class Corridor(embodied.Env):
    flags = dict.fromkeys(["is_first", "is_last", "is_terminal"], elements.Space(bool))
    obs_space = flags | {"reward": elements.Space(np.float32)}
    act_space = {"reset": elements.Space(bool), "action": elements.Space(np.int32, (), 0, 3)}
    time = 0

    def step(self, action):
        self.time = 0 if action["reset"] else self.time + 1
        flags = {"is_first": self.time == 0, "is_last": self.time == 9, "is_terminal": False}
        return flags | {"reward": np.float32(1)}


def test_dreamers_training_loop_runs_and_resumes(tmp_path):
    class Agent(embodied.RandomAgent):
        def train(self, carry, data):
            seen.extend(data["reward"].ravel())
            written = {"stepid": data["stepid"], "reward": 0 * data["reward"] + 7}
            return carry, {"replay": written}, {}

    def run(steps):
        replay = Replay(5, 1000, elements.Path(tmp_path) / "replay", online=True)
        settings = {"logdir": str(tmp_path), "steps": steps, "envs": 2, "debug": True}
        settings |= {"batch_size": 4, "batch_length": 5, "train_ratio": 4, "from_checkpoint": ""}
        settings |= {"log_every": -1, "report_every": -1, "save_every": -1, "consec_report": 1}
        settings |= {"report_batches": 1, "usage": {"psutil": False}}
        embodied.run.train(
            lambda: Agent(Corridor.obs_space, Corridor.act_space),
            lambda: replay,
            lambda _: Corridor(),
            lambda replay, mode: embodied.streams.Stateless(replay.sample, 4, mode),
            lambda: elements.Logger(elements.Counter(), [lambda _: None]),
            elements.Config(settings),
        )
        return len(replay.table)

    seen = []
    assert run(100) == 100 and 7 in seen
    assert run(160) == 160
