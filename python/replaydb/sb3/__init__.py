"""Replay buffers for the off-policy algorithms of Stable-Baselines3."""

from ._adoption import adopt, keep_loaded_buffers_on_disk
from ._buffer import ReplayBuffer
from ._her import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer", "adopt"]

keep_loaded_buffers_on_disk()
