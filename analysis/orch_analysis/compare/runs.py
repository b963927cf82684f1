"""One run of a side, with whatever a session, a folder of traces or a history knows of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.compare.work import Work, work_of
from orch_analysis.errors import InputError
from orch_analysis.export.timeline import Opener
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.ledger import limits
from orch_analysis.ledger.ledger import HOST_PARTS, Ledger, total
from orch_analysis.read.trace import read_trace
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.schema.compare import Stretch
from orch_analysis.verdict.stretch import stretch_of
from orch_analysis.wording import ms, some_of

Blocks = list[tuple[int, float]]
"""Numbers of consecutive steps, each with their mean ms."""


def history_of(digests: Sequence[RankDigest]) -> RunHistory | None:
    histories = {d.rank: d.history for d in digests if d.history and d.history.segments}
    nodes = {digest.rank: digest.node for digest in digests}
    return RunHistory(histories, nodes, world_size_of(digests)) if histories else None


def world_size_of(digests: Sequence[RankDigest]) -> int | None:
    return max((digest.world_size for digest in digests if digest.world_size), default=None)


class ComparedRun:
    """`traces` opens a rank's trace. Only a few are read, once it is known which ranks changed."""

    def __init__(
        self,
        name: str,
        digests: Sequence[RankDigest] = (),
        traces: Mapping[int, Opener] | None = None,
        stretch: Stretch | None = None,
    ) -> None:
        self.name, self.stretch = name, stretch
        self.digests = {digest.rank: digest for digest in digests}
        self._traces = traces or {}
        self._work: dict[int, Work | None] = {}
        self.world_size = stretch.world_size if stretch else world_size_of(digests)
        self._past = None
        if history := history_of(digests):
            self._past = Past(history)
            self.stretch = stretch_of(history, self._past.steady_steps, self.world_size)

    @property
    def late_change(self) -> str | None:
        """Return a warning if the run ends at a speed that is too new to be judged by itself."""
        if not (self._past and self._past.pace and self.stretch):
            return None
        counts, means_ms = zip(*self.stretch.blocks, strict=True)
        first, late_ms = self._past.present_steps.start, self._past.pace.ms
        change = late_ms / np.average(means_ms, weights=counts) - 1
        if first <= self._past.steady_steps.start or abs(change) < limits.LARGE:
            return None
        return (
            f"From step {first:,}, {self.name} took {ms(late_ms)} a step. That was too brief to "
            "count as its speed, so its earlier steps count too."
        )

    @cached_property
    def ledger(self) -> Ledger | None:
        ledger = Ledger.of(AlignedRanks(list(self.digests.values()))) if self.digests else None
        return ledger if ledger and ledger.has_steps else None

    @cached_property
    def unprofiled(self) -> Blocks:
        if self.stretch:
            recurring_ms = sum(finding.cost_ms or 0 for finding in self.stretch.recurring)
            return [(steps, mean_ms + recurring_ms) for steps, mean_ms in self.stretch.blocks]
        # A session from before the history has the steps just before its capture.
        agent = next((digest.agent for digest in self.digests.values() if digest.agent), None)
        blocks = [
            (1, (end.time_ns - start.time_ns) / 1e6)
            for start, end in pairwise(agent.boundaries if agent else [])
            if agent and limits.WARM_UP_STEPS <= start.step < (agent.lead_in_step or end.step)
            if end.step == start.step + 1 and end.time_ns > start.time_ns and end.cpu_ns is None
        ]
        return blocks if len(blocks) >= limits.MIN_STEPS else []

    @cached_property
    def profiled(self) -> Blocks:
        if self.ledger is None:
            return []
        steps_ms = np.median(self.ledger.time.sum(axis=2), axis=0).tolist()
        return [(1, step_ms) for step_ms in steps_ms if step_ms]

    @property
    def computing(self) -> float:
        """Return the share of a step for which the speed of a host's core sets the pace."""
        if self.stretch:
            return self.stretch.computing
        if (ledger := self.ledger) is None:
            return 1
        host_ms = total(ledger.time, HOST_PARTS).mean(axis=1) * ledger.computing
        return float(np.median(host_ms) / ledger.step_ms)

    def require_steps(self) -> Self:
        if not (self.unprofiled or self.profiled):
            raise InputError(
                f"{self.name} has no steps to compare. It takes a session of a job with the agent, "
                "or traces with steps in them."
            )
        return self

    def work(self, rank: int) -> Work | None:
        if rank not in self._work:
            self._work[rank] = None
            if opener := self._traces.get(rank):
                with opener() as file:
                    trace = read_trace(file, "A trace")
                self._work[rank] = work_of(trace, rank, self.digests[rank].agent)
        return self._work[rank]

    def setup(self) -> dict[str, set[str]]:
        """Return the values that its ranks have for each fact that was recorded."""
        found: dict[str, set[str]] = defaultdict(set)
        for digest in self.digests.values():
            for name, value in digest.setup.items():
                found[name].add(value)
        nodes = self.stretch.nodes if self.stretch else {d.node for d in self.digests.values()}
        if hosts := sorted(filter(None, nodes)):
            found["hosts"].add(some_of(hosts, 8))
        if self.world_size:
            found["world size"].add(str(self.world_size))
        return found
