"""Reads how a job's ranks ended from its log: exceptions, NCCL's watchdog and torchrun's summary.

A log is read in blocks, and only the last of each kind of event is kept for a rank.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from orch_analysis.read.files import decode_text, open_text
from orch_analysis.read.trace.ranks import rank_in_name
from orch_analysis.schema.hang import Raised

_BLOCK, _MAX_LINE, _MAX_FRAMES, _MAX_OPEN_TRACEBACKS = 1 << 18, 4000, 128, 4096
_KEYWORDS = ("Traceback", "NCCL", "out of memory", "exitcode", "local_rank", "Root Cause")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) [FP] )?")
# In order, those of torch and torchrun, kubectl, Slurm and Ray.
_PREFIX = re.compile(
    r"(?:\[\w+\]: ?(?=\[\w+\]:)|\[rank\d+\]: ?|\[\w+\]:|\[\S+/\S+\] | *\d+: "
    r"|\([^()]*pid=\d+[^()]*\) )*"
)
_RANK_PREFIXES = (re.compile(r"\[rank(\d{1,6})\]"), re.compile(r"\[default(\d{1,6})\]"))
_FRAME = re.compile(r'\s+File "(.*)", line (\d{1,9}), in (.*)')
_EXCEPTION = re.compile(r" {0,2}(?:\w+\.)*(\w+)(?:: ?(.*))?")
_LAUNCHERS_OWN = ("ChildFailedError", "SignalException")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_OUT_OF_MEMORY = re.compile(r"\w+ out of memory\. Tried to allocate.*")
_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w+),.*?Timeout\(ms\)=(\d{1,18})\)")
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?([\w()]+) Rank (\d{1,6})\]")
_COUNTS = re.compile(
    r"last enqueued (?:NCCL )?work: (-?\d{1,18}),.*?last completed (?:NCCL )?work: (-?\d{1,18})",
    re.IGNORECASE,
)
_WATCHDOGS_RANK = re.compile(r"\[(?:PG [^\]]*\(default_pg\) |PG 0 )?Rank (\d{1,6})\]")
_WATCHDOGS_ERROR = re.compile(r"watchdog thread terminated with exception: (CUDA error.*)")
_SUMMARY = re.compile(r"\s*(rank|exitcode)\s+: (-?\d{1,6})\b")


class Work(NamedTuple):
    """A collective that NCCL's watchdog gave up on."""

    sequence: int
    name: str
    timeout_s: float
    timed_out: bool
    """False if it failed sooner, because a peer had gone."""


@dataclass
class RankLog:
    raised: Raised | None = None
    position: int = 0
    """Where `raised` stands among the log's events."""
    memory_error: Raised | None = None
    """The last, which the job may have caught."""
    work: Work | None = None
    failed_group: str | None = None
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By process group: the last collective that it issued, and the last that finished."""
    exit_code: int | None = None
    is_root_cause: bool = False
    """torchrun saw it fail first."""


class Log:
    """What the files say of each rank. Lines that name no rank go under None."""

    def __init__(self) -> None:
        self.ranks: dict[int | None, RankLog] = defaultdict(RankLog)
        self._positions = count(1)
        self._tracebacks: dict[str, deque[tuple[str, str, int | None]]] = {}
        self._chained: set[int | None] = set()
        self._summarised: int | None = None
        self._in_root_cause = False

    def read(self, path: Path) -> None:
        self._tracebacks, self._summarised = {}, None
        named_rank = rank_in_name(path)
        for block in _blocks(path):
            if self._tracebacks or any(word in block for word in _KEYWORDS):
                for line in _COLOUR.sub("", block).splitlines():
                    self._add(_TIME.sub("", line[:_MAX_LINE], count=1), named_rank)

    def _add(self, line: str, named_rank: int | None) -> None:
        prefix = match[0] if (match := _PREFIX.match(line)) else ""
        text, source = line[len(prefix) :].rstrip(), prefix.rstrip()
        marks = (pattern.search(prefix) for pattern in _RANK_PREFIXES)
        rank = next((int(mark[1]) for mark in marks if mark), named_rank)
        if text.endswith("Traceback (most recent call last):"):
            if len(self._tracebacks) < _MAX_OPEN_TRACEBACKS:
                self._tracebacks[source] = deque(maxlen=_MAX_FRAMES)
        elif source in self._tracebacks and (frame := _FRAME.fullmatch(text)):
            self._tracebacks[source].append((frame[1], frame[3], int(frame[2])))
        elif self._tracebacks.get(source) and (error := _EXCEPTION.fullmatch(text)):
            frames = list(self._tracebacks.pop(source))
            rank = self._summarised if text.startswith(" ") else rank
            self._add_raised(rank, Raised(name=error[1], message=error[2] or "", frames=frames))
        elif text.startswith(_CHAINED):
            self._chained.add(rank)
        elif "ProcessGroupNCCL" in text or "WorkNCCL" in text:
            named = _WATCHDOGS_RANK.search(text)
            self._add_watchdogs(int(named[1]) if rank is None and named else rank, text)
        elif "out of memory" in text and (error := _OUT_OF_MEMORY.search(text)):
            bare = Raised(name="OutOfMemoryError", message=error[0], frames=[])
            own = self.ranks[rank]
            if not own.memory_error or own.memory_error.message != bare.message:
                own.memory_error = bare
        else:
            self._add_summary(text)

    def _add_raised(self, rank: int | None, raised: Raised) -> None:
        if raised.name in _LAUNCHERS_OWN:
            return
        own = self.ranks[rank]
        if rank in self._chained and own.raised:
            raised.context = own.raised.context or own.raised
        else:
            own.position = next(self._positions)
        self._chained.discard(rank)
        own.raised = raised
        if _OUT_OF_MEMORY.search(raised.message):
            own.memory_error = raised

    def _add_watchdogs(self, rank: int | None, text: str) -> None:
        if rank is None:
            return
        own, group = self.ranks[rank], _GROUP.search(text)
        if work := _WORK.search(text):
            own.work = Work(int(work[1]), work[2], int(work[3]) / 1000, "timing out" in text)
        if group and (counts := _COUNTS.search(text)):
            own.counts[group[1]] = int(counts[1]), int(counts[2])
            own.failed_group = own.failed_group if "dump signal" in text else group[1]
        if not own.raised and (error := _WATCHDOGS_ERROR.search(text)):
            self._add_raised(rank, Raised(name="RuntimeError", message=error[1], frames=[]))

    def _add_summary(self, text: str) -> None:
        if text.startswith("Root Cause (first observed failure)"):
            self._in_root_cause = True
        elif (entry := _SUMMARY.match(text)) and entry[1] == "rank":
            self._summarised = abs(int(entry[2]))
            self.ranks[self._summarised].is_root_cause = self._in_root_cause
            self._in_root_cause = False
        elif entry and self._summarised is not None:
            self.ranks[self._summarised].exit_code = int(entry[2])


def is_text(head: bytes) -> bool:
    return bool(head) and "\0" not in decode_text(head[:1024])


def _blocks(path: Path) -> Iterator[str]:
    with open_text(path) as text:
        while block := text.read(_BLOCK):
            yield block + text.readline(_MAX_LINE)
