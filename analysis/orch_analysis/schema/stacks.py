"""The models of sampled Python stacks, and of their digest."""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct

Role = Literal["rank", "loader"]
ROLES: tuple[Role, ...] = ("rank", "loader")

MAX_STEPS_KEPT_APART = 256
"""A digest pools the samples of all earlier steps, which bounds its size."""


class Frame(NamedTuple):
    function: str
    file: str
    """The path as the sampler gave it, or empty for a frame that is free text."""
    line: int | None = None

    @property
    def file_name(self) -> str:
        return self.file.replace("\\", "/").rpartition("/")[2]

    @property
    def name(self) -> str:
        """Return its name as in a traceback. Only some sources put its class or function first."""
        return self.function.rpartition(".")[2] if self.file.endswith(".py") else self.function

    @property
    def location(self) -> str:
        """Return text such as `data.py:52 in decode`."""
        if not self.file:
            return self.function
        return f"{self.file_name}{f':{self.line}' if self.line else ''} in {self.name}"


Stack = tuple[Frame, ...]
"""A stack's frames, outermost first."""

Weights = Counter[Stack]
"""Nanoseconds in each stack, or samples where the sampling rate is not known."""


class Place(NamedTuple):
    """What a sampled stack is doing, and where."""

    activity: str
    frame: Frame | None
    """The frame to name, if there is one."""
    may_wait: bool = False
    """The time may be a wait for another rank or for the GPU."""
    hint: str | None = None
    """What its functions and libraries suggest. This chooses words, and decides nothing."""
    leaf: str | None = None
    """The innermost frame's location, where that is kept."""


UNTRACED = "untraced"
"""The label of samples from the steps before a trace."""


class Slice(Struct, array_like=True):
    """The samples of one role that fell in the intervals with one step and label."""

    role: Role
    step: int | None
    label: str
    time_ns: dict[int, int]
    """Time by index into `StackDigest.stacks`. Loader workers are added together."""


class StackDigest(Struct, kw_only=True):
    """Where one rank's training thread and loader workers spent the window. Bounded in size."""

    frames: list[Frame]
    stacks: list[list[int]]
    """Indices into `frames`, outermost first."""
    slices: list[Slice]
    steps: list[int]
    """The steps that were sampled. Empty for a time window."""
    rate_hz: int
    loader_count: int = 0
    warnings: list[str] = []
