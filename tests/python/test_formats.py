"""The same steps, saved in the many ways that h5py and NumPy allow."""

import h5py
import numpy as np
import pytest
from reference import assert_table_holds, make, write_hdf5

DTYPES = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 >i2 >u8 >f2 >f4 >f8 ?".split()


def write_npz(path, arrays):
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)
    return path


either_container = pytest.mark.parametrize("write", [write_hdf5, write_npz])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": True},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"compression": "gzip", "file_options": {"libver": "latest"}},
        {"file_options": {"userblock_size": 1024}},
        {"file_options": {"userblock_size": 1 << 16}},
    ],
    ids=str,
)
def test_hdf5_storage_options(cli, tmp_path, options):
    arrays = make(rows=3000)
    cli.run("import", write_hdf5(tmp_path / "data.bin", arrays, **options))
    assert_table_holds(cli, arrays)


@pytest.mark.parametrize("chunks", [(2500, 3, 7), (999, 40, 40), (1, 40, 40)], ids=str)
def test_chunks_that_straddle_what_is_decoded_at_once(cli, tmp_path, chunks):
    arrays = make(rows=6000, shape=(40, 40), dtype=np.uint8)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for key, array in arrays.items():
            shape = chunks[: array.ndim]
            file.create_dataset(key, data=array, chunks=shape, compression=1)
    cli.run("import", "data.h5")
    assert_table_holds(cli, arrays)


@either_container
def test_every_dtype_in_either_byte_order(cli, tmp_path, write):
    arrays = make()
    for number, dtype in enumerate(DTYPES):
        arrays[f"infos/{number}"] = arrays["observations"].astype(dtype)
    cli.run("import", write(tmp_path / "data", arrays))
    assert_table_holds(cli, arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_npz_orders_across_several_waves(cli, tmp_path, save, order):
    arrays = make(rows=9000, shape=(3, 4, 11), dtype=np.float64)
    save(tmp_path / "data.npz", **{k: v.copy(order) for k, v in arrays.items()})
    cli.run("import", "data.npz")
    assert_table_holds(cli, arrays)


@either_container
def test_numeric_column_flags_and_missing_optional_keys(cli, tmp_path, write):
    arrays = make(rows=250)
    del arrays["timeouts"], arrays["next_observations"]
    arrays["terminals"] = arrays["terminals"].astype(np.float32)[:, None]
    arrays["infos"] = np.zeros((250, 0))
    source = cli.json("import", write(tmp_path / "data", arrays))["sources"][0]
    assert source["casts"] == ["terminated from float32[1] to bool"]
    assert source["cuts"] == 1
    assert_table_holds(cli, arrays)


@either_container
def test_text_stays_text(cli, tmp_path, write):
    arrays = make()
    texts = np.array(["", "öffne 🚪", "<b>x</b>\n"] * 100)
    stored = texts.astype(h5py.string_dtype()) if write is write_hdf5 else texts
    cli.run("import", write(tmp_path / "data", {**arrays, "infos/task": stored}))
    assert_table_holds(cli, {**arrays, "infos/task": texts})


@either_container
def test_what_is_not_per_step_is_left_out_and_reported(cli, tmp_path, write):
    arrays = make()
    extras = {
        "metadata/policy/weight": np.zeros(300),
        "returns": np.zeros(4),
        "infos/phase": np.zeros(300, np.complex64),
    }
    summary = cli.json("import", write(tmp_path / "data", arrays | extras))
    left_out = [entry.split()[0] for entry in summary["sources"][0]["left_out"]]
    assert left_out == ["metadata", "infos/phase", "returns"]
    assert_table_holds(cli, arrays)


def test_shuffled_transitions_are_one_step_episodes(cli, tmp_path):
    order = np.arange(3000) * 7 % 3000
    arrays = {key: array[order] for key, array in make(rows=3000).items()}
    summary = cli.json("import", write_hdf5(tmp_path / "data", arrays))
    assert summary["episodes"] == 3000
    batch = cli.sample("--batch-size", 10_000)
    expected = arrays["next_observations"][batch["ids"]]
    np.testing.assert_array_equal(batch["next_observation"], expected)


def test_a_folder_is_read_in_numeric_order_and_later_files_are_cast(cli, tmp_path):
    parts = [make(seed=seed) for seed in range(12)]
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "._part-0.npz").write_bytes(b"left by another system")
    for number, part in enumerate(parts):
        wider = {"rewards": part["rewards"].astype(np.float64)} if number else {}
        write_npz(tmp_path / "parts" / f"part-{number}.npz", part | wider)
    summary = cli.json("import", "parts")
    assert summary["sources"][11]["casts"] == ["reward from float64 to float32"]
    whole = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    assert_table_holds(cli, whole)


@either_container
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"terminals": np.zeros(301)}, '"terminals" has 301 rows, but "observations"'),
        ({"infos/x": np.zeros(299)}, '"infos/x" has 299 rows'),
        ({"next_observations": np.zeros((300, 4))}, "shape is [4]"),
        ({"timeouts": np.zeros((300, 2))}, "one number a step"),
        ({"timeouts": np.full(300, np.nan)}, "NaN"),
        ({"actions": np.zeros(300, np.complex64)}, "cannot be stored"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_files_are_refused(cli, tmp_path, write, change, cause):
    message = cli.error("import", write(tmp_path / "bad-data", make() | change))
    assert "bad-data" in message and cause in message
    assert not cli.db.exists()


@pytest.mark.parametrize(("write", "format"), [(write_hdf5, "d4rl"), (write_npz, "npz")])
def test_without_rewards_it_is_not_d4rl(cli, tmp_path, write, format):
    path = write(tmp_path / "demos", {k: v for k, v in make().items() if k != "rewards"})
    assert 'no "rewards"' in cli.error("import", path, "--format", format)
    assert cli.json("import", path)["sources"][0]["format"] == "arrays"


@either_container
@pytest.mark.parametrize("share", [0.001, 0.3, 0.999])
def test_cut_off_files_are_refused(cli, tmp_path, write, share):
    path = write(tmp_path / "bad-data", make(rows=3000))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    message = cli.error("import", path)
    assert "bad-data" in message and "cut off" in message
    assert not cli.db.exists()


def test_pickles_are_never_loaded(cli, tmp_path):
    objects = np.array([{}] * 300)
    write_npz(tmp_path / "extra.npz", make() | {"infos": objects})
    assert "pickled" in cli.json("import", "extra.npz")["sources"][0]["left_out"][0]
    write_npz(tmp_path / "needed.npz", make() | {"actions": objects})
    assert '"actions" is pickled' in cli.error("import", "needed.npz")
