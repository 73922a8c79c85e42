"""For the same operations, tables do what Reverb did when `fixtures/reverb/record.py` drove it.

Calls to a debug server are slow, so it gets all of every sequence only with `REPLAYDB_FULL=1`.
"""

import gzip
import json
import os
from contextlib import closing, contextmanager

import numpy as np
import pytest
from conftest import ROOT, Command
from served import Server

import replaydb

REVERB = json.loads(gzip.decompress((ROOT / "tests/fixtures/reverb/results.json.gz").read_bytes()))
SEQUENCES = REVERB["sequences"]
SOME_SEQUENCES = [name for name in SEQUENCES if not name.endswith(("0 times", "1 times"))]
IS_FULL = bool(os.environ.get("REPLAYDB_FULL"))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with closing(Server(Command(tmp_path_factory.mktemp("served")))) as server:
        yield server.start(listen="127.0.0.1:0").address


@pytest.fixture(params=["embedded", "served"])
def either(request):
    if request.param == "embedded":
        yield request.getfixturevalue("db")
    else:
        with replaydb.connect(request.getfixturevalue("address")) as client:
            yield client


def limiter(kind, *arguments):
    return getattr(replaydb, kind)(*(tuple(a) if isinstance(a, list) else a for a in arguments))


def lead_range(rule):
    """The width of what a limiter allows, and how far one insert moves the lead."""
    match rule:
        case ["MinSize", _]:
            return np.inf, 1
        case ["Queue" | "Stack", size]:
            return size, 1
        case [_, ratio, _, [least, most]]:
            return most - least, ratio
        case [_, ratio, _, error_buffer]:
            return 2 * error_buffer, ratio


class Replay:
    """A recorded sequence, on a table whose field `number` tells the items apart."""

    def __init__(self, name):
        self.name, self.case = name, SEQUENCES[name]
        self.ids = []

    def use(self, db):
        rule = limiter(*self.case["limiter"])
        self.table = db.table(self.name, rate_limiter=rule, **self.case["table"])
        self.sampler = self.table.sampler(strategy=self.case["sampler"])

    def run(self, start=0, stop=None):
        for position, (kind, *arguments) in list(enumerate(self.case["operations"]))[start:stop]:
            with naming(f"operation {position}: {kind} {arguments}"):
                getattr(self, kind)(*arguments)
        if stop is None:
            assert self.table.get(self.table.ids())["number"].tolist() == self.case["live"]

    def insert(self, priorities):
        first = len(self.ids)
        if len(priorities) == 1:
            self.ids.append(self.table.add({"number": first}, priority=priorities[0], timeout=0))
        else:
            steps = {"number": first + np.arange(len(priorities))}
            self.ids += self.table.extend(steps, priorities=priorities, timeout=0).tolist()

    def sample(self, count, numbers):
        # Reverb hands over part of a batch and then blocks. We hold back all of one that the table
        # cannot fill; for one that it can, see the test of the minimum size.
        if len(numbers) < count and self.case["limiter"] == ["MinSize", 1]:
            self.blocked("sample", count, True)
        assert self.sampler.sample(len(numbers), timeout=0)["number"].tolist() == numbers

    def update(self, numbers, priorities, live):
        assert self.table.ids().tolist() == [self.ids[number] for number in live]
        self.table.update_priorities([self.ids[number] for number in numbers], priorities)

    def blocked(self, kind, count, can_other_side_go):
        width, per_insert = lead_range(self.case["limiter"])
        can_ever_fit = count * (per_insert if kind == "insert" else 1) <= width
        is_wait = can_ever_fit and can_other_side_go
        with pytest.raises(replaydb.TimedOutError if is_wait else replaydb.InvalidInputError):
            if kind == "insert":
                self.insert([1] * count)
            else:
                self.sampler.sample(count, timeout=0)


@contextmanager
def naming(place):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"{place}: {error}") from error


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_across_a_reopening_and_a_restore(tmp_path, name):
    replay, quarter = Replay(name), len(SEQUENCES[name]["operations"]) // 4
    with replaydb.open(tmp_path / "test.replay", commit_interval=None) as db:
        replay.use(db)
        replay.run(stop=quarter)
        # So that reopening also reads a commit that only has changes.
        db.commit()
        replay.run(quarter, 2 * quarter)
    with replaydb.open(tmp_path / "test.replay", commit_interval=None) as db:
        replay.use(db)
        replay.run(2 * quarter, 3 * quarter)
        db.checkpoint("before")
        written = len(replay.ids)
        replay.run(3 * quarter, 3 * quarter + 40)
        db.restore()
        del replay.ids[written:]
        replay.run(3 * quarter)


@pytest.mark.parametrize("name", SEQUENCES if IS_FULL else SOME_SEQUENCES)
def test_a_sequence_through_the_server(address, name):
    with replaydb.connect(address) as db:
        replay = Replay(name)
        replay.use(db)
        is_whole = IS_FULL or name == "min_heap remover, max_heap sampler, 3 times"
        replay.run(stop=None if is_whole else 25)


def assert_survival(db, case, trials):
    table = db.table(str(case["table"]), max_times_sampled=1, **case["table"])
    sampler = table.sampler(strategy="fifo")
    survived = np.zeros(len(case["priorities"]))
    for _ in range(trials):
        for number, priority in enumerate(case["priorities"]):
            table.add({"number": number}, priority=priority)
        survived[sampler.sample(table.capacity)["number"]] += 1
    theirs = np.array(case["survived"])
    pooled = (survived + theirs) / (trials + case["trials"])
    deviation = np.sqrt(pooled * (1 - pooled) * (1 / trials + 1 / case["trials"]))
    difference = np.abs(survived / trials - theirs / case["trials"])
    assert (difference <= 4 * deviation).all(), (survived / trials, theirs / case["trials"])


@pytest.mark.parametrize("case", REVERB["survival"], ids=lambda case: str(case["table"]))
def test_random_removers_spare_each_item_as_often(db, case):
    assert_survival(db, case, 500)


def test_writes_that_are_sent_together_still_make_room_one_at_a_time(address):
    with replaydb.connect(address, write_batch=16) as client:
        for case in REVERB["survival"][: None if IS_FULL else 1]:
            assert_survival(client, case, 500 if IS_FULL else 100)


def test_unlike_in_reverb_an_extend_makes_room_only_after_its_last_step(db):
    case = REVERB["survival"][0]
    table = db.table(max_times_sampled=1, **case["table"])
    sampler, numbers = table.sampler(strategy="fifo"), np.arange(len(case["priorities"]))
    survived = np.zeros(len(numbers))
    for _ in range(500):
        table.extend({"number": numbers})
        survived[sampler.sample(table.capacity)["number"]] += 1
    # In Reverb the last item faces the uniform remover once, and the first four times.
    assert case["survived"][-1] > 2 * case["survived"][0]
    assert survived / 500 == pytest.approx(table.capacity / len(numbers), abs=0.09)


def test_the_same_settings_are_refused_but_for_those_that_cannot_work(either):
    settings, only_ours, only_theirs = REVERB["settings"], [], []
    for number, (rule, theirs) in enumerate(settings["accepted"]):
        try:
            either.table(f"settings {number}", rate_limiter=limiter(*rule), **settings["table"])
        except replaydb.InvalidInputError:
            only_theirs += [rule] if theirs else []
        else:
            only_ours += [] if theirs else [rule]
    # With a capacity of 10, each of these comes to block both sides for ever in Reverb.
    assert only_theirs == [
        ["MinSize", 11],
        ["Queue", 0],
        ["Queue", 11],
        ["Stack", 0],
        ["Stack", 11],
    ]
    # This is `Queue(1)`, which Reverb accepts under that name.
    assert only_ours == [["SampleToInsertRatio", 1.0, 1, [0.0, 1.0]]]


def test_unlike_in_reverb_a_batch_may_take_a_table_below_its_minimum_size(either):
    table = either.table("minimum", rate_limiter=replaydb.MinSize(3), max_times_sampled=1)
    table.extend({"number": np.arange(4)})
    # Reverb checks before each item, and so blocks after the second.
    assert table.sampler(strategy="fifo").sample(4, timeout=0)["number"].tolist() == [0, 1, 2, 3]
