"""Datasets that Minari writes, in each of its containers."""

import json
import shutil
from dataclasses import replace

import h5py
import minari
import numpy as np
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import seeded
from expected import (
    Episode,
    assert_holds,
    assert_mentions,
    cut_off,
    ending,
    imported,
    opened,
    overwrite,
    refused,
)
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.serialization import serialize_space

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
any_container = pytest.mark.parametrize("container", ["hdf5", "arrow", "parquet"])

VECTOR = spaces.Box(-np.inf, np.inf, (2, 3), np.float64)
ACTION = spaces.Box(-1, 1, (2,), np.float32)
CAMERA = spaces.Box(0, 255, (33, 47, 3), np.uint8)
NESTED = spaces.Dict(
    goal=spaces.Dict(desired=VECTOR, flags=spaces.MultiBinary(3)),
    mission=spaces.Text(12, charset="aö🚪 <"),
    pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiDiscrete([3, 4])]),
)


def draw(space, rows, random):
    if isinstance(space, spaces.Dict):
        return {key: draw(member, rows, random) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(member, rows, random) for member in space)
    if space.dtype == np.uint8:
        frames = seeded.frames(random, rows, *space.shape[:2])
        return frames if len(space.shape) == 3 else frames[..., 0]
    if isinstance(space, spaces.Text):
        return ["".join(random.choice(list("aö🚪 <"), row + 1)) for row in range(rows)]
    space.seed(random.randint(1 << 30))
    return np.stack([space.sample() for _ in range(rows)])


def buffers(observation_space=VECTOR, action_space=ACTION, lengths=(4, 1, 6)):
    random = np.random.RandomState(0)
    return [
        EpisodeBuffer(
            observations=draw(observation_space, length + 1, random),
            actions=draw(action_space, length, random),
            rewards=random.rand(length),
            terminations=(np.arange(length) == length - 1) & (number % 2 == 0),
            truncations=(np.arange(length) == length - 1) & (number % 2 == 1),
            infos={},
        )
        for number, length in enumerate(lengths)
    ]


def flat(name, values):
    if isinstance(values, dict | tuple):
        members = values.items() if isinstance(values, dict) else enumerate(values)
        return {k: v for key, member in members for k, v in flat(f"{name}/{key}", member).items()}
    return {name: np.array(values, object) if isinstance(values[0], str) else np.asarray(values)}


def read(episodes):
    """Of buffers, or of what Minari's loader gives."""
    return [
        Episode(
            len(e.rewards),
            ending(e.terminations[-1]),
            flat("observation", e.observations)
            | flat("action", e.actions)
            | flat("reward", e.rewards)
            | flat("infos", e.infos or {}),
            {"id": number},
        )
        for number, e in enumerate(episodes)
    ]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Returns the dataset's `data` folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "all"))

    def write(episodes, container, observation_space=VECTOR, action_space=ACTION, **options):
        dataset = minari.create_dataset_from_buffers(
            "ours/seeded-v0",
            episodes,
            observation_space=observation_space,
            action_space=action_space,
            data_format=container,
            **options,
        )
        return dataset.storage.data_path

    return write


def edit_metadata(data, change):
    metadata = json.loads((data / "metadata.json").read_text())
    change(metadata)
    (data / "metadata.json").write_text(json.dumps(metadata))


@any_container
@pytest.mark.parametrize("above", [0, 1, 3])
def test_vectors_from_the_dataset_or_a_folder_above(cli, write, container, above):
    episodes = buffers(lengths=[*range(1, 13)])
    data = write(episodes, container)
    summary = imported(cli, [data, *data.parents][above])
    assert (summary["format"], summary["episodes"], summary["steps"]) == ("minari", 12, 78)
    assert summary["mapping"]["observation"] == "observations"
    assert summary["warnings"] == summary["left_out"] == []
    assert_holds(cli, read(episodes))


def test_the_hdf5_file_by_itself(cli, write):
    episodes = buffers()
    cli.run("import", write(episodes, "hdf5") / "main_data.hdf5")
    assert_holds(cli, read(episodes))


@any_container
@pytest.mark.parametrize("kinds", [(NESTED, spaces.Discrete(4)), (spaces.Discrete(4), NESTED)])
def test_dict_tuple_and_text_spaces(cli, write, container, kinds):
    episodes = buffers(*kinds)
    cli.run("import", write(episodes, container, *kinds))
    assert_holds(cli, read(episodes))


@any_container
@pytest.mark.parametrize(
    "space", [CAMERA, spaces.Dict(gray=spaces.Box(0, 255, (40, 32), np.uint8), state=VECTOR)]
)
def test_jpeg_frames_are_what_minari_reads(cli, write, container, space):
    data = write(buffers(space), container, space)
    cli.run("import", data)
    assert_holds(cli, read(minari.MinariDataset(data)))


def test_jpeg_frames_of_equal_length_are_a_matrix_in_some_episodes(cli, write):
    episodes = buffers(CAMERA)
    for episode in episodes[::2]:
        episode.observations[:] = episode.observations[0]
    data = write(episodes, "hdf5", CAMERA)
    with h5py.File(data / "main_data.hdf5") as file:
        assert [file[f"episode_{number}/observations"].ndim for number in range(3)] == [2, 1, 2]
    cli.run("import", data)
    assert_holds(cli, read(minari.MinariDataset(data)))


@any_container
def test_raw_frames_in_a_dataset_that_does_not_say_so(cli, write, container):
    episodes = buffers(CAMERA)
    data = write(episodes, container, CAMERA, jpeg_encoding=False)
    edit_metadata(data, lambda metadata: metadata.pop("jpeg_encoding"))
    cli.run("import", data)
    assert_holds(cli, read(episodes))


@any_container
def test_infos_and_attributes(cli, write, container):
    random, episodes = np.random.RandomState(1), []
    for number, episode in enumerate(buffers()):
        rows = len(episode.rewards) + 1
        infos = {
            "success": random.rand(rows) < 0.5,
            "lives": random.randint(9, size=rows).tolist(),
            "state": {"qpos": seeded.floats(random, rows, 2, 2)},
        }
        infos |= {"rare": random.rand(rows)} if number != 1 else {}
        options = {"level": {"name": "cave"}, "noise": 0.5}
        episodes.append(replace(episode, infos=infos, seed=7 + number, options=options))
    assert_mentions(imported(cli, write(episodes, container))["left_out"], "infos/rare")
    attributes = {"options/level/name": "cave", "options/noise": 0.5}
    wanted = [
        replace(episode.without("infos/rare"), attributes=attributes | {"seed": 7 + number})
        for number, episode in enumerate(read(episodes))
    ]
    assert_holds(cli, wanted)


def test_infos_of_other_lengths(cli, write):
    episodes = [replace(e, infos={"cost": -e.rewards, "odd": np.zeros(9)}) for e in buffers()]
    assert_mentions(imported(cli, write(episodes, "hdf5"))["left_out"], "infos/odd")
    assert_holds(cli, [episode.without("infos/odd") for episode in read(episodes)])


@any_container
def test_a_seed_beyond_int64_keeps_its_digits(cli, write, container):
    seed = 2**64 - 3
    cli.run("import", write([replace(buffers()[0], seed=seed)], container))
    with opened(cli) as table:
        assert int(table.episodes()[0].attributes["seed"]) == seed


@any_container
def test_flags_divide_episodes_and_their_absence_cuts(cli, write, container):
    episodes = buffers(lengths=[6, 4, 3])
    first, second, third = read(episodes)
    episodes[0].truncations[1] = episodes[2].truncations[-1] = True
    episodes[1].truncations[-1] = False
    cli.run("import", write(episodes, container))
    parts = [first.between(0, 2, "truncated"), first.between(2, 6, "terminated")]
    both = third.having({"truncated": episodes[2].truncations})
    assert_holds(cli, [*parts, replace(second, end="cut"), both])


@pytest.mark.parametrize("column", [False, True])
def test_the_layout_before_0_5(cli, write, column):
    episodes = buffers(NESTED)
    data = write(episodes, "hdf5", NESTED)
    (data / "metadata.json").unlink()
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file.attrs.update(total_episodes=3, total_steps=11, minari_version="~=0.4.0")
        file.attrs["observation_space"] = serialize_space(NESTED)
        file.attrs["action_space"] = serialize_space(ACTION)
        for group in file.values() if column else []:
            for name in ("rewards", "terminations", "truncations"):
                overwrite(group, name, lambda values: values[:, None])
    assert imported(cli, data.parent)["format"] == "minari"
    assert_holds(cli, read(episodes))


@pytest.mark.parametrize(
    ("container", "name"),
    [
        ("hdf5", "main_data.hdf5"),
        ("hdf5", "metadata.json"),
        ("arrow", "2/part-0.arrow"),
        ("arrow", "2/metadata.json"),
        ("parquet", "2/part-0.parquet"),
    ],
)
def test_a_cut_off_file_is_refused(cli, write, container, name):
    data = write(buffers(), container)
    with refused(cli, data, name):
        cut_off(data / name)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("observations", lambda values: values[:-2]),
        ("observations", lambda values: values[:, :1]),
        ("actions", lambda values: values[:-1]),
        ("truncations", lambda values: values[:-1]),
    ],
)
def test_an_inconsistent_hdf5_episode_is_refused(cli, write, name, change):
    data = write(buffers(), "hdf5")
    with refused(cli, data, "main_data.hdf5", "episode.2", name):
        with h5py.File(data / "main_data.hdf5", "a") as file:
            overwrite(file["episode_2"], name, change)


@pytest.mark.parametrize(
    ("container", "load", "save"),
    [
        ("arrow", feather.read_table, feather.write_feather),
        ("parquet", pq.read_table, pq.write_table),
    ],
)
def test_an_episode_without_a_column_is_refused(cli, write, container, load, save):
    data = write(buffers(), container)
    name = f"2/part-0.{container}"
    with refused(cli, data, name, "actions"):
        table = load(data / name).drop_columns("actions")
        save(table, data / "changed")
        (data / "changed").replace(data / name)


@any_container
def test_a_missing_episode_is_refused(cli, write, container):
    data = write(buffers(), container)
    with refused(cli, data, "seeded-v0", "episode"):
        if container == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                del file["episode_2"]
        else:
            shutil.rmtree(data / "2")
