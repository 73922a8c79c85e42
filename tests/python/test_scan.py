"""Tables, episodes and checkpoints, as pyarrow reads them."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from test_edit import record
from torch.utils.data import DataLoader

import replaydb
from replaydb.torch import ReplayDataset

pytestmark = pytest.mark.also_served


def test_a_scan_has_every_live_step_in_order(table):
    chance = np.random.default_rng(0)
    steps = {
        "observation": chance.random((9, 2, 3), np.float32),
        "half": chance.random(9).astype(np.float16),
        "brain": torch.arange(9).bfloat16(),
        "task": [f"=täsk {at}" for at in range(9)],
        "blob": [bytes(range(at)) for at in range(9)],
        "id": np.arange(9) * 10,
        "terminated": np.arange(9) >= 6,
    }
    for at in range(0, 9, 3):
        part = {name: values[at : at + 3] for name, values in steps.items()}
        table.add_vector(part, autoreset="disabled")
    table.remove([4])
    live, read = [0, 1, 2, 3, 5, 6, 7, 8], pa.table(table)
    read.validate(full=True)
    assert read["id_"].to_pylist() == live
    assert read["episode"].to_pylist() == [id % 3 for id in live]
    assert read["position"].to_pylist() == [id // 3 for id in live]
    for name, values in steps.items():
        values = values if isinstance(values, list) else values.tolist()
        assert read[name].to_pylist() == [values[id] for id in live], name


def test_a_scan_takes_fields_and_episodes_and_can_be_read_twice(table):
    record(table)
    scan = table.scan(fields=["next_observation"], episodes=[2, 0])
    for _ in range(2):
        frame = pa.table(scan).to_pandas()
        assert list(frame) == ["id", "episode", "position", "next_observation"]
        assert frame["id"].tolist() == [0, 1, 2, 3, *range(9, 15)]
        assert (frame["next_observation"] == frame["position"] + 1).all()
    assert pa.table(table.scan(episodes=[])).num_rows == 0
    for options, cause in [({"fields": ["typo"]}, "typo"), ({"episodes": [3]}, "episode 3")]:
        with pytest.raises(replaydb.Error, match=cause):
            table.scan(**options)


def test_a_table_without_steps_is_an_empty_stream(table):
    assert pa.table(table).num_rows == pa.table(table.episodes()).num_rows == 0


def test_a_scan_comes_in_parts_and_leaves_out_later_steps(table):
    values = np.arange(40_000 * 256, dtype=np.float32).reshape(-1, 256)
    table.extend({"action": values})
    parts = []
    for part in pa.RecordBatchReader.from_stream(table):
        table.add({"action": values[0]})
        parts.append(part["action"].flatten().to_numpy())
    assert len(parts) > 3 and max(part.nbytes for part in parts) <= 2**24
    np.testing.assert_array_equal(np.concatenate(parts), values.ravel())


def test_episodes_have_a_column_for_each_attribute(table):
    record(table)
    table.add({"observation": 0, "next_observation": 1, "reward": 0.5})
    table.set_attributes(0, {"task": "lift", "score": 1, "id": True})
    table.set_attributes(2, {"score": 2.5})
    assert pa.table(table.episodes()).to_pydict() == {
        "id": [0, 1, 2, 3],
        "length": [4, 5, 6, 1],
        "total_reward": [4, 5, 6, 0.5],
        "end": ["terminated"] * 3 + [None],
        "clipped": [False] * 4,
        "attributes/id": [True, None, None, None],
        "attributes/score": [1, None, 2.5, None],
        "attributes/task": ["lift", None, None, None],
    }
    assert pa.table(table.episodes()[1:3])["id"].to_pylist() == [1, 2]


def test_a_checkpoints_state_is_read_without_rewinding(db, table):
    for state in (b"first", b"second"):
        record(table)
        db.checkpoint(state.decode(), state)
    listed = db.checkpoints()
    assert ([one.state for one in listed], len(table)) == ([b"first", b"second"], 30)
    db.delete_checkpoint("first")
    db.checkpoint("second", b"another")
    for one in listed:
        with pytest.raises(replaydb.NotFoundError):
            one.state  # noqa: B018


@pytest.mark.embedded_only
def test_a_checkpoint_opens_beside_the_writer_and_stays_as_it_was(db, table):
    record(table)
    table.update_priorities([1], [7])
    db.checkpoint("then")
    table.remove_episodes([0])
    record(table)
    db.rename_table("default", "later")
    then = replaydb.open(db.path, checkpoint="then")
    db.table("later").clear()
    db.commit()
    old = then.table()
    assert ([one.name for one in then.tables()], old.priorities([1]).item()) == (["default"], 7)
    assert pa.table(old)["id"].to_pylist() == list(range(15))
    [batch] = DataLoader(ReplayDataset(old, 500, batches=1), batch_size=None, num_workers=1)
    assert set(batch.ids.tolist()) == set(range(15))
    with pytest.raises(replaydb.ReadOnlyError):
        old.remove([0])
    with pytest.raises(replaydb.NotFoundError, match="typo"):
        replaydb.open(db.path, checkpoint="typo")
    with pytest.raises(replaydb.MissingFileError):
        replaydb.open(db.path.with_name("absent"), checkpoint="then")


def test_info_and_an_import_count_what_is_not_finite(cli):
    rewards = np.float32([1, 1, 1, 1, 1, 1, 1, np.nan, 1, 1, 1, 1])
    actions = np.zeros((12, 2), np.float16)
    actions[[10, 4], [0, 1]] = np.inf, -np.inf
    arrays = {"observations": np.zeros((12, 1)), "actions": actions, "rewards": rewards}
    np.savez(cli.folder / "data.npz", **arrays, terminals=np.arange(12) % 3 == 2)
    wanted = {"reward": (1, 0, 2), "action": (0, 2, 1)}
    with replaydb.open(cli.db) as db, pytest.warns(UserWarning, match="NaN|infinite"):
        assert db.table().import_dataset(cli.folder / "data.npz").non_finite == wanted
    [line] = [line for line in cli.run("info").stdout.splitlines() if "NaN" in line]
    assert "reward" in line and "1 NaN" in line and "episode 2" in line
