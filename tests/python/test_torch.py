import multiprocessing
import os
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaydb
from replaydb.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def epochs(dataset, count=2, **options):
    loader = DataLoader(dataset, batch_size=None, **options)
    return [[tuple(batch.ids.tolist()) for batch in loader] for _ in range(count)]


@pytest.fixture
def filled(table):
    table.extend({"step": np.arange(1000)})
    return table


def test_streams_differ_by_worker_epoch_and_rank_and_repeat_across_runs(filled):
    def run(**options):
        dataset = ReplayDataset(filled, 8, batches=6, **options)
        return epochs(dataset, num_workers=4, multiprocessing_context="fork")

    first = run(seed=0)
    assert run(seed=0) == first
    everything = [first, run(seed=0, rank=1), run(seed=1)]
    assert len({ids for both in everything for epoch in both for ids in epoch}) == 3 * 2 * 6


def test_streams_are_the_same_however_workers_are_started(filled):
    def run(**options):
        return epochs(ReplayDataset(filled, 8, batches=3), num_workers=2, **options)

    forked = run(multiprocessing_context="fork")
    assert run(multiprocessing_context="fork", persistent_workers=True) == forked
    assert run(multiprocessing_context="spawn") == forked


def test_an_epoch_can_be_taken_up_after_a_restart(filled, monkeypatch):
    whole = epochs(ReplayDataset(filled, 8, batches=2, rank=3), 3)
    monkeypatch.setenv("RANK", "3")
    restarted = ReplayDataset(filled.database.path, 8, batches=2)
    restarted.set_epoch(1)
    assert epochs(restarted) == whole[1:] and len(restarted) == 2


def test_every_worker_sees_the_only_episode_and_then_a_later_one(db):
    table = db.table("online")
    table.extend({"episode": [1] * 4, "terminated": [0, 0, 0, 1]})
    dataset = ReplayDataset(table, 64, slice_length=2)
    next(iter(dataset))
    batches = iter(DataLoader(dataset, None, num_workers=4, multiprocessing_context="fork"))

    def one_from_each_worker():
        return [set(next(batches)["episode"].flatten().tolist()) for _ in range(4)]

    assert one_from_each_worker() == [{1}] * 4
    table.extend({"episode": [2] * 4})
    db.commit()
    assert any(one_from_each_worker() == [{1, 2}] * 4 for _ in range(500))
    batch = next(batches)
    assert batch.step_ids.shape == (64, 2) and isinstance(batch.weights, torch.Tensor)
    assert table.update_priorities(batch.ids, batch.weights) == 64


@pytest.mark.parametrize("is_pickled", [False, True])
def test_ranks_that_get_the_dataset_from_their_launcher_keep_apart(filled, is_pickled):
    def rank(number):
        os.environ["RANK"] = str(number)
        own = pickle.loads(pickle.dumps(dataset)) if is_pickled else dataset
        results.put(epochs(own, num_workers=1, multiprocessing_context="fork"))

    dataset, fork = ReplayDataset(filled, 8, batches=1), multiprocessing.get_context("fork")
    for number in range(2):
        results = fork.Queue()
        process = fork.Process(target=rank, args=[number])
        process.start()
        try:
            drawn = results.get(timeout=60)
        finally:
            process.kill()
        assert drawn == epochs(ReplayDataset(filled, 8, batches=1, rank=number))


def test_a_batch_keeps_its_ids_when_collated_copied_or_moved(filled):
    batch = next(iter(DataLoader(ReplayDataset(filled, 8), batch_size=3))).copy()
    assert batch.ids.shape == (3, 8) and torch.equal(batch.ids, batch["step"])
    assert batch.to_torch("meta").weights.is_meta


@pytest.mark.parametrize(("ranks", "workers", "is_endless"), [(1, 3, 0), (2, 2, 0), (2, 2, 1)])
def test_workers_and_ranks_share_a_shuffled_round(table, monkeypatch, ranks, workers, is_endless):
    # Every eleventh step ends an episode without a next observation, and is no transition.
    steps = np.arange(1100)
    table.extend({"observation": steps, "truncated": steps % 11 == 10})
    count, drawn = 10 // ranks, [[], []]
    if is_endless:
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank in range(ranks):
        options = {"batches": None if is_endless else count, "rank": rank}
        dataset = ReplayDataset(table, 100, strategy="shuffled", **options)
        # A look at one batch must not put the first worker an epoch ahead of the others.
        next(iter(dataset))
        loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context="fork")
        for epoch in drawn:
            epoch += [step for batch in islice(loader, count) for step in batch.ids.tolist()]
    assert sorted(drawn[0]) == sorted(drawn[1]) == steps[steps % 11 != 10].tolist()
    assert drawn[0] != drawn[1]


def test_what_a_dataset_could_not_honour_is_refused(db, filled, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(replaydb.InvalidInputError, match="WORLD_SIZE"):
        iter(ReplayDataset(filled, 8, strategy="shuffled", rank=1))
    with pytest.raises(replaydb.InvalidInputError, match="is for a path"):
        ReplayDataset(filled, 8, table="other")
    queue = db.table("queue", rate_limiter=replaydb.Queue(4), max_times_sampled=1)
    with pytest.raises(replaydb.InvalidInputError, match="would not count"):
        ReplayDataset(queue, 1)
    with pytest.raises(replaydb.InvalidInputError, match="would not count"):
        iter(ReplayDataset(db.path, 1, table="queue"))


def test_a_path_that_looks_like_an_address_is_refused():
    with pytest.raises(replaydb.InvalidInputError, match="connect"):
        ReplayDataset(Path("127.0.0.1:7470"), 1)
