"""The kind of session that records a window of a running job on all its nodes."""

import logging
import random
from collections.abc import Callable

from orch.errors import OrchError
from orch.sessions import window
from orch.sessions.cluster import CALL_TIMEOUT_S, Args, T
from orch.sessions.hang import WatchingRun
from orch.sessions.inject import Injection
from orch.sessions.merge import add_outcomes
from orch.sessions.queue import Context
from orch.sessions.runs import Selection, by_node
from orch_analysis.hang.diagnose import diagnose
from orch_analysis.wording import format_ranks
from orch_storage.manifest import Manifest, RankResult
from orch_workers.agent_link import AgentStatus
from orch_workers.capture.rank import NO_STEPS
from orch_workers.capture.task import NodeProgress, NodeTask
from orch_workers.worker import Worker

log = logging.getLogger(__name__)

Agents = dict[int, AgentStatus]

_QUEUE_TIMEOUT_S = 900
_DELIVERY_TIMEOUT_S = 900
_CANCEL_TIMEOUT_S = 7
_POLL_S = 0.2
# Over all nodes. A node that has finished answers at once, so this delays only what is shown.
_POLLS_PER_S = 500
# How far ahead ranks are armed, on each try. Arming fails if a rank gets there first.
_MARGINS_S = (0.05, 0.4, 2.5, 10)
_WAIT_BEFORE_COUNTING_FORWARDS_S = 1


class ProfileRun(WatchingRun):
    """A node that fails is dropped with its reason, and the rest go on."""

    def __init__(self, context: Context, manifest: Manifest, selection: Selection) -> None:
        super().__init__(context, manifest, selection)
        manifest.ranks = _expected_ranks(selection)
        self._prepared_nodes: list[str] = []
        self._prepared_agents: Agents = {}
        self._armed_nodes: set[str] = set()
        self._lost_nodes: dict[str, str] = {}
        self._may_be_hung = False
        self._injection_warnings: list[str] = []

    @property
    def nodes(self) -> list[str]:
        return [node for node in self._prepared_nodes if node not in self._lost_nodes]

    @property
    def _has_roles(self) -> bool:
        return len(self._selection.run.roles) > 1

    def _record(self) -> None:
        self._wait_for_start()
        if self.spec.inject:
            self._inject()
        limit_s = self._open_window()
        # While the window is open, so that a job that is only slow is not kept waiting.
        if self._may_be_hung:
            self._check_for_hang()
        self._follow(limit_s)
        if self._armed_nodes and any(NO_STEPS in (r.reason or "") for r in self.manifest.ranks):
            self._check_for_hang()

    def _release(self) -> None:
        self._call(Worker.cancel, timeout_s=_CANCEL_TIMEOUT_S)

    def _inject(self) -> None:
        """Give the ranks the agent. It holds them meanwhile, so that no other session does."""

        def report(detail: str) -> None:
            self._sleep(0)
            self._enter("running", detail)

        self._take_ranks()
        injection = Injection(self._cluster, self._clock, self._selection, self.spec, report)
        injection.run()
        self._injection_warnings = injection.warnings
        self.manifest.injection_pauses_ms = injection.pauses_ms
        if injection.pauses_ms:
            self.spec = self.spec.model_copy(update={"run": injection.run_id})
            self._select_again()

    def _open_window(self) -> float:
        """Start recording on every node. Returns the longest that the window can stay open."""
        for margin_s in _MARGINS_S:
            stepping = self._stepping_agents(self._take_ranks())
            asked_s = self._clock.monotonic_s()
            started = _by_rank(self._call(Worker.start_samplers))
            if not stepping:
                has_parts = any(one.part for one in self._selection.ranks.values())
                usual_s = window.ROLES_DURATION_S if has_parts else window.DEFAULT_DURATION_S
                timed_s = self.spec.duration_s or usual_s
                self._call(Worker.open, timed_s)
                return timed_s
            fresh = {rank: a for rank, a in started.items() if rank in stepping and a.step_s}
            # The first node's answer has aged while the last was awaited, and arming takes as long.
            delay_s = 2 * (self._clock.monotonic_s() - asked_s) if len(self.nodes) > 1 else 0
            if limit_s := self._arm(fresh or stepping, margin_s + delay_s):
                return limit_s
            self._release()
            if (step := self.spec.start_step) is not None:
                raise OrchError(f"The job passed step {step} too soon to record it.")
        raise OrchError("The ranks could not be armed in time. Try again, or use --samplers pyspy.")

    def _take_ranks(self) -> Agents:
        """Wait until this session holds all of its ranks, and return their agents' states."""
        deadline_s = self._clock.monotonic_s() + _QUEUE_TIMEOUT_S
        while busy := self._context.waiting_for(self) or self._prepare():
            if self._clock.monotonic_s() > deadline_s:
                raise OrchError(f"After {_QUEUE_TIMEOUT_S} s, {busy}. Stop that one and try again.")
            self._enter("queued", busy)
            # At random, so that two sessions do not keep taking half of the ranks each.
            self._sleep(random.uniform(0.2, 0.6))
            self._select_again()
        run = self._selection.run
        self.manifest.run, self.manifest.warnings = run.id, self._injection_warnings + run.warnings
        self.manifest.ranks = _expected_ranks(self._selection)
        self._enter("running")
        return self._prepared_agents

    def _prepare(self) -> str | None:
        """Lock every rank. If one is busy, lock none and say which."""
        tasks = {
            node: (
                NodeTask(
                    session_id=self.manifest.id,
                    store_url=self._archive.store.url,
                    prefix=self.manifest.prefix,
                    spec=self.spec,
                    ranks=ranks,
                ),
            )
            for node, ranks in by_node(self._selection.ranks).items()
        }
        replies = self._cluster.call_each(Worker.prepare, tasks)
        self._prepared_agents = _by_rank(replies.values)
        self._prepared_nodes, self._lost_nodes = list(tasks), replies.errors
        if replies.busy:
            self._release()
        return next(iter(replies.busy.values()), None)

    def _stepping_agents(self, agents: Agents) -> Agents:
        """Return the ranks to arm, after a short wait for those that are not making steps."""
        agents = self._of_leaders(agents)
        if not self.spec.in_process_samplers and (
            self.spec.duration_s or self.spec.names_processes
        ):
            self._may_be_hung = bool(agents) and all(map(window.has_stopped, agents.values()))
            return {}
        began_s = self._clock.monotonic_s()
        while True:
            waited_s = self._clock.monotonic_s() - began_s
            stepping = {
                rank: agent
                for rank, agent in agents.items()
                if window.is_stepping(agent, has_roles=self._has_roles)
            }
            is_idle = self._selection.run.serves
            settled = all(
                r in stepping or (window.has_stopped(a) and not is_idle) for r, a in agents.items()
            )
            if settled or waited_s > window.patience_s(agents.values()):
                break
            self._enter("running", "waiting for the job to make steps")
            self._sleep(_POLL_S)
            count_forwards = waited_s > _WAIT_BEFORE_COUNTING_FORWARDS_S
            agents = self._of_leaders(_by_rank(self._call(Worker.agents, count_forwards)))
        self._enter("running")
        self._warn_of_no_steps(is_stalled=bool(agents) and not stepping)
        return stepping

    def _of_leaders(self, agents: Agents) -> Agents:
        leaders = self._selection.run.leaders
        return {rank: agent for rank, agent in agents.items() if rank in leaders}

    def _warn_of_no_steps(self, *, is_stalled: bool) -> None:
        processes = self._selection.ranks.values()
        has_agent = any(process.has_agent for process in processes)
        # A single process with no agent may be anything, and need not be making steps at all.
        self._may_be_hung = is_stalled or (not has_agent and len(processes) > 1)
        if not has_agent and not self._selection.run.mismatch:
            start = f"start it with `orch run --job {self.manifest.job} -- COMMAND`"
            may_inject = not (self.spec.inject or self.spec.names_processes)
            self.manifest.warnings.append(
                "The job has no agent, so this covers a time window and has no torch trace. For "
                f"steps and traces, {'add --inject, or ' * may_inject}{start}."
            )
        elif is_stalled and not self._selection.run.serves:
            self.manifest.warnings.append(self._no_steps_warning)

    def _check_for_hang(self) -> None:
        """Store what the ranks are doing if the job is hung. The merge makes that the verdict."""
        check = self._check()
        if diagnose(check).summary.findings:
            self._store_check(check)
            advice = self._no_steps_warning
            self.manifest.warnings = [text for text in self.manifest.warnings if text != advice]

    @property
    def _no_steps_warning(self) -> str:
        return f"The job is making no steps. `orch hang --job {self.manifest.job}` says why."

    def _arm(self, agents: Agents, margin_s: float) -> float | None:
        """Open a window of steps, and return its deadline. None if a rank got there first."""
        steps, renumbered = window.plan_window(
            self.spec, agents, margin_s, has_roles=self._has_roles
        )
        if not all(self._call(Worker.arm, steps).values()):
            return None
        armed = format_ranks(steps.offsets)
        log.info("session %s ranks %s step %d: armed", self.manifest.id, armed, steps.first_step)
        if renumbered:
            self.manifest.warnings.append(
                f"Ranks {format_ranks(renumbered)} are far behind and share no collective with the "
                "others. They recorded their own next steps, under the others' numbers."
            )
        self._armed_nodes = {self._selection.ranks[rank].node for rank in steps.offsets}
        self.progress.steps = steps.steps
        return steps.deadline_s

    def _follow(self, limit_s: float) -> None:
        """Poll the nodes until each has delivered or is lost."""
        deadline_s = self._clock.monotonic_s() + limit_s + _DELIVERY_TIMEOUT_S
        seen: dict[str, NodeProgress] = {}
        while waiting := [n for n in self.nodes if n not in seen or seen[n].outcome is None]:
            self._sleep(0)
            if self._clock.monotonic_s() > deadline_s:
                self._lost_nodes |= {n: f"the worker on {n} did not finish" for n in waiting}
                break
            seen |= self._call(
                Worker.progress, max(_POLL_S, len(waiting) / _POLLS_PER_S), nodes=waiting
            )
            ranks = (rank for node in seen.values() for rank in node.ranks)
            self.progress.ranks = sorted(ranks, key=lambda rank: rank.rank)
            still_open = [node for node in self.nodes if not seen[node].window_closed]
            steps_are_over = self._armed_nodes and not self._armed_nodes & set(still_open)
            if self._stopping.is_set() or steps_are_over:
                self._call(Worker.stop, nodes=still_open)
        self._note_results(seen)

    def _note_results(self, seen: dict[str, NodeProgress]) -> None:
        reasons = self._lost_nodes | {
            node: f"not uploaded yet: {done.upload_error}"
            for node, done in seen.items()
            if done.upload_error
        }
        for rank in self.manifest.ranks:
            if why := reasons.get(rank.node or ""):
                rank.reason = why
                log.warning("session %s rank %d: %s", self.manifest.id, rank.rank, why)
        outcomes = [done.outcome for node, done in seen.items() if node not in reasons]
        add_outcomes(self.manifest, [outcome for outcome in outcomes if outcome])

    def _call(
        self,
        method: Callable[[Worker, str, *Args], T],
        *args: *Args,
        nodes: list[str] | None = None,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> dict[str, T]:
        """Call a worker's method for this session, and drop the nodes on which it fails."""
        calls = dict.fromkeys(self.nodes if nodes is None else nodes, (self.manifest.id, *args))
        replies = self._cluster.call_each(method, calls, timeout_s)
        self._lost_nodes |= replies.errors
        return replies.values


def _by_rank(replies: dict[str, dict[int, AgentStatus | None]]) -> Agents:
    return {rank: agent for reply in replies.values() for rank, agent in reply.items() if agent}


def _expected_ranks(selection: Selection) -> list[RankResult]:
    """Return every selected rank, as missing until its node reports."""
    found = [
        RankResult(
            rank=rank,
            node=process.node,
            pod=process.pod,
            pid=process.pid,
            reason="its node did not report",
        )
        for rank, process in selection.ranks.items()
    ]
    reason = "no worker found its process: it has exited, or its node has no worker"
    missing = [RankResult(rank=rank, reason=reason) for rank in selection.missing]
    return sorted(found + missing, key=lambda result: result.rank)
