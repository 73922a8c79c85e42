"""Keeps the peers off the network. Reverb listens on every interface, and Ray asks cloud metadata
addresses which cloud it is on, even with usage statistics off, unless it finds a bootstrap file."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from compare.race import BenchmarkError

_MARK = "REPLAYDB_BENCHMARK_HAS_UNSHARED"
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def keep_to_loopback() -> None:
    """Starts this program again in a network namespace of its own, unless it is in one."""
    if _MARK not in os.environ:
        unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
        script = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*unshare, *script, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, {**os.environ, _MARK: "1"})
    if not _has_only_loopback():
        raise BenchmarkError("the network namespace has more than loopback")


@contextmanager
def ray_environment() -> Iterator[dict[str, str]]:
    # In the system's temporary folder, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as home:
        Path(home, _BOOTSTRAP).write_text("provider: {type: local}\n")
        yield {"HOME": home, **_RAY_SETTINGS}


def ensure_ray_is_confined() -> None:
    is_set_up = (Path.home() / _BOOTSTRAP).exists() and _RAY_SETTINGS.items() <= os.environ.items()
    if not (is_set_up and _has_only_loopback()):
        raise BenchmarkError("Ray must be started with only loopback, in `ray_environment`")
