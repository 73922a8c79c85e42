"""What goes into a table from Python, and what comes out."""

import collections
import gc
import pickle
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import replaydb

pytestmark = pytest.mark.also_served

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()


def noise(dtype, shape):
    """Every bit pattern, NaNs too."""
    raw = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    values = np.frombuffer(raw, "u1") > 127 if dtype == "?" else np.frombuffer(raw, dtype)
    return values.reshape(shape).copy()


def stored(table):
    return table.get(table.ids())


@pytest.mark.parametrize("rows", [3, 9000], ids=["copied", "borrowed"])
def test_every_dtype_and_layout_comes_back_bit_for_bit(table, rows):
    given = {}
    for dtype in DTYPES:
        values = noise(dtype, (2 * rows, 3, 4))
        given |= {
            f"{dtype}/plain": values[:rows],
            f"{dtype}/strided": values[::-2, :, 1:],
            f"{dtype}/fortran": np.asfortranarray(values[:rows]),
            f"{dtype}/broadcast": np.broadcast_to(values[0], (rows, 3, 4)),
            f"{dtype}/empty": values[:rows, :0],
        }
    swapped = {
        f"{dtype}/swapped": given[f"{dtype}/plain"].byteswap().view(np.dtype(dtype).newbyteorder())
        for dtype in DTYPES
    }
    tensors = {f"{d}/tensor": torch.from_numpy(given[f"{d}/fortran"]) for d in DTYPES}
    assert_array_equal(table.extend(given | swapped | tensors), np.arange(rows))
    batch = stored(table)
    for name in [*given, *swapped, *tensors]:
        expected = given.get(name, given[name.split("/")[0] + "/plain"])
        assert (batch[name].dtype, batch[name].shape) == (expected.dtype, expected.shape), name
        assert batch[name].tobytes() == expected.tobytes(), name


def test_scalars_lists_and_nested_mappings(table):
    inner = types.MappingProxyType({"joints": [[1, 2], [3, 4]], "gripper": np.float16(0.5)})
    step = collections.OrderedDict(
        observation={"arm": inner, "seen": True},
        action=(0.25, 1),
        reward=0,
        value=np.float64(0.1),
        count=2**63,
        logit=torch.tensor(2.0, requires_grad=True),
    )
    assert table.add(step) == 0
    assert table.add(step | {"reward": 0.5, "count": 1, "logit": 3}) == 1
    assert table.schema == {
        "observation/arm/joints": ("int64", (2, 2)),
        "observation/arm/gripper": ("float16", ()),
        "observation/seen": ("bool", ()),
        "action": ("float64", (2,)),
        "reward": ("float32", ()),
        "value": ("float64", ()),
        "count": ("uint64", ()),
        "logit": ("float32", ()),
        "terminated": ("bool", ()),
        "truncated": ("bool", ()),
    }
    batch = stored(table)
    assert batch["observation/arm/joints"][1].tolist() == [[1, 2], [3, 4]]
    assert [batch[name].tolist() for name in ["reward", "count", "logit", "value"]] == [
        [0, 0.5],
        [2**63, 1],
        [2, 3],
        [0.1, 0.1],
    ]


@pytest.mark.parametrize(
    ("rewards", "dtype"),
    [([0, 1], "float32"), ([0.1, 1], "float32"), (np.zeros(2), "float64"), (np.arange(2), "int64")],
)
def test_only_python_numbers_make_the_reward_float32(table, rewards, dtype):
    table.extend({"reward": rewards})
    assert table.schema["reward"].dtype == dtype


def test_writes_are_cast_to_a_given_schema(db):
    schema = {
        "half": ("float16", (2,)),
        "narrow": {"dtype": np.float32, "shape": [2]},
        "small": np.uint8,
        "task": str,
    }
    table = db.table(schema=schema)
    steps = {"half": [[0.1, 2]], "narrow": np.array([[0.1, np.inf]]), "small": [[7]], "task": ["a"]}
    table.extend(steps)
    assert_array_equal(stored(table)["half"], np.float16([[0.1, 2]]), strict=True)
    assert_array_equal(stored(table)["narrow"], np.float32([[0.1, np.inf]]), strict=True)
    assert_array_equal(stored(table)["small"], np.uint8([7]), strict=True)
    for name, value in [("small", [256]), ("small", [0.5]), ("narrow", np.array([[1e300, 0]]))]:
        with pytest.raises(replaydb.InvalidInputError, match=name):
            table.extend(steps | {name: value})
    assert db.table(schema=table.schema).schema == table.schema


def test_text_and_bytes_keep_their_trailing_zeros(table):
    texts, blobs = ["é\0", "", "open the drawer"], [b"\xff\0\0", b"", b"x"]
    table.extend({"task": texts, "blob": blobs})
    table.add({"task": "日本", "blob": b"\0"})
    table.extend({"task": np.array(["ab"]), "blob": np.array([b"c\0"], object)})
    batch = stored(table)
    assert batch["task"].dtype == batch["blob"].dtype == object
    assert batch["task"].tolist() == [*texts, "日本", "ab"]
    assert batch["blob"].tolist() == [*blobs, b"\0", b"c\0"]


def test_bfloat16_travels_as_its_bits(table):
    given = torch.tensor([[1.0, -3.5e30], [0.1, 7.0]], dtype=torch.bfloat16).T
    table.extend({"state": given})
    assert table.schema["state"] == ("bfloat16", (2,))
    assert stored(table)["state"].dtype == np.uint16
    table.extend(stored(table))
    assert torch.equal(stored(table).to_torch()["state"], torch.cat([given, given]))
    assert table.update_priorities([0, 1], given[0]) == 2


def circular():
    mapping = {}
    mapping["a"] = mapping
    return mapping


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "NoneType"),
        ([[1, 2], [3]], "several lengths"),
        (["a", 1], "int"),
        ([1, "a"], "of type int"),
        (1j, "complex128"),
        (2**70, "64 bits"),
        ("\ud800", "surrogate"),
        (circular(), "nested"),
        (np.broadcast_to(np.uint8(0), (2**20, 2**20)), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_value_that_cannot_be_stored_is_refused_by_name(table, value, cause):
    with pytest.raises(ValueError, match=f'field "extra.*{cause}') as raised:
        table.add({"reward": 1.0, "extra": value})
    assert isinstance(raised.value, replaydb.Error)
    assert len(table) == 0 and table.schema is None


def test_a_batch_owns_its_arrays_without_a_second_copy(db, table):
    table.extend({"observation": np.arange(12.0).reshape(6, 2), "flag": np.ones(6, bool)})
    sampler = table.sampler(seed=0)
    batch = sampler.sample(64)
    before = {name: array.copy() for name, array in batch.items()}
    for array in [*batch.values(), batch.ids, batch.weights, batch.probabilities]:
        assert array.flags.c_contiguous and array.flags.writeable and array.flags.aligned
        assert not isinstance(array.base, np.ndarray | bytes | None), "the library's own memory"
    for array in sampler.sample(64).values():
        array.fill(0)
    db.close()
    gc.collect()
    np.testing.assert_equal(dict(batch), before)
    assert_array_equal(batch["next_observation"], batch["observation"] + 2)
    assert (batch.ids.dtype, batch.weights.dtype) == (np.uint64, np.float32)


def test_tensors_share_a_batchs_memory_and_keep_its_extras(table):
    table.extend({"reward": [1, 2, 3], "task": ["a", "b", "c"], "truncated": [0, 0, 1]})
    batch = pickle.loads(pickle.dumps(table.sampler(slice_length=4, pad=True).sample(2)))
    tensors = batch.to_torch()
    assert tensors["reward"].data_ptr() == batch["reward"].ctypes.data
    assert tensors["task"].tolist() == [["a", "b", "c", ""]] * 2
    assert (
        tensors.step_ids.dtype == torch.int64
        and tensors.step_ids.tolist() == [[0, 1, 2, 2**40 - 1]] * 2
    )
    assert tensors.mask.tolist() == [[True, True, True, False]] * 2
    assert table.update_priorities(tensors.ids, tensors.weights[:, None]) == 2
    elsewhere = batch.to_torch("meta")
    assert elsewhere["reward"].is_meta and elsewhere.weights.is_meta and elsewhere.ids.is_cpu


def test_copies_to_a_gpu_start_from_pinned_memory(table, monkeypatch):
    table.extend({"reward": [1, 2]})
    batch = table.sampler().sample(2)
    if torch.cuda.is_available():
        assert_array_equal(batch.to_torch("cuda")["reward"].cpu(), batch["reward"])

    class Pinned:
        def to(self, device, non_blocking):
            return device, non_blocking

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: Pinned())
    assert batch.to_torch("cuda:1")["reward"] == (torch.device("cuda:1"), True)
