"""That the benchmarks run, and that their checks can tell a wrong result. No time is asserted."""

import importlib
import mmap
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

BENCHES = Path(__file__).parents[2] / "benches"


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    return lambda module: importlib.import_module(f"compare.{module}")


def run(folder, *arguments):
    command = [sys.executable, "-m", "compare", "--folder", folder, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(BENCHES)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_chosen_rows_run_beside_their_peers_and_leave_no_files(tmp_path):
    done = run(tmp_path, "2", "5", "10", "--steps", "20000", "--rounds", "1")
    assert re.findall(r"^(\d+)\. ", done.stdout, re.M) == ["2", "5", "10"], done.stderr
    verdicts = re.findall(r"at (?:least|most) [\d.]+ +(met|MISSED)$", done.stdout, re.M)
    assert f"{verdicts.count('met')} of 3 targets met" in done.stdout
    assert done.returncode == ("MISSED" in verdicts)
    assert list(tmp_path.iterdir()) == []


def test_another_build_runs_from_its_own_folder(tmp_path):
    (tmp_path / "replaydb").mkdir()
    (tmp_path / "replaydb" / "__init__.py").write_text("raise SystemExit(7)")
    done = run(tmp_path, "5", "--steps", "10000", "--rounds", "1", "--beside", tmp_path)
    assert done.returncode == 3 and "stopped with status 7" in done.stderr


def test_an_unknown_row_is_refused(tmp_path):
    done = run(tmp_path, "99")
    assert done.returncode == 2 and "there is no section '99'" in done.stderr


def test_a_row_that_cannot_run_is_missed_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = run(tmp_path, "14", "--steps", "10000")
    assert done.returncode == 1 and "not measured: fio is not on the PATH" in done.stdout


def test_contestants_read_prepared_files_which_are_then_deleted(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(BENCHES), prepend=os.pathsep)
    race = compare("race")
    track = race.Track(tmp_path, rounds=0, steps=0)
    with track.prepared("growth.write_noise", steps=300) as table:
        [result] = track.race(race.Contestant("", "growth.commit_to_table", source=table))
    assert table.disk > 300 * 84 * 84 and result["written"] > 84 * 84
    assert list(tmp_path.iterdir()) == []


def test_a_mapped_file_is_not_private_memory(compare, tmp_path):
    measure, size = compare("measure"), 16 << 20
    (tmp_path / "file").write_bytes(bytes(size))
    with (tmp_path / "file").open("rb") as file:
        before = measure.private_bytes()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as pages:
            assert pages.find(b"x") == -1 and measure.mapped_bytes(tmp_path) == size
            # Where the folder is in memory, its pages cannot be reclaimed, and do count.
            in_memory = 1024 * measure.process_figure("status", "RssShmem")
            assert measure.private_bytes() - in_memory - before < size / 2
            pages[::4096] = bytes(size // 4096)
            assert measure.private_bytes() - before > size / 2


def test_a_ratio_on_the_wrong_side_of_its_target_is_missed(compare):
    report = compare("report").Report()
    for what, value in [("low", 1.9), ("high", 2.1)]:
        report.ratio(f"{what}, at least", value, least=2)
        report.ratio(f"{what}, at most", value, most=2)
    assert (report.met, report.missed) == (2, [": low, at least", ": high, at most"])


def test_one_wrong_value_in_any_field_is_noticed(compare):
    data, wrong = compare("vectors").WIDE, compare("measure").WrongResultError
    numbers = np.arange(256) * 333
    assert np.array_equal(data.check(data.at(numbers)), numbers)
    for name in data.at(numbers):
        batch = data.at(numbers)
        batch[name].view(np.uint8).reshape(-1)[-1] ^= 1
        with pytest.raises(wrong):
            data.check(batch)


def test_a_slice_across_episodes_is_noticed(compare):
    slices = compare("vectors").Slices
    within = slices.between(0, 1600)
    slices.check({name: values.reshape(16, 100)[:, -16:] for name, values in within.items()})
    with pytest.raises(compare("measure").WrongResultError, match="slice edges"):
        slices.check(slices.between(0, 256))


def test_a_wrong_value_in_a_synthetic_table_is_noticed(compare):
    synthetic, numbers = compare("synthetic"), np.arange(256) * 333
    for data, name in [(synthetic.NoiseFrames(), "observation"), (synthetic.Bytes(), "action")]:
        batch = data.at(numbers)
        data.check(batch, numbers)
        batch[name].reshape(-1)[-1] ^= 1
        with pytest.raises(compare("measure").WrongResultError, match=name):
            data.check(batch, numbers)


def test_a_wrong_frame_is_noticed(compare, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (100, 84, 84), np.uint8)
    np.save(tmp_path / "frames.npy", frames)
    np.save(tmp_path / "ends.npy", np.arange(100) == 99)
    data, numbers = compare("frames").Frames(tmp_path), np.arange(10, 42)
    stacks = frames[numbers[:, None] + np.arange(-3, 1)]
    data.check(stacks, frames[numbers[:, None] + np.arange(-2, 2)], numbers)
    with pytest.raises(compare("measure").WrongResultError, match="next stack"):
        data.check(stacks, stacks, numbers)


def test_a_wrong_frame_action_or_mask_from_cameras_is_noticed(compare, tmp_path):
    cameras, numbers = compare("cameras"), np.array([0, 250, 300, 399])
    frames = np.random.default_rng(0).integers(0, 250, (2, 400, 3, 15, 15), np.uint8)
    np.save(tmp_path / "full.npy", frames[cameras.LATTICE])
    data, (states, actions) = cameras.Cameras(tmp_path), cameras.joints(400)
    window, last = numbers[:, None] + np.arange(100), np.array([[299], [299], [399], [399]])
    chunks = actions[np.minimum(window, last)]
    batch = cameras.Batch(list(frames[:, numbers] + 2), states[numbers], chunks, window <= last)
    data.check(batch)
    for what, wrong in [
        ("frame", {"frames": list(frames[:, numbers] + 3)}),
        ("frame", {"frames": batch.frames[::-1]}),
        ("actions", {"actions": actions[np.minimum(window, 399)]}),
        ("mask", {"is_real": window < last}),
    ]:
        with pytest.raises(compare("measure").WrongResultError, match=what):
            data.check(replace(batch, **wrong))


def test_the_camera_rows_keep_their_dataset_and_nothing_else(tmp_path):
    done = run(tmp_path, "18", "recording", "--steps", "10000", "--rounds", "1")
    assert "of 5 targets met" in done.stdout, done.stderr
    kept = sorted(path.name for path in (tmp_path / "recordings").iterdir())
    assert kept == ["cameras-30", "cameras-30-pixels"]
    assert {path.name for path in tmp_path.iterdir()} <= {"recordings", "huggingface"}
