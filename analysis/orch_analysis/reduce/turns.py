"""Reduces a process's stack samples to its turns of work and waiting, in the order of time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from orch_analysis.read.pyspy import Span
from orch_analysis.reduce.digest import TICK_NS, Turns
from orch_analysis.reduce.spinning import without_spinning
from orch_analysis.reduce.stacks import timed_spans
from orch_analysis.schema.records import RankRecord, finished
from orch_analysis.schema.stacks import Frame, Place, Stack
from orch_analysis.spans import Ints, Spans
from orch_analysis.stacks.code import UserCode, activity_of, is_orch, origin
from orch_analysis.stacks.hints import hint_of
from orch_analysis.stacks.line import function_of
from orch_analysis.stacks.waits import awaited, call_of, takes_requests

GPU_WAIT = "waiting for the GPU"
_MAX_TICKS = 30_000
_MAX_PLACES = 2000
_MODEL = ("forward", "backward", "optimizer")
# Each matches a frame's `path:function`, and the innermost match names the phase.
_PHASES = {
    "tokenizing": re.compile(r"transformers/tokenization_|tokenizers/|.*:_?(?:de)?tokeni[sz]e\w*$"),
    "weight sync": re.compile(
        r".*:\w*(?:(?:sync|broadcast|update|push|send|load|set|get|recv|receive)\w*_weights"
        r"|weight_sync|move_model_to_vllm)\w*$|torch/nn/modules/module\.py:load_state_dict"
    ),
    "prefill": re.compile(r".*:_?(?:run_|forward_)?(?:prefill\w*|extend)$"),
    "decode": re.compile(r"(?!\w+/tokeniz|json/|codecs).*:_?(?:run_|forward_)?decode(?:_\w+)?$"),
    "generation": re.compile(r"transformers/generation/|vllm/entrypoints/llm\.py:generate"),
}
# A stack's state, by the share of the looks at it. Some looks fall on the stacks beside it, and a
# thread that works also takes locks.
_STATES = (("asleep", 0.3), ("reading", 0.6), ("locked", 0.9), ("running", 0.3))
# Reads gather on a stack that is seen in one this many times as often as the whole process.
_GATHERED = 2
_OF_THE_MODEL = ("prefill", "decode")


def generates(frames: Iterable[Frame]) -> bool:
    """Return whether a process generates text. A trainer that does changes roles in turn."""
    return any(_phase((frame,)) == "generation" for frame in frames)


def reduce_turns(folder: Path, record: RankRecord, gpu_waits: Spans | None) -> Turns | None:
    """Return what a process's working threads did in each tick."""
    spans = _of_working_threads(timed_spans(folder, record), record)
    if not spans:
        return None
    start_ns = max(min(span.start_ns for span in spans), record.sampled_ns or 0)
    count = min(int(max(span.end_ns for span in spans) - start_ns) // TICK_NS, _MAX_TICKS)
    if count <= 0:
        return None
    stacks = list(dict.fromkeys(span.stack for span in spans))
    numbers = {stack: number for number, stack in enumerate(stacks)}
    at = np.full(count, -1)
    # Work is painted last, since a process works if any of these threads does.
    works = {stack: awaited(stack) is None for stack in stacks}
    for span in sorted(spans, key=lambda span: works[span.stack]):
        first, last = (max(round((t - start_ns) / TICK_NS), 0) for t in span[2:])
        at[first:last] = numbers[span.stack]
    places = _places(stacks, at, start_ns, record, gpu_waits)
    if _spins(at, places, start_ns, record):
        at = without_spinning(at, stacks, places, 1e9 / record.stacks[0].rate_hz / TICK_NS)
    kept = Counter(places[i] for i in at[at >= 0].tolist()).most_common(_MAX_PLACES)
    index = {place: number for number, (place, _) in enumerate(kept)}
    renumbered = np.array([*(index.get(place, -1) for place in places), -1])
    agent = record.agent
    boundaries = finished(agent.boundaries) if agent else []
    return Turns(
        start_ns=start_ns,
        places=list(index),
        at=renumbered[at],
        rate_hz=record.stacks[0].rate_hz,
        step_ends_ns=[one.finished_ns for one in boundaries if one.finished_ns >= start_ns],
        traced_ns=next(
            (one.time_ns for one in boundaries if one.is_own and one.time_ns > start_ns), None
        ),
    )


def _of_working_threads(spans: list[Span], record: RankRecord) -> list[Span]:
    """Keep the threads that run the model, or else the main one, and the work done on requests.

    Other threads are left out, since one that sleeps between its chores would pass for busy.
    """
    spans = [span for span in spans if not is_orch(span.stack)]
    stacks = {(span.thread.ident, span.stack) for span in spans}
    trains = bool(record.part and record.part.trains)
    main = {span.thread.ident for span in spans if span.thread.name == "MainThread"}
    idents = {ident for ident, stack in stacks if activity_of(stack) in _MODEL or _phase(stack)}
    if record.agent and record.agent.thread_id:
        idents = {record.agent.thread_id} | (set() if trains else idents)
    idents = idents or main
    own = [span for span in spans if span.thread.ident in idents]
    if trains:
        return own
    others = [span for span in spans if span.thread.ident not in idents]
    # The later of two spans counts, and a handler holds nothing up while the model is at work.
    return _work_on_requests(others, main) + own


def _work_on_requests(spans: list[Span], main: set[int | None]) -> list[Span]:
    """Keep the work of the threads that take requests, without their waits."""
    stacks = {(span.thread.ident, span.stack) for span in spans}
    waits = {stack: awaited(stack) for _, stack in stacks}
    takers = {
        ident
        for ident, stack in stacks
        if takes_requests(stack) or (ident in main and waits[stack] == "work")
    }
    return [span for span in spans if span.thread.ident in takers and waits[span.stack] is None]


def _places(
    stacks: list[Stack], at: Ints, start_ns: int, record: RankRecord, gpu_waits: Spans | None
) -> list[Place]:
    """Return each stack's place, by what the kernel and the GPU mostly showed while it ran."""
    seen_at = partial(_seen_at, at, start_ns)
    looks = defaultdict[str, Counter[int]](Counter)
    looks.update({state: seen_at(times) for state, times in record.thread_states.items()})
    all_looks, on_gpu, traced = sum(looks.values(), Counter[int]()), Counter[int](), Counter[int]()
    if gpu_waits is not None:
        on_gpu = seen_at(t for a, b in zip(*gpu_waits, strict=True) for t in range(a, b, TICK_NS))
        traced = seen_at(range(record.start_ns, record.end_ns, TICK_NS))
    code, reader = UserCode(stacks), _reader(looks["reading"], all_looks)
    callers = {function_of(code.deepest(s)) for s in stacks if activity_of(s) in _MODEL}
    places = []
    for number, stack in enumerate(stacks):
        state = next(
            (s for s, least in _STATES if looks[s][number] > least * all_looks[number] + 1), None
        )
        frame, phase, activity = _frame(code, stack), _phase(stack), activity_of(stack)
        is_own_line = origin(stack[-1].file).kind == "project"
        is_blocked = state == "reading" or (is_own_line and (state == "locked" or number == reader))
        if wait := awaited(stack, is_reading=is_blocked):
            places.append(Place(phase if phase == "weight sync" else "waiting", frame, True, wait))
        elif on_gpu[number] > traced[number] / 2:
            places.append(Place(GPU_WAIT, frame, hint="model"))
        else:
            # A function that runs the model and then sleeps is waiting for its device.
            calls_model = function_of(code.deepest(stack)) in callers
            is_model = activity in _MODEL or (calls_model and state == "asleep")
            is_model |= phase in _OF_THE_MODEL and state != "running"
            # A library's loop around the model is no line of the job's to mend.
            is_model |= phase == "generation" and not is_own_line
            hint = "model" if is_model else "asleep" if state == "asleep" else hint_of(stack)
            places.append(Place(phase or activity, frame, hint=hint))
    return places


def _seen_at(at: Ints, start_ns: int, times_ns: Iterable[int]) -> Counter[int]:
    """Return how many of these moments fall on each stack."""
    ticks = (np.fromiter(times_ns, np.int64) - start_ns) // TICK_NS
    return Counter(at[ticks[(ticks >= 0) & (ticks < len(at))]].tolist())


def _spins(at: Ints, places: list[Place], start_ns: int, record: RankRecord) -> bool:
    """Return whether it polls for work without sleeping."""
    states: Counter[str] = Counter()
    for state, times_ns in record.thread_states.items():
        looks = _seen_at(at, start_ns, times_ns).items()
        states[state] = sum(count for number, count in looks if places[number].hint == "work")
    return states["running"] > states.total() / 2


def _reader(reading: Counter[int], all_looks: Counter[int]) -> int | None:
    """Return the stack on which a process's blocking reads gather.

    A read that lasts only a sample or two gets half of its looks, and its neighbours the rest.
    """
    usual = reading.total() / max(all_looks.total(), 1)
    excess = {number: reading[number] - _GATHERED * usual * all_looks[number] for number in reading}
    best = max(excess, key=excess.__getitem__, default=None)
    return best if best is not None and excess[best] > 1 else None


def _frame(code: UserCode, stack: Stack) -> Frame | None:
    """Return the frame to name. A server or a trainer may be a library's from top to bottom."""
    own = code.reported_frame(stack)
    installed = (f for f in reversed(stack) if origin(f.file).package not in ("", "torch"))
    return own or next((f._replace(file=origin(f.file).path) for f in installed), None)


@lru_cache(maxsize=4096)
def _phase(stack: Stack) -> str | None:
    for call in map(call_of, reversed(stack)):
        if phase := next((name for name, one in _PHASES.items() if one.match(call)), None):
            return phase
    return None
