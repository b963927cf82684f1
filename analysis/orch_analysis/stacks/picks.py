"""Picks from a session's stack samples those that can hold a loss, and names its lines."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from orch_analysis.schema.stacks import (
    MAX_STEPS_KEPT_APART,
    UNTRACED,
    Frame,
    Place,
    Role,
    Stack,
    StackDigest,
)
from orch_analysis.stacks.code import UserCode, activity_of, loader_is_idle
from orch_analysis.stacks.functions import stack_of, weights_of
from orch_analysis.stacks.hints import hint_of
from orch_analysis.stacks.line import Line, Samples, lines_of

# py-spy samples at random moments and each sample lasts until the next, which doubles the variance.
_SPREAD = 2
_AT_WORK = ("", "read_loops")
_WAITS = ("waiting", "synchronization")
# A line with no sample where it would have had this many did not run there.
_MISSED_SAMPLES = 4


class Pick(NamedTuple):
    """A rank's samples in some of its steps, or in all of them."""

    digest: StackDigest
    steps: Collection[int] | None = None


class Contrast:
    """The samples of the ranks and steps that lose time, beside those of their healthy peers.

    Where steps are not known, a second counts as one.
    """

    def __init__(self, culprits: Sequence[Pick], peers: Sequence[Pick] = ()) -> None:
        self._culprits, self._peers = culprits, peers
        digests = [pick.digest for pick in (*culprits, *peers)]
        self._by_step = all(digest.steps for digest in digests)
        code = UserCode(stack_of(d, frames) for d in digests for frames in d.stacks)

        @cache
        def place_of(stack: Stack) -> Place:
            frame, leaf = code.reported_frame(stack), stack[-1].location
            return Place(activity_of(stack), frame, hint=hint_of(stack), leaf=leaf)

        self._place_of = place_of

    def in_activity(
        self, activity: str | None, lost_ms: float = 0, waited_ms: float = 0
    ) -> list[Line]:
        """Return the lines among the stacks with that activity, or with None among all that work.

        `waited_ms` is how much longer than their peers the culprits wait for collectives.
        """
        waiting = self._waiting_lines()

        def is_wanted(place: Place) -> bool:
            return place.activity == activity if activity else place.activity != "communication"

        slow = self._samples(self._culprits).where(
            lambda p: is_wanted(p) and p.frame not in waiting
        )
        usual = self._samples(self._peers).where(is_wanted)
        # Samples cannot tell DDP's waiting from the work of backward.
        calls = [p for p in slow.counts if (p.leaf or "").endswith(" in _engine_run_backward")]
        if calls and waited_ms > 0 and self._by_step:
            waits = Samples({max(calls, key=slow.counts.__getitem__): waited_ms * usual.per_ms}, 0)
            usual = Samples.pooled([usual, waits])
        return lines_of(slow, usual, lost_ms * self._by_step)

    def in_loading(self, lost_ms: float = 0) -> list[Line]:
        """Return the lines in the loader's workers, or else in the rank's calls to it."""
        slow, usual = (self._samples(side, "loader") for side in (self._culprits, self._peers))
        # Where workers load, the training thread's time is only a wait for them.
        has_workers = any(pick.digest.loader_count for pick in self._culprits)
        return (
            [line._replace(role="loader") for line in lines_of(slow, usual)]
            or self.in_activity("data_loading", 0 if has_workers else lost_ms)
            or self.in_activity("python")
        )

    def during(self, label: str) -> list[Line]:
        """Return the line that holds most of the moments with that label.

        A sample's time is uncertain by a period, so the lines on either side get some of them.
        """
        return _majority(self._samples(self._culprits, labels=[label]))

    def with_hint(self, hint: str) -> list[Line]:
        """Return the line that holds most of the samples with that hint."""
        return _majority(self._samples(self._culprits).where(lambda place: place.hint == hint))

    def launching(self) -> list[Line]:
        """Return a line that itself runs most of what the host launches before backward."""
        waiting = self._waiting_lines()
        samples = self._samples(self._culprits).where(
            lambda place: place.activity in ("forward", "python") and place.frame not in waiting
        )
        return [line for line in _majority(samples) if line.hint != "module"]

    def _waiting_lines(self) -> set[Frame | None]:
        """Return the lines on which the host waits for its GPU, or that no traced step ran."""
        if not any(part.label for pick in self._culprits for part in pick.digest.slices):
            return set()
        working, waiting, before = (
            self._samples(self._culprits, labels=labels).by(lambda place: place.frame)
            for labels in (_AT_WORK, _WAITS, [UNTRACED])
        )
        share = (sum(working.values()) + sum(waiting.values())) / (sum(before.values()) or 1)
        absent = {f for f, n in before.items() if not working[f] and n * share >= _MISSED_SAMPLES}
        return absent | {frame for frame, count in waiting.items() if count > working[frame]}

    def _samples(
        self, picks: Sequence[Pick], role: Role = "rank", labels: Collection[str] | None = None
    ) -> Samples:
        return Samples.pooled(self._of_rank(pick, role, labels) for pick in picks)

    def _of_rank(self, pick: Pick, role: Role, labels: Collection[str] | None) -> Samples:
        digest, steps = pick
        if not self._by_step:
            steps, length = None, weights_of(digest).total() / 1e9
        elif steps is None:
            length = len(digest.steps)
        else:
            length = len(set(steps).intersection(digest.steps[-MAX_STEPS_KEPT_APART:]))
        counts: dict[Place, float] = defaultdict(float)
        for stack, time_ns in weights_of(digest, role, steps, labels).items():
            if role == "rank" or not loader_is_idle(stack):
                counts[self._place_of(stack)] += time_ns * digest.rate_hz / 1e9
        return Samples(counts, length * digest.rate_hz / 1000, _SPREAD)


def _majority(samples: Samples) -> list[Line]:
    return [line for line in lines_of(samples._replace(spread=1))[:1] if line.share > 0.5]
