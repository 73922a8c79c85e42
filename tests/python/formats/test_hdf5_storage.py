"""HDF5's filters and text, against what h5py reads, and NumPy's text."""

import h5py
import hdf5plugin
import numpy as np
import pytest
from expected import assert_mentions, contents, refusal, refused
from hdf5plugin import Bitshuffle, Blosc, Blosc2

ROWS = 1500
BLOSC_CODECS = ["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"]
FILTERS = {
    **{f"{c}{shuffle}": Blosc(c, 5, shuffle) for c in BLOSC_CODECS for shuffle in range(3)},
    **{f"bits_{codec}": Bitshuffle(cname=codec) for codec in ("none", "lz4", "zstd")},
    "blosc2": Blosc2(),
    "blosc2_bits": Blosc2("zstd", filters=Blosc2.BITSHUFFLE),
    "copied": Blosc(clevel=0),
    "lz4": hdf5plugin.LZ4(),
    "lz4_blocks": hdf5plugin.LZ4(nbytes=1000),
    "zstd": hdf5plugin.Zstd(),
    "zstd_checked": {**hdf5plugin.Zstd(9), "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
}


def flat():
    return {
        "observations": np.arange(float(ROWS)),
        "actions": np.arange(ROWS),
        "rewards": np.ones(ROWS),
        "terminals": np.arange(ROWS) % 500 == 499,
    }


def write(cli, extras, **options):
    path = cli.folder / "source.hdf5"
    with h5py.File(path, "w") as file:
        file.update(flat())
        for name, values in extras.items():
            file.create_dataset(name, data=values, **options)
    return path


def write_demo(cli, **attributes):
    path = cli.folder / "demos.hdf5"
    with h5py.File(path, "w") as file:
        demo = file.create_group("data/demo_0")
        demo.update({"actions": np.ones((3, 2)), "states": np.ones((3, 2))})
        demo.attrs.update(attributes)
    return path


@pytest.mark.parametrize("dtype", ["u1", "<f4", ">i8"])
def test_each_filter(cli, dtype):
    """Bit shuffle works on eight elements at a time, so one kind of chunk has some left over."""
    values = np.random.RandomState(0).randint(0, 4, (ROWS, 7)).astype(dtype)
    with h5py.File(path := write(cli, {}), "a") as file:
        for rows in (1024, 1021):
            for name, options in FILTERS.items():
                file.create_dataset(
                    f"infos/{name}_{rows}", data=values, chunks=(rows, 7), **options
                )
    cli.run("import", path)
    steps = contents(cli)[1]
    with h5py.File(path) as file:
        for name, array in file["infos"].items():
            np.testing.assert_array_equal(steps[f"infos/{name}"], array, name)


@pytest.mark.parametrize("name", ["lz41", "zstd2", "zstd", "lz4"])
def test_a_damaged_chunk_is_refused(cli, name):
    path = write(cli, {"infos/x": np.arange(ROWS)}, chunks=(ROWS,), **FILTERS[name])
    with refused(cli, path, "source.hdf5", "infos/x", "damaged"), h5py.File(path, "a") as file:
        array = file["infos/x"].id
        array.write_direct_chunk((0,), array.read_direct_chunk((0,))[1][:-20])


@pytest.mark.parametrize(
    ("options", "name"), [(hdf5plugin.Zfp(), "32013.*ZFP"), (hdf5plugin.BZip2(), "307.*bzip2")]
)
def test_another_filter_is_refused_by_name_unless_its_array_is_left_out(cli, options, name):
    path = write(cli, {"infos/depth": np.ones((ROWS, 4))}, **options)
    for arguments in ([], ["--dry-run"]):
        message = refusal(cli, path, *arguments)
        assert_mentions(message, "source.hdf5", "infos/depth", name, "--exclude")
        assert "damaged" not in message
    cli.run("import", path, "--exclude", "infos/depth")
    assert len(contents(cli)[0]) == 3


def test_another_filter_behind_a_virtual_array_is_no_damage(cli):
    path = write(cli, {"metadata/depth": np.ones((ROWS, 4))}, **hdf5plugin.Zfp())
    with h5py.File(path, "a") as file:
        layout = h5py.VirtualLayout((ROWS, 4), "f8")
        layout[:] = h5py.VirtualSource(".", "metadata/depth", (ROWS, 4))
        file.create_virtual_dataset("infos/depth", layout)
    assert_mentions(message := refusal(cli, path), "infos/depth", "32013", "--exclude")
    assert "damaged" not in message


STRINGS = [h5py.string_dtype(marked, size) for marked in ("ascii", "utf-8") for size in (None, 8)]


@pytest.mark.parametrize("dtype", STRINGS, ids=["bytes", "S", "str", "fixed-utf8"])
def test_text_is_utf8_however_it_is_marked(cli, dtype):
    texts = [b"tea"] * ROWS
    texts[700] = "café".encode()
    path = write(cli, {"infos/task": np.array(texts, dtype)})
    with refused(cli, path, "infos/task", "row 701 is not valid UTF-8", r"caf\\xe9"):
        assert [text.encode() for text in contents(cli)[1]["infos/task"]] == texts
        texts[701] = b"caf\xe9"
        write(cli, {"infos/task": np.array(texts, dtype)})


@pytest.mark.parametrize("dtype", STRINGS, ids=["bytes", "S", "str", "fixed-utf8"])
def test_so_is_an_attribute(cli, dtype):
    path = write_demo(cli, place=np.array("café".encode(), dtype), sign="\ufffd")
    with refused(cli, path, "demos.hdf5", "demo_0", '"place" is not valid UTF-8'):
        attributes = contents(cli)[0][0].attributes
        assert (attributes["place"], attributes["sign"]) == ("café", "\ufffd")
        write_demo(cli, place=np.array(b"caf\xe9", dtype))


def test_a_name_that_is_not_utf8_is_refused(cli):
    with h5py.File(path := write_demo(cli), "a") as file:
        file["data/demo_0"].attrs[b"caf\xe9"] = 1
    assert_mentions(refusal(cli, path), "demo_0", "name is not valid UTF-8", "caf")
    message = refusal(cli, write(cli, {b"infos/caf\xe9": np.ones(ROWS)}))
    assert_mentions(message, "source.hdf5", "infos", "not valid UTF-8", "caf")
    assert "damaged" not in message


def test_numpy_text_with_a_surrogate_is_refused_with_its_row(cli):
    tasks = np.array(["tea"] * 700 + ["caf\udce9"] + ["tea"] * (ROWS - 701))
    np.savez(path := cli.folder / "source.npz", **flat(), task=tasks)
    assert_mentions(refusal(cli, path), "task", "row 700 is not valid UTF-8", "DCE9")
