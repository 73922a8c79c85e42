"""Each adapter takes a server's address or an open table, wherever it takes a path."""

import gc
import shutil
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from lerobot_sets import assert_same, imported, items
from stable_baselines3 import DQN
from test_dreamer import feed, starts
from test_lerobot_buffer import PLAIN, filled, rows
from test_sb3 import distinct, model_with, short
from torch.utils.data import DataLoader
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv

import replaydb
import replaydb.lerobot
import replaydb.torchrl
from replaydb.dreamer import Replay
from replaydb.torch import ReplayDataset

TOKEN = "a-secret-of-the-tests"


@pytest.fixture(autouse=True)
def closed_before_the_server(server):
    """A buffer that outlived it would wait for it to come back."""
    yield
    gc.collect()


@pytest.fixture(params=["address", "served table", "open table"])
def place(request, server, tmp_path):
    if request.param == "open table":
        with replaydb.open(tmp_path / "own.replay", commit_interval=None) as db:
            yield db.table("steps")
    else:
        server.start()
        yield server.address if request.param == "address" else server.connect().table("steps")


def test_sb3_has_the_same_steps_and_resumes(place, tmp_path):
    def trained(path):
        return model_with(DQN, short("CartPole-v1"), path, {}).learn(60)

    model, wanted = trained(place), distinct(trained(tmp_path / "plain.replay").replay_buffer)
    assert distinct(model.replay_buffer) == wanted
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(30, reset_num_timesteps=False)
    with pytest.raises(replaydb.InvalidInputError, match="another run recorded"):
        trained(place)
    model = DQN.load(tmp_path / "model", env=short("CartPole-v1"))
    model.load_replay_buffer(tmp_path / "buffer")
    assert distinct(model.replay_buffer) == wanted
    assert len(model.learn(12, reset_num_timesteps=False).replay_buffer.table) == 72


def test_dreamer_writes_states_back_and_resumes(place):
    replay = feed(Replay(4, path=place, online=True), range(10))
    saved, data = replay.save(), replay.sample(9)
    replay.update({"stepid": data["stepid"], "dyn/deter": data["dyn/deter"] + 1})
    assert replay.sample(50)["dyn/deter"].any()
    replay.load(saved)
    again = replay.sample(9)
    assert starts(again) == starts(data) and not again["dyn/deter"].any()


def test_lerobots_buffer_has_the_same_transitions(place, tmp_path):
    ours, plain = (
        filled(replaydb.lerobot.ReplayBuffer(50, path=path, **PLAIN), range(30))
        for path in (place, tmp_path / "plain.replay")
    )
    assert_same(rows(ours), rows(plain))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_lerobots_dataset_reads_video_from_a_server_whose_token_it_does_not_save(server):
    shutil.copy(imported("av1"), server.cli.db)
    server.start("--token", TOKEN)
    options = {"delta_timestamps": {"action": [0, 0.1]}, "resize": (32, 48)}
    served = replaydb.lerobot.Dataset(server.connect(token=TOKEN).table(), **options)
    local = replaydb.lerobot.Dataset(imported("av1"), **options)
    assert_same(items(served), items(local))
    loader = DataLoader(served, 7, num_workers=2, multiprocessing_context="fork")
    assert_same(list(loader), list(DataLoader(local, 7)))
    assert not any(TOKEN.encode() in file.read_bytes() for file in served.root.rglob("*.*"))
    with pytest.raises(replaydb.DeniedError):
        replaydb.lerobot.Dataset(server.address)


def test_loading_another_files_save_leaves_the_callers_database_open(tmp_path):
    saved = feed(Replay(4, directory=tmp_path), range(10)).save()
    with replaydb.open(tmp_path / "own.replay") as db:
        with pytest.raises(replaydb.InvalidInputError, match="new path in place of the table"):
            Replay(4, path=db.table()).load(saved)
        assert db.table().add({"x": 1}) == 0


def test_no_save_has_the_token_and_it_survives_the_servers_death(server, tmp_path, monkeypatch):
    server.start("--token", TOKEN)
    options = {"open_options": {"token": TOKEN}}
    model = model_with(DQN, short("CartPole-v1"), server.address, options).learn(36)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    with zipfile.ZipFile(tmp_path / "model.zip") as saved:
        assert TOKEN.encode() not in saved.read("data") + (tmp_path / "buffer.pkl").read_bytes()
    server.crash("--token", TOKEN)
    model = DQN.load(tmp_path / "model", env=short("CartPole-v1"))
    assert TOKEN not in repr(model.replay_buffer_kwargs)
    with pytest.raises(replaydb.DeniedError):
        model.load_replay_buffer(tmp_path / "buffer")
    monkeypatch.setenv("REPLAYDB_TOKEN", TOKEN)
    model.load_replay_buffer(tmp_path / "buffer")
    assert len(model.replay_buffer.table) == 36


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loaders_workers_share_a_round(server, context):
    table = server.start("--token", TOKEN).connect(token=TOKEN).table()
    table.extend({"reward": np.arange(24)})
    dataset = ReplayDataset(table, 4, batches=6, strategy="shuffled")
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
    assert sorted(torch.cat([batch["reward"] for batch in loader]).tolist()) == list(range(24))


def test_a_loader_takes_a_served_queue_and_makes_no_table(server):
    table = server.start().connect().table("queue", max_times_sampled=1)
    table.extend({"reward": np.arange(8)})
    [batch] = ReplayDataset(server.address, 5, table="queue", batches=1, strategy="fifo")
    assert (batch["reward"].tolist(), len(table)) == ([0, 1, 2, 3, 4], 3)
    with pytest.raises(replaydb.NotFoundError, match="only \\['queue'\\]"):
        next(iter(ReplayDataset(server.address, 1)))
    with pytest.raises(replaydb.InvalidInputError, match="cache_bytes is for a file"):
        ReplayDataset(server.address, 1, cache_bytes=1)


def test_torchrls_collectors_write_from_their_own_processes(server, tmp_path):
    server.start().connect().table().extend({"reward": np.arange(3)})
    buffer = replaydb.torchrl.ReplayBuffer(server.address, 1000, slice_len=4, batch_size=400)
    with pytest.raises(replaydb.InvalidInputError, match="another run recorded"):
        buffer.share()
    options = {"table": "online", "slice_len": 4, "batch_size": 400}
    buffer = replaydb.torchrl.ReplayBuffer(server.address, 1000, **options)
    makers = [partial(GymEnv, "CartPole-v1")] * 2
    collector = MultiSyncCollector(
        makers, frames_per_batch=60, total_frames=180, replay_buffer=buffer, extend_buffer=True
    )
    try:
        assert list(collector) == [None] * 3
    finally:
        collector.shutdown()
    assert (len(buffer), buffer.write_count) == (180, 180)
    slices = buffer.sample().reshape(100, 4)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    buffer.dumps(tmp_path / "saved")
    following = buffer.sample()["index"]
    server.crash()
    resumed = replaydb.torchrl.ReplayBuffer(server.address, 1000, **options)
    resumed.loads(tmp_path / "saved")
    assert resumed.write_count == 180 and torch.equal(resumed.sample()["index"], following)
