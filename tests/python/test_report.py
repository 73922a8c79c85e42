"""`replaydb report`: the page is parsed, and its figures are compared with NumPy's."""

import io
import re
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image
from report_page import add_episodes, check_figures, close_to, number, size
from report_page import report as report

import replaydb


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
