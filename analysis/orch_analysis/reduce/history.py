"""Reduces a rank's history: each sampled stack becomes what it was doing, and the line to name."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from orch_analysis.errors import InputError
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.history import FROZEN, IN_NATIVE_CODE, READING, LongStep, RankHistory
from orch_analysis.schema.stacks import Frame, Place, Stack
from orch_analysis.stacks.code import (
    UserCode,
    activity_of,
    framework_of,
    origin,
    waits_for_autograd,
)
from orch_analysis.stacks.hints import hint_of, purpose_of
from orch_analysis.stacks.line import function_of
from orch_analysis.stacks.waits import awaited

# A function in this share of the usual samples is part of the loop.
_LOOP_SHARE = 0.2
# A collection is timed exactly, which is as good as this many samples.
_SAMPLES_FOR_TIMED = 3
# A thread that spins is now and then seen off its core, so a line mostly waits or mostly works.
_WAITING_SHARE = 0.75
_ANY_CODE = ("python", "forward", "data_loading")


def reduce_history(history: RankHistory) -> HistoryDigest:
    frames = [Frame(function, file, line or None) for file, function, line in history.frames]
    is_agents = [origin(frame.file).package == "orch_agent" for frame in frames]
    try:
        stacks = [tuple(frames[i] for i in stack if not is_agents[i]) for stack in history.stacks]
        usual = Counter(i for segment in history.segments for i in segment.samples)
        seen = usual + Counter(i for step in history.long_steps for i in step.samples)
        places = _with_waiting_lines(_Classifier(stacks, usual).places(seen), seen)
        of_long_steps = [_places_in(step, places) for step in history.long_steps]
        pending = [places[i] for i in history.pending]
    except IndexError:
        raise InputError("a sample names a stack or a frame that is not listed") from None
    numbers: dict[Place, int] = {}

    def numbered(some: Sequence[Place]) -> list[int]:
        return [numbers.setdefault(place, len(numbers)) for place in some]

    segments = [
        replace(segment, samples=numbered([places[i] for i in segment.samples]))
        for segment in history.segments
    ]
    long_steps = [
        replace(step, samples=numbered(seen))
        for step, seen in zip(history.long_steps, of_long_steps, strict=True)
    ]
    return HistoryDigest(
        time_ns=history.time_ns,
        segments=segments,
        long_steps=long_steps,
        series=history.series,
        limits=history.limits,
        pending=numbered(pending),
        is_recent_only=history.is_recent_only,
        startup=history.startup,
        resumed=history.resumed,
        does=history.does,
        places=list(numbers),
        framework=framework_of(frames),
    )


def _with_waiting_lines(places: list[Place], seen: Counter[int]) -> list[Place]:
    """Take all of a line's samples for waits, if most of them are."""
    counts = Counter(places[i][:2] for i in seen.elements())
    waits = Counter(places[i][:2] for i in seen.elements() if places[i].may_wait)
    return [
        place._replace(may_wait=True)
        if waits[place[:2]] > _WAITING_SHARE * counts[place[:2]]
        else place
        for place in places
    ]


def _places_in(step: LongStep, places: list[Place]) -> list[Place]:
    seen = [places[i] for i in step.samples]
    # A compiler makes much garbage, so its collections count as compilation.
    if step.gc_ns / 1e6 < step.excess_ms / 2 or any(p.activity == "compilation" for p in seen):
        return seen
    unsampled = [Place("gc", None)] * (_SAMPLES_FOR_TIMED - len(seen))
    return [Place("gc", place.frame) for place in seen] + unsampled


class _Classifier:
    """Tells a rank's stacks apart by what its usual steps do. `usual` counts their samples."""

    def __init__(self, stacks: Sequence[Stack], usual: Counter[int]) -> None:
        self._stacks, self._code = stacks, UserCode(stacks)
        functions: Counter[Frame | None] = Counter()
        for index, count in usual.items():
            functions.update(dict.fromkeys(map(function_of, stacks[index]), count))
        self._loop = {f for f, count in functions.items() if count >= _LOOP_SHARE * usual.total()}
        self._usual_lines = {frame for index in usual for frame in stacks[index]}
        self._usual_models = {call[1] for index in usual if (call := self._call(stacks[index]))}
        # A function that runs backward passes of its own trains: it is a GAN's other half, say.
        self._other_trainers = {
            function_of(caller)
            for stack in stacks
            if waits_for_autograd(stack)
            and (caller := self._code.deepest(stack))
            and caller not in self._usual_lines
        }

    def places(self, seen: Counter[int]) -> list[Place]:
        """Return each stack's place. `seen` counts the samples of all steps.

        All of a function counts as a checkpoint if it saves, and as evaluation if much of it does.
        """
        pairs = [(self._outside_loop(stack), self._place(stack)) for stack in self._stacks]
        doing: dict[Frame | None, Counter[str]] = defaultdict(Counter)
        for index, (outer, place) in enumerate(pairs):
            doing[outer][place.activity] += max(seen[index], 1)
        purposes = {outer: _purpose(counts) for outer, counts in doing.items() if outer}
        return [
            place._replace(activity=purpose, may_wait=False)
            if (purpose := outer and purposes[outer]) and place.activity in _ANY_CODE
            else place
            for outer, place in pairs
        ]

    def _outside_loop(self, stack: Stack) -> Frame | None:
        """Return the user's outermost function that is no part of the training loop."""
        own = (function_of(frame) for frame in stack if self._code.owns(frame))
        return next((f for f in own if f not in self._loop), None) if self._loop else None

    def _place(self, stack: Stack) -> Place:
        marker = stack[-1].function if stack and not stack[-1].file else None
        if marker == FROZEN:
            return Place("stall", None)
        stack = stack[:-1] if marker else stack
        activity, shown = activity_of(stack), self._code.reported_frame
        if activity == "communication" or waits_for_autograd(stack):
            return Place(activity, shown(stack), may_wait=True)
        if activity == "compilation":
            return Place(activity, shown(stack[: _first_in(stack, "torch/_dynamo/convert_frame")]))
        if (purpose := purpose_of(stack)) == "evaluation":
            # The model's own lines are training's too, so name the line that calls it.
            return Place(purpose, shown(stack[: _first_in(stack, "torch/")]))
        if purpose:
            return Place(purpose, shown(stack))
        if activity == "forward" and (caller := self._evaluating_caller(stack)):
            return Place("evaluation", shown(stack[: stack.index(caller) + 1]))
        may_wait = marker == IN_NATIVE_CODE and activity != "data_loading"
        hint = hint_of(stack)
        if awaited(stack, is_reading=marker == READING) and hint in (None, "module"):
            hint = "waiting"
        return Place(activity, shown(stack), may_wait, hint)

    def _evaluating_caller(self, stack: Stack) -> Frame | None:
        """Return the line, if any, that calls the usual model and that no usual step runs."""
        caller, model = self._call(stack) or (None, None)
        is_new = caller and caller not in self._usual_lines and model in self._usual_models
        return (
            caller
            if caller and is_new and function_of(caller) not in self._other_trainers
            else None
        )

    def _call(self, stack: Stack) -> tuple[Frame, Frame | None] | None:
        """Return the user's line that calls the outermost module, and that module's function."""
        depth = _first_in(stack, "torch/nn/modules/module.py")
        caller = self._code.deepest(stack[:depth])
        if caller is None or depth == len(stack) or "call_impl" not in stack[depth].function:
            return None
        inside = (function_of(f) for f in stack[depth:] if origin(f.file).package != "torch")
        return caller, next(inside, None)


def _purpose(doing: Counter[str]) -> str | None:
    """Return what a function is for, if its samples show one thing and no training."""
    evaluates = doing["evaluation"] >= _LOOP_SHARE * doing.total()
    if doing["backward"] or doing["optimizer"] or evaluates == bool(doing["checkpoint"]):
        return None
    return "evaluation" if evaluates else "checkpoint"


def _first_in(stack: Stack, path: str) -> int:
    """Return the depth of the outermost frame under that path, or else the stack's length."""
    depths = (depth for depth, f in enumerate(stack) if origin(f.file).path.startswith(path))
    return next(depths, len(stack))
