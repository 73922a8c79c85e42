"""Imports from servers that fail, throttle or change, and imports that are stopped."""

# ruff: noqa: F401, F811

import itertools
import os
import pty
import signal
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
from expected import assert_mentions, opened
from fetched import HUB, assert_as_local, leftovers, steps, write
from stand_ins import Reply, hub, nothing_but_loopback, serve, served

import replaydb

MIB = 1 << 20
PATIENCE = 120


@contextmanager
def stalled(line, site, is_due, **options):
    """A process that has asked for something that `is_due`, and gets no answer."""
    has_asked, is_over = threading.Event(), threading.Event()

    def stall(request, reply):
        if is_due(request):
            has_asked.set()
            is_over.wait(PATIENCE)

    site.meddle = stall
    with subprocess.Popen(line, **({"stderr": subprocess.PIPE, "text": True} | options)) as process:
        try:
            assert has_asked.wait(PATIENCE)
            yield process
        finally:
            process.kill()
            is_over.set()
    site.meddle = lambda request, reply: None


def test_dropped_connections_and_errors_are_tried_again(cli, hub, served):
    path = write(served / "steps.npz", steps(2000))
    faults = {1: "cut", 2: 503, 4: "cut", 5: 403}

    def meddle(request, reply, count=itertools.count()):  # noqa: B008
        fault = faults.pop(next(count), None)
        return replace(reply, is_cut=True) if fault == "cut" else fault and Reply(fault, {})

    hub.storage.meddle = meddle
    hub.meddle = lambda request, reply: replace(reply, is_cut=len(hub.requests) == 2)
    cli.run("import", HUB)
    assert_as_local(cli, path)
    # The redirect is asked for again only when its signature has run out.
    assert not faults and sum("/resolve/" in request.path for request in hub.requests) == 2


def test_a_rate_limit_is_waited_for_unless_it_is_long(cli, hub, served):
    path = write(served / "steps.npz", steps(100))
    limits = [{"RateLimit": '"api";r=0;t=0'}, {"Retry-After": 0}]
    hub.meddle = lambda request, reply: Reply(429, limits.pop()) if limits else None
    cli.run("import", HUB)
    assert_as_local(cli, path)
    for limit, seconds in [
        ({"RateLimit": '"resolvers";r=0;t=7199'}, "7200"),
        ({"Retry-After": 3600}, "3600"),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, r"\d{9,}"),
    ]:
        limits.append(limit)
        assert_mentions(cli.error("import", HUB), f"429 Too Many Requests, and to wait {seconds} s")


def test_an_outage_is_not_taken_for_damage_and_the_import_goes_on(cli, serve, served):
    site, path = serve(), write(served / "steps.npz", steps(40_000))
    down = Reply(503, {"Retry-After": 0})
    site.meddle = lambda request, reply: down if 30 * MIB < request.start < 38 * MIB else None
    with replaydb.open(cli.db, cache_bytes=MIB) as db:
        with pytest.raises(replaydb.DisconnectedError, match="steps.npz: the server answered 503"):
            db.table().import_dataset(f"{site.url}/steps.npz")
        assert len(db.table()) == 0
    site.meddle = lambda request, reply: None
    assert cli.json("import", f"{site.url}/steps.npz")["resumed_steps"] > 0
    assert_as_local(cli, path)


@pytest.mark.parametrize("name", ["steps.npz", "steps.hdf5"])
def test_a_file_that_changes_midway_adds_nothing(cli, serve, served, name):
    site, path = serve(), write(served / name, steps(30_000))
    other = write(cli.folder / name, steps(30_000, seed=1))

    def change(request, reply):
        if MIB < request.start < 25 * MIB:
            with suppress(FileNotFoundError):
                other.replace(path)

    site.meddle = change
    cli.run("import", write(cli.folder / "first.npz", steps(100, seed=2)))
    assert f"{site.url}/{name}: it changed during" in cli.error("import", f"{site.url}/{name}")
    with opened(cli) as table:
        assert len(table) == 100


def test_after_a_kill_what_was_stored_is_not_fetched_again(cli, hub, served):
    for number in range(24):
        write(served / f"{number}.npz", steps(4000, number))

    def is_due(request):
        return request.key == "22.npz" and request.start in range(100_000, 3 * MIB)

    with stalled(cli.line("import", HUB), hub.storage, is_due) as process:
        # No transaction is this large, so the first is over.
        while cli.db.stat().st_blocks * 512 < 50 * MIB:
            assert process.poll() is None
            time.sleep(0.01)
    assert leftovers(cli)
    hub.storage.requests.clear()
    assert cli.json("import", HUB)["resumed_steps"] >= 8000
    assert hub.fetched()["0.npz"] < MIB < hub.fetched()["23.npz"]
    assert_as_local(cli, served)


def test_after_a_kill_a_whole_file_goes_on_from_where_it_was(cli, hub, served):
    path = write(served / "steps.hdf5", steps(30_000))
    with stalled(cli.line("import", HUB), hub.storage, lambda r: r.start > 20 * MIB) as process:
        while process.poll() is None and bytes_on_disk(cli) < 18 * MIB:
            os.sched_yield()
    hub.storage.requests.clear()
    cli.run("import", HUB)
    assert hub.fetched()["steps.hdf5"] == path.stat().st_size - 16 * MIB
    assert_as_local(cli, path)


def bytes_on_disk(cli):
    sizes = {}
    for folder, _, names in os.walk(cli.folder / "temporary"):
        for name in names:
            with suppress(FileNotFoundError):
                found = os.stat(os.path.join(folder, name))
                sizes[found.st_ino] = 512 * found.st_blocks
    return sum(sizes.values())


def test_only_a_few_files_are_on_disk_at_once(cli, hub, served):
    paths = [write(served / f"{n}.hdf5", steps(1000, n)) for n in range(30)]
    used = []
    hub.storage.meddle = lambda request, reply: used.append(bytes_on_disk(cli))
    cli.run("import", HUB, "--fields", "action")
    assert_as_local(cli, served, fields="action")
    assert MIB / 2 < max(used) < 6 * paths[0].stat().st_size


def test_pieces_are_fetched_side_by_side(cli, serve, served):
    site = serve()
    together, count = threading.Barrier(3), itertools.count()

    def meet(request, reply):
        if 10 * MIB < request.start < 19 * MIB and next(count) < 3:
            together.wait(20)

    write(served / "steps.hdf5", steps(20_000))
    site.meddle = meet
    with replaydb.open(cli.db, cache_bytes=MIB) as db:
        db.table().import_dataset(f"{site.url}/steps.hdf5", threads=1)
    assert next(count) >= 3 and not together.broken


@pytest.mark.parametrize("interface", ["command", "python"])
@pytest.mark.parametrize("stage", ["listing", "reading"])
def test_a_bar_shows_and_ctrl_c_ends_a_wait(cli, hub, served, interface, stage):
    write(served / "steps.hdf5", steps(100))
    # A process that was started in the background ignores Ctrl-C.
    script = "import replaydb, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    script += f"replaydb.open('{cli.db}').table().import_dataset('{HUB}')"
    line = cli.line("import", HUB) if interface == "command" else [sys.executable, "-c", script]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    options = {"stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with stalled(line, hub if stage == "listing" else hub.storage, bool, **options) as process:
        os.close(terminal)
        shown = b""
        while b"B fetched" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        process.wait()
    os.close(screen)
    assert_mentions(shown.decode(), "interrupted;|KeyboardInterrupt")
    assert not leftovers(cli)


def test_a_forked_child_imports_while_its_parent_does(cli, hub, served):
    write(served / "steps.npz", steps(100))
    script = f"""
import os, sys, threading, replaydb
def load(name):
    with replaydb.open(name) as db:
        return db.table().import_dataset("{HUB}").steps
threading.Thread(target=load, args=["parent.replay"], daemon=True).start()
input()
if os.fork() == 0:
    os._exit(load("child.replay"))
print(os.waitstatus_to_exitcode(os.wait()[1]), len(os.listdir(os.environ["TMPDIR"])), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": cli.folder}
    line, first = [sys.executable, "-c", script], itertools.count()
    with stalled(line, hub.storage, lambda request: next(first) == 0, **pipes) as process:
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "100 1\n"
