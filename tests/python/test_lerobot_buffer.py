"""`replaydb.lerobot.ReplayBuffer` against LeRobot's own."""

import itertools
import os
import signal

import lerobot_sets as sets
import pytest
import torch
from lerobot_sets import STATE, STILL, TOP, assert_same, imported, items, load, source

import replaydb
from replaydb import InvalidInputError
from replaydb.lerobot import ReplayBuffer

original = pytest.importorskip("lerobot.rl.buffer")
PLAIN = {"device": "cpu", "use_drq": False, "image_augmentation_function": torch.clone}


def state(time):
    noise = torch.rand(1, 3, 16, 20, generator=torch.Generator().manual_seed(time))
    return {TOP: noise, STATE: torch.tensor([[time, 0.1]], dtype=torch.float64)}


def transition(time, state=state, jumps=(9,)):
    """Its action says which it is. After an end or a jump, the next state is no step's state."""
    done, truncated = time % 7 == 4, time % 5 == 1
    info = {"discrete_penalty": torch.tensor([time / 3]), "is_intervention": time % 2 == 0}
    return {
        "state": state(time),
        "action": torch.tensor([[time, 0.5]]),
        "reward": time / 7,
        "next_state": state(time + (100 if done or truncated or time in jumps else 1)),
        "done": done,
        "truncated": truncated,
        "complementary_info": info,
    }


def filled(buffer, times, **options):
    for time in times:
        buffer.add(**transition(time, **options))
    return buffer


def rows(buffer):
    """Every transition, once, in an order that follows from the actions."""
    found = {}
    for batch in itertools.islice(buffer.get_iterator(1000, async_prefetch=False), 15):
        assert len(batch["reward"]) == len(buffer)
        flat = {key: value for key, value in batch.items() if not isinstance(value, dict | None)}
        for group in ("state", "next_state", "complementary_info"):
            flat |= {f"{group} {key}": value for key, value in (batch[group] or {}).items()}
        for row, action in enumerate(batch["action"].tolist()):
            found[str(action)] = {key: values[row] for key, values in flat.items()}
    return [found[action] for action in sorted(found)]


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "buffer.replay"


def other_keys(time):
    """Of other types, with names that an import would not give."""
    pixels = (state(time)[TOP] * 255).byte()
    named = {"joint/0.x": torch.tensor([time]), "observation.a/b": torch.tensor([[time > 3]])}
    return {TOP: pixels, STILL: pixels.permute(0, 2, 3, 1), **named}


@pytest.mark.parametrize("capacity, state", [(50, state), (11, state), (50, other_keys)])
def test_transitions_are_lerobots_bit_for_bit(path, capacity, state):
    ours = filled(ReplayBuffer(capacity, path=path, **PLAIN), range(18), state=state)
    theirs = filled(original.ReplayBuffer(capacity, **PLAIN), range(18), state=state)
    assert len(ours) == ours.size == len(theirs)
    assert_same(rows(ours), rows(theirs))


def test_a_next_state_is_stored_once(path):
    def large(time):
        return {STATE: torch.rand(1, 25_000, generator=torch.Generator().manual_seed(time))}

    buffer = ReplayBuffer(100, path=path, **PLAIN)
    for time in range(100):
        buffer.add(large(time), torch.zeros(1, 2), 0.0, large(time + 1), False, False)
    buffer.table.database.close()
    assert path.stat().st_size < 1.5 * 100 * 100_000


def test_without_next_states_they_are_the_following_ones(path):
    buffer = ReplayBuffer(50, path=path, optimize_memory=True, **PLAIN)
    for time in range(5):
        buffer.add(state(time), torch.tensor([[time, 0]]), 0.0, None, False, False)
    assert [row[f"next_state {STATE}"][0] for row in rows(buffer)] == [1, 2, 3, 4]


def test_drq_shifts_cameras_as_lerobot_does(path):
    ours = filled(ReplayBuffer(9, "cpu", path=path), [0])
    theirs = filled(original.ReplayBuffer(9, "cpu"), [0])
    with torch.compiler.set_stance("force_eager"):
        torch.manual_seed(1)
        found = ours.sample(1)
        torch.manual_seed(1)
        pair = torch.cat([state(0)[TOP], state(1)[TOP]])
        expected = theirs.image_augmentation_function(pair)
    assert not torch.equal(expected, pair)
    assert torch.equal(torch.cat([found["state"][TOP], found["next_state"][TOP]]), expected)
    assert torch.equal(found["state"][STATE], state(0)[STATE].float())


@pytest.mark.parametrize("kind, most", [("png", 0.501 / 255), ("jpeg", 0.06)])
def test_images_are_lossy_by_request(path, kind, most):
    def smooth(time):
        return {TOP: torch.from_numpy(sets.picture(time)).permute(2, 0, 1)[None] / 255.7}

    ours = filled(ReplayBuffer(50, path=path, images={TOP: kind}, **PLAIN), range(6), state=smooth)
    theirs = filled(original.ReplayBuffer(50, **PLAIN), range(6), state=smooth)
    assert_same(rows(ours), rows(theirs), {f"state {TOP}": most, f"next_state {TOP}": most})
    assert [episode.length for episode in ours.table.episodes()] == [2, 3, 1]
    with pytest.raises(InvalidInputError, match="from 0 to 1"):
        filled(ours, [6], state=lambda time: {TOP: smooth(time)[TOP] * 2})
    with pytest.raises(InvalidInputError, match="name that in images="):
        filled(ReplayBuffer(50, path=path, existing="keep", **PLAIN), [6], state=smooth)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ended_episodes_survive_a_kill(path):
    if (child := os.fork()) == 0:
        try:
            options = {"path": path, "open_options": {"commit_interval": None}}
            buffer = filled(ReplayBuffer(50, **options, **PLAIN), range(18))  # noqa: F841
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with pytest.raises(InvalidInputError, match="17 steps that another run recorded"):
        filled(ReplayBuffer(50, path=path, **PLAIN), [20])
    ours = filled(ReplayBuffer(50, path=path, existing="keep", **PLAIN), [20, 21])
    theirs = filled(original.ReplayBuffer(50, **PLAIN), [*range(17), 20, 21])
    assert_same(rows(ours), rows(theirs))
    assert len(filled(ReplayBuffer(50, path=path, existing="clear", **PLAIN), [0])) == 1


def test_lerobots_mixer_draws_from_two_tables_while_steps_are_added(path):
    from lerobot.rl import OnlineOfflineMixer

    online = filled(ReplayBuffer(8, path=path, **PLAIN), range(8))
    offline = filled(ReplayBuffer(8, path=path, table="demos", **PLAIN), range(50, 58))
    batches = OnlineOfflineMixer(online, offline, 0.75).get_iterator(8)
    for time, batch in zip(range(8, 40), batches, strict=False):
        filled(online, [time])
        times = batch["action"][:, 0]
        assert (times >= 50).tolist() == [False] * 6 + [True] * 2
        assert torch.equal(batch["state"][TOP], torch.cat([state(int(t))[TOP] for t in times]))
    assert times[:6].min() > 20


def test_a_seed_fixes_the_draws(path):
    def draws(name, **options):
        buffer = filled(ReplayBuffer(50, path=path, table=name, **options, **PLAIN), range(9))
        return buffer.sample(9)["reward"].tolist()

    assert draws("a", seed=1) == draws("b", seed=1) != draws("c")


@pytest.mark.parametrize("has_done", [True, False])
def test_from_a_dataset(path, has_done):
    dataset, keys = load(source("images")), [STILL, STATE]
    if not has_done:
        dataset.reader.hf_dataset = dataset.hf_dataset.remove_columns("next.done")
    ours = ReplayBuffer.from_lerobot_dataset(dataset, state_keys=keys, path=path, **PLAIN)
    theirs = original.ReplayBuffer.from_lerobot_dataset(dataset, state_keys=keys, **PLAIN)
    assert ours.capacity == theirs.capacity
    assert_same(rows(ours), rows(theirs))


def test_an_import_is_sampled_where_it_lies():
    keys, path = [STILL, STATE], imported("images", done="terminated")
    ours = ReplayBuffer(None, state_keys=keys, path=path, open_options={"readonly": True}, **PLAIN)
    dataset = load(source("images"))
    theirs = original.ReplayBuffer.from_lerobot_dataset(dataset, state_keys=keys, **PLAIN)
    assert_same(rows(ours), rows(theirs))


def test_to_a_dataset_and_back(path, tmp_path):
    buffers = [ReplayBuffer(7, path=path, **PLAIN), original.ReplayBuffer(7, **PLAIN)]
    for name, buffer in zip("ab", buffers, strict=True):
        filled(buffer, range(9), jumps=()).to_lerobot_dataset("local/test", 5, tmp_path / name)
    ours, theirs = load(tmp_path / "a"), load(tmp_path / "b")
    assert_same(items(ours), items(theirs))
    assert ours.features == theirs.features
    options = {"state_keys": [TOP, STATE], **PLAIN}
    again = ReplayBuffer.from_lerobot_dataset(ours, path=path, table="again", **options)
    assert_same(rows(again), rows(original.ReplayBuffer.from_lerobot_dataset(theirs, **options)))


def test_keys_that_come_and_go(path):
    buffer = filled(ReplayBuffer(9, path=path, **PLAIN), [2])
    with pytest.warns(UserWarning, match="'late'.* not stored"):
        buffer.add(**transition(3) | {"complementary_info": {"late": 1.0}})
    assert rows(buffer)[1]["complementary_info discrete_penalty"] == 0
    with pytest.raises(InvalidInputError, match=f"next_state has no '{STATE}'"):
        buffer.add(**transition(4) | {"next_state": {TOP: state(5)[TOP]}})
    assert len(buffer) == 2


def test_mistakes_are_refused(path):
    for options, message in [
        ({"storage_device": "cuda"}, "storage_device"),
        ({"images": "jpeg"}, "images must map"),
        ({"existing": "resume"}, "existing"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            ReplayBuffer(9, path=path, **options, **PLAIN)
    with pytest.raises(InvalidInputError, match="has no .'next.reward'"):
        ReplayBuffer.from_lerobot_dataset(load(source("av1")), state_keys=[STATE], path=path)
    assert not path.exists()
    buffer = ReplayBuffer(9, path=path, **PLAIN)
    # LeRobot's own would wait for ever.
    with pytest.raises(RuntimeError, match="empty"):
        next(buffer.get_iterator(4))
    with pytest.raises(replaydb.InvalidInputError, match="next_state is needed"):
        buffer.add(**transition(0) | {"next_state": None})
