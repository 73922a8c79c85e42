import argparse
import subprocess
import sys
from pathlib import Path

from compare.race import BENCHES, BenchmarkError, Track

from .isolation import keep_to_loopback
from .rows import Bench, actors_and_learner, inserts, samples
from .team import start_team

ROWS = {"11": actors_and_learner, "11b": inserts, "samples": samples}


def main() -> int:
    parser = argparse.ArgumentParser(
        "benches/serve",
        description="Measures `replaydb serve` beside Reverb, in a network "
        "namespace with only loopback. Exits with 1 if a target is missed, and with 3 if a system "
        "fails or gives a wrong result.",
    )
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="11 for two actors and a learner, 11b for inserts, or samples; by default all",
    )
    parser.add_argument("--rounds", type=int, default=5, help="how many to take the median of")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="shrinks tables and rounds, for a quick try"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=BENCHES.parent / "target" / "benchmarks",
        help="on the disk to measure; it needs 5 GB, and keeps Reverb's environment and the logs",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}, only {', '.join(ROWS)}")
    if arguments.rounds < 1 or not 0 < arguments.scale <= 1:
        parser.error("rounds must be positive, and --scale above 0 and at most 1")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    track, chosen = Track(arguments.folder.resolve(), rounds=0, steps=0), arguments.rows or ROWS
    try:
        # Installing needs the network.
        track._reverb_python()
        keep_to_loopback()
        with (
            start_team("replaydb", track) as ours,
            start_team("socket", track) as socket,
            start_team("reverb", track) as reverb,
            start_team("bare", track) as bare,
        ):
            bench = Bench(track, ours, socket, reverb, bare, arguments.rounds, arguments.scale)
            is_met = all([ROWS[name](bench) for name in chosen])
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as error:
        print(f"benches/serve: {error}", file=sys.stderr)
        return 3
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
