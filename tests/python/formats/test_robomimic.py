"""robomimic's and LIBERO's HDF5 files, as their conversion scripts lay them out."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import seeded
from expected import (
    Episode,
    assert_holds,
    assert_mentions,
    cut_off,
    either_interface,
    ending,
    imported,
    opened,
    overwrite,
    refusal,
    refused,
)

TASK = "put the bowl on the plate"
IN_FILE = {"observation": "obs", "next_observation": "next_obs", "action": "actions"}
IN_FILE |= {"reward": "rewards"}


def demos(final=True):
    """Success is flagged over several rows, only midway, and never."""
    random, episodes = np.random.RandomState(0), []
    for number, dones in [(0, [0, 0, 1, 1, 1]), (2, [0, 1, 0, 0]), (10, [0, 0, 0, 0, 0, 0])]:
        rows = len(dones)
        fields = {
            "observation/eef_pos": random.rand(rows + final, 3),
            "observation/agentview_image": seeded.frames(random, rows + final, 8, 8),
            "action": random.rand(rows, 7),
            "reward": random.rand(rows),
            "states": random.rand(rows, 4),
            "dones": np.array(dones),
        }
        episodes.append(Episode(rows, ending(dones[-1]), fields, {"demo": f"demo_{number}"}))
    return episodes


def libero():
    episodes = []
    for demo in demos(final=False):
        last = (np.arange(demo.length) == demo.length - 1).astype(np.uint8)
        demo = demo.having({"reward": last, "dones": last})
        episodes.append(
            replace(demo, end="terminated", attributes={"task": TASK} | demo.attributes)
        )
    return episodes


def write(cli, episodes, **attributes):
    path = cli.folder / "demos.hdf5"
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(attributes)
        for episode in episodes:
            demo = data.create_group(episode.attributes["demo"])
            demo.attrs.update(num_samples=episode.length, model_file="<mujoco/>" * 4000)
            for name, values in episode.batch().items():
                head, slash, rest = name.partition("/")
                if name not in ("terminated", "truncated"):
                    key = IN_FILE.get(head, head) + slash + rest
                    demo.create_dataset(key, data=values, compression="gzip")
        file["mask/train"] = np.array(["demo_0", "demo_7", "demo_10"], "S")
        file["mask/valid"] = np.array(["demo_2"], "S")
    return path


def write_libero(cli):
    info = json.dumps({"problem_name": "kitchen", "language_instruction": TASK})
    return write(cli, libero(), problem_info=info)


@pytest.mark.parametrize("final", [True, False])
def test_each_demo_is_an_episode(cli, final):
    summary = imported(cli, write(cli, demos(final), total=15, env_args='{"env_name": "Lift"}'))
    assert (summary["format"], summary["episodes"]) == ("robomimic", 3)
    assert summary["mapping"]["observation/eef_pos"].endswith("obs/eef_pos")
    assert_holds(cli, demos(final))
    with opened(cli) as table:
        assert "model_file" not in table.episodes()[0].attributes


def test_an_episode_is_cut_where_next_obs_is_not_the_following_obs(cli):
    *others, last = demos()
    path, before = write(cli, demos()), last.between(0, 2, "cut")
    moved = before.fields["observation/eef_pos"] + [[0], [0], [1]]
    with h5py.File(path, "a") as file:
        file["data/demo_10/next_obs/eef_pos"][1] = moved[2]
    cli.run("import", path)
    before = before.having({"observation/eef_pos": moved})
    assert_holds(cli, [*others, before, last.between(2, 6, "truncated")])


def test_raw_demonstrations_have_only_states_and_actions(cli):
    raw = [
        replace(demo, end="truncated", fields={k: demo.fields[k] for k in ("states", "action")})
        for demo in demos()
    ]
    cli.run("import", write(cli, raw))
    assert_holds(cli, raw)


def test_empty_states_are_left_out(cli):
    path = write(cli, demos())
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            overwrite(demo, "states", lambda _: np.zeros(0))
    assert_mentions(imported(cli, path)["left_out"], "states")
    assert_holds(cli, [demo.without("states") for demo in demos()])


@either_interface
@pytest.mark.parametrize(("split", "chosen"), [("train", [0, 2]), ("valid", [1])])
def test_a_mask_chooses_demos(cli, load, split, chosen):
    load(cli, write(cli, demos()), split=split)
    assert_holds(cli, [demos()[number] for number in chosen])


def test_an_unknown_mask_is_refused_with_the_choices(cli):
    assert_mentions(refusal(cli, write(cli, demos()), "--split", "tset"), "tset", "valid")


def test_dones_can_mean_truncated(cli):
    cli.run("import", write(cli, demos()), "--done", "truncated")
    assert_holds(cli, [replace(demo, end="truncated") for demo in demos()])


@either_interface
def test_libero_can_be_kept_as_stored(cli, load):
    load(cli, write_libero(cli), realign=False)
    assert_holds(cli, libero())


def test_liberos_raw_demonstrations_are_not_realigned(cli):
    raw = [d.without("observation/eef_pos", "observation/agentview_image") for d in libero()]
    cli.run("import", write(cli, raw, problem_info=json.dumps({"language_instruction": TASK})))
    assert_holds(cli, raw)


@either_interface
@pytest.mark.parametrize("is_described", [True, False])
def test_libero_pairs_an_observation_with_the_action_taken_there(cli, load, is_described):
    path = write_libero(cli) if is_described else write(cli, libero())
    load(cli, path, exclude=["states", "dones"], **({} if is_described else {"realign": True}))
    wanted = [
        replace(demo, length=demo.length - 1, attributes=demo.attributes if is_described else {})
        .having({name: demo.fields[name][1:] for name in ("action", "reward")})
        .without("states", "dones")
        for demo in libero()
    ]
    assert_holds(cli, wanted)


def test_a_cut_off_file_is_refused(cli):
    path = write(cli, demos())
    with refused(cli, path, path.name, "cut off"):
        cut_off(path)


@pytest.mark.parametrize("name", ["rewards", "obs/eef_pos", "next_obs/eef_pos"])
@pytest.mark.parametrize("damage", ["short", "wide", "missing"])
def test_an_inconsistent_demo_is_refused(cli, name, damage):
    path = write(cli, demos())
    with refused(cli, path, path.name, "demo_10", name.split("/")[-1].rstrip("s")):
        with h5py.File(path, "a") as file:
            demo = file["data/demo_10"]
            if damage == "missing":
                del demo[name]
            else:
                overwrite(demo, name, lambda v: v[:-1] if damage == "short" else np.c_[v, v])
