"""`replaydb report`: the page is parsed, and its figures are compared with NumPy's."""

import base64
import io
import re
import shlex
import subprocess
import threading
from datetime import UTC, datetime
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import replaydb


class Node:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def walk(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.walk()

    def all(self, tag, kind=None):
        nodes = [node for node in self.walk() if node.tag == tag]
        return [n for n in nodes if kind is None or kind in n.attributes.get("class", "").split()]

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def card(self, title):
        [card] = [c for c in self.all("figure", "card") if c.children[0].text == title]
        return card

    def terms(self):
        return {div.children[0].text: div.children[1].text for div in self.all("dl")[0].children}

    def rows(self, kind=None):
        rows = self.all("table", kind)[0].all("tr")[1:]
        return {row.children[0].text: row.children[1:] for row in rows}

    def findings(self):
        return [finding.text for finding in self.all("li", "finding")]

    def bars(self):
        """Each bar's lower and upper label, and its count."""
        titles = [bar.text.replace(",", "") for bar in self.all("rect")]
        parts = [re.fullmatch(r"(\S+)(?: to (\S+))?: (\d+) \w+", t).groups() for t in titles]
        return [(float(low), float(high or low), int(count)) for low, high, count in parts]

    def pictures(self):
        sources = [img.attributes["src"].split(",")[1] for img in self.all("img")]
        return [np.array(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]

    def shortlists(self):
        """Each list's ids, and how many others are tied with its last."""
        rows = [row.children for row in self.all("div", "shortlists")[0].all("dl")[0].children]
        return {
            title.text: (
                [int(digits(id)) for id in ids.text.split(",")],
                int("0" + digits(more.text)),
            )
            for title, ids, more in rows
        }

    def lines(self):
        """The heights of each action's points, from 0 to 1, by their places."""
        paths = [path.attributes["d"] for path in self.all("path", "line")]
        points = [re.findall(r"(\d+),(\d+)", path) for path in paths]
        return [{int(x): 1 - int(y) / 100 for x, y in line} for line in points]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", [])]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(node := Node(tag, attributes))
        if tag not in ("meta", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


@pytest.fixture
def report(cli, db):
    def run(*arguments):
        db.commit()
        cli.run("report", "out.html", *arguments)
        return parse(cli.folder / "out.html")

    return run


def parse(path):
    parser = Parser()
    parser.feed(path.read_text())
    [page] = parser.open
    return page


def digits(text):
    return "".join(filter(str.isdigit, text))


def number(text):
    return float(text.replace(",", ""))


def size(cell):
    return number(cell.attributes["title"].split()[0])


def close_to(expected):
    """The page gives four digits."""
    return pytest.approx(expected, rel=6e-4)


def check_figures(card, values):
    low, median, high = np.percentile(values, [5, 50, 95])
    expected = [values.min(), low, median, values.mean(), high, values.max()]
    assert [number(figure) for figure in card.terms().values()] == close_to(expected)
    assert sum(count for _, _, count in card.bars()) == len(values)


def test_the_figures_are_numpys(table, report):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 400, 150)
    steps, ends = lengths.sum(), lengths.cumsum() - 1
    fields = {
        "observation": random.normal(3, 2, (steps, 5)).astype("f4"),
        "action": random.integers(-5, 100_000, steps),
        "reward": random.normal(0.1, 1, steps).astype("f4"),
    }
    flags = {"terminated": np.isin(np.arange(steps), ends[:100])}
    flags["truncated"] = np.isin(np.arange(steps), ends[90:149])
    priorities = random.random(steps, "f4")
    table.extend(fields | flags, priorities=priorities)
    table.end_episode()
    page = report()

    assert number(page.terms()["Steps"]) == steps and page.terms()["Episodes"] == "150"
    ended = {"terminated": "100", "truncated": "49", "cut": "1", "open": "0"}
    assert page.card("How episodes ended").terms() == ended
    returns = np.add.reduceat(fields["reward"].astype("f8"), ends - lengths + 1)
    for title, values in [("Return", returns), ("Priority", priorities.astype("f8"))]:
        check_figures(page.card(title), values)
        bars = page.card(title).bars()
        assert all(((a <= values) & (values < b)).sum() == count for a, b, count in bars)
    check_figures(page.card("Episode length"), lengths)
    bars = page.card("Episode length").bars()
    assert all(((a <= lengths) & (lengths <= b)).sum() == count for a, b, count in bars)
    for name, values in fields.items():
        kind, *figures, _ = [cell.text for cell in page.rows("fields")[name]]
        assert kind == {"observation": "float32[5]"}.get(name, values.dtype.name)
        expected = [values.min(), values.max(), values.mean(dtype="f8"), values.std(dtype="f8")]
        assert [number(figure) for figure in figures] == close_to(expected)
    assert page.findings() == ["No value is NaN or infinite."]


def test_open_and_clipped_episodes_of_interleaved_streams_are_left_out(db, report):
    table, random = db.table(capacity=40_000), np.random.default_rng(1)
    for _ in range(700):
        step = {"reward": random.random(64, "f4"), "terminated": random.random(64) < 0.02}
        table.add_vector(step, autoreset="disabled")
    page = report()
    whole = [episode for episode in table.episodes() if episode.end and not episode.clipped]
    check_figures(page.card("Return"), np.array([episode.total_reward for episode in whole]))
    check_figures(page.card("Episode length"), np.array([episode.length for episode in whole]))
    assert f"lost steps: {table.num_episodes - len(whole)} episodes" in page.text


def test_nan_infinite_and_constant_values_are_found(table, report):
    observation = np.random.default_rng(0).random((51, 12), "f4")
    observation[:, 4:8], observation[:, 10] = 7, np.resize([0.0, -0.0], 51)
    observation[[20, 30], 1], observation[40, 2], observation[50, 0] = np.nan, -np.inf, np.nan
    reward = np.ones(50, "f4")
    reward[25] = np.nan
    table.extend(
        {
            "observation": observation[:-1],
            "next_observation": observation[1:],
            "reward": reward,
            "discount": np.full(50, 0.5, "f2"),
            # As floats these would all be equal.
            "nanoseconds": 2**62 + np.arange(50),
            "truncated": np.isin(np.arange(50), [9, 23, 49]),
        }
    )
    page = report()
    assert page.findings() == [
        "observation has 2 NaN and 1 infinite values, in indexes 1–2, first at step id 20.",
        "next_observation has 1 NaN final value, in index 0, at step id 49.",
        "reward has 1 NaN value, at step id 25.",
        "The return is NaN or infinite in 1 episode, first in episode 2.",
        "observation is constant in 5 of 12 elements: indexes 4–7, 10.",
        "discount is constant: always 0.5.",
    ]
    check_figures(page.card("Return"), np.array([10, 14]))


@pytest.mark.parametrize(
    "returns",
    [[-1.7e308, 0, 1.7e308], [0, 5e-324, 1e-323], [1e16, 1e16 + 2, 1e16 + 4], [0, 1, 1, 1e300]],
    ids=["huge", "subnormal", "adjacent", "skewed"],
)
def test_extreme_returns_are_drawn(table, report, returns):
    table.extend({"reward": np.array(returns, "f8"), "terminated": np.ones(len(returns), bool)})
    page = report()
    card = page.card("Return")
    assert [number(card.terms()[end]) for end in ["min", "max"]] == close_to(
        [returns[0], returns[-1]]
    )
    drawn = np.count_nonzero(returns) if "logarithmic" in card.text else len(returns)
    assert sum(count for _, _, count in card.bars()) == drawn
    values = [value for node in page.walk() for value in node.attributes.values()]
    assert not any(re.search("NaN|inf", value) for value in values)


def test_storage_is_per_column_and_shared_by_width(db, table, report):
    random = np.random.default_rng(0)
    fields = {
        "noise": random.integers(0, 256, (3000, 1000), "u1"),
        "blank": np.zeros((3000, 2000), "u1"),
        "wider": random.integers(0, 256, (3000, 90), "u1"),
        "narrower": random.integers(0, 256, (3000, 30), "u1"),
    }
    table.extend(fields | {"task": ["open the door"] * 3000})
    rows = report().rows("storage")
    raw = {name.strip("†"): size(row[1]) for name, row in rows.items() if row[1].text != "–"}
    expected = {name: values.nbytes for name, values in fields.items()} | {"task": 13 * 3000}
    assert raw == expected | {"Total": sum(expected.values())}
    disk = {name: size(row[0]) for name, row in rows.items()}
    # Each row that has been sealed has a checksum of 4 bytes.
    assert 3_000_000 < disk["noise"] <= 3000 * 1004
    assert 360_000 < disk["wider†"] + disk["narrower†"] <= 3000 * 124
    assert disk["wider†"] == 3 * disk["narrower†"]
    assert disk["blank"] < fields["blank"].nbytes / 20


def test_frames_of_each_layout_show_the_same_picture(table, report):
    frames = np.random.default_rng(0).integers(0, 256, (11, 20, 30, 3), "u1")
    first = frames.transpose(0, 3, 1, 2)
    table.extend(
        {
            "last": frames,
            "first": first,
            "unit": (first / 255).astype("f4"),
            "grey": frames[..., 0],
            "large": frames.repeat(10, 1).repeat(10, 2),
            "stack": first[:, :2],
            "depth": np.where(frames[..., 0] == 0, np.nan, frames[..., 0] * 2.0 - 7),
            "matrix": frames[:, :4, :4, 0],
        }
    )
    page, shown = report(), frames[::2]
    for title, expected in {
        "last uint8[20, 30, 3]": shown,
        "first uint8[3, 20, 30]": shown,
        "unit float32[3, 20, 30]": shown,
        "grey uint8[20, 30]": shown[..., 0],
        "large uint8[200, 300, 3]": shown.repeat(5, 1).repeat(5, 2),
        "stack uint8[2, 20, 30]": np.concatenate([shown[..., 0], shown[..., 1]], axis=2),
    }.items():
        assert np.array_equal(page.card(title).pictures(), expected), title
    depth = page.card("depth float64[20, 30]")
    assert "Black is -5 and white is 503" in depth.text
    assert (depth.pictures()[0][shown[0, ..., 0] == 0] == [255, 0, 255]).all(axis=1).any()
    assert len(page.all("img")) == 7 * 6


def test_names_and_texts_stay_text(db, report):
    markup = '</title></style><script src="//example.com/x">&amp;'
    name = markup + "\u202e\x1b\0"
    table, shown = db.table(name), markup + r"\u{202e}\u{1b}\u{0}"
    long = "a" * 500 + "b" * 500
    table.extend({name: [name, name, "x" * 100_000], long: np.full((3, 16, 16), np.nan)})
    table.end_episode(attributes={name: name})
    db.table("other")
    db.checkpoint(name)
    page = report()

    names = [node.text for node in page.all("bdi")]
    assert names.count(shown) == 9
    assert "a" * 60 + "…" + "b" * 60 in names and "x" * 240 + "…" in names
    assert page.card(shown).all("li")[0].text == shown + "2 steps"
    assert not page.all("script") and not set(page.text) & set("\u202e\x1b\0")
    links = [n.attributes[key] for n in page.walk() for key in {"src", "href"} & set(n.attributes)]
    assert links and all(link.startswith(("#", "data:image/png;")) for link in links)
    [policy] = [m.attributes["content"] for m in page.all("meta") if "http-equiv" in m.attributes]
    assert policy.startswith("default-src 'none';") and "script" not in policy


def test_empty_tables_and_checkpoints(db, report):
    assert report().terms()["Tables"] == "0"
    db.table("blank")
    db.table("declared", schema={"observation": ("uint8", (32, 32)), "reward": ("float32", ())})
    cleared = db.table("cleared")
    cleared.extend({"reward": [1.0, 2.0], "nothing": np.zeros((2, 0))})
    cleared.clear()
    db.checkpoint("first", b"x" * 5000)
    page = report()
    _, blank, declared, cleared, checkpoints = page.all("section")
    assert "no fields yet" in blank.text and "0 steps in 0 episodes" in cleared.text
    assert declared.rows("fields")["observation"][0].text == "uint8[32, 32]"
    made, state = checkpoints.rows()["first"]
    age = datetime.now(UTC) - datetime.fromisoformat(made.text + "Z")
    assert 0 <= age.total_seconds() < 600 and size(state) == 5000


def test_an_attached_table_and_one_whose_source_has_gone(db, report, tmp_path):
    with replaydb.open(tmp_path / "demos.replay") as source:
        source.table().extend({"reward": np.arange(10, dtype="f4")})
    attached = db.attach(tmp_path / "demos.replay", name="demos")
    attached.update_priorities(attached.ids(), np.arange(10) + 1.0)
    db.table("online").add({"reward": 1.0})
    page = report("--table", "demos")
    assert page.terms()["Tables"] == "1 of 2" and "demos.replay" in page.text
    assert page.card("Return").all("b")[0].text == "45"
    check_figures(page.card("Priority"), np.arange(10) + 1)
    assert size(page.rows("storage")["reward"][1]) == 40
    assert tmp_path.name not in page.text + report().text

    with replaydb.open(tmp_path / "demos.replay") as source:
        source.table().clear()
    assert "demos.replay, has changed" in (page := report()).text
    assert tmp_path.name not in page.text
    (tmp_path / "demos.replay").unlink()
    rows = (page := report()).rows()
    assert "demos.replay, is missing" in rows["demos"][0].text and rows["online"][0].text == "1"
    assert tmp_path.name not in page.text + report("--table", "demos").text


def add_episodes(table, lengths, **fields):
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    table.extend(fields | {"terminated": ends})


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


def test_frames_that_cannot_be_decoded_leave_the_rest_of_the_page(db, report):
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (32, 32, 3), "u1")
    Image.fromarray(noise).save(file, "PNG")
    good = file.getvalue()
    table = db.table(schema={"camera": ("uint8", (32, 32, 3))}, images={"camera": "png"})
    add_episodes(table, [1, 2], camera=[good[:100] + bytes(500) + good[600:], good, good])
    page = report()
    assert any("camera has frames that cannot be decoded" in found for found in page.findings())
    assert page.card("Episode 0").pictures() == []
    assert np.array_equal(page.card("Episode 1").pictures(), [noise, noise])


def test_ragged_fields_have_numbers_and_lengths_and_agree_with_info(cli, db, report):
    random = np.random.default_rng(0)
    lengths = random.integers(0, 40, 3000)
    fields = {
        "action": [random.integers(-9, 50_000, length, "i4") for length in lengths],
        "points": [random.normal(1, 2, (length, 20, 3)).astype("f4") for length in lengths],
        "reward": [np.ones(1)] * 3000,
        "empty": [np.zeros(0, "f2")] * 3000,
    }
    first, second = np.flatnonzero(lengths)[[100, 2000]]
    fields["points"][first][0, :2, 0], fields["points"][second][-1, 0] = np.nan, np.inf
    schema = {name: (v[0].dtype.name, (None, *v[0].shape[1:])) for name, v in fields.items()}
    add_episodes(db.table(schema=schema), [1000, 2000], **fields)
    page = report()

    for name, kind in [("action", "int32[None]"), ("points", "float32[None, 20, 3]")]:
        shown, *figures, notes = page.rows("fields")[name]
        values = np.concatenate(fields[name])
        assert size(page.rows("storage")[name][1]) == values.nbytes
        values = values[np.isfinite(values)].astype("f8")
        expected = [values.min(), values.max(), values.mean(), values.std()]
        assert shown.text == kind and [number(cell.text) for cell in figures] == close_to(expected)
        assert f"length 0 to 39, mean {lengths.mean():.4g}" in notes.text
    assert page.findings() == [
        f"points has 2 NaN and 3 infinite values, first at step id {first}.",
        "reward is constant: always 1.",
        "empty is constant.",
    ]
    [found] = cli.json("info")["tables"]["default"]["non_finite"]
    assert (found["field"], found["nans"], found["infinities"]) == ("points", 2, 3)
    assert not page.all("img") and "no plots" in page.text and "no returns" in page.text


def test_added_and_dropped_fields(cli, table, report):
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (3000, 120), "u1")
    add_episodes(table, [1000, 2000], kept=noise[:, :30], gone=noise[:, 30:])
    table.drop_field("gone")
    table.add_field("reward", np.float32(0.5))
    table.add_field("score", np.array([np.nan, 1.0]))
    table.add_field("task", "unknown")
    table.update([7], {"score": [[np.inf, 2.0]]})
    later = {
        "reward": np.zeros(5000, "f4"),
        "score": np.ones((5000, 2)),
        "task": ["x" * 900] * 5000,
    }
    add_episodes(table, [5000], kept=np.zeros((5000, 30), "u1"), **later)
    page = report()

    assert page.findings()[0].startswith("score has 2,999 NaN and 1 infinite values, in index 0")
    [found] = cli.json("info")["tables"]["default"]["non_finite"]
    assert (found["nans"], found["infinities"]) == (2999, 1)
    check_figures(page.card("Return"), np.array([500, 1000, 0]))
    assert [li.children[1].text for li in page.card("task").all("li")] == [
        "5,000 steps",
        "3,000 steps",
    ]
    rows = page.rows("storage")
    assert "gone" not in page.rows("fields") and size(rows["task"][1]) == 900 * 5000
    assert size(rows["Left by dropped fields†"][0]) == pytest.approx(
        3 * size(rows["kept†"][0]), abs=3
    )


def test_a_large_default_counts_towards_what_is_read(table, report):
    table.extend({"reward": np.zeros(100_000)})
    table.add_field("note", b"x" * 60_000)
    read = re.search(r"(\S+)% read", report().rows("fields")["note"][-1].text)
    assert number(read[1]) == pytest.approx(100 * 2**30 / 6e9, abs=1)


def test_a_checkpoint_is_reported_as_it_was_before_tables_were_edited(cli, db, report):
    add_episodes(db.table("old"), [1, 2], reward=np.ones(3), gone=np.full(3, np.nan))
    db.table("deleted").add({"reward": 1.0})
    db.checkpoint("before")
    db.table("old").drop_field("gone")
    db.rename_table("old", "new")
    db.delete_table("deleted")
    add_episodes(db.table("new"), [4], reward=np.ones(4))
    page = report()
    assert page.terms()["Tables"] == "1" and size(page.rows("storage")["reward†"][1]) == 7 * 8
    assert page.all("code", "command")[0].text.endswith("--table=new --episodes 0,2")

    with replaydb.open(cli.db, checkpoint="before") as earlier:
        earlier.report(cli.folder / "out.html")
    page = parse(cli.folder / "out.html")
    assert list(page.rows()) == ["old", "deleted"] and "at checkpoint before" in page.text
    assert page.findings()[0] == "gone has 3 NaN values, first at step id 0."
    assert size(page.rows("storage")["reward†"][1]) == 3 * 8
    assert page.shortlists()["Longest"] == ([1], 0) and not page.all("code", "command")


def test_tables_may_be_deleted_while_they_are_reported(cli, db):
    stop, steps = threading.Event(), {"reward": np.ones(50_000)}
    db.table().extend(steps)

    def churn():
        while not stop.is_set():
            db.table("brief").extend(steps)
            db.commit()
            db.delete_table("brief")

    writer = threading.Thread(target=churn)
    writer.start()
    try:
        for _ in range(20):
            db.report(cli.folder / "out.html")
            assert "50,000 steps" in parse(cli.folder / "out.html").text
    finally:
        stop.set()
        writer.join()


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


def test_it_works_beside_a_writer_that_keeps_replacing_its_steps(db, report):
    table, stop = db.table(capacity=2000), threading.Event()
    frames = np.random.default_rng(0).integers(0, 256, (1500, 32, 32), "u1")
    steps = {
        "observation": frames,
        "reward": np.ones(1500),
        "truncated": np.arange(1500) % 50 == 49,
    }

    def write():
        while not stop.is_set():
            table.extend(steps)
            db.commit()

    table.extend(steps)
    table.extend(steps)
    writer = threading.Thread(target=write)
    writer.start()
    try:
        pages = [report() for _ in range(10)]
    finally:
        stop.set()
        writer.join()
    assert all(page.terms()["Steps"] == "2,000" for page in pages)
    assert {b.text for page in pages for b in page.card("Return").all("b")} == {"50"}


def test_only_a_report_is_replaced(cli, db, table):
    table.add({"reward": 1.0})
    db.backup(cli.folder / "copy.html")
    db.close()
    copy = (cli.folder / "copy.html").read_bytes()
    (cli.folder / "cut-off.html").write_bytes(copy[:5000])
    (cli.folder / "link.html").symlink_to(cli.db)
    (cli.folder / "data.csv").write_text("1,2,3")
    (cli.folder / "old.html").write_text("<!DOCTYPE html>old")
    before = {path: path.read_bytes() for path in cli.folder.iterdir()}
    for name in [cli.db.name, "copy.html", "cut-off.html", "link.html"]:
        assert f"{name}: it is a database" in cli.error("report", name, "--force")
    for name in ["data.csv", "old.html"]:
        assert "--force" in cli.error("report", name)
    assert "it is a folder" in cli.error("report", ".", "--force")
    assert "does not exist" in cli.error("report", "missing/out.html")
    assert 'no table "x", only ["default"]' in cli.error("report", "new.html", "--table", "x")
    assert before == {path: path.read_bytes() for path in cli.folder.iterdir()}

    with open(cli.folder / "old.html") as old:
        cli.run("report", "old.html", "--force")
        printed = cli.json("report", "old.html")
        assert old.read() == "<!DOCTYPE html>old"
    assert printed == {"path": "old.html", "bytes": (cli.folder / "old.html").stat().st_size}
    assert cli.db.read_bytes() == before[cli.db] and set(cli.folder.iterdir()) == set(before)
