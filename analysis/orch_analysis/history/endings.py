"""Tells from how its ranks ended whether a run finished, was stopped, or crashed, and where.

When one rank dies the others follow: their collectives fail, or the launcher stops them. So only
the first ending says anything about the cause.
"""

import re
import signal
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from orch_analysis.history.run import moment
from orch_analysis.memory.causes import UNKNOWN
from orch_analysis.memory.verdict import of_endings
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.stacks import Frame, Stack
from orch_analysis.schema.watch import Ending
from orch_analysis.stacks.code import UserCode, origin
from orch_analysis.wording import byte_size, capitalised, name_ranks

STOP_GRACE_S = 35
"""How long the other ranks may outlive one that was asked to stop. Launchers allow 30 s."""

How = Literal["failed", "killed", "stopped", "vanished", "finished", "followed"]

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A shell, and many a signal handler, exits with 128 plus the signal.
_STOP_CODES = {code for number in _STOP_SIGNALS for code in (-number, 128 + number)}
_LOST_PEER = re.compile(
    r"^Dist(?:Backend|Network|Store)Error|gloo/transport|NCCL (?:error|communicator)"
    r"|Connection (?:closed|reset) by (?:peer|remote)"
)
# Ends that are this close are noticed in either order, so the graver one is taken to be first.
_HEAD_STARTS_NS = {"failed": 200_000_000, "killed": 100_000_000, "vanished": 50_000_000}
_TOGETHER_NS = 1_000_000_000
_FRAMES_SHOWN = 6


class Outcome(NamedTuple):
    sentence: str
    crash: Finding | None = None
    memory: GpuMemory | None = None
    """What filled the GPUs, if it crashed for lack of their memory."""

    @property
    def findings(self) -> list[Finding]:
        causes = [f for f in self.memory.findings if f.cause != UNKNOWN] if self.memory else []
        return [self.crash, *causes] if self.crash else []


def how_ended(ending: Ending) -> How:
    code, pulse = ending.exit_code, ending.pulse
    if pulse and pulse.raised and code != 0:
        if pulse.raised.name == "KeyboardInterrupt":
            return "stopped"
        is_lost = _LOST_PEER.search(f"{pulse.raised.name}: {pulse.raised.message}")
        return "followed" if is_lost else "failed"
    if code in _STOP_CODES:
        return "stopped"
    # A signal after Python's exit handlers comes from a library's teardown, with the work done.
    if code == 0 or (pulse and pulse.is_exiting and (code or 0) <= 0):
        return "finished"
    if code in (None, -signal.SIGKILL):
        return "failed" if ending.was_out_of_memory else "killed" if code else "vanished"
    # With no Python shutdown, a status comes from `os._exit`, which is how Ray ends its actors.
    return "failed" if (code or 0) < 0 or (pulse and pulse.is_exiting) else "killed"


def outcome(
    endings: Mapping[int, Ending], nodes: Mapping[int, str], running: Collection[int] = ()
) -> Outcome:
    """Judge a run of which some rank has ended. `running` outlived those by the grace period."""
    step = max((e.pulse.step for e in endings.values() if e.pulse), default=0)
    last = f"{moment(max(e.time_ns for e in endings.values())):%Y-%m-%d %H:%M:%S} UTC"
    hows = {rank: how_ended(ending) for rank, ending in endings.items() if ending.was_seen}
    if not hows:
        return Outcome(f"It ended unseen, after step {step:,} and before {last}.")
    first = _first_to_go(endings, hows)
    if _is_crash(first, endings, hows, nodes, running):
        crash = _crash(first, endings, hows, running)
        memory = of_endings(endings) if endings[first].memory else None
        if memory and (cause := next((f for f in memory.findings if first in f.ranks), None)):
            crash.evidence.insert(0, cause.title)
            crash.advice, crash.bytes = cause.advice, cause.bytes
        return Outcome(f"It crashed. {crash.title}", crash, memory)
    verb = "finished" if set(hows.values()) <= {"finished", "vanished"} else "was stopped"
    verb = "ended" if set(hows.values()) == {"vanished"} else verb
    return Outcome(f"It {verb} at step {step:,}, at {last}.")


def _first_to_go(endings: Mapping[int, Ending], hows: Mapping[int, How]) -> int:
    def place(rank: int) -> tuple[int, int]:
        # A rank may finish while another still has work to fail at.
        group = {"finished": 1, "followed": 2}.get(hows[rank], 0)
        return group, endings[rank].time_ns - _HEAD_STARTS_NS.get(hows[rank], 0)

    first = min(hows, key=place)
    finished = [r for r in hows if hows[r] == "finished" and place(r)[1] < place(first)[1]]
    if hows[first] == "failed" and endings[first].was_out_of_memory:
        # A cgroup can kill all of its processes for the sake of one.
        killed = (rank for rank in hows if endings[rank].was_out_of_memory)
        return max(killed, key=lambda rank: _host_bytes(endings[rank]))
    return min(finished, key=place) if finished and hows[first] == "stopped" else first


def _is_crash(
    first: int,
    endings: Mapping[int, Ending],
    hows: Mapping[int, How],
    nodes: Mapping[int, str],
    running: Collection[int],
) -> bool:
    followers = [rank for rank, how in hows.items() if how == "followed"]
    match hows[first]:
        case "failed" | "followed":
            return True
        case "finished":
            return bool(followers)
        case "stopped":
            # Nodes are stopped seconds apart, but a launcher stops its own ranks at once.
            return bool(running) or any(nodes[rank] == nodes[first] for rank in followers)
        case "killed" if endings[first].had_launcher and not (running or followers):
            return {endings[rank].exit_code for rank in hows} != {endings[first].exit_code}
    return bool(running or followers)


def _crash(
    first: int, endings: Mapping[int, Ending], hows: Mapping[int, How], running: Collection[int]
) -> Finding:
    ending, how = endings[first], hows[first]
    stack = _stack(ending)
    ranks = [
        rank
        for rank in sorted(hows)
        if _what_happened(endings[rank]) == _what_happened(ending)
        and abs(endings[rank].time_ns - ending.time_ns) < _TOGETHER_NS
        and _step(endings[rank]) == _step(ending)
        and (rank == first or not ending.was_out_of_memory)
    ]
    is_exact = ending.pulse is not None and ending.pulse.is_exiting
    when = f"{'at' if is_exact else 'just after'} step {_step(ending):,}"
    when = when if _step(ending) else "before the first step"
    frame = UserCode([stack]).reported_frame(stack) if how not in ("finished", "followed") else None
    who = "The job" if how == "followed" else capitalised(name_ranks(ranks))
    return Finding(
        cause="crash",
        cost_ms=None,
        ranks=[] if how == "followed" else ranks,
        location=frame and frame.location.replace(frame.file_name, frame.file, 1),
        title=f"{who} {_what_happened(ending, len(ranks) > 1)} {when}.",
        evidence=[*_evidence(ending, stack), *_others(hows, ranks, running)],
        advice=_advice(ending, how),
        confidence="high" if how == "failed" else "low",
        since_step=_step(ending),
    )


def _what_happened(ending: Ending, is_plural: bool = False) -> str:
    how, code, was = how_ended(ending), ending.exit_code, "were" if is_plural else "was"
    if how == "followed":
        return "failed in a collective"
    if ending.pulse and ending.pulse.raised and code != 0:
        return f"raised {ending.pulse.raised.name}"
    if how == "finished":
        return "left the job early,"
    if how == "failed" and code in (None, -signal.SIGKILL):
        return f"{was} killed for lack of memory"
    if code is None:
        return "died"
    names = {number.value: number.name for number in signal.Signals}
    return f"{was} ended by {names.get(-code, -code)}" if code < 0 else f"exited with status {code}"


def _evidence(ending: Ending, stack: Stack) -> list[str]:
    pulse = ending.pulse
    found = [f"It went first, at {moment(ending.time_ns):%H:%M:%S} UTC."]
    if pulse is None:
        return found
    if pulse.raised:
        found.append(f"{pulse.raised.name}: {pulse.raised.message}")
    if stack:
        age_s = max(ending.time_ns - pulse.time_ns, 0) / 1e9
        title = "Its traceback" if pulse.raised else f"Its last stack, from {age_s:.1f} s before"
        frames = ", ".join(frame.location for frame in stack[: -_FRAMES_SHOWN - 1 : -1])
        found.append(f"{title}, innermost first: {frames}.")
    if pulse.host_bytes:
        gpu = f", and {byte_size(pulse.gpu_bytes)} on its GPU" if pulse.gpu_bytes else ""
        found.append(f"It last held {byte_size(pulse.host_bytes)} of host memory{gpu}.")
    if how_ended(ending) in ("killed", "vanished") and ending.was_out_of_memory is False:
        found.append("The kernel killed nothing for lack of memory at that time.")
    return found


def _others(hows: Mapping[int, How], ranks: list[int], running: Collection[int]) -> list[str]:
    others = {
        "then failed in a collective": [r for r in hows if hows[r] == "followed"],
        "ended afterwards": [r for r in hows if hows[r] != "followed"],
        "did not end with it": running,
    }
    return [
        f"{capitalised(name_ranks(rest))} {what}."
        for what, some in others.items()
        if (rest := set(some) - set(ranks))
    ]


def _advice(ending: Ending, how: How) -> str:
    if how == "followed":
        return "No rank on record failed by itself. Check the network, and nodes that went away."
    if how == "finished":
        return "Give every rank the same number of batches, or use DDP's `join()`."
    if how != "failed":
        return "Something outside ended it. Check the scheduler's and the node's logs."
    if ending.pulse and ending.pulse.raised:
        return "Read that rank's log. The other ranks' errors only follow from it."
    if ending.was_out_of_memory:
        return "Raise the memory limit, or use fewer loader workers. `orch history` shows a leak."
    return "Read that rank's log. With PYTHONFAULTHANDLER=1, a fatal signal prints its stack there."


def _stack(ending: Ending) -> Stack:
    pulse = ending.pulse
    frames = [] if pulse is None else pulse.raised.frames if pulse.raised else pulse.frames
    own = (f for f in frames if origin(f[0]).package != "orch_agent")
    return tuple(Frame(function, file, line or None) for file, function, line in own)


def _step(ending: Ending) -> int:
    return ending.pulse.step if ending.pulse else 0


def _host_bytes(ending: Ending) -> int:
    return (ending.pulse.host_bytes if ending.pulse else None) or 0
