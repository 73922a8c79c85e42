"""Exits, signals, threads and forks, each in an interpreter of its own."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from reference import make, write_hdf5

import replaydb

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import replaydb
# A shell's background jobs start with it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
db = replaydb.open("test.replay", commit_interval=None)
table = db.table()
table.extend({"reward": [1, 2, 3]})
"""


@pytest.fixture
def start(tmp_path):
    def start(script, prelude=PRELUDE):
        command = [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, text=True, **pipes)

    return start


@pytest.fixture
def run(start):
    def run(*arguments, status=0):
        with start(*arguments) as process:
            try:
                printed = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        assert process.returncode == status
        return printed.split()

    return run


def rewards(folder):
    with replaydb.open(folder / "test.replay") as db:
        assert db.epoch == 0, "it was not closed"
        return db.table().get(db.table().ids())["reward"].tolist()


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_script_that_never_closes_keeps_its_data(run, tmp_path, ending, status):
    # The thread keeps the database from ever being dropped.
    script = f"""
        import atexit
        batches = table.sampler().batches(2)
        threading.Thread(target=lambda held: time.sleep(999), args=[batches], daemon=True).start()
        next(batches)
        atexit.register(table.add, {{"reward": 4}})
        del db, table
        {ending}
    """
    run(script, status=status)
    assert rewards(tmp_path) == [1, 2, 3, 4]


def test_so_does_a_child_of_multiprocessing(run, tmp_path):
    script = f"""
        from multiprocessing import get_context
        child = get_context("fork").Process(target=exec, args=[{PRELUDE!r}, globals()])
        child.start()
        child.join()
    """
    run(script, "")
    assert rewards(tmp_path) == [1, 2, 3]


def test_a_second_writing_process_is_refused(run, db):
    script = """
        import replaydb
        try:
            replaydb.open("test.replay")
        except OSError as error:
            print(type(error).__name__)
    """
    assert run(script, "") == ["LockedError"]


def test_ctrl_c_interrupts_a_wait(run):
    script = """
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            db.table("empty").sampler().sample(1, timeout=float("inf"))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(script) == ["interrupted"]


def test_ctrl_c_interrupts_an_import_which_can_be_run_again(run, tmp_path):
    write_hdf5(tmp_path / "data", make(rows=20_000, shape=(100,)), compression="gzip")
    # The thread could not send the signal if the import held the GIL.
    script = """
        def interrupt():
            while os.stat("test.replay").st_blocks < 20_000:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        demos = db.table("demos")
        threading.Thread(target=interrupt).start()
        try:
            demos.import_dataset(*["data"] * 40, again=True, threads=1)
        except KeyboardInterrupt:
            print(len(demos))
        print(demos.import_dataset(*["data"] * 40, again=True).steps)
    """
    assert run(script) == ["0", "800000"]


@pytest.mark.parametrize(
    "call",
    [
        "frames.extend(steps)",
        "sampler.sample(200)",
        "next(batches)",
        "frames.get(ids)",
        "db.checkpoint('again')",
        "db.restore()",
    ],
)
def test_other_threads_run_during_a_long_call(run, call):
    # With this interval the interpreter never switches threads by itself.
    script = f"""
        frames = db.table("frames", capacity=200)
        steps = {{"frame": np.ones((200, 50_000), "u1")}}
        ids = frames.extend(steps)
        sampler = frames.sampler()
        batches = sampler.batches(200, prefetch=0)
        db.checkpoint("start")
        sys.setswitchinterval(1000)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: (go.wait(), ran.append(True))).start()
        go.set()
        import time
        deadline = time.monotonic() + 30
        while not ran and time.monotonic() < deadline:
            {call}
        print(bool(ran))
    """
    assert run(script) == ["True"]


def test_a_waiting_sampler_gets_what_another_thread_writes(run):
    script = """
        late = db.table("late")
        threading.Timer(0.2, late.add, [{"reward": 7}]).start()
        print(late.sampler().sample(1, timeout=60)["reward"][0])
    """
    assert run(script) == ["7.0"]


def test_a_forked_child_cannot_use_or_harm_what_it_inherits(run, tmp_path):
    script = """
        import gc
        sampler = table.sampler("learner")
        batches = sampler.batches(2)
        next(batches)
        db.commit()
        table.add({"reward": 4})
        before = open("test.replay", "rb").read()
        if os.fork() == 0:
            for call in [
                "len(table)", "table.add({'reward': 9})", "table.update_priorities([0], [1])",
                "table.clear()", "sampler.sample(1)", "sampler.beta", "next(batches)",
                "db.commit()", "db.checkpoint('child')", "db.table('child')", "db.checkpoints()",
                "replaydb.mix({sampler: 1}).sample(1)", "table.import_dataset('test.replay')",
            ]:
                try:
                    eval(call)
                    print("allowed:", call)
                except replaydb.ClosedError as error:
                    assert "forked" in str(error)
            db.close()
            del db, table, sampler, batches
            gc.collect()
            try:
                replaydb.open("test.replay")
            except replaydb.LockedError:
                print("locked", len(replaydb.open("test.replay", readonly=True).table()))
            sys.exit()
        print(os.wait()[1], open("test.replay", "rb").read() == before)
        table.add({"reward": 5})
        next(batches)
    """
    assert run(script) == ["locked", "3", "0", "True"]
    assert rewards(tmp_path) == [1, 2, 3, 4, 5]


def test_a_child_that_outlives_a_killed_parent_does_not_keep_the_lock(start, tmp_path):
    script = """
        db.commit()
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with start(script) as parent:
        assert parent.stdout.readline() == "forked\n"
        os.kill(parent.pid, signal.SIGKILL)
        parent.wait()
        with replaydb.open(tmp_path / "test.replay") as db:
            assert len(db.table()) == 3


def test_forks_during_writes_and_commits_can_read_and_draw_differently(run, tmp_path):
    script = """
        db.commit()
        table.sampler().sample(1)
        stop = threading.Event()

        def write():
            while not stop.is_set():
                with replaydb.open("test.replay") as shared:
                    shared.table().add({"reward": 0})

        writer = threading.Thread(target=write)
        writer.start()
        for _ in range(30):
            if os.fork() == 0:
                own = replaydb.open("test.replay", readonly=True).table()
                picks = own.sampler(strategy="prioritized").sample(200).ids * 3 // len(own)
                print("".join(map(str, picks[:24])), flush=True)
                sys.exit()
            assert os.wait()[1] == 0
        stop.set()
        writer.join()
    """
    assert len(set(run(script))) == 30
    assert rewards(tmp_path)[:4] == [1, 2, 3, 0]
