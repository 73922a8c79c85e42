"""Zarr v2 and v3 as zarr-python writes them, in diffusion_policy's layout."""

import json
import os
import shutil

import numcodecs
import numpy as np
import pytest
import seeded
import zarr
from expected import (
    Episode,
    assert_holds,
    assert_mentions,
    contents,
    cut_off,
    imported,
    refusal,
    refused,
)
from numcodecs import Blosc
from zarr import codecs
from zarr.dtype import VariableLengthBytes

# That some types and codecs are not in the specification yet, and that a ZIP has a name twice.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ENDS = np.array([7, 8, 58, 101])
NAMES = {"action": "action", "reward": "reward", "obs": "observation"}
LZ4 = Blosc("lz4", 5, Blosc.NOSHUFFLE)
BITS = Blosc("zstd", 5, Blosc.BITSHUFFLE)
TEXTS = [f"{'né' * (row % 4)}{'✓' * (row % 3)}" if row < 80 else "-" for row in range(101)]

either_version = pytest.mark.parametrize("version", [2, 3])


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


def write(cli, data, version=2, ends=ENDS, store=None, **options):
    path = cli.folder / "replay.zarr"
    root = zarr.open_group(store or path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=ends)
    for key, values in data.items():
        add(root, key, values, **options)
    return path


def add(root, key, values, chunks=(13,), shards=None, dtype=None, **options):
    """Chunks and shards are whole along the axes that are not given."""

    def sides(given):
        return (*given, *values.shape[len(given) :])[: values.ndim]

    options |= {"chunks": sides(chunks), "shards": shards and sides(shards)}
    dtype = dtype or values.dtype
    root.create_array(f"data/{key}", shape=values.shape, dtype=dtype, **options)[:] = values


def assert_reads_each(cli, version, ways, ends=ENDS, data=None):
    """One store, with a copy of each array for each way to write it."""
    data = data or arrays()
    stored = {"action": data["action"]}
    root = zarr.open_group(path := write(cli, stored, version, ends, chunks=(5000,)))
    for way, options in ways.items():
        for key, values in data.items():
            add(root, f"{way}_{key}", values, **(options(values) if callable(options) else options))
            stored[f"{way}_{key}"] = values
    summary = imported(cli, path)
    assert (summary["format"], summary["episodes"]) == ("zarr", len(ends))
    assert_holds(cli, expected(stored, ends))


def expected(data, ends=ENDS):
    fields = {
        NAMES.get(key, f"observation/{key}"): values.astype(values.dtype.newbyteorder("="))
        for key, values in data.items()
    }
    whole = Episode(ends[-1], "truncated", fields)
    return [whole.between(a, b, "truncated") for a, b in zip([0, *ends], ends, strict=False)]


def edit_array(path, key, **changes):
    [description] = (path / "data" / key).glob("*zarr*")
    description.write_text(json.dumps(json.loads(description.read_text()) | changes))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_each_compressor_of_v2(cli):
    compressors = [None, numcodecs.Zstd(), numcodecs.Zlib(), numcodecs.GZip(), numcodecs.LZ4()]
    compressors += [LZ4, BITS, Blosc("zstd", 0), Blosc("zlib"), Blosc("lz4hc"), Blosc("blosclz")]
    ways = {f"c{number}": {"compressors": each} for number, each in enumerate(compressors)}
    ways["shuffled"] = lambda values: {"filters": [numcodecs.Shuffle(values.itemsize)]}
    assert_reads_each(cli, 2, ways)


def test_each_codec_of_v3(cli):
    def transposed(values):
        return {"filters": [codecs.TransposeCodec(order=np.roll(range(values.ndim), 1).tolist())]}

    ways = {
        "default": {},
        "raw": {"compressors": None},
        "big": {"serializer": codecs.BytesCodec(endian="big")},
        "blosc": {"compressors": codecs.BloscCodec(cname="zstd", shuffle="bitshuffle")},
        "checked": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
        "zlib": {"compressors": codecs.numcodecs.Zlib()},
        "lz4": lambda v: {
            "compressors": [
                codecs.numcodecs.Shuffle(elementsize=v.itemsize),
                codecs.numcodecs.LZ4(),
            ]
        },
        "transposed": transposed,
        "dots": {"chunk_key_encoding": {"name": "default", "separator": "."}},
        "old_keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    }
    assert_reads_each(cli, 3, ways)


@pytest.mark.parametrize("rows", [4096, 4099])
def test_chunks_of_several_blocks_with_a_remainder(cli, rows):
    """Bit shuffle works on eight elements at a time, and a chunk's last block is short."""
    random = np.random.RandomState(0)
    data = {kind: random.randint(0, 9, (5000, 7)).astype(kind) for kind in ("u1", "f4", "f8")}
    ways = {
        f"{codec}{shuffle}": {"compressors": Blosc(codec, 1, shuffle, 1000), "chunks": (rows,)}
        for codec in ("lz4", "zstd", "blosclz")
        for shuffle in (Blosc.SHUFFLE, Blosc.BITSHUFFLE)
    }
    assert_reads_each(cli, 2, ways, np.array([5000]), data | {"action": data["f4"][:, :3]})


def test_chunks_that_divide_every_axis(cli):
    ways = {"c": {}, "f": {"order": "F"}}
    ways["nested"] = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    assert_reads_each(cli, 2, {way: ways[way] | {"chunks": (40, 4, 4, 2)} for way in ways})


def test_shards(cli):
    def by_hand(**options):
        return lambda values: {
            "chunks": (39,),
            "serializer": codecs.ShardingCodec(chunk_shape=(13, *values.shape[1:]), **options),
            "compressors": None if options else codecs.ZstdCodec(),
        }

    ways = {
        "rows": {"shards": (39,)},
        "all": {"chunks": (30, 4, 4, 2), "shards": (60, 8, 8, 2)},
        "index_first": by_hand(index_location="start"),
        "packed_whole": by_hand(),
    }
    assert_reads_each(cli, 3, ways)


@pytest.mark.parametrize("maker", ["zarr", "archiver"])
@pytest.mark.parametrize("options", [{"version": 2}, {"version": 3, "shards": (39,)}], ids=str)
def test_a_zip(cli, tmp_path, maker, options):
    if maker == "zarr":
        with zarr.storage.ZipStore(tmp_path / "replay.zarr.zip", mode="w") as store:
            write(cli, arrays(), store=store, **options)
            zarr.open_group(store).attrs["note"] = "writes the group's file a second time"
    else:
        path = write(cli, arrays(), **options)
        shutil.make_archive(path, "zip", tmp_path, path.name)
        shutil.rmtree(path)
    assert imported(cli, tmp_path)["format"] == "zarr"
    assert_holds(cli, expected(arrays()))


@pytest.mark.parametrize(
    "options", [{"version": 2}, {"version": 3}, {"version": 3, "shards": (39,)}]
)
def test_texts_and_byte_strings(cli, options):
    path = write(cli, {"action": arrays()["action"]}, options["version"])
    raw = [text.encode("latin-1", "ignore") for text in TEXTS]
    kinds = {"fixed": "U9", "big": ">U9", "varying": str}
    kinds |= {"fixed_bytes": "S9", "varying_bytes": VariableLengthBytes()}
    wanted = {key: raw if "bytes" in key else TEXTS for key in kinds}
    for key, dtype in kinds.items():
        values = np.array(wanted[key], object if "varying" in key else dtype)
        own = {"dtype": dtype, "fill_value": wanted[key][-1], "shards": options.get("shards")}
        add(zarr.open_group(path), key, values, **own)
    cli.run("import", path)
    steps = contents(cli)[1]
    assert {key: list(steps[f"observation/{key}"]) for key in kinds} == wanted


@pytest.mark.parametrize("fill", [0, None])
def test_texts_with_the_fill_values_that_zarr_2_gave_them(cli, fill):
    path = write(cli, {"action": arrays()["action"]})
    add(zarr.open_group(path), "task", np.array(["go"] * 13 + [""] * 88), dtype=str)
    edit_array(path, "task", fill_value=fill)
    cli.run("import", path)
    assert list(contents(cli)[1]["observation/task"]) == ["go"] * 13 + [""] * 88


@either_version
def test_text_that_is_not_utf8_is_refused_with_its_row(cli, version):
    path, tasks = write(cli, arrays(), version), ["tea"] * 20 + ["cafe"] + ["tea"] * 80
    add(zarr.open_group(path), "task", np.array(tasks), dtype=str, compressors=None)
    [chunk] = (path / "data/task").rglob("1")
    with refused(cli, path, "replay.zarr", "task", "row 20 is not valid UTF-8", r"caf\\xe9"):
        chunk.write_bytes(chunk.read_bytes().replace(b"cafe", b"caf\xe9"))


def test_a_name_or_description_that_is_not_utf8_is_refused(cli):
    path = write(cli, arrays(), 3)
    zarr.open_group(path)["data"].attrs["place"] = "cafe"
    group = path / "data/zarr.json"
    sound = group.read_bytes()
    group.write_bytes(sound.replace(b"cafe", b"caf\xe9"))
    assert_mentions(refusal(cli, path), "data/zarr.json", "not valid UTF-8", r"caf\\xe9")
    group.write_bytes(sound)
    (path / "data/state").rename(path / "data" / os.fsdecode(b"\xe9tat"))
    assert_mentions(refusal(cli, path), "name is not valid UTF-8", r"data/\\xe9tat")


def test_obs_and_reward(cli):
    data = {"obs": arrays()["state"], "action": arrays()["action"], "reward": np.arange(101.0)}
    cli.run("import", write(cli, data))
    assert_holds(cli, expected(data))


@pytest.mark.parametrize("fill", [0, 2.5, np.nan])
@pytest.mark.parametrize(
    ("version", "shards", "lack"), [(2, None, "3 of its 8"), (3, (26,), "1 of its 4")]
)
def test_a_missing_chunk_holds_the_fill_value(cli, fill, version, shards, lack):
    data = {key: arrays()[key] for key in ("action", "state")}
    data["state"][13:52] = fill
    path = write(cli, data, version, fill_value=fill, shards=shards)
    assert f'"data/state" lacks {lack}' in cli.run("import", path).stderr
    assert_holds(cli, expected(data))


@pytest.mark.parametrize(
    ("version", "options", "name"),
    [
        (2, {"compressors": numcodecs.LZMA()}, "lzma"),
        (2, {"filters": [numcodecs.Delta("u1")]}, "delta"),
        (3, {"compressors": codecs.numcodecs.BZ2(), "shards": (39,)}, "bz2"),
    ],
)
def test_another_codec_is_refused_by_name_unless_its_array_is_left_out(cli, version, options, name):
    data = arrays()
    frames = data.pop("img")
    path = write(cli, data, version)
    add(zarr.open_group(path), "img", frames, **options)
    assert_mentions(refusal(cli, path, "--dry-run"), "replay.zarr", "img", name, "--exclude")
    cli.run("import", path, "--exclude", "img")
    assert_holds(cli, expected(data))


def test_pickles_are_refused(cli):
    path = write(cli, arrays())
    edit_array(path, "action", dtype="|O", filters=[{"id": "pickle", "protocol": 5}])
    assert_mentions(refusal(cli, path), "action", "pickles are never loaded")


@pytest.mark.parametrize(
    "compressor", [None, LZ4, BITS, numcodecs.Zlib(), numcodecs.LZ4()], ids=str
)
def test_a_cut_off_chunk_is_refused(cli, compressor):
    """The last one, of which only the start is needed."""
    path = write(cli, arrays(), compressors=compressor)
    with refused(cli, path, "replay.zarr", "state", r"chunk 7\.0"):
        cut_off(path / "data" / "state" / "7.0", 0.9)


@pytest.mark.parametrize("damage", [cut_off, lambda p: flip(p, 3), lambda p: flip(p, -9)])
def test_a_damaged_shard_is_refused(cli, damage):
    path = write(cli, arrays(), 3, shards=(39,), compressors=codecs.Crc32cCodec())
    with refused(cli, path, "replay.zarr", "state", "chunk c/1/0", "damaged"):
        damage(path / "data/state/c/1/0")


def test_a_shard_is_checked_against_its_zips_checksum(cli):
    path, data = cli.folder / "replay.zarr.zip", arrays()
    with zarr.storage.ZipStore(path, mode="w") as store:
        write(cli, data, 3, store=store, shards=(39,), compressors=None)
    with refused(cli, path, "state", "checksum"):
        flip(path, path.read_bytes().index(data["state"][39:52].tobytes()))


@pytest.mark.parametrize("compressor", [LZ4, numcodecs.Zstd(), numcodecs.LZ4()], ids=str)
def test_a_chunk_is_not_unpacked_beyond_its_size(cli, compressor):
    path = write(cli, arrays(), compressors=compressor)
    (path / "data/state/5.0").write_bytes(compressor.encode(bytes(1 << 20)))
    assert_mentions(refusal(cli, path), r"chunk 5\.0", "over the 520 bytes")


def test_sizes_over_the_limits_are_refused(cli):
    path = write(cli, arrays())
    edit_array(path, "state", chunks=[1 << 40, 5])
    assert_mentions(refusal(cli, path), "state", "limit")
    edit_array(path, "state", shape=[101], chunks=[1], dtype="<U1000000000", fill_value="")
    assert_mentions(refusal(cli, path), "state", "limit")


def test_a_v3_store_that_was_copied_in_part_or_is_one_array(cli):
    path = write(cli, arrays(), 3)
    alone = shutil.copytree(path / "data/state", cli.folder / "state.zarr")
    assert "a single Zarr array" in refusal(cli, alone)
    (path / "data/state/zarr.json").unlink()
    assert '"data/state" has chunks, but its zarr.json is missing' in refusal(cli, path)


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
