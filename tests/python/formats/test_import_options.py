"""The options that every format shares, and how sources are found."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import seeded
from expected import (
    FIXTURES,
    Episode,
    assert_holds,
    assert_mentions,
    by_command,
    contents,
    either_interface,
    imported,
    joined,
    opened,
    refusal,
)
from reference import write_hdf5

ARM, HAND = "observation/arm", "observation/hand"
IN_FILE = {"action": "actions", "reward": "rewards", "terminated": "terminals"}
IN_FILE |= {"truncated": "timeouts"}


def play(seed=0):
    random = np.random.RandomState(seed)
    return [
        Episode(
            length,
            end,
            {
                ARM: random.rand(length + 1, 3),
                HAND: random.randint(0, 300, length + 1),
                "action": random.rand(length, 2),
                "reward": random.rand(length),
                "infos/error": random.rand(length).astype(np.float32),
            },
        )
        for length, end in [(7, "terminated"), (3, "truncated"), (5, "terminated")]
    ]


def write(cli, episodes, name="steps.hdf5", **changes):
    arrays = {
        IN_FILE.get(field, field.replace("observation/", "observations/")): joined(episodes, field)
        for field in episodes[0].batch()
    }
    return write_hdf5(
        cli.folder / name, {k: v for k, v in (arrays | changes).items() if v is not None}
    )


def renamed(episode, names):
    return replace(episode, fields={names.get(k, k): v for k, v in episode.fields.items()})


@either_interface
@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ({"fields": ["observation", "action"]}, ["reward", "infos/error"]),
        ({"fields": ["observations/arm", "rewards"]}, [HAND, "action", "infos/error"]),
        ({"exclude": ["infos", HAND]}, ["infos/error", HAND]),
        ({"exclude": ["observations"]}, [ARM, HAND]),
        ({"fields": ["observation"], "exclude": [ARM]}, [ARM, "action", "reward", "infos/error"]),
    ],
    ids=str,
)
def test_fields_are_chosen_by_either_name_with_their_next_values(cli, load, options, gone):
    load(cli, write(cli, play()), **options)
    assert_holds(cli, [episode.without(*gone) for episode in play()])


@either_interface
@pytest.mark.parametrize(
    ("rename", "result"),
    [
        (
            {ARM: "observation/joints", "actions": "command"},
            {ARM: "observation/joints", "action": "command"},
        ),
        ({"infos": "extra"}, {"infos/error": "extra/error"}),
        ({"reward": "action", "action": "reward"}, {"reward": "action", "action": "reward"}),
    ],
    ids=["leaves", "group", "swap"],
)
def test_rename(cli, load, rename, result):
    load(cli, write(cli, play()), rename=rename)
    assert_holds(cli, [renamed(episode, result) for episode in play()])


def test_a_renamed_flag_is_a_plain_field(cli):
    episodes = [replace(episode, end="truncated") for episode in play()]
    episodes = [e.having({"success": np.arange(e.length) > 1}) for e in episodes]
    path = write(cli, episodes, success=None, terminals=joined(episodes, "success"))
    cli.run("import", path, "--rename", "terminals=success")
    assert_holds(cli, episodes)


@either_interface
def test_cast_rounds_floats_and_takes_next_values_along(cli, load):
    types = {ARM: "float32", HAND: "uint16", "action": "float16"}
    load(cli, write(cli, play()), cast=types)
    cast = [e.having({k: e.fields[k].astype(to) for k, to in types.items()}) for e in play()]
    assert_holds(cli, cast)


@either_interface
def test_a_priority_column_is_not_a_field(cli, load):
    load(cli, write(cli, play()), priority="infos/error")
    assert_holds(cli, [episode.without("infos/error") for episode in play()])
    with opened(cli) as table:
        batch = table.sampler(strategy="prioritized", alpha=1, epsilon=0, seed=0).sample(200)
    errors = joined(play(), "infos/error")
    np.testing.assert_allclose(batch.probabilities, errors[batch.ids] / errors.sum(), rtol=1e-5)


@pytest.mark.parametrize("value", [-1, np.nan])
def test_a_priority_that_cannot_be_one_is_refused(cli, value):
    path = write(cli, play(), weight=np.where(np.arange(15) == 11, value, 1.0))
    assert_mentions(refusal(cli, path, "--priority", "weight"), path.name, "priority|weight")
    assert not cli.db.exists()


@either_interface
@pytest.mark.parametrize("count", [2, 3, 4, 99])
def test_max_episodes_counts_over_all_sources(cli, load, count):
    load(cli, write(cli, play()), write(cli, play(1), "more.hdf5"), max_episodes=count)
    assert_holds(cli, (play() + play(1))[:count])


def unflagged(cli, **changes):
    """The steps of `play` without next values, which end only at its terminals."""
    gone = {f"next_observations/{name}": None for name in ("arm", "hand")}
    return write(cli, play(), timeouts=None, **gone, **changes)


@either_interface
def test_a_step_limit_counts_from_each_episodes_start(cli, load):
    load(cli, unflagged(cli), step_limit=5)
    with opened(cli) as table:
        ends = [(episode.length, episode.end) for episode in table.episodes()]
        np.testing.assert_array_equal(table.get(table.ids())[ARM], joined(play(), ARM))
    assert ends == [(5, "truncated"), (2, "terminated"), (5, "truncated"), (3, "terminated")]


@either_interface
def test_an_episode_ends_where_its_column_changes(cli, load):
    load(cli, unflagged(cli, run=np.repeat([4, 9, 4], [2, 8, 5])), episode_column="run")
    with opened(cli) as table:
        ends = [(episode.length, episode.end == "terminated") for episode in table.episodes()]
    assert ends == [(2, False), (5, True), (3, False), (5, True)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--fields action,nope", "nope"),
        ("--exclude observation/ar", "observation/ar"),
        ("--rename nope=x", "nope"),
        ("--rename action=reward", "reward"),
        ("--cast nope=float32", "nope"),
        (f"--cast {HAND}=uint8", "hand"),
        ("--cast action=int32", "action"),
        ("--priority nope", "nope"),
        ("--priority action", "action"),
        ("--episode-column nope", "nope"),
        ("--split train", "split"),
        ("--last-row step", "last.row"),
        ("--realign", "realign"),
        ("--jpeg-quality 90", "jpeg.quality"),
        ("--format robomimic", "steps.hdf5"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(cli, arguments, cause):
    assert_mentions(refusal(cli, write(cli, play()), *arguments.split()), cause)
    assert not cli.db.exists()


@pytest.mark.parametrize(
    "arguments",
    ["--rename action", "--cast action=float7", "--jpeg-quality 101", "--step-limit 0", "--done x"],
)
def test_a_malformed_option_is_wrong_usage(cli, arguments):
    done = cli.run("import", write(cli, play()), *arguments.split(), status=2)
    assert arguments.split()[0] in done.stderr


def test_an_option_need_fit_only_one_source(cli):
    plain = [episode.without("infos/error") for episode in play(1)]
    cli.run("import", write(cli, plain, "plain.hdf5"), write(cli, play()), "--exclude", "infos")
    assert_holds(cli, plain + [episode.without("infos/error") for episode in play()])


def test_a_dry_run_shows_the_mapping_and_writes_nothing(cli):
    arguments = [
        write(cli, play()),
        "--dry-run",
        "--rename",
        "action=command",
        "--cast",
        "reward=float32",
    ]
    summary = imported(cli, *arguments)
    assert (summary["format"], summary["mapping"]["command"]) == ("d4rl", "actions")
    assert_mentions(summary["casts"], "reward.*float32")
    assert_mentions(cli.run("import", *arguments).stdout, "d4rl", "command.*actions", "float32")
    assert not cli.db.exists()


OWNERS = ["rlds-control", "rlds-robot", "lerobot-v2", "lerobot-v3", "d3rlpy-1.0", "dopamine/run"]


@pytest.mark.parametrize("fixture", OWNERS)
def test_threads_do_not_change_the_result_and_a_copy_is_skipped(cli, tmp_path, fixture):
    by_command(cli, FIXTURES / fixture, threads=1)
    first = contents(cli)
    cli.db.unlink()
    by_command(cli, FIXTURES / fixture, threads=4)
    copy = shutil.copytree(FIXTURES / fixture, tmp_path / "elsewhere")
    assert cli.json("import", copy)["steps"] == 0
    np.testing.assert_equal(contents(cli), first)
    assert cli.json("import", copy, "--again")["episodes"] == len(first[0])


@pytest.mark.parametrize("fixture", OWNERS)
def test_max_episodes_in_each_format(cli, fixture):
    assert cli.json("import", FIXTURES / fixture, "--max-episodes", 1)["episodes"] == 1


def test_a_folder_is_searched_past_logs_and_other_files(cli, tmp_path):
    shutil.copytree(FIXTURES / "rlds-control", tmp_path / "run" / "downloads" / "control")
    (tmp_path / "run" / "metrics.jsonl").write_text('{"reward": 1, "action": 0}\n')
    (tmp_path / "run" / "README.md").write_text("# A run\n")
    assert imported(cli, "run")["episodes"] == len(seeded.rlds_control("train"))


def test_sources_of_different_formats_are_added_all_or_none(cli):
    cli.run("import", write(cli, play()))
    message = refusal(cli, write(cli, play(1), "more.hdf5"), FIXTURES / "rlds-control")
    assert_mentions(message, "rlds-control")
    assert_holds(cli, play())
