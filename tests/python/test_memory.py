"""A sampler reuses the memory of arrays that are gone, and only of those."""

import gc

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
