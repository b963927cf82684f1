"""Gives a running job the agent: checks every rank, tries one, and only then the others."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from orch.sessions.cluster import Args, Cluster, T
from orch.sessions.lifecycle import Clock
from orch.sessions.runs import Selection, by_node, group_runs
from orch_analysis.align.steps import step_offsets
from orch_analysis.schema.records import Boundary
from orch_analysis.wording import ms, name_ranks
from orch_workers.injection.node import Ranks, has_settled
from orch_workers.spec import SessionSpec
from orch_workers.worker import Worker

# Above the sum of a worker's own deadlines, which leave out only the pauses.
_CALL_TIMEOUT_S = 120
_POLL_S = 5
_STEP_TIMEOUT_S = 120


class Injection:
    """One attempt on the selected ranks that have no agent.

    `report` is told what is being waited for, and may raise to end the attempt between two stages.
    """

    def __init__(
        self,
        cluster: Cluster,
        clock: Clock,
        selection: Selection,
        spec: SessionSpec,
        report: Callable[[str], None],
    ) -> None:
        self._cluster, self._clock, self._report = cluster, clock, report
        self._selection, self._max_pause_s = selection, spec.max_pause_s
        self.run_id = selection.run.id
        self.pauses_ms: dict[int, float] = {}
        """The pause of each rank that was given the agent."""
        self.warnings: list[str] = []

    def run(self) -> None:
        ranks = self._selection.ranks.items()
        bare = {rank: one for rank, one in ranks if not (one.has_agent or one.agent_mismatch)}
        if not bare:
            return
        self._report("checking that the ranks can take the agent")
        if self._warn(self._call(Worker.check_injection, bare), "No rank was injected, because of"):
            return
        first = min(bare)
        trial = {first: bare.pop(first)}
        self._report(f"injecting the agent into rank {first}")
        if self._inject(trial) and self._wait_for_steps(trial):
            self._report("injecting the agent into the other ranks")
            self._inject(bare)
            self._agree_on_step_numbers()
        elif bare:
            self.warnings.append("The other ranks were left alone.")
        if self.pauses_ms:
            self._find_again()
            self.warnings.append(
                f"The agent was injected into {name_ranks(self.pauses_ms)}. The longest pause was "
                f"{ms(max(self.pauses_ms.values()))}. The agent stays until the ranks end."
            )

    def _find_again(self) -> None:
        """Note the run's id and the ranks' numbers, which an agent may know better than /proc."""
        before = self._selection.ranks
        pauses_ms = {(before[r].node, before[r].pid): one for r, one in self.pauses_ms.items()}
        found = self._cluster.ask_all(Worker.ranks).values.values()
        for run in group_runs(process for own in found for process in own):
            places = {rank: (one.node, one.pid) for rank, one in run.ranks.items()}
            if own := {rank: pauses_ms[at] for rank, at in places.items() if at in pauses_ms}:
                self.run_id, self.pauses_ms = run.id, own
                return

    def _inject(self, ranks: Ranks) -> bool:
        results = self._call(Worker.inject, ranks, self._max_pause_s)
        self.pauses_ms |= {
            r: round(1000 * s, 3) for r, s in results.items() if isinstance(s, float)
        }
        return not self._warn(results, "The agent could not be injected into")

    def _wait_for_steps(self, ranks: Ranks) -> dict[int, list[Boundary]]:
        """Return the recent steps of the ranks that make them, all read at about one time."""
        most, stepped_s = dict.fromkeys(ranks, 0), self._clock.monotonic_s()
        while True:
            self._report(f"waiting for {name_ranks(ranks)} to make steps")
            results = self._call(Worker.recent_steps, ranks, _POLL_S)
            steps = {rank: some for rank, some in results.items() if not isinstance(some, str)}
            behind = {rank: len(some) for rank, some in steps.items() if not has_settled(some)}
            # A count can fall, since that of forward passes begins anew with each call.
            if gained := {rank: count for rank, count in behind.items() if count > most[rank]}:
                most, stepped_s = most | gained, self._clock.monotonic_s()
            if not behind or self._clock.monotonic_s() > stepped_s + _STEP_TIMEOUT_S:
                break
        results |= dict.fromkeys(behind, f"it made no step in {_STEP_TIMEOUT_S} s")
        self._warn(results, "After the injection, orch saw no steps of")
        return {rank: some for rank, some in steps.items() if rank not in behind}

    def _agree_on_step_numbers(self) -> None:
        """Give the new agents the count of the oldest, since histories are compared by step."""
        ranks = self._selection.run.ranks
        with_agent = {r: one for r, one in ranks.items() if one.agent or r in self.pauses_ms}
        if steps := self._wait_for_steps(with_agent):
            offsets = step_offsets(steps)
            base = min(offsets.values())
            shifts = {
                r: by - base for r, by in offsets.items() if r in self.pauses_ms and by > base
            }
            results = self._call(Worker.renumber, {r: ranks[r] for r in shifts}, shifts)
            self._warn(results, "Steps have other numbers than their peers' on")

    def _call(
        self, method: Callable[[Worker, Ranks, *Args], Mapping[int, T]], ranks: Ranks, *args: *Args
    ) -> dict[int, T | str]:
        """Call the ranks' workers, and return each rank's result or its node's error."""
        nodes = by_node(ranks)
        calls = {node: (own, *args) for node, own in nodes.items()}
        replies = self._cluster.call_each(method, calls, _CALL_TIMEOUT_S + 3 * self._max_pause_s)
        lost = {rank: why for node, why in replies.errors.items() for rank in nodes[node]}
        return lost | {r: one for some in replies.values.values() for r, one in some.items()}

    def _warn(self, results: Mapping[int, object], lead: str) -> bool:
        """Add a warning for each reason among the results, and return whether there was any."""
        by_reason = defaultdict(list)
        for rank, result in results.items():
            if isinstance(result, str):
                by_reason[result].append(rank)
        self.warnings += [f"{lead} {name_ranks(some)}: {why}." for why, some in by_reason.items()]
        return bool(by_reason)
