"""Rows 16 and 17: costs that must not follow the size of the file."""

import shutil
from dataclasses import replace

from .frames import FRAME_BYTES
from .race import Contestant, Track
from .report import Report, size
from .rows import Section

# For the index, the checksums and whatever else is on the disk.
_DISK_MARGIN = 1.2


def _has_room(track: Track, payload: int) -> bool:
    return shutil.disk_usage(track.home).free >= _DISK_MARGIN * payload


def _lack_of_room(track: Track, payload: int) -> str:
    return f"it needs {size(_DISK_MARGIN * payload)} free in {track.home}; choose another --folder"


def _without_other_build(track: Track, report: Report, reason: str) -> Track:
    if track.other_build:
        report.note(f"without the other build, {reason}")
    return replace(track, other_build=None)


def _commit_to_many(track: Track, report: Report) -> None:
    streams, tables = (count * track.steps // 1_000_000 for count in (4096, 4000))
    results = track.race(
        Contestant(f"a commit, {streams:,} open streams", "growth.commit_to_many", streams=streams),
        Contestant(f"a commit, {tables:,} tables", "growth.commit_to_many", tables=tables),
        rounds=min(track.rounds, 5),
    )
    report.results(*results)
    for result in results:
        report.ratio(f"kB of {result.label}", result["written"] / 1000)


def _small_beside_large(track: Track, report: Report, small: int, large: int) -> None:
    with (
        track.prepared("growth.write_noise", steps=small // FRAME_BYTES) as small_table,
        track.prepared("growth.write_noise", steps=large // FRAME_BYTES) as large_table,
    ):
        tables = {f"{small / 1e6:g} MB": small_table, f"{large / 1e9:g} GB": large_table}
        # In races of their own, since the file of an open writer cannot be made cold.
        opens, commits = (
            track.race(*(Contestant(f"{what}, {at}", work, source=tables[at]) for at in tables))
            for what, work in [
                ("a cold open", "growth.cold_open"),
                ("a commit", "growth.commit_to_table"),
            ]
        )
    report.results(*opens, *commits)
    for at_small, at_large in (opens, commits):
        report.times(at_large, at_small, most=1.5)
    few, many = (result["written"] for result in commits)
    report.ratio(f"bytes of a commit: {many:,.0f} / {few:,.0f}", many / few, most=1.5)


def large_file(track: Track, report: Report) -> None:
    report.heading("16. Frames of noise: a cold open, and a commit of one step, as the file grows")
    small, large = 200 * track.steps, 20_000 * track.steps
    if _has_room(track, 2 * (small + large)):
        _small_beside_large(track, report, small, large)
    elif _has_room(track, small + large):
        alone = _without_other_build(track, report, "for whose file the disk has no room")
        _small_beside_large(alone, report, small, large)
    else:
        report.unmeasured(_lack_of_room(track, small + large))
    _commit_to_many(track, report)


def many_steps(track: Track, report: Report) -> None:
    steps = 1000 * track.steps
    report.heading(f"17. A synthetic table of {steps:,} one-byte steps: open, and the first batch")
    if not _has_room(track, steps):
        report.unmeasured(_lack_of_room(track, steps))
        return
    track = _without_other_build(track, report, "whose index may not fit in memory")
    with track.prepared("growth.write_bytes", steps=steps) as table:
        work = {"source": table, "steps": steps}
        [ours] = track.race(
            Contestant("a new process, a cold file", "growth.first_batch", **work),
            fresh=True,
            rounds=min(track.rounds, 5),
        )
    report.results(replace(ours, figures=ours.figures | {"disk": table.disk}))
    report.ratio("seconds", ours["seconds"], most=1)
    report.ratio("bytes of private memory for each step", ours["memory"] / steps, most=1)


ROWS: dict[int, Section] = {16: large_file, 17: many_steps}
