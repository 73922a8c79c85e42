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
