"""Copies from one table into another, and imports of a database."""

import numpy as np
import pyarrow as pa
import pytest
from test_edit import record

import replaydb

pytestmark = pytest.mark.also_served


def described(table, *episodes):
    """All that a copy keeps, episode by episode."""
    listed = [one for one in table.episodes() if not episodes or one.id in episodes]
    batches = [table.episode(one.id) for one in listed]
    return [
        (one.end or "cut", one.attributes, table.priorities(batch.ids).tolist())
        + tuple(sorted((name, [np.asarray(x).tolist() for x in batch[name]]) for name in batch))
        for one, batch in zip(listed, batches, strict=True)
    ]


def interleaved(table):
    chance = np.random.default_rng(0)
    for at in range(20):
        steps = {"observation": np.full(3, at), "next_observation": np.full(3, at + 1)}
        steps |= {"task": ["a", "", "ü" * at], "action": chance.random((3, 2))}
        steps |= {name: chance.random(3) < 0.15 for name in ("terminated", "truncated")}
        table.add_vector(steps, autoreset="disabled", priorities=chance.random(3))
    table.set_attributes(1, {"seed": 5})
    table.set_attributes(None, {"fps": 30})
    return table


def test_chosen_episodes_come_with_their_ends_attributes_and_priorities(db, table):
    source, copy = interleaved(table), db.table("copy")
    before = described(source)
    assert {"terminated", "truncated", "cut"} == {one[0] for one in before}
    assert copy.copy_from(source, episodes=[4, 1]) == len(copy) > 0
    assert copy.copy_from(source) == 60
    assert described(copy) == described(source, 1, 4) + before
    assert (described(source), copy.attributes) == (before, {"fps": 30})
    assert source.copy_from(source, episodes=[1]) == len(before[1][2])
    assert described(source)[-1] == before[1]


def test_chosen_fields_keep_their_next_values(db, table):
    record(table)
    copy = db.table("copy")
    copy.copy_from(table, fields=["observation"])
    assert set(copy.schema) == {"observation", "terminated", "truncated"}
    assert pa.table(copy)["next_observation"] == pa.table(table)["next_observation"]


def test_no_episode_of_a_copy_runs_across_a_gap(db, table):
    record(table, [7])
    table.remove([0, 3])
    copy = db.table("copy")
    copy.copy_from(table)
    assert [(one.length, one.end) for one in copy.episodes()] == [(2, "cut"), (3, "terminated")]
    assert copy.get(copy.ids())["next_observation"].tolist() == [2, 3, 5, 6, 7]


def test_a_wrong_copy_adds_nothing(db, table):
    record(table)
    other = db.table("other")
    other.add({"observation": [0, 0], "next_observation": [1, 1], "reward": 0.0})
    for options, cause in [
        ({}, "observation"),
        ({"fields": ["reward"]}, "observation"),
        ({"fields": ["typo"]}, "typo"),
        ({"episodes": [0, 3]}, "episode 3"),
    ]:
        with pytest.raises(replaydb.Error, match=cause):
            other.copy_from(table, **options)
    assert (len(other), other.episodes()[0].end) == (1, None)


@pytest.mark.embedded_only
def test_a_copy_from_another_file_has_its_updates_ragged_rows_and_encoded_frames(db, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    schema = {"camera": ("uint8", (16, 16, 3)), "tokens": ("int32", (None,))}
    with replaydb.open(tmp_path / "source") as other:
        source = other.table(schema=schema, images={"camera": "jpeg"})
        source.extend({"camera": frames, "tokens": [np.arange(n) for n in range(6)]})
        source.add_field("value", np.float32(2))
        source.update([3], {"value": [9]})
        wanted = described(source)
    copy = db.table(images={"camera": "jpeg"})
    copy.copy_from(replaydb.open(tmp_path / "source", readonly=True).table())
    # Noise would come out otherwise after a second encoding.
    assert described(copy) == wanted


def test_the_command_imports_a_database_once(cli):
    with replaydb.open(cli.folder / "other.replay") as other:
        wanted = described(interleaved(other.table("demos")), 1, 3, 4)
        record(other.table("second"))
    before = (cli.folder / "other.replay").read_bytes()
    assert "--from-table" in cli.error("import", "other.replay")
    assert "demos" in cli.error("import", "other.replay", "--from-table", "typo")
    for _ in range(2):
        cli.run("import", "other.replay", "--from-table", "demos", "--episodes", "1,3-4")
    cli.run("import", "other.replay", "--from-table", "second", "--table", "second")
    with replaydb.open(cli.db) as db:
        found = described(db.table())
        assert [(one[0], *one[2:]) for one in found] == [(one[0], *one[2:]) for one in wanted]
        assert (found[0][1]["seed"], len(db.table("second"))) == (5, 15)
    assert (cli.folder / "other.replay").read_bytes() == before
