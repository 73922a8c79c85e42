"""The ten workloads that have targets."""

from collections.abc import Callable

from .frames import GAMES
from .race import Contestant, Track
from .report import Report, number

Section = Callable[[Track, Report], None]
NAMES = {"cpprb": "cpprb", "numpy": "NumPy", "torchrl": "TorchRL", "replaydb": "replaydb"}


def entries(work: str, *modules: str, **settings: object) -> list[Contestant]:
    return [Contestant(NAMES[module], f"{module}.{work}", **settings) for module in modules]


def _ten_times(work: str, track: Track) -> Contestant:
    return Contestant("replaydb, 10x the steps", f"replaydb.{work}", steps=10 * track.steps)


def uniform(track: Track, report: Report) -> None:
    report.heading("1. Vectors: a uniform batch of 256")
    results = track.race(
        *entries("uniform", "replaydb", "cpprb", "numpy", "torchrl", steps=track.steps)
    )
    ours, cpprb, numpy, torchrl = results
    report.results(*results)
    report.times(cpprb, ours, least=5)
    report.times(numpy, ours, least=1.5)
    report.times(torchrl, ours)


def prioritized(track: Track, report: Report) -> None:
    report.heading("2. Vectors: a prioritized batch of 256, and its update")
    contestants = entries("prioritized", "replaydb", "cpprb", "torchrl", steps=track.steps)
    ours, cpprb, torchrl = track.race(*contestants)
    report.results(ours, cpprb, torchrl)
    report.times(cpprb, ours, least=8)
    report.times(torchrl, ours)


def slices(track: Track, report: Report) -> None:
    report.heading("3. Slices: extend by 1,000, then 20 batches of 16 x 16")
    contestants = entries("slices", "replaydb", "torchrl", steps=track.steps)
    ours, torchrl, large = track.race(*contestants, _ten_times("slices", track))
    report.results(ours, torchrl, large)
    report.times(torchrl, ours, least=25)
    report.times(large, ours, most=2)


def add(track: Track, report: Report) -> None:
    report.heading("4. Vectors: add one step, with background commits")
    ours, cpprb, torchrl = track.race(
        *entries("add", "replaydb", "cpprb", "torchrl", steps=track.steps)
    )
    report.results(ours, cpprb, torchrl)
    report.times(cpprb, ours, least=4)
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
    report.times(h5py, two, least=1)
    report.times(one, two, least=1.6)


def loading(track: Track, report: Report) -> None:
    for shuffled in (False, True):
        order = "shuffled" if shuffled else "in episode order"
        report.heading(f"6. Load transitions from arrays, durably, {order}")
        sizes = (track.steps // 10, track.steps)
        *ours, reverb = track.race(
            *(
                Contestant(f"replaydb, {steps:,}", "replaydb.load", steps=steps, shuffled=shuffled)
                for steps in sizes
            ),
            Contestant(f"Reverb, {sizes[0]:,}", "reverb.load", steps=sizes[0], shuffled=shuffled),
            rounds=min(track.rounds, 5),
        )
        report.results(*ours, reverb)
        for result, steps in zip(ours, sizes, strict=True):
            rate, peers = steps / result["seconds"], sizes[0] / reverb["seconds"]
            what = f"steps/s at {steps:,}: {number(rate)} / {number(peers)}"
            report.ratio(what, rate / peers, least=300)


def frames(track: Track, report: Report) -> None:
    for game in GAMES:
        recording = track.recording(game)
        report.heading(f"7. {game}: 32 stacks of 4, with next observations")
        ours, cpprb = track.race(
            *entries("frames", "replaydb", "cpprb", steps=track.steps, recording=recording)
        )
        report.results(ours, cpprb)
        report.times(ours, cpprb, most=1.5)
        report.ratio("cpprb's memory / replaydb's", cpprb["memory"] / ours["memory"], least=6)
        report.ratio("cpprb's memory / replaydb's disk", cpprb["memory"] / ours["disk"], least=30)


def cold_frames(track: Track, report: Report) -> None:
    for game in GAMES:
        recording = track.recording(game)
        report.heading(f"8. {game}, from the disk: open, and 200 batches with a 32 MiB cache")
        ours, torchrl = track.race(
            *entries("cold_frames", "replaydb", "torchrl", steps=track.steps, recording=recording),
            rounds=min(track.rounds, 5),
        )
        report.results(ours, torchrl)
        report.times(torchrl, ours, least=2)


def checkpoint(track: Track, report: Report) -> None:
    report.heading("9. Vectors: a checkpoint after 1,000 steps and 100 priority batches")
    contestants = entries("checkpoint", "replaydb", "torchrl", steps=track.steps)
    ours, torchrl, large = track.race(*contestants, _ten_times("checkpoint", track))
    report.results(ours, torchrl, large)
    report.times(torchrl, ours, least=50)
    report.times(large, ours, most=2)


def resume(track: Track, report: Report) -> None:
    report.heading("10. Vectors: open after a kill, restore, first prioritized batch")
    ours, torchrl = track.race(*entries("resume", "replaydb", "torchrl", steps=track.steps))
    report.results(ours, torchrl)
    report.times(torchrl, ours, least=10)


ROWS: list[Section] = [
    *(uniform, prioritized, slices, add, importing),
    *(loading, frames, cold_frames, checkpoint, resume),
]
