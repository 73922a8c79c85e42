"""The report of a large database."""

import re

import numpy as np
import pytest
from report_page import add_episodes, close_to, number
from report_page import report as report


def test_a_large_default_counts_towards_what_is_read(table, report):
    table.extend({"reward": np.zeros(100_000)})
    table.add_field("note", b"x" * 60_000)
    read = re.search(r"(\S+)% read", report().rows("fields")["note"][-1].text)
    assert number(read[1]) == pytest.approx(100 * 2**30 / 6e9, abs=1)


@pytest.mark.parametrize("tables", [4, 12])
def test_unusual_episodes_keep_the_page_small(cli, db, report, tables):
    random, lengths = np.random.default_rng(0), np.arange(160, 172)
    reward = np.repeat([9, 9, 9, 0, 0, 0, np.nan, np.nan, np.nan, 9, 9, 9], lengths)
    camera = np.resize(random.integers(0, 256, (1, 64, 64, 3), "u1"), (len(reward), 64, 64, 3))
    action = random.random((len(reward), 100), "f4")
    for n in range(tables):
        add_episodes(db.table(f"t{n}"), lengths, reward=reward, action=action, camera=camera)
    portraits = report().all("figure", "portrait")
    assert len(portraits) == 48 and all(card.all("img") and card.lines() for card in portraits)
    assert (cli.folder / "out.html").stat().st_size < 4 << 20


def test_the_page_stays_small(cli, db, report):
    random = np.random.default_rng(0)
    narrow = {f"field/{n}": np.zeros(6) for n in range(1000)}
    cameras = {f"camera/{n}": random.integers(0, 256, (6, 96, 96, 3), "u1") for n in range(14)}
    for n in range(300):
        steps = narrow | cameras | {"last": np.full(6, np.nan)} if n < 14 else {"reward": [1.0]}
        db.table(f"table-{n}").extend(steps)
        if n < 50:
            db.checkpoint(f"step-{n}")
    page = report()
    assert (cli.folder / "out.html").stat().st_size < 4 << 20
    assert "last" in page.rows("fields")
    for remark in ["100 more tables", "967 more fields", "10 older checkpoints", "the page small"]:
        assert remark in page.text
    assert "step-49" in page.all("section")[-1].rows()
    assert report("--table", "table-299").card("Return")


def test_a_million_one_step_episodes(table, report):
    steps, random = 1_500_000, np.random.default_rng(0)
    reward, priorities = np.sort(random.normal(size=steps)), random.lognormal(0, 3, steps)
    table.extend({"reward": reward, "terminated": np.ones(steps, bool)}, priorities=priorities)
    page = report()
    assert page.card("Episode length").all("p")[0].text == "1 for all 1,500,000 episodes"
    assert "estimated from 1,048,576 of 1,500,000 episodes" in page.card("Return").text
    figures = {name: number(figure) for name, figure in page.card("Return").terms().items()}
    assert [figures["min"], figures["max"]] == close_to([reward[0], reward[-1]])
    assert figures["95%"] == pytest.approx(np.percentile(reward, 95), abs=0.02)
    assert "logarithmic" in page.card("Priority").text
    for low, high, count in page.card("Priority").bars():
        expected = ((low <= priorities) & (priorities < high)).sum()
        assert count == pytest.approx(expected, rel=0.05, abs=60)


def test_a_large_table_is_sampled_from_end_to_end_and_the_page_says_so(table, report):
    # Rewards share these rows, of which a gibibyte is read.
    steps, rows = 50_000, np.zeros((50_000, 500), "u1")
    ends = np.arange(steps) % 1000 == 999
    for part in range(50):
        reward = np.full(steps, part, "f4")
        table.extend({"observation": rows, "reward": reward, "truncated": ends})
    table.add({"observation": rows[0], "reward": np.nan})
    page = report()
    assert page.findings()[0].startswith("reward has 1 NaN value in the steps that were read")
    assert re.search(r"\b8\d(\.\d)?% read", page.rows("fields")["reward"][-1].text)
    returns = page.card("Return")
    read = number(re.search(r"a sample: (\S+) of 2,500 episodes", returns.text)[1])
    assert 2000 < read < 2400 and sum(count for _, _, count in returns.bars()) == read
    # Whole episodes only, so every return is a multiple of a thousand.
    assert {low for low, _, _ in returns.bars()} <= set(range(0, 50_000, 1000))
    assert (returns.terms()["min"], returns.terms()["max"]) == ("0", "49,000")
