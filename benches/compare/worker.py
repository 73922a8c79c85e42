"""One contestant in a process of its own, which runs a round for each line that it is sent."""

import importlib
import json
import os
import sys
from pathlib import Path

from .measure import disk_bytes, private_bytes


def serve(module: str, work: str, folder: Path, settings: str) -> None:
    # Libraries print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contestant = getattr(importlib.import_module(f".with_{module}", __package__), work)
    after_imports = private_bytes()
    rounds = contestant(folder, **json.loads(settings))
    for _ in sys.stdin:
        result = next(rounds)
        figures: dict[str, float] = {
            "memory after imports": after_imports,
            "disk": disk_bytes(folder),
        }
        figures |= result if isinstance(result, dict) else {"seconds": result}
        print(json.dumps(figures), file=replies, flush=True)
    rounds.close()


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
