"""The bare decoder: libdav1d and conversion to RGB, through PyAV, from packets in memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from .cameras import BATCH_SIZES, CORES, KEYS, LATTICE, SMALL, Cameras
from .measure import Array, Rounds, ensure, once

# A camera, and the numbers of the frames that are wanted of it.
_Job = tuple[int, range]


class _Decoder:
    """It has one thread. PyAV releases the GIL while it decodes and converts."""

    def __init__(self, videos: list[list[Any]]) -> None:
        self._videos, self._converter = videos, VideoReformatter()
        self._codec: Any = av.CodecContext.create("libdav1d", "r")
        self._codec.thread_count = 1

    def frames(self, camera: int, wanted: range) -> Iterator[Any]:
        packets, start = self._videos[camera], wanted.start
        while not packets[start].is_keyframe:
            start -= 1
        for number in range(start, wanted.stop):
            [frame] = self._codec.decode(packets[number])
            if number in wanted:
                yield self._converter.reformat(frame, format="rgb24")


def _videos(source: str) -> list[list[Any]]:
    def packets(key: str) -> Iterator[Any]:
        for path in sorted(Path(source, "videos", key).rglob("*.mp4")):
            with av.open(path) as container:
                yield from (packet for packet in container.demux() if packet.size)

    return [list(packets(key)) for key in KEYS]


def _channels_first(pixels: Any) -> Array:
    return np.moveaxis(np.asarray(pixels), -1, 0)


def write_pixels(folder: Path, source: str) -> Rounds:
    """What every contestant's frames are checked against, by camera and step."""
    videos = _videos(source)

    def lattices(camera: int) -> tuple[list[Array], list[Array]]:
        full, small = [], []
        for frame in _Decoder(videos).frames(camera, range(len(videos[camera]))):
            pixels = frame.to_ndarray()
            resized = Image.fromarray(pixels).resize(SMALL, Image.Resampling.BILINEAR)
            full.append(_channels_first(pixels)[LATTICE].copy())
            small.append(_channels_first(resized)[LATTICE].copy())
        return full, small

    with ThreadPoolExecutor() as pool:
        full, small = zip(*pool.map(lattices, range(len(videos))), strict=True)
    np.save(folder / "full.npy", full)
    np.save(folder / "small.npy", small)
    yield {}


def _time(decoders: list[_Decoder], jobs: list[_Job], data: Cameras) -> float:
    """Each decoder takes the next job as soon as it is free."""
    queue, last = iter(jobs), {}

    def work(decoder: _Decoder) -> None:
        for camera, wanted in queue:
            for frame in decoder.frames(camera, wanted):
                last[decoder] = frame, camera, wanted[-1]

    with ThreadPoolExecutor(len(decoders)) as pool:
        seconds = once(lambda: list(pool.map(work, decoders)))
    ensure(last, "number of frames")
    for frame, camera, number in last.values():
        data.check_frame(_channels_first(frame.to_ndarray()), camera, number)
    return seconds


def every_frame(_: Path, source: str, pixels: str, parts: int) -> Rounds:
    """Each round decodes the next of so many parts, and gives the time of the whole at its rate."""
    videos, data = _videos(source), Cameras(pixels)
    decoders, groups = [_Decoder(videos) for _ in range(CORES)], []
    for camera, packets in enumerate(videos):
        starts = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        groups += [(camera, range(*ends)) for ends in pairwise([*starts, len(packets)])]
    for turn in count():
        jobs = groups[turn % parts :: parts]
        share = sum(len(wanted) for _, wanted in jobs) / sum(map(len, videos))
        yield _time(decoders, jobs, data) / share


def batches(_: Path, source: str, pixels: str, samples: int) -> Rounds:
    """It builds no batch, and so has one rate for all sizes."""
    videos, data, random = _videos(source), Cameras(pixels), np.random.default_rng(0)
    decoders = [_Decoder(videos) for _ in range(CORES)]
    while True:
        numbers = random.integers(data.steps, size=samples * len(BATCH_SIZES)).tolist()
        jobs = [(camera, range(n, n + 1)) for n in numbers for camera in range(len(videos))]
        yield dict.fromkeys(map(str, BATCH_SIZES), _time(decoders, jobs, data) / len(numbers))
