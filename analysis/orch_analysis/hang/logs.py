"""Names the rank at fault from what a job's log says of its end."""

import signal
from collections import Counter

from orch_analysis.hang.failures import (
    advice_for,
    is_lost_peer,
    own_error,
    raised_evidence,
    signal_name,
)
from orch_analysis.read.logs import Log, RankLog
from orch_analysis.schema.findings import Finding
from orch_analysis.wording import capitalised, duration, name_ranks

# A launcher ends the other ranks with these.
_ASKED_TO_STOP = (0, -signal.SIGTERM, -signal.SIGINT)
_AT_THE_HANG = "Start the job with `orch run`, which takes every rank's stack before the timeout."


def diagnose_log(log: Log) -> Finding | None:
    """Return why the job ended, or None if the log shows no failure."""
    ranks = {rank: own for rank, own in log.ranks.items() if rank is not None}
    finding = (
        _raised(ranks, log.ranks.get(None)) or _timed_out(ranks) or _died(ranks) or _lost(ranks)
    )
    named = [rank for rank, own in ranks.items() if own.is_root_cause]
    if finding and finding.ranks and named and not set(named) & set(finding.ranks):
        finding.evidence.append(f"torchrun names {name_ranks(named)}, which only ended first.")
    return finding


def _finding(cause: str, ranks: list[int], title: str, advice: str, *evidence: str) -> Finding:
    return Finding(
        cause=cause,
        cost_ms=None,
        ranks=sorted(ranks),
        title=title,
        evidence=list(evidence),
        advice=advice,
        confidence="low",
    )


def _raised(ranks: dict[int, RankLog], unnamed: RankLog | None) -> Finding | None:
    """Return the first exception that no peer's end explains."""
    # Where torchrun's summary or the watchdog shows that a rank lived on, it caught its exception.
    lived_on = {r for r, own in ranks.items() if own.work and own.work.timed_out}
    has_other_cause = bool(lived_on) or _has_failed(ranks)
    failed = {
        rank: error
        for rank, own in ranks.items()
        if (error := own_error(own.raised)) and rank not in lived_on and own.exit_code != 0
        if own.exit_code not in _ASKED_TO_STOP or not has_other_cause
    }
    if failed:
        error = failed[min(failed, key=lambda rank: ranks[rank].position)]
        blamed = [rank for rank, own in failed.items() if own.name == error.name]
    elif unnamed and (error := own_error(unnamed.raised)) and not lived_on:
        blamed = [
            rank for rank, own in ranks.items() if own.is_root_cause and (own.exit_code or 0) > 0
        ]
    else:
        return None
    who = capitalised(name_ranks(blamed)) if blamed else "A process"
    location, evidence = raised_evidence(error)
    finding = _finding("crash", blamed, f"{who} raised {error.name}.", advice_for(error), *evidence)
    finding.location = location
    is_fatal = any(ranks[rank].exit_code not in (None, *_ASKED_TO_STOP) for rank in blamed)
    finding.confidence = "high" if is_fatal else "low"
    return finding


def _has_failed(ranks: dict[int, RankLog]) -> bool:
    """Return whether some rank ended with a failure of its own."""
    return any(
        own.exit_code not in (None, *_ASKED_TO_STOP) and not _followed(own)
        for own in ranks.values()
    )


def _followed(own: RankLog) -> bool:
    return bool(own.work or (own.raised and is_lost_peer(own.raised)))


def _timed_out(ranks: dict[int, RankLog]) -> Finding | None:
    """Return the ranks that had not issued the collective on which NCCL's watchdog gave up."""
    waiting = {rank: own for rank, own in ranks.items() if own.work and own.work.timed_out}
    if not waiting:
        return None
    [((group, work), _)] = Counter(
        (own.failed_group, own.work) for own in waiting.values()
    ).most_common(1)
    assert work
    what = f"{work.name} #{work.sequence}"
    issued = {rank: own.counts[group][0] for rank, own in ranks.items() if group in own.counts}
    behind = [rank for rank in issued.keys() - waiting.keys() if issued[rank] < work.sequence]
    silent = [rank for rank in range(max(ranks) + 1) if rank not in waiting and rank not in issued]
    waited = f"{capitalised(name_ranks(waiting))} gave up after {duration(work.timeout_s)}."
    if not (behind or silent):
        title = f"The job timed out in {what}, and the log shows no rank that stayed away."
        return _finding("hang", [], title, f"The log may lack a rank. {_AT_THE_HANG}", waited)
    why = (
        f"{capitalised(name_ranks(behind))} had issued only #{min(issued[r] for r in behind)}."
        if behind
        else f"The log has no timeout of {name_ranks(silent)}."
    )
    title = f"The job timed out waiting for {name_ranks(behind or silent)} in {what}."
    finding = _finding("hang", behind or silent, title, _AT_THE_HANG, waited, why)
    finding.confidence = "high" if behind else "low"
    return finding


def _died(ranks: dict[int, RankLog]) -> Finding | None:
    """Return the ranks that torchrun saw end badly, with nothing to say why."""
    codes = {
        rank: own.exit_code
        for rank, own in ranks.items()
        if own.exit_code and own.exit_code not in _ASKED_TO_STOP and not _followed(own)
    }
    if not codes:
        return None
    code = codes[next((rank for rank in codes if ranks[rank].is_root_cause), min(codes))]
    blamed = [rank for rank in codes if codes[rank] == code]
    was = "were" if blamed[1:] else "was"
    how = f"{was} ended by {signal_name(code)}" if code < 0 else f"exited with status {code}"
    advice = "Check the node's kernel log: SIGKILL often means that the host ran out of memory."
    advice = advice if code == -signal.SIGKILL else "Set PYTHONFAULTHANDLER=1, or use `orch run`."
    return _finding("crash", blamed, f"{capitalised(name_ranks(blamed))} {how}.", advice)


def _lost(ranks: dict[int, RankLog]) -> Finding | None:
    """Return the ranks that the others lost touch with, if all the others say so."""
    followers = [rank for rank, own in ranks.items() if _followed(own)]
    if not followers:
        return None
    messages = (own.raised.message for own in ranks.values() if own.raised)
    cause = "hang" if any("timed out" in message.lower() for message in messages) else "crash"
    rest = [rank for rank in range(max(ranks) + 1) if rank not in followers]
    # A launcher stops the ranks that have yet to fail, so many such ranks point to none.
    blamed = rest if len(rest) <= len(followers) else []
    title = f"{capitalised(name_ranks(followers))} failed in a collective"
    title += (
        f", and {name_ranks(blamed)} did not." if blamed else ", and the log does not show why."
    )
    return _finding(cause, blamed, title, _AT_THE_HANG)
