import argparse
import sys
from pathlib import Path

from . import bounds, cache_rows, camera_rows, edit_rows, growth_rows, plots, studies
from .race import BENCHES, BenchmarkError, Track
from .report import Report
from .rows import ROWS, Section

STEPS = 1_000_000
_NUMBERED: dict[int, Section] = dict(enumerate(ROWS, 1))
_NUMBERED |= cache_rows.ROWS | growth_rows.ROWS | camera_rows.ROWS
TARGETS = {str(n): row for n, row in _NUMBERED.items()}
TARGETS |= {"recording": camera_rows.recording, "editing": edit_rows.editing, "bounds": bounds.run}
_STUDIES = (studies.scaling, studies.training, studies.trainers)
SECTIONS = TARGETS | {study.__name__: study for study in _STUDIES}


def main() -> int:
    parser = argparse.ArgumentParser(
        "benches/run",
        description="Measures replaydb beside its peers. Exits with 1 if a target is missed, "
        "and with 3 if a system fails or gives a wrong result.",
    )
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"any of {', '.join(SECTIONS)}; by default the rows, recording, editing and bounds",
    )
    parser.add_argument("--rounds", type=int, default=9, help="how many to take the median of")
    parser.add_argument(
        "--steps",
        type=int,
        default=STEPS,
        help="scales every table down from %(default)s, for a quick try",
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=BENCHES.parent / "target" / "benchmarks",
        help="on the disk to measure; it needs 12 GB (row 16: 25), and keeps recordings and plots",
    )
    parser.add_argument(
        "--beside",
        type=Path,
        metavar="FOLDER",
        help="also times the replaydb that `pip install --target FOLDER` has put there",
    )
    arguments = parser.parse_args()
    if arguments.beside and not (arguments.beside / "replaydb").is_dir():
        parser.error(f"{arguments.beside} has no replaydb; install one there with pip's --target")
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}, only {', '.join(SECTIONS)}")
    if arguments.rounds < 1 or not 0 < arguments.steps <= STEPS or arguments.steps % 10_000:
        parser.error(f"--rounds must be positive, and --steps a multiple of 10000 up to {STEPS}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    other_build, report = arguments.beside and arguments.beside.resolve(), Report()
    track = Track(arguments.folder.resolve(), arguments.rounds, arguments.steps, other_build)
    try:
        for name in arguments.sections or TARGETS:
            SECTIONS[name](track, report)
    except BenchmarkError as error:
        print(f"benches/run: {error}", file=sys.stderr)
        return 3
    if report.panels_by_cache:
        plots.draw(report.panels_by_cache, "cache, in % of the file", track.home / "cache.svg")
    if not arguments.sections:
        plots.draw_leads(report.leads, track.home / "speed.svg")
    report.summary()
    if arguments.steps != STEPS or arguments.rounds < 5:
        print(f"The targets are meant for {STEPS:,} steps, and five rounds or more.")
    return 1 if report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
