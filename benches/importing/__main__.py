import argparse
import subprocess
import sys
from pathlib import Path

from compare.race import BenchmarkError
from compare.report import duration, number, size

from .cases import CASES, Case
from .home import Home
from .race import THREADS, Result, race

COLUMNS = ["Dataset", "Steps", "Source", "Database", "Owner's loader", "Its time"]
COLUMNS += ["Import, 1 thread", "2 threads", "Loader / 1 thread", "Loader / 2 threads"]
COLUMNS += ["Copy and sync", "2 threads / copy"]


def row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report(case: Case, result: Result) -> None:
    dataset = [
        case.title,
        f"{case.steps:,}",
        size(result.source_bytes),
        size(result.database_bytes),
    ]
    ours = [result.imports[threads] for threads in THREADS]
    floor = [duration(result.copy), f"{number(ours[-1] / result.copy)}x"]
    for loader, seconds in result.loaders.items():
        ratios = [f"{number(seconds / each)}x" for each in ours]
        row([*dataset, case.loaders[loader], *map(duration, [seconds, *ours]), *ratios, *floor])
        dataset = [""] * len(dataset)


def main() -> int:
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(
        "benches/imports",
        description="Times a durable import beside the format's own loader, which only reads, and "
        "may use every core. Exits with 3 if either fails or gives a wrong result.",
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=5, help="how many to take the median of")
    parser.add_argument("--binary", type=Path, required=True, help="by default, the wheel's")
    parser.add_argument("--prepare", action="store_true", help="only write the datasets")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path.home() / ".cache" / "replaydb-benchmarks",
        help="on the disk to measure; it needs 5 GB, and keeps environments and datasets",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in cases]:
        parser.error(f"there is no row {unknown[0]!r}, only {', '.join(cases)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")

    home, chosen = Home(arguments.folder.resolve()), [cases[n] for n in arguments.rows or cases]
    try:
        for case in chosen:
            home.dataset(case)
        if not arguments.prepare:
            binary = arguments.binary.resolve(strict=True)
            row(COLUMNS)
            print("|---" * len(COLUMNS) + "|")
            for case in chosen:
                report(case, race(case, home, binary, arguments.rounds))
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as error:
        print(f"benches/imports: {error}", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
