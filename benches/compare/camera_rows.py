"""Rows 18 to 20, on a LeRobot dataset with two cameras, and recording from such cameras."""

from pathlib import Path
from typing import Any

from .bounds import report_memory
from .cameras import BATCH_SIZES, CAMERAS, CORES, EPISODE, FPS, SMALL_STEP_BYTES
from .measure import disk_bytes
from .race import Contestant, Result, Track
from .report import Report, duration, number, size
from .rows import Section
from .with_replaydb import SMALL_CACHE

_ROUNDS = 5
# For each size of batch in a round: a large batch for each worker, and more where they are fast.
_SAMPLES = max(BATCH_SIZES) * CORES
_JPEG_SAMPLES, _CACHED_SAMPLES = 8 * _SAMPLES, 32 * _SAMPLES
# A DataLoader's workers, and torch's threads in the main process. A worker has one.
_LOADERS = [(0, CORES), (CORES, 1)]
_MORE_LOADERS = [(0, 1), *_LOADERS]
_RECORDED_STEPS = 15 * FPS


def _scaled(track: Track, count: int) -> int:
    return max(1, count * track.steps // 1_000_000)


def _dataset(track: Track) -> tuple[int, str, str]:
    """Its steps, its folder, and that of the pixels to check against."""
    steps = _scaled(track, 10 * EPISODE)
    source = track.kept(f"cameras-{steps}", "lerobot.write", steps=steps)
    return steps, source, track.kept(f"cameras-{steps}-pixels", "dav1d.write_pixels", source=source)


def _loaders(name: str, work: str, ways: list[tuple[int, int]], **given: Any) -> list[Contestant]:
    return [
        Contestant(
            f"{name}, workers={workers}, threads={threads}",
            work,
            workers=workers,
            threads=threads,
            **given,
        )
        for workers, threads in dict.fromkeys(ways)
    ]


def _race(
    track: Track, report: Report, systems: dict[str, list[Contestant]]
) -> dict[str, list[Result]]:
    """Each system has a contestant for each of the settings that are tried."""
    field = [contestant for contestants in systems.values() for contestant in contestants]
    results = track.race(*field, rounds=min(track.rounds, _ROUNDS), by=str(max(BATCH_SIZES)))
    report.note(
        f"{'samples a second, in batches of':<48}" + "".join(f"{n:>9}" for n in BATCH_SIZES)
    )
    for result in results:
        rates = "".join(f"{number(1 / result[str(n)]):>9}" for n in BATCH_SIZES)
        report.note(f"{result.label:<48}{rates}")
    return {name: [results[field.index(each)] for each in systems[name]] for name in systems}


def _compare(
    report: Report, results: dict[str, list[Result]], ours: str, peer: str, least: float | None
) -> None:
    """Each with the settings that are best for that size of batch."""
    for batch in map(str, BATCH_SIZES):
        mine, theirs = (min(result[batch] for result in results[name]) for name in (ours, peer))
        report.ratio(f"{ours} / {peer}, batches of {batch}", theirs / mine, least=least)


def importing(track: Track, report: Report) -> None:
    steps, source, pixels = _dataset(track)
    report.heading(f"18. Cameras, {steps:,} steps: a durable import, and decoding every frame")
    data, source_bytes = {"source": source, "pixels": pixels}, disk_bytes(Path(source))
    frame_bytes = disk_bytes(Path(source, "videos")) / steps / len(CAMERAS)
    report.note(f"the source has {size(source_bytes)}, and {number(frame_bytes / 1000)} kB a frame")
    ours, small, bare = track.race(
        Contestant("replaydb", "video.import_dataset", **data),
        Contestant("with a 32 MiB cache", "video.import_dataset", cache_bytes=SMALL_CACHE, **data),
        Contestant("bare dav1d", "dav1d.every_frame", parts=_ROUNDS, **data),
        rounds=min(track.rounds, _ROUNDS),
    )
    report.results(ours, bare)
    report.ratio("the database / the source", ours["disk"] / source_bytes, most=1.1)
    report.times(bare, ours, least=20)
    report_memory(report, small, steps)


def video(track: Track, report: Report) -> None:
    _, source, pixels = _dataset(track)
    report.heading("19. Cameras as video, nothing decoded before: an observation and 100 actions")
    work = {"pixels": pixels, "samples": _scaled(track, _SAMPLES)}
    with (
        track.prepared("video.import_dataset", source=source, pixels=pixels) as table,
        track.prepared("lerobot.convert_to_lance", source=source) as lance,
    ):
        ours = {"source": table, **work}
        systems = {
            name: [Contestant(name, "video.batches", cache_bytes=cache, **ours)]
            for name, cache in [("sampler, no cache", 0), ("sampler, default cache", None)]
        }
        samplers = list(systems)
        systems |= {
            "Dataset": _loaders("Dataset", "dataset.batches", _LOADERS, cache_bytes=0, **ours),
            "bare dav1d": [Contestant("bare dav1d", "dav1d.batches", source=source, **work)],
            "LeRobot": _loaders("LeRobot", "lerobot.batches", _MORE_LOADERS, source=source, **work),
            "Lance": _loaders("Lance", "lerobot.batches", _LOADERS, source=lance, **work),
        }
        results = _race(track, report, systems)
    for name in [*samplers, "Dataset"]:
        _compare(report, results, name, "bare dav1d", least=0.9 if name in samplers else None)
        for peer in ("LeRobot", "Lance"):
            _compare(report, results, name, peer, least=1)


def resized(track: Track, report: Report) -> None:
    steps, source, pixels = _dataset(track)
    report.heading("20. Cameras at 224 x 224: from video with the frames cached, and from JPEG")
    data = {"source": source, "pixels": pixels}
    cache = steps * SMALL_STEP_BYTES * 5 // 4 + SMALL_CACHE
    with (
        track.prepared("video.import_dataset", **data) as table,
        track.prepared(
            "video.import_dataset", is_jpeg=True, cache_bytes=SMALL_CACHE, **data
        ) as jpegs,
    ):
        cached = {"source": table, "pixels": pixels, "cache_bytes": cache}
        cached["samples"] = _scaled(track, _CACHED_SAMPLES)
        jpeg = {"source": jpegs, "pixels": pixels, "cache_bytes": 0, "is_jpeg": True}
        jpeg["samples"] = _scaled(track, _JPEG_SAMPLES)
        theirs = {**data, "is_small": True, "samples": _scaled(track, _SAMPLES)}
        systems = {
            "cached sampler": [Contestant("cached sampler", "video.cached_batches", **cached)],
            "JPEG sampler": [Contestant("JPEG sampler", "video.batches", **jpeg)],
            # Workers would divide the cache, and each would need every frame in its part.
            "cached Dataset": _loaders(
                "cached Dataset", "dataset.cached_batches", [(0, CORES)], **cached
            ),
            "JPEG Dataset": _loaders("JPEG Dataset", "dataset.batches", _LOADERS, **jpeg),
            "LeRobot": _loaders("LeRobot", "lerobot.batches", _MORE_LOADERS, **theirs),
        }
        results = _race(track, report, systems)
    for kind, least, budget in [("cached", 50, cache), ("JPEG", 20, 0)]:
        _compare(report, results, f"{kind} sampler", "LeRobot", least)
        _compare(report, results, f"{kind} Dataset", "LeRobot", None)
        report_memory(report, results[f"{kind} sampler"][0], steps, budget)
    report_memory(report, Result("the import as JPEG, a 32 MiB cache", jpegs.figures), steps)


def recording(track: Track, report: Report) -> None:
    steps = _scaled(track, _RECORDED_STEPS)
    report.heading(f"Recording {steps} steps of two 640 x 480 cameras at {FPS} Hz: one `add`")
    for format in ("jpeg", "png"):
        work = Contestant(format, "recording.record", steps=steps, format=format)
        [result] = track.race(work, rounds=0)
        times = ", ".join(
            f"{what} {duration(result[what])}" for what in ("median", "longest", "closing")
        )
        report.note(
            f"{format}: {number(result['rate'])} Hz, {times}, private {size(result['memory'])}"
        )
        report.ratio(f"{format}: the 99th percentile, in ms", 1000 * result["seconds"], most=5)
        report.ratio(f"{format}: GB of disk for an hour", result["disk"] / steps * FPS * 3600 / 1e9)


ROWS: dict[int, Section] = {18: importing, 19: video, 20: resized}
