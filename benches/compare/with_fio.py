"""The rate at which the disk serves random reads, past the page cache."""

import json
import subprocess
from pathlib import Path

from .measure import PAGE, Rounds, disk_bytes, ensure


def random_reads(_: Path, source: str) -> Rounds:
    # A hole at the end of the file would be read without the disk.
    size = min(disk_bytes(Path(source)), Path(source, "db").stat().st_size)
    command = [
        *("fio", "--name=reads", "--filename=db", f"--size={size}", "--readonly"),
        *("--rw=randread", f"--bs={PAGE}", "--norandommap", "--randrepeat=0"),
        *("--direct=1", "--ioengine=libaio", "--iodepth=64"),
        # Submitted one by one, reads are bound by the processor and not by the disk.
        *("--iodepth_batch_submit=16", "--iodepth_batch_complete_max=64"),
        *("--time_based", "--runtime=500ms", "--output-format=json"),
    ]
    while True:
        [job] = json.loads(subprocess.check_output(command, cwd=source))["jobs"]
        ensure(job["error"] == 0 and job["read"]["short_ios"] == 0, "reads")
        yield 1 / job["read"]["iops"]
