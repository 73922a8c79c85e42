"""A connection does what an opened file does."""

import os
import signal
import threading

import numpy as np
import pytest
from served import eventually

import replaydb

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
SAMPLERS = [
    {},
    {"strategy": "prioritized", "alpha": 0.1 + 0.2, "beta": 1 / 3},
    {"strategy": "shuffled", "fields": ["observation", "text"]},
    {"strategy": "max_heap"},
    {"slice_length": 9, "pad": True, "frame_stack": 2, "frame_pad": "zero"},
    {"slice_length": 4, "across_episodes": True},
    {"slice_length": 2, "slice_by": "episode", "episodes": [0, 1]},
    {"n_step": 3, "gamma": 0.9, "sum_rewards": False},
    {"windows": {"observation": [-1, 0], "text": [0, 5]}, "window_pad": "zero"},
    {"hindsight": "future", "compute_reward": lambda got, wanted, _: (got == wanted).all(axis=1)},
]


def steps(count, first=0):
    random, t = np.random.default_rng(first), np.arange(first, first + count + 1)
    goals = {"achieved_goal": np.stack([t, t % 3], 1), "desired_goal": np.stack([t, -t], 1)}
    return {
        "observation": {name: rows[:-1] for name, rows in goals.items()},
        "next_observation": {name: rows[1:] for name, rows in goals.items()},
        "reward": [1] * count,
        "terminated": t[1:] % 7 == 0,
        "text": ["é" * (n % 3) for n in t[1:]],
        "blob": [bytes(n % 4) for n in t[1:]],
        "empty": np.zeros((count, 0, 2), np.float32),
        "_id": t[1:],
        **{name: random.integers(0, 100, (count, 2, 3)).astype(name) for name in DTYPES},
    }


def plain(value):
    if isinstance(value, replaydb.Batch):
        names = "ids weights probabilities step_ids mask source relabelled".split()
        extras = [plain(getattr(value, name)) for name in names]
        return plain(dict(value)), extras, plain(dict(value.masks)), value._bfloat16
    if isinstance(value, replaydb.Statistics):
        return plain(vars(value))
    if isinstance(value, dict):
        return [(name, plain(item)) for name, item in value.items()]
    if isinstance(value, np.ndarray):
        assert value.flags.writeable and value.flags.c_contiguous
        return value.dtype, value.shape, value.tolist()
    return value


def story(db):
    table = db.table("steps", capacity=60, mutable=["int8", "text"], remover="min_heap")
    yield table.schema, len(table), table.get([]), table.episodes()
    yield table.extend(steps(40), priorities=np.arange(40) % 5)
    yield table.extend(steps(30, 40), stream=7)
    yield table.end_episode(0, attributes={"seed": 2**64 - 1, "f": np.inf, "b": b"\0", "t": "é"})
    yield table.add_vector(steps(3, 100), autoreset="next_step", where=[True, False, True])
    yield table.discard_episode(2)
    ids = table.ids()
    yield table.update_priorities(ids[::2], 2.5)
    yield table.update(ids[:4].reshape(2, 2), {"text": [["a", ""], ["b", "c"]]})
    yield table.schema, len(table), table.num_episodes, table.capacity, table.source
    yield from (ids, table.episodes(), table.get(ids), table.episode(1, fields=["blob"]))
    yield table.statistics(["reward", "int8"], episodes=[0, 2])
    samplers = [table.sampler(f"s{n}", seed=n, **options) for n, options in enumerate(SAMPLERS)]
    yield db.resume()
    db.checkpoint("c", b"state" * 500_000)
    for _ in range(2):
        samplers[1].beta = 0.7
        yield from (sampler.sample(11) for sampler in samplers)
        yield [sampler.num_eligible for sampler in samplers], samplers[1].beta
        yield samplers[0].sample(30_000)["float64"].sum(axis=0)
        yield next(samplers[0].batches(3))
        table.clear()
        yield db.restore(keep_open=True), db.epoch
    db.undo_restore()
    db.delete_checkpoint("initial")
    yield [(checkpoint.name, checkpoint.state_bytes) for checkpoint in db.checkpoints()], len(table)

    tables = [db.table(name, schema={"x": ("bfloat16", [2])}) for name in "ab"]
    yield [each.add({"x": [1.5, number]}) for number, each in enumerate(tables)]
    mix = replaydb.mix({each.sampler(seed=0): share for share, each in enumerate(tables, 1)})
    yield (batch := mix.sample(6))
    yield mix.update_priorities(batch.ids, 3.0), [each.name for each in db.tables()]
    db.compact()


def test_the_same_calls_give_the_same_results(server, tmp_path):
    with replaydb.open(tmp_path / "embedded.replay") as embedded:
        pairs = list(zip(story(embedded), story(server.start().connect()), strict=True))
    for expected, served in pairs:
        assert plain(served) == plain(expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: t.add({"x": [1, 2]}), replaydb.InvalidInputError, "its shape is"),
        (lambda t: t.add({"x": 1}, priority=-1), replaydb.InvalidInputError, "not negative"),
        (lambda t: t.add({"x": 1}, stream=65_536), replaydb.InvalidInputError, "below 65536"),
        (lambda t: t.extend({"x": [1], "y": [1, 2]}), replaydb.InvalidInputError, "has 2 rows"),
        (lambda t: t.update_priorities([1 << 41], 1), replaydb.InvalidInputError, "of this table"),
        (lambda t: t.sampler(alpha=np.nan), replaydb.InvalidInputError, "finite"),
        (lambda t: t.database.backup("copy"), replaydb.InvalidInputError, "name a file"),
        (lambda t: t.import_dataset("a.npz"), replaydb.InvalidInputError, "name a file"),
    ],
)
def test_a_refusal_keeps_its_class_and_changes_nothing(server, call, error, words):
    table = server.start().connect().table()
    table.add({"x": 0})
    with pytest.raises(error, match=words):
        call(table)
    table.add({"x": 1})
    assert table.get(table.ids())["x"].tolist() == [0, 1]


def step(t):
    return {"observation": t, "next_observation": t + 1}


def test_each_client_has_its_own_streams_and_closing_ends_only_those(server):
    tables = [server.start().connect().table(), server.connect().table()]
    for t in range(5):
        for number, table in enumerate(tables):
            table.add(step(100 * number + t))
    tables[0].database.close()
    assert [(e.length, e.end) for e in tables[1].episodes()] == [(5, "cut"), (5, None)]
    with pytest.raises(replaydb.ClosedError):
        len(tables[0])
    with pytest.raises(replaydb.NotFoundError, match="no episode"):
        server.connect().table().end_episode(attributes={"who": "a newcomer"})


def test_batched_writes_arrive_in_order_and_are_seen_by_their_own_client_at_once(server):
    table = server.start().connect(write_batch=50).table()
    other = table.database.table("other")
    results = [(table if t % 100 else other).add({"t": t}, stream=t % 3) for t in range(1, 700)]
    assert results[0] == 0 and results.count(None) == 697
    assert table.get(table.ids())["t"].tolist() == [t for t in range(700) if t % 100]
    other.add({"t": 0})
    watched = server.connect().table("other")
    eventually(lambda: len(watched) == 7)


def test_a_batched_write_that_is_refused_is_reported_once_and_the_others_are_made(server):
    table = server.start().connect(write_batch=50).table()
    with pytest.raises(
        replaydb.InvalidInputError,
        match="all else is committed, but an earlier write.*client's stream 0",
    ):
        for t in [0, 1, 9]:
            table.add(step(t))
        table.database.commit()
    with pytest.raises(replaydb.InvalidInputError, match="not in the table"):
        table.add({"other": 1})
    table.add(step(2))
    with pytest.raises(replaydb.InvalidInputError, match="this call was not made"):
        table.add(step(9))
        table.database.checkpoint("c")
    assert table.database.checkpoints() == []
    assert table.get(table.ids())["observation"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_served", [False, True])
def test_threads_pass_steps_through_a_queue(server, tmp_path, is_served):
    db = server.start().connect(write_batch=9) if is_served else replaydb.open(tmp_path / "own")
    table = db.table(rate_limiter=replaydb.Queue(4), max_times_sampled=1)
    writer = threading.Thread(target=lambda: [table.add({"t": t}) for t in range(200)])
    writer.start()
    batches = table.sampler(strategy="fifo").batches(2, exact=False)
    assert [t for _ in range(100) for t in next(batches)["t"]] == list(range(200))
    writer.join()
    counts = db.metrics()["tables"]["default"]
    assert (counts["inserted"], counts["sampled"], counts["steps"]) == (200, 200, 0)
    assert counts["insert_waits"]["calls"] + counts["sample_waits"]["calls"] > 0
    assert counts["inserted_per_second"] > 0 and db.metrics()["cache_hits"] >= 200


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("side", ["insert_waits", "sample_waits"])
def test_ctrl_c_ends_a_wait_for_a_limiter(server, tmp_path, is_served, side):
    db = server.start().connect() if is_served else replaydb.open(tmp_path / "own")
    table = db.table(rate_limiter=replaydb.Queue(1))

    def waiting():
        return db.metrics()["tables"]["default"][side]["waiting"]

    interrupter = threading.Thread(
        target=lambda: (eventually(waiting), os.kill(os.getpid(), signal.SIGINT))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        while True:
            table.add({"x": 0}) if side == "insert_waits" else table.sampler().sample(1)
    interrupter.join()
    signal.signal(signal.SIGINT, previous)
    eventually(lambda: not waiting())
    assert len(table) == (side == "insert_waits")


def test_a_database_shows_its_place_and_state_without_asking_a_server(server, tmp_path):
    path = tmp_path / "own"
    with replaydb.open(path) as db:
        db.table("a\u202e")
        assert repr(db) == f'<replaydb.Database "{path}", tables ["a\\u{{202e}}"]>'
        for number in range(11):
            db.table(str(number))
    assert repr(db) == f'<replaydb.Database "{path}", closed>'
    with replaydb.open(path, readonly=True) as db:
        assert "read-only, tables" in repr(db) and repr(db).endswith('"8"] and 2 more>')
    with server.start().connect() as db:
        server.stop()
        assert repr(db) == f'<replaydb.Database "{server.address}">'
    assert repr(db).endswith(", closed>")


def test_a_forked_child_cannot_use_the_connection_and_does_not_harm_it(server):
    table = server.start().connect().table()
    table.add(step(0))
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(replaydb.ClosedError, match="forked"):
                table.add(step(1))
            table.database.close()
            with replaydb.connect(server.address) as own:
                own.table().add(step(50))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    table.add(step(1))
    assert [(e.length, e.end) for e in table.episodes()] == [(2, None), (1, "cut")]
