"""The report beside edits, writers and other files."""

import threading

import numpy as np
import pytest
from report_page import add_episodes, check_figures, parse, size
from report_page import report as report

import replaydb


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
