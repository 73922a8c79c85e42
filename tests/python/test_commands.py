import os
import pty
import re
import shlex
import signal
import subprocess

import numpy as np
import pytest
from conftest import ROOT
from reference import make, write_hdf5


def test_info_has_the_documented_shape(replaydb, datasets):
    replaydb.run("import", datasets / "cartpole.hdf5", "--table", "demos")
    replaydb.run("checkpoint", "create", "step-1000")
    info = replaydb.json("info")
    assert info["format_version"] == 1
    assert [checkpoint["name"] for checkpoint in info["checkpoints"]] == ["step-1000"]
    observation = info["tables"]["demos"]["fields"]["observation"]
    assert observation == {"dtype": "float32", "shape": [4]}
    assert "table demos: 7,525 steps in 30 episodes" in replaydb.run("info").stdout


def test_the_readmes_commands_run(replaydb):
    commands = re.findall(
        r"^(?:cargo run --release --|replaydb) (\w+) \S+(.*?)(?: +#.*)?$",
        (ROOT / "README.md").read_text(),
        re.MULTILINE,
    )
    assert len(commands) >= 4
    (replaydb.folder / "datasets").symlink_to(ROOT / "datasets")
    for name, arguments in commands:
        replaydb.run(name, *shlex.split(arguments))


def test_a_known_source_is_skipped_with_a_notice(replaydb, datasets):
    replaydb.run("import", datasets / "cartpole.hdf5")
    again = replaydb.run("import", datasets / "cartpole.hdf5")
    assert "already in the table" in again.stderr and "imported 0 steps" in again.stdout


def test_a_dry_run_changes_nothing(replaydb, datasets):
    dry_run = ["import", datasets / "cartpole.hdf5", "--dry-run"]
    assert replaydb.json(*dry_run)["steps"] == 7525
    assert not replaydb.db.exists()
    replaydb.run(*dry_run[:-1])
    before = replaydb.db.read_bytes()
    assert replaydb.json(*dry_run)["sources"][0]["skipped"]
    assert replaydb.db.read_bytes() == before


def test_checkpoints_are_created_undone_and_deleted(replaydb, datasets):
    def steps():
        return replaydb.json("info")["tables"]["default"]["steps"]

    for name in "abc":
        replaydb.run("import", datasets / "cartpole.hdf5", "--again")
        replaydb.run("checkpoint", "create", name, "--keep-last", 2)
    assert "exists" in replaydb.error("checkpoint", "create", "b")
    assert 'no checkpoint "a"' in replaydb.error("checkpoint", "restore", "a")
    replaydb.run("checkpoint", "restore", "b")
    assert steps() == 2 * 7525
    replaydb.run("checkpoint", "undo")
    assert steps() == 3 * 7525
    replaydb.run("checkpoint", "delete", "b")
    assert [c["name"] for c in replaydb.json("checkpoint", "list")["checkpoints"]] == ["c"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"<html>Not found</html>", "not of a known format"),
    ],
)
def test_what_is_not_a_dataset_is_named(replaydb, datasets, content, cause):
    if content is not None:
        (replaydb.folder / "data.hdf5").write_bytes(content)
    message = replaydb.error("import", datasets / "cartpole.hdf5", "data.hdf5")
    assert "data.hdf5" in message and cause in message
    assert not replaydb.db.exists()


def test_other_mistakes(replaydb, datasets):
    source = datasets / "cartpole.hdf5"
    for command in [["info"], ["sample"], ["checkpoint", "create", "a"]]:
        assert "No such file" in replaydb.error(*command)
    replaydb.run("import", status=2)
    replaydb.run("import", source, "--threads", 0, status=2)
    replaydb.run("import", source)
    assert "as NPZ" in replaydb.error("import", source, "--format", "npz")
    assert 'only ["default"]' in replaydb.error("sample", "--table", "typo")
    assert "longer than every episode" in replaydb.error("sample", "--slice-length", 501)
    assert "not replaced" in replaydb.error("sample", "--out", replaydb.db)

    replaydb.db.write_bytes(source.read_bytes())
    assert "not a replaydb database" in replaydb.error("import", source)
    assert replaydb.db.read_bytes() == source.read_bytes()


def test_control_characters_in_names_are_shown_not_sent(replaydb, tmp_path):
    write_hdf5(tmp_path / "data", make() | {"infos/\x1b[2J": np.zeros(300)})
    printed = replaydb.run("import", "data").stdout
    assert "\x1b" not in printed and "infos/\\u{1b}[2J" in printed


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_import_adds_nothing_and_can_be_run_again(replaydb, tmp_path, sent):
    arrays = make(rows=20_000, shape=(100,))
    write_hdf5(tmp_path / "data", arrays, compression="gzip")
    arguments = ["import", *["data"] * 25, "--again", "--threads", 1]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        replaydb.line(*arguments), cwd=tmp_path, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"importing[^%]* [2-9]\d%", shown):
            shown += os.read(screen, 4096)
        process.send_signal(sent)
    os.close(screen)
    assert process.returncode == (1 if sent == signal.SIGINT else -sent)
    assert replaydb.json("info")["tables"] == {}

    summary = replaydb.json(*arguments[:-2])
    assert 0 < summary["resumed_steps"] < summary["steps"] == 500_000
    batch = replaydb.sample("--batch-size", 5000)
    expected = arrays["next_observations"][batch["ids"] % 20_000]
    np.testing.assert_array_equal(batch["next_observation"], expected)
