"""Writes the finding for a hang: its title, its evidence and its advice."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orch_analysis.hang.failures import SHM_ADVICE, described, raised_evidence
from orch_analysis.hang.ranks import RankState
from orch_analysis.hang.waits import Blame, Wait
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import DEFAULT_GROUP, Operation
from orch_analysis.stacks.code import UserCode, activity_of, communication_call
from orch_analysis.wording import byte_size, capitalised, name_ranks, ranges

MAX_LINES_OF_A_KIND = 6
_MAX_RANGES = 64

_Line = tuple[Iterable[int], str]
"""A line of evidence, after the ranks that it is about."""

_ADVICE = {
    "stopped": "Resume it with `kill -CONT PID`, and find out what stopped it.",
    "dead": "Read its log, and its node's kernel log for an out-of-memory kill. Then restart.",
    "gil": "Look for a native call or a regular expression on that line that never returns.",
    "device": "Check that rank's GPU (`nvidia-smi`, Xid errors in the kernel log) and its links.",
    "code": "Find out what that line waits for, and give it a timeout.",
    "running": "If that is long work such as a checkpoint, wait. If not, find why it never ends.",
    "dumped": "Read its log from that moment, or run `orch hang --job` while the job hangs.",
    "deadlock": "Make every rank issue the same operations in the same order: look for a branch "
    "on the rank or the data, a swallowed exception, or uneven numbers of batches.",
    "shapes": "Give the tensor the same shape on every rank: pad it, or exchange the sizes first. "
    "A short last batch is the usual cause.",
    "unseen": "Check that the process and its node are up. A rank that died, froze or holds "
    "the GIL can neither answer nor write a dump.",
    "arrived": "Every host has issued it, so either one GPU is stuck in an earlier kernel or the "
    "network has failed, and nothing on record tells which. With TORCH_NCCL_ENABLE_TIMING=1, the "
    "next hang will show whose GPU never began it.",
    "lock": "A build that was killed has left its lock file behind. Delete `lock` in the "
    "extension's build folder, under ~/.cache/torch_extensions by default.",
    "batch": f"A worker that cannot hand a batch over prints an error, and goes on. {SHM_ADVICE}",
    "hidden": "Fix that exception. Clean-up code must not wait for other ranks after an error.",
}


@dataclass
class Explainer:
    states: dict[int, RankState]
    waits: list[Wait]
    code: UserCode
    live: bool

    def finding(self, blame: Blame) -> Finding:
        culprits = [self.states[rank] for rank in blame.ranks]
        direct = [w for w in self.waits if (w.absent | w.unknown).intersection(blame.ranks)]
        direct = direct or [w for w in self.waits if set(w.waiters).intersection(blame.ranks)]
        direct.sort(key=lambda wait: -len(wait.waiters))
        locations = Counter(filter(None, map(self._location, culprits)))
        unseen = [r for r, state in self.states.items() if state.unseen and r not in blame.ranks]
        shapes = self._other_shape(blame, direct)
        evidence = [
            *shapes,
            *_capped(self._conditions(culprits), "stuck in"),
            *_capped(self._chains(direct, blame), "waiting in"),
            *([f"Nothing is known of {name_ranks(unseen)}."] if unseen else []),
        ]
        if stalled_s := max((s.stalled_s for s in self.states.values() if s.stuck), default=0):
            evidence.append(f"The stall has lasted at least {stalled_s:.0f} s.")
        kind = self._fault(culprits[0]) if blame.kind in ("absent", "blocked") else blame.kind
        if hidden := next((state for state in culprits if state.hidden_error), None):
            assert hidden.hidden_error
            where, _ = raised_evidence(hidden.hidden_error)
            kind, locations = "hidden", Counter([where]) if where else locations
            evidence.insert(
                0, f"Rank {hidden.rank} waits while it handles {described(hidden.hidden_error)}"
            )
        # Between two ranks no majority shows which left the common order.
        is_sure = blame.kind == "absent" or (
            blame.kind == "deadlock" and (len(self.states) > 2 or hidden or shapes)
        )
        return Finding(
            cause="hang",
            cost_ms=None,
            ranks=blame.ranks,
            location=locations.most_common(1)[0][0] if locations else None,
            title=self._title(blame, direct, shapes),
            evidence=evidence,
            advice=_ADVICE["shapes" if shapes else kind],
            confidence="high" if is_sure else "low",
        )

    def _title(self, blame: Blame, direct: list[Wait], shapes: list[str]) -> str:
        who = name_ranks(blame.ranks)
        if blame.kind == "blocked" or not direct:
            return f"The job is stuck on {who}."
        what = self._call(direct[0])
        if blame.kind == "arrived":
            return f"The job is stuck in {what}, on {who}, with no rank seen to be absent."
        if shapes:
            return f"{capitalised(who)} entered {what} with a tensor of another shape."
        if blame.kind != "deadlock":
            return f"The job is waiting for {who} in {what}."
        if all(rank in blame.ranks for wait in direct for rank in wait.waiters):
            return f"Deadlock: {who} wait for each other, and nothing shows which is out of order."
        return f"Deadlock: {who} did not enter {what} and went on to wait elsewhere."

    def _other_shape(self, blame: Blame, direct: list[Wait]) -> list[str]:
        """Return a line on who passed which shape, if all are in one operation and disagree."""
        first = direct[0].operation if direct and blame.kind == "deadlock" else None
        if first is None:
            return []
        same = first.group, first.sequence, first.name
        sides = [
            f"{operation.sizes} on {name_ranks(wait.waiters)}"
            for wait in self.waits
            if (operation := wait.operation) and not operation.p2p and operation.sizes
            if (operation.group, operation.sequence, operation.name) == same
        ]
        shapes = "; ".join(sides[:MAX_LINES_OF_A_KIND])
        return [f"The input's shape is {shapes}."] if len(sides) > 1 else []

    def _conditions(self, culprits: list[RankState]) -> Iterator[_Line]:
        alike: dict[str, list[RankState]] = defaultdict(list)
        for state in culprits:
            alike[self._condition(state)].append(state)
        for condition, states in alike.items():
            last = states[0].last
            process = f" (pid {last.pid} on {last.node})" if last and last.pid else ""
            ranks = [state.rank for state in states]
            who = capitalised(name_ranks(ranks))
            yield ranks, f"{who}{process if len(states) == 1 else ''}: {condition}."

    def _fault(self, state: RankState) -> str:
        if state.stopped or state.dead:
            return "stopped" if state.stopped else "dead"
        if state.holds_gil:
            return "gil"
        if state.pending:
            return "device"
        if not state.stack:
            return "dumped"
        if state.has_lost_a_batch:
            return "batch"
        if state.stack[-1].file_name == "file_baton.py":
            return "lock"
        return "running" if state.busy or not (state.stuck or state.stuck_loader) else "code"

    def _condition(self, state: RankState) -> str:
        if state.unseen:
            return unseen_reason(state, live=self.live)
        location = self._location(state)
        at = f" at {location}" if location else ""
        call = communication_call(state.stack)
        match self._fault(state):
            case "stopped":
                return f"stopped by a signal or a debugger{at}"
            case "dead":
                return "its process has exited"
            case "gil":
                return f"holding the GIL{at}{', so its agent cannot answer' * state.silent}"
            case "device":
                done = any(w.passed and state.rank in w.waiters for w in self.waits)
                first = self._operation(state.pending[0], state)
                if done:
                    return f"still in {first}{at}, which other members have finished"
                if (
                    any(s.pending[0].has_started for s in self.states.values() if s.pending)
                    and not state.pending[0].has_started
                ):
                    return f"its GPU has not begun {first}{at}, so it is stuck in an earlier kernel"
                return f"waiting in {first}{at}"
            case "dumped":
                return "no operation under way, so the delay is outside communication"
            case "batch":
                free, size = (state.last and state.last.shm_bytes) or (None, None)
                shm = f". /dev/shm has {byte_size(free)} free of {byte_size(size)}" * bool(size)
                return f"waiting{at} for a batch, while all its loader workers are idle{shm}"
            case "lock":
                return f"polling a lock file{at}, inside FileBaton.wait"
            case _ if state.stuck_loader:
                return f"waiting for a loader worker that is stuck{at}"
            case _ if call:
                return f"waiting in {call.function}{at}"
            case fault:
                leaf = state.stack[-1].location
                inside = f", inside {leaf}" if leaf != location else ""
                return f"{'running' if fault == 'running' else 'blocked'}{at}{inside}"

    def _chains(self, direct: list[Wait], blame: Blame) -> Iterator[_Line]:
        """Yield a line for each rank's first wait, starting with the waits for the culprits."""
        told = set(blame.ranks) if blame.kind in ("absent", "deadlock") else set()
        indirect = [wait for wait in self.waits if wait.absent or wait.unknown]
        indirect.sort(key=lambda wait: -len(wait.waiters))
        for wait in direct + indirect:
            if not told.issuperset(wait.waiters):
                yield set(wait.waiters) - told, self._wait(wait)
                told.update(wait.waiters)
        if rest := {rank for wait in self.waits for rank in wait.waiters} - told:
            who = capitalised(name_ranks(rest))
            yield rest, f"{who}: held up in operations queued behind these."

    def _wait(self, wait: Wait) -> str:
        first = self.states[wait.waiters[0]]
        site = (wait.operation and wait.operation.site) or self._location(first)
        text = f"{capitalised(name_ranks(wait.waiters))}: "
        text += f"{'gave up' if wait.ended else 'waiting'} in {self._call(wait)}"
        text += f" at {site}" if site else ""
        if wait.operation is None:
            return f"{text}. A stack does not show for whom."
        if wait.absent:
            return f"{text}, for {name_ranks(wait.absent)}."
        return f"{text}, perhaps for {name_ranks(wait.unknown)}." if wait.unknown else f"{text}."

    def _call(self, wait: Wait) -> str:
        state = self.states[wait.waiters[0]]
        if wait.operation:
            return self._operation(wait.operation, state)
        if call := communication_call(state.stack):
            return call.function
        return "backward" if activity_of(state.stack) == "backward" else "a native call"

    def _operation(self, operation: Operation, state: RankState) -> str:
        assert state.recorder is not None
        description = state.recorder.groups[operation.group].description
        group = f"group {operation.group}"
        if description == DEFAULT_GROUP:
            group = "the default group"
        elif description not in ("", "undefined"):
            group += f" ({description})"
        number = "" if operation.p2p else f" #{operation.sequence}"
        return f"{operation.name}{number} of {group}"

    def _location(self, state: RankState) -> str | None:
        frame = self.code.deepest(state.stuck_loader) or self.code.deepest(state.stack)
        if frame:
            return frame.location
        return state.pending[0].site if state.pending else None


def unseen_reason(state: RankState, *, live: bool) -> str:
    if state.last is None:
        return "its process has exited, or its node has no worker" if live else "no usable dump"
    return "; ".join(state.last.problems) or "no stack could be read"


def _capped(lines: Iterable[_Line], state: str) -> list[str]:
    """Return the first lines, and one that names the ranks of the rest."""
    every = list(lines)
    texts, rest = [text for _, text in every], every[MAX_LINES_OF_A_KIND:]
    if len(rest) < 2:
        return texts
    ranks = ranges((rank for ranks, _ in rest for rank in ranks), _MAX_RANGES)
    return [*texts[:MAX_LINES_OF_A_KIND], f"Ranks {ranks}: {state} {len(rest)} other places."]
