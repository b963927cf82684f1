"""Analyses loose trace files: it reduces each to a digest, and merges those of one window."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from orch.collector import collector_paused
from orch.errors import InputError
from orch.locations import InputFile
from orch.offline.parallel import map_on_cores
from orch_analysis.read.trace.limits import NotATraceError
from orch_analysis.read.trace.model import Trace
from orch_analysis.read.trace.ranks import BY_ORDER, rank_in_name, ranks_from_option, split_ranks
from orch_analysis.read.trace.reader import read_trace, starts_like_a_trace
from orch_analysis.read.trace.windows import (
    Recording,
    Window,
    first_of,
    recording_of,
    sort_into_windows,
)
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.schema.summary import RankStatus, Summary
from orch_analysis.wording import counted, numbered, some_of

if TYPE_CHECKING:
    from orch.present.figures import Figures
    from orch_storage.manifest import Manifest

# Below this, starting processes takes longer than reading does.
_PARALLEL_FROM_BYTES = 1 << 20
_FAR_APART_NS = 600 * 10**9
_MAX_NAMED = 10


class Analysis(NamedTuple):
    summary: Summary
    traces: dict[int, Path]
    """Each rank's trace, for the window that the summary covers."""
    load_digests: Callable[[], list[RankDigest]] = list
    notes: Sequence[str] = ()
    """The summary's warnings about which files were taken, and their repairs."""
    figures: "Figures | None" = None
    manifest: "Manifest | None" = None
    """Only a session's files give figures and a manifest, both for the report."""


class _Reduced(NamedTuple):
    recording: Recording
    digest: RankDigest
    repairs: list[str]


class _Unusable(NamedTuple):
    error: InputError
    rank: int | None


def analyse_traces(files: Sequence[InputFile], rank_from: str | None, window: int) -> Analysis:
    """Analyse one window of traces. Raise NotATraceError if no file is even a damaged trace."""
    outcomes = _reduce_all(files, rank_from)
    reduced = {r.recording.name: r for o in outcomes.values() if isinstance(o, list) for r in o}
    unusable = {name: o for name, o in outcomes.items() if isinstance(o, _Unusable)}
    damaged = [o for o in unusable.values() if not isinstance(o.error, NotATraceError)]
    if not reduced:
        raise _nothing_usable([o.error for o in damaged or unusable.values()])

    warnings: list[str] = []
    windows = sort_into_windows([result.recording for result in reduced.values()], warnings)
    chosen = _choose(windows, window, warnings)
    results = {rank: reduced[chosen[rank].name] for rank in sorted(chosen)}
    absent = _absent(chosen, windows, damaged)
    digests = [result.digest for result in results.values()]
    with collector_paused():
        # Imported only now, so that the processes that read the files do not each hold it.
        from orch_analysis.merge import merge

        summary = merge(digests, absent=absent)
    warnings += [*_repairs(list(results.values())), *_skipped(unusable)]
    summary.warnings += warnings
    paths = {file.name: file.path for file in files}
    traces = {rank: paths[file.name] for rank, file in chosen.items() if file.name in paths}
    return Analysis(summary, traces, digests.copy, warnings)


def _reduce_all(
    files: Sequence[InputFile], rank_from: str | None
) -> dict[str, list[_Reduced] | _Unusable]:
    given: dict[str, int] = {}
    if rank_from is not None:
        counted_files = filter(_takes_a_rank, files) if rank_from == BY_ORDER else files
        given = ranks_from_option(rank_from, [file.name for file in counted_files])
    # The largest go first, so that no core is left alone with a long task at the end.
    tasks = [(f, given.get(f.name)) for f in sorted(files, key=lambda f: -f.size_bytes)]
    small = sum(file.size_bytes for file in files) < _PARALLEL_FROM_BYTES
    results = list(map(_reduce, tasks)) if small else map_on_cores(_reduce, tasks)
    by_name = {file.name: result for (file, _), result in zip(tasks, results, strict=True)}
    return {file.name: by_name[file.name] for file in files}


def _takes_a_rank(file: InputFile) -> bool:
    return not file.path.is_file() or starts_like_a_trace(file.path)


def _reduce(task: tuple[InputFile, int | None]) -> list[_Reduced] | _Unusable:
    """Reduce a (file, given rank). A file holds one rank unless several were merged into it."""
    file, rank = task
    named_rank = rank_in_name(PurePath(file.name))
    try:
        trace = read_trace(file.path, file.name)
        _check_is_torchs(trace, file.name)
        parts = split_ranks(trace, file.name)
    except InputError as error:
        # An empty log beside the traces is not a lost rank.
        is_lost = isinstance(error, NotATraceError) or ".json" in file.name or file.size_bytes
        return _Unusable(
            error if is_lost else NotATraceError(*error.args), _first(rank, named_rank)
        )
    repairs, trace.warnings = trace.warnings, []
    reason = f"{file.name} is cut off: only its first events were read." if trace.cut_off else None
    if len(parts) == 1:
        rank = _first(rank, trace.metadata.rank, named_rank)
        recording = recording_of(trace, file.name, rank)
        return [_Reduced(recording, reduce_trace(trace, rank or 0, reason), repairs)]
    repairs.append(f"its {len(parts)} processes were taken as ranks, in the order of their ids")
    return [
        _Reduced(
            # Only the first rank takes the file's name, so that the file is drawn and saved once.
            recording_of(part, f"{file.name} (rank {rank})" if rank else file.name, rank),
            reduce_trace(part, rank, reason),
            [] if rank else repairs,
        )
        for rank, part in enumerate(parts)
    ]


def _check_is_torchs(trace: Trace, name: str) -> None:
    if not trace.kind.any():
        raise NotATraceError(
            f"{name}: it is a Chrome trace with no operators or kernels, so torch.profiler did not "
            "write it. Name the files from `export_chrome_trace`."
        )


def _first(*ranks: int | None) -> int | None:
    return next((rank for rank in ranks if rank is not None), None)


def _nothing_usable(errors: list[InputError]) -> InputError:
    others = f" No trace is usable among the {len(errors):,} files." if errors[1:] else ""
    return type(errors[0])(f"{errors[0]}{others}")


def window_index(number: int, count: int) -> int:
    """Convert a `--window` number, which counts from 1 or back from -1, to an index."""
    if not 1 <= abs(number) <= count:
        raise InputError(
            f"There is no window {number}: these files hold {counted(count, 'window')}. "
            "Count from 1 for the oldest, or from -1 for the newest."
        )
    return number - 1 if number > 0 else count + number


def _choose(windows: list[Window], number: int, warnings: list[str]) -> Window:
    index = window_index(number, len(windows))
    if len(windows) > 1:
        others = [f"{i + 1} ({_describe(w)})" for i, w in enumerate(windows) if i != index]
        warnings.append(
            f"This is window {index + 1} of {len(windows)} ({_describe(windows[index])}). "
            f"--window picks another: {some_of(others[::-1], _MAX_NAMED)}."
        )
    first = first_of(windows[index])
    far = [
        r for r, f in windows[index].items() if f.gap_ns(first) > _FAR_APART_NS and not f.cut_off
    ]
    if far:
        warnings.append(
            f"By their clocks, {numbered('rank', far)} and {first.name} were recorded over ten "
            "minutes apart. If they are from different runs, analyze each on its own."
        )
    return windows[index]


def _describe(window: Window) -> str:
    first = first_of(window)
    steps = f"{numbered('step', first.steps)} in " if first.steps else ""
    return steps + some_of([recording.name for recording in window.values()], 2)


def _absent(
    chosen: Window, windows: list[Window], damaged: list[_Unusable]
) -> dict[int, tuple[RankStatus, str]]:
    absent: dict[int, tuple[RankStatus, str]] = {
        rank: ("missing", "Its traces are of other windows.") for w in windows for rank in w
    }
    absent |= {file.rank: ("failed", str(file.error)) for file in damaged if file.rank is not None}
    return {rank: why for rank, why in absent.items() if rank not in chosen}


def _repairs(results: list[_Reduced]) -> list[str]:
    lines = [f"{r.recording.name}: {repair}." for r in results for repair in r.repairs]
    cut_off = [result.recording.name for result in results if result.recording.cut_off]
    salvaged = [f"Cut off, and read as far as possible: {some_of(cut_off)}."] if cut_off else []
    return salvaged + _capped(lines, "repairs")


def _skipped(unusable: dict[str, _Unusable]) -> list[str]:
    foreign = [name for name, u in unusable.items() if isinstance(u.error, NotATraceError)]
    lines = [
        f"Skipped {u.error}" for u in unusable.values() if not isinstance(u.error, NotATraceError)
    ]
    if foreign:
        what = "that is not a trace" if len(foreign) == 1 else "that are not traces"
        lines.insert(0, f"Skipped {counted(len(foreign), 'file')} {what}: {some_of(foreign)}.")
    return _capped(lines, "skipped files")


def _capped(lines: list[str], what: str) -> list[str]:
    rest = len(lines) - _MAX_NAMED
    return lines[:_MAX_NAMED] + [f"There are {rest:,} more notes on {what}."] * (rest > 0)
