"""Every Python snippet in the README and the docs runs, in a folder of its own."""

import re

import pytest
from conftest import ROOT

import replaydb

SNIPPETS = {
    f"{page.name}-{number}": snippet
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, snippet in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def test_the_readme_has_snippets():
    assert "README.md-1" in SNIPPETS


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_and_leaves_steps(tmp_path, monkeypatch, datasets, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "datasets").symlink_to(datasets)
    variables = {}
    exec(compile(SNIPPETS[name], name, "exec"), variables)
    [path] = tmp_path.glob("*.replay")
    with replaydb.open(path) as db:
        assert all(len(table) > 0 for table in db.tables()) and db.tables()
