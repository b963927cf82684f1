"""Turns the snapshots that agents take of GPU memory into verdicts."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from orch_analysis.errors import InputError
from orch_analysis.memory.verdict import verdict_of, verdict_of_text
from orch_analysis.read.memory_error import memory_error
from orch_analysis.read.snapshot import read_snapshot
from orch_analysis.schema.memory import RankVerdict
from orch_analysis.schema.watch import Pulse
from orch_analysis.wording import counted
from orch_workers.agent_link import AgentError, AgentLink
from orch_workers.discovery import RankProcess

WAIT_S = 10
"""How long a rank has to reach the end of a step."""

_RANKS_AT_ONCE = 16
# A rank that ends this soon after an error, with no step between, is taken to have ended by it.
_SOON_NS = 30 * 10**9


class AtError(NamedTuple):
    """A snapshot from an out-of-memory error, with the pulse that told of it."""

    data: bytes
    pulse: Pulse


def read_memories(ranks: dict[int, RankProcess]) -> dict[int, RankVerdict | str]:
    """Return what fills each running rank's GPU, or the reason why that is not known."""
    with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
        return dict(zip(ranks, pool.map(_read, ranks.values()), strict=True))


def verdict_at_end(last: Pulse, kept: AtError | None) -> RankVerdict | None:
    """Return what filled the GPU of a rank that failed, if it did so for lack of memory."""
    error = memory_error(last.raised)
    with suppress(InputError):
        if kept and kept.data and (error or not last.raised):
            snapshot = read_snapshot(kept.data, "Its snapshot", error)
            is_soon = last.time_ns - kept.pulse.time_ns < _SOON_NS
            if snapshot.notes.step == last.step and (error or is_soon):
                return verdict_of(snapshot)
    return verdict_of_text(error)


def _read(process: RankProcess) -> RankVerdict | str:
    try:
        with AgentLink(process.pid) as link:
            data, errors = link.memory(WAIT_S)
        verdict = verdict_of(read_snapshot(data, "Its agent's answer"))
    except (AgentError, InputError) as error:
        return str(error)
    caught = f"It has run out of GPU memory {counted(errors, 'time')}, and went on."
    verdict.warnings += [caught] * bool(errors)
    return verdict
