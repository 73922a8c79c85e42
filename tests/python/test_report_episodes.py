"""The report's unusual episodes."""

import re
import shlex
import subprocess

import numpy as np
import pytest
from report_page import add_episodes, close_to, digits, number
from report_page import report as report

import replaydb


def test_the_command_removes_the_unusual_episodes_of_a_repacked_table(cli, db, report):
    table, random = db.table("-it's $(mine) <b>"), np.random.default_rng(0)
    lengths = random.permutation(1200) + 1
    rewards = random.normal(size=lengths.sum())
    add_episodes(table, lengths, reward=rewards, action=rewards)
    returns = np.add.reduceat(rewards, lengths.cumsum() - lengths)
    kept = np.arange(0, 1200, 40)
    table.remove_episodes(np.setdiff1d(np.arange(1200), kept))
    # The write repacks. Its episode stays open, and so is in no list.
    assert table.add({"reward": -1e6, "action": 0.0}) > lengths.sum()
    page = report()

    keys = {"Shortest": lengths, "Longest": -lengths, "Lowest return": returns}
    expected = {title: kept[key[kept].argsort()[:3]].tolist() for title, key in keys.items()}
    assert page.shortlists() == {title: (ids, 0) for title, ids in expected.items()}
    listed = {id for ids in expected.values() for id in ids}
    assert len(page.all("figure", "portrait")) == len(listed)
    for id in listed:
        card = page.card(f"Episode {id}")
        figures = re.search(r"(\S+) steps?, return (\S+), terminated", card.text).groups()
        assert [number(figure) for figure in figures] == close_to([lengths[id], returns[id]])
        assert len(card.lines()[0]) == min(lengths[id], 160)

    before, name = {episode.id for episode in table.episodes()}, table.name
    db.close()
    [command] = [code.text for code in page.all("code", "command")]
    program = shlex.quote(str(cli.line("remove")[0]))
    subprocess.run(command.replace("replaydb", program, 1), shell=True, cwd=cli.folder, check=True)
    with replaydb.open(cli.db) as edited:
        assert {episode.id for episode in edited.table(name).episodes()} == before - listed


def test_an_unusual_episode_has_its_own_frames_and_actions(table, report):
    random, lengths = np.random.default_rng(0), [11, 20, 20, 796]
    frames = random.integers(0, 256, (847, 8, 8, 3), "u1")
    action = random.normal(size=(847, 14)) * np.arange(1, 15)
    action[3, 0], action[:, 1], action[:, 2] = np.nan, np.inf, 7
    action[20, 2], action[:, 11] = 8, 0
    for id, start in enumerate(np.cumsum(lengths) - lengths):
        own = slice(start, start + lengths[id])
        for step, (frame, value) in enumerate(zip(frames[own], action[own], strict=True), 1):
            table.add({"camera": frame, "action": value, "truncated": step == lengths[id]})
            if id == 3 and step == 5:  # Another stream comes between its steps.
                table.add({"camera": frames[0], "action": action[0]}, stream=1)
    page = report()

    assert page.shortlists() == {"Shortest": ([0], 0), "Longest": ([3], 0)}
    shown = {0: np.arange(11), 3: np.arange(51, 847, 5)}
    drawn = action[np.concatenate(list(shown.values()))]
    for id, steps in shown.items():
        card = page.card(f"Episode {id}")
        captions = [caption.text for caption in card.all("figcaption")[1:]]
        positions = np.array([int(digits(caption)) for caption in captions])
        assert (len(positions), positions[0], positions[-1]) == (6, 0, lengths[id] - 1)
        assert np.array_equal(card.pictures(), frames[steps[0] + positions])
        assert ("Thinned to 160 steps" in card.text) == (id == 3)
        lines = card.lines()
        assert len(lines) == 12 and lines[1] == {} and set(lines[2].values()) == {0.5}
        assert card.all("span", "label")[-1].text == "action[12]"
        for lane, index in [(0, 0), *((n, n) for n in range(3, 11)), (11, 12)]:
            low, high = np.nanmin(drawn[:, index]), np.nanmax(drawn[:, index])
            heights = enumerate((action[steps, index] - low) / (high - low))
            expected = {x: y for x, y in heights if not np.isnan(y)}
            assert lines[lane] == pytest.approx(expected, abs=0.0051)
            ends = card.all("span", "range")[lane].text.split(" to ")
            assert [number(end) for end in ends] == close_to([low, high])
    assert page.card("Episode 0").all("path", "gaps")[0].attributes["d"] == "M3,0v99"
    assert "first 12 of 14 action dimensions" in page.text


def test_ties_are_counted_and_equals_are_not_unusual(db, report):
    reward = np.zeros(50)
    reward[[4, 9, 14, 19]], reward[24], reward[29] = 1, np.nan, -np.inf
    add_episodes(db.table("sparse"), [5] * 10, reward=reward)
    add_episodes(db.table("tied"), [3, 2, 2, 9, 9, 2, 1, 9, 9, 9, 5, 5, 5], action=["up"] * 70)
    add_episodes(db.table("equal"), [4, 4], reward=np.ones(8))
    add_episodes(db.table("one"), [4], reward=np.ones(4))
    db.table("open\n").add_vector({"action": [1, 2]}, autoreset="disabled")
    db.table("open\n").add({"action": 3})

    page = report("--table", "sparse")
    assert page.shortlists() == {"Lowest return": ([6, 7, 8], 1), "Return not finite": ([4, 5], 0)}
    assert "return NaN" in page.card("Episode 4").text and "no plots" in page.text
    page = report("--table", "tied")
    assert page.shortlists() == {"Shortest": ([6, 1, 2], 1), "Longest": ([3, 4, 7], 2)}
    assert "no plots" in page.text
    assert "all have the same length and return" in report("--table", "equal").text
    assert "only one episode" in report("--table", "one").text
    page = report("--table", "open\n")
    assert "1 step, open" in page.card("Episode 1").text
    assert page.card("Episode 1").lines() == [{0: 0.5}]
    # The page cannot show this name as a shell would need it.
    assert page.all("code", "command")[0].text.endswith("--table=NAME --episodes 0,1")
    assert report().all("section")[2].shortlists() == {"Shortest": ([6], 0), "Longest": ([3], 4)}
