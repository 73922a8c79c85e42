"""TFRecord and tf.Example without TensorFlow, for RLDS datasets that it would not write."""

import json
import struct
import zlib
from typing import NamedTuple

import numpy as np


class Images(NamedTuple):
    shape: tuple
    files: list


class Varying(NamedTuple):
    """An array for each step: a Tensor whose first side is None, or a Sequence of its rows."""

    arrays: list
    encoding: str = "none"
    is_sequence: bool = False

    def lists(self, key):
        values = np.concatenate(self.arrays)
        if self.encoding != "none":
            pack = zlib.compress if self.encoding == "zlib" else bytes
            values = [pack(v.tobytes()) for v in (values if self.is_sequence else self.arrays)]
        if not self.is_sequence:
            return {key: values}
        lengths = np.array([len(array) for array in self.arrays])
        return {f"{key}/ragged_flat_values": values, f"{key}/ragged_row_lengths_0": lengths}


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_CRC = [_crc_of_byte(value) for value in range(256)]


def _checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def records(path):
    data, payloads = path.read_bytes(), []
    while data:
        [length] = struct.unpack_from("<Q", data)
        payloads.append(data[12 : 12 + length])
        data = data[16 + length :]
    return payloads


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _members(data):
    """The contents of a message whose members all have a length."""
    at = 0
    while at < len(data):
        at, length, shift = at + 1, 0, 0
        while True:
            length |= (data[at] & 127) << shift
            at, shift = at + 1, shift + 7
            if data[at - 1] < 128:
                break
        yield data[at : at + length]
        at += length


def strings(payload, key):
    [features] = _members(payload)
    [values] = _members(dict(map(_members, _members(features)))[key.encode()])
    return list(_members(values))


def _feature(values):
    if isinstance(values, Images | list):
        files = values.files if isinstance(values, Images) else values
        return _message(1, b"".join(_message(1, file) for file in files))
    if values.dtype.kind == "f":
        return _message(2, _message(1, values.astype("<f4").tobytes()))
    numbers = values.astype(np.uint64).ravel().tolist()
    return _message(3, _message(1, b"".join(map(_varint, numbers))))


def example(episode):
    """Of an episode as `seeded.rlds_control` gives them."""
    columns = {}
    for name, values in episode["steps"].items():
        key = f"steps/{name}"
        columns |= values.lists(key) if isinstance(values, Varying) else {key: values}
    columns["episode_id"] = np.array(episode["episode_id"])
    entries = (_message(1, k.encode()) + _message(2, _feature(v)) for k, v in columns.items())
    return _message(1, b"".join(_message(1, entry) for entry in entries))


def _node(name, **content):
    return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", **content}


def _dictionary(members):
    return _node("features_dict.FeaturesDict", featuresDict={"features": members})


def _declaration(values):
    if isinstance(values, Images):
        shape = {"dimensions": list(map(str, values.shape))}
        return _node("image_feature.Image", image={"dtype": "uint8", "shape": shape})
    if isinstance(values, Varying):
        node = _declaration(values.arrays[0])
        node["tensor"]["encoding"] = values.encoding
        if values.is_sequence:
            return _node("sequence_feature.Sequence", sequence={"feature": node, "length": "-1"})
        node["tensor"]["shape"]["dimensions"].insert(0, "-1")
        return node
    shape = {"dimensions": list(map(str, values.shape[1:]))}
    tensor = {"dtype": values.dtype.name, "encoding": "none", "shape": shape}
    return _node("tensor_feature.Tensor", tensor=tensor)


def write_rlds(folder, episodes):
    """One shard, which is returned."""
    steps = _dictionary({k: _declaration(v) for k, v in episodes[0]["steps"].items()})
    features = {
        "steps": _node("dataset_feature.Dataset", sequence={"feature": steps, "length": "-1"}),
        "episode_id": _declaration(np.zeros(1, np.int64)),
    }
    split = {"name": "train", "shardLengths": [str(len(episodes))]}
    info = {"name": "own", "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
    folder.mkdir(exist_ok=True)
    (folder / "features.json").write_text(json.dumps(_dictionary(features)))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    shard = folder / "own-train.tfrecord-00000-of-00001"
    shard.write_bytes(b"".join(framed(example(episode)) for episode in episodes))
    return shard
