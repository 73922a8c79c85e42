"""Names and options that would be taken for something else, and what objects say of themselves."""

import re

import numpy as np
import pytest
from conftest import embedded_only

import replaydb

pytestmark = pytest.mark.also_served


def test_a_field_that_is_meant_to_end_episodes_is_refused(db):
    table = db.table()
    for ends, flag in [
        ({"done": True}, "terminated"),
        ({"dones": [True, False]}, "terminated"),
        ({"Terminal": 1.0}, "terminated"),
        ({"terminals": True, "timeouts": False}, "terminated"),
        ({"next": {"done": True}}, "terminated"),
        ({"done": True, "truncated": False}, "terminated"),
        ({"terminated": {"left": True}, "truncated": {"left": False}}, "terminated"),
        ({"terminated": False, "timeouts": True}, "truncated"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=f'"truncated" do.* give "{flag}"'):
            table.add({"reward": 0.0} | ends)
    rows = {"reward": [0.0, 1.0], "done": [False, True]}
    with pytest.raises(replaydb.InvalidInputError, match='"done" would end no episode'):
        table.extend(rows)
    with pytest.raises(replaydb.InvalidInputError, match='"done" would end no episode'):
        table.add_vector(rows, autoreset="disabled")
    assert table.schema is None


def test_such_a_field_is_stored_if_it_is_declared_or_beside_the_flags(db):
    declared, beside = db.table("declared", schema={"done": bool}), db.table("beside")
    beside.add({"done": True, "terminated": True})
    for table in [declared, beside]:
        table.add({"done": False})
        assert not table.get(table.ids()[-1:])["done"][0]
    db.table("unrelated").add({"terminal": "tty1", "observation": {"done": 1}, "undone": 0})


def test_an_option_without_the_one_that_it_belongs_to_names_that_one(db):
    table = db.table()
    for option, value, missing in [
        ("alpha", 0.7, 'strategy="prioritized"'),
        ("beta", 0.5, 'strategy="prioritized"'),
        ("frame_pad", "zero", "frame_stack"),
        ("gamma", 0.9, "n_step"),
        ("hindsight_share", 0.5, "hindsight"),
        ("goal_fields", ("a", "b"), "hindsight"),
        ("compute_reward", max, "hindsight"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=f"{option} has no .* {missing};"):
            table.sampler(**{option: value})
        sampler = table.sampler(**{option: None})
    with pytest.raises(replaydb.InvalidInputError, match="prioritized"):
        sampler.beta = 0.5
    with pytest.raises(replaydb.InvalidInputError, match="remover has no effect without capacity"):
        db.table("best", remover="min_heap")
    db.table("best", capacity=2, remover="min_heap")
    assert db.table("best", remover="min_heap").capacity == 2


@pytest.mark.parametrize(
    ("call", "place"),
    [
        ("table.add({BAD: 0})", r"field 'a\ud800'"),
        ("table.add({'x': BAD})", 'field "x"'),
        ("table.extend({'x': np.array(['', BAD])})", 'field "x"'),
        ("table.get([], fields=BAD)", r"fields: 'a\ud800'"),
        ("table.sampler(strategy=BAD)", "strategy"),
        ("table.sampler(windows={BAD: [0]})", "windows"),
        ("table.sampler(hindsight='final', goal_fields=(BAD, 'b'))", "goal_fields"),
        ("table.end_episode(attributes={BAD: 0})", "attributes"),
        ("table.end_episode(attributes={'task': BAD})", 'attribute "task"'),
        ("db.table('new', schema={BAD: bool})", "schema"),
        ("db.table('new', mutable=[BAD])", "mutable"),
        ("db.table(BAD)", r"'a\ud800'"),
        ("db.table(remover=BAD)", r"'a\ud800'"),
        ("db.checkpoint(BAD)", r"'a\ud800'"),
        ("db.backup(BAD)", r"'a\ud800'"),
        ("table.sampler(BAD)", r"'a\ud800'"),
        ("table.import_dataset(BAD)", r"'a\ud800'"),
        embedded_only("table.export(db.path.with_suffix('.out'), format=BAD)", r"'a\ud800'"),
    ],
)
def test_a_lone_surrogate_is_an_error_that_names_its_place(db, table, call, place):
    with pytest.raises(replaydb.Error, match=f"{re.escape(place)}.* remove the lone surrogate"):
        eval(call, {"db": db, "table": table, "np": np, "BAD": "a\ud800"})


def test_samplers_and_batches_describe_themselves_even_once_closed(db):
    table = db.table("online")
    table.extend({"image": np.full((3, 4, 5), 77, np.uint8), "terminated": [0, 0, 1]})
    sampler = table.sampler("learner", strategy="prioritized", alpha=0.7, slice_length=2)
    both, batches, batch = replaydb.mix({sampler: 0.25}), sampler.batches(8), sampler.sample(6)
    db.close()
    options = 'name="learner", strategy="prioritized", alpha=0.7, slice_length=2'
    assert re.fullmatch(rf'<replaydb.Sampler\(.*table "online", {options}\)>', repr(sampler))
    assert repr(both) == f"<replaydb.Mix of {{{sampler!r}: 0.25}}>"
    assert repr(batches) == f"<replaydb.Batches of 8 from {sampler!r}>"
    batch["own"] = batch
    assert repr(batch) == (
        "<replaydb.Batch {'image': uint8[6, 2, 4, 5], 'terminated': bool[6, 2], "
        "'truncated': bool[6, 2], 'own': Batch}, ids=uint64[6], step_ids=uint64[6, 2], "
        "weights=float32[6], probabilities=float64[6]>"
    )
    assert repr(replaydb.Batch()) == "<replaydb.Batch {}>"


def test_the_first_step_after_a_reset_by_hand_is_not_dropped_as_a_filler(table):
    def step(seen, following, ends=False):
        row = {"observation": [seen], "next_observation": [following], "terminated": [ends]}
        return len(table.add_vector(row, autoreset="next_step"))

    assert [step(0, 1, True), step(1, 10), step(10, 11, True)] == [1, 0, 1]
    with pytest.raises(replaydb.InvalidInputError, match="end the episode after a reset"):
        step(20, 21)
    table.end_episode()
    assert step(20, 21) == 1
