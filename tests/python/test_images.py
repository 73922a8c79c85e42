"""Recording frames as files, resizing them, and their statistics, against Pillow and NumPy."""

import io

import numpy as np
import pytest
from PIL import Image

import replaydb

pytestmark = pytest.mark.also_served


def frames(count, shape=(48, 64, 3), dtype=np.uint8):
    """Smooth, so that JPEG keeps them close."""
    seeds = np.random.default_rng(0).uniform(0, 6, (count, 1, 1, *shape[2:]))
    rows, columns = (
        axis.reshape(*shape[:2], *[1] * len(shape[2:])) for axis in np.indices(shape[:2])
    )
    waves = np.sin(rows / 9 + seeds) * np.cos(columns / 7 - seeds)
    return ((waves + 1) / 2 * np.iinfo(dtype).max).astype(dtype)


def as_file(frame, format, **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, format, **options)
    return file.getvalue()


def resized(all_frames, height, width):
    flat = all_frames.reshape(-1, *all_frames.shape[-3:])
    small = [Image.fromarray(frame).resize((width, height), Image.BILINEAR) for frame in flat]
    return np.stack(small).reshape(*all_frames.shape[:-3], height, width, -1)


def record(table, given):
    for step, (frame, following) in enumerate(zip(given, given[1:], strict=False)):
        step = {"action": step, "truncated": step % 50 == 49}
        table.add(
            {"observation": {"camera": frame}, "next_observation": {"camera": following}, **step}
        )


@pytest.mark.embedded_only
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((48, 64, 3), np.uint8),
        ((48, 64), np.uint8),
        ((9, 7, 4), np.uint8),
        ((48, 64, 1), np.uint16),
    ],
)
def test_png_keeps_every_bit(db, shape, dtype):
    given, table = frames(61, shape, dtype), db.table(images={"observation": "png"})
    record(table, given)
    db.compact()
    assert b"IDAT" in db.path.read_bytes() or given[0].nbytes < 1000
    batch = table.get(table.ids())
    np.testing.assert_array_equal(batch["observation/camera"], given[:-1], strict=True)
    np.testing.assert_array_equal(batch["next_observation/camera"], given[1:], strict=True)


@pytest.mark.embedded_only
@pytest.mark.parametrize("shape", [(96, 128, 3), (192, 192)])
def test_jpeg_is_small_and_reads_the_same_before_and_after_it_is_written(db, shape):
    given, table = frames(501, shape), db.table(images={"observation/camera": "jpeg"})
    record(table, given[:4])
    early = table.get(table.ids())
    table.clear()
    record(table, given)
    db.compact()
    pillows = sum(len(as_file(frame, "JPEG", quality=90)) for frame in given)
    assert db.path.stat().st_size < 1.75 * pillows < given.nbytes / 2
    path = db.path
    db.close()
    with replaydb.open(path) as again:
        batch = again.table().get(again.table().ids())
        with pytest.raises(replaydb.InvalidInputError, match="images"):
            again.table(images={"observation/camera": "png"})
    for name, wanted in [
        ("observation/camera", given[:-1]),
        ("next_observation/camera", given[1:]),
    ]:
        np.testing.assert_array_equal(batch[name][:3], early[name])
        assert 0 < np.abs(batch[name].astype(int) - wanted).mean() < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_files_are_stored_as_they_are_given_even_as_the_first_write(db, format):
    files = [as_file(frame, format) for frame in frames(6)]
    table = db.table(images={"observation": "jpeg"})
    record(table, files[:4])
    table.extend({"observation/camera": files[3:], "action": [3, 4, 5]})
    wanted = np.stack([Image.open(io.BytesIO(file)) for file in files])
    np.testing.assert_array_equal(table.get(table.ids())["observation/camera"], wanted, strict=True)
    for file, cause in [
        (files[0][:-20], "cut off"),
        (b"\0vid" + bytes(20), "neither JPEG nor PNG"),
        (as_file(frames(1, (8, 8, 3))[0], format), r"\[8, 8, 3\]"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=f"observation/camera.*{cause}"):
            table.add({"observation/camera": file, "action": 6})
    assert len(table) == 6


@pytest.mark.parametrize(
    ("options", "frame", "cause"),
    [
        ({"images": {"camera": "jpeg"}}, np.zeros((3, 48, 64), np.uint8), "1 or 3 channels"),
        ({"images": {"camera": "png"}}, np.zeros((48, 64, 3), np.float32), "uint8 or uint16"),
        ({"images": {"kamera": "png"}}, np.zeros((48, 64, 3), np.uint8), "kamera"),
        ({"images": {"camera": "gif"}}, np.zeros((48, 64, 3), np.uint8), "jpeg"),
        ({"images": {"camera": "png"}, "mutable": ["camera"]}, frames(1)[0], "mutable"),
    ],
)
def test_what_cannot_be_such_images_is_refused(db, options, frame, cause):
    with pytest.raises(replaydb.InvalidInputError, match=cause):
        db.table(**options).add({"camera": frame})


@pytest.mark.embedded_only
def test_the_setting_outlives_a_table_without_steps_and_applies_to_imports(db, tmp_path):
    given, path = frames(600), db.path
    np.savez(
        tmp_path / "d.npz",
        observations=given,
        actions=[0] * 600,
        rewards=[0] * 600,
        terminals=[0] * 600,
    )
    db.table(images={"observation": "jpeg"})
    db.close()
    with replaydb.open(path) as again:
        again.table().import_dataset(tmp_path / "d.npz")
        found = again.table().get(again.table().ids())["observation"]
    assert 0 < np.abs(found.astype(int) - given).mean() < 3


@pytest.mark.parametrize("images", [None, {"observation": "png"}])
def test_a_sampler_resizes_stacks_and_next_values_and_puts_channels_first(db, images):
    given = np.random.default_rng(0).integers(0, 256, (61, 48, 64, 3), np.uint8)
    table = db.table(images=images)
    record(table, given)
    options = {"frame_stack": 2, "frame_pad": "zero", "seed": 0}
    plain = table.sampler(**options).sample(200)
    assert not plain["observation/camera"].any(axis=(2, 3, 4)).all()
    for size, channels_first in [((20, 30), False), ((96, 33), True), (None, True)]:
        resize = size and {"observation": size}
        sampler = table.sampler(resize=resize, channels_first=channels_first, **options)
        batch = sampler.sample(200)
        for name in ("observation/camera", "next_observation/camera"):
            wanted = resized(plain[name], *size) if size else plain[name]
            wanted = np.moveaxis(wanted, -1, -3) if channels_first else wanted
            assert batch[name].shape == wanted.shape
            np.testing.assert_allclose(batch[name].astype(int), wanted, atol=1 if size else 0)


def test_options_for_images_that_apply_to_none_are_refused(table):
    table.add(
        {"observation": np.zeros((5, 6, 7), np.uint8), "action": np.zeros((4, 4, 2), np.float32)}
    )
    for options, cause in [
        ({"resize": {"observation": (2, 2)}}, "no image"),
        ({"resize": {"camera": (2, 2)}}, "camera"),
        ({"resize": {"action": (0, 2)}}, "from 1 to"),
        ({"resize": {"action": 2}}, "height, width"),
        ({"channels_first": True}, "channels_first has no effect"),
    ]:
        with pytest.raises(replaydb.InvalidInputError, match=cause):
            table.get([0], **options)
    assert table.get([0], resize={"action": (2, 3)}, channels_first=True)["action"].shape == (
        1,
        2,
        2,
        3,
    )


def test_get_has_windows_whose_padding_is_only_for_what_lies_outside_the_episode(db):
    table = db.table(capacity=8)
    table.extend({"action": np.arange(10), "truncated": np.arange(10) == 5})
    batch = table.get([4, 6], windows={"action": [-1, 0, 2]})
    assert batch["action"].tolist() == [[3, 4, 5], [6, 6, 8]]
    assert batch.masks["action"].tolist() == [[True, True, False], [False, True, True]]
    assert table.get([5], windows={"action": [1]}, window_pad="zero")["action"].tolist() == [[0]]
    for step in (2, 8):
        with pytest.raises(replaydb.NotFoundError, match="removed, or is still to come"):
            table.get([step], windows={"action": [-1, 0, 2]})


def test_quantiles_are_numpys(table):
    values = np.random.default_rng(0).normal(size=(3000, 2, 3)).astype(np.float32)
    values[7, 1, 2], shares = np.nan, [0.0, 0.01, 0.5, 0.99, 1.0]
    table.extend({"state": values, "truncated": np.arange(3000) == 999})
    for episodes, rows in [(None, values), ([1], values[1000:])]:
        found = table.statistics(quantiles=shares, episodes=episodes)["state"].quantiles
        assert list(found) == shares
        np.testing.assert_allclose(
            list(found.values()), np.quantile(np.float64(rows), shares, axis=0)
        )
    with pytest.raises(replaydb.InvalidInputError, match="from 0 to 1"):
        table.statistics(quantiles=[50])


@pytest.mark.embedded_only
def test_quantiles_of_more_numbers_than_are_kept_come_from_all_over_the_table(table):
    table.extend({"ramp": np.arange(200_000, dtype=np.float32).repeat(30).reshape(-1, 30)})
    found = table.statistics(quantiles=[0.1, 0.9])["ramp"].quantiles
    np.testing.assert_allclose([found[0.1][0], found[0.9][29]], [20_000, 180_000], atol=600)


@pytest.mark.parametrize(
    ("count", "shape", "error"), [(40, (48, 64, 3), 1e-9), (700, (130, 130, 3), 1.5)]
)
def test_figures_by_channel_are_exact_for_few_frames_and_close_for_many(table, count, shape, error):
    given = (
        frames(count, shape) // np.uint8([1, 2, 4]) // 2
        + np.uint8(np.arange(count) / 6)[:, None, None, None]
    )
    table.extend({"camera": given, "action": np.arange(count)})
    found = table.statistics(by_channel=True, quantiles=[0.1])
    camera, pixels = found["camera"], given.reshape(-1, 3)
    assert (list(found), camera.count, found["action"].count) == (
        ["camera", "action"],
        min(count, 512),
        count,
    )
    np.testing.assert_allclose(camera.mean, pixels.mean(0), atol=error)
    np.testing.assert_allclose(camera.std, pixels.std(0), atol=error)
    np.testing.assert_allclose(camera.quantiles[0.1], np.quantile(pixels, 0.1, axis=0), atol=error)
    if count > 100:
        with pytest.raises(replaydb.InvalidInputError, match="by_channel"):
            table.statistics(quantiles=[0.1])
