"""An owner's library in a process of its own: `write`, or the loader that each line names."""

import importlib
import os
import sys
import time
from pathlib import Path

import numpy as np
from compare.measure import ensure

from .cases import CASES, Case


def serve(case: Case, work: str, folder: Path) -> None:
    # Libraries print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    owner = importlib.import_module(f".with_{case.owner}", __package__)
    if work == "write":
        owner.write(case, folder)
        return
    expected = np.sort(np.concatenate([case.rewards(number) for number in range(case.episodes)]))
    for loader in map(str.strip, sys.stdin):
        if hasattr(owner, "reset"):
            owner.reset(loader)
        start = time.perf_counter()
        # The other arrays are dropped as they come, which spares the loader their page faults.
        rewards = [
            part["reward"] for part in getattr(owner, loader)(case, folder) if "reward" in part
        ]
        seconds = time.perf_counter() - start
        ensure(np.array_equal(np.sort(np.concatenate(rewards)), expected), "rewards")
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    [chosen] = [case for case in CASES if case.name == sys.argv[1]]
    serve(chosen, sys.argv[2], Path(sys.argv[3]))
