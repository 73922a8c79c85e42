"""Video that stays compressed, against the frames that PyAV decodes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from expected import assert_mentions, either_interface, opened, refusal
from PIL import Image

import replaydb

KEY, CAMERA = "observation.images.top", "observation/images/top"
FPS, LENGTHS = 30, (41, 20, 33)
BT_709 = 1
QUIET_HEVC = "log-level=none:pools=none:"
CODECS = {
    "av1": ("libsvtav1", "yuv420p", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "av1-long": ("libsvtav1", "yuv420p", {"g": "32", "preset": "12", "svtav1-params": "lp=1"}),
    "h264-long": ("libx264", "yuv420p", {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}),
    "h264-open": ("libx264", "yuv420p", {"x264-params": "keyint=6:b-adapt=0:open-gop=1"}),
    "h264-444": ("libx264", "yuv444p", {"g": "5"}),
    "h264-709": ("libx264", "yuv420p", {"g": "5", "colorspace": "bt709"}),
    "hevc-open": ("libx265", "yuv420p", {"x265-params": QUIET_HEVC + "keyint=2:b-adapt=0"}),
    "vp9": ("libvpx-vp9", "yuv420p", {"g": "8", "deadline": "realtime"}),
    "mpeg4": ("mpeg4", "yuv420p", {"g": "12", "bf": "1"}),
}
DEPTH = ("libx265", "gray12le", {"x265-params": QUIET_HEVC + "keyint=2:lossless=1"})


def scene(count, size, seed):
    texture = np.random.default_rng(seed).integers(0, 256, (size[0], size[1] + count, 3), np.uint8)
    return np.stack([texture[:, start : start + size[1]] for start in range(count)])


def write_video(path, frames, codec):
    name, pixels, options = codec
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream(name, FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for frame in frames:
            kind = "rgb24" if frame.ndim == 3 else pixels
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), format=kind)))
        file.mux(stream.encode())


def decoded(path):
    with av.open(str(path)) as file:
        if file.streams.video[0].colorspace == BT_709:
            # PyAV takes every video for BT.601. This is the decoder that LeRobot uses.
            decoders = pytest.importorskip("torchcodec.decoders")
            return decoders.VideoDecoder(str(path), dimension_order="NHWC")[:].numpy()
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def write_dataset(
    folder, codec, *, size=(64, 66), lengths=LENGTHS, frames=None, info=None, fps=FPS
):
    """Version 3, with all episodes in one video, so that they start within groups."""
    total, starts = sum(lengths), np.cumsum([0, *lengths[:-1]])
    video = folder / "videos" / KEY / "file-0.mp4"
    write_video(video, scene(total, size, 0) if frames is None else frames, codec)
    positions = np.concatenate([np.arange(length) for length in lengths])
    steps = {"action": np.arange(total), "timestamp": np.float32(positions / FPS)}
    episodes = {"episode_index": range(len(lengths)), "length": lengths}
    for place in ("data", f"videos/{KEY}"):
        episodes |= {f"{place}/{name}_index": [0] * len(lengths) for name in ("chunk", "file")}
    episodes[f"videos/{KEY}/from_timestamp"] = starts / FPS
    for name, columns in [("data/file-0", steps), ("meta/episodes/file-0", episodes)]:
        (folder / name).parent.mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    described = {
        "codebase_version": "v3.0",
        "fps": fps,
        "robot_type": "arm",
        "data_path": "data/file-{file_index}.parquet",
        "video_path": "videos/{video_key}/file-{file_index}.mp4",
        "features": {KEY: {"dtype": "video", "info": info or {}}},
    }
    (folder / "meta" / "info.json").write_text(json.dumps(described))
    (folder / "meta" / "stats.json").write_text(json.dumps({"action": {"max": [total - 1]}}))
    return video


@pytest.fixture(scope="module")
def long_groups(tmp_path_factory):
    """A dataset of several chunks, and its frames."""
    folder = tmp_path_factory.mktemp("long")
    codec = ("libx264", "yuv420p", {"g": "50", "qp": "4", "preset": "ultrafast", "bf": "2"})
    noise = np.random.default_rng(0).integers(0, 256, (2400, 64, 64, 3), np.uint8)
    return folder, decoded(write_dataset(folder, codec, lengths=[60] * 40, frames=noise))


def assert_shows(table, frames):
    """Each step's action is the number of its frame."""
    batch = table.get(np.random.default_rng(0).permutation(table.ids()))
    assert len(batch["action"]) == len(table) > 0
    np.testing.assert_array_equal(batch[CAMERA], frames[batch["action"]], strict=True)


def shrunk(frames, size):
    return np.stack([Image.fromarray(frame).resize(size[::-1], Image.BILINEAR) for frame in frames])


@pytest.mark.parametrize("codec", CODECS)
def test_frames_are_the_decoders_own_in_any_order_and_by_either_ffmpeg(cli, codec):
    frames = decoded(write_dataset(cli.folder / "source", CODECS[codec]))
    cli.run("import", "source")
    for cache_bytes in (0, None):
        with replaydb.open(cli.db, readonly=True, cache_bytes=cache_bytes) as db:
            table = db.table()
            for step in (*range(20), *range(93, 70, -3)):
                assert np.array_equal(table.get([step])[CAMERA][0], frames[step]), step
            assert_shows(table, frames)
            batch = table.sampler(frame_stack=2, n_step=None, seed=0).sample(50)
            assert np.array_equal(batch["next_" + CAMERA][:, 1], frames[batch["action"] + 1])
    # The command by itself has the system's libraries.
    batch = cli.sample("--batch-size", 200)
    np.testing.assert_allclose(batch[CAMERA].astype(int), frames[batch["action"]], atol=2)


@pytest.mark.parametrize(
    "info",
    [{}, {"video.depth_min": 0.2, "video.depth_max": 3.0, "video.use_log": False}],
    ids=["logarithmic", "linear"],
)
def test_depth_is_in_millimetres(table, tmp_path, info):
    levels = (np.arange(sum(LENGTHS) * 64 * 64) * 7 % 4096).astype(np.uint16).reshape(-1, 64, 64)
    write_dataset(tmp_path / "source", DEPTH, frames=levels, info={"is_depth_map": True, **info})
    table.import_dataset(tmp_path / "source", jpeg_quality=None)
    share = levels / 4095
    metres = 0.2 + 2.8 * share if info else 3.51 * (13.5 / 3.51) ** share - 3.5
    depths = table.get(table.ids())[CAMERA]
    assert (depths.dtype, depths.shape) == (np.uint16, (*levels.shape, 1))
    np.testing.assert_allclose(depths[..., 0], 1000 * metres, atol=0.51)
    halved = table.get(table.ids(), resize={CAMERA: (32, 32)}, channels_first=True)[CAMERA]
    np.testing.assert_array_equal(halved[:, 0], depths[:, 1::2, 1::2, 0])


def test_deep_grey_that_is_not_marked_as_depth_keeps_its_levels(table, tmp_path):
    levels = (np.arange(sum(LENGTHS) * 64 * 64) % 4096).astype(np.uint16).reshape(-1, 64, 64)
    write_dataset(tmp_path / "source", DEPTH, frames=levels)
    assert_mentions(table.import_dataset(tmp_path / "source").sources[0].notes, "12 bits")
    np.testing.assert_array_equal(table.get(table.ids())[CAMERA][..., 0], levels, strict=True)


def test_the_database_is_about_as_large_as_the_video(cli, long_groups):
    folder, frames = long_groups
    cli.run("import", folder)
    video_bytes = sum(path.stat().st_size for path in folder.rglob("*.mp4"))
    assert 8 << 20 < video_bytes < cli.db.stat().st_size < 1.15 * video_bytes
    with opened(cli) as table:
        assert_shows(table, frames)


@pytest.mark.parametrize("remover", ["fifo", "uniform"])
def test_frames_outlive_the_key_frames_that_they_depend_on(cli, long_groups, remover):
    folder, frames = long_groups
    with replaydb.open(cli.db) as db:
        table = db.table(capacity=317, remover=remover)
        table.import_dataset(folder, max_episodes=7)
        db.checkpoint("early")
        table.import_dataset(folder, again=True)
        assert_shows(table, frames)
        db.compact()
        db.backup(cli.folder / "copy.replay")
    cli.run("verify")
    with replaydb.open(cli.folder / "copy.replay", cache_bytes=0) as db:
        assert_shows(db.table(), frames)
        db.restore("early")
        assert_shows(db.table(), frames)


def test_salvage_leaves_out_only_the_episodes_whose_packets_are_damaged(cli, long_groups):
    folder, frames = long_groups
    cli.run("import", folder)
    cli.run("compact")
    file = bytearray(cli.db.read_bytes())
    place = packet_places(folder / "videos" / KEY / "file-0.mp4")[200]
    file[file.index(next(folder.rglob("*.mp4")).read_bytes()[place])] ^= 1
    cli.db.write_bytes(file)
    with opened(cli) as table, pytest.raises(replaydb.CorruptError, match="checksum"):
        table.episode(3)
    cli.run("salvage", "saved.replay")
    with replaydb.open(cli.folder / "saved.replay") as db:
        assert len(db.table()) >= len(frames) - 120
        assert_shows(db.table(), frames)


def test_a_second_import_adds_only_the_new_episodes_though_they_start_within_a_group(cli):
    frames = decoded(write_dataset(cli.folder / "source", CODECS["h264-long"]))
    cli.run("import", "source", "--max-episodes", 1)
    cli.run("import", "source")
    with opened(cli) as table:
        assert [episode.length for episode in table.episodes()] == list(LENGTHS)
        assert_shows(table, frames)


def test_a_table_that_holds_pixels_takes_more_video_as_pixels(cli):
    frames = decoded(write_dataset(cli.folder / "source", CODECS["h264-long"]))
    cli.run("import", "source", "--decode-images")
    cli.run("import", "source", "--again")
    assert b"\0vid" not in cli.db.read_bytes()
    with opened(cli) as table:
        assert len(table) == 2 * len(frames)
        assert_shows(table, frames)


def test_decoded_frames_stay_within_the_budget_while_it_has_room(cli, long_groups):
    folder, frames = long_groups
    cli.run("import", folder)
    for budget, least, most in [(1 << 30, 1, 1.1), (4 << 20, 0.1, (4 << 20) / frames.nbytes)]:
        with replaydb.open(cli.db, readonly=True, cache_bytes=budget) as db:
            before = db.metrics()["cache_bytes"]
            for _ in range(2):
                assert_shows(db.table(), frames)
                used = db.metrics()["cache_bytes"]
                assert least <= (used - before) / frames.nbytes <= most and used <= budget


@either_interface
@pytest.mark.parametrize(("quality", "error"), [(None, 0.5), (100, 9)])
def test_an_import_can_resize(cli, load, long_groups, quality, error):
    folder, frames = long_groups
    size = "24x40" if load.__name__ == "by_command" else {"observation.images": (24, 40)}
    options = {"jpeg_quality": quality} if quality else {}
    load(cli, folder, resize=size, max_episodes=3, **options)
    with opened(cli) as table:
        found = table.get(table.ids())[CAMERA]
    assert np.abs(found.astype(int) - shrunk(frames[:180], (24, 40))).mean() < (error * 2)
    assert (b"JFIF" in cli.db.read_bytes()) == bool(quality)


def test_resizing_what_is_no_image_is_refused(cli, long_groups):
    assert_mentions(
        refusal(cli, long_groups[0], "--resize", "action=8x8"), "no source has an image"
    )
    assert_mentions(refusal(cli, long_groups[0], "--resize", "0x8"), "from 1 to")


def packet_places(video):
    """Each packet's bytes in the file, in the order of the frames."""
    with av.open(str(video)) as file:
        packets = sorted((p for p in file.demux(video=0) if p.size), key=lambda p: p.pts)
        return [slice(packet.pos, packet.pos + packet.size) for packet in packets]


@pytest.mark.parametrize("codec", ["av1", "h264-444", "hevc-open"])
@pytest.mark.parametrize("damage", ["cut", "start", "zeros"])
def test_a_damaged_video_is_named_with_its_episode_and_frame(cli, codec, damage):
    video = write_dataset(cli.folder / "source", CODECS[codec], size=(128, 128))
    file, place = bytearray(video.read_bytes()), packet_places(video)[50]
    if damage == "cut":
        del file[place.start + 5 :]
    elif damage == "start":
        file[place.start : place.start + 4] = b"\xff" * 4
    else:
        file[place.stop - 1100 : place.stop] = bytes(1100)
    video.write_bytes(file)
    assert_mentions(
        refusal(cli, "source"), r"file-0\.mp4: episode 1: frame 50: ", "cut off|damaged"
    )
    assert not cli.db.exists()


def test_damage_that_only_decoding_finds_is_named_when_its_frame_is_read(table, tmp_path):
    video = write_dataset(tmp_path / "source", CODECS["av1"])
    frames, file, place = decoded(video), bytearray(video.read_bytes()), packet_places(video)[50]
    file[place.start + 2 : place.start + 8] = b"\xff" * 6
    video.write_bytes(file)
    table.import_dataset(tmp_path / "source")
    with pytest.raises(replaydb.InvalidInputError, match=r"file-0\.mp4: episode 1, frame 50: "):
        table.get([50])
    np.testing.assert_array_equal(table.get([49, 52])[CAMERA], frames[[49, 52]])


def test_without_a_decoder_everything_but_the_frames_works(cli, monkeypatch):
    write_dataset(cli.folder / "source", CODECS["av1"])
    monkeypatch.setenv("REPLAYDB_FFMPEG_LIBRARIES", str(cli.folder))
    cli.run("import", "source")
    program = """
import replaydb, sys
print(replaydb.open(sys.argv[1]).table().get([7], fields=["action"])["action"])
"""
    assert subprocess.check_output([sys.executable, "-c", program, cli.db]) == b"[7]\n"
    assert_mentions(
        cli.error("sample", "--batch-size", 5, "--out", "batch.npz"), CAMERA, r"replaydb\[video\]"
    )
    cli.run("report", "report.html")
    assert_mentions((cli.folder / "report.html").read_text(), "action", r"replaydb\[video\]")


def test_the_package_decodes_with_the_libraries_of_the_av_wheel_and_does_not_import_it(cli):
    write_dataset(cli.folder / "source", CODECS["av1"])
    cli.run("import", "source")
    program = """
import replaydb, sys
replaydb.open(sys.argv[1], readonly=True).table().get([0])
maps = open("/proc/self/maps")
print("av" in sys.modules, {"av.libs" in line for line in maps if "avcodec" in line})
"""
    assert subprocess.check_output([sys.executable, "-c", program, cli.db]) == b"False {True}\n"


def test_a_datasets_metadata_is_the_tables_attributes_for_as_long_as_it_holds(cli, server):
    write_dataset(cli.folder / "source", CODECS["av1"])
    write_dataset(cli.folder / "other", CODECS["av1"], lengths=[9], fps=31)
    cli.run("import", "source")
    with replaydb.open(cli.db) as db, replaydb.open(cli.folder / "run.replay") as run:
        first = db.table().attributes
        assert (first["fps"], first["robot_type"]) == (FPS, "arm")
        assert json.loads(first["statistics"]) == {"action": {"max": [93]}}
        assert json.loads(first["features"])[KEY]["dtype"] == "video"
        assert run.attach(cli.db).attributes == first
        db.checkpoint("first")
        with pytest.warns(UserWarning, match="fps"):
            db.table().import_dataset(cli.folder / "other")
        assert db.table().attributes.keys() == {"robot_type", "features"}
        db.restore("first")
        db.compact()
    assert server.start().connect().table().attributes == first


FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-2-images.zst"


def test_a_committed_file_with_video_images_and_attributes_reads_as_it_was_written(tmp_path):
    """If this fails, a change has broken old files. `REPLAYDB_WRITE_FIXTURE=1` wrote it."""
    path, count = tmp_path / "images.replay", sum(LENGTHS)
    levels = (np.arange(count)[:, None, None] * 40 + np.zeros((64, 64))).astype(np.uint16)
    grey = (levels // 16).astype(np.uint8)
    if os.environ.get("REPLAYDB_WRITE_FIXTURE"):
        scale = {"video.depth_min": 0, "video.depth_max": 8.19, "video.use_log": False}
        write_dataset(
            tmp_path / "depth", DEPTH, frames=levels, info={"is_depth_map": True, **scale}
        )
        write_dataset(tmp_path / "colour", CODECS["av1"], frames=np.stack([grey] * 3, -1))
        with replaydb.open(path) as db:
            for name in ("depth", "colour"):
                db.table(name).import_dataset(tmp_path / name)
            recorded = db.table(images={"lossy": "jpeg", "exact": "png"})
            recorded.extend({"lossy": grey[:-2], "exact": levels[:-2]})
            db.compact()
            recorded.extend({"lossy": grey[-2:], "exact": levels[-2:]})
        with pa.output_stream(FIXTURE) as file:
            file.write(path.read_bytes())
    path.write_bytes(pa.input_stream(FIXTURE).read())
    assert b"JFIF" in path.read_bytes() and b"IDAT" in path.read_bytes()
    with replaydb.open(path, readonly=True) as db:
        depth, colour, recorded = (table.get(table.ids()) for table in db.tables())
        assert db.table("depth").attributes["robot_type"] == "arm"
    np.testing.assert_array_equal(depth[CAMERA][..., 0], 2 * levels)
    np.testing.assert_allclose(colour[CAMERA][..., 1].astype(int), grey, atol=4)
    np.testing.assert_allclose(recorded["lossy"].astype(int), grey, atol=1)
    np.testing.assert_array_equal(recorded["exact"], levels)
