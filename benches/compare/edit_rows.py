"""Edits that must not follow the size of the table, and scans, copies and ragged batches."""

from dataclasses import replace

from .race import Contestant, Track
from .report import Report


def editing(track: Track, report: Report) -> None:
    track, steps = replace(track, other_build=None), track.steps
    sizes = (steps // 10, 10 * steps)
    report.heading(f"Edits of {sizes[0]:,} and of {sizes[1]:,} vectors")
    with (
        track.prepared("editing.write_vectors", steps=sizes[0]) as small,
        track.prepared("editing.write_vectors", steps=sizes[1]) as large,
    ):
        for call in ("remove_episodes", "resize", "add_field"):
            few, many = track.race(
                Contestant(f"{call}, small", "editing.edit", source=small, call=call),
                Contestant(f"{call}, large", "editing.edit", source=large, call=call),
            )
            report.results(few, many)
            report.times(many, few, most=1.5)

    report.heading(f"All of {steps:,} vectors as Arrow, and a durable copy of them")
    with track.prepared("editing.write_vectors", steps=steps) as table:
        scan, parquet, copy, plain = track.race(
            Contestant("a scan", "editing.scan", source=table, steps=steps),
            Contestant("pyarrow, from Parquet", "arrow.read_parquet", steps=steps),
            Contestant("copy_from", "editing.copy", source=table, steps=steps),
            Contestant("copying the file", "numpy.copy_file", source=table),
        )
    report.results(scan, parquet, copy, plain)
    report.times(parquet, scan, least=0.5)
    report.times(copy, plain, most=2)

    report.heading(f"A batch of 256 from {steps // 10:,} sequences of tokens")
    ragged, padded, lists = track.race(
        Contestant("ragged", "editing.ragged", steps=steps // 10, is_padded=False),
        Contestant("ragged, then padded", "editing.ragged", steps=steps // 10, is_padded=True),
        Contestant("lists, padded with NumPy", "numpy.padded_lists", steps=steps // 10),
    )
    report.results(ragged, padded, lists)
    report.times(lists, ragged, least=3)
    report.times(lists, padded)
