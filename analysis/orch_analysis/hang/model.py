"""What is known about the ranks of a job that may be hung."""

from msgspec import Struct


class StackGroup(Struct, kw_only=True):
    """Ranks whose training threads have the same stack."""

    ranks: list[int]
    stack: list[str]
    """Innermost frame first, each like `data.py:52 in decode`."""
    location: str | None = None
    """The deepest frame of the user's own code."""
