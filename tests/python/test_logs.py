"""Logs with a step in each row, as csv, json and pyarrow write them and as people save them."""

import base64
import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaydb

# RLlib's wrapping of a pickle: an LZ4 frame, in base64.
PACKED = base64.b64encode(b"\x04\x22\x4d\x18\x68\x40 not a pickle").decode()


def make(lengths=(4, 3, 5), first_id=10, seed=0):
    """Episodes that are terminated and truncated by turns, under our own names."""
    random, rows = np.random.default_rng(seed), sum(lengths)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    states = random.normal(size=(rows + len(lengths), 3))
    is_last = np.isin(np.arange(rows), np.cumsum(lengths) - 1)
    return {
        "episode": episode + first_id,
        "observation": states[np.arange(rows) + episode],
        "next_observation": states[np.arange(rows) + episode + 1],
        "action": random.integers(0, 9, rows),
        "reward": random.integers(0, 3, rows).astype(float),
        "t": np.concatenate([np.arange(length) for length in lengths]),
        "terminated": is_last & (episode % 2 == 0),
        "truncated": is_last & (episode % 2 == 1),
    }


def rows_of(steps, **names):
    columns = {names.get(key, key): np.asarray(column).tolist() for key, column in steps.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def without(steps, *keys):
    return {key: column for key, column in steps.items() if key not in keys}


def spread(rows, pattern="{}_{}"):
    """A column for each element of each list."""

    def cells(key, value):
        if not isinstance(value, list):
            return [(key, value)]
        return [(pattern.format(key, number), element) for number, element in enumerate(value)]

    return [dict(cell for item in row.items() for cell in cells(*item)) for row in rows]


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, list) and path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path, row_group_size=5000)
        return path
    if isinstance(content, list):
        content = as_csv(content) if path.suffix == ".csv" else as_jsonl(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(cli, name, content, *options):
    """The summary of the one source."""
    [source] = cli.json("import", save(cli.folder / name, content), *options)["sources"]
    return source


def refusal(cli, name, content, *options):
    message = cli.error("import", save(cli.folder / name, content), *options)
    assert name in message
    assert not cli.db.exists()
    return message


def stored(cli):
    with replaydb.open(cli.db, readonly=True) as db:
        table = db.table()
        return table.get(table.ids()), table.episodes()


def assert_holds(cli, steps):
    arrays, episodes = stored(cli)
    expected = without(steps, "episode")
    assert set(arrays) - {"ids"} == set(expected)
    for name, column in expected.items():
        if isinstance(column, list):
            assert list(arrays[name]) == column
        else:
            np.testing.assert_array_equal(arrays[name], column, err_msg=name, strict=True)
    ends = np.flatnonzero(steps["terminated"] | steps["truncated"])
    assert [episode.length for episode in episodes] == np.diff(ends, prepend=-1).tolist()
    return episodes


any_format = pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])


@any_format
@pytest.mark.parametrize(
    "names",
    [
        "eps_id,obs,new_obs,actions,rewards,terminateds,truncateds",
        "Episode ID, State ,Next State,ACTION,Reward ,terminals,timeouts",
    ],
)
def test_usual_names(cli, name, names):
    steps, names = make(), names.split(",")
    rows = rows_of(steps, **dict(zip(without(steps, "t"), names, strict=True)))
    assert load(cli, name, rows)["format"] == name.split(".")[1]
    episodes = assert_holds(cli, steps)
    assert [episode.attributes[names[0]] for episode in episodes] == [10, 11, 12]


@any_format
@pytest.mark.parametrize("pattern", ["{}_{}", "{}[{}]"])
def test_a_column_for_each_element(cli, name, pattern):
    steps = make()
    steps["action"] = np.arange(12 * 11).reshape(12, 11)
    load(cli, name, [dict(sorted(row.items())) for row in spread(rows_of(steps), pattern)])
    assert_holds(cli, steps)


def test_tensors_as_numpy_prints_them(cli):
    steps = make() | {"board": np.arange(12 * 6).reshape(12, 2, 3) / 4}
    rows = [row | {"board": np.array(row["board"])} for row in rows_of(steps)]
    load(cli, "log.csv", rows)
    assert_holds(cli, steps)


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
def test_objects_nest(cli, name):
    steps = make()
    rows = rows_of(steps, observation="obs")
    for row in rows:
        row |= {"obs": {"x": row["obs"]}, "next_observation": {"x": row["next_observation"]}}
        row["info"] = {"task": f'go {{"{row["t"]}'}
    load(cli, name, rows)
    nested = {f"{key}/x": steps.pop(key) for key in ["observation", "next_observation"]}
    assert_holds(cli, steps | nested | {"info/task": [f'go {{"{t}' for t in steps["t"]]})


def with_index(text):
    return "".join(f"{n - 1 if n else ''},{row}\n" for n, row in enumerate(text.splitlines()))


SAVED_CSV = {
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "crlf and mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "upper case": str.upper,
    "1 and 0": lambda text: text.replace("True", "1").replace("False", "0"),
    "1.0 and 0.0": lambda text: text.replace("True", "1.0").replace("False", "0.0"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,, ,\n"),
    "title": lambda text: "Reward, by step\r\n\r\n" + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "index": with_index,
    "quotes": lambda text: as_csv(list(csv.DictReader(io.StringIO(text))), quoting=csv.QUOTE_ALL),
    "spaces": lambda text: text.replace(",", ", "),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "repeated header": lambda text: text + text.splitlines()[0],
    "no final newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED_CSV)
def test_csv_as_people_save_it(cli, way):
    steps = without(make(), "t") | {"TASK": ["GO À 1"] * 12}
    source = load(cli, "log.txt", SAVED_CSV[way](as_csv(spread(rows_of(steps)))))
    assert len(source["left_out"]) == (way == "index")
    assert_holds(cli, steps)


SAVED_JSON = {
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2),
    "crlf and blanks": lambda rows: "\ufeff" + as_jsonl(rows).replace("\n", "\r\n\r\n"),
    "utf-16": lambda rows: as_jsonl(rows).rstrip().encode("utf-16"),
    "gzip": lambda rows: gzip.compress(as_jsonl(rows).encode()),
}


@pytest.mark.parametrize("way", SAVED_JSON)
def test_json_as_people_save_it(cli, way):
    load(cli, "log.txt", SAVED_JSON[way](rows_of(make())))
    assert_holds(cli, make())


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_types_come_from_the_whole_file(cli, name):
    steps = make([500] * 120)
    rows = rows_of(steps | {"reward": steps["reward"].astype(int)})
    for row in rows:
        row |= {"late": 0, "id": 2**64 - 1 - row["t"], "uuid": 2**100 + row["t"]}
    rows[-3]["late"], rows[-2]["late"], rows[-1]["late"] = 0.5, np.nan, -np.inf
    load(cli, name, rows)
    late, ids, uuids = ([row[key] for row in rows] for key in ["late", "id", "uuid"])
    more = {"late": np.array(late), "id": np.array(ids, np.uint64), "uuid": [*map(str, uuids)]}
    assert_holds(cli, steps | more)


@any_format
@pytest.mark.parametrize("beside", [["terminated"], ["truncated"], ["terminated", "truncated"]])
def test_done_beside_other_flags(cli, name, beside):
    steps = make()
    done = {"done": steps["terminated"] | steps["truncated"]}
    given = without(steps, "terminated", "truncated") | {key: steps[key] for key in beside}
    notes = load(cli, name, rows_of(given | done))["notes"]
    assert_holds(cli, steps | done if len(beside) == 2 else steps)
    assert any('"done" is read as' in note for note in notes) == (len(beside) == 1)


@pytest.mark.parametrize("options", [[], ["--done", "truncated"]])
def test_done_alone(cli, options):
    steps = make()
    done = steps.pop("terminated") | steps.pop("truncated")
    notes = load(cli, "log.csv", rows_of(steps | {"done": done}), *options)["notes"]
    flags = {"terminated": done & (not options), "truncated": done & bool(options)}
    assert_holds(cli, steps | flags)
    assert f"--done {'terminated' if options else 'truncated'}" in notes[0]


def test_options_give_other_names_a_meaning(cli):
    steps = make()
    names = {"observation": "s", "reward": "r", "terminated": "won", "truncated": "late"}
    given = steps | {"reward": steps["reward"].astype(int)}
    rows = spread(rows_of(given, **names, next_observation="next_s", action="a", episode="game"))
    assert '["game", "s_0",' in refusal(cli, "log.csv", rows)
    renames = [f"--rename={old}={new}" for new, old in (names | {"action": "a"}).items()]
    load(cli, "log.csv", rows, "--episode-column", "game", *renames)
    assert_holds(cli, steps)


def test_a_step_limit_ends_episodes_that_have_no_flags(cli):
    steps = without(make([4, 4, 4]), "episode", "next_observation", "terminated", "truncated")
    assert "--step-limit" in refusal(cli, "log.csv", rows_of(steps))
    untimed = rows_of(without(steps, "t"))
    assert "--step-limit" in load(cli, "log.csv", untimed, "--dry-run")["notes"][-1]
    assert load(cli, "log.csv", rows_of(steps), "--step-limit", 4)["warnings"] == []
    arrays, _ = stored(cli)
    np.testing.assert_array_equal(arrays["truncated"], steps["t"] == 3)


def test_two_columns_with_one_meaning(cli):
    steps = make()
    rows = rows_of(steps | {"state": steps["t"]})
    assert '"observation" and "state" both mean' in refusal(cli, "log.jsonl", rows)
    load(cli, "log.jsonl", rows, "--rename", "state=phase")
    assert_holds(cli, steps | {"phase": steps["t"]})


PLACE_OF_ROW_5 = {"log.csv": "line 7", "log.jsonl": "line 6", "log.parquet": "row 5"}


@any_format
def test_what_cannot_be_stored_is_left_out(cli, name):
    rows = [row | {"grid": [[1, 2]]} for row in rows_of(make())]
    rows[5] |= {"grid": [[1]]}
    [grid] = load(cli, name, rows)["left_out"]
    assert grid.startswith(f"grid ({PLACE_OF_ROW_5[name]}")
    assert_holds(cli, make())


@any_format
def test_a_missing_value_does_not_cost_its_column(cli, name):
    whole = {"task": "go", "speed": 1.5, "lives": 3, "goal": [0.5, 1.5]}
    rows = [row | whole for row in rows_of(make())]
    rows[5] |= dict.fromkeys(whole)
    source = load(cli, name, rows)
    assert source["left_out"] == []
    assert any(f"is NaN: {PLACE_OF_ROW_5[name]}" in note for note in source["notes"])
    columns = {key: np.array([whole[key]] * 12, float) for key in ["speed", "lives", "goal"]}
    for column in columns.values():
        column[5] = np.nan
    assert_holds(cli, make() | columns | {"task": ["go"] * 5 + [""] + ["go"] * 6})


@any_format
def test_long_integers_beside_a_missing_one_keep_their_digits(cli, name):
    ids = [2**60 + number for number in range(12)]
    rows = rows_of(make() | {"seed": ids})
    rows[5]["seed"] = None
    load(cli, name, rows)
    assert_holds(cli, make() | {"seed": [str(row["seed"] or "") for row in rows]})


@any_format
def test_whole_numbers_and_fractions_in_their_next_share_a_type(cli, name):
    load(cli, name, rows_of({"obs": [0, 1], "next_obs": [1.0, 1.5], "done": [False, True]}))
    arrays, _ = stored(cli)
    np.testing.assert_array_equal(arrays["observation"], np.array([0.0, 1.0]), strict=True)
    np.testing.assert_array_equal(arrays["next_observation"], np.array([1, 1.5]), strict=True)


def test_fractions_or_a_gap_in_a_later_file_widen_the_field(cli):
    save(cli.folder / "runs/1.csv", "obs,lives,done\n0,3,1\n")
    save(cli.folder / "runs/2.csv", "obs,lives,done\n0.5,,0\n1,2,1\n")
    cli.run("import", "runs")
    arrays, _ = stored(cli)
    np.testing.assert_equal([arrays["observation"], arrays["lives"]], [[0, 0.5, 1], [3, np.nan, 2]])


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", 'action,reward\n1,"1,234.5"\n1,0.5\n1,"-2,000"\n'),
        ("a.csv", "action;reward\n1;1.234,5\n1;0,5\n1;-2.000\n"),
        ("a.csv", "action;reward\n1;1\u202f234,5\n1;0,5\n1;\u22122\u202f000\n"),
        ("a.jsonl", as_jsonl({"action": 1, "reward": r} for r in ["1234.5", "0.5", -2000])),
    ],
    ids=["commas", "points", "spaces", "strings"],
)
def test_numbers_as_spreadsheets_and_loggers_save_them(cli, name, content):
    load(cli, name, content)
    assert stored(cli)[0]["reward"].tolist() == [1234.5, 0.5, -2000]


def test_strings_of_digits_can_stay_text(cli):
    steps = make() | {"code": ["007"] * 12, "version": ["1.10"] * 12}
    notes = load(cli, "log.jsonl", rows_of(steps), "--dry-run")["notes"]
    assert any('["version"] are read as numbers' in note for note in notes)
    load(cli, "log.jsonl", rows_of(steps), "--cast", "version=text")
    assert_holds(cli, steps)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_csv_without_a_header(cli, separator):
    steps = without(make(), "episode", "next_observation", "t")
    path, names = cli.folder / "log.csv", "obs_0,obs_1,obs_2,action,reward,terminated,truncated"
    np.savetxt(path, np.column_stack(list(steps.values())), delimiter=separator)
    text = path.read_text()
    assert "no header" in (message := refusal(cli, "log.csv", text)) and "--columns" in message
    assert "has 7 cells" in refusal(cli, "log.csv", text, "--columns", "obs,action")
    assert "is a header" in refusal(cli, "a.csv", f"{names}\n{text}", "--columns", names)
    with replaydb.open(cli.db) as db:
        db.table().import_dataset(path, columns=names.split(","))
    assert_holds(cli, steps | {"action": steps["action"].astype(float)})


@any_format
@pytest.mark.parametrize("fault", [{"reward": None}, {"observation": [None]}, {"episode": None}])
def test_a_fault_in_a_step_names_its_place(cli, name, fault):
    rows = rows_of(make())
    rows[5] |= fault
    message, [key] = refusal(cli, name, rows), fault
    assert f'"{key}"' in message and PLACE_OF_ROW_5[name] in message
    assert load(cli, name, rows, "--exclude", key)["steps"] == 12


@pytest.mark.parametrize(
    "name, content, said",
    [
        (
            "a.csv",
            "obs,reward,done\r\n\r\n1,2,0\r\n3,4",
            'line 4: it ends before the column "done"',
        ),
        ("a.csv", "obs,done\n1,False\n2,Tr", '"done": line 3 has "Tr"'),
        ("a.csv", 'action,obs\n1,"[1, 2]"\n1,"[3,', "line 3: a quote is not closed"),
        ("a.csv", "action,obs\n1,[1, 2]\n", "line 2: it has 3 cells"),
        ("a.csv", "obs,action\n1,1\nn/a,1\n", '"obs": line 3 has "n/a"'),
        ("a.csv", "obs,action\n[1 2 ... 9],1\n", "shortened"),
        ("a.csv", "obs;action\n[0,5 1,5];1\n", "decimal commas"),
        ("a.csv", "obs;reward\n1;1,234\n", "may separate thousands"),
        ("a.csv", "obs;reward\n0,5;1.234\n", 'but line 2 has "1.234" in "reward"'),
        ("a.csv", "obs_0,obs_2,action\n1,2,3\n", '"obs_2" is where element 1'),
        ("a.csv", "obs,action,obs\n1,2,3\n", '"obs" twice'),
        ("a.csv", "obs,action\n", "no rows"),
        ("a.csv", "obs,action\n1,2\nobs,action,reward\n1,2,3\n", "line 3: it has 3 cells"),
        ("a.csv", b"obs,action\ncaf\xe9,1\n", "not in UTF-8"),
        ("a.csv", "episode,reward,loss\n1,20,0.1\n", '["episode", "reward", "loss"]'),
        ("a.csv", "obs,action" + "," * 70_000 + "\n", "more than 65536 columns"),
        ("a.csv.gz", gzip.compress(b"obs,action\n" + b"1,2\n" * 9000)[:-9], "cut off"),
        ("a.jsonl", '{"obs": 1}\n{"obs": [2\n{"obs": 3}\n', "line 2, column 10: it is not valid"),
        ("a.jsonl", '{"obs": 1, "action": 1}\n{"obs": 2}\n', '"action": line 2 has no value'),
        ("a.jsonl", '{"obs": 1}\n{"obs": 2, "action": 1}\n', '"action": line 1 has no value'),
        ("a.json", '[{"obs": 1},\n{"obs": 2}', "line 2: the array is not closed"),
        ("a.jsonl", '{"obs": ' * 100 + "1" + "}" * 100, "nested more than 64 deep"),
        ("a.parquet", b"PAR1" + bytes(100), "cut off"),
        ("a.parquet", [{"item": b"\x81"}], "MessagePack"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(cli, name, content, said):
    assert said in refusal(cli, name, content)


def test_a_row_that_never_ends_is_refused(cli):
    endless = gzip.compress(b"obs,action\n1,") + gzip.compress(b"7" * 2**20) * 200
    assert "line 2 starts a row that does not end" in refusal(cli, "log.csv.gz", endless)


def interleaved(steps):
    rows = rows_of(steps)
    return [rows[number] for number in np.argsort(steps["t"], kind="stable")]


@any_format
def test_interleaved_episodes_are_regrouped(cli, name):
    steps = make([30_000, 20_000, 25_000])
    steps["task"] = ["a" * (t % 5 + 1) for t in steps["t"]]
    assert any("interleaved" in note for note in load(cli, name, interleaved(steps))["notes"])
    assert_holds(cli, steps)


def test_environments_that_share_episode_ids_are_told_apart(cli):
    steps = make()
    steps |= {"env_id": steps["episode"], "episode": np.zeros(12, int)}
    load(cli, "log.csv", interleaved(steps))
    assert_holds(cli, steps)


def test_an_id_may_come_back_after_its_episode_has_ended(cli):
    steps = make()
    steps["episode"] %= 2
    assert not any("interleaved" in note for note in load(cli, "log.csv", rows_of(steps))["notes"])
    assert_holds(cli, steps)


def test_t_puts_rows_in_order(cli):
    rows = rows_of(make())
    assert '"t" does not grow at line 4' in refusal(cli, "log.jsonl", rows[:3] + rows[2:])
    [warning] = load(cli, "log.jsonl", rows[:2] + rows[3:], "--dry-run")["warnings"]
    assert '"t" jumps at line 3' in warning
    mixed = interleaved(without(make(), "episode"))
    message = refusal(cli, "log.jsonl", mixed)
    assert '"t" does not grow at line 2' in message and "--episode-column" in message
    load(cli, "log.jsonl", rows[3::-1] + rows[4:])
    assert_holds(cli, make())


@any_format
@pytest.mark.parametrize("keys, options", [([], []), (["t"], []), (["episode"], ["--join"])])
def test_episodes_run_on_across_files(cli, name, keys, options):
    steps = without(make(), *keys)
    rows = rows_of(steps)
    for number, piece in [(8, rows[:2]), (9, rows[2:9]), (10, rows[9:])]:
        save(cli.folder / "logs" / f"{number}-{name}", piece)
    assert len(cli.json("import", "logs", *options)["sources"]) == 1
    assert_holds(cli, steps)


def test_interleaved_episodes_run_on_across_files(cli):
    rows = interleaved(make())
    save(cli.folder / "logs" / "1.csv", rows[:4])
    save(cli.folder / "logs" / "2.csv", rows[4:])
    cli.run("import", "logs")
    assert_holds(cli, make())


@pytest.mark.parametrize("keys", [[], ["t"]])
def test_a_folder_of_separate_runs_adds_only_its_new_files(cli, keys):
    save(cli.folder / "logs" / "params.json", '{\n  "state": "finished"\n}')
    save(cli.folder / "logs" / "progress.csv", "episode,reward\n1,20\n")
    for run in range(3):
        unfinished = rows_of(without(make([5], first_id=0, seed=run), *keys))[:-1]
        save(cli.folder / "logs" / f"run-{run}.csv", unfinished)
        sources = cli.json("import", "logs")["sources"]
        assert [source["skipped"] for source in sources] == [True] * run + [False]


def batches(steps):
    names = {"episode": "eps_id", "observation": "obs", "next_observation": "new_obs"}
    columns = {names.get(key, key): column.tolist() for key, column in steps.items()}
    columns["infos"] = [{"lives": t} for t in columns["t"]]
    pieces = [slice(0, 5), slice(5, None)]
    return [{key: column[piece] for key, column in columns.items()} for piece in pieces]


def multi_agent(**policies):
    return {"type": "MultiAgentBatch", "count": 5, "policy_batches": policies}


@pytest.mark.parametrize(
    "wrap", [lambda batch: batch | {"type": "SampleBatch"}, lambda batch: multi_agent(red=batch)]
)
def test_rllib_batches(cli, wrap):
    steps = make()
    lines = [wrap(batch | {"seq_lens": [3]}) for batch in batches(steps)]
    [left_out] = load(cli, "out.json", lines)["left_out"]
    assert left_out == "seq_lens (line 1 has the wrong number of values: 1, not 5)"
    assert_holds(cli, steps | {"infos/lives": steps["t"]})


def test_several_policies_are_refused(cli):
    first, second = batches(make())
    for lines in [
        [multi_agent(red=first, blue=second)],
        [multi_agent(red=first), multi_agent(blue=second)],
    ]:
        assert '["blue", "red"]' in refusal(cli, "out.json", lines)


@pytest.mark.parametrize("name", ["batches.json", "rows.jsonl", "rows.parquet"])
def test_pickled_columns_are_refused_by_name(cli, name):
    steps, packed = without(make(), "observation", "next_observation"), {"obs": PACKED}
    packed["new_obs"] = PACKED
    lines = [row | packed for row in rows_of(steps)]
    if name == "batches.json":
        lines = [{"type": "SampleBatch"} | {k: v.tolist() for k, v in steps.items()} | packed]
    assert '["obs", "new_obs"] are pickled' in refusal(cli, name, lines)
    load(cli, name, lines, "--exclude", "obs")
    assert_holds(cli, steps)


def test_a_manifest_decides_what_is_read(cli):
    steps = without(make(), "episode", "t")
    steps |= {"done": np.arange(12), "state": np.arange(12, dtype=np.int8)}
    fields = [
        {"name": key, "key": key, "dtype": column.dtype.name, "shape": column.shape[1:]}
        for key, column in without(steps, "terminated", "truncated").items()
    ]
    second = {"end": 7, "lacks_final": False, "attributes": {"seed": {"int": "3"}}}
    manifest = {"steps": 12, "fields": fields, "priority": None, "episodes": [second]}
    table = pa.Table.from_pylist(rows_of(steps | {"episode": np.arange(12)}))
    table = table.replace_schema_metadata({"replaydb": json.dumps(manifest)})
    pq.write_table(table, cli.folder / "export.parquet")
    cli.run("import", "export.parquet")
    episodes = assert_holds(cli, steps)
    assert [episode.attributes.get("seed") for episode in episodes] == [None, 3, None]
