"""Arrays as people save them by hand, beside the episodes that they were made from."""

import cv2
import h5py
import numpy as np
import pytest
import zarr
from expected import (
    Episode,
    assert_holds,
    assert_mentions,
    either_interface,
    imported,
    joined,
    opened,
    refusal,
)

ENDS = ["terminated", "truncated", "terminated"]


def episodes(lengths=(3, 1, 4), ends=ENDS, final=True):
    random = np.random.default_rng(len(lengths))

    def one(length, end):
        fields = {
            "observation": random.random((length + final, 3), np.float32),
            "action": random.integers(9, size=(length, 2)),
            "reward": random.random(length),
        }
        return Episode(length, end, fields)

    return [one(*pair) for pair in zip(lengths, ends, strict=True)]


def lacking_final(episode):
    return episode.having({"observation": episode.fields["observation"][: episode.length]})


def flat(wanted, **names):
    return {theirs: joined(wanted, ours) for theirs, ours in names.items()}


def steps(wanted):
    names = dict(actions="action", rewards="reward", terminated="terminated", truncated="truncated")
    return flat(wanted, **names)


def observed(wanted):
    return np.concatenate([episode.fields["observation"] for episode in wanted])


def npz(cli, arrays, name="own"):
    np.savez_compressed(path := cli.folder / f"{name}.npz", **arrays)
    return path


def hdf5(cli, arrays, name="own"):
    with h5py.File(path := cli.folder / f"{name}.h5", "w") as file:
        file.update(arrays)
    return path


def zarr_store(cli, arrays, name="own"):
    group = zarr.open_group(path := cli.folder / f"{name}.zarr", mode="w")
    for key, values in arrays.items():
        group.create_array(key, data=values)
    return path


every_container = pytest.mark.parametrize("save", [npz, hdf5, zarr_store])


def assert_finals(cli, wanted):
    """For a table in which only some episodes have a final observation."""
    with opened(cli) as table:
        found = table.episodes()
        assert [(e.length, e.end) for e in found] == [(e.length, e.end) for e in wanted]
        for entry, episode in zip(found, wanted, strict=True):
            batch = table.episode(entry.id)
            observations = episode.fields["observation"]
            np.testing.assert_equal(batch["action"], episode.fields["action"])
            np.testing.assert_equal(batch["observation"], observations[: episode.length])
            # Without a final observation, the last step repeats its own.
            following = np.concatenate([observations[1 : episode.length], observations[-1:]])
            np.testing.assert_equal(batch["next_observation"], following)


@every_container
def test_transitions_need_no_options(cli, save):
    wanted = episodes((3, 3), ["terminated"] * 2)
    names = dict(observations="observation", actions="action", rewards="reward")
    arrays = flat(wanted, **names, next_observations="next_observation", dones="terminated")
    source = save(cli, arrays | {"dones": arrays["dones"].astype(int)})
    shown = cli.run("import", source, "--dry-run").stdout
    assert_mentions(shown, "arrays", '"dones" is read as terminated', "--done truncated")
    assert not cli.db.exists()
    cli.run("import", source)
    assert_holds(cli, wanted)


@either_interface
def test_other_names_get_their_meaning_from_options(cli, load):
    wanted = episodes(ends=["truncated"] * 3, final=False)
    arrays = flat(wanted, s="observation", a="action", r="reward", done="truncated")
    source = npz(cli, arrays)
    assert_mentions(refusal(cli, source), "own.npz", "--rename OLD=observation", '"s"')
    load(cli, source, rename={"s": "observation", "a": "action", "r": "reward"}, done="truncated")
    assert_holds(cli, wanted)


def test_done_beside_one_flag_is_the_other(cli):
    wanted = episodes(final=False)
    arrays = steps(wanted) | {"states": observed(wanted)}
    arrays["done"] = arrays.pop("terminated") | arrays["truncated"]
    cli.run("import", hdf5(cli, arrays))
    assert_holds(cli, wanted)


@pytest.mark.parametrize("flags", ["terminated truncated", "terminals timeouts"])
@every_container
def test_a_final_observation_after_each_episode(cli, save, flags):
    wanted = episodes()
    arrays = steps(wanted) | {"observations": observed(wanted)}
    for ours, theirs in zip(["terminated", "truncated"], flags.split(), strict=True):
        arrays[theirs] = arrays.pop(ours)
    cli.run("import", save(cli, arrays))
    assert_holds(cli, wanted)


def test_final_rows_across_blocks(cli):
    lengths = np.random.default_rng(0).integers(1, 400, 40)
    wanted = episodes(lengths, ["terminated"] * len(lengths))
    wide = [np.tile(e.fields["observation"], 300) for e in wanted]
    wanted = [e.having({"observation": own}) for e, own in zip(wanted, wide, strict=True)]
    cli.run("import", npz(cli, steps(wanted) | {"obs": observed(wanted)}), "--threads", 1)
    assert_holds(cli, wanted)


def test_one_more_observation_is_only_the_last_episodes(cli):
    *earlier, last = episodes()
    wanted = [*map(lacking_final, earlier), last]
    source = imported(cli, npz(cli, steps(wanted) | {"obs": observed(wanted)}))
    assert_mentions(source["notes"], "only the last episode")
    assert_finals(cli, wanted)


def test_another_number_of_observations_is_refused(cli):
    wanted = episodes()
    source = npz(cli, steps(wanted) | {"obs": observed(wanted)[1:]})
    message = refusal(cli, source)
    assert_mentions(message, "own.npz", '"obs" has 10 rows', '"actions" has 8', "3 episodes")


@pytest.mark.parametrize(
    "ends",
    [
        {"episode_ends": [3, 4, 8]},
        {"episode_ends": [2, 3, 7]},
        {"episode_ends": [0, 0, 1, 1, 0, 0, 0, 1]},
        {"episode_starts": [0, 3, 4]},
        {"episode_starts": [True, False, False, True, True, False, False, False]},
        {"episode_lengths": [3, 1, 4]},
    ],
)
def test_bounds_in_an_array_of_their_own(cli, ends):
    wanted = episodes(ends=["truncated"] * 3)
    arrays = flat(wanted, actions="action", rewards="reward") | {"states": observed(wanted)}
    wrong = npz(cli, arrays | {"episode_lengths": [3, 1, 9]}, "wrong")
    assert_mentions(refusal(cli, wrong), "episode_lengths", "13 steps", "8 rows")
    cli.run("import", npz(cli, arrays | ends))
    assert_holds(cli, wanted)


@pytest.mark.parametrize("name", ["episode", "run"])
def test_a_column_of_episodes(cli, name):
    wanted = episodes(ends=["cut"] * 3)
    arrays = flat(wanted, action="action", reward="reward") | {"obs": observed(wanted)}
    option = ["--episode-column", name] * (name == "run")
    mixed = npz(cli, arrays | {name: [7, 8, 7, 8, 7, 8, 7, 8]}, "mixed")
    assert_mentions(refusal(cli, mixed, *option), f'"{name}" comes back in row 2', "interleaved")
    cli.run("import", npz(cli, arrays | {name: np.repeat([7, 5, 9], [3, 1, 4])}), *option)
    numbered = zip(wanted, [7, 5, 9], strict=True)
    assert_holds(cli, [Episode(e.length, e.end, e.fields, {name: n}) for e, n in numbered])


def test_a_step_limit(cli):
    wanted = episodes((3, 3, 2), ["truncated", "truncated", "cut"])
    arrays = flat(wanted, action="action", reward="reward") | {"obs": observed(wanted)}
    cli.run("import", npz(cli, arrays), "--step-limit", 3)
    assert_holds(cli, wanted)


def test_ends_that_d4rl_has_no_name_for(cli):
    wanted = episodes(final=False)
    names = dict(observations="observation", actions="action", rewards="reward")
    cli.run(
        "import", hdf5(cli, flat(wanted, **names, terminals="terminated", truncations="truncated"))
    )
    assert_holds(cli, wanted)


def test_a_last_row_that_is_no_step(cli):
    wanted = episodes(ends=["terminated"] * 3)
    arrays = {"obs": observed(wanted)}
    for name in ["action", "reward"]:
        padded = [np.concatenate([e.fields[name], e.fields[name][:1] * 0]) for e in wanted]
        arrays[name] = np.concatenate(padded)
    arrays["done"] = np.isin(np.arange(11), [3, 5, 10])
    cli.run("import", npz(cli, arrays), "--last-row", "final")
    assert_holds(cli, wanted)


def maniskill(cli):
    wanted = episodes((4, 2, 3))
    wanted = [e.having({"env_states/cube": e.fields["observation"] * 2}) for e in wanted]
    with h5py.File(path := cli.folder / "trajectory.h5", "w") as file:
        for number, episode in zip([0, 2, 10], wanted, strict=True):
            group = file.create_group(f"traj_{number}")
            group.update(steps([episode]))
            group["obs"] = episode.fields["observation"]
            group["env_states/cube"] = episode.fields["env_states/cube"]
            group.attrs["seed"] = number
            episode.attributes.update(seed=number, group=f"traj_{number}")
        file["traj_0/terminated"][1] = True
    return path, wanted


def test_maniskill_is_not_divided_at_an_early_success(cli):
    path, wanted = maniskill(cli)
    source = imported(cli, path)
    assert_mentions(source["notes"], "--axes step")
    assert_mentions(source["warnings"], "flag before its last step")
    assert_holds(cli, wanted)


def test_groups_are_divided_at_flags_on_request(cli):
    path, [first, *others] = maniskill(cli)
    cli.run("import", path, "--axes", "step", "--exclude", "env_states")
    halves = [lacking_final(first.between(0, 2, "terminated")), first.between(2, 4, "terminated")]
    assert_finals(cli, halves + others)


@pytest.mark.parametrize("group", ["episode_{}", "data/demo_{}", "runs/{}"])
@every_container
def test_a_group_for_each_episode(cli, save, group):
    wanted, arrays = episodes(final=False), {}
    for number, episode in zip([1, 9, 10], wanted, strict=True):
        own = steps([episode]) | {"observations": observed([episode])}
        own["terminations"] = own.pop("terminated")
        arrays |= {f"{group.format(number)}/{key}": values for key, values in own.items()}
    source = imported(cli, save(cli, arrays | {"about/version": np.arange(2)}))
    assert_mentions(source["left_out"], "about/version")
    assert_holds(cli, wanted)


def test_splits_are_named_and_can_be_chosen(cli):
    wanted = episodes(final=False)
    arrays = {}
    for split, own in [("test", wanted[:1]), ("train", wanted[1:])]:
        arrays |= {f"{split}/{k}": v for k, v in (steps(own) | {"obs": observed(own)}).items()}
    source = hdf5(cli, arrays)
    assert "--split" in cli.run("import", source, "--dry-run").stdout
    assert_mentions(refusal(cli, source, "--split", "val"), '"val"', "train")
    cli.run("import", source, "--split", "train")
    assert_holds(cli, wanted[1:])


def test_a_file_for_each_episode(cli):
    wanted = episodes(ends=["truncated"] * 3)
    (cli.folder / "all").mkdir()
    for number, episode in zip([1, 2, 10], wanted, strict=True):
        arrays = flat([episode], actions="action", rewards="reward") | {"obs": observed([episode])}
        npz(cli, arrays, f"all/episode_{number}")
    cli.run("import", cli.folder / "all")
    assert_holds(cli, wanted)


def padded(wanted, length, fill="constant"):
    def stack(arrays, length):
        pad = [np.pad(a, [(0, length - len(a))] + [(0, 0)] * (a.ndim - 1), fill) for a in arrays]
        return np.stack(pad)

    arrays = {k: stack([steps([e])[k] for e in wanted], length) for k in steps(wanted)}
    observations = [episode.fields["observation"] for episode in wanted]
    return arrays | {"obs": stack(observations, length + len(observations[0]) - wanted[0].length)}


def turned(arrays):
    return {key: np.ascontiguousarray(values.swapaxes(0, 1)) for key, values in arrays.items()}


@pytest.mark.parametrize("turn", [dict, turned])
@pytest.mark.parametrize("final", [False, True])
@every_container
def test_axes_of_episode_and_time(cli, save, turn, final):
    wanted = episodes((4, 2, 3), final=final)
    source = imported(cli, save(cli, turn(padded(wanted, 4, "edge"))))
    assert_mentions(source["notes"], "time,episode" if turn is turned else "episode,time")
    assert_holds(cli, wanted)


@pytest.mark.parametrize("stated", ["lengths", "mask"])
def test_padding_that_an_array_states(cli, stated):
    wanted = episodes((4, 2, 3), ["truncated"] * 3)
    arrays = padded(wanted, 4)
    del arrays["terminated"], arrays["truncated"]
    arrays[stated] = {"lengths": [4, 2, 3], "mask": np.arange(4) < np.c_[[4, 2, 3]]}[stated]
    cli.run("import", npz(cli, arrays))
    masks = [{"mask": np.ones(e.length, bool)} if stated == "mask" else {} for e in wanted]
    assert_holds(cli, [e.having(mask) for e, mask in zip(wanted, masks, strict=True)])


@either_interface
def test_axes_that_can_be_read_in_several_ways_need_an_option(cli, load):
    wanted = episodes((4, 2, 3), final=False)
    source = npz(cli, padded(wanted, 4))
    choices = ["--axes", "episode,time for 3 episodes", "time,env for 4 env", "step for 3 steps"]
    assert_mentions(refusal(cli, source), "own.npz", *choices)
    load(cli, source, axes="episode,time")
    assert_holds(cli, wanted)


@pytest.mark.parametrize("turn, axes", [(dict, "env,time"), (turned, "time,env")])
def test_environments_go_on_after_a_flag(cli, turn, axes):
    lengths = [(900, 700, 1400), (3000,), (1, 2999)]
    lines = [episodes(own, [*["terminated"] * (len(own) - 1), "cut"]) for own in lengths]
    wide = [
        [e.having({"observation": np.tile(e.fields["observation"], 99)}) for e in own]
        for own in lines
    ]
    lines = [[*map(lacking_final, own[:-1]), own[-1]] for own in wide]
    each = [steps(own) | {"obs": observed(own)} for own in lines]
    source = hdf5(cli, turn({key: np.stack([own[key] for own in each]) for key in each[0]}))
    message = refusal(cli, source)
    assert axes in message and "step for" not in message
    cli.run("import", source, "--axes", axes)
    assert_finals(cli, [episode for own in lines for episode in own])


def test_a_rollout_buffer_begins_episodes_at_its_starts(cli):
    wanted = episodes((3, 2, 1, 4), ["truncated"] * 4, final=False)
    arrays = flat(wanted, observations="observation", actions="action", rewards="reward")
    arrays["episode_starts"] = np.isin(np.arange(10), [0, 3, 6]).astype(np.float32)
    source = npz(cli, turned({k: v.reshape(2, 5, *v.shape[1:]) for k, v in arrays.items()}))
    assert "time,env" in refusal(cli, source)
    cli.run("import", source, "--axes", "time,env")
    assert_holds(cli, wanted)


def test_vectors_of_one_length_are_no_second_axis(cli):
    arrays = {"obs": np.random.default_rng(0).random((6, 4)), "actions": np.ones((6, 3))}
    assert_mentions(imported(cli, npz(cli, arrays))["notes"], "--step-limit")
    fields = {"observation": arrays["obs"], "action": arrays["actions"]}
    assert_holds(cli, [Episode(6, "cut", fields)])


def aloha(path, length, compress):
    """As its recorder writes an episode, and what its loader makes of that."""
    random = np.random.default_rng(length)
    ramp = np.linspace(0, 1, 32)[:, None, None] * np.linspace(0.5, 1, 48)[:, None]
    frames = np.uint8(ramp * np.c_[250, 120, 20] * random.uniform(0.5, 1, (length, 1, 1, 1)))
    fields = {
        "observation/qpos": random.random((length, 14)),
        "action": random.random((length, 14)),
    }
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=compress)
        file["observations/qpos"], file["action"] = fields.values()
        if compress:
            files = [cv2.imencode(".jpg", f, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for f in frames]
            file["compress_len"] = np.float32([[len(own) for own in files]] * 2)
            rows = np.stack([np.pad(own, (0, 2000 + length - len(own))) for own in files])
            frames = np.stack([cv2.imdecode(row, 1) for row in rows])
        file["observations/images/top"] = rows if compress else frames
    return Episode(length, "truncated", fields | {"observation/images/top": frames}, {"sim": False})


@pytest.mark.parametrize("options", [[], ["--decode-images"]])
@pytest.mark.parametrize("compress", [False, True])
def test_aloha_gives_its_loaders_frames(cli, compress, options):
    (folder := cli.folder / "demos").mkdir()
    wanted = [aloha(folder / f"{name}.hdf5", n, compress) for name, n in [("a", 5), ("b", 2)]]
    assert [s["format"] for s in cli.json("import", folder, *options)["sources"]] == ["aloha"] * 2
    assert_holds(cli, wanted)
    cli.run("export", cli.folder / "out", "--format", "lerobot", "--fps", 50)
    cli.db.unlink()
    cli.run("import", cli.folder / "out")
    with opened(cli) as table:
        frames = table.get(table.ids())["observation/images/top"]
    np.testing.assert_equal(frames, joined(wanted, "observation/images/top"))


def test_a_frame_that_is_cut_off_is_named(cli):
    aloha(path := cli.folder / "episode_0.hdf5", 5, True)
    with h5py.File(path, "a") as file:
        file["observations/images/top"][3, 650:] = 0
    assert_mentions(refusal(cli, path), "episode_0.hdf5", "images/top", "row 3", "cut off")
