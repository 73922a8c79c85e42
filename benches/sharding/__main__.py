"""Times writes and batches at 1, 2 and 4 shards, each on a Ray node of its own."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import ray
from compare.measure import Arrays, ensure
from compare.report import number
from compare.vectors import Vectors, numbers_of
from ray.cluster_utils import Cluster
from serving.isolation import ensure_ray_is_confined, keep_to_loopback, ray_environment

from .systems import BATCH, Replaydb, Rllib, System

SHARDS = (1, 2, 4)
EPISODE, STEPS = 500, 40_000
SECONDS_PER_ROUND, SECONDS_TO_SETTLE = 1.0, 0.2
VECTORS = Vectors(episode=EPISODE)


def cpu_seconds() -> np.ndarray:
    """Of this process, and of all that Ray has started."""
    own = psutil.Process()
    others = (sum(child.cpu_times()[:2]) for child in own.children(recursive=True))
    return np.array([sum(own.cpu_times()[:2]), sum(others)])


def cost(call: Callable[[], object]) -> np.ndarray:
    """A call's seconds, and its processor time here and elsewhere."""
    # What the system before has asked for ahead would be counted here.
    time.sleep(SECONDS_TO_SETTLE)
    before, start = cpu_seconds(), time.perf_counter()
    for calls in count(1):
        call()
        if (seconds := time.perf_counter() - start) > SECONDS_PER_ROUND:
            return np.array([seconds / calls, *(cpu_seconds() - before) / calls])
    raise AssertionError


def race(systems: dict[str, System], shards: int, rounds: int) -> None:
    steps = VECTORS.at(np.arange(STEPS))
    episodes: list[Arrays] = [
        {name: values[start : start + EPISODE] for name, values in steps.items()}
        for start in range(0, STEPS, EPISODE)
    ]
    turns = count()

    def write(system: System) -> None:
        turn = next(turns)
        system.write(episodes[turn % len(episodes)], turn % shards)

    def learn(system: System) -> None:
        observations, rewards = system.learn()
        ensure(len(rewards) == BATCH, "size of a batch")
        ensure((observations == steps["observation"][numbers_of(rewards)]).all(), "observations")

    for system in systems.values():
        for _ in episodes:
            write(system)
    for work, call, size in [("Batches", learn, BATCH), ("Writes", write, EPISODE)]:
        costs = [[cost(partial(call, one)) for one in systems.values()] for _ in range(rounds)]
        medians = [
            [statistics.median(row) for row in own] for own in np.transpose(costs, (1, 2, 0))
        ]
        for name, (seconds, here, elsewhere) in zip(systems, medians, strict=True):
            figures = [size / seconds, seconds / medians[0][0], 1e3 * here, 1e3 * elsewhere]
            print(
                f"| {shards} | {work} | {name} | {' | '.join(map(number, figures))} |", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser("benches/shards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how many to take the median of")
    rounds = parser.parse_args().rounds
    keep_to_loopback()
    with ray_environment() as variables, tempfile.TemporaryDirectory() as folder:
        os.environ.update(variables)
        ensure_ray_is_confined()
        cluster = Cluster()
        try:
            for node in range(max(SHARDS)):
                options = {"include_dashboard": False} if node == 0 else {}
                cluster.add_node(num_cpus=0, resources={f"node-{node}": 100}, **options)
            ray.init(address=cluster.address, log_to_driver=False)
            print("| Shards | Work | System | Steps a second | replaydb, times as fast", end=" ")
            print("| A call's CPU in the caller, ms | In the cluster |\n" + "|---" * 7 + "|")
            for shards in SHARDS:
                systems: dict[str, System] = {
                    "replaydb": Replaydb(shards, Path(folder, str(shards)), is_exact=False),
                    "replaydb, exact": Replaydb(shards, Path(folder, f"{shards}e"), is_exact=True),
                    "RLlib, timesteps": Rllib(shards, has_episodes=False),
                    "RLlib, episodes": Rllib(shards, has_episodes=True),
                }
                race(systems, shards, rounds)
                for system in systems.values():
                    system.close()
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
