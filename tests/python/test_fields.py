"""Changing a table's fields, its limiter and its name."""

import numpy as np
import pyarrow as pa
import pytest
from test_edit import record

import replaydb

pytestmark = pytest.mark.also_served

STEP = {"observation": 0, "next_observation": 1, "reward": 1.0, "terminated": True}


def test_an_added_field_has_its_default_until_it_is_updated_or_written(db, table):
    record(table)
    sampler = table.sampler(seed=0)
    sampler.sample(1)
    db.checkpoint("before")
    table.add_field("value", np.float32([1, 2]))
    table.add_field("note", "none", mutable=False)
    table.update([3], {"value": [[7, 8]]})
    table.add(STEP)
    table.add({**STEP, "value": [5, 6], "note": "own"})
    values = np.float32([[1, 2]] * 3 + [[7, 8]] + [[1, 2]] * 12 + [[5, 6]])
    batch = sampler.sample(300)
    assert batch["value"].tolist() == values[batch.ids].tolist()
    assert pa.table(table)["note"].to_pylist() == ["none"] * 16 + ["own"]
    db.restore("before")
    assert "value" not in table.schema and "value" not in sampler.sample(1)
    db.undo_restore()
    assert table.get(table.ids())["value"].tolist() == values.tolist()


def test_a_dropped_field_is_gone_and_its_name_is_free(db, table):
    record(table)
    db.checkpoint("before")
    table.drop_field("reward")
    assert "reward" not in table.sampler().sample(1)
    assert table.episodes()[0].total_reward is None
    with pytest.raises(replaydb.InvalidInputError, match="reward"):
        table.extend({name: [value] for name, value in STEP.items()})
    table.add_field("reward", np.int8(-1))
    assert [one.total_reward for one in table.episodes()] == [-4, -5, -6]
    db.restore("before")
    assert [one.total_reward for one in table.episodes()] == [4, 5, 6]


def test_rewards_are_relabelled_once_they_are_mutable(db, table):
    record(table)
    db.checkpoint("before")
    for _ in range(2):
        table.make_mutable("reward")
    table.update([0, 14], {"reward": [10, 20]})
    assert [one.total_reward for one in table.episodes()] == [13, 5, 25]
    db.restore("before")
    assert [one.total_reward for one in table.episodes()] == [4, 5, 6]


def test_a_wrong_edit_changes_nothing(db, table):
    record(table)
    db.table("other")
    before = pa.table(table)
    for call, arguments, cause in [
        (table.add_field, ["reward", 0.0], "reward"),
        (table.add_field, ["next_observation", 0], "next_observation"),
        (table.add_field, ["observation/part", 0], "observation"),
        (table.add_field, ["", 0], "name"),
        (table.add_field, ["value", None], "value"),
        (table.drop_field, ["typo"], "typo"),
        (table.drop_field, ["terminated"], "terminated"),
        (table.make_mutable, ["typo"], "typo"),
        (table.make_mutable, ["observation"], "observation"),
        (table.set_rate_limiter, [replaydb.Queue(0)], "Queue|queue"),
        (db.rename_table, ["default", "other"], "other"),
        (db.rename_table, ["default", ""], "name"),
        (db.rename_table, ["typo", "new"], "typo"),
        (db.delete_table, ["typo"], "typo"),
    ]:
        with pytest.raises(replaydb.Error, match=cause):
            call(*arguments)
    assert pa.table(table) == before
    assert [one.name for one in db.tables()] == ["default", "other"]


@pytest.mark.embedded_only
def test_a_follower_and_a_later_opening_see_the_new_fields(tmp_path):
    with replaydb.open(tmp_path / "run") as db:
        record(db.table())
        db.commit()
        follower = replaydb.open(tmp_path / "run", readonly=True).table()
        assert "reward" in follower.get([0])
        db.table().drop_field("reward")
        db.table().add_field("score", 0.5)
        assert follower.get([0])["score"].tolist() == [0.5]
    with replaydb.open(tmp_path / "run") as db:
        db.table().update([1], {"score": [2]})
        db.compact()
        for one in (db.table(), follower):
            assert one.get([0, 1])["score"].tolist() == [0.5, 2] and "reward" not in one.schema


@pytest.mark.embedded_only
def test_a_new_limiter_lets_a_reopened_table_out(tmp_path):
    with replaydb.open(tmp_path / "run") as db:
        table = db.table(rate_limiter=replaydb.SampleToInsertRatio(2, 3, 2))
        table.extend({"action": np.arange(4)}, timeout=0)
        table.sampler().sample(4, timeout=0)
    with replaydb.open(tmp_path / "run") as db:
        sampler = db.table().sampler()
        with pytest.raises(replaydb.TimedOutError):
            sampler.sample(1, timeout=0)
        db.table().set_rate_limiter(replaydb.MinSize(1))
        assert len(sampler.sample(50, timeout=0).ids) == 50


def test_a_limiter_is_set_and_lifted_between_writes(table):
    table.add({"action": 0})
    table.set_rate_limiter(replaydb.Queue(2))
    table.add({"action": 1}, timeout=0)
    with pytest.raises(replaydb.TimedOutError):
        table.add({"action": 2}, timeout=0)
    table.set_rate_limiter(None)
    table.add({"action": 3}, timeout=0)
    assert table.get(table.ids())["action"].tolist() == [0, 1, 3]


def test_checkpoints_keep_a_table_that_is_renamed_or_deleted(db, table):
    def sizes():
        return {one.name: len(one) for one in db.tables()}

    record(table)
    kept = db.table("other").extend({"action": [1, 2]})
    db.checkpoint("before")
    db.rename_table("other", "demos")
    db.delete_table("default")
    assert sizes() == {"demos": 2}
    assert db.table("demos").get(kept)["action"].tolist() == [1, 2]
    with pytest.raises(replaydb.NotFoundError):
        table.ids()
    db.restore("before")
    assert sizes() == {"default": 15, "other": 2}
    db.undo_restore()
    db.table().add({"tokens": [1]})
    assert sizes() == {"demos": 2, "default": 1}
