"""diffusion_policy's replay buffers, as zarr writes them."""

import json
import shutil

import numcodecs
import numpy as np
import pytest
import seeded
import zarr
from expected import Episode, assert_holds, cut_off, imported, refused
from numcodecs import Blosc

ENDS = np.array([7, 8, 58, 101])
NAMES = {"action": "action", "reward": "reward", "obs": "observation"}
LZ4 = Blosc("lz4", 5, Blosc.NOSHUFFLE)
BITS = Blosc("zstd", 5, Blosc.BITSHUFFLE)


def arrays():
    """Rounded, since Blosc copies what it cannot compress."""
    random, rows = np.random.RandomState(0), ENDS[-1]
    return {
        "action": seeded.floats(random, rows, 2).round(1),
        "state": random.randint(0, 4, (rows, 5)).astype(np.float64),
        "img": seeded.frames(random, rows, 9, 7),
        "keypoint": random.randint(0, 9, (rows, 9, 3)).astype(">i2"),
        "n_contacts": random.rand(rows, 1) < 0.5,
    }


def write(cli, data, compressor=LZ4, chunks=lambda shape: (13, *shape[1:]), ends=ENDS, **options):
    path = cli.folder / "replay.zarr"
    root = zarr.open_group(path, "w")
    root.create_group("meta").array("episode_ends", ends, compressor=None)
    group = root.create_group("data")
    for key, values in data.items():
        group.array(key, values, chunks=chunks(values.shape), compressor=compressor, **options)
    return path


def expected(data, ends=ENDS):
    fields = {
        NAMES.get(key, f"observation/{key}"): values.astype(values.dtype.newbyteorder("="))
        for key, values in data.items()
    }
    whole = Episode(ends[-1], "truncated", fields)
    return [whole.between(a, b, "truncated") for a, b in zip([0, *ends], ends, strict=False)]


def edit_array(path, key, **changes):
    description = path / "data" / key / ".zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | changes))


@pytest.mark.parametrize(
    "compressor",
    [
        None,
        LZ4,
        BITS,
        Blosc("lz4", 5, Blosc.SHUFFLE),
        Blosc("lz4", 5, Blosc.BITSHUFFLE),
        Blosc("zstd", 0, Blosc.BITSHUFFLE),
        Blosc("zlib", 5, Blosc.SHUFFLE),
        Blosc("blosclz", 5, Blosc.SHUFFLE),
        numcodecs.Zstd(),
        numcodecs.Zlib(),
        numcodecs.GZip(),
    ],
    ids=str,
)
def test_each_compressor(cli, compressor):
    summary = imported(cli, write(cli, arrays(), compressor))
    assert (summary["format"], summary["episodes"]) == ("zarr", 4)
    assert summary["mapping"]["observation/state"].endswith("state")
    assert_holds(cli, expected(arrays()))


@pytest.mark.parametrize("shuffle", [Blosc.SHUFFLE, Blosc.BITSHUFFLE])
@pytest.mark.parametrize("codec", ["lz4", "zstd", "blosclz"])
@pytest.mark.parametrize("rows", [4096, 4099])
def test_chunks_of_several_blocks_with_a_remainder(cli, shuffle, codec, rows):
    """Bit shuffle works on eight elements at a time, and a chunk's last block is short."""
    random, ends = np.random.RandomState(0), np.array([5000])
    data = {kind: random.randint(0, 9, (5000, 21)).astype(kind) for kind in ("u1", "f4", "f8")}
    data["action"] = data["f4"][:, :3]
    compressor = Blosc(codec, 1, shuffle, blocksize=1000)
    cli.run("import", write(cli, data, compressor, lambda shape: (rows, shape[1]), ends))
    assert_holds(cli, expected(data, ends))


def test_blosclz_copies_long_runs_and_from_far_back(cli):
    noise = np.random.RandomState(0).randint(0, 256, 9000).astype("u1")
    rows = np.concatenate([noise, np.zeros(1000, "u1"), noise, noise[:5].repeat(200)])
    data, ends = {"action": np.stack([rows, rows[::-1]])}, np.array([2])
    path = write(cli, data, Blosc("blosclz", 9, 0), lambda shape: shape, ends)
    assert (path / "data" / "action" / "0.0").stat().st_size < 30_000
    cli.run("import", path)
    assert_holds(cli, expected(data, ends))


@pytest.mark.parametrize("options", [{}, {"order": "F"}, {"dimension_separator": "/"}], ids=str)
def test_chunks_that_divide_every_axis(cli, options):
    path = write(cli, arrays(), BITS, lambda shape: (40, 4, 2, 2)[: len(shape)], **options)
    cli.run("import", path)
    assert_holds(cli, expected(arrays()))


@pytest.mark.parametrize("maker", ["zarr", "archiver"])
def test_a_zip(cli, tmp_path, maker):
    path = write(cli, arrays(), BITS)
    if maker == "zarr":
        with zarr.ZipStore(tmp_path / "replay.zarr.zip", mode="w") as store:
            zarr.copy_store(zarr.DirectoryStore(path), store)
    else:
        shutil.make_archive(path, "zip", tmp_path, path.name)
    shutil.rmtree(path)
    assert imported(cli, tmp_path)["format"] == "zarr"
    assert_holds(cli, expected(arrays()))


def test_obs_and_reward(cli):
    data = {"obs": arrays()["state"], "action": arrays()["action"], "reward": np.arange(101.0)}
    cli.run("import", write(cli, data))
    assert_holds(cli, expected(data))


@pytest.mark.parametrize("fill", [0, 2.5, np.nan])
def test_a_missing_chunk_holds_the_fill_value(cli, fill):
    data = {key: arrays()[key] for key in ("action", "state")}
    data["state"][13:26] = fill
    path = write(cli, data, fill_value=fill, write_empty_chunks=False)
    assert not (path / "data" / "state" / "1.0").exists()
    cli.run("import", path)
    assert_holds(cli, expected(data))


def test_another_codec_is_refused_by_name_unless_its_array_is_left_out(cli):
    path = write(cli, arrays())
    with refused(cli, path, "replay.zarr", "img", "jpeg2k"):
        edit_array(path, "img", compressor={"id": "imagecodecs_jpeg2k", "level": 50})
    cli.db.unlink()
    cli.run("import", path, "--exclude", "img")
    assert_holds(cli, [episode.without("observation/img") for episode in expected(arrays())])


def test_a_filter_is_not_ignored(cli):
    path = write(cli, arrays())
    with refused(cli, path, "replay.zarr", "state", "delta|filter"):
        edit_array(path, "state", filters=[{"id": "delta", "dtype": "<f8"}])


@pytest.mark.parametrize("compressor", [None, LZ4, BITS, numcodecs.Zlib()], ids=str)
def test_a_cut_off_chunk_is_refused(cli, compressor):
    path = write(cli, arrays(), compressor)
    with refused(cli, path, "replay.zarr", "state", r"5\.0"):
        cut_off(path / "data" / "state" / "5.0")


def test_a_cut_off_description_or_zip_is_refused(cli):
    path = write(cli, arrays())
    archive = cli.folder / shutil.make_archive(path, "zip", path)
    with refused(cli, path, "replay.zarr", "state"):
        cut_off(path / "data" / "state" / ".zarray")
    with refused(cli, archive, archive.name, "cut off"):
        cut_off(archive)


@pytest.mark.parametrize("ends", [[7, 58, 8, 101], [7, 8, 58, 102], [-1, 8, 58, 101]], ids=str)
def test_ends_that_do_not_fit_are_refused(cli, ends):
    with refused(cli, write(cli, arrays()), "replay.zarr", "episode_ends"):
        write(cli, arrays(), ends=np.array(ends))


def test_a_short_array_is_refused(cli):
    with refused(cli, write(cli, arrays()), "replay.zarr", "state"):
        write(cli, arrays() | {"state": arrays()["state"][:-1]})
