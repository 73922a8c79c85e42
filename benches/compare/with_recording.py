"""replaydb in a robot's control loop, with its default settings."""

import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

import replaydb

from .cameras import CAMERAS, EPISODE, FPS, joints
from .measure import Rounds, ensure, once
from .scene import Scene

# The mean error in levels. JPEG drops most of the sensor's noise, and halves the colours' detail.
_TOLERANCE = {"jpeg": 6, "png": 0}


def record(folder: Path, steps: int, format: Literal["jpeg", "png"]) -> Rounds:
    scenes = {camera: Scene(number) for number, camera in enumerate(CAMERAS)}
    (states, actions), times = joints(steps + 1), []

    def observe(number: int) -> dict[str, Any]:
        images = {camera: scene.frame(number) for camera, scene in scenes.items()}
        return {"images": images, "state": states[number]}

    with replaydb.open(folder / "db") as db:
        table = db.table(images={"observation/images": format})
        after, start = observe(0), time.perf_counter()
        for number in range(steps):
            before, after = after, observe(number + 1)
            step = {"observation": before, "action": actions[number], "next_observation": after}
            step |= {"reward": 0.0, "truncated": (number + 1) % EPISODE == 0}
            time.sleep(max(0, start + (number + 1) / FPS - time.perf_counter()))
            times.append(once(partial(table.add, step)))
        rate, closing = steps / (time.perf_counter() - start), once(db.close)

    with replaydb.open(folder / "db", readonly=True, cache_bytes=0) as db:
        ids = db.table().ids()
        ensure(len(ids) == steps, "number of steps")
        for number in [*range(0, steps, FPS), steps - 1]:
            found = db.table().get(ids[[number]])
            for name, at in [("observation", number), ("next_observation", number + 1)]:
                for camera, frame in observe(at)["images"].items():
                    error = np.abs(found[f"{name}/images/{camera}"][0].astype(np.int16) - frame)
                    ensure(error.mean() <= _TOLERANCE[format], f"{name}, by {error.mean():.1f}")
    median, slow, longest = np.percentile(times, [50, 99, 100]).tolist()
    yield {"seconds": slow, "median": median, "longest": longest, "rate": rate, "closing": closing}
