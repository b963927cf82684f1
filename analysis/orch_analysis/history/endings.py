"""Tells from how its ranks ended whether a run finished, was stopped, hung or crashed.

When one rank dies the others follow: their collectives fail, or the launcher stops them. So only
the first ending says anything about the cause. When one hangs, it is the last to go.
"""

import signal
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from orch_analysis.hang.diagnose import diagnose
from orch_analysis.hang.failures import is_lost_peer, is_timeout, own_error, signal_name, stack_of
from orch_analysis.hang.hardware import with_hardware
from orch_analysis.history.crash import crash_of, silence_of
from orch_analysis.history.run import moment
from orch_analysis.memory.causes import UNKNOWN
from orch_analysis.memory.verdict import of_endings
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import HangCheck, RankSnapshot, ThreadSnapshot
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.watch import Ending, How
from orch_analysis.wording import capitalised, duration, name_ranks

STOP_GRACE_S = 35
"""How long the other ranks may outlive one that was asked to stop. Launchers allow 30 s."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A shell, and many a signal handler, exits with 128 plus the signal.
_STOP_CODES = {code for number in _STOP_SIGNALS for code in (-number, 128 + number)}
# Ends that are this close are noticed in either order, so the graver one is taken to be first.
_HEAD_STARTS_NS = {"failed": 200_000_000, "killed": 100_000_000, "vanished": 50_000_000}
_STOPPED_TOGETHER_NS = 20_000_000
# For a rank whose own timeout is not known. Frameworks set as little as 100 s.
_SHORTEST_TIMEOUT_S = 60
# A job that is stopped after standing still for this long is looked at for a hang.
_LONG_STILL_S = 30


class Outcome(NamedTuple):
    kind: Literal["finished", "stopped", "failed", "unknown"]
    sentence: str
    findings: list[Finding] = []  # noqa: RUF012
    """If it failed, the first says why."""
    memory: GpuMemory | None = None
    """What filled the GPUs, if it crashed for lack of their memory."""

    @property
    def crash(self) -> Finding | None:
        return self.findings[0] if self.kind == "failed" else None


def how_ended(ending: Ending) -> How:
    code, pulse = ending.exit_code, ending.pulse
    is_exiting = bool(pulse and pulse.is_exiting)
    if pulse and pulse.raised and code != 0:
        if own_error(pulse.raised):
            return "failed"
        return "stopped" if pulse.raised.name == "KeyboardInterrupt" else "followed"
    if code in _STOP_CODES:
        return "stopped"
    if code == 0:
        return "finished"
    # A signal after Python's exit handlers comes from a library's teardown, and hides the status.
    if is_exiting and (code or 0) <= 0:
        return "left"
    if code in (None, -signal.SIGKILL):
        return "failed" if ending.was_out_of_memory else "killed" if code else "vanished"
    if _has_timed_out(ending):
        return "followed"
    # Ray ends its actors with `os._exit`.
    return "killed" if ending.is_actor and (code or 0) > 0 and not is_exiting else "failed"


def outcome(
    endings: Mapping[int, Ending], nodes: Mapping[int, str], running: Collection[int] = ()
) -> Outcome:
    """Judge a run of which some rank has ended. `running` outlived those by the grace period."""
    endings = _that_matter(endings)
    step = max((e.pulse.step for e in endings.values() if e.pulse), default=0)
    last = f"{moment(max(e.time_ns for e in endings.values())):%Y-%m-%d %H:%M:%S} UTC"
    hows = {rank: how_ended(ending) for rank, ending in endings.items() if ending.was_seen}
    if not hows:
        sentence = f"It ended unseen, after step {step:,} and at {last} or later."
        return Outcome("unknown", sentence, _hang_before_a_stop(endings))
    first = _first_to_go(endings, hows)
    if hows[first] == "followed":
        if _has_timed_out(endings[first]) and (hang := _hang(endings, first)):
            return _failure(f"It hung until its timeout. {hang.title}", hang, endings, nodes)
        crash = silence_of(first, endings, hows)
        return _failure(f"It crashed. {crash.title}", crash, endings, nodes)
    if _is_crash(first, endings, hows, nodes, running):
        crash = crash_of(first, endings, hows, running)
        return _failure(f"It crashed. {crash.title}", crash, endings, nodes)
    kinds = set(hows.values())
    if kinds == {"finished"}:
        return Outcome("finished", f"It finished at step {step:,}, at {last}.")
    if kinds <= {"finished", "left", "vanished"}:
        odd = [rank for rank in hows if hows[rank] != "finished"]
        code = endings[odd[0]].exit_code
        why = f"met {signal_name(code)} while shutting down" if code else "gave no exit status"
        sentence = f"It ended at step {step:,}, at {last}. {capitalised(name_ranks(odd))} {why}"
        return Outcome("unknown", f"{sentence}, so whether it succeeded is unknown.")
    return Outcome(
        "stopped", f"It was stopped at step {step:,}, at {last}.", _hang_before_a_stop(endings)
    )


def _that_matter(endings: Mapping[int, Ending]) -> Mapping[int, Ending]:
    """Leave out the helpers of other ranks, unless one of those failed and may have lost them."""
    ranks = {rank: one for rank, one in endings.items() if not one.is_helper}
    if not ranks or all(how_ended(one) in ("finished", "left") for one in ranks.values()):
        return ranks or endings
    graver = ("failed", "killed", "vanished")
    return {r: one for r, one in endings.items() if r in ranks or how_ended(one) in graver}


def _failure(
    sentence: str, first: Finding, endings: Mapping[int, Ending], nodes: Mapping[int, str]
) -> Outcome:
    errors = {nodes[rank]: one.hardware for rank, one in endings.items() if one.hardware}
    findings = with_hardware(first, errors, nodes)
    memory = (
        of_endings(endings) if any(endings[r].memory for r in first.ranks if r in endings) else None
    )
    causes = [one for one in memory.findings if one.cause != UNKNOWN] if memory else []
    if cause := next((one for one in causes if set(one.ranks) & set(first.ranks)), None):
        first.evidence.insert(0, cause.title)
        first.advice, first.bytes = cause.advice, cause.bytes
    return Outcome("failed", sentence, findings + causes, memory)


def _has_timed_out(ending: Ending) -> bool:
    """Return whether it gave up on a collective. NCCL's watchdog aborts it, with no exception."""
    if (pulse := ending.pulse) is None:
        return False
    waited = ending.still_s >= 0.9 * (pulse.timeout_s or _SHORTEST_TIMEOUT_S)
    if raised := pulse.raised:
        return is_timeout(raised) or (waited and is_lost_peer(raised))
    return waited and ending.exit_code == -signal.SIGABRT


def _first_to_go(endings: Mapping[int, Ending], hows: Mapping[int, How]) -> int:
    def time_ns(rank: int) -> int:
        # NCCL also aborts a rank whose peer has gone.
        is_abort = endings[rank].exit_code == -signal.SIGABRT and hows[rank] == "failed"
        return endings[rank].time_ns - _HEAD_STARTS_NS.get(hows[rank], 0) * (not is_abort)

    followers = sorted((r for r in hows if hows[r] == "followed"), key=time_ns)
    timed_out = [rank for rank in followers[:1] if _has_timed_out(endings[rank])]
    # What comes after a follower's end is the launcher's doing, unless the rank itself failed.
    until_ns = time_ns(followers[0]) if followers else float("inf")
    late = ("stopped", "killed", "vanished") if timed_out else ("stopped",)
    going = [
        r for r in hows if hows[r] != "followed" and (hows[r] not in late or time_ns(r) <= until_ns)
    ]
    # A rank may finish while another still has work to fail at.
    first = min(going, key=lambda r: (hows[r] in ("finished", "left"), time_ns(r)), default=None)
    if first is None or (
        timed_out and time_ns(first) > until_ns and not _own_error(endings[first])
    ):
        return followers[0]
    if hows[first] == "failed" and endings[first].was_out_of_memory:
        # A cgroup can kill all of its processes for the sake of one.
        killed = (rank for rank in hows if endings[rank].was_out_of_memory)
        return max(killed, key=lambda rank: endings[rank].host_bytes)
    left = [r for r in going if hows[r] in ("finished", "left") and time_ns(r) < time_ns(first)]
    return min(left, key=time_ns) if left and hows[first] == "stopped" else first


def _own_error(ending: Ending) -> bool:
    return bool(ending.pulse and own_error(ending.pulse.raised))


def _is_crash(
    first: int,
    endings: Mapping[int, Ending],
    hows: Mapping[int, How],
    nodes: Mapping[int, str],
    running: Collection[int],
) -> bool:
    followers = [rank for rank, how in hows.items() if how == "followed"]
    stopped_ns = [endings[rank].time_ns for rank, how in hows.items() if how == "stopped"]
    # A launcher stops its other ranks once it has seen one fail.
    took_others = (
        bool(stopped_ns) and min(stopped_ns) > endings[first].time_ns + _STOPPED_TOGETHER_NS
    )
    match hows[first]:
        case "failed":
            return True
        case "finished":
            return bool(followers)
        case "left" | "vanished" if took_others:
            return True
        case "stopped":
            # Nodes are stopped seconds apart, but a launcher stops its own ranks at once.
            return bool(running) or any(nodes[rank] == nodes[first] for rank in followers)
        case "killed" if endings[first].had_launcher and not (running or followers):
            codes = {endings[rank].exit_code for rank in hows}
            return codes != {endings[first].exit_code} or (
                len(hows) == 1 and not endings[first].is_actor
            )
    return bool(running or followers)


def _hang(endings: Mapping[int, Ending], waiter: int | None = None) -> Finding | None:
    """Return the hang that the snapshots from before the end show, or else the last stacks."""
    looks = [[own.looks[at] for own in endings.values() if own.looks] for at in (0, -1)]
    if len(looks[0]) < len(endings):
        looks = [[_last_seen(rank, own) for rank, own in endings.items()]]
    size = max((own.pulse.world_size or 0 for own in endings.values() if own.pulse), default=0)
    check = HangCheck(world_size=size or None, looks=looks, patience_s=1e-9)
    finding = next((f for f in diagnose(check).summary.findings if f.cause == "hang"), None)
    if finding:
        finding.since_step = min(own.step for own in endings.values())
        finding.confidence = finding.confidence if len(looks) > 1 else "low"
        finding.evidence = [one for one in finding.evidence if not one.startswith("The stall")]
        still = duration(min(own.still_s for own in endings.values()))
        finding.evidence.append(
            f"No step had ended for {still}, since step {finding.since_step:,}."
        )
    if finding and waiter is not None and waiter not in finding.ranks:
        finding.evidence.append(f"Rank {waiter} only gave up first, so a launcher may name it.")
    return finding


def _hang_before_a_stop(endings: Mapping[int, Ending]) -> list[Finding]:
    is_still = all(own.step and own.still_s >= _LONG_STILL_S for own in endings.values())
    return [hang] if is_still and (hang := _hang(endings)) else []


def _last_seen(rank: int, ending: Ending) -> RankSnapshot:
    pulse = ending.pulse
    if pulse is None or not pulse.frames:
        return RankSnapshot(rank=rank)
    thread = ThreadSnapshot(stack=stack_of(pulse.frames))
    return RankSnapshot(rank=rank, step=pulse.step, thread=thread, handling=pulse.handling)
