"""The `replaydb` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(words)]]
    return _native.run_command(program, words)


if __name__ == "__main__":
    sys.exit(main())
