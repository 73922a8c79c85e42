"""The folder that keeps the owners' environments, and the datasets that they wrote."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compare.race import BENCHES, BenchmarkError, offline

from .cases import Case


@dataclass(frozen=True)
class Home:
    folder: Path

    def dataset(self, case: Case) -> Path:
        """Writes it, unless an earlier run has."""
        path = self.folder / "data" / f"{case.name}-{case.episodes}x{case.length}"
        if not path.exists():
            print(f"writing {case.name}", file=sys.stderr)
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            with self.worker(case, "write", partial) as worker:
                worker.wait()
            partial.rename(path)
        return path

    @contextmanager
    def worker(self, case: Case, work: str, dataset: Path) -> Iterator["subprocess.Popen[str]"]:
        command = [self._python(case.owner), "-m", "importing.worker", case.name, work, dataset]
        log = self.folder / f"{case.name}.log"
        with (
            log.open("w") as messages,
            subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=messages,
                env=os.environ | offline(self.folder) | {"PYTHONPATH": str(BENCHES)},
                text=True,
            ) as worker,
        ):
            yield worker
        if worker.returncode:
            raise BenchmarkError(f"{case.owner} stopped with status {worker.returncode}; see {log}")

    def _python(self, owner: str) -> Path:
        if owner != "rlds":
            return Path(sys.executable)
        wanted, folder = Path(__file__).with_name(f"requirements-{owner}.txt"), self.folder / owner
        python, installed = folder / "bin" / "python", folder / "installed.txt"
        if not installed.exists() or installed.read_text() != wanted.read_text():
            print(f"installing the loader of {owner}", file=sys.stderr)
            install = ["install", "--quiet", "--disable-pip-version-check", "--no-deps"]
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", *install, "-r", wanted], check=True)
            shutil.copy(wanted, installed)
        return python
