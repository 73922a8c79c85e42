"""The package as users get it, in an environment that has nothing else."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest
from conftest import ROOT, TARGET

# An optimised build would take minutes more, and test nothing else about the packaging.
UNOPTIMISED = "--profile dev --compression-method stored " + " ".join(
    f"--config profile.dev.package.replaydb-{name}.opt-level=0" for name in ["engine", "formats"]
)
BUILD = {"CARGO_TARGET_DIR": str(TARGET), "MATURIN_PEP517_ARGS": UNOPTIMISED}
SCRIPT = """
import importlib.metadata, importlib.resources, sys
import replaydb

assert replaydb.__file__.startswith(sys.prefix)
assert replaydb.__version__ == importlib.metadata.version("replaydb")
for name in ["py.typed", "_native.pyi"]:
    assert (importlib.resources.files("replaydb") / name).is_file()
db = replaydb.open("run.replay")
table = db.table()
sampler = table.sampler("learner", strategy="prioritized")
if db.resume() is None:
    table.import_dataset("cartpole.hdf5")
    sampler.sample(5)
    db.checkpoint("imported", b"state")
batch = sampler.sample(5)
print(batch.ids, batch["observation"].sum())
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=os.environ | BUILD, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "sdist"])
def test_installed_it_imports_samples_checkpoints_and_resumes(tmp_path, datasets, source):
    if source == "wheel":
        already_built = ["--features", "replaydb/testing", "--compression-method", "stored"]
        run(sys.executable, "-m", "maturin", "build", *already_built, "--out", tmp_path, cwd=ROOT)
        [requirement] = tmp_path.glob("replaydb-*-cp310-abi3-*.whl")
    else:
        run(sys.executable, "-m", "maturin", "sdist", "--out", tmp_path, cwd=ROOT)
        [requirement] = tmp_path.glob("replaydb-*.tar.gz")
    venv.create(tmp_path / "env", with_pip=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/replaydb"
    run(python, "-m", "pip", "install", "--no-cache-dir", requirement, cwd=tmp_path)
    installed = json.loads(run(python, "-m", "pip", "list", "--format=json", cwd=tmp_path))
    assert {entry["name"] for entry in installed} - {"pip", "setuptools"} == {"numpy", "replaydb"}

    shutil.copy(datasets / "cartpole.hdf5", tmp_path)
    assert run(python, "-c", SCRIPT, cwd=tmp_path) == run(python, "-c", SCRIPT, cwd=tmp_path)
    info = json.loads(run(command, "info", "run.replay", "--json", cwd=tmp_path))
    assert info["tables"]["default"]["steps"] == 7525
    for arguments, status in [(["info", "missing.replay"], 1), (["nonsense"], 2)]:
        assert subprocess.run([command, *arguments], capture_output=True).returncode == status
