"""What the command and `export` replace, and what they print."""

import json
import os
import stat
import subprocess

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaydb

ARRAYS = dict.fromkeys(["observations", "actions", "rewards", "terminals"], np.arange(4.0))
REVERSING = "a\u202eb\u2066c\x9bd\U000e0041"
ESCAPED = r"a\u{202e}b\u{2066}c\u{9b}d\u{e0041}"


@pytest.fixture
def filled(db, table):
    table.extend({"observation": np.arange(6), "action": np.arange(6), "reward": np.ones(6)})
    db.commit()
    return table


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update(ARRAYS)


def add_to_hdf5(path):
    with h5py.File(path, "a") as file:
        file["labels"] = np.arange(6)


OWN = {
    "own.hdf5": write_hdf5,
    "own.npz": lambda path: np.savez(path, **ARRAYS),
    "own.parquet": lambda path: pq.write_table(pa.table(ARRAYS), path),
}
EDITS = {
    "out.hdf5": add_to_hdf5,
    "out.npz": lambda path: np.savez(path, **dict(np.load(path)), labels=np.arange(6)),
    "out.parquet": lambda path: pq.write_table(pq.read_table(path).slice(2), path),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_dataset_is_replaced_only_by_force(cli, filled, name):
    OWN[name](path := cli.folder / name)
    before = path.read_bytes()
    assert "--force" in cli.error("export", name)
    with pytest.raises(replaydb.Error, match="overwrite=True"):
        filled.export(path)
    assert path.read_bytes() == before

    assert cli.json("export", name, "--force")["steps"] == 6
    exported = path.read_bytes()
    path.write_bytes(before)
    filled.export(path, overwrite=True)
    filled.export(path)
    assert path.read_bytes() == exported != before


@pytest.mark.parametrize("name", EDITS)
def test_an_export_that_was_edited_is_the_users(cli, filled, name):
    filled.export(path := cli.folder / name)
    EDITS[name](path)
    assert "--force" in cli.error("export", name)


def test_force_replaces_a_minari_dataset_but_no_other_folder(cli, db, filled):
    (data := cli.folder / "own-v0/data").mkdir(parents=True)
    (data / "notes.txt").write_text("mine")
    export = ["export", "own-v0", "--format", "minari"]
    assert "not a Minari dataset" in cli.error(*export, "--force")
    write_hdf5(data / "main_data.hdf5")
    assert "--force" in cli.error(*export)
    db.backup(data / "copy.replay")
    assert "copy.replay" in cli.error(*export, "--force")
    assert (data / "notes.txt").read_text() == "mine"
    (data / "copy.replay").unlink()
    cli.run(*export, "--force")
    assert json.loads((data / "metadata.json").read_text())["total_steps"] == 6


def test_a_batch_replaces_only_a_batch(cli, filled):
    np.savez(cli.folder / "own.npz", ids=[1], weights=[1], probabilities=[1])
    cli.run("export", "export.npz")
    for name in ["own.npz", "export.npz"]:
        before = (cli.folder / name).read_bytes()
        assert "--force" in cli.error("sample", "--out", name)
        assert (cli.folder / name).read_bytes() == before
    cli.run("sample", "--out", "own.npz", "--force")
    cli.run("sample", "--out", "own.npz", "--batch-size", 3)
    assert len(np.load(cli.folder / "own.npz")["observation"]) == 3
    assert "--force" in cli.error("export", "own.npz")


WRITERS = pytest.mark.parametrize(
    "command",
    [
        *(["export", "--format", format] for format in ["d4rl", "npz", "parquet", "minari"]),
        ["report"],
        ["sample", "--out"],
    ],
    ids=" ".join,
)


@WRITERS
def test_force_replaces_no_database_and_no_pipe(cli, db, filled, command):
    db.backup(copy := cli.folder / "copy")
    before = copy.read_bytes()
    (cli.folder / "cut-off").write_bytes(before[:5000])
    os.mkfifo(cli.folder / "pipe")
    for name in [cli.db, "copy", "cut-off"]:
        assert "not replaced" in cli.error(*command, name, "--force")
    assert "not a regular file" in cli.error(*command, "pipe", "--force")
    assert copy.read_bytes() == before and stat.S_ISFIFO((cli.folder / "pipe").stat().st_mode)


def test_no_command_prints_a_character_that_reorders_text(cli):
    np.savez(source := cli.folder / f"{REVERSING}.npz", **ARRAYS, **{REVERSING: np.arange(4)})
    table = ["--table", REVERSING]
    for arguments in [
        ["import", source, *table],
        ["import", source, *table],
        ["checkpoint", "create", REVERSING],
        ["checkpoint", "list"],
        ["info"],
        ["sample", *table],
        ["export", f"{REVERSING}.parquet", *table],
        ["import", f"{REVERSING}.csv"],
        ["info", f"--{REVERSING}"],
    ]:
        done = subprocess.run(cli.line(*arguments), cwd=cli.folder, capture_output=True, text=True)
        said = done.stdout + done.stderr
        assert ESCAPED in said and said.isascii(), arguments
    said = cli.run("info", "--json").stdout
    assert said.isascii() and REVERSING in json.loads(said)["tables"][REVERSING]["fields"]


def test_a_tables_repr(db):
    table = db.table("online", capacity=50)
    table.extend({"observation": np.arange(3)})
    place = f'<replaydb.Table "online" of "{db.path}"'
    assert repr(table) == f"{place}, 3 steps, capacity 50>"
    db.close()
    assert repr(table) == f"{place}, capacity 50>"
