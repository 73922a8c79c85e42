"""Small datasets that LeRobot itself writes, and comparisons with what it reads."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import replaydb

HOME = Path(os.environ["HF_HOME"]).parent
pytest.importorskip("lerobot")
assert pytest.importorskip("huggingface_hub.constants").HF_HUB_OFFLINE, "it was imported too early"

FPS = 10
LENGTHS = [7, 12, 9]
TOP, WRIST, DEPTH, STILL = (f"observation.images.{n}" for n in ["top", "wrist", "depth", "still"])
STATE = "observation.state"
SIDES = ["height", "width", "channels"]


def picture(time, height=64, width=96):
    """Smooth, so that codecs keep it, and far from that of any other time."""
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin(rows / 19 + columns / (23 + 5 * c) + time * (0.5 + 0.2 * c)) for c in range(3)]
    return (128 + 90 * np.stack(waves, -1)).astype(np.uint8)


def camera(dtype, shape=(64, 96, 3), names=SIDES, **more):
    return {"dtype": dtype, "shape": shape, "names": names, **more}


def numbers(dtype, *shape, names=None):
    return {"dtype": dtype, "shape": shape, "names": names}


def settings(kind):
    from lerobot.configs import DepthEncoderConfig, RGBEncoderConfig

    arm = {STATE: numbers("float32", 3, names=["x", "y", "z"]), "action": numbers("float32", 2)}
    if kind == "av1":
        # A policy's cameras come in this order, which is not the alphabet's.
        cameras = {WRIST: camera("video"), TOP: camera("video", (64, 64, 3))}
        return {"features": arm | cameras}
    if kind == "h264":
        options = {"bf": 3, "x264-params": "b-adapt=0:scenecut=0"}
        encoder = RGBEncoderConfig("h264", g=8, crf=18, extra_options=options)
        first = camera("video", (3, 64, 96), ["channels", "height", "width"])
        return {"features": {TOP: first} | arm, "rgb_encoder": encoder}
    if kind in ("depth", "open"):
        depth = camera("video", (64, 96, 1), info={"is_depth_map": True})
        options = {"x265-params": "lossless=1:log-level=none"}
        encoder = DepthEncoderConfig(g=2 if kind == "depth" else 5, extra_options=options)
        return {"features": arm | {DEPTH: depth}, "depth_encoder": encoder}
    others = {
        STILL: camera("image", (33, 47, 3), ["height", "width", "channel"]),
        "observation.grid": numbers("float64", 2, 3),
        "observation.touch": numbers("uint8", 2, 2, 3),
        "count": numbers("int32", 1),
        "remark": numbers("string", 1),
        "next.reward": numbers("float32", 1),
        "next.done": numbers("bool", 1),
    }
    return {"features": others | arm}


def value(key, feature, time, is_last):
    dtype, shape = feature["dtype"], tuple(feature["shape"])
    if key == DEPTH:
        return picture(time)[..., :1].astype(np.uint16) * 15 + 300
    if dtype in ("image", "video"):
        is_first = shape[0] == 3
        frame = picture(time + len(key), *(shape[1:] if is_first else shape[:2]))
        return frame.transpose(2, 0, 1) if is_first else frame
    if dtype == "string":
        return f"étape {time}"
    if dtype == "bool":
        return np.array([is_last])
    return (np.random.default_rng([time, len(key)]).random(shape) * 100).astype(dtype)


@functools.cache
def source(kind):
    """The folder of "av1", "h264", "images", "depth", or "open", whose groups of frames are."""
    from lerobot.datasets import LeRobotDataset

    options, root = settings(kind), HOME / kind
    dataset = LeRobotDataset.create(
        "local/test", FPS, root=root, robot_type="arm", encoder_threads=1, **options
    )
    time = 0
    for episode, length in enumerate(LENGTHS):
        for position in range(length):
            features, is_last = options["features"].items(), position == length - 1
            frame = {key: value(key, feature, time, is_last) for key, feature in features}
            dataset.add_frame(frame | {"task": ["push", "lift"][episode == 1 and position > 3]})
            time += 1
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


@functools.cache
def imported(kind, **options):
    path = Path(tempfile.mkdtemp(dir=HOME), f"{kind}.replay")
    with replaydb.open(path) as db:
        db.table().import_dataset(source(kind), **options)
    return path


def load(root, **options):
    from lerobot.datasets import LeRobotDataset

    return LeRobotDataset("local/test", root, **options)


def items(dataset):
    return dataset.__getitems__(range(len(dataset)))


def assert_same(found, expected, tolerances=None, without=()):
    """Of two lists of items. `tolerances` has the largest difference for some keys."""
    assert len(found) == len(expected) > 0
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.keys() == theirs.keys()
        for key in theirs.keys() - set(without):
            if isinstance(theirs[key], torch.Tensor):
                most = (tolerances or {}).get(key, 0)
                place = f"{key} of item {number}: {{}}".format
                torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=most, msg=place)
            else:
                assert ours[key] == theirs[key], (number, key)


def record(table, lengths=(6, 9, 4)):
    """Two interleaved streams, of which the last episode stays open. Gives each episode's steps."""
    episodes = [[] for _ in lengths]
    turns = sorted(
        (position + 7 * (episode // 2), episode, position)
        for episode, length in enumerate(lengths)
        for position in range(length)
    )
    for time, (_, episode, position) in enumerate(turns):
        is_last = position == lengths[episode] - 1
        step = {
            "observation/state": np.array([episode, position, time], np.float64),
            "observation/images/top": picture(time, 48, 64),
            "action": np.float32([time, -time]),
            "reward": np.float32(time / 2),
            "terminated": is_last and episode == 0,
        }
        table.add(step, stream=episode)
        episodes[episode].append(step)
        if is_last and episode == 1:
            table.end_episode(episode, attributes={"task": "wipe"})
    return episodes
