"""Frames that arrive as JPEG or PNG stay so on disk, and are read as Pillow's pixels."""

import numpy as np
import pytest
import seeded
from expected import (
    Episode,
    assert_holds,
    assert_values,
    either_interface,
    encoded,
    joined,
    opened,
    pixels,
    refused,
)
from tfrecord import Images, write_rlds

import replaydb


def photos(rows, height=37, width=51, channels=3, seed=0):
    """With noise, so that the pixels do not compress."""
    random = np.random.RandomState(seed)
    frames = seeded.frames(random, rows, height, width)[..., np.arange(channels) % 3]
    frames = (frames + random.randint(-20, 20, frames.shape)).astype(np.uint8)
    return frames[..., 0] if channels == 1 else frames


def write(cli, shape, films):
    """An RLDS episode for each list of images, whose last is the final observation."""
    records = []
    for number, files in enumerate(films):
        action = np.arange(len(files))[::-1]
        steps = {"observation": Images(shape, files), "action": action}
        steps |= seeded.rlds_flags(len(files), terminal=False)
        records.append({"steps": steps, "episode_id": number})
    return write_rlds(cli.folder / "camera", records)


def expected(shape, films):
    episodes = []
    for files in films:
        frames, actions = pixels(files).reshape(-1, *shape), np.arange(len(files) - 1, 0, -1)
        episodes.append(
            Episode(len(actions), "truncated", {"observation": frames, "action": actions})
        )
    return episodes


def jpegs(lengths=(9, 3, 12), **size):
    return [
        [encoded(frame, "JPEG") for frame in photos(rows, seed=rows, **size)] for rows in lengths
    ]


SHAPE = (37, 51, 3)


@pytest.fixture
def episodes(cli):
    cli.run("import", write(cli, SHAPE, jpegs()))
    return expected(SHAPE, jpegs())


@pytest.mark.parametrize("decode", [[], ["--decode-images"]], ids=["kept", "decoded"])
@pytest.mark.parametrize(
    ("format", "channels", "options"),
    [
        ("JPEG", 3, {"subsampling": "4:2:0"}),
        ("JPEG", 3, {"subsampling": "4:2:2"}),
        ("JPEG", 3, {"subsampling": "4:4:4", "quality": 100}),
        ("JPEG", 3, {"progressive": True}),
        ("JPEG", 3, {"restart_marker_blocks": 2, "optimize": True}),
        ("JPEG", 1, {}),
        ("PNG", 1, {}),
        ("PNG", 3, {}),
        ("PNG", 4, {}),
    ],
    ids=str,
)
def test_pixels_are_pillows(cli, format, channels, options, decode):
    shape = (37, 51, channels)
    films = [[encoded(frame, format, **options) for frame in photos(4, *shape)]]
    cli.run("import", write(cli, shape, films), *decode)
    assert_holds(cli, expected(shape, films))


def test_a_field_may_mix_jpeg_and_png(cli):
    films = [[encoded(frame, ["JPEG", "PNG"][row % 2]) for row, frame in enumerate(photos(5))]]
    cli.run("import", write(cli, SHAPE, films))
    assert_holds(cli, expected(SHAPE, films))


@either_interface
def test_the_database_stays_small_unless_images_are_decoded(cli, load):
    shape, films = (120, 160, 3), jpegs([60, 61], height=120, width=160)
    shard = write(cli, shape, films)
    load(cli, shard)
    kept = cli.db.stat().st_blocks * 512
    assert kept < 1.5 * shard.stat().st_size + 2**20
    assert_holds(cli, expected(shape, films))
    cli.db.unlink()
    load(cli, shard, decode_images=True)
    assert cli.db.stat().st_blocks * 512 > 2 * kept


def test_transitions_stacks_and_slices(cli, episodes):
    frames, following = joined(episodes, "observation"), joined(episodes, "next_observation")
    starts = np.repeat([0, 8, 10], [8, 2, 11])
    with opened(cli) as table:
        assert table.schema["observation"] == ("uint8", SHAPE)
        plain = table.sampler(seed=0).sample(100)
        stacked = table.sampler(seed=0, frame_stack=3).sample(100)
        slices = table.sampler(seed=0, slice_length=4).sample(30)
        mean = table.statistics(["observation"])["observation"].mean
    assert_values(plain["observation"], frames[plain.ids], "transition")
    assert_values(plain["next_observation"], following[plain.ids], "transition")

    ids = stacked.ids.astype(int)
    stacks = frames[np.maximum(ids[:, None] + np.arange(-2, 1), starts[ids, None])]
    assert_values(stacked["observation"], stacks, "stack")
    next_stacks = np.concatenate([stacks[:, 1:], following[ids, None]], axis=1)
    assert_values(stacked["next_observation"], next_stacks, "next stack")

    assert_values(slices["observation"], frames[slices.step_ids], "slice")
    assert_values(slices["next_observation"], following[slices.step_ids], "slice")
    np.testing.assert_allclose(mean, frames.mean(0))


def test_pixels_that_are_added_later_come_back_exactly(cli, episodes):
    added = Episode(3, "terminated", {"observation": photos(4), "action": np.arange(3)})
    with replaydb.open(cli.db) as db:
        for row in range(3):
            db.table().add({name: values[row] for name, values in added.batch().items()})
    more = jpegs([5])
    cli.run("import", write(cli, SHAPE, more))
    assert_holds(cli, [*episodes, added, *expected(SHAPE, more)])
    cli.run("verify")


def test_images_join_a_table_that_has_pixels(cli):
    added = Episode(3, "terminated", {"observation": photos(4), "action": np.arange(3)})
    with replaydb.open(cli.db) as db:
        db.table().extend(added.batch())
    cli.run("import", write(cli, SHAPE, jpegs()))
    assert_holds(cli, [added, *expected(SHAPE, jpegs())])


def test_images_can_be_cast(cli):
    cli.run("import", write(cli, SHAPE, jpegs()), "--cast", "observation=float32")
    wanted = expected(SHAPE, jpegs())
    assert_holds(
        cli, [e.having({"observation": e.fields["observation"].astype("f4")}) for e in wanted]
    )


def test_images_that_are_larger_than_their_pixels(cli):
    films = jpegs(height=5, width=6)
    cli.run("import", write(cli, (5, 6, 3), films))
    assert_holds(cli, expected((5, 6, 3), films))


def test_images_survive_compaction(cli, episodes):
    cli.run("compact")
    assert_holds(cli, episodes)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (encoded(photos(1)[0], "JPEG")[:-200], "cut off"),
        (encoded(photos(1)[0], "PNG")[:-200], "cut off"),
        (encoded(photos(1, width=50)[0], "JPEG"), "50"),
        (encoded(photos(1)[0], "BMP"), "JPEG|PNG"),
    ],
    ids=["cut-jpeg", "cut-png", "size", "bmp"],
)
def test_a_wrong_image_is_refused(cli, image, cause):
    films = jpegs()
    shard = write(cli, SHAPE, films)
    with refused(cli, shard, shard.name, "observation", cause):
        films[2][5] = image
        write(cli, SHAPE, films)
