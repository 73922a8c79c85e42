"""OGBench, ExORL, DreamerV2, V-D4RL, DreamerV3 and Stable Baselines, laid out as they write."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import seeded
from expected import Episode, assert_holds, assert_mentions, cut_off, ending, imported, refused
from reference import write_hdf5

LENGTHS = [5, 1, 8, 3]


def play(**shapes):
    """Even episodes terminate. The named fields have a final value."""
    random, episodes = np.random.RandomState(0), []
    for number, length in enumerate(LENGTHS):
        fields = {
            name.replace("__", "/"): seeded.floats(random, length + 1, *shape)
            for name, shape in shapes.items()
        }
        fields["action"] = seeded.floats(random, length, 2)
        fields["reward"] = seeded.floats(random, length)
        episodes.append(Episode(length, ending(number % 2 == 0), fields))
    return episodes


def with_discount(episode):
    return episode.having({"discount": 1 - episode.batch()["terminated"].astype(np.float32)})


def rows_of(episode, late=("action", "reward", "discount"), flags=False):
    """T+1 rows. What is `late` arrives with the following observation."""
    rows = {}
    for name, values in episode.fields.items():
        if len(values) == episode.length:
            filler = np.full_like(values[:1], name == "discount")
            values = np.concatenate([filler, values] if name in late else [values, filler])
        rows[name.removeprefix("observation/")] = values
    if flags:
        rows |= seeded.rlds_flags(episode.length + 1, episode.end == "terminated")
    return rows


def end_to_end(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def save(path, arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def ogbench(folder):
    episodes = [
        replace(e.without("reward"), end="truncated") for e in play(observation=[4], qpos=[3])
    ]
    rows = end_to_end([rows_of(episode, late=(), flags=True) for episode in episodes])
    rows["action"][rows["is_last"]] = 0.5
    names = {"observations": "observation", "actions": "action", "terminals": "is_last"}
    arrays = {key: rows[name] for key, name in (names | {"qpos": "qpos"}).items()}
    return [save(folder / "antmaze-v0.npz", arrays)], episodes


def exorl(folder):
    episodes = [with_discount(episode) for episode in play(observation=[4], physics=[6])]
    episodes = [
        e.having({k: e.fields[k][:, None] for k in ("reward", "discount")}) for e in episodes
    ]
    paths = [
        save(folder / f"episode_{8 + number}_{episode.length}.npz", rows_of(episode))
        for number, episode in enumerate(episodes)
    ]
    return paths, episodes


def dreamer_v2(folder, flags=True):
    episodes = play(observation__image=[4, 4, 3], observation__velocity=[2])
    # With flags the discount stays 1, so that only they can tell the ending.
    episodes = [
        e.having({"discount": np.ones(e.length, np.float32)}) if flags else with_discount(e)
        for e in episodes
    ]
    paths = [
        save(
            folder / f"20240101T00000{number}-{9 - number:032x}-{e.length}.npz",
            rows_of(e, flags=flags),
        )
        for number, e in enumerate(episodes)
    ]
    return paths, episodes


def vd4rl_64(folder):
    return dreamer_v2(folder, flags=False)


def vd4rl_84(folder):
    episodes = [with_discount(episode) for episode in play(observation=[3, 4, 4])]
    parts = [rows_of(e) | {"step_type": np.r_[0.0, [1] * (e.length - 1), 2]} for e in episodes]
    folder.mkdir()
    return [write_hdf5(folder / "shard_0.hdf5", end_to_end(parts))], episodes


def dreamer_v3_episodes():
    random = np.random.RandomState(1)
    return [
        episode.having(
            {
                "stepid": random.randint(0, 256, (episode.length, 20)).astype(np.uint8),
                "dyn/deter": seeded.floats(random, episode.length, 4),
            }
        )
        for episode in play(observation__image=[4, 4, 3], observation__position=[2])
    ]


def chain(folder, episodes, letter, size, first_second=0):
    """The ids count down, so that their order is not the chain's."""
    rows = end_to_end([rows_of(episode, late=["reward"], flags=True) for episode in episodes])
    starts, paths = range(0, len(rows["reward"]), size), []
    ids = [f"{letter * 20}{99 - number}" for number in range(len(starts))] + ["0" * 22]
    for number, start in enumerate(starts):
        chunk = {key: values[start : start + size] for key, values in rows.items()}
        time = f"20240101T0000{first_second + 2 * number:02}F000000"
        name = f"{time}-{ids[number]}-{ids[number + 1]}-{len(chunk['reward'])}.npz"
        paths.append(save(folder / name, chunk))
    return paths


def dreamer_v3(folder):
    return chain(folder, dreamer_v3_episodes(), "a", size=4), dreamer_v3_episodes()


def stable_baselines(folder, observations=None):
    episodes = [replace(episode, end="truncated") for episode in play()]
    observe = observations or (lambda episode: 2 * episode.fields["action"])
    episodes = [episode.having({"observation": observe(episode)}) for episode in episodes]
    rows = end_to_end([episode.fields for episode in episodes])
    arrays = {
        "obs": rows["observation"].astype(str) if observations else rows["observation"],
        "actions": rows["action"],
        "rewards": rows["reward"],
        "episode_starts": np.concatenate([np.arange(length) == 0 for length in LENGTHS]),
        "episode_returns": np.array([episode.fields["reward"].sum() for episode in episodes]),
    }
    return [save(folder / "expert.npz", arrays)], episodes


FORMATS = {
    ogbench: "ogbench",
    exorl: "episode-npz",
    dreamer_v2: "episode-npz",
    vd4rl_64: "episode-npz",
    vd4rl_84: "vd4rl",
    dreamer_v3: "dreamerv3",
    stable_baselines: "sb-expert",
}
every_family = pytest.mark.parametrize("write", FORMATS)


def edit(path, change):
    if path.suffix == ".npz":
        save(path, change(dict(np.load(path))))
    else:
        with h5py.File(path) as file:
            arrays = {key: file[key][()] for key in file}
        write_hdf5(path, change(arrays))


@every_family
@pytest.mark.parametrize("named", [False, True])
def test_steps_are_aligned(cli, tmp_path, write, named):
    _, episodes = write(tmp_path / "data")
    summary = cli.json("import", "data", *["--format", FORMATS[write]] * named)
    assert {source["format"] for source in summary["sources"]} == {FORMATS[write]}
    assert_holds(cli, episodes)


def test_a_single_episode_file(cli, tmp_path):
    paths, episodes = exorl(tmp_path / "data")
    cli.run("import", paths[2])
    assert_holds(cli, episodes[2:3])


@pytest.mark.parametrize("write", [ogbench, vd4rl_84])
def test_an_episode_that_its_file_leaves_unfinished_is_cut(cli, tmp_path, write):
    [path], episodes = write(tmp_path / "data")
    edit(path, lambda arrays: {key: values[:-1] for key, values in arrays.items()})
    cli.run("import", path)
    assert_holds(cli, [*episodes[:3], episodes[3].between(0, 2, "cut")])


def test_chains_of_parallel_environments_are_kept_apart(cli, tmp_path):
    episodes = dreamer_v3_episodes()
    chain(tmp_path / "data", episodes[:2], "a", size=3)
    chain(tmp_path / "data", episodes[2:], "b", size=3, first_second=1)
    cli.run("import", "data")
    assert_holds(cli, episodes)


def test_a_missing_chunk_cuts_its_episode(cli, tmp_path):
    """The third episode has rows 8 to 16, of which 12 to 14 are lost."""
    first, second, third, fourth = dreamer_v3_episodes()
    chain(tmp_path / "data", [first, second, third, fourth], "a", size=3)[4].unlink()
    cli.run("import", "data")
    parts = [third.between(0, 3, "cut"), third.between(7, 8, "terminated")]
    assert_holds(cli, [first, second, *parts, fourth])


def test_an_episode_is_cut_where_the_next_begins_before_its_last_row(cli, tmp_path):
    paths, episodes = dreamer_v3(tmp_path / "data")
    unflagged = {
        flag: np.array([False, False, False, flag == "is_last"])
        for flag in ("is_last", "is_terminal")
    }
    edit(paths[1], lambda arrays: arrays | unflagged)
    cli.run("import", "data")
    assert_holds(cli, [replace(episodes[0], end="cut"), *episodes[1:]])


def test_an_expert_file_leaves_out_its_returns_and_keeps_paths_as_text(cli, tmp_path):
    def paths_of(episode):
        return np.array([f"images/{row}.jpg" for row in range(episode.length)], object)

    [path], episodes = stable_baselines(tmp_path / "data", paths_of)
    assert_mentions(imported(cli, path)["left_out"], "episode_returns")
    assert_holds(cli, episodes)


@every_family
def test_a_cut_off_file_is_refused(cli, tmp_path, write):
    paths, _ = write(tmp_path / "data")
    with refused(cli, "data", paths[-1].name, "cut off"):
        cut_off(paths[-1])


@every_family
def test_a_short_array_is_refused(cli, tmp_path, write):
    paths, _ = write(tmp_path / "data")
    path = paths[len(paths) // 2]
    with refused(cli, "data", path.name, "action"):
        edit(path, lambda arrays: {k: v[:-2] if "action" in k else v for k, v in arrays.items()})


@pytest.mark.parametrize("write", [exorl, dreamer_v3])
def test_a_file_with_another_shape_is_refused(cli, tmp_path, write):
    paths, _ = write(tmp_path / "data")
    with refused(cli, "data", paths[2].name, "action"):
        edit(paths[2], lambda arrays: arrays | {"action": np.tile(arrays["action"], 2)})


def test_an_unknown_step_type_is_refused(cli, tmp_path):
    [path], _ = vd4rl_84(tmp_path / "data")
    with refused(cli, path, path.name, "step_type"), h5py.File(path, "a") as file:
        file["step_type"][3] = 7
