"""`replaydb.ray` on a cluster of two nodes.

Ray must be kept from the network, so this runs the checks of `on_ray` in a process that is.
For some of them only, set PYTEST_ADDOPTS="-k 'cluster or NAME'".
"""

import sys
from pathlib import Path

import ray_cluster


def test_on_a_cluster(monkeypatch):
    checks = Path(__file__).with_name("on_ray")
    monkeypatch.setenv("PYTHONPATH", f"{checks}:{checks.parent}")
    options = ["-o", "python_files=check_*.py", "-o", "python_functions=check_"]
    # In this order, the fixtures for shards take the place of the usual ones.
    plugins = ["--noconftest", "-p", "conftest", "-p", "shards", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", checks, *options, *plugins]
    assert ray_cluster.run(command, timeout=900) == 0
