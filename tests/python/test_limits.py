"""Input past a limit, or past the memory there is, in a process whose memory is capped."""

import os
import resource
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import replaydb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and /proc")

CAP = 1 << 30
# Each thread takes address space.
ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "2"}

PRELUDE = """
import itertools, numpy as np, replaydb
from collections import deque

def wide(*shape, value=np.float32(0)):
    return np.broadcast_to(value, shape)

def shared(side, depth, leaf=0.0):
    return leaf if depth == 0 else [shared(side, depth - 1, leaf)] * side

def branching(depth, leaf):
    return leaf if depth == 0 else dict.fromkeys("ab", branching(depth - 1, leaf))

def contents():
    return [(t.name, t.schema, len(t), t.num_episodes) for t in db.tables()]

db = replaydb.open("test.replay", commit_interval=None)
new, table, texts = db.table("new"), db.table("table", mutable="x"), db.table("texts")
table.extend({"x": np.ones((50, 64), np.float32), "reward": [1] * 50})
texts.extend({"x": [b"x" * 2**20, b"y" * 2**20]})
first = table.ids()[0]
sampler, twin = table.sampler(seed=0), table.sampler(seed=0)
reader, other = texts.sampler(seed=0), texts.sampler(seed=0)
"""

REFUSAL = """
before = contents()
try:
    {call}
except replaydb.Error as error:
    print(type(error).__name__, isinstance(error, MemoryError), error)
assert contents() == before
for one, same in [(sampler, twin), (reader, other)]:
    assert (one.sample(12).ids == same.sample(12).ids).all()
db.close()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    # Ends a loop over 10**12 elements.
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def capped(line, folder):
    # A panic without memory can deadlock.
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(line, cwd=folder, env=ENVIRONMENT, preexec_fn=cap, **options)


def python(code, folder):
    done = capped([sys.executable, "-c", PRELUDE + code], folder)
    assert (done.returncode, done.stderr[-2000:]) == (0, "")
    return done.stdout.splitlines()


def refusal(call, folder):
    """The error of a call that changes nothing, and the process's peak memory in MiB."""
    error, peak = python(REFUSAL.format(call=call), folder)
    assert len(error) < 2000
    return error, int(peak) >> 10


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("new.add({'x': shared(1000, 4)})", "268435456 bytes a step"),
        ("new.add({'x': shared(3000, 3, [])})", "268435456 bytes a step"),
        ("new.add({'x': shared(3000, 3, np.zeros(0))})", "268435456 bytes a step"),
        ("new.add({'x': [[], shared(3000, 3)]})", "256 MiB"),
        ("new.add({'x': deque([shared(3000, 3)])})", "268435456 bytes a step"),
        ("table.extend({'x': shared(1000, 4, [])})", "its shape is [1000, 1000, 1000, 0]"),
        ("new.extend({'x': np.zeros((2**26, 0))}, priorities=1)", "1024 such steps"),
        ("new.add_vector({'x': np.zeros((2**20, 0))}, autoreset='disabled')", "1024 such steps"),
        ("new.add({'x': range(10**12)})", "268435456 bytes a step"),
        ("new.add({'x': shared(2, 40)})", "40 axes; the limit is 16"),
        ("x = []; x += [x, x]; new.add({'x': x})", "nested over 64 deep"),
        ("new.add({'x': wide(10**9, value='text')})", "a step holds one text"),
        ("new.add({f'x{i}': wide(2**26) for i in range(64)})", "the limit is 1073741824"),
        ("new.add(dict.fromkeys(map(str, range(10**5)), wide(2**14)))", "4096 fields"),
        ("new.add(branching(60, 0))", "4096 fields"),
        ("new.add(branching(60, {}))", "4096 fields"),
        ("table.add({'x' * 10**7: 0})", "10000000 bytes; the limit is 1024"),
        ("new.extend({'x': np.zeros((10**15, 0))}, priorities=1)", "limit of 4294967294"),
        ("new.extend({'x': wide(10**12)})", "limit of 4294967294"),
        ("table.extend({'x': wide(10**7, 65), 'reward': wide(10**7)})", "its shape is [65]"),
        ("table.extend({'reward': [0], 'x': wide(10**7, 64)})", "the steps have [1]"),
        ("table.add_vector({'y': wide(10**6, 999)}, autoreset='disabled')", "not in the table"),
        ("new.extend({'x': [0]}, priorities=wide(10**9))", "priorities: there are 1000000000"),
        (
            "new.add_vector({'x': [0]}, autoreset='disabled', where=wide(10**10, value=True))",
            "limit",
        ),
        ("table.update([0], {'x': wide(10**7, 64)})", "the steps have [1]"),
        ("table.update_priorities(shared(1000, 4, 0), 1)", "limit of 4294967294"),
        ("table.get(range(10**9))", "limit of 134217728"),
        ("table.get([0], fields=itertools.repeat('x'))", "4096 fields"),
        ("table.sampler(fields=['x' * 10**7] * 1000)", "the limit is 1024"),
        ("table.sampler(episodes=range(10**12))", "limit of 134217728"),
        ("table.sampler(windows={str(i): range(2**20) for i in range(999)})", "1048576 offsets"),
        (
            "table.end_episode(attributes=dict.fromkeys(map(str, range(999)), b'x' * 2**23))",
            "limit",
        ),
        ("db.table('t', schema={'x': ('uint8', range(10**12))})", "over 16 axes"),
        ("db.table('t', schema={'x': ('uint8', (2**40, 2**40, 0))})", "268435456 bytes a step"),
        ("db.table('t', schema=dict.fromkeys('abcde', ('uint8', [2**28])))", "is 1073741824"),
        ("replaydb.mix({sampler: 1, twin: 1}).sample(10**8)", "the limits are"),
        ("reader.sample(20_000)", "the limits are"),
        ("texts.get(texts.ids().repeat(10_000))", "the limits are"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_it_is_copied(tmp_path, call, cause):
    error, peak = refusal(call, tmp_path)
    assert error.startswith("InvalidInputError") and cause in error
    assert peak < 150


@pytest.mark.parametrize(
    "call",
    [
        "new.extend({'x': wide(10**6, 1000)})",
        "new.extend({'x': np.zeros((500, 2**20), np.uint8)})",
        "new.extend({'x': wide(10**8, value=True)})",
        "texts.extend({'x': [b'x' * 2**20] * 5000})",
        "new.add_vector({'x': wide(10**7, value=True)}, autoreset='disabled')",
        "table.extend({'x': np.zeros((5 * 10**6, 64), np.uint8), 'reward': wide(5 * 10**6)})",
        "table.update(wide(2 * 10**6, value=first), {'x': np.zeros((2 * 10**6, 64), np.float32)})",
        "table.update_priorities(wide(6 * 10**7, value=first), 1)",
        "table.get(wide(10**7, value=first))",
        "sampler.sample(10**7)",
        "next(sampler.batches(10**7))",
        "replaydb.mix({sampler: 1, twin: 1}).sample(2 * 10**6)",
        "table.sampler(n_step=10**8).sample(1)",
        "reader.sample(2000)",
        "new.extend({'x': ['ab']}); before = contents(); new.sampler().sample(6 * 10**6)",
        "db.table('t', on_discontinuity='split'); before = contents(); db.table('t').extend("
        "{'observation': wide(10**7, value=True), 'next_observation': wide(10**7, value=False)})",
        "new.add({'x': wide(2**25, value=True)}); before = contents(); new.statistics()",
    ],
)
def test_what_does_not_fit_in_memory_is_an_error_and_changes_nothing(tmp_path, call):
    error, _ = refusal(call, tmp_path)
    assert error.startswith("OutOfMemoryError True")


def test_what_is_large_and_fits_is_not_refused(tmp_path, monkeypatch):
    # Otherwise glibc reserves a fifth of the cap for its threads, and the last batch may not fit.
    monkeypatch.setitem(ENVIRONMENT, "MALLOC_ARENA_MAX", "1")
    code = """
new.extend({"x": wide(100, 2**16, value=np.arange(2**16)[::-1]), "y": range(100), "z": ["a"] * 100})
last = new.get(new.ids()[-1:])
assert (last["x"][0, 0], last["y"][0], last["z"][0]) == (2**16 - 1, 99, "a")
batch = reader.sample(100)
assert [x[-1] for x in batch["x"]] == [b"xy"[i % 2] for i in batch.ids.tolist()]
assert sampler.sample(10**6)["x"].all()
"""
    python(code, tmp_path)


def test_batches_that_miss_the_cache_can_run_out_of_memory_too(tmp_path):
    code = """
new.extend({"x": np.zeros(10**6, np.uint8)})
db.close()
cold = replaydb.open("test.replay", cache_bytes=0).table("new").sampler(seed=0)
try:
    cold.sample(12 * 10**6)
except replaydb.OutOfMemoryError:
    print(len(cold.sample(5).ids))
"""
    assert python(code, tmp_path) == ["5"]


def test_batches_are_not_drawn_ahead_into_memory_that_is_not_there(tmp_path):
    code = """
import os
for depth in [1000, 2]:
    threads, batches = len(os.listdir("/proc/self/task")), sampler.batches(10**5, prefetch=depth)
    next(batches)
    print(len(os.listdir("/proc/self/task")) - threads)
"""
    assert python(code, tmp_path) == ["0", "1"]


def test_the_command_refuses_a_batch_that_is_too_large(cli, table, db):
    table.add({"x": np.zeros(1000)})
    db.close()
    for size, cause in [(10**9, "the limits are"), (10**6, "not enough memory")]:
        done = capped(cli.line("sample", "--batch-size", size), cli.folder)
        assert done.returncode == 1 and cause in done.stderr


def hdf5(path, steps=10, **datasets):
    """Datasets that have a header and no contents, by their shape, dtype and chunks."""
    keys = ["observations", "actions", "rewards", "terminals"]
    datasets = dict.fromkeys(keys, ((), "u1", None)) | datasets
    with h5py.File(path, "w", libver="latest") as file:
        for name, (shape, dtype, chunks) in datasets.items():
            options = {"chunks": chunks, "maxshape": (None, *shape), "compression": "gzip"}
            file.create_dataset(name, (steps, *shape), dtype, **(options if chunks else {}))


def npy(descr, shape, fortran=False):
    text = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


def npz(path, observations, others=None, claimed_bytes=None):
    """An archive whose directory may claim a size for its members."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("observations.npy", observations)
        for key in ["actions", "rewards", "terminals"]:
            archive.writestr(f"{key}.npy", others or npy("'|u1'", (10,)) + bytes(10))
        for member in archive.infolist():
            member.file_size = claimed_bytes or member.file_size


def many_members(path):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(2**16 + 1):
            archive.writestr(f"{number}.npy", b"")


ROW = ((2**28,), "u1", None)
BYTE = "'|u1'"
SOURCES = {
    "hdf5 steps": (lambda path: hdf5(path, 10**12), "limit of 4294967294"),
    "hdf5 row": (lambda path: hdf5(path, x=((2**20, 2**20), "u1", None)), "bytes a step"),
    "hdf5 step": (lambda path: hdf5(path, **dict.fromkeys("abcde", ROW)), "is 1073741824"),
    "hdf5 text": (lambda path: hdf5(path, actions=((), f"S{2**30}", None)), "over the limit"),
    "hdf5 steps in memory": (lambda path: hdf5(path, 10**9), "not enough memory"),
    "hdf5 row in memory": (lambda path: hdf5(path, x=ROW), "not enough memory"),
    "hdf5 chunk in memory": (lambda path: hdf5(path, x=((), "u1", (2**31,))), "in chunks of"),
    "hdf5 chunk": (lambda path: hdf5(path, x=((), "u1", (2**33,))), "the limit is 4294967296"),
    "npz members": (many_members, "the limit is 65536"),
    "npz empty rows": (
        lambda path: npz(path, *[npy(BYTE, (10**15, 0))] * 2),
        "limit of 4294967294",
    ),
    "npz claimed size": (
        lambda path: npz(path, npy(BYTE, (10, 2**20), True), claimed_bytes=2**60),
        "cut off",
    ),
    "npz overflow": (lambda path: npz(path, npy(BYTE, (10, 2**40, 2**40))), "cut off"),
    "npz brackets": (lambda path: npz(path, npy("[" * 9999, (10,))), "cannot be stored"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_is_refused_by_its_headers(cli, name):
    write, cause = SOURCES[name]
    write(cli.folder / "claims")
    for flags in [["--dry-run"], []]:
        done = capped(cli.line("import", "claims", *flags), cli.folder)
        assert done.returncode == 1 and "claims: " in done.stderr and cause in done.stderr


def test_sources_that_pass_the_limit_together_are_refused(cli):
    hdf5(cli.folder / "first", 3 * 10**9)
    hdf5(cli.folder / "second", 3 * 10**9 + 1)
    done = capped(cli.line("import", "first", "second", "--dry-run"), cli.folder)
    assert done.returncode == 1 and "second: " in done.stderr and "limit" in done.stderr


@pytest.mark.parametrize(("length", "cause"), [(10**6, "not enough memory"), (2**30, "the limit")])
def test_texts_are_measured_before_they_are_read(cli, length, cause):
    path, rows = cli.folder / "texts", 5000
    hdf5(path, rows, task=((), h5py.string_dtype(), None))
    with h5py.File(path, "a") as file:
        file["task"][0] = "x" * 10**6
        offset = file["task"].id.get_offset()
    with open(path, "r+b") as file:
        file.seek(offset)
        pointer = struct.pack("<I", length) + file.read(16)[4:]
        file.seek(offset)
        file.write(pointer * rows)
    done = capped(cli.line("import", path), cli.folder)
    assert done.returncode == 1 and '"task"' in done.stderr and cause in done.stderr


def test_wide_strings_are_decoded_a_few_at_a_time(cli):
    hdf5(cli.folder / "wide", 1500, task=((), "S1000000", None))
    assert capped(cli.line("import", "wide"), cli.folder).returncode == 0


def test_many_tall_chunks_share_one_buffer(tmp_path):
    # A row of chunks has 32 MiB in each array, which would be 1 GiB together.
    tall = ((2**10,), "u1", (2**15, 64))
    hdf5(tmp_path / "tall", 2**15, **dict.fromkeys(map(str, range(32)), tall))
    code = """
db.close()
with replaydb.open("other.replay", cache_bytes=128 << 20) as db:
    print(db.table().import_dataset("tall").steps)
"""
    assert python(code, tmp_path) == [str(2**15)]


def test_a_server_takes_no_memory_for_steps_without_elements(server):
    table, before = server.start().connect().table(), server.resident_bytes()
    with pytest.raises(replaydb.InvalidInputError, match="1024 such steps"):
        table.extend({"x": np.zeros((2**23, 0))})
    assert len(table.extend({"x": np.zeros((1024, 0))})) == 1024
    assert server.resident_bytes() - before < 64 << 20
