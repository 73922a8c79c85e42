"""`replaydb.lerobot.Dataset` against `LeRobotDataset` on the dataset that was imported."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import lerobot_sets as sets
import numpy as np
import pytest
import torch
from lerobot_sets import DEPTH, STATE, STILL, TOP, WRIST, assert_same, imported, items, load, source
from torch.utils.data import DataLoader, default_collate

import replaydb
from replaydb import InvalidInputError
from replaydb.lerobot import Dataset

WINDOWS = {"action": [n / 10 for n in range(9)], STATE: [-0.2, 0.0], TOP: [-0.2, 0.0]}


def both(kind, **options):
    return Dataset(imported(kind), **options), load(source(kind), **options)


def folders():
    return sorted((sets.HOME / "lerobot").glob("replaydb/*"))


@pytest.mark.parametrize(
    "kind, options",
    [
        ("av1", {}),
        ("av1", {"delta_timestamps": WINDOWS, "return_uint8": True}),
        ("av1", {"delta_timestamps": {TOP: [0.1], "action": [-0.1], "frame_index": [0.0, 2.0]}}),
        ("av1", {"delta_timestamps": WINDOWS, "episodes": [2, 0]}),
        ("h264", {"delta_timestamps": WINDOWS, "image_transforms": torch.fliplr}),
        ("h264", {"episode_filter": lambda episode: episode["length"] > 7}),
        ("depth", {"delta_timestamps": {DEPTH: [0.0, 0.1]}, "image_transforms": torch.fliplr}),
        ("depth", {"return_uint8": True}),
        ("images", {"return_uint8": True}),
        ("images", {"delta_timestamps": {STILL: [0.1], "next.done": [0, 0.1], "index": [-0.1]}}),
    ],
)
def test_items_and_metadata_are_lerobots(kind, options):
    ours, theirs = both(kind, **options)
    assert_same(items(ours), items(theirs))
    assert_same([ours[-1], ours[np.int64(3)], *ours[1:3]], [theirs[-1], theirs[3], *theirs[1:3]])
    assert list(ours.features.items()) == list(theirs.features.items())
    np.testing.assert_equal(ours.meta.stats, theirs.meta.stats)
    assert ours.meta.tasks.to_dict() == theirs.meta.tasks.to_dict()
    for name in ["fps", "num_frames", "num_episodes", "episodes", "absolute_to_relative_idx"]:
        assert getattr(ours, name) == getattr(theirs, name)
    with pytest.raises(IndexError):
        ours[len(ours)]


def test_depth_in_metres_is_right_to_half_a_millimetre():
    ours, theirs = both("depth", depth_output_unit="m")
    assert_same(items(ours), items(theirs), {DEPTH: 0.000501})
    np.testing.assert_equal(ours.meta.stats, theirs.meta.stats)


def test_video_that_is_held_as_pixels_reads_the_same():
    ours = Dataset(imported("av1", decode_images=True), delta_timestamps=WINDOWS, return_uint8=True)
    assert_same(
        items(ours), items(load(source("av1"), delta_timestamps=WINDOWS, return_uint8=True))
    )


@pytest.mark.parametrize(
    "kind, resize, shapes",
    [
        ("av1", (16, 32), {TOP: (16, 32, 3), WRIST: (16, 32, 3)}),
        ("av1", {WRIST: (32, 48)}, {TOP: (64, 64, 3), WRIST: (32, 48, 3)}),
        (
            "av1",
            {WRIST: (8, 8), "observation/images": (16, 32)},
            {TOP: (16, 32, 3), WRIST: (8, 8, 3)},
        ),
        ("h264", (32, 48), {TOP: (3, 32, 48)}),
    ],
)
def test_resized_frames_have_their_new_shape_in_the_features(kind, resize, shapes):
    ours, whole = Dataset(imported(kind), resize=resize), load(source(kind))[9]
    for key, shape in shapes.items():
        feature = ours.features[key]
        size = feature["info"]["video.height"], feature["info"]["video.width"]
        assert feature["shape"] == shape
        expected = torch.nn.functional.interpolate(whole[key][None], size, mode="area")[0]
        torch.testing.assert_close(ours[9][key], expected, rtol=0, atol=0.04)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_the_same_batches(context):
    ours, theirs = both("av1", delta_timestamps=WINDOWS, episodes=[1, 2])
    # The parent has the file open, and has decoded.
    ours[0]
    workers = 2 if context == "fork" else 1
    batches = list(DataLoader(ours, 7, num_workers=workers, multiprocessing_context=context))
    assert_same(batches, [default_collate(theirs[start : start + 7]) for start in (0, 7, 14)])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_divide_the_cache(monkeypatch):
    budgets = []

    def watched(path, **options):
        budgets.append(options["cache_bytes"])
        return replaydb.open(path, **options)

    monkeypatch.setattr(replaydb._paths, "open", watched)
    dataset = Dataset(imported("av1"), cache_bytes=64 << 20)
    options = {"collate_fn": lambda _: budgets[-1], "multiprocessing_context": "fork"}
    assert list(DataLoader(dataset, 14, num_workers=2, **options)) == [32 << 20] * 2
    assert budgets == [None, 64 << 20]


def test_a_table_that_is_being_recorded(db):
    table = db.table("robot", images={"observation/images/top": "jpeg"})
    episodes = sets.record(table)
    dataset = Dataset(table, fps=5, delta_timestamps={"action": [-0.2, 0.4]})
    table.add(episodes[2][0], stream=2)
    expected = []
    for number, steps in enumerate(episodes):
        for position, step in enumerate(steps):
            around = [steps[max(position - 1, 0)], steps[min(position + 2, len(steps) - 1)]]
            values = {
                STATE: step["observation/state"].astype(np.float32),
                TOP: step["observation/images/top"].transpose(2, 0, 1) / np.float32(255),
                "action": np.stack([other["action"] for other in around]),
                "action_is_pad": [position == 0, position + 2 >= len(steps)],
                "next.reward": step["reward"],
                "next.done": step["terminated"],
                "timestamp": position / 5,
                "frame_index": position,
                "episode_index": number,
                "index": len(expected),
                "task_index": int(number == 1),
            }
            tensors = {key: torch.tensor(value) for key, value in values.items()}
            expected.append(tensors | {"task": "wipe" if number == 1 else ""})
    assert_same(items(dataset), expected, {TOP: 0.05})
    frames = torch.stack([item[TOP] for item in items(dataset)]).numpy()
    mean = frames.mean((0, 2, 3), np.float64)[:, None, None]
    np.testing.assert_allclose(dataset.meta.stats[TOP]["mean"], mean, atol=1e-5)
    actions = [step["action"] for steps in episodes for step in steps]
    np.testing.assert_allclose(dataset.meta.stats["action"]["q90"], np.quantile(actions, 0.9, 0))


def test_ranks_that_start_at_once_share_one_folder(tmp_path):
    path, before = shutil.copy(imported("images"), tmp_path), folders()
    with ThreadPoolExecutor(3) as threads:
        roots = set(threads.map(lambda _: Dataset(path).root, range(3)))
    assert len(roots) == 1 and set(folders()) == {*before, *roots}


def test_the_folder_finds_the_file_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(imported("av1").parent)
    root = Dataset("av1.replay").root
    monkeypatch.chdir(tmp_path)
    assert_same(items(load(root)), items(load(source("av1"))))


def numbered(path, values, **options):
    with replaydb.open(path) as db:
        db.table(**options).extend({"action": np.float32(values)})


def test_a_folder_refuses_a_file_that_has_been_replaced(tmp_path):
    path = tmp_path / "robot.replay"
    numbered(path, range(9))
    root = Dataset(path, fps=1).root
    numbered(path, [9])
    assert [item["action"] for item in items(load(root))] == list(range(9))
    os.remove(path)
    with pytest.raises(replaydb.MissingFileError, match="where it is now"):
        load(root)
    numbered(path, range(1, 10))
    with pytest.raises(InvalidInputError, match="has changed since .* other values"):
        load(root)


def test_a_folder_refuses_a_table_that_has_lost_steps(tmp_path):
    path = tmp_path / "robot.replay"
    numbered(path, range(9), capacity=9)
    dataset = Dataset(path, fps=1)
    numbered(path, [9])
    for read in [lambda: dataset[0], lambda: load(dataset.root)]:
        with pytest.raises(InvalidInputError, match="has changed since .* removed"):
            read()
    assert Dataset(path, fps=1)[0]["action"] == 1


def test_a_dataset_in_use_notices_a_restore(db, table):
    table.extend({"action": np.float32(range(4))})
    db.checkpoint("early")
    table.extend({"action": np.float32(range(4, 8))})
    dataset = Dataset(table, fps=1)
    assert dataset[6]["action"] == 6
    db.restore("early")
    table.extend({"action": np.float32(range(14, 18))})
    db.commit()
    # A reader follows commits, so it has the old value until it has noticed.
    with pytest.raises(InvalidInputError, match="has changed since"):
        while dataset[6]["action"] == 6:
            pass


def test_a_wrong_path_creates_nothing(tmp_path):
    before = folders()
    with pytest.raises(replaydb.MissingFileError, match="absent.replay"):
        Dataset(tmp_path / "absent.replay")
    with pytest.raises(replaydb.NotFoundError, match="other"):
        Dataset(imported("av1"), table="other")
    assert not list(tmp_path.iterdir()) and folders() == before


@pytest.mark.parametrize(
    "options, message",
    [
        ({"delta_timestamps": {"actions": [0.0]}}, "choose from"),
        ({"delta_timestamps": {"action": []}}, "no times"),
        ({"delta_timestamps": {"action": [0.15]}}, "multiples of 1/10"),
        ({"resize": {STATE: (8, 8)}}, "the cameras are"),
        ({"resize": 8}, "height, width"),
        ({"resize": (0, 8)}, "resize"),
        ({"depth_output_unit": "cm"}, "'m' or 'mm'"),
        ({"fps": 0}, "frame rate"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(imported("av1"), **options)


def test_a_table_without_a_frame_rate_needs_one(table):
    table.add({"action": 1.0})
    with pytest.raises(InvalidInputError, match="fps="):
        Dataset(table)
    assert json.loads((Dataset(table, fps=7).root / "meta/info.json").read_text())["fps"] == 7
