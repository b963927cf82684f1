"""Reduces one rank's py-spy files to a small digest."""

import contextlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from orch_analysis.errors import InputError
from orch_analysis.read.files import read_head
from orch_analysis.read.pyspy import Span, Thread, read_collapsed, read_spans
from orch_analysis.schema.records import Pause, RankRecord, StackFile
from orch_analysis.schema.stacks import (
    MAX_STEPS_KEPT_APART,
    Frame,
    Role,
    Slice,
    Stack,
    StackDigest,
    Weights,
)
from orch_analysis.stacks.code import (
    UserCode,
    is_called_from_native,
    is_orch,
    loader_part,
    origin,
    training_thread_score,
    waits_for_autograd,
)
from orch_analysis.stacks.functions import added

MAX_STACKS = 500
MAX_DEPTH = 128
RARE = Frame("(rare stacks)", "")
CUT = Frame("(frames left out)", "")
BY_AGENT = (
    "py-spy could not read the process, so its agent sampled the stacks. "
    "Loader workers were not sampled."
)

_Key = tuple[int | None, str]
_Sliced = dict[_Key, Weights]


class Interval(Struct, frozen=True):
    """An interval whose samples are kept apart, in Unix time on the rank's clock."""

    start_ns: int
    end_ns: int
    step: int | None = None
    label: str = ""


def reduce_stacks(
    folder: Path, record: RankRecord, intervals: Sequence[Interval] | None = None
) -> StackDigest | None:
    """Return a digest of the samples in `intervals`: by default each step, or else the window."""
    if not record.stacks:
        return None
    warnings = [BY_AGENT] if any(file.by_agent for file in record.stacks) else []
    return _pack(slice_rank(folder, record, warnings, intervals), record, warnings)


def slice_rank(
    folder: Path,
    record: RankRecord,
    warnings: list[str],
    intervals: Sequence[Interval] | None = None,
    *,
    all_threads: bool = False,
) -> dict[Role, _Sliced]:
    """Return the sampled nanoseconds by role, then by step and label, then by stack."""
    pauses = record.agent.own_pauses if record.agent else []
    kept = _without(_default_intervals(record) if intervals is None else intervals, pauses)
    roles: dict[Role, _Sliced] = {"rank": defaultdict(Counter), "loader": defaultdict(Counter)}
    for file in record.stacks:
        threads = _slice_file(folder / Path(file.name).name, file, kept, warnings)
        wanted = threads if all_threads else _working_thread(threads, file.role, record)
        for thread in wanted:
            for key, weights in threads[thread].items():
                for stack, time_ns in weights.items():
                    if not is_orch(stack):
                        roles[file.role][key][loader_part(stack) or stack] += time_ns
    return roles


def timed_spans(folder: Path, record: RankRecord) -> list[Span]:
    """Return the samples of all of a rank's own threads, in Unix time."""
    spans: list[Span] = []
    for file in (one for one in record.stacks if one.role == "rank"):
        path, origin_ns = folder / Path(file.name).name, _origin_ns(file)
        with contextlib.suppress(InputError):
            own = with_autograd(_spans(path, [])) if read_head(path, 1) == b"[" else ()
            spans += (Span(*s[:2], origin_ns + s.start_ns, origin_ns + s.end_ns) for s in own)
    return spans


def _origin_ns(file: StackFile) -> int:
    # py-spy samples at random moments, so it sees a change one period late on average.
    return file.origin_ns - 10**9 // max(file.rate_hz, 1)


def _default_intervals(record: RankRecord) -> list[Interval]:
    agent = record.agent
    steps = []
    if agent and agent.first_step is not None and agent.end_step is not None:
        steps = [
            Interval(start.time_ns, end.time_ns, start.step)
            for start, end in pairwise(agent.boundaries)
            if agent.first_step <= start.step < agent.end_step
        ]
    return steps or [Interval(record.start_ns, record.end_ns)]


def _without(intervals: Sequence[Interval], pauses: list[Pause]) -> list[Interval]:
    """Return the intervals in order, with the pauses cut out of them."""
    gaps = sorted((pause.start_ns, pause.start_ns + pause.duration_ns) for pause in pauses)
    pieces = []
    for interval in sorted(intervals, key=lambda interval: interval.start_ns):
        start_ns = interval.start_ns
        for gap_start_ns, gap_end_ns in [*gaps, (interval.end_ns, interval.end_ns)]:
            end_ns = min(gap_start_ns, interval.end_ns)
            if end_ns > start_ns:
                pieces.append(Interval(start_ns, end_ns, interval.step, interval.label))
            start_ns = max(start_ns, gap_end_ns)
    return pieces


def _slice_file(
    path: Path, file: StackFile, intervals: list[Interval], warnings: list[str]
) -> dict[Thread, _Sliced]:
    threads: dict[Thread, _Sliced] = defaultdict(lambda: defaultdict(Counter))
    period_ns = 10**9 // max(file.rate_hz, 1)
    try:
        if read_head(path, 1) == b"[":
            for thread, key, stack, time_ns in _cut(path, _origin_ns(file), intervals, warnings):
                threads[thread][key][stack] += time_ns
        else:
            # GIL-only samples have gaps, which chrometrace cannot show. They have no times.
            for thread, samples in read_collapsed(path, warnings).items():
                threads[thread][None, ""].update({s: n * period_ns for s, n in samples.items()})
    except InputError as error:
        warnings.append(str(error).replace(str(path), path.name))
    return threads


def _cut(
    path: Path, origin_ns: int, intervals: list[Interval], warnings: list[str]
) -> Iterator[tuple[Thread, _Key, Stack, int]]:
    """Yield the time that each of a file's spans has in each interval."""
    ends_ns = [interval.end_ns for interval in intervals]
    for span in with_autograd(_spans(path, warnings)):
        start_ns, end_ns = origin_ns + span.start_ns, origin_ns + span.end_ns
        for index in range(bisect_right(ends_ns, start_ns), len(intervals)):
            interval = intervals[index]
            overlap_ns = min(end_ns, interval.end_ns) - max(start_ns, interval.start_ns)
            if overlap_ns <= 0:
                break
            yield span.thread, (interval.step, interval.label), span.stack, overlap_ns


def _spans(path: Path, warnings: list[str]) -> list[Span]:
    """Return a file's spans, as far as it can be read, without the agent's wrappers."""
    spans = []
    stacks: dict[Stack, Stack] = {}
    try:
        for span in read_spans(path):
            if span.stack not in stacks:
                stacks[span.stack] = tuple(frame for frame in span.stack if not _is_wrapper(frame))
            # A stack that changes under py-spy can lose every frame but a wrapper's.
            if stacks[span.stack]:
                spans.append(span._replace(stack=stacks[span.stack]))
    except InputError as error:
        warnings.append(str(error).replace(str(path), path.name))
    return spans


def _is_wrapper(frame: Frame) -> bool:
    return frame.name == "pass_through" and origin(frame.file).package == "orch_agent"


def _working_thread(threads: dict[Thread, _Sliced], role: Role, record: RankRecord) -> list[Thread]:
    """Return the thread that trains or loads. It is listed twice if py-spy learnt its name late."""

    def score(thread: Thread) -> int:
        stacks = {stack for weights in threads[thread].values() for stack in weights}
        if role == "loader":
            return 2 * any(map(loader_part, stacks)) + (thread.name == "MainThread")
        return max(training_thread_score(thread.name, stack) for stack in stacks)

    if not threads:
        return []
    ident = record.agent.thread_id if record.agent and role == "rank" else None
    if ident is None or all(thread.ident != ident for thread in threads):
        best = max(threads, key=score)
        if best.ident is None:
            return [best]
        ident = best.ident
    return [thread for thread in threads if thread.ident == ident]


def _pack(roles: dict[Role, _Sliced], record: RankRecord, warnings: list[str]) -> StackDigest:
    steps = sorted({step for step, _ in roles["rank"] if step is not None})
    apart = set(steps[-MAX_STEPS_KEPT_APART:])
    stand_ins = _stand_ins(added(weights for role in roles.values() for weights in role.values()))
    stacks: dict[Stack, int] = {}
    slices: dict[tuple[Role, int | None, str], Counter[int]] = defaultdict(Counter)
    for role, sliced in roles.items():
        for (step, label), weights in sliced.items():
            times = slices[role, step if step in apart else None, label]
            for stack, time_ns in weights.items():
                times[stacks.setdefault(stand_ins[stack], len(stacks))] += time_ns
    frames: dict[Frame, int] = {}
    indices = [[frames.setdefault(frame, len(frames)) for frame in stack] for stack in stacks]
    return StackDigest(
        frames=list(frames),
        stacks=indices,
        slices=[Slice(*key, dict(times)) for key, times in slices.items()],
        steps=steps,
        rate_hz=record.stacks[0].rate_hz,
        loader_count=sum(file.role == "loader" for file in record.stacks),
        warnings=warnings,
    )


def _stand_ins(total: Weights) -> dict[Stack, Stack]:
    """Return what to store for each stack: itself, or for a rare one its line of user code."""
    code = UserCode(total)
    stand_ins: dict[Stack, Stack] = {}
    lines: set[Frame] = set()
    for position, (stack, _) in enumerate(total.most_common()):
        if position < MAX_STACKS:
            outer, inner = stack[: MAX_DEPTH // 2], stack[-MAX_DEPTH // 2 :]
            stand_ins[stack] = stack if len(stack) <= MAX_DEPTH else (*outer, CUT, *inner)
        elif (line := code.deepest(stack)) and (line in lines or len(lines) < MAX_STACKS):
            lines.add(line)
            stand_ins[stack] = (line, RARE)
        else:
            stand_ins[stack] = (RARE,)
    return stand_ins


def with_autograd(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield the spans, with what autograd's thread ran added to the stack that waited for it.

    On a GPU, backward() sleeps while another thread runs the pass. The job's hooks, custom
    functions and recomputed layers are then on that thread's stack alone.
    """
    helpers = sorted(
        (s for s in spans if s.thread.name != "MainThread" and is_called_from_native(s.stack)),
        key=lambda span: span.end_ns,
    )
    ends_ns = [span.end_ns for span in helpers]
    for span in spans:
        since_ns = span.start_ns
        if waits_for_autograd(span.stack):
            for at in range(bisect_right(ends_ns, since_ns), len(helpers)):
                helper = helpers[at]
                start_ns, end_ns = max(since_ns, helper.start_ns), min(span.end_ns, helper.end_ns)
                if start_ns >= span.end_ns:
                    break
                if helper.thread.ident != span.thread.ident:
                    yield span._replace(start_ns=since_ns, end_ns=start_ns)
                    yield Span(span.thread, span.stack + helper.stack, start_ns, end_ns)
                    since_ns = end_ns
        yield span._replace(start_ns=since_ns)
