"""The probe of process groups, by whose counts of operations the ranks' steps are matched."""

from __future__ import annotations

import weakref
from typing import Any

from orch_agent import torch_compat
from orch_agent.errors import suppress_own
from orch_agent.native import time
from orch_agent.probes.base import Probe, Row, Subject

# A group takes a microsecond to read. Between sessions, two are enough to plan one.
_FOLLOWED_WHEN_IDLE = 2
_SURVEYED_EACH_SECOND = 16


class Sequences(Probe):
    """How many operations the rank has issued in its process groups.

    A session reads every group. Otherwise only the largest that are in use are read, and a survey
    of a few groups a second finds those.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.read_all_until_s = 0.0
        self._sequence: Any = None
        self._unsurveyed: list[tuple[weakref.ref[Any], str]] = []
        self._counts: dict[str, int] = {}
        # Weak references, which keep no destroyed group alive, each with the group's size.
        self._busy: dict[str, tuple[int, weakref.ref[Any]]] = {}
        self._followed: list[tuple[str, weakref.ref[Any]]] | None = None

    def is_due_each_step(self) -> bool:
        return bool(torch_compat.find("group_names"))

    def each_step(self, boundary: Row) -> None:
        if self._followed is None or self.subject.in_session:
            boundary["sequences"] = self.read_all()
            return
        boundary["sequences"] = sequences = {}
        for name, reference in self._followed:
            if (group := reference()) is not None:
                sequences[name] = self._sequence(group)

    def read_all(self) -> dict[str, int]:
        """Return the count of each group that has one. Any thread may call it."""
        groups = tuple((torch_compat.find("group_names") or {}).items())
        return {name: count for group, name in groups if (count := self._count(group)) is not None}

    def is_busy(self, name: str | None) -> bool:
        return name in self._busy

    def each_second(self, reading: Row) -> None:
        if not self._unsurveyed:
            groups = tuple((torch_compat.find("group_names") or {}).items())
            self._unsurveyed = [(weakref.ref(group), name) for group, name in reversed(groups)]
        for _ in range(min(len(self._unsurveyed), _SURVEYED_EACH_SECOND)):
            reference, name = self._unsurveyed.pop()
            group = reference()
            count = 0 if group is None else self._count(group) or 0
            if group is not None and count > self._counts.get(name, 0):
                self._busy[name] = group.size(), reference
            else:
                self._busy.pop(name, None)
            self._counts[name] = count
        # By name among equals, so that all members choose alike.
        largest = sorted(self._busy, key=lambda name: (-self._busy[name][0], name))
        followed = [(name, self._busy[name][1]) for name in largest[:_FOLLOWED_WHEN_IDLE]]
        self._followed = None if time.monotonic() < self.read_all_until_s else followed

    def _count(self, group: Any) -> int | None:
        with suppress_own(Exception):  # Not every backend counts.
            self._sequence = self._sequence or torch_compat.find("group_sequence")
            return int(self._sequence(group))
        return None
