"""Ray for tests, kept from the network: `python tests/python/ray_cluster.py COMMAND...`.

On start-up Ray asks cloud metadata addresses where it is, unless HOME has a bootstrap file. Where
the system permits, the command also gets a network namespace with nothing but loopback.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

BOOTSTRAP = "ray_bootstrap_config.yaml"
OWN_DISK = Path("/proc/self/cwd")
VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def namespace():
    """The words that run a command in one, if there are any."""
    for flags in ["-n", "-rn"]:
        words = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return words
    return []


def run(command, timeout=None):
    """Returns the command's exit status."""
    # Ray's sockets go in here too, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, BOOTSTRAP).write_text("provider: {type: local}\n")
        environment = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
        environment |= VARIABLES | {"HOME": home, "RAY_TMPDIR": home}
        words = [*namespace(), *map(str, command)]
        with subprocess.Popen(words, env=environment, start_new_session=True) as process:
            try:
                return process.wait(timeout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def two_nodes():
    """Each has a resource, "first" or "second", to place things by, and works in the folder of that
    name in HOME. So a path under `OWN_DISK` is another file on each, as on separate machines."""
    is_kept_in = (Path.home() / BOOTSTRAP).exists() and VARIABLES.items() <= os.environ.items()
    assert is_kept_in, "start this through ray_cluster.py"
    import ray
    from ray.cluster_utils import Cluster

    cluster, before = Cluster(), os.getcwd()
    try:
        for name, options in [("first", {"include_dashboard": False}), ("second", {})]:
            (Path.home() / name).mkdir()
            os.chdir(Path.home() / name)
            cluster.add_node(resources={name: 100}, **options)
        os.chdir(before)
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(run(sys.argv[1:]))
