"""Our buffer beside TorchRL's own, under its collectors, losses and trainer."""

from itertools import islice

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, assert_close
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import (
    Compose,
    GymEnv,
    InitTracker,
    RewardScaling,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

import replaydb
from replaydb.torchrl import ReplayBuffer

torch.set_num_threads(1)


def cartpole(steps=15):
    return TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(steps), InitTracker()))


def collector(env, policy=None, frames=40, total=120, **options):
    torch.manual_seed(0)
    env.set_seed(0)
    return Collector(env, policy, frames_per_batch=frames, total_frames=total, **options)


def assert_same(ours, theirs):
    ours, theirs = ours.exclude("index"), theirs.exclude("index")
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=str(key))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.replay"


def test_stored_steps_equal_theirs_and_next_values_are_stored_once(path):
    ours, theirs = ReplayBuffer(path, 100), TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    for data in collector(cartpole()):
        ours.extend(data)
        theirs.extend(data.clone())
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count) == (100, 120)
    assert_same(ours[:], theirs[torch.arange(20, 120) % 100])
    assert_same(ours[-1], theirs[19])
    sample = ours.sample(300)
    assert_same(sample, theirs[sample["index"] % 100])
    assert_same(sample, ours[sample["index"]])
    assert not [name for name in ours.table.schema if name.endswith("/observation")]
    assert ours.table.num_episodes == len(ours[:]["collector", "traj_ids"].unique())


def test_any_keys_come_back_as_they_were(path):
    def numbers(*shape):
        return torch.rand(6, *shape)

    keys = {name: numbers(2) for name in ["observation", "reward", "terminated", "x", "next_x"]}
    keys |= {"root": {"a": numbers().bfloat16()}, "agents": {"state": numbers(3, 2)}}
    keys["next"] = {"reward": numbers(3, 1), "x": numbers(5), "agents": {"state": numbers(3, 2)}}
    data, buffer = TensorDict(keys, [6]), ReplayBuffer(path)
    data["agents"].batch_size = data["next", "agents"].batch_size = (6, 3)
    buffer.extend(data.clone().set("task", NonTensorStack(*"abcdef")))
    assert_same(buffer[:].exclude("task"), data)
    assert buffer[:]["task"] == list("abcdef")
    sample = buffer.sample(200)
    assert sample["agents"].shape == sample["next", "agents"].shape == (200, 3)
    assert set(sample["index"].tolist()) == set(range(6))
    assert_same(sample.exclude("task"), data[sample["index"]])


@pytest.mark.parametrize("extend_buffer", [True, False])
@pytest.mark.filterwarnings("ignore:Using `add")
def test_a_collector_writes_each_environment_to_its_own_stream(path, extend_buffer):
    buffer = ReplayBuffer(path, slice_len=5)
    options = {"replay_buffer": buffer, "extend_buffer": extend_buffer}
    list(collector(SerialEnv(2, cartpole), frames=6, **options))
    assert len(buffer) == 120
    assert buffer.table.num_episodes == len(buffer[:]["collector", "traj_ids"].unique())
    slices = buffer.sample(500).reshape(100, 5)
    assert (slices["step_count"].diff(dim=1) == 1).all()
    assert (slices["collector", "traj_ids"].diff() == 0).all()


def test_importance_weights_equal_theirs(path):
    settings = {"alpha": 0.7, "beta": 0.5, "batch_size": 4000}
    ours = ReplayBuffer(path, 120, strategy="prioritized", **settings)
    theirs = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(120), **settings)
    for number, data in enumerate(collector(cartpole())):
        errors = TensorDict(
            {"index": torch.randperm(40)[:30], "td_error": 0.2 + 3 * torch.rand(30, 2)}, [30]
        )
        for buffer in (ours, theirs):
            buffer.extend(data.clone())
            if number < 2:
                buffer.update_tensordict_priority(errors)

    def weights(buffer):
        LinearScheduler(buffer, "beta", final_value=0.9, num_steps=2).step()
        sample = buffer.sample()
        return torch.zeros(120).index_put((sample["index"],), sample["priority_weight"])

    found = weights(ours)
    assert len(found.unique()) > 30 and found.min() > 0
    torch.testing.assert_close(found, weights(theirs))


def test_a_late_priority_does_not_land_on_the_step_that_took_the_place(path):
    buffer = ReplayBuffer(path, 2, strategy="prioritized")
    index = [buffer.add(TensorDict(x=torch.tensor(x))) for x in range(3)]
    assert buffer[index[1]]["x"] == buffer[0]["x"] == 1
    buffer.update_priority(index[0], 1000)
    assert (buffer.sample(50)["priority_weight"] == 1).all()
    with pytest.raises(replaydb.InvalidInputError, match="NaN"):
        buffer.update_priority(index[1], float("nan"))


def test_slices_are_those_of_their_slice_sampler(path):
    ours = ReplayBuffer(path, slice_len=4)
    theirs = TensorDictReplayBuffer(
        storage=LazyTensorStorage(120), sampler=SliceSampler(slice_len=4)
    )
    for data in collector(cartpole()):
        ours.extend(data)
        theirs.extend(data.clone())

    def each_slice_once(buffer):
        slices = buffer.sample(20_000).reshape(-1, 4)
        rows = {start: row for row, start in enumerate(slices["index"].flatten()[::4].tolist())}
        return slices[[rows[start] for start in sorted(rows)]]

    assert_same(each_slice_once(ours), each_slice_once(theirs))
    with pytest.raises(replaydb.InvalidInputError, match="divide"):
        ours.sample(6)


def test_slices_are_by_default_uniform_over_trajectories_even_without_flags(path):
    trajectories = torch.tensor([0] * 2 + [1] * 100)
    buffer = ReplayBuffer(path, slice_len=2, traj_key="episode", seed=0)
    assert not buffer.can_sample(2)
    buffer.extend(TensorDict({"episode": trajectories}, [102]))
    episodes = buffer.sample(4000)["episode"].reshape(-1, 2)
    assert buffer.can_sample(2) and (episodes[:, 0] == episodes[:, 1]).all()
    assert 0.45 < episodes.float().mean() < 0.55


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_a_loaded_buffer_goes_on_exactly_and_no_slice_crosses_the_head(path, tmp_path, way):
    def make(where=path):
        return ReplayBuffer(where, 10, strategy="prioritized", slice_len=3, batch_size=300)

    def load(buffer):
        buffer.loads(tmp_path / "dump") if way == "dumps" else buffer.load_state_dict(state)
        return buffer

    first = make()
    index = first.extend(TensorDict({"t": torch.arange(13)}, [13]))
    first.update_priority(index, torch.arange(13.0))
    first.sampler.alpha, first.sampler.beta = 1, 0.9
    first.sample()
    state = first.dumps(tmp_path / "dump") if way == "dumps" else first.state_dict()
    expected = first.sample()
    first.empty()
    assert (len(first), first.write_count) == (0, 0)
    first.table.database.close()

    second = load(make())
    assert_close(second.sample(), expected, rtol=0, atol=0)
    assert second.write_count == 13
    assert (expected["t"].reshape(-1, 3).diff() == 1).all()
    torch.testing.assert_close(expected["priority_weight"][::3], (expected["t"][::3] / 3) ** -0.9)

    second.extend(TensorDict({"t": torch.arange(13, 16)}, [3]))
    branch = load(make(tmp_path / "other.replay"))
    assert_close(branch.sample(), expected, rtol=0, atol=0)
    assert (branch[-1]["t"], second[-1]["t"]) == (12, 15)
    with pytest.raises(replaydb.InvalidInputError, match="in use by another buffer"):
        load(make())


def test_dumping_over_a_save_frees_it_and_no_other(path, tmp_path):
    buffer = ReplayBuffer(path, 10)
    for t, name in enumerate(["best", "latest", "latest", "latest"]):
        buffer.extend(TensorDict({"t": torch.tensor([t])}, [1]))
        buffer.dumps(tmp_path / name)
    assert len(buffer.table.database.checkpoints()) == 2
    for name, steps in [("best", 1), ("latest", 4)]:
        buffer.loads(tmp_path / name)
        assert len(buffer) == steps


def test_another_runs_steps_are_kept_or_cleared_only_on_request(path):
    data = TensorDict({"t": torch.arange(3)}, [3])
    ReplayBuffer(path).extend(data)
    for use in [lambda buffer: buffer.extend(data), lambda buffer: buffer.sample(1)]:
        with pytest.raises(replaydb.InvalidInputError, match="3 steps.*load a save.*existing="):
            use(ReplayBuffer(path))
    for existing, steps in [("keep", 6), ("clear", 3)]:
        buffer = ReplayBuffer(path, existing=existing)
        buffer.extend(data)
        assert len(buffer) == steps


def test_negative_errors_are_stored_as_by_theirs_unless_they_would_be_priorities(path, tmp_path):
    data = TensorDict({"td_error": torch.tensor([1.0, -2.0])}, [2])
    uniform = ReplayBuffer(path)
    uniform.extend(data.clone())
    assert_same(uniform[:], data)

    prioritized = ReplayBuffer(tmp_path / "other.replay", strategy="prioritized")
    for write in [lambda: prioritized.extend(data.clone()), lambda: prioritized.add(data[1])]:
        with pytest.raises(replaydb.InvalidInputError, match="'td_error'.*negative"):
            write()
    assert len(prioritized) == 0
    prioritized.extend(data.clone(), update_priority=False)
    assert len(prioritized) == 2


def test_negative_indexes_count_from_the_end_as_theirs_do(path):
    ours, theirs = ReplayBuffer(path), TensorDictReplayBuffer(storage=LazyTensorStorage(9))
    for buffer in (ours, theirs):
        buffer.extend(TensorDict({"t": torch.arange(5) * 10}, [5]))
    for index in [-1, torch.tensor(-2), [-1, 0], torch.tensor([-5, 3]), slice(-2, None)]:
        assert_same(ours[index], theirs[index])
    with pytest.raises(IndexError):
        ours[[-6]]


def test_a_field_and_a_group_of_one_name_both_come_back(path):
    with replaydb.open(path) as db:
        steps = {"observation": [0, 1], "next_observation": [1, 2], "task": ["a", "b"]}
        db.table().extend(steps | {"action": [5, 6], "action/joint_position": [7, 8]})
    buffer = ReplayBuffer(path, existing="keep")
    sample, last = buffer.sample(50), buffer[-1]
    assert (sample["action"] == sample["observation"] + 5).all()
    assert (sample["action/joint_position"] == sample["observation"] + 7).all()
    assert (last["action"], last["action/joint_position"], last["task"]) == (6, 8, "b")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alpha": 0.7}, "strategy='prioritized'"),
        ({"strategy": "shuffled", "beta": 0.5}, "strategy='prioritized'"),
        ({"slice_by": "start"}, "slice_len"),
        ({"path": "127.0.0.1:7470", "open_options": {"threads": 1}}, "for a server"),
    ],
)
def test_what_would_have_no_effect_is_refused(path, options, cause):
    with pytest.raises(replaydb.InvalidInputError, match=cause):
        ReplayBuffer(**{"path": path} | options)


def test_a_run_goes_on_with_another_capacity_but_a_look_changes_nothing(path):
    [data] = collector(cartpole(), frames=30, total=30)
    first = ReplayBuffer(path, 10)
    first.extend(data)
    with pytest.raises(replaydb.InvalidInputError, match="capacity of 10"):
        ReplayBuffer(path, 20, existing="keep").extend(data)
    assert (len(ReplayBuffer(path, 5)), first.table.capacity) == (10, 10)
    first.dumps(path.with_name("save"))
    del first
    larger = ReplayBuffer(path, 25)
    larger.loads(path.with_name("save"))
    larger.extend(data)
    assert len(larger) == 25


def test_an_imported_dataset_is_sampled_in_torchrls_layout(path, datasets):
    buffer = ReplayBuffer(
        path,
        transform=RewardScaling(0, 3, in_keys=[("next", "reward")]),
        strategy="shuffled",
        prefetch=2,
        batch_size=7525,
    )
    buffer.table.import_dataset(datasets / "cartpole.hdf5")
    sample = buffer.sample()
    assert sample["next", "observation"].shape == (7525, 4)
    assert sample["next", "reward"].tolist() == [[3]] * 7525
    assert sample["next", "done"].sum() == 30 > sample["next", "terminated"].sum() > 0
    buffer.synchronize()


def test_a_shuffled_loop_over_a_read_only_import_is_one_round(cli, datasets):
    cli.run("import", datasets / "cartpole.hdf5")
    options = {"strategy": "shuffled", "batch_size": 1000, "open_options": {"readonly": True}}
    buffer = ReplayBuffer(cli.db, **options)
    for _ in range(2):
        indexes = torch.cat([batch["index"] for batch in islice(buffer, 20)])
        assert sorted(indexes.tolist()) == list(range(7525))


def test_sharing_with_other_processes_is_refused(path):
    with pytest.raises(replaydb.InvalidInputError, match="one process"):
        ReplayBuffer(path).share()


def test_their_trainer_learns_cartpole_and_sends_priorities_back(path):
    torch.manual_seed(0)
    env = cartpole(300)
    actor = QValueActor(
        MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec
    )
    explore = TensorDictSequential(actor, EGreedyModule(env.action_spec, eps_init=0.3, eps_end=0.3))
    loss = DQNLoss(actor, action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.97)
    buffer = ReplayBuffer(path, 10_000, strategy="prioritized", batch_size=128)
    trainer = Trainer(
        collector=collector(env, explore, frames=100, total=3000, init_random_frames=500),
        total_frames=3000,
        frame_skip=1,
        optim_steps_per_batch=60,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
        progress_bar=False,
    )
    ReplayBufferTrainer(buffer).register(trainer)
    trainer.register_op("post_optim", SoftUpdate(loss, tau=0.05).step)
    trainer.train()
    assert len(buffer.sample()["priority_weight"].unique()) > 50
    assert buffer[-1500:]["next", "step_count"].max() > 120
