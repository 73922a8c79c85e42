"""A replay buffer for the off-policy algorithms of Stable-Baselines3."""

from ._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
