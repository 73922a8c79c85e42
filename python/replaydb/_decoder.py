"""Video is decoded by the FFmpeg libraries that the `av` wheel brings, if that is installed."""

from importlib.machinery import PathFinder
from pathlib import Path

from . import _native


def offer_libraries() -> None:
    """`av` is not imported, and its libraries are loaded only when a video is read."""
    spec = PathFinder.find_spec("av")
    if spec is not None and spec.origin is not None:
        package = Path(spec.origin).parent
        for folder in (package.with_name("av.libs"), package / ".dylibs"):
            if folder.is_dir():
                _native.look_for_ffmpeg_in(folder)
