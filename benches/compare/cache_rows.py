"""Rows 12 to 15: tables that are read from the page cache or the disk, and not from the cache."""

import shutil

from .frames import FRAME_BYTES, GAMES
from .race import Contestant, Prepared, Result, Track
from .report import Report, number, size
from .rows import Section, entries

_PERCENTAGES = [1, 10, 50, 90]
_WORKERS = 8
_TINY_STEPS = 1000


def _shares(work: str, table: Prepared, **settings: object) -> list[Contestant]:
    return [
        Contestant(f"a cache of {percent}%", work, source=table, percent=percent, **settings)
        for percent in _PERCENTAGES
    ]


def _plot(report: Report, title: str, shares: list[Result], cpprb: Result) -> None:
    report.panels_by_cache[title] = {
        "replaydb": {p: each["seconds"] for p, each in zip(_PERCENTAGES, shares, strict=True)},
        "cpprb": dict.fromkeys(_PERCENTAGES, cpprb["seconds"]),
    }


def vectors(track: Track, report: Report) -> None:
    steps = 10 * track.steps
    report.heading(f"12. Vectors, {steps:,}, in the page cache: a uniform batch of 256")
    with track.prepared("cache.write_vectors", steps=steps) as table:
        report.note(f"the cache is a share of the file's {size(table.disk)}")
        *shares, reader, cpprb = track.race(
            *_shares("cache.uniform", table),
            Contestant("read-only, every default", "cache.uniform", source=table),
            *entries("uniform", "cpprb", steps=steps),
        )
    report.results(*shares, reader, cpprb)
    for ours in (*shares, reader):
        report.times(cpprb, ours, least=1.5)
    _plot(report, "vectors", shares, cpprb)
    report.lead("A batch from 10M steps, 1% cached", cpprb, shares[0])


def frames(track: Track, report: Report) -> None:
    """Fewer steps than in row 7, since most of the time would go to writing them."""
    tables = [(game, game, track.steps // 4, False) for game in GAMES]
    for name, game, steps, noise in [*tables, ("noisy frames", GAMES[0], track.steps // 10, True)]:
        data = {"recording": track.recording(game), "noise": noise}
        report.heading(f"13. {name}, {steps:,}, in the page cache: 32 stacks of 4, and the next")
        with track.prepared("cache.write_frames", steps=steps, **data) as table:
            report.note(f"the cache is a share of the file's {size(table.disk)}")
            *shares, cpprb = track.race(
                *_shares("cache.frames", table, **data),
                *entries("frames", "cpprb", steps=steps, **data),
                rounds=min(track.rounds, 5),
            )
        report.results(*shares, cpprb)
        for ours in shares:
            report.times(ours, cpprb, most=2)
        compression = steps * FRAME_BYTES / table.disk
        report.ratio("the raw frames / the file", compression, least=None if noise else 6)
        _plot(report, name, shares, cpprb)
        report.lead("Stacks of frames, 1% cached", cpprb, shares[0])


def on_disk(track: Track, report: Report) -> None:
    steps = 10 * track.steps
    report.heading(f"14. Vectors, {steps:,}, on disk only: a row of a uniform batch of 256")
    if not shutil.which("fio"):
        report.unmeasured("fio is not on the PATH; install it, as with `apt install fio`")
        return
    with track.prepared("cache.write_vectors", steps=steps) as table:
        ours, fio = track.race(
            Contestant("replaydb, a cache of 1%", "cache.cold_rows", source=table, percent=1),
            Contestant("fio, 4 KiB at depth 64", "fio.random_reads", source=table),
        )
    report.results(ours, fio)
    report.ratio("KiB from the disk for each row", ours["read"] / 1024)
    rates = f"{number(1 / ours['seconds'])} / {number(1 / fio['seconds'])}"
    report.ratio(
        f"rows / fio's reads a second: {rates}", fio["seconds"] / ours["seconds"], least=0.7
    )


def workers(track: Track, report: Report) -> None:
    steps = 10 * track.steps
    report.heading(f"15. Vectors, {steps:,}: the memory of {_WORKERS} DataLoader workers together")
    with (
        track.prepared("cache.write_vectors", steps=steps) as table,
        track.prepared("cache.write_vectors", steps=_TINY_STEPS) as tiny_table,
    ):
        work = {"workers": _WORKERS, "covering": table.disk}
        large, tiny = track.race(
            Contestant(f"PSS on {size(table.disk)}", "dataloader.load", source=table, **work),
            Contestant(
                f"PSS on {_TINY_STEPS:,} steps", "dataloader.load", source=tiny_table, **work
            ),
            rounds=min(track.rounds, 5),
            by="pss",
        )
    for result in (large, tiny):
        report.note(
            f"{result.label:<36}{size(result['pss']):>12}   private {size(result['private']):>12}"
        )
    report.ratio("the difference / the table", (large["pss"] - tiny["pss"]) / table.disk, most=1.3)


ROWS: dict[int, Section] = {12: vectors, 13: frames, 14: on_disk, 15: workers}
