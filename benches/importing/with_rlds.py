"""TensorFlow Datasets' serialiser and loader."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from compare.measure import Arrays

from .cases import ACTION, FRAME, OBSERVATION, Case

tfds.core.utils.gcs_utils._is_gcs_disabled = True
_SHARDS = 4


def _features(case: Case) -> Any:
    kinds = tfds.features
    observation = {name: kinds.Image(shape=FRAME, encoding_format="jpeg") for name in case.cameras}
    observation["state"] = kinds.Tensor(shape=(OBSERVATION,), dtype=np.float32)
    steps = {
        "observation": observation,
        "action": kinds.Tensor(shape=(ACTION,), dtype=np.float32),
        **dict.fromkeys(["reward", "discount"], np.float32),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    return kinds.FeaturesDict({"steps": kinds.Dataset(steps)})


def _steps(case: Case, episode: Arrays) -> dict[str, Any]:
    rows = np.arange(case.length + 1)
    images = {
        name: [tf.io.encode_jpeg(frame).numpy() for frame in episode[name]] for name in case.cameras
    }
    return {
        "observation": {"state": episode["observation"], **images},
        "action": np.pad(episode["action"], [(0, 1), (0, 0)]),
        "reward": np.pad(episode["reward"], (0, 1)),
        "discount": (rows < case.length).astype(np.float32),
        "is_first": rows == 0,
        "is_last": rows == case.length,
        "is_terminal": rows < 0,
    }


def write(case: Case, folder: Path) -> None:
    """Serialises whole episodes, since a builder takes minutes for each million steps."""
    folder.mkdir()
    features, episodes, each = _features(case), case.play(), case.episodes // _SHARDS
    serialiser = tfds.core.example_serializer.ExampleSerializer(features.get_serialized_info())
    for shard in range(_SHARDS):
        path = folder / f"seeded-train.tfrecord-{shard:05}-of-{_SHARDS:05}"
        with tf.io.TFRecordWriter(str(path)) as writer:
            for episode in islice(episodes, each):
                writer.write(serialiser.serialize_example({"steps": _steps(case, episode)}))
    split = tfds.core.SplitInfo(name="train", shard_lengths=[each] * _SHARDS, num_bytes=0)
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=[split], version="1.0.0", check_data=False
    )


def _episodes(folder: Path) -> Any:
    # An episode then comes as arrays, and not as a nested dataset of steps, which is far slower.
    return tfds.builder_from_directory(folder).as_dataset(
        split="train",
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(try_autocache=False),
    )


def _arrays(episodes: Any) -> Iterator[Arrays]:
    for episode in episodes.prefetch(tf.data.AUTOTUNE).as_numpy_iterator():
        steps = episode["steps"]
        yield {**steps["observation"], "reward": steps["reward"][:-1]}


def load(_: Case, folder: Path) -> Iterator[Arrays]:
    return _arrays(_episodes(folder))


def load_pixels(case: Case, folder: Path) -> Iterator[Arrays]:
    def decode(episode: Any) -> Any:
        observation = episode["steps"]["observation"]
        for name in case.cameras:
            observation[name] = tf.map_fn(
                tf.io.decode_jpeg, observation[name], fn_output_signature=tf.uint8
            )
        return episode

    return _arrays(_episodes(folder).map(decode, num_parallel_calls=tf.data.AUTOTUNE))
