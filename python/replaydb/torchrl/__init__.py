"""A replay buffer for TorchRL's collectors, losses and trainers."""

from ._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
