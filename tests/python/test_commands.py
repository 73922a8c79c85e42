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


def test_info_has_the_documented_shape(cli, datasets):
    cli.run("import", datasets / "cartpole.hdf5", "--table", "demos")
    cli.run("checkpoint", "create", "step-1000")
    info = cli.json("info")
    assert info["format_version"] == 2
    assert [checkpoint["name"] for checkpoint in info["checkpoints"]] == ["step-1000"]
    observation = info["tables"]["demos"]["fields"]["observation"]
    assert observation == {"dtype": "float32", "shape": [4]}
    assert "table demos: 7,525 steps in 30 episodes" in cli.run("info").stdout


def test_the_readmes_commands_run(cli):
    commands = re.findall(
        r"^(?:cargo run --release --|replaydb) (\w+) \S+(.*?)(?: +#.*)?$",
        (ROOT / "README.md").read_text(),
        re.MULTILINE,
    )
    assert len(commands) >= 4
    (cli.folder / "datasets").symlink_to(ROOT / "datasets")
    for name, arguments in commands:
        cli.run(name, *shlex.split(arguments))


def test_a_known_source_is_skipped_with_a_notice(cli, datasets):
    cli.run("import", datasets / "cartpole.hdf5")
    again = cli.run("import", datasets / "cartpole.hdf5")
    assert "already in the table" in again.stderr and "imported 0 steps" in again.stdout


def test_a_dry_run_changes_nothing(cli, datasets):
    dry_run = ["import", datasets / "cartpole.hdf5", "--dry-run"]
    assert cli.json(*dry_run)["steps"] == 7525
    assert not cli.db.exists()
    cli.run(*dry_run[:-1])
    before = cli.db.read_bytes()
    assert cli.json(*dry_run)["sources"][0]["skipped"]
    assert cli.db.read_bytes() == before


def test_checkpoints_are_created_undone_and_deleted(cli, datasets):
    def steps():
        return cli.json("info")["tables"]["default"]["steps"]

    for name in "abc":
        cli.run("import", datasets / "cartpole.hdf5", "--again")
        cli.run("checkpoint", "create", name, "--keep-last", 2)
    assert "exists" in cli.error("checkpoint", "create", "b")
    assert 'no checkpoint "a"' in cli.error("checkpoint", "restore", "a")
    cli.run("checkpoint", "restore", "b")
    assert steps() == 2 * 7525
    cli.run("checkpoint", "undo")
    assert steps() == 3 * 7525
    cli.run("checkpoint", "delete", "b")
    assert [c["name"] for c in cli.json("checkpoint", "list")["checkpoints"]] == ["c"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"<html>Not found</html>", "not of a known format"),
    ],
)
def test_what_is_not_a_dataset_is_named(cli, datasets, content, cause):
    if content is not None:
        (cli.folder / "data.hdf5").write_bytes(content)
    message = cli.error("import", datasets / "cartpole.hdf5", "data.hdf5")
    assert "data.hdf5" in message and cause in message
    assert not cli.db.exists()


def test_other_mistakes(cli, datasets):
    source = datasets / "cartpole.hdf5"
    for command in [["info"], ["sample"], ["checkpoint", "create", "a"]]:
        assert "No such file" in cli.error(*command)
    cli.run("import", status=2)
    cli.run("import", source, "--threads", 0, status=2)
    cli.run("import", source)
    assert "as NPZ" in cli.error("import", source, "--format", "npz")
    assert 'only ["default"]' in cli.error("sample", "--table", "typo")
    assert "longer than every episode" in cli.error("sample", "--slice-length", 501)
    assert "not replaced" in cli.error("sample", "--out", cli.db)

    cli.db.write_bytes(source.read_bytes())
    assert "not a replaydb database" in cli.error("import", source)
    assert cli.db.read_bytes() == source.read_bytes()


def test_control_characters_in_names_are_shown_not_sent(cli, tmp_path):
    write_hdf5(tmp_path / "data", make() | {"infos/\x1b[2J": np.zeros(300)})
    printed = cli.run("import", "data").stdout
    assert "\x1b" not in printed and "infos/\\u{1b}[2J" in printed


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_import_adds_nothing_and_can_be_run_again(cli, tmp_path, sent):
    arrays = make(rows=20_000, shape=(100,))
    write_hdf5(tmp_path / "data", arrays, compression="gzip")
    arguments = ["import", *["data"] * 25, "--again", "--threads", 1]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        cli.line(*arguments), cwd=tmp_path, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"importing[^%]* [2-9]\d%", shown):
            shown += os.read(screen, 4096)
        process.send_signal(sent)
    os.close(screen)
    assert process.returncode == (1 if sent == signal.SIGINT else -sent)
    assert cli.json("info")["tables"] == {}

    summary = cli.json(*arguments[:-2])
    assert 0 < summary["resumed_steps"] < summary["steps"] == 500_000
    batch = cli.sample("--batch-size", 5000)
    expected = arrays["next_observations"][batch["ids"] % 20_000]
    np.testing.assert_array_equal(batch["next_observation"], expected)
