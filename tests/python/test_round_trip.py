"""Exporting a table and importing the result gives the same table."""

import numpy as np
import pytest
from test_export import OUT, assert_same, export, write_awkward_names, write_episodes

import replaydb

pytestmark = pytest.mark.parametrize("format", OUT)


def episodes_of(table):
    for episode in table.episodes():
        attributes = dict(episode.attributes)
        for name in ["source", "source_fingerprint"]:
            attributes.pop(name, None)
        steps = dict(table.episode(episode.id))
        # Open and cut episodes come back truncated.
        steps["truncated"][-1] |= not steps["terminated"][-1]
        yield steps, attributes


def check_round_trip(cli, db, format):
    db.commit()
    export(cli, format)
    original = db.table()
    with replaydb.open(cli.folder / "copy.replay") as other:
        copy = other.table()
        copy.import_dataset(cli.folder / OUT[format])
        assert list(copy.schema.items()) == list(original.schema.items())
        for (found, attributes), (expected, given) in zip(
            episodes_of(copy), episodes_of(original), strict=True
        ):
            assert list(found) == list(expected) and attributes == given
            for name in expected:
                assert_same(found[name], expected[name], name)

    # Priorities, and which episodes have final values, show only in samples and in exports.
    for database in ["test", "copy"]:
        cli.db = cli.folder / f"{database}.replay"
        cli.run("export", f"{database}.parquet")
    assert (cli.folder / "copy.parquet").read_bytes() == (cli.folder / "test.parquet").read_bytes()


def test_every_type_and_kind_of_episode(cli, db, format):
    write_episodes(db)
    check_round_trip(cli, db, format)


def test_names_that_clash(cli, db, format):
    write_awkward_names(db)
    check_round_trip(cli, db, format)


def test_no_final_values_and_both_flags(cli, db, table, format):
    flags = {"terminated": [False, True, False], "truncated": [False, True, True]}
    table.extend({"action": [1, 2, 3], "observation": [4.0, 5.0, 6.0], **flags})
    check_round_trip(cli, db, format)


def test_none_of_the_usual_fields(cli, db, table, format):
    table.extend({"token": [1, 2, 3], "next_token": [2, 3, 4]})
    check_round_trip(cli, db, format)


def test_final_values_of_actions_and_bytes(cli, db, table, format):
    steps = {"observation/x": [1, 2], "observation/raw": [b"a", b"b"], "action": [3, 4]}
    following = {"observation/x": [2, 7], "observation/raw": [b"b", b"c"], "action": [4, 9]}
    table.extend(steps | {f"next_{name}": values for name, values in following.items()})
    check_round_trip(cli, db, format)


def test_shuffled_transitions(cli, db, format):
    values = np.random.default_rng(0).random((2, 500, 3), np.float32)
    db.table(on_discontinuity="split").extend(
        {"observation": values[0], "next_observation": values[1]}
    )
    check_round_trip(cli, db, format)


def test_an_imported_dataset(cli, db, table, datasets, format):
    table.import_dataset(datasets / "cartpole.hdf5")
    check_round_trip(cli, db, format)
