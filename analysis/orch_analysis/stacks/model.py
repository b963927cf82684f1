"""The shapes of sampled Python stacks."""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct

Role = Literal["rank", "loader"]
ROLES: tuple[Role, ...] = ("rank", "loader")


class Frame(NamedTuple):
    function: str
    file: str
    """As the sampler gave it. Empty for free text."""
    line: int | None = None

    @property
    def file_name(self) -> str:
        return self.file.replace("\\", "/").rpartition("/")[2]

    @property
    def location(self) -> str:
        """For instance `data.py:52 in decode`."""
        if not self.file:
            return self.function
        # As in a traceback. Only some sources put a method's class before its name.
        name = self.function.rpartition(".")[2] if self.file.endswith(".py") else self.function
        return f"{self.file_name}{f':{self.line}' if self.line else ''} in {name}"


Stack = tuple[Frame, ...]
"""Outermost frame first."""

Weights = Counter[Stack]
"""Nanoseconds in each stack, or samples where the sampling rate is not known."""


class Thread(NamedTuple):
    pids: tuple[int, ...]
    """Its process, after any ancestors that the file names. Empty if the file names none."""
    ident: int | None
    """As `threading.get_ident()` numbers it, where the format keeps that."""
    name: str


class Interval(Struct, frozen=True):
    """A stretch whose samples are kept apart, in Unix time on the rank's clock."""

    start_ns: int
    end_ns: int
    step: int | None = None
    label: str = ""


class Slice(Struct, array_like=True):
    """The samples of one role that fell in the intervals with one step and label."""

    role: Role
    step: int | None
    label: str
    time_ns: dict[int, int]
    """By index into `StackDigest.stacks`. Loader workers are added together."""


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


class Line(Struct, frozen=True, kw_only=True):
    """The line of the user's own code on which a rank spends more time than it should."""

    location: str
    role: Role
    share: float
    """Of all the excess that was sampled, the part in this function: 0 to 1."""
    excess_ms: float | None
    """Per step, added over loader workers. None where steps are not known."""
    samples: int
    """How many samples the excess rests on."""
    leaf: str
    """The innermost frame under that line, which may be a library's."""


class FunctionTime(Struct, kw_only=True):
    """One row of a summary's table of Python functions."""

    function: str
    file: str
    line: int | None
    """Its busiest line for samples; its first line for cProfile."""
    role: Role = "rank"
    self_pct: float
    """In the function itself, or in native code that it called."""
    total_pct: float
    """In the function or anything that it called."""
    self_ms: float | None = None
    """Over the window, per rank. None for samples of an unknown rate."""
    own: bool = False
    """Whether this is the user's own code."""
