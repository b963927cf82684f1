"""Puts the digests of one window on common step numbers and a common clock."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from math import ceil

import numpy as np

from orch_analysis.align import operations as ops
from orch_analysis.align.clocks import align_clocks
from orch_analysis.align.pipeline import find_stages
from orch_analysis.align.steps import Alignment
from orch_analysis.reduce.digest import Phase, RankDigest
from orch_analysis.reduce.outline import outline_of
from orch_analysis.schema.metrics import NodeSummary
from orch_analysis.schema.records import BusyProcess
from orch_analysis.spans import Floats, Ints, covered_ns

# Waiting is reported only if at least this share of the time spent blocked could be matched.
_MIN_MATCHED_SHARE = 0.8
_MIN_RIVAL_CORES = 0.25


class AlignedRanks:
    """All the ranks of one window, with their steps, operations and clocks matched up."""

    def __init__(
        self,
        digests: Sequence[RankDigest],
        nodes: Sequence[NodeSummary] = (),
        others: Sequence[RankDigest] = (),
    ) -> None:
        """`others` have other roles: they share the nodes, and are not compared with these."""
        self.has_other_roles = bool(others)
        ordered = sorted(digests, key=lambda digest: digest.rank)
        self.digests = {digest.rank: digest for digest in ordered}
        self.nodes = {node.node: node for node in nodes}
        self.ranks_on = Counter(digest.node for digest in (*ordered, *others))
        self.world_size = max((d.world_size for d in ordered if d.world_size), default=None)
        self.outlines = {digest.rank: digest.outline or outline_of(digest) for digest in ordered}
        self.alignment = Alignment(ordered, self.outlines)
        self.operations = ops.gather(ordered, self.alignment)
        if not self.alignment.failed:
            ops.infer_groups(self.operations, ordered)
            ops.infer_peers(self.operations, self.world_size or len(ordered))
            ops.match(self.operations)
        self.clocks = align_clocks(self.operations, {d.rank: d.node for d in ordered})
        self.stages = find_stages(self.operations, self.outlines)

    @cached_property
    def is_whole(self) -> bool:
        """Whether every rank of the job has a trace here, as far as can be told."""
        traced = sum(
            bool(d.gpu or d.has("operators")) and not d.lacks_kernels for d in self.digests.values()
        )
        return traced >= (self.world_size or len(self.digests))

    def crowding(self, node: str | None) -> float:
        """Return the longest wait for a core, per unit of work, that the job's ranks explain."""
        cores = self.nodes[node].cpu_count if node in self.nodes else None
        if not cores:
            return float(self.ranks_on[node] > 2)
        unseen = (self.world_size or 0) - len(self.digests) if len(self.nodes) == 1 else 0
        return float(ceil((self.ranks_on[node] + max(unseen, 0)) / cores) - 1)

    def rivals(self, nodes: Collection[str | None]) -> list[BusyProcess]:
        """Return the busy processes on these nodes but for the job's and orch's, busiest first."""
        busiest = [p for name, node in self.nodes.items() if name in nodes for p in node.busiest]
        found = [p for p in busiest if p.owner == "other" and p.cpu_cores >= _MIN_RIVAL_CORES]
        return sorted(found, key=lambda process: -process.cpu_cores)

    def is_hogged(self) -> bool:
        """Return whether a few other processes use a third of the cores.

        A load that is spread over many processes does not count, since there is no one process to
        stop.
        """
        # Ranks that were not profiled would count as other processes.
        rivals = self.rivals(self.nodes) if self.is_whole else []
        cores = sum(node.cpu_count or 0 for node in self.nodes.values())
        return bool(rivals) and sum(rival.cpu_cores for rival in rivals) >= cores / 3

    @cached_property
    def last_arrival(self) -> Ints:
        """For each operation, the row of the member that it waited for."""
        table = self.operations
        return ops.last_arrivals(table.match, table.start_ns, table.end_ns)

    @cached_property
    def _blocked_ns(self) -> tuple[Floats, Floats]:
        """By operation: its blocked time if it is in a common step, and that if it is matched."""
        table, common = self.operations, self.alignment.common or [0]
        blocked = np.maximum(table.blocked_ns, 1.0) * np.isin(table.step, common)
        return blocked, blocked * (table.match != ops.UNMATCHED)

    def matched_share(self, rows: slice) -> float:
        """Return the share of these operations' blocked time that is in matched operations."""
        blocked, matched = self._blocked_ns
        return float(matched[rows].sum() / max(blocked[rows].sum(), 1))

    def is_matched(self, rows: slice = slice(None)) -> bool:
        return self.matched_share(rows) >= _MIN_MATCHED_SHARE

    @cached_property
    def waits_ms(self) -> dict[int, Floats]:
        """The time blocked until other ranks arrived, or NaN, by rank and row of its `Steps`."""
        table, waited_ns, found = self.operations, self._waited_ns(), {}
        for rank, digest in self.digests.items():
            steps = digest.steps
            if steps and steps.phase_ns is not None and self.is_matched(table.rows_of(rank)):
                numbers = self.alignment.numbers[rank].tolist()
                own_ns = [waited_ns.get((rank, number), np.nan) for number in numbers]
                found[rank] = np.minimum(own_ns, steps.phase_ns[:, Phase.COMMUNICATION]) / 1e6
        return found

    def _waited_ns(self) -> dict[tuple[int, int], float]:
        """Return the waiting by rank and step, for the steps that have a matched operation."""
        table = self.operations
        since, until = table.end_ns - table.blocked_ns, table.start_ns[self.last_arrival]
        rows = np.flatnonzero((table.match != ops.UNMATCHED) | (until > since))
        rows, firsts = ops.sorted_groups(rows, table.rank, table.step)
        keys = zip(
            table.rank[rows[firsts]].tolist(), table.step[rows[firsts]].tolist(), strict=True
        )
        return dict(zip(keys, covered_ns(since[rows], until[rows], firsts).tolist(), strict=True))
