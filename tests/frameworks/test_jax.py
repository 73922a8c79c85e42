"""Batches in JAX, against the same arrays in NumPy."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import replaydb
import replaydb.jax


@pytest.fixture
def table(tmp_path):
    with replaydb.open(tmp_path / "run.replay") as db:
        # Only a later table's ids need more than 32 bits.
        db.table("first")
        table, count = db.table(), np.arange(40)
        observation = {"arm": np.float32(count), "half": jnp.arange(40, dtype=jnp.bfloat16)}
        table.extend(
            {"observation": observation, "reward": 1.0 * count, "terminated": count % 5 == 4}
        )
        yield table


@pytest.mark.parametrize("order", ["jax, replaydb", "replaydb, jax"])
def test_a_batch_is_a_pytree_whichever_is_imported_first(order):
    script = f"import {order}; assert jax.tree.leaves(replaydb.Batch(a=1)) == [1]"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("move", [jax.device_put, jax.jit(lambda b: b), replaydb.Batch.to_jax])
def test_arrays_and_ids_come_through_whole(table, move):
    options = {"slice_length": 7, "pad": True, "windows": {"reward": [0, 1]}}
    batch = table.sampler(strategy="prioritized", seed=0, **options).sample(8)
    moved = move(move(batch))
    assert list(moved) == list(batch) and batch.step_ids.max() > 2**32
    for name, array in batch.items():
        assert isinstance(moved[name], jax.Array)
        np.testing.assert_array_equal(np.float32(moved[name]), np.float32(array))
    for name in ("ids", "step_ids", "weights", "mask"):
        np.testing.assert_array_equal(getattr(moved, name), getattr(batch, name), strict=True)
    np.testing.assert_array_equal(moved.masks["reward"], batch.masks["reward"])
    assert table.update_priorities(moved.ids, moved["reward"][:, 0, 0] + 1) > 0
    np.testing.assert_array_equal(table.priorities(batch.ids), batch["reward"][:, 0, 0] + 1)


def test_a_function_is_traced_once_and_takes_nested_batches(table):
    traces = []

    @jax.jit
    def loss(batch):
        traces.append(repr(batch))
        return (batch.weights * batch["observation"]["arm"]).sum()

    sampler = table.sampler(strategy="prioritized", seed=0)
    for batch in (sampler.sample(8) for _ in range(3)):
        assert loss(batch.nested()) == batch["observation/arm"].sum()
    assert len(traces) == 1


def test_bfloat16_comes_out_as_it_went_in(table):
    batch = table.get(table.ids())
    assert batch["observation/half"].dtype == ml_dtypes.bfloat16
    assert batch["observation/half"].tolist() == list(range(40))
    assert batch.to_jax()["observation/half"].dtype == jnp.bfloat16
    assert torch.equal(
        batch.nested().to_torch()["observation"]["half"], torch.arange(40).bfloat16()
    )


def test_text_stays_and_a_long_integer_is_refused(table):
    table.add_field("task", "go")
    batch = table.sampler(whole_episodes=True, seed=0).sample(2)
    moved = batch.to_jax()
    assert moved["task"][1].tolist() == ["go"] * 5 and isinstance(moved["reward"].values, jax.Array)
    np.testing.assert_array_equal(moved.step_ids[1], batch.step_ids[1], strict=True)
    np.testing.assert_array_equal(moved.episodes, batch.episodes, strict=True)
    table.add_field("clock", np.int64(2**40))
    with pytest.raises(replaydb.InvalidInputError, match="clock.*int32.*jax_enable_x64"):
        table.sampler().sample(2).to_jax()


@pytest.mark.parametrize("exact", [True, False])
def test_prefetched_batches_are_the_samplers_own(table, exact):
    plain, device = table.sampler(seed=0), jax.devices()[0]
    batches = replaydb.jax.batches(table.sampler("own", seed=0), 8, device=device, exact=exact)
    for _ in range(3):
        batch = next(batches)
        assert batch["reward"].devices() == {device}
        np.testing.assert_array_equal(batch.ids, plain.sample(8).ids)
    if exact:
        table.database.checkpoint("here")
        next(batches)
        table.database.restore("here")
        np.testing.assert_array_equal(next(batches).ids, plain.sample(8).ids)


def test_a_killed_run_resumes_with_the_batches_that_it_would_have_had(tmp_path):
    script = """if True:
        import itertools, os, sys
        import jax, numpy as np, replaydb, replaydb.jax
        db = replaydb.open("run.replay")
        table = db.table()
        sampler = table.sampler("learner", strategy="prioritized", seed=0)
        if db.resume() is None:
            table.extend({"reward": np.float32(range(100))})
        for turn, batch in enumerate(itertools.islice(replaydb.jax.batches(sampler, 8), 6)):
            table.update_priorities(batch.ids, jax.jit(lambda b: b["reward"] * b.weights)(batch))
            print(batch.ids.tolist(), batch.weights.tolist(), flush=True)
            if turn == 2:
                db.checkpoint("here", b"state")
        db.commit()
        os.kill(os.getpid(), 9)
    """
    command = [sys.executable, "-c", script]
    first, second = (
        subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE).stdout.splitlines()
        for _ in range(2)
    )
    assert len(first) == 6 and second[:3] == first[3:] != first[:3]
