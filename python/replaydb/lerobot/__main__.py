"""`lerobot-train`, where `--dataset.root` is a replaydb file or a server's address."""

import argparse
import sys
from pathlib import Path

from lerobot.configs import parser
from lerobot.configs.train import TrainPipelineConfig
from lerobot.scripts.lerobot_train import train
from lerobot.utils.import_utils import register_third_party_plugins

from .. import Error, InvalidInputError
from .._paths import Place, address_of
from ._dataset import REPO_ID
from ._folder import describe
from ._source import OWN_FILE


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a height and a width, as in 240x320")
    return int(height), int(width)


def _bytes(text: str) -> int:
    try:
        return int(float(text))
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 8e9") from None


def _own_options() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        "python -m replaydb.lerobot", description=__doc__, add_help=False, allow_abbrev=False
    )
    add = options.add_argument
    add("--replaydb.table", dest="table", help='by default "default"')
    add("--replaydb.fps", dest="fps", type=float, help="for a table that has no frame rate")
    add("--replaydb.resize", dest="resize", type=_size, metavar="HxW", help="for every camera")
    add("--replaydb.cache_bytes", dest="cache_bytes", type=_bytes, help="for all workers together")
    return options


def _point_at_table(config: TrainPipelineConfig, own: argparse.Namespace) -> None:
    """Checkpoints keep the folder as their root, so a resumed run reads the same steps."""
    dataset = config.dataset
    if dataset.root is None:
        raise InvalidInputError("name the replaydb file with --dataset.root")
    if config.max_eval_samples > 0:
        raise InvalidInputError(
            "LeRobot applies --max_eval_samples only to its own format; lower --dataset.eval_split"
        )
    root, is_served = Path(dataset.root), address_of(str(dataset.root)) is not None
    if not (is_served or root.exists()):
        raise InvalidInputError(f"{root} does not exist; name a replaydb file with --dataset.root")
    if is_served or not root.is_dir():
        dataset.root = str(describe(Place.of(str(dataset.root), own.table), own.fps, own.resize))
    elif not (root / OWN_FILE).is_file() or (root / "data").exists():
        raise InvalidInputError(
            f"{root} is a folder; import it with `replaydb import`, or train with lerobot-train"
        )
    elif (own.table, own.fps, own.resize) != (None, None, None):
        raise InvalidInputError(
            "the run already has its table, fps and size; to change them, also name the replaydb "
            "file with --dataset.root"
        )
    if own.cache_bytes is not None:
        given = dataset.storage_options or {}
        dataset.storage_options = given | {"cache_bytes": str(own.cache_bytes)}


def main() -> None:
    options = _own_options()
    # LeRobot reads its arguments from there, in several places.
    own, sys.argv[1:] = options.parse_known_args()
    if {"-h", "--help"} & {*sys.argv}:
        options.print_help()
    elif parser.parse_arg("dataset.repo_id") is None and parser.parse_arg("config_path") is None:
        sys.argv.append(f"--dataset.repo_id={REPO_ID}")

    def run(config: TrainPipelineConfig) -> None:
        try:
            _point_at_table(config, own)
        except Error as error:
            sys.exit(f"error: {error}")
        train(config)

    register_third_party_plugins()
    parser.wrap()(run)()


if __name__ == "__main__":
    main()
