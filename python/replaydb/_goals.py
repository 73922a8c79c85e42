"""The values of a sampler's `goals`. `Table.sampler` checks them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Goal:
    """How each step's goal is chosen. The three chances add up to 1."""

    current: float = 0.0
    """The step itself."""
    future: float = 0.0
    """A later step of its episode. A last step has only itself."""
    random: float = 0.0
    """A step of any of the sampler's episodes."""
    gamma: float | None = None
    """Makes the distance to a future goal geometric, with a mean of `1 / (1 - gamma)`, and not
    uniform."""
    field: str = "observation"
    """What the goal is a value of: a field, or all that are nested under this name."""
