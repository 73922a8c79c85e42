"""Exports, read by h5py, NumPy, pyarrow and Minari, and compared with what the test wrote."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field

import gymnasium.spaces as spaces
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaydb

OUT = {"d4rl": "out.hdf5", "npz": "out.npz", "parquet": "out.parquet", "minari": "out-v0"}
FLAT = ["d4rl", "npz"]
NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
SCHEMA = {
    "reward": "float64",
    "observation/arm/joints": ("float32", (2, 3)),
    "observation/camera": ("uint8", (32, 32, 3)),
    "observation/task": "text",
    "action": "int32",
    "state": ("bfloat16", (2,)),
    "blob": "bytes",
    "nothing": ("float32", (0, 2)),
    **{f"infos/{dtype}": (dtype, (2,)) for dtype in NUMBERS},
}
OBSERVED = [name for name in SCHEMA if name.startswith("observation")]


@dataclass
class Episode:
    """`rows` has one more row than the episode has steps, for the final values."""

    rows: dict
    end: str
    has_final: bool = True
    attributes: dict = field(default_factory=dict)

    def __len__(self):
        return len(self.rows["reward"]) - 1

    def steps(self, start=0, stop=None):
        steps = {name: rows[:-1] for name, rows in self.rows.items()}
        if self.has_final:
            steps |= {f"next_{name}": self.rows[name][1:] for name in OBSERVED}
        is_last = np.arange(len(self)) == len(self) - 1
        steps |= {flag: is_last & (self.end == flag) for flag in ["terminated", "truncated"]}
        return {name: rows[start:stop] for name, rows in steps.items()}

    def exported(self):
        """With what an export fills in."""
        steps = self.steps()
        steps["truncated"][-1] = self.end != "terminated"
        for name in [] if self.has_final else OBSERVED:
            steps[f"next_{name}"] = np.concatenate([steps[name][1:], steps[name][-1:]])
        return steps


def random_rows(rng, count):
    def values(dtype, shape=()):
        if dtype in ("text", "bytes"):
            words = ["", "pick up", "naïve 🤖"] if dtype == "text" else [b"", b"\0\xff", b"abcde"]
            return np.array([words[i] for i in rng.integers(0, 3, count)], object)
        if dtype == "bool":
            return rng.random((count, *shape)) < 0.5
        # Any bits, so that there are NaNs with payloads, and the extremes of each integer.
        dtype = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        bits = rng.integers(0, 256, count * int(np.prod(shape)) * dtype.itemsize, np.uint8)
        return bits.view(dtype).reshape(count, *shape)

    rows = {name: values(*([of] if isinstance(of, str) else of)) for name, of in SCHEMA.items()}
    return rows | {"action": rng.integers(0, 5, count, np.int32)}


def write_episodes(db):
    """Episodes of every kind on interleaved streams. Returns what is live, and its priorities."""
    rng = np.random.default_rng(0)
    attributes = {"seed": 2**63 + 1, "task": "é", "won": True, "score": 0.1, "raw": b"\0"}
    episodes = [
        Episode(random_rows(rng, 8), "terminated"),
        Episode(random_rows(rng, 401), "truncated", attributes=attributes),
        Episode(random_rows(rng, 2), "terminated", has_final=False),
        Episode(random_rows(rng, 6), "cut"),
        Episode(random_rows(rng, 5), "open"),
    ]
    table = db.table(schema=SCHEMA, capacity=sum(map(len, episodes)) - 2)
    priorities = [rng.random(len(episode), np.float32) for episode in episodes]
    for start in range(0, 400, 3):
        for stream, episode in enumerate(episodes):
            if start < len(episode):
                steps, some = episode.steps(start, start + 3), priorities[stream][start : start + 3]
                table.extend(steps, stream=stream, priorities=some)
    table.end_episode(1, attributes=attributes)
    table.end_episode(3)
    db.commit()
    episodes[0].rows = {name: rows[2:] for name, rows in episodes[0].rows.items()}
    return episodes, np.concatenate(priorities)[2:]


def end_to_end(episodes):
    parts = [episode.exported() for episode in episodes]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def assert_same(found, expected, name=None):
    if expected.dtype == object:
        is_text = isinstance(expected[0], str)
        decode = (
            (lambda item: item if isinstance(item, str) else item.decode()) if is_text else bytes
        )
        assert [decode(item) for item in list(found)] == list(expected), name
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        assert found.tobytes() == expected.tobytes(), name


def export(cli, format):
    return cli.json("export", OUT[format], "--format", format)


def read_flat(path):
    if path.suffix == ".npz":
        with np.load(path) as file:
            arrays = dict(file)
    else:
        with h5py.File(path) as file:
            keys = []
            file.visit(keys.append)
            arrays = {k: file[k][...] for k in keys if isinstance(file[k], h5py.Dataset)}
    manifest = arrays.pop("metadata/replaydb")
    return arrays, json.loads(manifest.tobytes() if manifest.ndim else manifest.item())


def read_parquet(path):
    def to_numpy(column):
        array, shape = column.combine_chunks(), [len(column)]
        while pa.types.is_fixed_size_list(array.type):
            array, shape = array.flatten(), [*shape, array.type.list_size]
        return array.to_numpy(zero_copy_only=False).reshape(shape)

    table = pq.read_table(path)
    manifest = json.loads(pq.read_metadata(path).metadata[b"replaydb"])
    return {name: to_numpy(table[name]) for name in table.column_names}, manifest


def read_minari(path):
    manifest = json.loads((path / "data/metadata.json").read_text("ascii"))["replaydb"]
    return minari.MinariDataset(path / "data"), manifest


def keys_of(manifest):
    return {entry["name"]: entry["key"] for entry in manifest["fields"]}


def others(cli):
    return sorted(set(os.listdir(cli.folder)) - {cli.db.name})


def check_manifest(manifest):
    assert manifest["steps"] == 415
    assert list(keys_of(manifest)) == [*SCHEMA, *(f"next_{name}" for name in OBSERVED)]
    assert manifest["fields"][5]["dtype"] == "bfloat16" and manifest["fields"][7]["shape"] == [0, 2]
    described, lacking = manifest["episodes"]
    assert (described["end"], described["lacks_final"]) == (405, False)
    assert described["attributes"]["seed"] == {"int": str(2**63 + 1)}
    assert lacking == {"end": 406, "lacks_final": True, "attributes": {}}


@pytest.mark.parametrize("format", FLAT)
def test_flat_arrays_have_d4rls_names_and_every_value(cli, db, format):
    episodes, priorities = write_episodes(db)
    summary = cli.json("export", OUT[format])
    arrays, manifest = read_flat(cli.folder / OUT[format])

    renamed = {"terminated": "terminals", "truncated": "timeouts"}
    renamed |= {name: name + "s" for name in ["reward", "action"]}
    assert_same(arrays.pop(manifest["priority"]), priorities)
    for name, expected in end_to_end(episodes).items():
        key = renamed.get(name, name.replace("observation", "observations"))
        assert_same(arrays.pop(key), expected, name)
        assert keys_of(manifest).get(name, key) == key
    assert not arrays
    check_manifest(manifest)
    assert (summary["format"], summary["steps"], summary["episodes"]) == (format, 415, 5)
    assert summary["bytes"] == (cli.folder / OUT[format]).stat().st_size
    assert summary["notes"] == [
        "2 open or cut episodes are marked as truncated",
        "1 episode has lost earlier steps",
        "1 episode has no final values, so the last step's are repeated",
        "episode attributes are in the manifest, which other programs ignore",
        'field "state" is bfloat16, and is written as its bits in uint16',
    ]
    assert others(cli) == [OUT[format]]


def test_parquet_has_a_column_for_each_field(cli, db):
    episodes, priorities = write_episodes(db)
    cli.run("export", "out.parquet")
    columns, manifest = read_parquet(cli.folder / "out.parquet")

    expected = end_to_end(episodes)
    assert [list(row) for row in columns.pop("nothing")] == [[]] * len(expected.pop("nothing"))
    assert_same(columns.pop("episode"), np.repeat(np.arange(5), list(map(len, episodes))))
    assert_same(columns.pop(manifest["priority"]), priorities)
    assert columns.keys() == expected.keys()
    for name in expected:
        assert_same(columns[name], expected[name], name)
    check_manifest(manifest)


def test_minari_loads_each_episode_within_its_spaces(cli, db, monkeypatch):
    episodes, priorities = write_episodes(db)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cli.folder / "all"))
    (cli.folder / "all/lab").mkdir(parents=True)
    cli.run("export", "all/lab/arm-v2", "--format", "minari")
    dataset = minari.load_dataset("lab/arm-v2")

    assert list(minari.list_local_datasets()) == [dataset.spec.dataset_id] == ["lab/arm-v2"]
    assert (dataset.total_episodes, dataset.total_steps) == (5, 415)
    assert dataset.action_space == spaces.Discrete(5)
    assert dataset.observation_space == spaces.Dict(
        arm=spaces.Dict(joints=spaces.Box(-np.inf, np.inf, (2, 3), np.float32)),
        camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        task=spaces.Text(7, min_length=0, charset=frozenset("pick upnaïve🤖")),
    )
    for found, episode in zip(dataset, episodes, strict=True):
        steps, observed = episode.exported(), found.observations
        leaves = [observed["arm"]["joints"], observed["camera"], observed["task"]]
        for name, leaf in zip(OBSERVED, leaves, strict=True):
            assert_same(leaf, np.concatenate([steps[name], steps[f"next_{name}"][-1:]]), name)
        assert_same(found.actions, steps["action"])
        assert_same(found.rewards, steps["reward"])
        assert_same(found.terminations, steps["terminated"])
        assert_same(found.truncations, steps["truncated"])
        for name in list(SCHEMA)[5:]:
            rows = found.infos[name.removeprefix("infos/")]
            assert_same(rows[:-1], steps[name], name)
            assert not rows[-1].any()
    assert_same(np.concatenate([found.infos["priority"][:-1] for found in dataset]), priorities)
    metadata = list(dataset.storage.get_episode_metadata([0, 1]))
    assert metadata == [
        {"id": 0, "total_steps": 5},
        {"id": 1, "total_steps": 400, "seed": 2**63 + 1},
    ]
    check_manifest(read_minari(cli.folder / "all/lab/arm-v2")[1])


@pytest.mark.parametrize("dtype", NUMBERS)
def test_minari_has_a_box_for_each_type(cli, db, table, dtype):
    values = np.array([[0, 1], [1, 1]], dtype)
    table.extend({"observation": values, "action": values})
    db.commit()
    export(cli, "minari")
    dataset, _ = read_minari(cli.folder / "out-v0")
    info = np.iinfo(dtype) if "int" in dtype else None
    low, high = (info.min, info.max) if info else (0, 1) if dtype == "bool" else (-np.inf, np.inf)
    for space in dataset.observation_space, dataset.action_space:
        assert (space.dtype, space.low.tolist(), space.high.tolist()) == (
            dtype,
            [low] * 2,
            [high] * 2,
        )


def test_minari_keeps_under_infos_what_its_own_arrays_cannot_hold(cli, db, table):
    steps = {"observation/x": [1, 2], "observation/raw": [b"a", b"b"], "action": [3, 4]}
    following = {"observation/x": [2, 7], "observation/raw": [b"b", b"c"], "action": [4, 9]}
    table.extend(steps | {f"next_{name}": values for name, values in following.items()})
    db.commit()
    notes = cli.json("export", "my run", "--format", "minari")["notes"]
    dataset, manifest = read_minari(cli.folder / "my run")
    assert list(dataset[0].observations) == ["x"] and list(dataset[0].actions) == [3, 4]
    assert list(dataset[0].infos["action"]) == [3, 4, 9]
    assert list(map(bytes, dataset[0].infos["observation"]["raw"])) == [b"a", b"b", b"c"]
    assert keys_of(manifest)["action"] == keys_of(manifest)["next_action"] == "infos/action"
    assert 'no space can hold field "observation/raw", which is under "infos"' in notes
    assert dataset.spec.dataset_id == "my_run-v0" and any("my_run-v0" in note for note in notes)


@pytest.mark.parametrize("format", [*FLAT, "minari"])
def test_required_arrays_that_the_table_lacks_are_zeros_and_noted(cli, db, table, format):
    table.extend({"observation": [1.5, 2.5], "terminated": [False, True]})
    db.commit()
    printed = cli.run("export", OUT[format], "--format", format)
    if format == "minari":
        dataset, manifest = read_minari(cli.folder / OUT[format])
        arrays = vars(dataset[0])
        assert list(arrays["observations"]) == [1.5, 2.5, 2.5] and arrays["infos"] == {}
        assert "note: there are no final observations" in printed.stderr
    else:
        arrays, manifest = read_flat(cli.folder / OUT[format])
        assert arrays.keys() == {"observations", "actions", "rewards", "terminals", "timeouts"}
    assert arrays["actions"].tolist() == [[0], [0]] and arrays["rewards"].tolist() == [0, 0]
    assert keys_of(manifest) == {"observation": "observations"}
    assert (manifest["priority"], manifest["episodes"]) == (None, [])
    assert 'note: no field fits "rewards", which is filled with zeros' in printed.stderr
    assert printed.stdout.startswith(f"{OUT[format]}: 2 steps in 1 episode, as ")


AWKWARD_NAMES = """observation observation/x observations actions rewards/a terminals timeouts
    next_observations metadata/replaydb episode episode_terminals priority priorities infos infos/a
    a a/b a//b /a/ . .. ../up é.ü""".split()


def write_awkward_names(db):
    steps = {name: np.array([i, -i], np.int16) for i, name in enumerate(AWKWARD_NAMES, 1)}
    db.table(schema=dict.fromkeys(steps, "int16")).extend(steps, priorities=[2, 3])
    db.commit()
    return steps


@pytest.mark.parametrize("format", OUT)
def test_names_that_clash_or_are_no_paths_get_other_keys(cli, db, format):
    steps = write_awkward_names(db)
    notes = "\n".join(export(cli, format)["notes"])
    if format == "minari":
        dataset, manifest = read_minari(cli.folder / OUT[format])
        assert list(dataset[0].observations) == [1, -1, -1]
        arrays = h5py.File(cli.folder / OUT[format] / "data/main_data.hdf5")["episode_0"]
    elif format == "parquet":
        arrays, manifest = read_parquet(cli.folder / OUT[format])
        assert list(arrays["episode_"]) == [0, 0] and '"episode_"' in notes
    else:
        arrays, manifest = read_flat(cli.folder / OUT[format])
        assert list(arrays["timeouts"]) == [False, True] and not arrays["actions"].any()
        assert "next_observations" not in arrays and 'field "timeouts" is at "timeouts_"' in notes
    assert list(arrays[manifest["priority"]][:2]) == [2, 3]
    for name, expected in steps.items():
        assert_same(arrays[keys_of(manifest)[name]][:2], expected, name)


@pytest.mark.parametrize(
    ("format", "value"),
    [("npz", b"a\0"), ("npz", "a\0"), ("d4rl", "a\0b"), ("minari", "a\0b")],
)
def test_a_string_that_a_format_would_change_is_refused(cli, db, table, format, value):
    table.extend({"note": np.array([value[:1], value], object)})
    db.commit()
    error = cli.error("export", OUT[format], "--format", format)
    assert OUT[format] in error and 'field "note", row 1' in error and "parquet" in error
    assert others(cli) == []
    export(cli, "parquet")
    assert read_parquet(cli.folder / "out.parquet")[0]["note"][1] == value


def test_npz_refuses_to_pad_many_strings_to_one_long_one(cli, db, table):
    table.extend({"note": ["x" * 100_000] + ["x"] * 3000})
    db.commit()
    assert "pads strings to the longest" in cli.error("export", "out.npz")


def test_more_strings_than_are_held_at_once_reach_hdf5(cli, db, table):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(size) for size in rng.integers(0, 2, 3000) * 10_000]
    texts = [str(number) * (number % 9) for number in range(3000)]
    table.extend({"blob": np.array(blobs, object), "text": texts})
    db.commit()
    export(cli, "d4rl")
    arrays, _ = read_flat(cli.folder / "out.hdf5")
    assert list(map(bytes, arrays.pop("blob"))) == blobs
    assert [text.decode() for text in arrays.pop("text")] == texts
    assert arrays.keys() == {"observations", "actions", "rewards", "terminals", "timeouts"}


@pytest.mark.parametrize("format", FLAT)
def test_the_manifest_lists_only_episodes_with_something_to_say(cli, db, table, format):
    steps = {"observation": np.arange(200_000), "terminated": np.ones(200_000, bool)}
    table.extend(steps | {"next_observation": -steps["observation"]})
    table.extend({name: rows[:30_000] for name, rows in steps.items()})
    db.commit()
    export(cli, format)
    arrays, manifest = read_flat(cli.folder / OUT[format])
    assert [episode["end"] for episode in manifest["episodes"]] == list(range(200_001, 230_001))
    assert list(arrays["next_observations"]) == [*range(0, -200_000, -1), *range(30_000)]


def test_an_attached_table_exports_its_sources_steps_and_its_own_priorities(cli, db, datasets):
    with replaydb.open(cli.folder / "source.replay") as source:
        source.table().import_dataset(datasets / "cartpole.hdf5")
    table = db.attach(cli.folder / "source.replay", name="demos")
    table.update_priorities(table.ids()[1:2], [7])
    db.commit()
    notes = cli.json("export", "out.H5", "--table", "demos")["notes"]
    arrays, manifest = read_flat(cli.folder / "out.H5")
    with h5py.File(datasets / "cartpole.hdf5") as original:
        for key in ["observations", "next_observations", "actions", "rewards", "terminals"]:
            assert_same(arrays[key], original[key][()], key)
    assert list(arrays["priorities"][:3]) == [1, 7, 1]
    assert manifest["episodes"] == [] and any("source_fingerprint" in note for note in notes)


def test_what_cannot_be_exported_says_why_and_leaves_nothing(cli, db, table):
    db.commit()
    assert 'table "default": it has no steps to export' in cli.error("export", "out.npz")
    table.add({"observation": 1})
    db.commit()
    assert "give --format, one of d4rl, npz, minari, lerobot, parquet" in cli.error("export", "out")
    assert "no such table" in cli.error("export", "out.npz", "--table", "other")
    assert "missing does not exist" in cli.error("export", "missing/out.npz")
    cli.run("export", "out.npz", "--format", "csv", status=2)
    assert others(cli) == []


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", OUT)
def test_only_an_export_of_the_same_kind_is_replaced(cli, db, table, format):
    table.add({"observation": 1})
    db.backup(cli.folder / "other.replay")
    (cli.folder / "link").symlink_to(cli.db)
    (cli.folder / "folder/data").mkdir(parents=True)
    (cli.folder / "folder/data/metadata.json").write_text('{"total_steps": 1}')
    (cli.folder / "folder/data/main_data.hdf5").write_text("somebody's")
    first = export(cli, format)
    before = contents(cli.folder)
    for taken in [cli.db, "other.replay", "link", "folder", "."]:
        assert "so it is not replaced" in cli.error("export", taken, "--format", format)
    assert contents(cli.folder) == before

    table.extend({"observation": np.arange(1000)})
    db.commit()
    (cli.folder / "alias").symlink_to(OUT[format])
    second = cli.json("export", "alias", "--format", format)
    read = {"minari": read_minari, "parquet": read_parquet}.get(format, read_flat)
    assert (first["steps"], second["steps"]) == (1, 1001)
    assert read(cli.folder / OUT[format])[1]["steps"] == 1001
    assert others(cli) == sorted(["alias", "folder", "link", "other.replay", OUT[format]])


def test_minari_fills_an_empty_folder_and_spares_what_was_added_to_an_export(cli, db, table):
    table.add({"observation": 1})
    db.commit()
    out = cli.folder / "out-v0"
    out.mkdir()
    export(cli, "minari")
    (out / "README.md").write_text("mine")
    export(cli, "minari")
    assert sorted(os.listdir(out)) == ["README.md", "data"]

    (out / "data/notes.txt").write_text("mine")
    assert "not replaced" in cli.error("export", out, "--format", "minari")
    (out / "data/notes.txt").unlink()
    read_minari(out)[0].storage.update_metadata({"total_steps": 2})
    assert "not replaced" in cli.error("export", out, "--format", "minari")


LARGE_STEPS = 6000


def large_steps(first):
    """Noise that differs from step to step, and is three times the command's cache."""
    numbers = np.arange(first, first + LARGE_STEPS, dtype=np.int32)
    noise = np.random.default_rng(0).integers(0, 2**30, 16_000, np.int32)
    return {
        "observation": noise * (2 * numbers[:, None] + 1),
        "action": numbers,
        "truncated": numbers % 100 == 99,
    }


@pytest.fixture
def large(db):
    table = db.table(capacity=LARGE_STEPS)
    table.extend(large_steps(0))
    db.commit()
    yield table
    db.close()
    os.remove(db.path)


def begin_export(cli, format):
    """Returns the command's process once it has begun to write."""
    line = cli.line("export", OUT[format], "--format", format)
    child = subprocess.Popen(line, cwd=cli.folder, stderr=subprocess.PIPE, text=True)
    while not (cli.folder / f".{OUT[format]}.exporting/draft/data").exists():
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.001)
    return child


def test_steps_that_a_trainer_evicts_during_an_export_are_all_in_it(cli, db, large):
    with begin_export(cli, "d4rl") as child:
        child.send_signal(signal.SIGSTOP)
        try:
            assert "another export to it is under way" in cli.error("export", "out.hdf5")
            large.extend(large_steps(LARGE_STEPS))
            db.commit()
        finally:
            child.send_signal(signal.SIGCONT)
        assert child.wait() == 0, child.stderr.read()
    arrays, _ = read_flat(cli.folder / "out.hdf5")
    assert np.array_equal(arrays["observations"], large_steps(0)["observation"])
    assert others(cli) == ["out.hdf5"]
    os.remove(cli.folder / "out.hdf5")


def test_an_export_that_is_stopped_leaves_what_was_there(cli, large):
    for format in OUT:
        with begin_export(cli, format) as child:
            child.send_signal(signal.SIGINT)
            assert child.wait() == 1 and "interrupted" in child.stderr.read()
        assert others(cli) == []

    with replaydb.open(cli.folder / "earlier.replay") as earlier:
        earlier.table().add({"earlier": 1})
        earlier.table().export(cli.folder / "out.npz")
    os.remove(earlier.path)
    with begin_export(cli, "npz") as child:
        child.kill()
    assert np.load(cli.folder / "out.npz")["earlier"] == [1]
    export(cli, "npz")
    assert others(cli) == ["out.npz"]
    os.remove(cli.folder / "out.npz")


@pytest.mark.parametrize("format", OUT)
def test_a_full_disk_is_one_error_and_leaves_nothing(cli, db, format):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    write_episodes(db)
    line = cli.line("export", cli.folder / OUT[format], "--format", format)
    done = subprocess.run(line, capture_output=True, text=True, preexec_fn=limit_files)
    (error,) = done.stderr.splitlines()
    assert done.returncode == 1 and OUT[format] in error and "File too large" in error
    assert others(cli) == []


# A child of pytest would start with pytest's own peak.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss differs")
@pytest.mark.parametrize("format", OUT)
def test_memory_stays_below_the_tables_size(cli, large, format):
    line = cli.line("export", cli.folder / OUT[format], "--format", format)
    kibibytes = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *line])
    assert int(kibibytes) < 280 << 10
    for path in [cli.folder / OUT[format], cli.folder / OUT[format] / "data/main_data.hdf5"]:
        if path.is_file():
            path.unlink()
