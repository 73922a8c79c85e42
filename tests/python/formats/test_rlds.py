"""RLDS datasets that TensorFlow Datasets wrote, and variations on them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import seeded
import tfrecord
from expected import (
    FIXTURES,
    Episode,
    assert_holds,
    assert_mentions,
    copy_of,
    cut_off,
    either_interface,
    ending,
    imported,
    opened,
    pixels,
    refusal,
    refused,
)

CONTROL = FIXTURES / "rlds-control"
SECOND_SHARD = "seeded-train.tfrecord-00001-of-00002"


def read(episode, last_row):
    steps = episode["steps"]
    length = len(steps["is_first"]) - (last_row == "final")
    fields = {
        name: values if name.startswith("observation") else values[:length]
        for name, values in steps.items()
        if not name.startswith("is_")
    }
    is_terminal = steps["is_terminal"][-1]
    end = ending(is_terminal) if is_terminal or steps["is_last"][-1] else "cut"
    metadata = episode.get("episode_metadata", {})
    attributes = {f"episode_metadata/{name}": value for name, value in metadata.items()}
    return Episode(length, end, fields, attributes or {"episode_id": episode["episode_id"]})


def control(*splits, last_row="final"):
    return [read(episode, last_row) for split in splits for episode in seeded.rlds_control(split)]


def robot(fixture, last_row):
    [shard] = (FIXTURES / fixture).rglob("*.tfrecord-*")
    episodes = seeded.rlds_robot()
    for episode, record in zip(episodes, tfrecord.records(shard), strict=True):
        steps = episode["steps"]
        for name in ("observation/jpeg", "observation/gray"):
            frames = pixels(tfrecord.strings(record, f"steps/{name}"))
            steps[name] = frames.reshape(steps[name].shape)
        steps["observation/rounded"] = steps["observation/rounded"].astype("f4").astype("f8")
        if fixture == "rlds-robot":
            steps["objects"] = [np.arange(n + 1, dtype="i4") for n in range(len(steps["reward"]))]
    return [read(episode, last_row) for episode in episodes]


def edit_info(source, change):
    path = source / "1.0.0" / "dataset_info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


def test_the_tests_own_records_are_framed_as_tensorflows():
    shard = CONTROL / "1.0.0" / SECOND_SHARD
    assert b"".join(map(tfrecord.framed, tfrecord.records(shard))) == shard.read_bytes()


@pytest.mark.parametrize("source", [CONTROL, CONTROL / "1.0.0"], ids=["root", "version"])
def test_an_empty_last_row_is_the_final_observation(cli, source):
    summary = imported(cli, source)
    assert (summary["format"], summary["episodes"], summary["steps"]) == ("rlds", 5, 21)
    assert summary["mapping"]["observation"].endswith("observation")
    assert summary["warnings"] == []
    assert_mentions(summary["notes"], "final")
    assert_mentions(summary["notes"] + summary["left_out"], "eval")
    assert_holds(cli, control("train"))


def test_a_last_row_with_an_action_is_a_step_in_every_encoding(cli):
    summary = imported(cli, FIXTURES / "rlds-robot")
    assert_mentions(summary["notes"], "last.row")
    assert_mentions(summary["left_out"], "points")
    assert_holds(cli, robot("rlds-robot", "step"))


@pytest.mark.parametrize("fixture", ["rlds-old", "rlds-proto"])
def test_the_older_dialects_of_features(cli, fixture):
    cli.run("import", FIXTURES / fixture)
    assert_holds(cli, [e.without(*seeded.NOT_IN_OLD_TFDS) for e in robot(fixture, "step")])


@either_interface
def test_an_empty_last_row_can_be_read_as_a_step(cli, load):
    load(cli, CONTROL, last_row="step")
    assert_holds(cli, control("train", last_row="step"))


def test_a_last_row_that_is_read_as_final_warns_of_its_reward(cli):
    done = cli.run("import", FIXTURES / "rlds-robot", "--last-row", "final", "--json")
    assert_mentions(json.loads(done.stdout)["sources"][0]["warnings"], "reward")
    assert_mentions(done.stderr, "reward")
    assert_holds(cli, robot("rlds-robot", "final"))


@pytest.mark.parametrize("name", ["reward", "action"])
@pytest.mark.parametrize("with_steps", [[0], [3], [0, 1, 2, 3]])
def test_each_episode_has_its_own_reading(cli, tmp_path, name, with_steps):
    episodes = seeded.rlds_control("train")
    for number in with_steps:
        episodes[number]["steps"][name][-1] = 1
    tfrecord.write_rlds(tmp_path / "own", episodes)
    assert imported(cli, "own")["warnings"] == []
    wanted = [read(e, "step" if n in with_steps else "final") for n, e in enumerate(episodes)]
    with opened(cli) as table:
        found = table.episodes()
        assert [(e.length, e.end) for e in found] == [(e.length, e.end) for e in wanted]
        for entry, episode in zip(found, wanted, strict=True):
            stored = table.episode(entry.id)
            for key, values in episode.batch().items():
                np.testing.assert_array_equal(stored[key], values)


def test_a_discrete_action_of_zero_is_a_step_if_others_that_end_alike_are(cli, tmp_path):
    def episode(actions, terminates):
        last = np.arange(3) == 2
        steps = {"observation": np.float32([[0], [1], [2]]), "action": np.int64(actions)}
        steps |= {"reward": np.zeros(3, "f4"), "is_first": last[::-1], "is_last": last}
        return {"episode_id": 1, "steps": steps | {"is_terminal": last & terminates}}

    endings = [([1, 1, 0], False), ([1, 0, 1], False), ([1, 1, 0], True)]
    tfrecord.write_rlds(tmp_path / "own", [episode(*ending) for ending in endings])
    imported(cli, "own")
    with opened(cli) as table:
        assert [episode.length for episode in table.episodes()] == [3, 3, 2]


def test_an_excluded_action_still_tells_what_the_last_row_is(cli, tmp_path):
    episodes = seeded.rlds_control("train")
    episodes[1]["steps"]["action"][-1] = 1
    tfrecord.write_rlds(tmp_path / "own", episodes)
    assert imported(cli, "own", "--exclude", "action")["steps"] == 22


def test_episodes_that_never_set_a_flag_are_cut(cli, tmp_path):
    episodes = seeded.rlds_control("train")
    for episode in episodes:
        episode["steps"]["is_last"][:] = episode["steps"]["is_terminal"][:] = False
        del episode["steps"]["reward"]
    tfrecord.write_rlds(tmp_path / "own", episodes)
    cli.run("import", "own")
    assert_holds(cli, [read(episode, "step") for episode in episodes])


@either_interface
@pytest.mark.parametrize(
    ("split", "read_in_order"),
    [("eval", ["eval"]), ("eval,train", ["eval", "train"]), ("all", ["eval", "train"])],
)
def test_splits_can_be_chosen(cli, load, split, read_in_order):
    load(cli, CONTROL, split=split)
    assert_holds(cli, control(*read_in_order))


def test_another_split_is_another_source(cli):
    for split in ("train", "eval", "train"):
        cli.run("import", CONTROL, "--split", split)
    assert_holds(cli, control("train", "eval"))


def test_an_unknown_split_is_refused_with_the_choices(cli):
    assert_mentions(refusal(cli, CONTROL, "--split", "tset"), "tset", "train", "eval")


def test_without_a_train_split_the_first_is_read(cli):
    source = copy_of(cli, "rlds-control")
    edit_info(source, lambda info: info["splits"].pop())
    cli.run("import", source)
    assert_holds(cli, control("eval"))


def test_a_single_shard(cli):
    cli.run("import", CONTROL / "1.0.0" / SECOND_SHARD)
    assert_holds(cli, control("train")[2:])


def test_a_dictionary_is_chosen_by_its_name_in_the_source(cli):
    cli.run("import", FIXTURES / "rlds-robot", "--fields", "steps/action")
    episodes = robot("rlds-robot", "step")
    actions = ["action/world_vector", "action/open_gripper"]
    assert_holds(cli, [replace(e, fields={k: e.fields[k] for k in actions}) for e in episodes])


def test_a_one_row_episode_has_no_step_and_is_reported(cli, tmp_path):
    episodes = seeded.rlds_control("train")
    episodes[1]["steps"] = {name: values[-1:] for name, values in episodes[1]["steps"].items()}
    episodes[1]["steps"]["is_first"] = np.array([True])
    tfrecord.write_rlds(tmp_path / "own", episodes)
    assert imported(cli, "own")["warnings"]
    with opened(cli) as table:
        assert [e.attributes["episode_id"] for e in table.episodes()] == [500, 502, 503, 504]


def flip_a_bit(shard):
    data = bytearray(shard.read_bytes())
    data[-30] ^= 1
    shard.write_bytes(data)


def keep_one_record(shard):
    shard.write_bytes(tfrecord.framed(tfrecord.records(shard)[0]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_off, "cut off"),
        (flip_a_bit, "checksum"),
        (keep_one_record, "record|episode"),
        (lambda shard: shard.unlink(), "missing|no such|not found"),
    ],
    ids=["cut", "bit", "short", "missing"],
)
def test_a_damaged_shard_is_refused(cli, damage, cause):
    source = copy_of(cli, "rlds-control")
    with refused(cli, source, SECOND_SHARD, cause):
        damage(source / "1.0.0" / SECOND_SHARD)


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_a_cut_off_description_is_refused(cli, name):
    source = copy_of(cli, "rlds-control")
    with refused(cli, source, name):
        cut_off(source / "1.0.0" / name)


@pytest.mark.parametrize(
    "action", [np.zeros((1, 2), "f4"), np.zeros(3, "f4"), np.zeros((2, 2), int), None], ids=str
)
def test_a_record_that_does_not_fit_the_features_is_refused(cli, tmp_path, action):
    episodes = seeded.rlds_control("train")
    shard = tfrecord.write_rlds(tmp_path / "own", episodes)
    with refused(cli, "own", shard.name, "action", "(record|episode) [34]"):
        del episodes[3]["steps"]["action"]
        episodes[3]["steps"] |= {} if action is None else {"action": action}
        tfrecord.write_rlds(tmp_path / "own", episodes)


def test_another_container_is_refused_by_name(cli):
    source = copy_of(cli, "rlds-control")
    with refused(cli, source, "rlds-control", "array_record"):
        edit_info(source, lambda info: info.update(fileFormat="array_record"))


@pytest.mark.parametrize("split", [None, "eval"])
def test_without_dataset_info_the_shards_names_give_the_splits(cli, split):
    source = copy_of(cli, "rlds-control")
    (source / "1.0.0" / "dataset_info.json").unlink()
    (source / "1.0.0" / f"{SECOND_SHARD}_index.json").write_text("{}")
    assert imported(cli, source, *(["--split", split] if split else []))["warnings"] == []
    assert_holds(cli, control(split or "train"))


def test_without_dataset_info_missing_shards_are_counted(cli):
    folder = copy_of(cli, "rlds-control") / "1.0.0"
    for name in ("dataset_info.json", SECOND_SHARD):
        (folder / name).unlink()
    assert_mentions(imported(cli, folder)["warnings"], "1 of the 2 shards")
    assert_holds(cli, control("train")[:2])
    for shard in folder.glob("*.tfrecord*"):
        shard.unlink()
    assert_mentions(refusal(cli, folder), "no shard")


def test_fixed_sequences_and_undeclared_sides_that_agree_are_tensors(cli):
    [reason] = imported(cli, FIXTURES / "rlds-sides")["left_out"]
    assert_mentions(reason, "growing", "no fixed shape")
    assert_holds(cli, [read(e, "step").without("growing") for e in seeded.rlds_sides()])


def test_only_the_episodes_that_are_taken_must_agree_in_their_sides(cli):
    cli.run("import", FIXTURES / "rlds-sides", "--max-episodes", 2)
    assert_holds(cli, [read(episode, "step") for episode in seeded.rlds_sides()[:2]])


def test_a_sequence_that_is_not_of_its_declared_length_is_refused(cli):
    features = copy_of(cli, "rlds-sides") / "1.0.0" / "features.json"
    features.write_text(features.read_text().replace('"length": "3"', '"length": "6"'))
    assert_mentions(refusal(cli, features.parent), "record 0", "grid", "sequence of 3")


@pytest.mark.parametrize("most", [1, 2, 3])
def test_a_limit_needs_nothing_after_its_last_episode(cli, most):
    folder = copy_of(cli, "rlds-control") / "1.0.0"
    left = most
    for shard in sorted(folder.glob("*-train.*")):
        kept = tfrecord.records(shard)[:left]
        shard.write_bytes(b"".join(map(tfrecord.framed, kept)) + b"?" * (len(kept) == left))
        left -= len(kept)
        if not kept:
            shard.unlink()
    cli.run("import", folder, "--max-episodes", most)
    assert_holds(cli, control("train")[:most])


def test_a_record_without_a_step_does_not_count_towards_a_limit(cli, tmp_path):
    episodes = seeded.rlds_control("train")
    episodes[1]["steps"] = {name: values[-1:] for name, values in episodes[1]["steps"].items()}
    tfrecord.write_rlds(tmp_path / "own", episodes)
    cli.run("import", "own", "--max-episodes", 2)
    assert_holds(cli, [read(episodes[number], "final") for number in (0, 2)])


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 256), ("int16", -32769), ("bool", 2)])
def test_an_integer_that_does_not_fit_its_type_is_refused(cli, tmp_path, dtype, value):
    episodes = seeded.rlds_control("train")
    for number, episode in enumerate(episodes):
        counts = np.full(len(episode["steps"]["reward"]), value if number else 1)
        episode["steps"]["count"] = counts if number else counts.astype(dtype)
    tfrecord.write_rlds(tmp_path / "own", episodes)
    assert_mentions(refusal(cli, "own"), "record 1", f"{value} does not fit {dtype}")
