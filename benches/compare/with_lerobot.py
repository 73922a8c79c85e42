"""LeRobot's writer, and its readers of MP4 files and of Lance tables."""

from pathlib import Path

from lerobot.datasets.lance_utils import lance_mp_context
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms.v2 import Resize

from . import loading
from .cameras import EPISODE, FPS, JOINTS, KEYS, SMALL, Cameras, joints
from .measure import Rounds
from .scene import HEIGHT, WIDTH, Scene

_ID = "local/cameras"


def write(folder: Path, steps: int) -> Rounds:
    axes = ["height", "width", "channels"]
    vector = {"dtype": "float32", "shape": (JOINTS,), "names": None}
    features = {key: {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": axes} for key in KEYS}
    # LeRobot wants to make the folder itself.
    folder.rmdir()
    dataset = LeRobotDataset.create(
        _ID,
        FPS,
        {"observation.state": vector, "action": vector, **features},
        folder,
        streaming_encoding=True,
        encoder_drop_on_full=False,
    )
    scenes = {key: Scene(camera) for camera, key in enumerate(KEYS)}
    for number, (state, action) in enumerate(zip(*joints(steps), strict=True)):
        frames = {key: scene.frame(number) for key, scene in scenes.items()}
        dataset.add_frame({**frames, "observation.state": state, "action": action, "task": "move"})
        if (number + 1) % EPISODE == 0 or number + 1 == steps:
            dataset.save_episode()
    dataset.finalize()
    yield {}


def convert_to_lance(folder: Path, source: str) -> Rounds:
    from lerobot_lancedb.convert import convert

    convert(folder, root=Path(source))
    yield {}


def batches(_: Path, source: str, pixels: str, is_small: bool = False, **settings: int) -> Rounds:
    resize = Resize(SMALL) if is_small else None
    dataset = LeRobotDataset(
        _ID, source, image_transforms=resize, video_backend="torchcodec", **loading.ACT
    )
    # Lance may deadlock after a fork.
    context = lance_mp_context() if Path(source, "frames.lance").exists() else "fork"
    return loading.load(dataset, Cameras(pixels, is_small=is_small), context=context, **settings)
