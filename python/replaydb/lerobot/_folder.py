"""The `meta` folder that LeRobot needs, which also says where the steps are."""

import hashlib
import json
import operator
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot.utils.constants import HF_LEROBOT_HOME

from .. import InvalidInputError, Table
from .._paths import Place
from ._source import OWN_FILE, StepIds, fingerprint

Resize = Sequence[int] | Mapping[str, Sequence[int]]
CAMERA_TYPES = ("image", "video")
_INFO = "meta/info.json"


def describe(place: Place, fps: float | None, resize: Resize | None) -> Path:
    """The folder for a table as it is now. One that exists is never changed."""
    table, home = place.open(), Path(HF_LEROBOT_HOME).absolute() / "replaydb"
    with table.database:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".") as workspace:
            draft = Path(workspace, "draft")
            for name, contents in table._lerobot_meta(fps):
                if not (file := draft / name).resolve().is_relative_to(draft.resolve()):
                    raise InvalidInputError(f"{place.location} has sent a file named {name!r}")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(contents)
            location = place.location if place.is_served else os.path.realpath(place.location)
            _complete(draft, table, location, resize)
            folder = home / _digest(draft)
            try:
                draft.rename(folder)
            except OSError:
                # An earlier run or another rank has made it.
                if not (folder / OWN_FILE).is_file():
                    raise
    return folder


def _complete(folder: Path, table: Table, location: str, resize: Resize | None) -> None:
    info, own = (json.loads((folder / name).read_bytes()) for name in (_INFO, OWN_FILE))
    features, fields, schema = info["features"], own["fields"], table.schema or {}
    cameras = {key: fields[key] for key in features if features[key]["dtype"] in CAMERA_TYPES}
    sizes = _sizes(resize, cameras)
    for key, size in sizes.items():
        _show_size(features[key], schema[fields[key]].shape, *size)
    own |= {"path": location, "table": table.name, "cameras": list(cameras.values())}
    own["resize"] = {fields[key]: size for key, size in sizes.items()}
    ids = StepIds(folder)
    # A wrong size is reported here rather than in a worker.
    table.get(ids.of([0]), fields=list(own["resize"]) or None, resize=own["resize"] or None)
    own["fingerprint"] = fingerprint(table, ids, list(fields.values()), own["cameras"])
    for name, contents in ((_INFO, info), (OWN_FILE, own)):
        (folder / name).write_text(json.dumps(contents, indent=2))


def _sizes(resize: Resize | None, cameras: Mapping[str, str]) -> dict[str, tuple[int, int]]:
    """By LeRobot's keys. `cameras` has the field of each."""
    if resize is None:
        return {}
    if not cameras:
        raise InvalidInputError("the table has no cameras to resize; leave resize out")
    given = resize if isinstance(resize, Mapping) else dict.fromkeys(cameras, resize)
    sizes: dict[str, tuple[int, int]] = {}
    # As in a sampler, a name covers what is under it, and the longest applies.
    for name, size in sorted(given.items(), key=lambda entry: len(entry[0])):
        prefix = name.replace(".", "/") + "/"
        keys = [
            key
            for key in cameras
            if name == cameras[key] or f"{key}.".replace(".", "/").startswith(prefix)
        ]
        if not keys:
            raise InvalidInputError(f"resize names {name!r}; the cameras are {list(cameras)}")
        try:
            height, width = map(operator.index, size)
        except (TypeError, ValueError):
            raise InvalidInputError(f"resize needs (height, width), not {size!r}") from None
        sizes |= dict.fromkeys(keys, (height, width))
    return sizes


def _show_size(feature: dict[str, Any], stored: tuple[int, ...], height: int, width: int) -> None:
    # Some datasets declare their channels first.
    first = 0 if tuple(feature["shape"]) == stored else 1
    feature["shape"][first : first + 2] = height, width
    if feature["dtype"] == "video":
        feature["info"] |= {"video.height": height, "video.width": width}


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:32]
