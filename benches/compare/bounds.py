"""The bounds on memory, disk and latency, which hold whatever the peers do."""

from .race import Contestant, Result, Track
from .report import Report, duration
from .vectors import WIDE
from .with_replaydb import SMALL_CACHE

_FINAL_BYTES = 4 * WIDE.observation


def report_memory(report: Report, result: Result, steps: int, cache: int = SMALL_CACHE) -> None:
    bound = cache + (64 << 20) + 32 * steps + 64 * result.figures.get("episodes", 0)
    report.results(result)
    report.ratio("peak private memory / its bound", result["memory"] / bound, most=1)


def _payload(result: Result, steps: int) -> float:
    return steps * WIDE.step_bytes + result["episodes"] * _FINAL_BYTES


def memory_and_disk(track: Track, report: Report) -> None:
    from .with_h5py import write

    report.heading("Memory and disk, with a 32 MiB cache: import, then train, save and restore")
    with track.scratch() as folder:
        ordered, shuffled = (write(folder, track.steps, shuffled) for shuffled in (False, True))
        for kind, source, copies in [
            ("", ordered, 1),
            ("", ordered, 10),
            (" shuffled", shuffled, 1),
        ]:
            steps, settings = copies * track.steps, {"source": source, "copies": copies}
            label = f"{steps:,}{kind} steps"
            work = Contestant(label, "bounds.import_and_train", steps=track.steps, **settings)
            [result] = track.race(work, rounds=0)
            report_memory(report, result, steps)
            disk = result["imported"] / _payload(result, steps)
            report.ratio("disk after the import / the values", disk, most=1.15)

    report.heading("A full ring on 250 streams, turned over twenty times")
    [ring] = track.race(Contestant("replaydb", "bounds.ring", steps=track.steps), rounds=0)
    report_memory(report, ring, track.steps)
    report.ratio("disk / the values", ring["disk"] / _payload(ring, track.steps), most=1.15)
    report.ratio("disk in the last ten turns / in the first ten", ring["disk growth"], most=1.02)
    report.ratio("private memory, likewise", ring["memory growth"], most=1.02)


def turnover(track: Track, report: Report) -> None:
    report.heading("Memory: writing a table, then sampling it, with a cache too small for it")
    for name, work, steps, settings in [
        ("vectors", "uniform", 5 * track.steps, {}),
        ("frames of Seaquest", "frames", track.steps, {"recording": track.recording("Seaquest")}),
    ]:
        label, cache = f"{steps:,} {name}", 250 * track.steps
        contestant = Contestant(
            label, f"replaydb.{work}", steps=steps, cache_bytes=cache, **settings
        )
        report_memory(report, track.race(contestant)[0], steps, cache)


def latency(track: Track, report: Report) -> None:
    report.heading("The 99th percentile of a prioritized batch, while 10,000 new steps are saved")
    for saving in ("commit", "checkpoint"):
        [result] = track.race(
            Contestant(saving, "bounds.latency", steps=track.steps, saving=saving)
        )
        what = f"in a {saving}, {duration(result['seconds'])} / idle, {duration(result['idle'])}"
        report.ratio(what, result["seconds"] / result["idle"], most=5)


def run(track: Track, report: Report) -> None:
    memory_and_disk(track, report)
    turnover(track, report)
    latency(track, report)
