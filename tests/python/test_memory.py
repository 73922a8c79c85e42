"""Memory: what samplers use again, and the heap that the cache lives in."""

import gc
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch


@pytest.fixture
def frames(table):
    frames = np.random.default_rng(0).integers(1, 256, (300, 40, 40), np.uint8)
    table.extend({"observation": frames, "terminated": np.arange(300) % 5 == 4})
    return frames


@pytest.mark.parametrize(
    "hold",
    [lambda a: a, lambda a: a[1:, ::2], memoryview, torch.from_numpy, torch.from_dlpack],
    ids=["array", "view", "buffer", "tensor", "dlpack"],
)
def test_whatever_holds_an_array_keeps_its_values(db, table, frames, hold):
    sampler = table.sampler(seed=0)
    held = hold(sampler.sample(32)["observation"])
    expected = np.asarray(held).copy()
    for _ in range(5):
        sampler.sample(32)["observation"][:] = 0
    del sampler
    db.close()
    gc.collect()
    assert expected.all() and np.array_equal(held, expected)


def test_a_dropped_array_is_used_again_and_shows_none_of_its_old_values(table, frames):
    sampler = table.sampler(frame_stack=4, frame_pad="zero", fields="observation", seed=0)
    addresses, others = set(), []
    for _ in range(10):
        batch = sampler.sample(32)
        steps = batch.ids.astype(int)[:, None] + np.arange(-3, 1)
        is_padding = steps // 5 != steps[:, -1:] // 5
        expected = np.where(is_padding[:, :, None, None], 0, frames[steps])
        assert is_padding.any() and np.array_equal(batch["observation"], expected)
        addresses.add(batch["observation"].ctypes.data)
        batch["observation"][:] = 255
        del batch
        # It would take the block if that had only been freed.
        others.append(table.get(table.ids()[:128], fields="observation"))
    assert len(addresses) == 1


def run_script(script, path):
    done = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


WRITE_THEN_SAMPLE = """
import sys, numpy as np, replaydb

def private():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024

# Rows that zstd shrinks, and that are not frames, are cached however large their table is.
rows = np.zeros((1000, 4000), np.uint8)
rows[:, ::8] = np.random.default_rng(0).integers(0, 256, (1000, 1))
rows[:, 1::8] = np.arange(1000)[:, None] % 251
idle, seen = private(), []
with replaydb.open(sys.argv[1], cache_bytes=200 << 20) as db:
    table = db.table()
    for _ in range(80):
        table.extend({"action": rows})
        seen.append(private())
    sampler = table.sampler(seed=0)
    for _ in range(100):
        sampler.sample(256)
        seen.append(private())
print([max(seen) - idle, private() - idle])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the heap is Linux's alone")
def test_chunks_that_other_threads_load_take_the_place_of_written_ones_and_go_at_close(tmp_path):
    peak, after_closing = run_script(WRITE_THEN_SAMPLE, tmp_path / "db")
    assert 200 < peak < 200 + 64 + 32 * 80_000 / 2**20
    # The newest segment of 32 MiB stays, and so does any with a block in use.
    assert after_closing < peak - 64


SAMPLE_AND_MEASURE = """
import sys, time, replaydb

def private():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024

idle = private()
sampler = replaydb.open(sys.argv[1], readonly=True).table().sampler(seed=0)
for _ in range(300):
    sampler.sample(256)
print(private() - idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_reader_with_every_default_keeps_no_copy_of_a_large_table(db, table):
    rows = np.random.default_rng(0).integers(0, 256, (25_000, 400), np.uint8)
    for _ in range(10):
        table.extend({"action": rows})
    db.commit()
    assert run_script(SAMPLE_AND_MEASURE, db.path) < 20


CUT_OFF_UNDER_A_READER = """
import faulthandler, mmap, os, sys, replaydb

path = sys.argv[1]
sampler = replaydb.open(path, readonly=True, cache_bytes=0).table().sampler(seed=0)
for _ in range(20):
    sampler.sample(64)
# It installs a handler of its own, as PyTorch's workers do.
faulthandler.enable()
sampler.sample(64)
with open(path, "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(os.path.getsize(path) // 2)
try:
    sampler.sample(64)
except replaydb.CorruptError as error:
    print(error, flush=True)
own[-1]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs SIGBUS")
def test_a_file_that_is_cut_off_is_an_error_and_other_bus_errors_are_passed_on(db, table):
    table.extend({"action": np.random.default_rng(0).integers(0, 256, (20_000, 400), np.uint8)})
    path = db.path
    db.close()
    command = [sys.executable, "-c", CUT_OFF_UNDER_A_READER, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "cut off" in done.stdout
    assert done.returncode == -signal.SIGBUS and "Fatal Python error: Bus error" in done.stderr


FORK_WHILE_LOADING = """
import os, signal, sys, threading, numpy as np, replaydb

with replaydb.open(sys.argv[1], cache_bytes=0) as db:
    table, done = db.table(), threading.Event()
    table.extend({"action": np.zeros((20_000, 400), np.uint8)})
    db.commit()

    def load():
        sampler = table.sampler()
        while not done.is_set():
            sampler.sample(2000)

    thread = threading.Thread(target=load)
    thread.start()
    stuck = 0
    for _ in range(400):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(len(replaydb.open(sys.argv[1], readonly=True).table()) != 20_000)
        if stuck := os.waitpid(child, 0)[1]:
            break
    done.set()
    thread.join()
print(stuck)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the heap is Linux's alone")
def test_a_child_forked_while_threads_allocate_can_allocate(tmp_path):
    assert run_script(FORK_WHILE_LOADING, tmp_path / "db") == 0
