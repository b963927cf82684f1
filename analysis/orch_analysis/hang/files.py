"""Diagnoses a hang from files: flight-recorder dumps, py-spy's, logs, or stored snapshots."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from orch_analysis.errors import InputError
from orch_analysis.hang.diagnose import diagnose
from orch_analysis.hang.logs import diagnose_log
from orch_analysis.memory.causes import UNKNOWN
from orch_analysis.memory.verdict import joined, verdict_of_text
from orch_analysis.read import pickles, pyspy
from orch_analysis.read.files import MAX_RANK, decode_text, read_head, read_limited, read_record
from orch_analysis.read.logs import Log, is_text
from orch_analysis.read.memory_error import memory_error
from orch_analysis.read.recorder import MAX_BYTES, read_recorder
from orch_analysis.read.trace.ranks import rank_at_end
from orch_analysis.schema.hang import (
    WATCH_RECORD,
    HangCheck,
    RankSnapshot,
    Recorder,
    ThreadSnapshot,
)
from orch_analysis.schema.summary import Summary

# Dumps of one hang are written within minutes of each other's last operation.
SAME_HANG_NS = 3600 * 10**9
_DUMP_KEY = re.compile(r"pg_config|pg_status|collective_seq_id|profiling_name")

_Set = dict[int, Recorder]


def diagnose_files(files: Sequence[Path], named: Collection[Path] = ()) -> Summary:
    """Return the diagnosis. Files that are not dumps are skipped, unless the user `named` them."""
    if watches := [file for file in files if _is_watch(file)]:
        summary = diagnose(_read_check(watches[-1])).summary
        summary.warnings += [f"Left out an older look: {file}" for file in watches[:-1]]
        return summary
    warnings: list[str] = []
    texts = [file for file in files if pyspy.is_dump(read_head(file, 1 << 14))]
    threads = _read_threads(texts, warnings)
    log, logs = Log(), [file for file in files if file not in texts and _is_log(file)]
    for file in logs:
        log.read(file)
    ended = _from_log(log)
    others = [file for file in files if file not in texts and file not in logs]
    recorders = _newest(_read_sets(others, named, warnings), warnings)
    ranks = sorted(recorders.keys() | threads.keys())
    # A rank that crashed writes no dump, and the others' only show that they waited.
    if ended.findings and (not ranks or ended.findings[0].cause == "crash"):
        ended.warnings += warnings
        return ended
    if not ranks:
        where = files[0].name if len(files) == 1 else f"{len(files)} files"
        raise InputError(
            " ".join(warnings[:3])
            or f"No flight-recorder dump, and no log of a failure, in {where}. "
            "Expected one pickle or JSON file per rank, as NCCL writes with "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=1, the text of `py-spy dump`, or the job's log to its end."
        )
    snapshots = [
        RankSnapshot(rank=r, recorder=recorders.get(r), thread=threads.get(r)) for r in ranks
    ]
    summary = diagnose(HangCheck(world_size=ranks[-1] + 1, looks=[snapshots])).summary
    if ended.findings and summary.findings:
        summary.findings[0].evidence += ended.findings[0].evidence
        summary.warnings = warnings
        return summary
    if ended.findings:
        return ended
    verdict = (
        "Dumps show one moment. If the job had not stalled when they were written, these waits "
        "may be ordinary ones."
        if summary.findings
        else "No hang in these dumps: no recorded operation is unfinished."
        if recorders
        else "No hang in these dumps: no rank is seen to wait for another."
    )
    summary.warnings = [verdict, *warnings]
    return summary


def _is_log(path: Path) -> bool:
    head = read_head(path, 1 << 14)
    text = decode_text(head).lstrip()
    is_json = text.startswith("{") and (_DUMP_KEY.search(text) or ".json" in path.name)
    return is_text(head) and not (is_json or head.startswith(pickles.MAGIC))


def _from_log(log: Log) -> Summary:
    ranks = [rank for rank in log.ranks if rank is not None]
    summary = Summary(findings=list(filter(None, [diagnose_log(log)])))
    for finding in summary.findings[:1]:
        errors = {r: memory_error(log.ranks[r].raised) for r in finding.ranks if r in ranks}
        verdicts = {r: found for r, error in errors.items() if (found := verdict_of_text(error))}
        summary.findings += [one for one in joined(verdicts).findings if one.cause != UNKNOWN]
    return summary


def _is_watch(path: Path) -> bool:
    return path.name == WATCH_RECORD and b'"schema_version"' in read_head(path, 100)


def _read_check(path: Path) -> HangCheck:
    check = read_record(path, HangCheck, 8 * MAX_BYTES)
    if not check.looks or (check.world_size or 0) > MAX_RANK:
        raise InputError(f"{path} holds no usable look at a job. Run `orch hang --job` again.")
    return check


def _read_sets(
    files: Sequence[Path], named: Collection[Path], warnings: list[str]
) -> dict[Path, _Set]:
    """Return the dumps, grouped by the pattern of their names. A damaged one becomes a warning."""
    sets: dict[Path, _Set] = defaultdict(dict)
    for file in files:
        head = read_head(file, 1 << 14)
        text, is_pickle = decode_text(head), head.startswith(pickles.MAGIC)
        is_dump = _DUMP_KEY.search(text) and (is_pickle or text.lstrip().startswith("{"))
        could_be = is_pickle and rank_at_end(file) is not None and b"entries" in head
        if not (is_dump or could_be or file in named):
            continue
        try:
            recorder = read_recorder([read_limited(file, MAX_BYTES)], str(file))
            if (rank := rank_at_end(file)) is None:
                raise InputError(f"{file} has no rank in its name. End it with one, as in dump_3.")
        except InputError as error:
            warnings.append(str(error))
        else:
            pattern = "*".join(str(file).rsplit(str(rank), 1))
            sets[Path(re.sub(r"0+\*", "*", pattern))][rank] = recorder
    return sets


def _read_threads(files: Sequence[Path], warnings: list[str]) -> dict[int, ThreadSnapshot]:
    threads = {}
    for file in files:
        thread = pyspy.read_training_thread(decode_text(read_limited(file, MAX_BYTES)))
        if (rank := rank_at_end(file)) is None:
            warnings.append(f"{file} has no rank in its name. End it with one, as in rank3.txt.")
        elif thread is None:
            warnings.append(f"{file} holds no Python stack. Run `py-spy dump` again.")
        else:
            threads[rank] = thread
    return threads


def _newest(sets: dict[Path, _Set], warnings: list[str]) -> _Set:
    """Return the newest set, plus any of the same time with other ranks, such as a node's."""
    times_ns = {name: max(r.newest_ns for r in dumps.values()) for name, dumps in sets.items()}
    newest_ns = max(times_ns.values(), default=0)
    chosen: _Set = {}
    for name in sorted(sets, key=times_ns.__getitem__, reverse=True):
        same_time = not times_ns[name] or newest_ns - times_ns[name] < SAME_HANG_NS
        if same_time and chosen.keys().isdisjoint(sets[name]):
            chosen |= sets[name]
        else:
            warnings.append(f"Left out another set of dumps, {name}. Name it to have it read.")
    return chosen
