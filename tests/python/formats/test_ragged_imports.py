"""Lists of different lengths, as json, pandas, pyarrow and h5py write them and TFDS stores them."""

import json

import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seeded
import tfrecord
from expected import assert_mentions, copy_of, imported, opened, refusal
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer

import replaydb

any_log = pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])


def place(name, row):
    return f"row {row}" if name.endswith("parquet") else f"line {row + 1 + name.endswith('csv')}"


def lists(lengths, *inner, dtype="i8"):
    random = np.random.default_rng(len(lengths))
    return [random.integers(0, 99, (length, *inner)).astype(dtype) for length in lengths]


def save(cli, name, **columns):
    """One episode with an action and a reward, unless the columns say otherwise."""
    count = len(next(iter(columns.values())))
    usual = {"action": range(count), "reward": [0.5] * count}
    columns = usual | {"terminated": np.arange(count) == count - 1} | columns
    plain = {
        key: [v.tolist() if hasattr(v, "tolist") else v for v in values]
        for key, values in columns.items()
    }
    path = cli.folder / name
    if name.endswith("parquet"):
        pq.write_table(pa.table(plain), path)
    elif name.endswith("csv"):
        pd.DataFrame(plain).to_csv(path, index=False)
    else:
        rows = (dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def stored(cli):
    with opened(cli) as table:
        return table.get(table.ids())


def assert_ragged(found, wanted):
    assert isinstance(found, replaydb.Ragged)
    assert found.lengths.tolist() == [len(array) for array in wanted]
    np.testing.assert_array_equal(found.values, np.concatenate(wanted), strict=True)


def declare(cli, **fields):
    usual = {"action": ("int64", ()), "reward": ("float64", ())}
    with replaydb.open(cli.db) as db:
        db.table(schema=usual | fields)


@any_log
@pytest.mark.parametrize("key", ["observation", "tokens", "reward"])
@pytest.mark.parametrize(
    "lengths, inner, dtype, differs",
    [([2, 2, 3, 0, 1], (), "f8", 2), ([0, 0, 0, 2, 1], (3,), "f8", 3), ([1, 0, 1], (), "f8", 1)],
)
def test_lists_of_different_lengths(cli, name, key, lengths, inner, dtype, differs):
    values = lists(lengths, *inner, dtype=dtype)
    [warning] = imported(cli, save(cli, name, **{key: values}))["warnings"]
    assert_mentions(warning, f'"{key}".*ragged', f"{place(name, differs)} .*{place(name, 0)} ")
    assert_ragged(stored(cli)[key], values)


@any_log
@pytest.mark.parametrize("key", ["observation", "tokens"])
@pytest.mark.parametrize("usual, odd", [(3, 2), (1, 0), (0, 1)])
def test_one_late_row_is_enough(cli, name, key, usual, odd):
    values = lists([usual] * 20_000 + [odd, usual])
    [warning] = imported(cli, save(cli, name, **{key: values}))["warnings"]
    assert_mentions(warning, f"{place(name, 20_000)} .*{place(name, 0)} ")
    assert_ragged(stored(cli)[key], values)


@pytest.mark.parametrize("statistics", [True, False])
def test_large_lists_of_a_fixed_size_in_a_struct(cli, statistics):
    values = lists([1] * 5000 + [0, 1], 1, dtype="f4")
    points = pa.array([v.tolist() for v in values], pa.large_list(pa.list_(pa.float32(), 1)))
    table = pa.table({"obs": pa.StructArray.from_arrays([points], ["points"])})
    pq.write_table(table, cli.folder / "a.parquet", write_statistics=statistics, row_group_size=999)
    cli.run("import", "a.parquet")
    assert_ragged(stored(cli)["observation/points"], values)


def test_lengths_that_the_footer_hides(cli):
    early, late = lists([2, 1, 3]), lists([2] * 5000 + [1, 3])
    source = save(cli, "late.parquet", observation=late)
    assert_mentions(refusal(cli, source), '"observation", row 5000', "row group")
    pq.write_table(pq.read_table(source), source, row_group_size=5001)
    cli.run("import", save(cli, "early.parquet", observation=early), source)
    assert_ragged(stored(cli)["observation"], early + late)


@any_log
def test_lists_of_one_length_stay_fixed(cli, name):
    assert imported(cli, save(cli, name, observation=lists([3] * 4)))["warnings"] == []
    assert stored(cli)["observation"].shape == (4, 3)


@any_log
@pytest.mark.parametrize("first", [0, 2])
def test_files_that_each_have_one_length(cli, name, first):
    parts = [lists([first] * 3, 2), lists([4] * 2, 2)]
    files = [save(cli, f"{n}-{name}", observation=part) for n, part in enumerate(parts)]
    assert_mentions(imported(cli, *files, "--join")["warnings"], f"of 1-{name}.*of 0-{name}")
    assert_ragged(stored(cli)["observation"], parts[0] + parts[1])


@any_log
def test_a_file_of_one_length_before_a_ragged_one(cli, name):
    parts = [lists([3] * 3, 2), lists([4, 1], 2)]
    cli.run("import", *(save(cli, f"{n}-{name}", observation=part) for n, part in enumerate(parts)))
    assert_ragged(stored(cli)["observation"], parts[0] + parts[1])


@any_log
def test_regrouped_episodes(cli, name):
    values, ends = lists([2, 0, 1, 5, 3, 0], 2), [False] * 4 + [True] * 2
    cli.run("import", save(cli, name, observation=values, episode=[0, 1] * 3, terminated=ends))
    assert_ragged(stored(cli)["observation"], values[::2] + values[1::2])


@any_log
@pytest.mark.parametrize("lengths", [[2, 2, 2, 5], [5, 2, 2, 2], [0, 0, 0, 1]])
@pytest.mark.parametrize("renames", [[], ["--rename=a=observation", "--rename=b=next_observation"]])
def test_next_values_are_ragged_with_their_field(cli, name, lengths, renames):
    states, keys = lists(lengths), "ab" if renames else ["obs", "new_obs"]
    cli.run("import", save(cli, name, **{keys[0]: states[:-1], keys[1]: states[1:]}), *renames)
    assert_ragged(stored(cli)["observation"], states[:-1])
    assert_ragged(stored(cli)["next_observation"], states[1:])


def test_a_vector_of_columns_beside_ragged_next_values(cli):
    states = lists([2, 2, 2, 3])
    first, second = np.transpose(states[:-1])
    cli.run("import", save(cli, "log.csv", obs_0=first, obs_1=second, next_obs=states[1:]))
    assert_ragged(stored(cli)["observation"], states[:-1])
    assert_ragged(stored(cli)["next_observation"], states[1:])


@any_log
@pytest.mark.parametrize("odd", [[[1, 2, 3]], [[1, 2], [3]]])
def test_only_the_first_axis_may_differ(cli, name, odd):
    values = [[], [[1, 2]], [[3, 4], [5, 6]], odd]
    assert_mentions(refusal(cli, save(cli, name, obs=values)), '"obs"', place(name, 3))
    [left_out] = imported(cli, save(cli, name, grid=values))["left_out"]
    assert_mentions(left_out, "^grid", place(name, 3))


@any_log
@pytest.mark.parametrize("odd, filled", [([[1, None]], [[1, np.nan]]), (None, [])])
def test_a_missing_list_or_element(cli, name, odd, filled):
    values = [[], [[1, 2]], [[3, 4], [5, 6]]]
    assert_mentions(refusal(cli, save(cli, name, obs=[*values, odd])), '"obs"', place(name, 3))
    assert_mentions(imported(cli, save(cli, name, grid=[*values, odd]))["notes"], place(name, 3))
    np.testing.assert_equal([row.tolist() for row in stored(cli)["grid"]], [*values, filled])


@any_log
@pytest.mark.parametrize("key", ["terminated", "episode", "weight"])
def test_flags_episodes_and_priorities_are_single_values(cli, name, key):
    source = save(cli, name, **{"weight": [1, 1, 1], key: [[0], [0, 1], [1]]})
    assert_mentions(refusal(cli, source, "--priority", "weight"), key, place(name, 1), "one value")


@any_log
@pytest.mark.parametrize("lengths", [[2, 2, 2], [1, 1, 1], [0, 0, 0], [1, 0, 4]])
def test_a_grown_log_in_a_ragged_field_of_another_type(cli, name, lengths):
    declare(cli, observation=("int16", (None,)))
    values = lists(lengths * 2, dtype="i2")
    for count in (3, 6):
        ends = [False, False, True] * (count // 3)
        cli.run("import", save(cli, name, observation=values[:count], terminated=ends))
    assert_ragged(stored(cli)["observation"], values)


def test_a_ragged_column_does_not_fit_a_fixed_field(cli):
    declare(cli, tokens=("int64", (2,)))
    assert_mentions(refusal(cli, save(cli, "log.jsonl", tokens=lists([2, 1]))), "tokens", "None")


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "uint64"])
def test_an_export_comes_back(cli, dtype):
    own = lists([0, 3, 1, 0, 2], dtype="uint16" if dtype == "bfloat16" else dtype)
    states = lists([0, 2, 1, 4, 0, 3, 1], 2, 3, dtype="f4")
    schema = {"observation": ("float32", (None, 2, 3)), "own": (dtype, (None,))}
    with replaydb.open(cli.db) as db:
        table = db.table(schema=schema)
        steps = {"observation": states[:2] + states[3:6], "own": own}
        flags = {"terminated": np.arange(5) == 1, "truncated": np.arange(5) == 4}
        table.extend(steps | flags | {"next_observation": states[1:3] + states[4:]})
        schema, before = table.schema, table.get(table.ids())
    cli.run("export", "out.parquet")
    cli.db = cli.folder / "again.replay"
    assert imported(cli, "out.parquet")["warnings"] == []
    with opened(cli) as table:
        assert table.schema == schema
        assert [(e.length, e.end) for e in table.episodes()] == [
            (2, "terminated"),
            (3, "truncated"),
        ]
    for name in ("observation", "next_observation", "own"):
        assert_ragged(stored(cli)[name], list(before[name]))


def rlds(cli, name, values_of, **layout):
    """Returns the folder, and each episode's arrays."""
    episodes, values = seeded.rlds_control("train"), []
    for number, episode in enumerate(episodes):
        values.append(values_of(number, len(episode["steps"]["reward"])))
        episode["steps"][name] = tfrecord.Varying(values[-1], **layout)
    tfrecord.write_rlds(cli.folder / "rlds", episodes)
    return cli.folder / "rlds", values


@pytest.mark.parametrize("inner, dtype", [((), "i4"), ((2, 3), "f4")])
@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
@pytest.mark.parametrize("is_sequence", [False, True])
def test_rlds(cli, is_sequence, encoding, inner, dtype):
    def values_of(number, rows):
        # TFDS stacks the tensors of an episode that it does not encode.
        is_stacked = encoding == "none" and not is_sequence
        lengths = [number if is_stacked else number * row % 3 for row in range(rows)]
        return lists(lengths, *inner, dtype=dtype)

    source, values = rlds(cli, "observation", values_of, encoding=encoding, is_sequence=is_sequence)
    assert imported(cli, source)["warnings"] == []
    assert_ragged(stored(cli)["observation"], [v for own in values for v in own[:-1]])
    assert_ragged(stored(cli)["next_observation"], [v for own in values for v in own[1:]])


@pytest.mark.parametrize("last", [0, 2])
def test_a_ragged_action_tells_what_the_last_row_is(cli, last):
    def values_of(_, rows):
        return [np.ones(length, "f4") for length in [1] * (rows - 1) + [last]]

    source, values = rlds(cli, "action", values_of, is_sequence=True)
    cli.run("import", source)
    assert_ragged(stored(cli)["action"], [v for own in values for v in own if len(v)])


@pytest.mark.parametrize("layout", [{}, {"encoding": "zlib"}, {"is_sequence": True}])
def test_rlds_values_that_do_not_fit_their_shape(cli, layout):
    def values_of(number, rows):
        return lists([1] * rows, 3 if number == 1 else 2)

    source, _ = rlds(cli, "points", values_of, **layout)
    assert_mentions(refusal(cli, source), "record 1", "steps/points")


def d4rl(cli, **ragged):
    with h5py.File(cli.folder / "a.hdf5", "w") as file:
        usual = {"observations": np.zeros(4), "actions": np.zeros(4), "rewards": np.zeros(4)}
        for key, values in (usual | {"terminals": np.arange(4) == 3} | ragged).items():
            if key not in ragged:
                file[key] = values
                continue
            array = file.create_dataset(key, (4,), h5py.vlen_dtype(values[0].dtype))
            for row, value in enumerate(values):
                array[row] = value
    return cli.folder / "a.hdf5"


@pytest.mark.parametrize("dtype", ["i1", "i4", "f2", "f8"])
def test_hdf5(cli, dtype):
    states = lists([3, 0, 1, 700, 2], dtype=dtype)
    cli.run("import", d4rl(cli, observations=states[:-1], next_observations=states[1:]))
    assert_ragged(stored(cli)["observation"], states[:-1])
    assert_ragged(stored(cli)["next_observation"], states[1:])


def test_hdf5_lists_that_cannot_be_read(cli):
    assert_mentions(refusal(cli, d4rl(cli, terminals=lists([1, 1, 2, 1]))), "flag", "None")
    source = d4rl(cli, tokens=lists([1, 2, 3, 4], dtype=">i4"))
    assert_mentions(imported(cli, source)["left_out"], "tokens")


def minari_data(cli, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cli.folder / "all"))
    space, ends = Box(0, 99, (2,)), np.arange(3) == 2
    values = np.arange(8, dtype="f4").reshape(4, 2)
    episode = EpisodeBuffer(
        observations=values,
        actions=values[:3],
        rewards=np.ones(3),
        terminations=ends,
        truncations=ends & False,
        infos={},
    )
    dataset = minari.create_dataset_from_buffers(
        "ours/lists-v0",
        [episode],
        observation_space=space,
        action_space=space,
        data_format="parquet",
    )
    return dataset.storage.data_path, "*/part-0.parquet", "actions"


def lerobot_data(cli, _):
    return copy_of(cli, "lerobot-v3"), "data/*/*.parquet", "action"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("write", [minari_data, lerobot_data])
def test_declared_shapes_fit_a_ragged_field_and_must_be_kept(cli, monkeypatch, write):
    source, pattern, key = write(cli, monkeypatch)
    cli.run("import", source, "--fields", "action")
    actions, cli.db = list(stored(cli)["action"]), cli.folder / "ragged.replay"
    with replaydb.open(cli.db) as db:
        db.table(schema={"action": ("float32", (None,))})
    cli.run("import", source, "--fields", "action")
    assert_ragged(stored(cli)["action"], actions)
    for path in source.glob(pattern):
        table = pq.read_table(path)
        values = pa.array([[1.0] * (3 if row == 1 else 2) for row in range(len(table))])
        pq.write_table(table.set_column(table.column_names.index(key), key, values), path)
    assert_mentions(refusal(cli, source, "--fields", "action"), key, "row 1", "3 elements")
