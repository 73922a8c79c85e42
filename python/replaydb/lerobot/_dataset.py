"""`LeRobotDataset` for a table."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from lerobot.datasets.lerobot_dataset import LeRobotDataset

from .. import InvalidInputError, Table
from .._paths import Place, Source
from ._folder import Resize, describe
from ._reader import Transform

REPO_ID = "local/replaydb"


class Dataset(LeRobotDataset):
    """A `LeRobotDataset` of the steps that a table has now.

    `path` is a file or a server's address, with a table named `table` or "default"; or a table,
    which is committed first. `fps` is needed unless the table has that attribute. `resize` is
    `(height, width)` for every camera, or a mapping from cameras to such. `cache_bytes` holds
    decoded frames, and a loader's workers divide it between them. The other options are LeRobot's,
    and its `episodes` count from 0, in the order in which they began.
    """

    def __init__(
        self,
        path: Source,
        *,
        delta_timestamps: dict[str, list[float]] | None = None,
        episodes: Iterable[int] | None = None,
        table: str | None = None,
        fps: float | None = None,
        resize: Resize | None = None,
        cache_bytes: int | None = None,
        episode_filter: Callable[[dict[str, Any]], bool] | None = None,
        image_transforms: Transform | None = None,
        return_uint8: bool = False,
        depth_output_unit: Literal["m", "mm"] = "mm",
        tolerance_s: float = 1e-4,
    ) -> None:
        if isinstance(path, Table) and (checkpoint := path.database._checkpoint) is not None:
            raise InvalidInputError(
                f"the table is that of checkpoint {checkpoint!r}, and a Dataset reads the last "
                f"commit; give it the copy that backup(path, checkpoint={checkpoint!r}) writes"
            )
        place = Place.of(path, table)
        # The folder is kept, so a token must not go there.
        options = (
            {"connection": json.dumps(place.options, default=os.fspath)} if place.is_served else {}
        )
        if cache_bytes is not None:
            options["cache_bytes"] = str(int(cache_bytes))
        super().__init__(
            REPO_ID,
            describe(place, fps, resize),
            episodes=None if episodes is None else list(episodes),
            episode_filter=episode_filter,
            image_transforms=image_transforms,
            delta_timestamps=delta_timestamps,
            tolerance_s=tolerance_s,
            return_uint8=return_uint8,
            depth_output_unit=depth_output_unit,
            storage_options=options or None,
        )
