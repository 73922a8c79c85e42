"""Looking into a table and changing it, against plain lists."""

import csv
import io
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest

import replaydb

pytestmark = pytest.mark.also_served


def record(table, lengths=(4, 5, 6)):
    for length in lengths:
        steps = np.arange(length)
        values = {"observation": steps, "next_observation": steps + 1, "reward": np.ones(length)}
        table.extend({**values, "terminated": steps == length - 1})


def test_a_bad_demonstration_is_dropped_and_a_checkpoint_brings_it_back(db, table):
    record(table)
    sampler = table.sampler(seed=0)
    sampler.sample(1)
    db.checkpoint("all")
    second = table.episodes()[1]
    assert [table.remove_episodes([second, 1]), table.remove_episodes([1])] == [1, 0]
    left = [0, 1, 2, 3, *range(9, 15)]
    assert table.ids().tolist() == sorted(set(sampler.sample(500).ids)) == left
    db.restore("all")
    assert len(table) == 15


def test_a_buffer_grows_and_shrinks_with_its_priorities(db):
    table, steps = db.table(capacity=10), np.arange(25)
    table.extend({"action": steps[:15]}, priorities=steps[:15])
    db.checkpoint("small")
    assert (table.resize(20), table.capacity) == (0, 20)
    db.restore("small")
    assert table.capacity == 10
    db.undo_restore()
    table.extend({"action": steps[15:]}, priorities=steps[15:])
    assert table.ids().tolist() == table.priorities(table.ids()).tolist() == list(range(5, 25))
    assert (table.resize(4), table.ids().tolist()) == (16, [21, 22, 23, 24])
    assert (table.resize(None), table.capacity) == (0, None)
    with pytest.raises(replaydb.InvalidInputError, match="resize"):
        db.table(capacity=10)


def test_shrinking_evicts_by_the_tables_remover(db):
    table = db.table(capacity=9, remover="min_heap")
    table.extend({"action": np.arange(5)}, priorities=[5, 1, 4, 2, 3])
    assert (table.resize(2), table.ids().tolist()) == (3, [0, 2])


def test_removing_from_a_full_queue_makes_room(db):
    table = db.table(rate_limiter=replaydb.Queue(3), max_times_sampled=1)
    table.extend({"action": [0, 1, 2]})
    with pytest.raises(replaydb.InvalidInputError, match="capacity"):
        table.resize(2)
    table.remove([1])
    table.add({"action": 3}, timeout=0)
    assert table.sampler(strategy="fifo").sample(3, timeout=0)["action"].tolist() == [0, 2, 3]


def test_a_wrong_edit_changes_nothing(db, table):
    record(table)
    before, other = table.episodes(), db.table("other").add({"action": 0})
    for call, arguments, cause in [
        (table.remove, [[0, 15]], "id 15 at position 1 has never been"),
        (table.remove, [[0, other]], "not of this table"),
        (table.remove, [[True, False]], "ids"),
        (table.remove_episodes, [[0, 3]], "no episode 3"),
        (table.set_attributes, [3, {"good": True}], "episode 3"),
        (table.set_attributes, [0, {"good": True, "bad": [1]}], "bad"),
        (table.resize, [0], "from 1 to"),
        (table.priorities, [[0, 15]], "id 15"),
        (table.locate, [[15]], "id 15"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call(*arguments)
    assert (table.episodes(), table.capacity) == (before, None)
    if db.address:
        with pytest.raises(ValueError, match="an update has failed"):
            db.commit()


def test_a_server_removes_nothing_by_ids_from_before_a_restore(server):
    db = server.start().connect()
    table = db.table()
    db.checkpoint("empty")
    stale = table.extend({"action": [0, 1]})
    db.restore("empty")
    server.connect().table().extend({"action": [2, 3]})
    with pytest.raises(replaydb.StaleIdsError):
        table.remove(stale)
    assert len(table) == 2
    with pytest.raises(replaydb.StaleIdsError):
        db.commit()


def test_places_and_priorities_have_the_shape_of_the_ids(table):
    record(table)
    table.remove([4, 6])
    table.update_priorities([7], [0.25])
    episodes, positions = table.locate([[3, 5], [7, 14]])
    assert (episodes.tolist(), positions.tolist()) == ([[0, 1], [1, 2]], [[3, 1], [3, 5]])
    assert table.priorities([[7], [8]]).tolist() == [[0.25], [1]]
    assert [part.size for part in (*table.locate([]), table.priorities([]))] == [0, 0, 0]


def test_attributes_are_merged(table):
    record(table)
    for episode in (None, table.episodes()[1]):
        table.set_attributes(episode, {"fps": 10, "task": "lift"})
        table.set_attributes(episode, {"fps": 30})
    merged = {"fps": 30, "task": "lift"}
    assert [table.attributes, *(e.attributes for e in table.episodes())] == [merged, {}, merged, {}]


@pytest.mark.embedded_only
def test_imported_episodes_keep_the_attributes_that_they_shared(db, table, datasets):
    table.import_dataset(datasets / "cartpole.hdf5")
    wanted = {episode.id: episode.attributes for episode in table.episodes()}
    table.remove_episodes([0, 3])
    del wanted[0], wanted[3]
    for episode in (4, 5, 1, max(wanted), 4):
        table.set_attributes(episode, {"score": episode})
        wanted[episode]["score"] = episode
    db.compact()
    replaydb.salvage(db.path, db.path.with_name("saved"))
    for path in (db.path, db.path.with_name("saved")):
        for one in (table, replaydb.open(path, readonly=True).table()):
            assert {episode.id: episode.attributes for episode in one.episodes()} == wanted


@pytest.mark.embedded_only
def test_an_import_brings_removed_episodes_back_only_once_all_of_its_own_are_gone(table, datasets):
    table.import_dataset(datasets / "cartpole.hdf5", max_episodes=1)
    table.set_attributes(0, {"source": "other", "source_fingerprint": "other"})
    steps = table.import_dataset(datasets / "cartpole.hdf5", again=True).steps
    table.remove_episodes([2])
    with pytest.warns(UserWarning, match="already"):
        assert table.import_dataset(datasets / "cartpole.hdf5").steps == 0
    table.remove_episodes(table.episodes()[1:])
    table.import_dataset(datasets / "cartpole.hdf5")
    assert len(table) == steps


@dataclass(frozen=True)
class Step:
    id: int
    tag: int
    episode: int
    position: int


def assert_holds(table, steps, notes, capacity):
    ids = [step.id for step in steps]
    assert (table.ids().tolist(), table.capacity) == (ids, capacity)
    tags, batch = [step.tag for step in steps], table.get(ids)
    assert batch["action"].tolist() == table.priorities(ids).tolist() == tags
    assert batch["next_observation"].tolist() == [step.position + 1 for step in steps]
    episodes, positions = table.locate(ids)
    assert positions.tolist() == [step.position for step in steps]
    own = {int(id): notes.get(step.episode, {}) for id, step in zip(episodes, steps, strict=True)}
    assert len(own) == len({step.episode for step in steps})
    assert {episode.id: episode.attributes for episode in table.episodes()} == own


@pytest.mark.parametrize("seed", range(3))
def test_edits_agree_with_a_plain_list_through_repacks_restores_and_reopenings(tmp_path, seed):
    path, chance, tags = tmp_path / "edited.replay", random.Random(seed), iter(range(1, 10**6))
    db = replaydb.open(path, commit_interval=None)
    steps, notes, capacity, streams, saved = [], {}, None, {}, None
    db.table()
    db.commit()
    follower = replaydb.open(path, readonly=True).table()
    for _ in range(120):
        table = db.table()
        for _ in range(40):
            stream, tag, ends = chance.randrange(3), next(tags), chance.random() < 0.1
            episode, position = streams.pop(stream, (tag, 0))
            values = {"observation": position, "next_observation": position + 1, "action": tag}
            id = table.add({**values, "terminated": ends}, stream=stream, priority=tag)
            steps = [*steps, Step(id, tag, episode, position)][-(capacity or 10**6) :]
            streams |= {} if ends else {stream: (episode, position + 1)}
        chosen, action = chance.choice(steps), chance.random()
        [episode], _ = table.locate([chosen.id])
        if action < 0.4:
            gone = set(chance.sample(steps[1:], (len(steps) - 1) * 3 // 4))
            assert table.remove([step.id for step in gone]) == len(gone)
            steps = [step for step in steps if step not in gone]
        elif action < 0.55:
            assert table.remove_episodes([episode]) == 1
            steps = [step for step in steps if step.episode != chosen.episode]
            # What becomes of the attributes of an open episode that has no steps is not promised.
            for stream in [s for s, open in streams.items() if open[0] == chosen.episode]:
                table.end_episode(stream)
                del streams[stream]
        elif action < 0.8 and chosen.episode not in {open[0] for open in streams.values()}:
            table.set_attributes(episode, {"note": chosen.tag})
            notes = notes | {chosen.episode: {"note": chosen.tag}}
        elif action < 0.86:
            capacity = chance.choice([None, 60, 500])
            table.resize(capacity)
            steps = steps[-(capacity or 10**6) :]
        elif action < 0.92:
            db.checkpoint("saved")
            saved = (steps, notes, capacity, dict(streams))
        elif action < 0.95 and saved:
            db.restore("saved", keep_open=True)
            steps, notes, capacity, streams = *saved[:3], dict(saved[3])
        else:
            db.close()
            db = replaydb.open(path, commit_interval=None, keep_open=True)
        assert_holds(db.table(), steps, notes, capacity)
        # An edit commits by itself.
        if action >= 0.55:
            db.commit()
        assert_holds(follower, steps, notes, capacity)
    db.close()
    assert replaydb.verify(path)


@pytest.mark.parametrize("when", ["before", "after", "command"])
def test_resume_rewinds_only_the_edits_that_the_run_has_made(cli, when):
    with replaydb.open(cli.db) as db:
        record(db.table(capacity=20))
        db.checkpoint("run", b"state")
        if when == "after":
            db.table().resize(30)
    if when == "command":
        cli.run("resize", 30)
    with replaydb.open(cli.db) as db:
        if when == "after":
            db.resume()
        else:
            db.table().resize(30)
            with pytest.warns(replaydb.ResumeWarning):
                db.resume()
        assert db.table().capacity == (20 if when == "after" else 30)


def test_growing_a_source_does_not_disturb_the_runs_that_attach_it(cli):
    with replaydb.open(cli.db) as db, replaydb.open(cli.folder / "run.replay") as run:
        record(db.table(capacity=20))
        attached = run.attach(cli.db)
        db.table().resize(None)
        assert len(attached) == 15
        with pytest.raises(replaydb.ReadOnlyError):
            attached.remove([0])


def test_the_commands_list_remove_and_resize_and_cut_no_episode(cli):
    with replaydb.open(cli.db) as db:
        record(db.table(), [2, 3, 4, 5])
        db.table().add({"observation": 0, "next_observation": 1, "reward": -np.inf})
        db.table().set_attributes(0, {"task": '=SUM(1,"2")', "id": -5})
    assert "no table" in cli.error("remove", "--episodes", 1, "--table", "typo")
    assert "no episode 5" in cli.error("remove", "--episodes", "1-99999")
    removed = json.loads(cli.run("remove", "--episodes", "1,2-3", "--json").stdout)
    assert removed == {"removed_episodes": 3, "removed_steps": 12, "steps": 3}
    assert "1 step evicted" in cli.run("resize", 2).stdout
    assert list(csv.reader(io.StringIO(cli.run("episodes").stdout))) == [
        ["id", "length", "total_reward", "end", "clipped", "attributes/id", "attributes/task"],
        ["0", "1", "1.0", "terminated", "true", "-5", '\'=SUM(1,"2")'],
        ["4", "1", "-inf", "", "false", "", ""],
    ]
    first, _ = json.loads(cli.run("episodes", "--json").stdout)["episodes"]
    assert first["attributes"] == {"task": '=SUM(1,"2")', "id": -5}
    cli.run("resize", "none")
    with replaydb.open(cli.db, readonly=True) as db:
        assert [(table.name, table.capacity) for table in db.tables()] == [("default", None)]


def test_verify_and_salvage_name_the_damaged_episode(cli):
    noise = np.random.default_rng(0).integers(0, 256, (300, 4000), np.uint8)
    with replaydb.open(cli.db) as db:
        db.table().extend({"action": noise, "terminated": np.arange(300) % 100 == 99})
    assert replaydb.verify(cli.db) == replaydb.Findings([], 300, 3, [])
    cli.db.write_bytes(cli.db.read_bytes().replace(noise[150, :16].tobytes(), bytes(16)))
    found = replaydb.verify(cli.db)
    assert not found and found == replaydb.salvage(cli.db, cli.folder / "saved")
    assert [(damage.table, damage.episodes) for damage in found.damage] == [
        ("default", [range(1, 2)])
    ]
    assert len(replaydb.open(cli.folder / "saved").table()) == found.steps == 200
    with pytest.raises(replaydb.MissingFileError):
        replaydb.verify(cli.folder / "absent")
