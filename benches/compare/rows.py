"""Rows 1 to 10: the everyday workloads, beside other buffers."""

from collections.abc import Callable

from .frames import GAMES
from .race import Contestant, Track
from .report import Report, size

Section = Callable[[Track, Report], None]
NAMES = {"cpprb": "cpprb", "numpy": "NumPy", "torchrl": "TorchRL", "replaydb": "replaydb"}


def entries(work: str, *modules: str, **settings: object) -> list[Contestant]:
    return [Contestant(NAMES[module], f"{module}.{work}", **settings) for module in modules]


def _beside_torchrl_and_larger(
    work: str, title: str, track: Track, report: Report, least: float
) -> None:
    """For work whose cost must not follow the table's size."""
    ours, torchrl, large = track.race(
        *entries(work, "replaydb", "torchrl", steps=track.steps),
        Contestant("replaydb, 10x the steps", f"replaydb.{work}", steps=10 * track.steps),
    )
    report.results(ours, torchrl, large)
    report.times(torchrl, ours, least=least)
    report.times(large, ours, most=2)
    report.lead(title, torchrl, ours)


def uniform(track: Track, report: Report) -> None:
    report.heading("1. Vectors: a uniform batch of 256")
    results = track.race(
        *entries("uniform", "replaydb", "cpprb", "numpy", "torchrl", steps=track.steps)
    )
    ours, cpprb, numpy, torchrl = results
    report.results(*results)
    report.times(cpprb, ours, least=6)
    report.lead("A uniform batch", cpprb, ours)
    report.times(numpy, ours)
    report.times(torchrl, ours)


def prioritized(track: Track, report: Report) -> None:
    report.heading("2. Vectors: a prioritized batch of 256, and its update")
    contestants = entries("prioritized", "replaydb", "cpprb", "torchrl", steps=track.steps)
    ours, cpprb, torchrl = track.race(*contestants)
    report.results(ours, cpprb, torchrl)
    report.times(cpprb, ours, least=9)
    report.lead("A prioritized batch and its update", cpprb, ours)
    report.times(torchrl, ours)


def slices(track: Track, report: Report) -> None:
    report.heading("3. Slices: extend by 1,000, then 20 batches of 16 x 16")
    _beside_torchrl_and_larger("slices", "Writes and slices", track, report, least=60)


def add(track: Track, report: Report) -> None:
    report.heading("4. Vectors: add one step, with background commits")
    ours, cpprb, torchrl = track.race(
        *entries("add", "replaydb", "cpprb", "torchrl", steps=track.steps)
    )
    report.results(ours, cpprb, torchrl)
    report.times(cpprb, ours, least=10)
    report.lead("Adding a step", cpprb, ours)
    report.times(torchrl, ours)


def importing(track: Track, report: Report) -> None:
    from .with_h5py import write

    report.heading("5. Vectors: import gzip HDF5, durably")
    with track.scratch() as folder:
        source = {"source": write(folder, track.steps), "steps": track.steps}
        two, one, h5py = track.race(
            Contestant("replaydb, 2 threads", "replaydb.importing", threads=2, **source),
            Contestant("replaydb, 1 thread", "replaydb.importing", threads=1, **source),
            Contestant("h5py, only reading", "h5py.reading", **source),
        )
    report.results(two, one, h5py)
    report.times(h5py, two, least=1.8)
    report.times(h5py, one)
    report.times(one, two)


def loading(track: Track, report: Report) -> None:
    """Reverb loads fewer steps, which spares many minutes, so rates are compared."""
    small, large = track.steps // 10, track.steps
    loads: list[tuple[str, str, int, dict[str, bool]]] = [
        ("replaydb", "replaydb", small, {}),
        ("replaydb", "replaydb", large, {}),
        ("a plain file, synced", "numpy", small, {}),
        ("a plain file, synced", "numpy", large, {}),
        ("Reverb, structured writer", "reverb", small, {"structured": True}),
        ("Reverb, trajectory writer", "reverb", small // 4, {"structured": False}),
    ]
    for shuffled, order, most in [(False, "in episode order", 1.5), (True, "shuffled", 2)]:
        report.heading(f"6. Load transitions from arrays, durably, {order}")
        contestants = (
            Contestant(f"{name}, {steps:,}", f"{by}.load", steps=steps, shuffled=shuffled, **more)
            for name, by, steps, more in loads
        )
        results = track.race(*contestants, rounds=min(track.rounds, 5))
        report.results(*results)
        report.times(results[0], results[2])
        report.times(results[1], results[3], most=most)
        rates = [load[2] / result["seconds"] for load, result in zip(loads, results, strict=True)]
        *_, structured, trajectory = rates
        for steps, ours, plain in zip((small, large), rates[:2], rates[2:4], strict=True):
            what = f"steps/s at {steps:,}"
            report.ratio(f"{what}: replaydb / structured writer", ours / structured)
            report.ratio(f"{what}: replaydb / trajectory writer", ours / trajectory)
            report.ratio(f"{what}: the plain file / structured writer", plain / structured)


def frames(track: Track, report: Report) -> None:
    for game in GAMES:
        recording = track.recording(game)
        report.heading(f"7. {game}: 32 stacks of 4, with next observations")
        ours, cpprb = track.race(
            *entries("frames", "replaydb", "cpprb", steps=track.steps, recording=recording)
        )
        report.results(ours, cpprb)
        report.times(ours, cpprb, most=0.8)
        report.lead("Stacks of Atari frames", cpprb, ours)
        report.note(
            "replaydb's memory is its private peak, plus what it maps or reads of its file, "
            f"which the page cache must hold: {size(ours['file in use'])}"
        )
        memory = ours["memory"] + ours["file in use"]
        report.ratio("cpprb's memory / replaydb's", cpprb["memory"] / memory, least=6)
        report.ratio("cpprb's memory / replaydb's disk", cpprb["memory"] / ours["disk"], least=6)


def cold_frames(track: Track, report: Report) -> None:
    for game in GAMES:
        recording = track.recording(game)
        report.heading(f"8. {game}, from the disk: open, and 200 batches with a 32 MiB cache")
        ours, torchrl = track.race(
            *entries("cold_frames", "replaydb", "torchrl", steps=track.steps, recording=recording),
            rounds=min(track.rounds, 5),
        )
        report.results(ours, torchrl)
        report.times(torchrl, ours, least=10)


def checkpoint(track: Track, report: Report) -> None:
    report.heading("9. Vectors: a checkpoint after 1,000 steps and 100 priority batches")
    _beside_torchrl_and_larger("checkpoint", "A checkpoint", track, report, least=200)


def resume(track: Track, report: Report) -> None:
    report.heading("10. Vectors: open after a kill, restore, first prioritized batch")
    ours, torchrl = track.race(*entries("resume", "replaydb", "torchrl", steps=track.steps))
    report.results(ours, torchrl)
    report.times(torchrl, ours, least=30)
    report.lead("Resuming after a kill", torchrl, ours)


ROWS: list[Section] = [
    *(uniform, prioritized, slices, add, importing),
    *(loading, frames, cold_frames, checkpoint, resume),
]
