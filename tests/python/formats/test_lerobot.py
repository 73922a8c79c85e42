"""Datasets that LeRobot wrote, and variations on them."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seeded
from expected import (
    FIXTURES,
    Episode,
    assert_holds,
    assert_mentions,
    copy_of,
    cut_off,
    either_interface,
    imported,
    joined,
    opened,
    refused,
)

TOP, WRIST = "observation/images/top", "observation/images/wrist"
# Any two frames are further apart than twice this.
LOSSY = {TOP: 5}
either_version = pytest.mark.parametrize("version", ["lerobot-v2", "lerobot-v3"])


def expected():
    episodes, start = [], 0
    for number, columns in enumerate(seeded.lerobot()):
        rows = np.arange(len(columns["action"]))
        fields = {
            name.removeprefix("next.").replace(".", "/"): values[:, 0]
            if "next." in name
            else values
            for name, values in columns.items()
        }
        fields["timestamp"] = (rows / seeded.FPS).astype(np.float32)
        fields["frame_index"], fields["index"] = rows, start + rows
        fields["task_index"] = np.array([seeded.TASKS.index(task) for task in columns["task"]])
        attributes = {"episode_index": number, "task": columns["task"][0]}
        episodes.append(Episode(len(rows), "truncated", fields, attributes))
        start += len(rows)
    return episodes


def data_files(source):
    return sorted(source.glob("data/*/*.parquet"))


def videos(source):
    return sorted(source.rglob("*.mp4"))


def ffmpeg(*arguments, input=None):
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=input or b"", stdout=subprocess.PIPE, check=True).stdout


def write_video(path, frames, fps=seeded.FPS):
    """H.264 with B-frames, which are stored out of order."""
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{frames.shape[2]}x{frames.shape[1]}"]
    codec = ["-c:v", "libx264", "-crf", 12, "-x264-params", "bframes=2:b-adapt=0:scenecut=0"]
    ffmpeg(*raw, "-r", fps, "-i", "-", *codec, "-pix_fmt", "yuv420p", path, input=frames.tobytes())


def edit_table(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def with_column(table, name, values):
    return table.set_column(table.schema.get_field_index(name), name, pa.array(values))


def edit_info(source, change):
    path = source / "meta" / "info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


@either_version
def test_columns_images_tasks_and_videos(cli, version):
    summary = imported(cli, FIXTURES / version)
    assert (summary["format"], summary["episodes"], summary["steps"]) == ("lerobot", 4, 18)
    assert summary["mapping"]["reward"] == "next.reward"
    assert summary["mapping"][TOP] == "observation.images.top"
    assert summary["warnings"] == []
    assert_mentions(summary["notes"], "truncated")
    assert_holds(cli, expected(), LOSSY)


@either_version
def test_video_frames_are_the_ones_that_ffmpeg_shows(cli, version):
    cli.run("import", FIXTURES / version)
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    shown = b"".join(ffmpeg("-i", video, *raw) for video in videos(FIXTURES / version))
    with opened(cli) as table:
        frames = table.get(table.ids())[TOP]
    np.testing.assert_allclose(frames.ravel().astype(int), np.frombuffer(shown, np.uint8), atol=3)


@either_version
@pytest.mark.parametrize("rate", [1, 2])
def test_each_row_gets_the_frame_at_its_timestamp(cli, version, rate):
    source, episodes = copy_of(cli, version), expected()
    each = len(episodes) // len(videos(source))
    for number, video in enumerate(videos(source)):
        frames = joined(episodes[number * each :][:each], TOP).repeat(rate, axis=0)
        between_rows = np.arange(len(frames)) % rate > 0
        frames[between_rows] = 0
        write_video(video, frames, rate * seeded.FPS)
    cli.run("import", source)
    assert_holds(cli, episodes, LOSSY)


def test_uneven_timestamps_repeat_and_skip_frames(cli):
    source, episodes = copy_of(cli, "lerobot-v2"), expected()
    times = np.array([0.0, 0.04, 0.16, 0.24, 0.39], np.float32)
    edit_table(data_files(source)[0], lambda table: with_column(table, "timestamp", times))
    nearest = episodes[0].fields[TOP][[0, 0, 2, 2, 4]]
    episodes[0] = episodes[0].having({"timestamp": times, TOP: nearest})
    cli.run("import", source)
    assert_holds(cli, episodes, LOSSY)


@either_interface
def test_done_can_mean_terminated(cli, load):
    load(cli, FIXTURES / "lerobot-v3", done="terminated")
    ends = ["terminated", "truncated", "terminated", "terminated"]
    assert_holds(cli, [replace(e, end=end) for e, end in zip(expected(), ends, strict=True)], LOSSY)


@either_interface
def test_video_frames_can_be_stored_as_jpeg(cli, load):
    errors = []
    for quality in (95, 5):
        cli.db.unlink(missing_ok=True)
        load(cli, FIXTURES / "lerobot-v3", jpeg_quality=quality)
        assert_holds(cli, expected(), LOSSY if quality == 95 else {TOP: 20})
        with opened(cli) as table:
            frames = table.get(table.ids())[TOP]
        errors.append(np.abs(frames.astype(int) - joined(expected(), TOP)).mean())
    assert errors[1] > 2 * errors[0]


@either_version
def test_a_camera_without_files_is_left_out_with_a_warning(cli, version):
    source = copy_of(cli, version)
    shutil.rmtree(source / "videos")
    done = cli.run("import", source, "--json")
    assert_mentions(json.loads(done.stdout)["sources"][0]["warnings"], "observation.images.top")
    assert_mentions(done.stderr, "observation.images.top")
    assert_holds(cli, [episode.without(TOP) for episode in expected()])


def test_a_third_partys_export(cli):
    """It has no frame_index, lists of any length, wrong totals and a wrong template."""
    source = copy_of(cli, "lerobot-v2")

    def loosen(table):
        actions = pa.array(table["action"].to_pylist(), pa.list_(pa.float32()))
        table = with_column(table, "action", actions).drop_columns("frame_index")
        return table.replace_schema_metadata()

    def misdescribe(info):
        del info["features"]["frame_index"]
        info.update(codebase_version="v2.0", total_videos=99, splits={"train": "0:100"})
        for template in ("data_path", "video_path"):
            info[template] = info[template].replace("episode_chunk", "episode_index")

    for path in data_files(source):
        edit_table(path, loosen)
    edit_info(source, misdescribe)
    cli.run("import", source)
    assert_holds(cli, [episode.without("frame_index") for episode in expected()], LOSSY)


@either_version
def test_cameras_that_are_declared_with_their_channels_first(cli, version):
    """LeRobot accepts either order, and the files are the same."""

    def turn(info):
        for camera in ("top", "wrist"):
            feature = info["features"][f"observation.images.{camera}"]
            for key in ("shape", "names"):
                feature[key].insert(0, feature[key].pop())

    source = copy_of(cli, version)
    edit_info(source, turn)
    cli.run("import", source)
    assert_holds(cli, expected(), LOSSY)


def test_episodes_in_several_chunk_folders(cli):
    source = copy_of(cli, "lerobot-v2")
    edit_info(source, lambda info: info.update(chunks_size=3))
    for path in list(source.rglob("episode_000003.*")):
        moved = source / str(path.relative_to(source)).replace("chunk-000", "chunk-001")
        moved.parent.mkdir(parents=True)
        path.rename(moved)
    cli.run("import", source)
    assert_holds(cli, expected(), LOSSY)


def test_tasks_in_a_column_of_that_name(cli):
    source = copy_of(cli, "lerobot-v3")
    tasks = pa.table({"task_index": [1, 0], "task": seeded.TASKS[::-1]})
    pq.write_table(tasks, source / "meta" / "tasks.parquet")
    cli.run("import", source)
    assert_holds(cli, expected(), LOSSY)


def leave_a_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


def drop_a_row(path):
    edit_table(path, lambda table: table.slice(0, len(table) - 1))


def shorten_an_action(path):
    def shorten(table):
        actions = [*table["action"].to_pylist()[:-1], [0.0]]
        return with_column(table, "action", pa.array(actions, pa.list_(pa.float32())))

    edit_table(path, shorten)


def drop_a_column(path):
    edit_table(path, lambda table: table.drop_columns("action"))


def remove(path):
    path.unlink()


def leave_one_frame(path):
    write_video(path, np.zeros((1, 64, 96, 3), np.uint8))


def change_the_size(path):
    write_video(path, np.zeros((9, 32, 48, 3), np.uint8))


@either_version
@pytest.mark.parametrize(
    ("files", "damage", "cause"),
    [
        (data_files, cut_off, "cut off"),
        (data_files, remove, "missing|no such|not found"),
        (data_files, leave_a_pointer, "LFS"),
        (data_files, drop_a_row, "rows|frames|length"),
        (data_files, drop_a_column, "action"),
        (data_files, shorten_an_action, "action"),
        (videos, cut_off, "cut off"),
        (videos, remove, "missing|no such|not found"),
        (videos, leave_a_pointer, "LFS"),
        (videos, leave_one_frame, "frame"),
        (videos, change_the_size, r"\b48|48\b"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_damaged_file_is_refused(cli, version, files, damage, cause):
    source = copy_of(cli, version)
    path = files(source)[-1]
    with refused(cli, source, path.name, cause):
        damage(path)


@pytest.mark.parametrize(
    "name",
    [
        "lerobot-v2/meta/info.json",
        "lerobot-v2/meta/episodes.jsonl",
        "lerobot-v2/meta/tasks.jsonl",
        "lerobot-v3/meta/tasks.parquet",
        "lerobot-v3/meta/episodes/chunk-000/file-000.parquet",
    ],
)
def test_a_cut_off_description_is_refused(cli, tmp_path, name):
    with refused(cli, copy_of(cli, name.split("/")[0]), (tmp_path / name).name):
        cut_off(tmp_path / name)
