"""Recordings that were killed, stale descriptions, depth and flags, beside LeRobot's own loader."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from expected import (
    assert_holds,
    assert_mentions,
    copy_of,
    cut_off,
    imported,
    opened,
    refusal,
)
from lerobot_sets import DEPTH, STATE, TOP, camera, items, load, numbers, picture, source
from PIL import Image
from test_lerobot import (
    LOSSY,
    data_files,
    edit_info,
    edit_table,
    either_version,
    expected,
    ffmpeg,
    videos,
    with_column,
)

DEPTH_FIELD = DEPTH.replace(".", "/")


def record(root, features, value, **options):
    """Three episodes of two frames, each in files of its own."""
    from lerobot.datasets import LeRobotDataset

    dataset = LeRobotDataset.create("local/test", 10, features, root=root, **options)
    dataset.meta.update_chunk_settings(None, 1e-6, 1e-6)
    for time in range(6):
        dataset.add_frame(value(time) | {"task": "push"})
        if time % 2:
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    from lerobot.configs import RGBEncoderConfig

    return record(
        tmp_path_factory.mktemp("lerobot") / "recording",
        {STATE: numbers("float32", 2), TOP: camera("video")},
        lambda time: {STATE: np.float32([time, 1]), TOP: picture(time)},
        rgb_encoder=RGBEncoderConfig("h264"),
    )


def stored(cli, field):
    with opened(cli) as table:
        return table.get(table.ids())[field]


def episode_files(root):
    return sorted(root.glob("meta/episodes/*/*.parquet"))


def put_the_index_first_and_cut(video):
    ffmpeg("-i", video, "-c", "copy", "-movflags", "faststart", video.with_name("moved.mp4"))
    video.with_name("moved.mp4").rename(video)
    video.write_bytes(video.read_bytes()[:-9])


@pytest.mark.parametrize(
    "damage",
    [
        [(data_files, cut_off), (videos, cut_off)],
        [(data_files, cut_off)],
        [(videos, cut_off)],
        [(videos, put_the_index_first_and_cut)],
        [(videos, lambda path: path.unlink())],
        [(data_files, lambda path: path.unlink())],
        [(episode_files, cut_off), (data_files, cut_off), (videos, cut_off)],
    ],
    ids=["both", "table", "video", "packet", "no video", "no table", "meta too"],
)
def test_a_killed_recording_names_its_last_file_and_the_option(cli, recording, damage):
    root = shutil.copytree(recording, cli.folder / "killed")
    # A recording that is resumed starts another file of episodes.
    [listed] = episode_files(root)
    pq.write_table(pq.read_table(listed)[2:], listed.with_name("file-001.parquet"))
    edit_table(listed, lambda table: table[:2])
    paths = [files(root)[-1] for files, _ in damage]
    for path, (_, change) in zip(paths, damage, strict=True):
        change(path)
    assert_mentions(refusal(cli, root), str(paths[0].relative_to(root)), "--max-episodes 2 ")
    summary = imported(cli, root, "--max-episodes", 2)
    assert (summary["episodes"], summary["warnings"]) == (2, [])
    assert stored(cli, "observation/state")[:, 0].tolist() == [0, 1, 2, 3]


def test_the_option_leaves_out_all_episodes_of_a_file_that_is_cut(cli):
    root = copy_of(cli, "lerobot-v2")
    cut_off(data_files(root)[3])
    cut_off(videos(root)[2])
    assert_mentions(refusal(cli, root), videos(root)[2].name, "--max-episodes 2 ")
    root = copy_of(cli, "lerobot-v3")
    cut_off(data_files(root)[-1])
    assert_mentions(refusal(cli, root), "--max-episodes 2 ")
    cli.run("import", root, "--max-episodes", 2)
    assert_holds(cli, expected()[:2], LOSSY)


def test_only_the_rows_and_columns_that_are_asked_for_are_read(cli):
    root = copy_of(cli, "lerobot-v3")
    path = data_files(root)[0]
    pq.write_table(pq.read_table(path), path, row_group_size=expected()[0].length)
    groups, data = pq.read_metadata(path), bytearray(path.read_bytes())
    for group in range(groups.num_row_groups):
        for chunk in map(groups.row_group(group).column, range(groups.num_columns)):
            if group > 0 or chunk.path_in_schema.startswith("observation"):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                data[start : start + chunk.total_compressed_size] = bytes(
                    chunk.total_compressed_size
                )
    path.write_bytes(data)
    for other in [*data_files(root)[1:], *videos(root)]:
        other.write_text("not fetched")
    cli.run("import", root, "--max-episodes", 1, "--fields", "action")
    np.testing.assert_array_equal(stored(cli, "action"), expected()[0].fields["action"])


def relist(root, change):
    listed = change(pa.concat_tables(map(pq.read_table, episode_files(root))))
    first, *others = episode_files(root)
    pq.write_table(listed, first)
    for path in others:
        path.unlink()


@pytest.mark.parametrize("indices", [[0, 0, 0], [0, 0, 1], [1, 0, 2], [7, 8, 9]], ids=str)
@pytest.mark.parametrize("most", [None, 2])
def test_stale_file_indices_give_the_episodes_that_lerobot_loads(cli, recording, indices, most):
    root = shutil.copytree(recording, cli.folder / "merged")
    relist(root, lambda listed: with_column(listed, "data/file_index", indices))
    theirs = items(load(root, return_uint8=True))[: most and 2 * most]
    summary = imported(cli, root, *(["--max-episodes", most] if most else []))
    assert_mentions(summary["warnings"], "episode_index")
    np.testing.assert_array_equal(stored(cli, "observation/state"), [i[STATE] for i in theirs])
    frames = np.stack([item[TOP].permute(1, 2, 0) for item in theirs])
    np.testing.assert_allclose(stored(cli, "observation/images/top").astype(int), frames, atol=3)


@pytest.mark.parametrize("total", [2, 9])
def test_stale_totals_lose_no_episode(cli, total):
    root = copy_of(cli, "lerobot-v3")
    edit_info(root, lambda info: info.update(total_episodes=total, total_frames=total))
    relist(root, lambda listed: with_column(listed, "data/file_index", [0] * 4))
    assert_mentions(imported(cli, root)["warnings"], f"counts {total} episodes")
    assert_holds(cli, expected(), LOSSY)


def test_episodes_that_only_the_totals_count(cli, recording):
    root = shutil.copytree(recording, cli.folder / "merged")
    relist(root, lambda listed: listed.slice(0, 2))
    assert_mentions(refusal(cli, root), "file-002", "episode 2", "--exclude", "--max-episodes 2")
    edit_info(root, lambda info: info["features"].pop(TOP))
    cli.run("import", root)
    theirs = [item[STATE] for item in items(load(root))]
    np.testing.assert_array_equal(stored(cli, "observation/state"), theirs)


def test_an_episode_that_nothing_lists_or_counts_is_not_taken_or_lost_silently(cli):
    root = copy_of(cli, "lerobot-v2")
    lines = root / "meta" / "episodes.jsonl"
    lines.write_text("".join(lines.read_text().splitlines(keepends=True)[:3]))
    edit_info(root, lambda info: info.update(total_episodes=3))
    assert_mentions(refusal(cli, root), "episode_000003", "total_episodes", "--max-episodes 3")
    edit_info(root, lambda info: info.update(total_episodes=4))
    cli.run("import", root)
    assert_holds(cli, expected(), LOSSY)


def test_a_file_that_an_earlier_upload_left_is_passed_over(cli):
    root = copy_of(cli, "lerobot-v3")
    last = data_files(root)[-1]
    shutil.copy(last, last.with_name("file-007.parquet"))
    assert_mentions(imported(cli, root)["warnings"], "file-007")
    assert_holds(cli, expected(), LOSSY)


def test_depth_video_has_lerobots_millimetres(cli):
    cli.run("import", source("depth"))
    theirs = np.stack([item[DEPTH][0] for item in items(load(source("depth")))])
    np.testing.assert_allclose(stored(cli, DEPTH_FIELD)[..., 0], theirs, atol=0.501)


def record_depth(cli, dtype, scale):
    features = {DEPTH: camera("image", (64, 96, 1), info={"is_depth_map": True})}

    def frame(time):
        return {DEPTH: picture(time)[..., :1].astype(dtype) * scale}

    return record(cli.folder / "depth", features, frame, use_videos=False)


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 250), ("float32", 0.013)])
def test_depth_as_tiff_has_lerobots_values(cli, dtype, scale):
    root = record_depth(cli, dtype, scale)
    assert pq.read_table(data_files(root)[0])[DEPTH][0]["bytes"].as_py().startswith(b"II*")
    notes = imported(cli, root)["notes"]
    assert any("metres" in note for note in notes) == (dtype == "float32")
    theirs = np.stack([item[DEPTH].permute(1, 2, 0) for item in items(load(root))])
    np.testing.assert_array_equal(stored(cli, DEPTH_FIELD), theirs.astype(dtype), strict=True)


def test_a_tiff_that_is_cut_off_or_of_another_size_is_refused(cli):
    root = record_depth(cli, "uint16", 1)
    path, small = data_files(root)[1], io.BytesIO()
    Image.fromarray(np.zeros((3, 5), "u2")).save(small, "TIFF")
    first, second = pq.read_table(path)[DEPTH].to_pylist()
    for file, cause in [(second["bytes"][:-9], "cut off"), (small.getvalue(), "3, 5")]:
        files = [first, second | {"bytes": file}]
        edit_table(path, lambda table, files=files: with_column(table, DEPTH, files))
        assert_mentions(refusal(cli, root), path.name, "depth", "row 1", cause)


@pytest.mark.parametrize(
    ("column", "options", "ends"),
    [
        ("next.truncated", ["--done", "terminated"], "xxtt"),
        ("truncated", ["--done", "terminated"], "xxtt"),
        ("terminated", ["--done", "terminated"], "tttt"),
        ("terminated", [], "ttxx"),
        ("won", ["--rename", "won=terminated"], "ttxx"),
    ],
)
def test_an_episode_gets_one_flag(cli, column, options, ends):
    """The column is set where episodes 0 and 1 end, and next.done where 0, 2 and 3 do."""
    root = copy_of(cli, "lerobot-v3")
    last_rows = np.cumsum([episode.length for episode in expected()[:2]]) - 1
    for path in data_files(root):
        table = pq.read_table(path)
        flags = np.isin(table["index"].to_numpy(), last_rows)
        pq.write_table(table.append_column(column, pa.array(flags)), path)
    cli.run("import", root, "--fields", f"action,{column}", *options)
    wanted = [{"t": "terminated", "x": "truncated"}[letter] for letter in ends]
    for flag in ("terminated", "truncated"):
        assert stored(cli, flag).sum() == wanted.count(flag)
    with opened(cli) as table:
        assert [episode.end for episode in table.episodes()] == wanted


@either_version
@pytest.mark.parametrize("is_declared", [True, False])
def test_lance_is_refused_by_name(cli, version, is_declared):
    root = copy_of(cli, version)
    shutil.rmtree(root / "data")
    (root / "frames.lance").mkdir()
    edit_info(root, lambda info: info.update({"storage_format": "lance"} if is_declared else {}))
    assert "stored as Lance" in refusal(cli, root)
