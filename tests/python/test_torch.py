import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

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
