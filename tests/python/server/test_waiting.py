"""What goes on while a client waits for a rate limiter."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import eventually

import replaydb

NO_TIMED_COMMITS = ("--commit-interval", 1000)


def queue(db, size, **options):
    return db.table("queue", rate_limiter=replaydb.Queue(size), max_times_sampled=1, **options)


def await_waiting(db, side):
    eventually(lambda: db.metrics()["tables"]["queue"][side]["waiting"])


def in_background(call, *arguments):
    """A test that fails does not wait for it."""
    threads = ThreadPoolExecutor()
    future = threads.submit(call, *arguments)
    threads.shutdown(wait=False)
    return future


def test_a_write_that_waits_holds_up_no_other_call_of_its_connection(server):
    db = server.start().connect()
    table, other = queue(db, 1), db.table("other")
    table.add({"t": 0})
    waiting = in_background(table.add, {"t": 1})
    await_waiting(db, "insert_waits")
    in_background(db.checkpoint, "c").result(60)
    assert other.add({"t": 0}) == other.ids()[0]
    with pytest.raises(replaydb.TimedOutError, match="holds back a write of 1"):
        table.add({"t": 2}, timeout=0.1)
    sampler = table.sampler(strategy="fifo")
    assert [sampler.sample(1)["t"][0] for _ in range(2)] == [0, 1]
    assert waiting.result(60) == 1 and len(table) == 0


def test_a_signal_handler_can_commit_while_a_write_waits(server):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table, watcher = queue(db, 1), server.connect()
    table.add({"t": 0})

    def save_and_exit(*_):
        db.checkpoint("last")
        raise SystemExit

    def send_signal():
        await_waiting(watcher, "insert_waits")
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, save_and_exit)
    threading.Thread(target=send_signal).start()
    with pytest.raises(SystemExit):
        table.add({"t": 1})
    signal.signal(signal.SIGUSR1, previous)
    assert [checkpoint.name for checkpoint in watcher.checkpoints()] == ["last"]


def test_writes_that_are_sent_again_do_not_wait_for_batches_that_a_crash_has_forgotten(server):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table = db.table(rate_limiter=replaydb.SampleToInsertRatio(4, 1, 16))
    sampler = table.sampler()

    def train(steps):
        for t in steps:
            table.add({"t": t})
            sampler.sample(4)

    train(range(50))
    server.crash()
    in_background(train, range(50, 60)).result(60)
    assert table.get(table.ids())["t"].tolist() == list(range(60))


@pytest.mark.parametrize(("capacity", "first"), [(None, 0), (4, 8)])
def test_a_queue_keeps_its_size_after_a_crash(server, capacity, first):
    db = server.start(*NO_TIMED_COMMITS).connect()
    table = queue(db, 4, capacity=capacity)
    sampler = table.sampler(strategy="fifo")
    for start in (0, 4):
        table.extend({"t": start + np.arange(4)})
        sampler.sample(4)
    table.extend({"t": 8 + np.arange(4)})
    server.crash()
    in_background(db.commit).result(60)
    assert [sampler.sample(1)["t"][0] for _ in range(first, 12)] == list(range(first, 12))
    assert len(table.extend({"t": np.arange(4)}, timeout=0)) == 4


def test_a_dropped_iterator_takes_no_later_step(server):
    db = server.start().connect()
    table = queue(db, 4)
    sampler = table.sampler(strategy="fifo")
    for t in range(5):
        table.add({"t": -1})
        batches = sampler.batches(1, exact=False)
        next(batches)
        await_waiting(db, "sample_waits")
        del batches
        assert len(table) == 0
        table.add({"t": t})
        assert sampler.sample(1, timeout=5)["t"][0] == t


def test_a_batch_that_waits_takes_no_room_from_other_replies(server):
    db, step = server.start("--max-reply-bytes", 8 << 20).connect(), {"x": np.zeros(1 << 17)}
    table, other = db.table("queue", rate_limiter=replaydb.MinSize(2)), db.table("other")
    table.add(step), other.add(step)
    waiting = in_background(table.sampler().sample, 5)
    await_waiting(db, "sample_waits")
    assert len(in_background(other.sampler().sample, 5).result(60).ids) == 5
    table.add(step)
    assert len(waiting.result(60).ids) == 5
