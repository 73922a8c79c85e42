"""Whole datasets: the bundled ones, and every .hdf5 under $REPLAYDB_D4RL if that is set."""

import os
from pathlib import Path

import pytest
from conftest import ROOT
from reference import assert_table_holds, read

FILES = [ROOT / "datasets" / name for name in ["cartpole.hdf5", "acrobot-pixels.npz"]]
if "REPLAYDB_D4RL" in os.environ:
    FILES += sorted(Path(os.environ["REPLAYDB_D4RL"]).absolute().rglob("*.hdf5"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_samples_match_the_source_before_and_after_a_restore(cli, path):
    arrays = read(path)
    cli.run("import", path)
    assert_table_holds(cli, arrays)

    cli.run("checkpoint", "create", "once")
    cli.run("import", path, "--again")
    steps = cli.json("info")["tables"]["default"]["steps"]
    assert steps == 2 * len(arrays["observations"])
    cli.run("checkpoint", "restore", "once")
    assert_table_holds(cli, arrays)
