"""Exports in LeRobot's format, as LeRobot and PyAV read them."""

import shutil

import lerobot_sets as sets
import numpy as np
import pytest
import torch
from lerobot_sets import DEPTH, STATE, STILL, TOP, assert_same, imported, items, load, source

import replaydb
from replaydb import InvalidInputError

av = pytest.importorskip("av")
PLACES = ["index", "frame_index", "episode_index", "timestamp"]


def export(path, folder, **options):
    with replaydb.open(path, readonly=True) as db:
        return db.table().export(folder, format="lerobot", **options)


def videos(root):
    return sorted(root.rglob("*.mp4"))


def packets(root):
    found = []
    for file in videos(root):
        with av.open(file) as video:
            own = [packet for packet in video.demux() if packet.size]
            found += [(bytes(p), p.pts * p.time_base, p.is_keyframe) for p in own]
    return found


def planes(root):
    [file] = videos(root)
    with av.open(file) as video:
        return np.stack([frame.to_ndarray() for frame in video.decode()])


@pytest.mark.parametrize("kind", ["av1", "h264", "depth", "images"])
def test_lerobot_reads_an_export_as_it_reads_the_source(tmp_path, kind):
    summary = export(imported(kind), tmp_path / "out")
    assert (summary.steps, summary.episodes, summary.notes) == (28, 3, [])
    ours, theirs = (
        load(root, delta_timestamps={"action": [0, 0.3]})
        for root in (tmp_path / "out", source(kind))
    )
    assert_same(items(ours), items(theirs))
    assert list(ours.features.items()) == list(theirs.features.items())
    np.testing.assert_equal(ours.meta.stats, theirs.meta.stats)
    assert (ours.fps, ours.meta.robot_type) == (10, "arm")
    assert packets(tmp_path / "out") == packets(source(kind))


@pytest.mark.parametrize("kind", ["h264", "depth", "open"])
def test_the_sources_have_frames_out_of_order(kind):
    times, keys = zip(*[packet[1:] for packet in packets(source(kind))], strict=True)
    assert list(times) != sorted(times)
    is_open = any(key and a > b for key, a, b in zip(keys, times, times[1:], strict=False))
    assert is_open == (kind != "h264")


@pytest.mark.parametrize("capacity", [None, 17])
def test_long_open_groups_are_copied(table, tmp_path, capacity):
    """LeRobot cannot seek in these, even where it has written them."""
    table = table.database.table("ring", capacity=capacity)
    table.import_dataset(source("open"))
    table.export(tmp_path / "out", format="lerobot")
    first = load(tmp_path / "out").meta.episodes[0][f"videos/{DEPTH}/from_timestamp"]
    expected = planes(source("open"))[-len(table) :]
    np.testing.assert_array_equal(planes(tmp_path / "out")[round(first * 10) :], expected)


@pytest.mark.parametrize(
    "kind, capacity", [("av1", 23), ("h264", 17), ("depth", 24), ("depth", 17)]
)
def test_a_table_whose_oldest_steps_were_evicted(db, tmp_path, kind, capacity):
    table = db.table(capacity=capacity)
    table.import_dataset(source(kind))
    notes = table.export(tmp_path / "out", format="lerobot").notes
    assert "1 episode has lost earlier steps" in notes
    ours, expected = load(tmp_path / "out"), items(load(source(kind)))[-capacity:]
    assert_same(items(ours), expected, without=PLACES)
    assert [ours[0][key] for key in PLACES] == [0] * 4
    assert {p[0] for p in packets(tmp_path / "out")} <= {p[0] for p in packets(source(kind))}
    actions = np.stack([item["action"] for item in expected])
    np.testing.assert_allclose(ours.meta.stats["action"]["mean"], actions.mean(0), rtol=1e-5)


def test_the_command_exports_the_first_episodes_of_an_import(cli):
    cli.run("import", source("h264"), "--max-episodes", 2)
    cli.run("export", "out", "--format", "lerobot")
    assert_same(items(load(cli.folder / "out")), items(load(source("h264"), episodes=[0, 1])))
    assert packets(cli.folder / "out") == packets(source("h264"))[:19]


def test_another_frame_rate_keeps_the_frames_and_does_not_drift(tmp_path):
    export(imported("h264"), tmp_path / "out", fps=30000 / 1001)
    assert_same(items(load(tmp_path / "out")), items(load(source("h264"))), without=["timestamp"])
    times = sorted(packet[1] * 30000 / 1001 for packet in packets(tmp_path / "out"))
    assert times == list(range(28))


def test_a_recorded_table(db, tmp_path):
    table = db.table(images={"observation/images/top": "png"})
    episodes = sets.record(table)
    with pytest.raises(InvalidInputError, match="--fps"):
        table.export(tmp_path / "out", format="lerobot")
    assert table.export(tmp_path / "out", format="lerobot", fps=5).notes == []
    found = items(load(tmp_path / "out"))
    places = [(n, p, step) for n, steps in enumerate(episodes) for p, step in enumerate(steps)]
    for item, (number, position, step) in zip(found, places, strict=True):
        pixels = (item[TOP] * 255).round().permute(1, 2, 0)
        np.testing.assert_array_equal(pixels, step["observation/images/top"])
        np.testing.assert_array_equal(item[STATE], step["observation/state"])
        np.testing.assert_array_equal(item["action"], step["action"])
        assert (item["next.reward"], item["next.done"]) == (step["reward"], step["terminated"])
        assert (item["episode_index"], item["frame_index"]) == (number, position)
        assert (item["timestamp"], item["task"]) == (position / 5, "wipe" * (number == 1))


def test_what_lerobot_has_no_place_for_is_named(table, tmp_path):
    grid, depth = np.arange(48.0).reshape(2, 2, 3, 4), np.full((2, 4, 6, 1), 40000, np.uint16)
    table.extend({"grid": grid, "depth": depth, "text": ["é", ""], "blob": [b"1", b"2"]})
    [note] = table.export(tmp_path / "out", format="lerobot", fps=1).notes
    assert '"blob" is left out' in note
    first, second = items(load(tmp_path / "out", depth_output_unit="m"))
    assert (first["text"], second["text"], second["grid"].tolist()) == ("é", "", grid[1].tolist())
    assert torch.equal(first["depth"], torch.full((1, 4, 6), 40.0))


def test_video_that_cannot_be_copied_becomes_images_with_a_note(table, tmp_path):
    step = {"observation/images/top": sets.picture(0), "action": np.float32([1, 2])}
    table.import_dataset(source("h264"), fields=list(step))
    table.add(step)
    [note] = table.export(tmp_path / "out", format="lerobot").notes
    assert "PNG images, since not all of its frames are video" in note
    assert not videos(tmp_path / "out")
    frames = [item[TOP] for item in items(load(tmp_path / "out"))]
    assert torch.equal(
        torch.stack(frames[:-1]), torch.stack([i[TOP] for i in load(source("h264"))])
    )
    assert torch.equal(frames[-1], torch.from_numpy(sets.picture(0)).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("kind", ["av1", "h264", "depth", "open", "images"])
def test_importing_an_export_gives_the_table_back(table, tmp_path, kind):
    export(imported(kind), tmp_path / "out")
    assert table.import_dataset(tmp_path / "out").sources[0].warnings == []
    with replaydb.open(imported(kind), readonly=True) as db:
        first = db.table()
        assert table.schema == first.schema
        np.testing.assert_equal(dict(table.get(table.ids())), dict(first.get(first.ids())))
        assert [e.length for e in table.episodes()] == sets.LENGTHS


def test_an_export_replaces_only_an_earlier_one(tmp_path):
    out = tmp_path / "out"
    export(imported("av1"), out)
    export(imported("images"), out)
    assert load(out).meta.camera_keys == [STILL] and not videos(out)

    recorded = shutil.copytree(source("h264"), tmp_path / "recorded")
    with pytest.raises(InvalidInputError, match="overwrite"):
        export(imported("images"), recorded)
    assert packets(recorded) == packets(source("h264"))
    export(imported("images"), recorded, overwrite=True)
    assert not videos(recorded)

    (out / "notes.txt").write_text("mine")
    with pytest.raises(InvalidInputError, match="choose another folder"):
        export(imported("av1"), out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "recorded"]
