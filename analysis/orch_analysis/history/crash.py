"""Writes the finding for a crash: its title, its evidence and its advice."""

import signal
from collections.abc import Collection, Iterator, Mapping

from orch_analysis.hang import failures
from orch_analysis.history.run import moment
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import Raised
from orch_analysis.schema.watch import Ending, How
from orch_analysis.wording import byte_size, capitalised, name_ranks

_TOGETHER_NS = 1_000_000_000
_NOTABLE_GROWTH_BYTES = 16e6


def crash_of(
    first: int, endings: Mapping[int, Ending], hows: Mapping[int, How], running: Collection[int]
) -> Finding:
    """Return the finding on the rank that went first, and on those that did the same at once."""
    ending, how = endings[first], hows[first]
    ranks = [
        rank
        for rank in sorted(hows)
        if _what_happened(endings[rank], hows[rank]) == _what_happened(ending, how)
        and abs(endings[rank].time_ns - ending.time_ns) < _TOGETHER_NS
        and endings[rank].step == ending.step
        # These also end the ranks that follow one.
        and (
            rank == first or not (ending.was_out_of_memory or how == "stopped" or _is_abort(ending))
        )
    ]
    happened = _what_happened(ending, how, is_plural=len(ranks) > 1)
    location, evidence = _last_doing(ending)
    aborted_too = _is_abort(ending) and sum(map(_is_abort, endings.values())) > 1
    return Finding(
        cause="crash",
        cost_ms=None,
        ranks=ranks,
        location=None if how == "finished" else location,
        title=f"{capitalised(name_ranks(ranks))} {happened} {_when(ending)}.",
        evidence=[
            f"It went first, at {moment(ending.time_ns):%H:%M:%S} UTC.",
            *evidence,
            *_memory(ending, how),
            *_others(hows, ranks, running),
        ],
        advice=_advice(ending, how),
        confidence="high" if how == "failed" and not aborted_too else "low",
        since_step=ending.step,
    )


def silence_of(first: int, endings: Mapping[int, Ending], hows: Mapping[int, How]) -> Finding:
    """Return the finding for ranks that lost a peer whose own end is not on record."""
    ending = endings[first]
    size = (ending.pulse.world_size if ending.pulse else None) or 0
    silent = sorted({*range(size), *endings} - hows.keys())
    title = f"The job failed in a collective {_when(ending)}"
    return Finding(
        cause="crash",
        cost_ms=None,
        ranks=silent,
        title=f"{title}, and no end of {name_ranks(silent)} is on record."
        if silent
        else f"{title}.",
        evidence=[*_last_doing(ending)[1], *_others(hows, [], ())],
        advice="No rank on record failed by itself. Check the network, and nodes that went away.",
        confidence="low",
        since_step=ending.step,
    )


def _error(ending: Ending) -> Raised | None:
    raised = ending.pulse.raised if ending.pulse and ending.exit_code != 0 else None
    return failures.own_error(raised) or raised


def _is_abort(ending: Ending) -> bool:
    return ending.exit_code == -signal.SIGABRT and not _error(ending)


def _when(ending: Ending) -> str:
    is_exact = ending.pulse is not None and (ending.pulse.is_exiting or ending.is_step_exact)
    when = f"{'at' if is_exact else 'just after'} step {ending.step:,}"
    return when if ending.step else "before the first step"


def _what_happened(ending: Ending, how: How, *, is_plural: bool = False) -> str:
    code, was = ending.exit_code, "were" if is_plural else "was"
    if error := _error(ending):
        return f"raised {error.name}"
    if how in ("finished", "left"):
        return "left the job early,"
    if how == "failed" and code in (None, -signal.SIGKILL):
        return f"{was} killed for lack of memory"
    if code is None:
        return "died"
    return (
        f"{was} ended by {failures.signal_name(code)}" if code < 0 else f"exited with status {code}"
    )


def _last_doing(ending: Ending) -> tuple[str | None, list[str]]:
    """Return the user's line on which it ended or was last seen, and sentences about that."""
    if error := _error(ending):
        return failures.raised_evidence(error)
    if not (pulse := ending.pulse) or not (stack := failures.stack_of(pulse.frames)):
        return None, []
    age_s = max(ending.time_ns - (pulse.frames_ns or pulse.time_ns), 0) / 1e9
    evidence = [
        f"Its last stack, from {age_s:.1f} s before, innermost first: {failures.innermost(stack)}."
    ]
    if pulse.handling:
        evidence.append(f"It was handling {failures.described(pulse.handling)}")
    # A stack from an earlier step says nothing about this one.
    is_current = pulse.frames_step in (None, ending.step)
    return failures.location_of(stack) if is_current else None, evidence


def _memory(ending: Ending, how: How) -> Iterator[str]:
    if (pulse := ending.pulse) and pulse.host_bytes:
        gpu = f", and {byte_size(pulse.gpu_bytes)} on its GPU" if pulse.gpu_bytes else ""
        yield f"It last held {byte_size(pulse.host_bytes)} of host memory{gpu}."
        step, size = ending.early_host_bytes or (0, pulse.host_bytes)
        if pulse.host_bytes - size >= _NOTABLE_GROWTH_BYTES:
            yield f"Its host memory had grown from {byte_size(size)} at step {step:,}."
    if how in ("killed", "vanished") and ending.was_out_of_memory is False:
        yield "The kernel killed nothing for lack of memory at that time."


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
    if error := _error(ending):
        return failures.advice_for(error)
    if how == "finished":
        return "Give every rank the same number of batches, or use DDP's `join()`."
    if how == "left" or (how == "failed" and (ending.exit_code or 0) > 0):
        return "Look for `sys.exit` or `os._exit`, in the job or in a library, in that rank's log."
    if how != "failed":
        return "Something outside ended it. Check the scheduler's and the node's logs."
    if ending.was_out_of_memory:
        return "Raise the memory limit, or use fewer loader workers. `orch history` shows a leak."
    return "Read that rank's log. With PYTHONFAULTHANDLER=1, a fatal signal prints its stack there."
