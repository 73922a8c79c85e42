"""What only looks like a dataset, or is only a part of one."""

import os
import shutil

import numpy as np
import pytest
from expected import copy_of
from test_zarr import arrays, write

LOG = "episode,observation,action,reward,terminated\n0,1,2,3,False\n0,4,5,6,True\n"


@pytest.mark.parametrize(
    "names",
    [
        "observation action reward terminal",
        "state action reward next_state not_done",
        "observations actions reward terminals",
    ],
)
def test_transitions_are_not_taken_for_a_layout_that_shifts_rows(cli, names):
    np.savez(cli.folder / "own.npz", **dict.fromkeys(names.split(), np.arange(6) % 2))
    [source] = cli.json("import", cli.folder / "own.npz")["sources"]
    assert (source["format"], source["steps"]) == ("arrays", 6)


def test_files_of_a_folder_that_are_passed_over_are_named(cli):
    (logs := cli.folder / "logs").mkdir()
    for name, text in {"a.csv": LOG, "b.csv": LOG[:4], "c.json": ""}.items():
        (logs / name).write_text(text)
    [source] = cli.json("import", logs)["sources"]
    assert "b.csv" in source["left_out"][-1] and "c.json" in source["warnings"][-1]
    (logs / "d.parquet").touch()
    assert "d.parquet" in cli.error("import", logs)


def test_a_zarr_store_that_was_copied_in_part(cli):
    store = write(cli, arrays())
    (store / "data/action/2.0").unlink()
    assert '"data/action" lacks 1 of its 8 chunks' in cli.run("import", store).stderr
    (store / "data/action/.zarray").unlink()
    assert '"data/action" has chunks' in cli.error("import", store)
    assert "part of the dataset" in cli.error("import", store / "data")


def test_a_part_of_a_lerobot_dataset_is_refused_with_its_root(cli):
    root = copy_of(cli, "lerobot-v3")
    for part in [root / "meta", root / "data", next(root.glob("data/*/*.parquet"))]:
        assert f"part of the dataset {root}" in cli.error("import", part)


def test_lerobot_without_tasks_warns_and_dots_name_a_group(cli):
    root = copy_of(cli, "lerobot-v3")
    (root / "meta/tasks.parquet").unlink()
    shutil.rmtree(root / "videos")
    warnings = cli.run("import", root, "--exclude", "observation.images").stderr
    assert "no list of tasks" in warnings and "images" not in warnings


def test_a_dry_run_does_not_promise_the_steps_beyond_an_episode_limit(cli, datasets):
    said = cli.run("import", datasets / "cartpole.hdf5", "--dry-run", "--max-episodes", 1).stdout
    assert "would import up to 7,525 steps" in said


@pytest.mark.parametrize(
    ("fixture", "pattern"),
    [
        ("lerobot-v3", "meta/info.json"),
        ("lerobot-v3", "videos/*/*/*.mp4"),
        ("rlds-control", "*/*train.tfrecord-00000*"),
        ("d3rlpy-2", "*.h5"),
        ("dopamine", "run/add_count*"),
    ],
)
def test_a_pipe_among_a_datasets_files_is_refused(cli, fixture, pattern):
    root = copy_of(cli, fixture)
    (pipe := min(root.glob(pattern))).unlink()
    os.mkfifo(pipe)
    for source in [pipe, root / "run" if fixture == "dopamine" else root]:
        assert f"{pipe.name}: it is not a regular file" in cli.error("import", source)


def test_a_pipe_among_logs_or_chunks_is_refused(cli):
    (logs := cli.folder / "logs").mkdir()
    (logs / "a.csv").write_text(LOG)
    os.mkfifo(logs / "b.csv")
    assert "b.csv: it is not a regular file" in cli.error("import", logs)
    store = write(cli, arrays())
    (store / "data/action/2.0").unlink()
    os.mkfifo(store / "data/action/2.0")
    assert "2.0: it is not a regular file" in cli.error("import", store)
