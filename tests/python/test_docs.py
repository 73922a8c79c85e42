"""Every Python snippet in the README and the docs runs twice in a row, in a folder of its own."""

import gc
import re
import signal
import subprocess
import sys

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
    for _ in range(2):
        exec(compile(SNIPPETS[name], name, "exec"), {})
        # What it has left open is closed, as at the end of a process.
        gc.collect()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tables = [table for path in tmp_path.glob("*.replay") for table in replaydb.open(path).tables()]
    assert tables and all(len(table) > 0 for table in tables)


def test_the_atari_recipe_goes_on_after_it_is_preempted(tmp_path):
    [recipe] = [snippet for snippet in SNIPPETS.values() if "SIGTERM" in snippet]
    preempt = "step += 1; step == 130 and signal.raise_signal(signal.SIGTERM)"
    for script, last in [(recipe.replace("step += 1", preempt), 130), (recipe, 500)]:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        with replaydb.open(tmp_path / "atari.replay") as db:
            assert db.checkpoints()[-1].name == f"step-{last}"
            assert 0.95 * 4 * last < len(db.table()) <= 4 * last
